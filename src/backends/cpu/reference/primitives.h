// What evaluates each primitive. Private to this folder. All are as lz_evaluate, and get no empty result.
#ifndef LZ_BACKENDS_CPU_REFERENCE_PRIMITIVES_H_
#define LZ_BACKENDS_CPU_REFERENCE_PRIMITIVES_H_

#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/nest.h"
#include "backends/cpu/reference/ranges.h"

typedef bool lz_evaluator(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                          void *const *results);

lz_evaluator lz_evaluate_elementwise, lz_evaluate_iota;
lz_evaluator lz_evaluate_broadcast, lz_evaluate_transpose, lz_evaluate_reverse, lz_evaluate_concat,
    lz_evaluate_pad, lz_evaluate_slice, lz_evaluate_slice_update;
lz_evaluator lz_evaluate_gather, lz_evaluate_scatter;
lz_evaluator lz_evaluate_arg_reduce, lz_evaluate_reduce_window, lz_evaluate_sort;
lz_evaluator lz_evaluate_matmul, lz_evaluate_general_conv, lz_evaluate_cholesky, lz_evaluate_triangular_solve;

// A row-major array as [outer, length, inner], around one of its dimensions.
typedef struct {
  int64_t outer, length, inner;
} lz_lines;

static inline lz_lines lz_lines_along(const lz_shape *shape, int dim) {
  lz_lines lines = {1, shape->dims[dim], 1};
  for (int i = 0; i < dim; i++) lines.outer *= shape->dims[i];
  for (int i = dim + 1; i < shape->rank; i++) lines.inner *= shape->dims[i];
  return lines;
}

// The first of the positions 0, 1, ... that reaches `distance` in steps of `step`.
static inline int64_t lz_steps_to_reach(int64_t distance, int64_t step) {
  return distance > 0 ? lz_ceil_div(distance, step) : 0;
}

// An index of `dtype` that was converted to int64, in [0, highest].
static inline int64_t lz_clamp_index(lz_dtype dtype, int64_t index, int64_t highest) {
  if ((uint64_t)index <= (uint64_t)highest) return index;
  return index < 0 && dtype != LZ_U64 ? 0 : highest;
}

#endif  // LZ_BACKENDS_CPU_REFERENCE_PRIMITIVES_H_
