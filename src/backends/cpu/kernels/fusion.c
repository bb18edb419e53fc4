#include "backends/cpu/kernels/fusion.h"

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
  const double cycles =
      (double)fusion->count * (1.5 * (double)fusion->instruction_count / (double)cpu->simd->lanes +
                               0.5 * (double)fusion->output_count);
  const int64_t threads = lz_cpu_threads_for(cpu, cycles), tasks = threads > 1 ? 8 * threads : 1;
  plan p = {
      cpu->simd, {fusion, buffers, outputs}, lz_round_up(lz_ceil_div(fusion->count, tasks), LZ_FUSION_BLOCK)};
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(fusion->count, p.task_elements), cycles,
                                     fusion->slot_count * LZ_FUSION_SLOT_FLOATS, fusion_task, &p});
}
