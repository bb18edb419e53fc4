#include "backends/cpu/kernels/fusion.h"

// A fusion of one block whose slots fit in so many floats has them on the stack.
enum { STACK_FLOATS = 4096 };

typedef struct {
  const lz_simd *simd;
  lz_fusion_args whole;
  int64_t task_elements;
} plan;

static void fusion_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  lz_fusion_args part = p->whole;
  part.first = task * p->task_elements;
  part.end = lz_min64(part.first + p->task_elements, part.fusion->count);
  part.scratch = scratch;
  p->simd->fusion(&part);
}

bool lz_fusion_run(const lz_cpu *cpu, const lz_fusion *fusion, void *const *buffers, void *const *outputs) {
  const int64_t scratch_floats = fusion->slot_count * lz_fusion_slot_floats(fusion);
  if (fusion->count <= LZ_FUSION_BLOCK && scratch_floats <= STACK_FLOATS) {
    _Alignas(LZ_CACHE_LINE) float scratch[STACK_FLOATS];
    cpu->simd->fusion(&(lz_fusion_args){fusion, buffers, outputs, 0, fusion->count, scratch});
    return true;
  }
  lz_fusion_storage storage;
  fusion = lz_fusion_resolve_selects(fusion, buffers, outputs, &storage);
  const double cycles =
      (double)fusion->count * (1.5 * (double)fusion->instruction_count / (double)cpu->simd->lanes +
                               0.5 * (double)fusion->output_count);
  const int64_t threads = lz_cpu_threads_for(cpu, cycles), tasks = threads > 1 ? 8 * threads : 1;
  plan p = {
      cpu->simd, {fusion, buffers, outputs}, lz_round_up(lz_ceil_div(fusion->count, tasks), LZ_FUSION_BLOCK)};
  return lz_cpu_run(
      cpu, &(lz_tasks){lz_ceil_div(fusion->count, p.task_elements), cycles, scratch_floats, fusion_task, &p});
}
