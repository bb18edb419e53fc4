// One call of cuDNN's flash attention: what each GPU has a kernel for, and the lengths and layouts to give
// it. Values are as for lz_cudnn_attention_attrs.
#ifndef LZ_BACKENDS_XLA_PASSES_CUDA_FLASH_H_
#define LZ_BACKENDS_XLA_PASSES_CUDA_FLASH_H_

#include "backends/xla/lower.h"
#include "ir/composite.h"

typedef struct lz_flash {
  const lz_lowering *lowering;
  lz_value q, k, v;
  lz_value bias;       // May be NULL. No lower than lz_flash_lowest_bias.
  lz_value key_count;  // May be NULL. An int32 of rank 0, from 1 up. The later keys are padding.
  double scale;
  bool causal;
  bool trains;  // Whether it is a backward call, or one may follow.
} lz_flash;

// Whether attention on these operands, which came in `dtype`, can be made of such calls.
bool lz_flash_fits(int compute_capability, lz_dtype dtype, const lz_attention_operands *in);

// Hides a key. The kernel overflows on -inf, and on the lowest float.
double lz_flash_lowest_bias(lz_dtype dtype);

// Both return false if the plugin is known to refuse the call.
bool lz_flash_forward(const lz_flash *call, lz_value *out_output, lz_value *out_log_sum_exp);
bool lz_flash_backward(const lz_flash *call, lz_value grad, lz_value output, lz_value log_sum_exp,
                       lz_value *out_grads);

#endif  // LZ_BACKENDS_XLA_PASSES_CUDA_FLASH_H_
