#include "backends/cpu/kernels/calls.h"

#define OPERAND(i) ((lz_floats){in[i], (lz_element)p->elements.in[i]})
#define RESULT(i) ((lz_floats){out[i], (lz_element)p->elements.out[i]})

bool lz_run_layer_norm_call(const lz_cpu *cpu, const lz_rows_params *p, void *const *in, void *const *out) {
  const lz_row_norm norm = {.x = OPERAND(0),
                            .scale = OPERAND(1),
                            .bias = OPERAND(2),
                            .epsilon = *(const float *)in[3],
                            .y = RESULT(0),
                            .mean = out[1],
                            .inverse_std = out[2]};
  return lz_rows_normalize(cpu, p->shape, &norm);
}

bool lz_run_layer_norm_gradient_call(const lz_cpu *cpu, const lz_rows_params *p, void *const *in,
                                     void *const *out) {
  const lz_row_norm_gradient gradient = {.dy = OPERAND(0),
                                         .x = OPERAND(1),
                                         .scale = OPERAND(2),
                                         .mean = in[3],
                                         .inverse_std = in[4],
                                         .dx = RESULT(0),
                                         .dscale = out[1],
                                         .dbias = out[2]};
  return lz_rows_normalize_gradient(cpu, p->shape, &gradient);
}

bool lz_run_rms_norm_call(const lz_cpu *cpu, const lz_rows_params *p, void *const *in, void *const *out) {
  const lz_rms_norm norm = {.x = OPERAND(0),
                            .epsilon = *(const float *)in[1],
                            .scale = OPERAND(2),
                            .y = RESULT(0),
                            .inverse_rms = out[1],
                            .unit = {out[2], (lz_element)p->elements.out[1]}};
  return lz_rows_divide_by_rms(cpu, p->shape, &norm);
}

bool lz_run_group_norm_call(const lz_cpu *cpu, const lz_channel_groups *p, void *const *in,
                            void *const *out) {
  return lz_groups_normalize(
      cpu, p, &(lz_group_norm_arrays){in[0], in[1], in[2], *(const float *)in[3], out[0], out[1], out[2]});
}

bool lz_run_group_norm_gradient_call(const lz_cpu *cpu, const lz_channel_groups *p, void *const *in,
                                     void *const *out) {
  return lz_groups_normalize_gradient(
      cpu, p, &(lz_norm_gradient){in[0], in[1], in[2], in[3], in[4], out[0], out[1], out[2]});
}

bool lz_run_softmax_call(const lz_cpu *cpu, const lz_softmax_params *p, void *const *in, void *const *out) {
  return lz_rows_softmax(cpu, &p->form, OPERAND(0), (lz_floats){0}, RESULT(0));
}

bool lz_run_softmax_gradient_call(const lz_cpu *cpu, const lz_softmax_params *p, void *const *in,
                                  void *const *out) {
  return lz_rows_softmax(cpu, &p->form, OPERAND(1), OPERAND(0), RESULT(0));
}

bool lz_run_cross_entropy_gradient_call(const lz_cpu *cpu, const lz_rows_params *p, void *const *in,
                                        void *const *out) {
  return lz_rows_cross_entropy_gradient(cpu, p->shape, OPERAND(0), in[1], in[2], RESULT(0));
}

bool lz_run_chain_call(const lz_cpu *cpu, const lz_chain *p, void *const *in, void *const *out) {
  return lz_chain_run(cpu, p, in, out);
}

bool lz_run_interleave_call(const lz_cpu *cpu, const lz_interleaving *p, void *const *in, void *const *out) {
  return lz_interleaving_run(cpu, p, in[0], out[0]);
}

bool lz_run_gather_call(const lz_cpu *cpu, const lz_along *p, void *const *in, void *const *out) {
  return lz_along_gather(cpu, p, in[0], in[1], out[0]);
}

bool lz_run_scatter_call(const lz_cpu *cpu, const lz_along *p, void *const *in, void *const *out) {
  return lz_along_scatter(cpu, p, in[0], in[1], in[2], out[0]);
}

bool lz_run_check_indices_call(const lz_cpu *cpu, const lz_index_range *p, void *const *in,
                               void *const *out) {
  return lz_indices_check(cpu, p, in[0], out[0]);
}

bool lz_run_shift_call(const lz_cpu *cpu, const lz_shift_params *p, void *const *in, void *const *out) {
  lz_shifting shifting = p->shifting;
  for (int i = 0; i < shifting.rank; i++) {
    if (!p->start_operands[i]) continue;
    const void *given = in[p->start_operands[i]];
    const int64_t start = p->start_bytes == 4 ? *(const int32_t *)given : *(const int64_t *)given;
    shifting.axes[i].start = lz_min64(lz_max64(start, 0), shifting.axes[i].length);
  }
  return lz_shifting_run(cpu, &shifting, in[0], out[0]);
}

bool lz_run_shift_gradient_call(const lz_cpu *cpu, const lz_shift_params *p, void *const *in,
                                void *const *out) {
  return lz_shifting_gradient(cpu, &p->shifting, in[0], out[0]);
}

bool lz_run_sample_call(const lz_cpu *cpu, const lz_sampling *p, void *const *in, void *const *out) {
  return lz_sampling_run(cpu, p, LZ_SAMPLE_VALUES, in[0], in[1], NULL, out[0]);
}

bool lz_run_sample_input_call(const lz_cpu *cpu, const lz_sampling *p, void *const *in, void *const *out) {
  return lz_sampling_run(cpu, p, LZ_SAMPLE_IMAGE_GRADIENT, NULL, in[1], in[0], out[0]);
}

bool lz_run_sample_grid_call(const lz_cpu *cpu, const lz_sampling *p, void *const *in, void *const *out) {
  return lz_sampling_run(cpu, p, LZ_SAMPLE_GRID_GRADIENT, in[1], in[2], in[0], out[0]);
}

bool lz_kernel_call_overwrites(lz_kernel_call call, const void *params, int operand, int result) {
  switch (call) {
    case LZ_CALL_CHAIN: return lz_chain_overwrites(params, operand, result);
    case LZ_CALL_SOFTMAX_GRADIENT: return true;
    case LZ_CALL_SOFTMAX:
    case LZ_CALL_CROSS_ENTROPY_GRADIENT:
    case LZ_CALL_SCATTER: return operand == 0;
    default: return false;
  }
}
