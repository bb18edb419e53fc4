// The calls of calls.h that normalize rows and groups, and that read and write by index.
#ifndef LZ_BACKENDS_CPU_KERNELS_LAYER_CALLS_H_
#define LZ_BACKENDS_CPU_KERNELS_LAYER_CALLS_H_

#include "backends/cpu/kernels/along.h"
#include "backends/cpu/kernels/chain.h"
#include "backends/cpu/kernels/groups.h"
#include "backends/cpu/kernels/interleave.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/sample.h"
#include "backends/cpu/kernels/shift.h"

// The lz_element of the first operands and results.
typedef struct {
  int64_t in[3], out[2];
} lz_row_elements;

typedef struct {
  lz_columns shape;
  lz_row_elements elements;
} lz_rows_params;

typedef struct {
  lz_softmax_form form;
  lz_row_elements elements;
} lz_softmax_params;

typedef struct {
  lz_shifting shifting;
  // For each axis: 0, or which operand has its start, as an integer of `start_bytes` that is clamped to the
  // length.
  int64_t start_operands[LZ_SHIFT_RANK], start_bytes;
} lz_shift_params;

#define LZ_LAYER_CALLS(X) \
  X(LAYER_NORM, layer_norm, lz_rows_params, false)                   /* as lz_layer_norm */ \
  X(LAYER_NORM_GRADIENT, layer_norm_gradient, lz_rows_params, false) /* as lz_layer_norm_grad */ \
  X(RMS_NORM, rms_norm, lz_rows_params, false)        /* x, epsilon, [scale] -> y, inverse_rms, [unit] */ \
  X(GROUP_NORM, group_norm, lz_channel_groups, false) /* as lz_group_norm */ \
  X(GROUP_NORM_GRADIENT, group_norm_gradient, lz_channel_groups, false)    /* as lz_group_norm_grad */ \
  X(SOFTMAX, softmax, lz_softmax_params, false)                            /* x -> y */ \
  X(SOFTMAX_GRADIENT, softmax_gradient, lz_softmax_params, false)          /* dy, y -> dx */ \
  X(CROSS_ENTROPY_GRADIENT, cross_entropy_gradient, lz_rows_params, false) /* y, classes, values -> dx */ \
  X(CHAIN, chain, lz_chain, false)                                         /* operands -> results */ \
  X(INTERLEAVE, interleave, lz_interleaving, false)                        /* x -> transposed */ \
  X(GATHER, gather, lz_along, false)                                       /* x, indices -> y */ \
  X(SCATTER, scatter, lz_along, false)                                     /* x, indices, updates -> y */ \
  X(CHECK_INDICES, check_indices, lz_index_range, false)    /* indices -> whether any is outside */ \
  X(SHIFT, shift, lz_shift_params, false)                   /* x, starts... -> y */ \
  X(SHIFT_GRADIENT, shift_gradient, lz_shift_params, false) /* dy -> dx */ \
  X(SAMPLE, sample, lz_sampling, false)                     /* x, grid -> y */ \
  X(SAMPLE_INPUT, sample_input, lz_sampling, false)         /* dy, grid -> dx */ \
  X(SAMPLE_GRID, sample_grid, lz_sampling, false)           /* dy, x, grid -> dgrid */

#define LZ_DECLARE_CALL(NAME, name, params, ...) \
  bool lz_run_##name##_call(const lz_cpu *cpu, const params *p, void *const *in, void *const *out);
LZ_LAYER_CALLS(LZ_DECLARE_CALL)
#undef LZ_DECLARE_CALL

#endif  // LZ_BACKENDS_CPU_KERNELS_LAYER_CALLS_H_
