// Builders of reductions, products and the other primitives that combine elements.
#include <float.h>

#include "ir/build.h"

lz_scalar lz_identity_of(lz_prim combiner, lz_dtype dtype) {
  switch (combiner) {
    case LZ_MUL: return lz_scalar_int(1);
    case LZ_AND: return lz_scalar_int(-1);
    case LZ_MAX: return lz_dtype_lowest(dtype);
    case LZ_MIN: return lz_dtype_highest(dtype);
    default: return lz_scalar_int(0);
  }
}

lz_value lz_reduce(lz_prim combiner, lz_value x, lz_axes axes) {
  lz_reduce_attrs attrs = {combiner, axes};
  return axes ? lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_REDUCE, &x, 1, LZ_ATTRS(attrs)}) : x;
}

lz_value lz_mean(lz_value x, lz_axes axes) {
  return lz_div(lz_sum(x, axes),
                lz_const_like(x, (double)lz_shape_count(lz_shape_pick(lz_shape_of(x), axes))));
}

lz_moments lz_moments_about(lz_value guess, lz_value offset, lz_value mean_square) {
  // Squares that overflow leave the variance infinite.
  lz_value largest = lz_const_like(offset, lz_dtype_of(offset) == LZ_F64 ? DBL_MAX : FLT_MAX);
  lz_value variance = lz_sub(mean_square, lz_min(lz_mul(offset, offset), largest));
  // An infinite guess has no distances.
  return (lz_moments){lz_select(lz_is_nan(offset), guess, lz_add(guess, offset)),
                      lz_max(variance, lz_const_like(variance, 0))};
}

lz_value lz_arg_reduce(lz_prim combiner, lz_value x, int dim) {
  lz_reduce_attrs attrs = {combiner, dim >= 0 && dim < LZ_MAX_RANK ? lz_axis(dim) : 0};
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_ARG_REDUCE, &x, 1, LZ_ATTRS(attrs)});
}

lz_value lz_reduce_window(lz_prim combiner, lz_value x, const lz_slide *slides) {
  lz_reduce_window_attrs attrs = {combiner};
  for (int i = 0; i < lz_rank(x); i++) attrs.slides[i] = slides[i];
  size_t bytes = offsetof(lz_reduce_window_attrs, slides) + (size_t)lz_rank(x) * sizeof(lz_slide);
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_REDUCE_WINDOW, &x, 1, &attrs, bytes});
}

lz_value lz_sort(lz_value keys, lz_value payload, int dim) {
  int64_t attr = dim;
  return lz_graph_add(lz_graph_of(keys),
                      &(lz_node_spec){LZ_SORT, LZ_OPERANDS(keys, payload), LZ_ATTRS(attr)});
}

lz_value lz_matmul(lz_value a, lz_value b) {
  return lz_graph_add(lz_graph_of(a), &(lz_node_spec){LZ_MATMUL, LZ_OPERANDS(a, b)});
}

lz_value lz_general_conv(lz_value x, lz_value weight, const lz_general_conv_attrs *attrs) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_GENERAL_CONV, LZ_OPERANDS(x, weight), LZ_ATTRS(*attrs)});
}

// The state is a key and a 128-bit counter. Elements count up its low half, so the offset is its high half.
lz_value lz_random_bits(lz_value seed, lz_value offset, lz_dtype dtype, lz_shape shape) {
  lz_value words[] = {seed, lz_const_like(seed, 0), offset};
  for (int i = 0; i < LZ_COUNT_OF(words); i++) words[i] = lz_reshape(words[i], LZ_SHAPE(1));
  lz_value state = lz_concat(words, LZ_COUNT_OF(words), 0);
  lz_type type = lz_type_make(dtype, shape);
  return lz_graph_add(lz_graph_of(seed), &(lz_node_spec){LZ_RANDOM_BITS, &state, 1, LZ_DECLARE(type)});
}

lz_value lz_fft(lz_value x, lz_fft_kind kind, int rank, int64_t real_length) {
  lz_fft_attrs attrs = {kind, rank};
  lz_shape shape = lz_shape_of(x);
  int64_t *last = &shape.dims[lz_max64(shape.rank - 1, 0)];
  if (kind == LZ_FFT_FROM_REAL) *last = *last / 2 + 1;
  if (kind == LZ_FFT_TO_REAL) *last = real_length;
  lz_dtype dtype = kind == LZ_FFT_TO_REAL ? lz_dtype_real(lz_dtype_of(x)) : lz_dtype_complex(lz_dtype_of(x));
  lz_type type = lz_type_make(dtype, shape);
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_FFT, &x, 1, LZ_ATTRS(attrs), LZ_DECLARE(type)});
}

lz_value lz_cholesky(lz_value a) { return lz_graph_add(lz_graph_of(a), &(lz_node_spec){LZ_CHOLESKY, &a, 1}); }

lz_value lz_triangular_solve(lz_value a, lz_value b, lz_solve_attrs attrs) {
  return lz_graph_add(lz_graph_of(a),
                      &(lz_node_spec){LZ_TRIANGULAR_SOLVE, LZ_OPERANDS(a, b), LZ_ATTRS(attrs)});
}
