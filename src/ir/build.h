// Building graphs. Each function adds a node or a few, or returns a value that is already there.
// Dimensions are never negative here. A wrong argument fails the graph (ir/graph.h).
#ifndef LZ_IR_BUILD_H_
#define LZ_IR_BUILD_H_

#include "ir/graph.h"

// ---- Leaves ----

// Part of the program: for the numbers of a formula. All have rank 0.
lz_value lz_constant(lz_graph *graph, lz_dtype dtype, lz_scalar value);
lz_value lz_const_like(lz_value like, double value);
lz_value lz_const_int(lz_graph *graph, lz_dtype dtype, int64_t value);
// Whether `x` is that constant everywhere.
bool lz_is_constant(lz_value x, double value);
// An input of the program, of rank 0: for every number that comes from the user.
lz_value lz_runtime_scalar(lz_graph *graph, lz_dtype dtype, lz_scalar value);
lz_value lz_runtime_bits(lz_graph *graph, lz_dtype dtype, lz_bits bits);
lz_value lz_zeros(lz_graph *graph, lz_dtype dtype, lz_shape shape);
// For positions up to `count`. TPUs emulate 64-bit integers.
static inline lz_dtype lz_index_dtype(int64_t count) { return count < INT32_MAX ? LZ_I32 : LZ_I64; }
// Each element is its index along `dim`.
lz_value lz_iota(lz_graph *graph, lz_dtype dtype, lz_shape shape, int dim);

// ---- Elementwise. Operands broadcast as in NumPy, but their dtypes must already agree. ----
//
// lz_max and lz_min return NaN if either operand is. Integer lz_div truncates, lz_rem follows the dividend,
// and both take a divisor of 0 as 1, because XLA's constant folder traps on it.

lz_value lz_unary(lz_prim prim, lz_value x);
lz_value lz_binary(lz_prim prim, lz_value a, lz_value b);

#define LZ_UNARY_FUNCTION(NAME, name, ...) \
  static inline lz_value lz_##name(lz_value x) { return lz_unary(LZ_##NAME, x); }
#define LZ_BINARY_FUNCTION(NAME, name, ...) \
  static inline lz_value lz_##name(lz_value a, lz_value b) { return lz_binary(LZ_##NAME, a, b); }
LZ_UNARY_PRIMS(LZ_UNARY_FUNCTION)
LZ_BINARY_PRIMS(LZ_BINARY_FUNCTION)
#undef LZ_UNARY_FUNCTION
#undef LZ_BINARY_FUNCTION

// A MUL or DIV that XLA may fuse with the sum that reads it. Any other is rounded first, which takes time to
// compile; this is for formulas that recur for each parameter, and whose results are only stored.
lz_value lz_fusible(lz_prim prim, lz_value a, lz_value b);

lz_value lz_compare(lz_comparison comparison, lz_value a, lz_value b);
static inline lz_value lz_eq(lz_value a, lz_value b) { return lz_compare(LZ_EQ, a, b); }
static inline lz_value lz_ne(lz_value a, lz_value b) { return lz_compare(LZ_NE, a, b); }
static inline lz_value lz_lt(lz_value a, lz_value b) { return lz_compare(LZ_LT, a, b); }
static inline lz_value lz_le(lz_value a, lz_value b) { return lz_compare(LZ_LE, a, b); }
static inline lz_value lz_gt(lz_value a, lz_value b) { return lz_compare(LZ_GT, a, b); }
static inline lz_value lz_ge(lz_value a, lz_value b) { return lz_compare(LZ_GE, a, b); }
static inline lz_value lz_is_nan(lz_value x) { return lz_ne(x, x); }
lz_value lz_select(lz_value condition, lz_value if_true, lz_value if_false);
// As PyTorch casts: complex to real drops the imaginary part, and to bool is `x != 0`.
lz_value lz_convert(lz_value x, lz_dtype dtype);
// A real value is its own conjugate.
lz_value lz_conj(lz_value x);

// ---- Moving elements ----

lz_value lz_reshape(lz_value x, lz_shape shape);
static inline lz_value lz_flatten(lz_value x) { return lz_reshape(x, LZ_SHAPE(lz_count(x))); }
// The same bytes as a flat list of `dtype`, unless the element sizes agree: then the shape is kept.
lz_value lz_bitcast(lz_value x, lz_dtype dtype);
// Dimension i of the result is dimension order.dims[i] of `x`.
lz_value lz_transpose(lz_value x, lz_shape order);
lz_value lz_swap_dims(lz_value x, int a, int b);
lz_value lz_move_dim(lz_value x, int from, int to);
lz_shape lz_permutation_inverse(lz_shape order);
// As in NumPy: aligned at the last dimension.
lz_value lz_broadcast(lz_value x, lz_shape shape);
// The dimensions of `x` become `axes` of the result. This undoes a reduction over the other axes.
lz_value lz_broadcast_along(lz_value x, lz_shape shape, lz_axes axes);
lz_value lz_reverse(lz_value x, lz_axes axes);
lz_value lz_concat(const lz_value *parts, int count, int dim);
// One entry for each dimension. Negative padding removes elements. `fill` has rank 0.
lz_value lz_pad(lz_value x, lz_value fill, const lz_padding *padding);

