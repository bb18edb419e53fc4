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

bool lz_fusion_overwrites(const lz_fusion *fusion, int operand, int result) {
  int read_as = -1;
  for (int i = 0; i < fusion->input_count; i++) {
    const lz_fusion_input *input = &lz_fusion_inputs(fusion)[i];
    if (input->buffer != operand) continue;
    if (read_as >= 0 || input->size[LZ_FUSION_RANK - 1] != fusion->count ||
        input->stride[LZ_FUSION_RANK - 1] != 1)
      return false;
    read_as = i;
  }
  bool is_written = false;
  for (int i = 0; i < fusion->instruction_count; i++) {
    const lz_instruction *step = &lz_fusion_instructions(fusion)[i];
    if (is_written && (step->a == read_as || step->b == read_as || step->c == read_as)) return false;
    is_written |= step->target == fusion->input_count + result;
  }
  return true;
}
