// The contract between the passes that place kernels and the executor that runs them: each kernel's name,
// operands, results and parameters. Parameters are structs of 64-bit fields, and carry all the geometry, so a
// kernel never looks at a buffer's shape.
#ifndef LZ_BACKENDS_CPU_KERNELS_CALLS_H_
#define LZ_BACKENDS_CPU_KERNELS_CALLS_H_

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/byte_gemm.h"
#include "backends/cpu/kernels/columns.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/layer_calls.h"
#include "backends/cpu/kernels/order.h"
#include "backends/cpu/kernels/pairs.h"
#include "backends/cpu/kernels/pool.h"
#include "backends/cpu/kernels/quantized.h"
#include "backends/cpu/kernels/random.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/scan.h"
#include "backends/cpu/kernels/transpose.h"

// Which parts of an `lz_epilogue` a call has. Their arrays follow its other operands, in this order.
typedef struct {
  int64_t channels;  // The length of `bias`, `scale` and `shift`.
  int64_t bias, scale, shift, residual, relu, rounds;
} lz_epilogue_parts;

typedef struct {
  lz_epilogue_parts epilogue_parts;
  lz_sweep sweep;
  int64_t in_channels, out_channels, groups;
  int64_t takes_pairs;  // Then the summed dimension counts pairs, here and below.
  int64_t filter_element;
} lz_conv_params;

typedef struct {
  lz_epilogue_parts epilogue_parts;
  int64_t a_offset, b_offset;
  lz_matrix_layout a, b, c;
  int64_t takes_pairs, part_depth, b_element;
} lz_gemm_params;

typedef struct {
  lz_epilogue_parts epilogue_parts;
  lz_columns shape;
} lz_normalize_params;

// X(NAME, name, parameters, whether they start with a fusion that the kernel applies)
#define LZ_CORE_CALLS(X) \
  X(CONV, conv, lz_conv_params, true)                            /* x, filters -> y */ \
  X(CONV_INPUT, conv_input, lz_conv_params, true)                /* dy, filters -> dx */ \
  X(CONV_FILTERS, conv_filters, lz_conv_params, false)           /* x, dy -> dfilters */ \
  X(GEMM, gemm, lz_gemm_params, true)                            /* a, b -> c */ \
  X(QUANTIZED_GEMM, quantized_gemm, lz_quantized_gemm, false)    /* x, codes, scales, [zeros] -> out */ \
  X(BYTE_GEMM, byte_gemm, lz_byte_gemm, false)                   /* a, b -> out */ \
  X(MAX_POOL, max_pool, lz_pool, false)                          /* x -> y, [positions] */ \
  X(MAX_POOL_GRADIENT, max_pool_gradient, lz_pool, false)        /* dy, positions -> dx */ \
  X(REDUCE, reduce, lz_reduction, false)                         /* x -> sums or maxima */ \
  X(SCAN, scan, lz_running, false)                               /* x -> running totals */ \
  X(RESAMPLE, resample, lz_resampling, false)                    /* x, indices, weights -> y */ \
  X(MOMENTS, moments, lz_columns, false)                         /* x -> mean, variance */ \
  X(NORMALIZE, normalize, lz_normalize_params, true)             /* x, mean -> y */ \
  X(BATCH_NORM_GRADIENT, batch_norm_gradient, lz_columns, false) /* as lz_norm_gradient */ \
  X(ATTENTION, attention, lz_heads, false)                       /* q, k, v, scale, [bias] -> out, lse */ \
  X(ATTENTION_GRADIENT, attention_gradient, lz_heads, false)     /* dout, out, lse, q... -> dq, dk, dv */ \
  X(FUSION, fusion, lz_fusion, false)                            /* buffers -> outputs */ \
  X(PAIR_UP, pair_up, lz_row_pairs, false)                       /* x -> pairs */ \
  X(RANDOM, random_words, int64_t, false)                        /* state -> so many words */ \
  X(ORDER, order, lz_ordering, false)                            /* x -> positions */ \
  X(TRANSPOSE, transpose, lz_matrices, false)                    /* x -> transposed */
#define LZ_KERNEL_CALLS(X) LZ_CORE_CALLS(X) LZ_LAYER_CALLS(X)

#define LZ_CALL_ENUMERATOR(NAME, ...) LZ_CALL_##NAME,
typedef enum { LZ_KERNEL_CALLS(LZ_CALL_ENUMERATOR) LZ_CALL_COUNT } lz_kernel_call;
#undef LZ_CALL_ENUMERATOR

typedef struct {
  const char *name, *counter;
  size_t param_bytes;
  bool fuses;
} lz_kernel_call_info;

extern const lz_kernel_call_info lz_kernel_calls[LZ_CALL_COUNT];

// A fusion's parameters go on past their struct, and a chain's end early.
static inline size_t lz_kernel_call_param_bytes(lz_kernel_call call, const void *params) {
  if (call == LZ_CALL_CHAIN) return lz_chain_bytes(params);
  return call == LZ_CALL_FUSION ? (size_t)lz_fusion_bytes(params) : lz_kernel_calls[call].param_bytes;
}

// Whether a call that is no fusion may write that result over that operand, if they are of one size.
bool lz_kernel_call_overwrites(lz_kernel_call call, const void *params, int operand, int result);

enum { LZ_CALL_MAX_OPERANDS = LZ_FUSION_MAX_INPUTS, LZ_CALL_MAX_RESULTS = LZ_FUSION_MAX_OUTPUTS };

// The entry just past a call's own is NULL, for the one that is optional.
typedef struct {
  void *operands[LZ_CALL_MAX_OPERANDS + 1], *results[LZ_CALL_MAX_RESULTS + 1];
} lz_call_buffers;

// False if there was no memory for its scratch.
bool lz_kernel_call_run(lz_kernel_call call, const lz_cpu *cpu, const void *params,
                        const lz_call_buffers *buffers);

#endif  // LZ_BACKENDS_CPU_KERNELS_CALLS_H_