// One entry for each dimension. Unlike the rest, these always add a node, also for a whole or empty slice.
// `starts`, unless NULL, has an integer of rank 0 for each dimension, which replaces its start at run time
// and is clamped to fit; every step must then be 1.
lz_value lz_slice(lz_value x, const lz_bounds *bounds, const lz_value *starts);
lz_value lz_slice_update(lz_value x, lz_value update, const lz_bounds *bounds, const lz_value *starts);
// The same with the starts as inputs of the program, so that it serves wherever the slice lies.
lz_value lz_dynamic_slice(lz_value x, const lz_bounds *bounds);
lz_value lz_dynamic_slice_update(lz_value x, lz_value update, const lz_bounds *bounds);
// A slice along one dimension.
lz_value lz_slice_along(lz_value x, int dim, int64_t start, int64_t size);

// The last dimension of `coordinates` holds an integer for each of `axes`. The result's shape is the other
// dimensions of `coordinates`, then the other dimensions of `x`. Coordinates out of range are clamped.
lz_value lz_gather(lz_value x, lz_value coordinates, lz_axes axes);
// The reverse: `updates` has the shape that a gather would. Those out of range are dropped.
lz_value lz_scatter(lz_prim combiner, lz_value x, lz_value coordinates, lz_axes axes, lz_value updates);

// ---- Combining elements. Each accumulates in the operand's dtype. ----

// The number that changes nothing when it is combined with another.
lz_scalar lz_identity_of(lz_prim combiner, lz_dtype dtype);
// Drops the reduced dimensions.
lz_value lz_reduce(lz_prim combiner, lz_value x, lz_axes axes);
static inline lz_value lz_sum(lz_value x, lz_axes axes) { return lz_reduce(LZ_ADD, x, axes); }
lz_value lz_mean(lz_value x, lz_axes axes);
typedef struct lz_moments {
  lz_value mean, variance;
} lz_moments;
// From a guess at a mean, the mean distance from it, and the mean square of that distance. What rounding took
// from the guess would otherwise count as spread.
lz_moments lz_moments_about(lz_value guess, lz_value offset, lz_value mean_square);
// Gives a reduced value its dimensions back, as size 1, so that it broadcasts against `shape`.
static inline lz_value lz_keep_dims(lz_value reduced, lz_shape shape, lz_axes axes) {
  return lz_reshape(reduced, lz_shape_collapse(shape, axes));
}
// Two results: the MAX or MIN along `dim`, and its int64 index. NaN wins, and then the lowest index.
lz_value lz_arg_reduce(lz_prim combiner, lz_value x, int dim);
// One slide for each dimension. Padding is the combiner's identity.
lz_value lz_reduce_window(lz_prim combiner, lz_value x, const lz_slide *slides);
// Two results: `keys` and `payload`, of one shape, stably ordered by ascending key. Floats are in their total
// order, so make NaNs and zeros positive first.
lz_value lz_sort(lz_value keys, lz_value payload, int dim);
// [batch..., m, k] by [batch..., k, n], with equal batch dimensions.
lz_value lz_matmul(lz_value a, lz_value b);
lz_value lz_general_conv(lz_value x, lz_value weight, const lz_general_conv_attrs *attrs);

// ---- Run-time checks ----

void lz_graph_add_check(lz_graph *graph, lz_check check);
// The number of the calling thread's latest, or 0.
int lz_graph_latest_check(const lz_graph *graph);
// A vector with a bool for each check, which says whether it failed. NULL if there are none.
lz_value lz_error_flags(lz_graph *graph);

// ---- The rest ----

// The same value, which XLA must split so. `sharding` is interned.
lz_value lz_shard(lz_value x, const lz_sharding *sharding);
// The same value, of which XLA may split only these dimensions.
lz_value lz_split_only(lz_value x, lz_axes axes);
// A result for each of `values`, equal to it. XLA moves no work across it. `count` is at least 1.
lz_value lz_barrier(const lz_value *values, int count);
// Philox bits, as LZ_U32 or LZ_U64. `seed` and `offset` are LZ_U64 of rank 0; different offsets give
// independent streams.
lz_value lz_random_bits(lz_value seed, lz_value offset, lz_dtype dtype, lz_shape shape);
// Over the last `rank` dimensions. The inverse kinds divide by the length. Only LZ_FFT_TO_REAL reads
// `real_length`, the size of its last dimension.
lz_value lz_fft(lz_value x, lz_fft_kind kind, int rank, int64_t real_length);
// The lower factor; the other triangle is unspecified, and a matrix that has no factor gives NaN.
lz_value lz_cholesky(lz_value a);
lz_value lz_triangular_solve(lz_value a, lz_value b, lz_solve_attrs attrs);

#endif  // LZ_IR_BUILD_H_
