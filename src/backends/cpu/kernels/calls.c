// Hands each call's buffers and parameters to its kernel.
#include "backends/cpu/kernels/calls.h"

#define INFO(NAME, name, params, fuses) {"lazuli_" #name, "Kernel::" #name, sizeof(params), fuses},
const lz_kernel_call_info lz_kernel_calls[LZ_CALL_COUNT] = {LZ_KERNEL_CALLS(INFO)};

// Every kernel that fuses has two operands of its own.
static lz_epilogue epilogue_of(const lz_epilogue_parts *epilogue_parts, void *const *in) {
  lz_epilogue epilogue = {.relu = epilogue_parts->relu != 0, .rounds = (int)epilogue_parts->rounds};
  in += 2;
  if (epilogue_parts->bias) epilogue.bias = *in++;
  if (epilogue_parts->scale) epilogue.scale = *in++;
  if (epilogue_parts->shift) epilogue.shift = *in++;
  if (epilogue_parts->residual) epilogue.residual = *in;
  return epilogue;
}

// A program is only run where it was placed, so the build exists.
static lz_cpu cpu_for(const lz_cpu *cpu, int64_t takes_pairs) {
  lz_cpu chosen = *cpu;
  if (takes_pairs) chosen.simd = lz_simd_for_pairs();
  return chosen;
}

static lz_convolution convolution_of(const lz_conv_params *p) {
  return (lz_convolution){p->sweep,  p->in_channels,  p->out_channels,
                          p->groups, LZ_CONV_FASTEST, (lz_element)p->filter_element};
}

static bool conv(const lz_cpu *cpu, const lz_conv_params *p, void *const *in, void *const *out) {
  const lz_convolution convolution = convolution_of(p);
  const lz_epilogue epilogue = epilogue_of(&p->epilogue_parts, in);
  const lz_cpu chosen = cpu_for(cpu, p->takes_pairs);
  return lz_convolution_forward(&chosen, &convolution, in[0], in[1], &epilogue, out[0]);
}

static bool conv_input(const lz_cpu *cpu, const lz_conv_params *p, void *const *in, void *const *out) {
  const lz_convolution convolution = convolution_of(p);
  const lz_epilogue epilogue = epilogue_of(&p->epilogue_parts, in);
  const lz_cpu chosen = cpu_for(cpu, p->takes_pairs);
  return lz_convolution_input_gradient(&chosen, &convolution, in[0], in[1], &epilogue, out[0]);
}

static bool conv_filters(const lz_cpu *cpu, const lz_conv_params *p, void *const *in, void *const *out) {
  const lz_convolution convolution = convolution_of(p);
  const lz_cpu chosen = cpu_for(cpu, p->takes_pairs);
  return lz_convolution_filter_gradient(&chosen, &convolution, in[0], in[1], out[0]);
}

static bool gemm(const lz_cpu *cpu, const lz_gemm_params *p, void *const *in, void *const *out) {
  const lz_cpu chosen = cpu_for(cpu, p->takes_pairs);
  const lz_element element = (lz_element)p->b_element;
  return lz_gemm_run(
      &chosen, &(lz_gemm){.a = (const float *)in[0] + p->a_offset,
                          .b = (const char *)in[1] + p->b_offset * lz_weight_bytes(element, p->takes_pairs),
                          .c = out[0],
                          .a_layout = p->a,
                          .b_layout = p->b,
                          .c_layout = p->c,
                          .epilogue = epilogue_of(&p->epilogue_parts, in),
                          .part_depth = p->part_depth,
                          .b_element = element});
}

static bool quantized_gemm(const lz_cpu *cpu, const lz_quantized_gemm *p, void *const *in, void *const *out) {
  const lz_cpu chosen = cpu_for(cpu, p->takes_pairs);
  return lz_quantized_gemm_run(&chosen, p, &(lz_quantized_arrays){in[0], in[1], in[2], in[3], out[0]});
}

static bool byte_gemm(const lz_cpu *cpu, const lz_byte_gemm *p, void *const *in, void *const *out) {
  lz_cpu chosen = *cpu;
  chosen.simd = lz_simd_for_bytes();
  return lz_byte_gemm_run(&chosen, p, in[0], in[1], out[0]);
}

static bool max_pool(const lz_cpu *cpu, const lz_pool *p, void *const *in, void *const *out) {
  return lz_pool_max(cpu, p, in[0], out[0], out[1]);
}

static bool max_pool_gradient(const lz_cpu *cpu, const lz_pool *p, void *const *in, void *const *out) {
  return lz_pool_max_gradient(cpu, p, in[0], in[1], out[0]);
}

static bool reduce(const lz_cpu *cpu, const lz_reduction *p, void *const *in, void *const *out) {
  return lz_reduction_run(cpu, p, in[0], out[0]);
}

static bool scan(const lz_cpu *cpu, const lz_running *p, void *const *in, void *const *out) {
  return lz_running_totals(cpu, p, in[0], out[0]);
}

static bool resample(const lz_cpu *cpu, const lz_resampling *p, void *const *in, void *const *out) {
  return lz_resampling_run(cpu, p, in[0], in[1], in[2], out[0]);
}

static bool moments(const lz_cpu *cpu, const lz_columns *p, void *const *in, void *const *out) {
  return lz_columns_moments(cpu, *p, in[0], out[0], out[1]);
}

static bool normalize(const lz_cpu *cpu, const lz_normalize_params *p, void *const *in, void *const *out) {
  const lz_epilogue epilogue = epilogue_of(&p->epilogue_parts, in);
  return lz_columns_normalize(cpu, p->shape, in[0], in[1], &epilogue, out[0]);
}

static bool batch_norm_gradient(const lz_cpu *cpu, const lz_columns *p, void *const *in, void *const *out) {
  return lz_columns_normalize_gradient(
      cpu, *p, &(lz_norm_gradient){in[0], in[1], in[2], in[3], in[4], out[0], out[1], out[2]});
}

// From q, k, v, the scale, and perhaps a bias; or a mask, and the biases that its two values stand for.
static lz_head_arrays head_arrays_of(const lz_heads *p, void *const *in) {
  lz_head_arrays arrays = {in[0], in[1], in[2], in[4], *(const float *)in[3]};
  if (p->bias.element == LZ_ELEMENT_BOOL) {
    arrays.if_true = *(const float *)in[5];
    arrays.if_false = *(const float *)in[6];
  }
  return arrays;
}

static bool attention(const lz_cpu *cpu, const lz_heads *p, void *const *in, void *const *out) {
  lz_head_arrays arrays = head_arrays_of(p, in);
  arrays.out = out[0];
  arrays.log_sum_exp = out[1];
  return lz_heads_attend(cpu, p, &arrays);
}

static bool attention_gradient(const lz_cpu *cpu, const lz_heads *p, void *const *in, void *const *out) {
  lz_head_arrays arrays = head_arrays_of(p, in + 3);
  arrays.dout = in[0];
  arrays.out = in[1];
  arrays.log_sum_exp = in[2];
  arrays.dq = out[0];
  arrays.dk = out[1];
  arrays.dv = out[2];
  return lz_heads_attend_gradient(cpu, p, &arrays);
}

static bool fusion(const lz_cpu *cpu, const lz_fusion *p, void *const *in, void *const *out) {
  return lz_fusion_run(cpu, p, in, out);
}

static bool pair_up(const lz_cpu *cpu, const lz_row_pairs *p, void *const *in, void *const *out) {
  return lz_rows_pair_up(cpu, *p, in[0], out[0]);
}

static bool random_words(const lz_cpu *cpu, const int64_t *count, void *const *in, void *const *out) {
  return lz_random_words(cpu, *count, in[0], out[0]);
}

static bool order(const lz_cpu *cpu, const lz_ordering *p, void *const *in, void *const *out) {
  return lz_rows_order(cpu, p, in[0], out[0]);
}

static bool transpose(const lz_cpu *cpu, const lz_matrices *p, void *const *in, void *const *out) {
  return lz_matrices_transpose(cpu, *p, in[0], out[0]);
}

bool lz_kernel_call_run(lz_kernel_call call, const lz_cpu *cpu, const void *params,
                        const lz_call_buffers *buffers) {
#define CASE(NAME, name, ...) \
  case LZ_CALL_##NAME: \
    return name(cpu, params, buffers->operands, buffers->results);
#define LAYER_CASE(NAME, name, ...) CASE(NAME, lz_run_##name##_call, )
  switch (call) {
    LZ_CORE_CALLS(CASE)
    LZ_LAYER_CALLS(LAYER_CASE)
    default: return false;
  }
}
