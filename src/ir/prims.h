// The primitive table. One list gives the enum, the names, the shape rules and the printing.
#ifndef LZ_IR_PRIMS_H_
#define LZ_IR_PRIMS_H_

#include <string.h>

#include "base/shape.h"

enum {
  // Operands have the result's shape, or rank 0, which stands for that value everywhere.
  LZ_PRIM_ELEMENTWISE = 1,
  // The result types are stated by whoever makes the node, and the rule only checks them.
  LZ_PRIM_DECLARED = 2,
  // The attributes have sizes or positions among them, so a skeleton leaves them out.
  LZ_PRIM_BOUNDS = 4,
  // Has no StableHLO op. A tuned kernel takes it whole, or it is expanded (ir/composite.h).
  LZ_PRIM_COMPOSITE = 8,
  // Its value comes from outside the program.
  LZ_PRIM_PARAMETER = 16,
};

// X(NAME, name, printed name, shape rule, kinds of the first operand, flags)
#define LZ_UNARY_PRIMS(X) \
  X(NEG, neg, "stablehlo.negate", unary, NUMBER, ELEMENTWISE) \
  X(NOT, not, "stablehlo.not", unary, BITS, ELEMENTWISE) \
  X(SIGN, sign, "stablehlo.sign", unary, NUMBER, ELEMENTWISE) \
  X(FLOOR, floor, "stablehlo.floor", unary, FLOAT, ELEMENTWISE) \
  X(CEIL, ceil, "stablehlo.ceil", unary, FLOAT, ELEMENTWISE) \
  X(ROUND, round, "stablehlo.round_nearest_even", unary, FLOAT, ELEMENTWISE) \
  X(SQRT, sqrt, "stablehlo.sqrt", unary, INEXACT, ELEMENTWISE) \
  X(RSQRT, rsqrt, "stablehlo.rsqrt", unary, INEXACT, ELEMENTWISE) \
  X(EXP, exp, "stablehlo.exponential", unary, INEXACT, ELEMENTWISE) \
  X(EXPM1, expm1, "stablehlo.exponential_minus_one", unary, INEXACT, ELEMENTWISE) \
  X(LOG, log, "stablehlo.log", unary, INEXACT, ELEMENTWISE) \
  X(LOG1P, log1p, "stablehlo.log_plus_one", unary, INEXACT, ELEMENTWISE) \
  X(LOGISTIC, logistic, "stablehlo.logistic", unary, INEXACT, ELEMENTWISE) \
  X(TANH, tanh, "stablehlo.tanh", unary, INEXACT, ELEMENTWISE) \
  X(SIN, sin, "stablehlo.sine", unary, INEXACT, ELEMENTWISE) \
  X(COS, cos, "stablehlo.cosine", unary, INEXACT, ELEMENTWISE) \
  X(TAN, tan, "stablehlo.tan", unary, INEXACT, ELEMENTWISE) \
  X(ASIN, asin, "chlo.asin", unary, INEXACT, ELEMENTWISE) \
  X(ACOS, acos, "chlo.acos", unary, INEXACT, ELEMENTWISE) \
  X(ATAN, atan, "chlo.atan", unary, INEXACT, ELEMENTWISE) \
  X(SINH, sinh, "chlo.sinh", unary, INEXACT, ELEMENTWISE) \
  X(COSH, cosh, "chlo.cosh", unary, INEXACT, ELEMENTWISE) \
  X(ASINH, asinh, "chlo.asinh", unary, INEXACT, ELEMENTWISE) \
  X(ACOSH, acosh, "chlo.acosh", unary, INEXACT, ELEMENTWISE) \
  X(ATANH, atanh, "chlo.atanh", unary, INEXACT, ELEMENTWISE) \
  X(ERF, erf, "chlo.erf", unary, FLOAT, ELEMENTWISE) \
  X(ERFC, erfc, "chlo.erfc", unary, FLOAT, ELEMENTWISE) \
  X(ERFINV, erfinv, "chlo.erf_inv", unary, FLOAT, ELEMENTWISE) \
  X(LGAMMA, lgamma, "chlo.lgamma", unary, FLOAT, ELEMENTWISE) \
  X(DIGAMMA, digamma, "chlo.digamma", unary, FLOAT, ELEMENTWISE) \
  X(ABS, abs, "stablehlo.abs", to_real, NUMBER, ELEMENTWISE) \
  X(REAL, real, "stablehlo.real", to_real, INEXACT, ELEMENTWISE) \
  X(IMAG, imag, "stablehlo.imag", to_real, INEXACT, ELEMENTWISE)

#define LZ_BINARY_PRIMS(X) \
  X(ADD, add, "stablehlo.add", binary, ANY, ELEMENTWISE) \
  X(SUB, sub, "stablehlo.subtract", binary, NUMBER, ELEMENTWISE) \
  X(MUL, mul, "stablehlo.multiply", binary, ANY, ELEMENTWISE) \
  X(DIV, div, "stablehlo.divide", binary, NUMBER, ELEMENTWISE) \
  X(REM, rem, "stablehlo.remainder", binary, REAL, ELEMENTWISE) \
  X(POW, pow, "stablehlo.power", binary, NUMBER, ELEMENTWISE) \
  X(MAX, max, "stablehlo.maximum", binary, ORDERED, ELEMENTWISE) \
  X(MIN, min, "stablehlo.minimum", binary, ORDERED, ELEMENTWISE) \
  X(ATAN2, atan2, "stablehlo.atan2", binary, FLOAT, ELEMENTWISE) \
  X(NEXTAFTER, nextafter, "chlo.next_after", binary, FLOAT, ELEMENTWISE) \
  X(ZETA, zeta, "chlo.zeta", binary, FLOAT, ELEMENTWISE) \
  X(AND, and, "stablehlo.and", binary, BITS, ELEMENTWISE) \
  X(OR, or, "stablehlo.or", binary, BITS, ELEMENTWISE) \
  X(XOR, xor, "stablehlo.xor", binary, BITS, ELEMENTWISE) \
  X(SHIFT_LEFT, shift_left, "stablehlo.shift_left", binary, INTEGER, ELEMENTWISE) \
  X(SHIFT_RIGHT, shift_right, "stablehlo.shift_right_logical", binary, INTEGER, ELEMENTWISE) \
  X(SHIFT_RIGHT_SIGNED, shift_right_signed, "stablehlo.shift_right_arithmetic", binary, INTEGER, \
    ELEMENTWISE) \
  X(COMPLEX, complex, "stablehlo.complex", to_complex, FLOAT, ELEMENTWISE)

#define LZ_OTHER_PRIMS(X) \
  X(INPUT, input, "input", leaf, STORED, DECLARED | LZ_PRIM_PARAMETER) \
  X(SCALAR, scalar, "scalar", leaf, STORED, DECLARED | LZ_PRIM_PARAMETER) \
  X(CONSTANT, constant, "stablehlo.constant", leaf, STORED, DECLARED) \
  X(IOTA, iota, "stablehlo.iota", iota, ANY, DECLARED) \
  X(COMPARE, compare, "stablehlo.compare", compare, ANY, ELEMENTWISE) \
  X(SELECT, select, "stablehlo.select", select, BOOL, ELEMENTWISE) \
  X(CONVERT, convert, "stablehlo.convert", convert, ANY, ELEMENTWISE) \
  X(BITCAST, bitcast, "stablehlo.bitcast_convert", bitcast, REAL | LZ_KIND_FLOAT8, DECLARED) \
  X(RESHAPE, reshape, "stablehlo.reshape", reshape, STORED, DECLARED) \
  X(BROADCAST, broadcast, "stablehlo.broadcast_in_dim", broadcast, STORED, DECLARED) \
  X(TRANSPOSE, transpose, "stablehlo.transpose", transpose, STORED, PLAIN) \
  X(REVERSE, reverse, "stablehlo.reverse", reverse, STORED, PLAIN) \
  X(CONCAT, concat, "stablehlo.concatenate", concat, STORED, PLAIN) \
  X(PAD, pad, "stablehlo.pad", pad, STORED, BOUNDS) \
  X(SLICE, slice, "stablehlo.slice", slice, STORED, BOUNDS) \
  X(SLICE_UPDATE, slice_update, "stablehlo.dynamic_update_slice", slice_update, STORED, BOUNDS) \
  X(GATHER, gather, "stablehlo.gather", gather, STORED, PLAIN) \
  X(SCATTER, scatter, "stablehlo.scatter", scatter, STORED, PLAIN) \
  X(REDUCE, reduce, "stablehlo.reduce", reduce, ANY, PLAIN) \
  X(ARG_REDUCE, arg_reduce, "stablehlo.reduce", arg_reduce, ORDERED, PLAIN) \
  X(REDUCE_WINDOW, reduce_window, "stablehlo.reduce_window", reduce_window, ANY, BOUNDS) \
  X(SORT, sort, "stablehlo.sort", sort, ORDERED, PLAIN) \
  X(MATMUL, matmul, "stablehlo.dot_general", matmul, NUMBER, PLAIN) \
  X(GENERAL_CONV, general_conv, "stablehlo.convolution", general_conv, NUMBER, PLAIN) \
  X(RANDOM_BITS, random_bits, "stablehlo.rng_bit_generator", random_bits, UNSIGNED, DECLARED) \
  X(FFT, fft, "stablehlo.fft", fft, INEXACT, DECLARED) \
  X(CHOLESKY, cholesky, "stablehlo.cholesky", cholesky, INEXACT, PLAIN) \
  X(TRIANGULAR_SOLVE, triangular_solve, "stablehlo.triangular_solve", triangular_solve, INEXACT, PLAIN) \
  X(SHARD, shard, "sdy.sharding_constraint", shard, STORED, PLAIN) \
  X(REPLICA_ID, replica_id, "stablehlo.replica_id", replica_id, ANY, PLAIN) \
  X(ALL_REDUCE, all_reduce, "stablehlo.all_reduce", collective, NUMBER, PLAIN) \
  X(REDUCE_SCATTER, reduce_scatter, "stablehlo.reduce_scatter", collective, NUMBER, PLAIN) \
  X(ALL_GATHER, all_gather, "stablehlo.all_gather", collective, STORED, PLAIN) \
  X(ALL_TO_ALL, all_to_all, "stablehlo.all_to_all", collective, STORED, PLAIN) \
  X(EXCHANGE_PAIRS, exchange_pairs, "stablehlo.collective_permute", exchange_pairs, STORED, PLAIN) \
  X(CUDNN_ATTENTION, cudnn_attention, "stablehlo.custom_call", cudnn_attention, FLOAT, DECLARED) \
  X(BARRIER, barrier, "stablehlo.optimization_barrier", barrier, STORED, DECLARED) \
  X(SUM_HALVES, sum_halves, "stablehlo.reduce", sum_halves, UNSIGNED, PLAIN) \
  X(ROW_MAJOR, row_major, "stablehlo.custom_call", row_major, STORED, PLAIN) \
  X(KERNEL, kernel, "kernel", kernel, STORED, DECLARED)

#define LZ_COMPOSITE_PRIMS(X) \
  X(CONV, conv, "conv", conv, NUMBER, COMPOSITE) \
  X(CONV_GRAD_INPUT, conv_grad_input, "conv_grad_input", conv_grad_input, NUMBER, \
    COMPOSITE | LZ_PRIM_DECLARED) \
  X(CONV_GRAD_WEIGHT, conv_grad_weight, "conv_grad_weight", conv_grad_weight, NUMBER, \
    COMPOSITE | LZ_PRIM_DECLARED) \
  X(MAX_POOL, max_pool, "max_pool", max_pool, REAL, COMPOSITE | LZ_PRIM_BOUNDS) \
  X(MAX_POOL_GRAD, max_pool_grad, "max_pool_grad", max_pool_grad, FLOAT, \
    COMPOSITE | LZ_PRIM_DECLARED | LZ_PRIM_BOUNDS) \
  X(SUM_POOL, sum_pool, "sum_pool", sum_pool, FLOAT, COMPOSITE | LZ_PRIM_BOUNDS) \
  X(SUM_POOL_GRAD, sum_pool_grad, "sum_pool_grad", sum_pool_grad, FLOAT, \
    COMPOSITE | LZ_PRIM_DECLARED | LZ_PRIM_BOUNDS) \
  X(RESAMPLE, resample, "resample", resample, FLOAT, COMPOSITE) \
  X(RESAMPLE_GRAD, resample_grad, "resample_grad", resample_grad, FLOAT, COMPOSITE | LZ_PRIM_DECLARED) \
  X(INT4_MATMUL, int4_matmul, "int4_matmul", int4_matmul, FLOAT, COMPOSITE) \
  X(ORDER, order, "order", order, ORDERED, COMPOSITE | LZ_PRIM_BOUNDS) \
  X(BATCH_NORM, batch_norm, "batch_norm", batch_norm, FLOAT, COMPOSITE) \
  X(BATCH_NORM_GRAD, batch_norm_grad, "batch_norm_grad", batch_norm_grad, FLOAT, COMPOSITE) \
  X(LAYER_NORM, layer_norm, "layer_norm", layer_norm, FLOAT, COMPOSITE) \
  X(LAYER_NORM_GRAD, layer_norm_grad, "layer_norm_grad", layer_norm_grad, FLOAT, COMPOSITE) \
  X(GROUP_NORM, group_norm, "group_norm", group_norm, FLOAT, COMPOSITE) \
  X(GROUP_NORM_GRAD, group_norm_grad, "group_norm_grad", group_norm_grad, FLOAT, COMPOSITE) \
  X(SOFTMAX, softmax, "softmax", softmax, FLOAT, COMPOSITE) \
  X(SOFTMAX_GRAD, softmax_grad, "softmax_grad", softmax_grad, FLOAT, COMPOSITE) \
  X(BORDER, border, "border", border, NUMBER, COMPOSITE) \
  X(BORDER_GRAD, border_grad, "border_grad", border_grad, INEXACT, COMPOSITE) \
  X(GRID_SAMPLE, grid_sample, "grid_sample", grid_sample, FLOAT, COMPOSITE) \
  X(GRID_SAMPLE_GRAD, grid_sample_grad, "grid_sample_grad", grid_sample_grad, FLOAT, COMPOSITE) \
  X(ATTENTION, attention, "attention", attention, FLOAT, COMPOSITE) \
  X(ATTENTION_GRAD, attention_grad, "attention_grad", attention_grad, FLOAT, COMPOSITE)

#define LZ_PRIMS(X) LZ_UNARY_PRIMS(X) LZ_BINARY_PRIMS(X) LZ_OTHER_PRIMS(X) LZ_COMPOSITE_PRIMS(X)

#define LZ_PRIM_ENUMERATOR(NAME, ...) LZ_##NAME,
typedef enum lz_prim { LZ_PRIMS(LZ_PRIM_ENUMERATOR) LZ_PRIM_COUNT } lz_prim;
#undef LZ_PRIM_ENUMERATOR

struct lz_node;

typedef struct lz_prim_info {
  const char *name, *hlo_name;
  // Checks a node and gives it its results, or fails its graph.
  void (*rule)(struct lz_node *node);
  int kinds, flags;
} lz_prim_info;

extern const lz_prim_info lz_prims[LZ_PRIM_COUNT];

// ---- Attributes. A node keeps them as 64-bit words, so each struct has only 64-bit fields. ----
//
// CONSTANT: lz_bits. IOTA, CONCAT, SORT: the dimension. COMPARE: lz_comparison. CONVERT: the dtype.
// BROADCAST: where each operand dimension goes. TRANSPOSE: the permutation. REVERSE: lz_axes.
// SHARD: the lz_axes that XLA may split further. MUL, DIV: none, or one word if made by lz_fusible.
// MATMUL: none, or for the tuned kernel, which then must take it, the `part_depth` of an lz_gemm.
// BARRIER: none. Its results are its operands. It is made only for XLA, so no other backend sees it. The same
// goes for these two:
// SUM_HALVES: the lz_axes to sum over. Each half of its 64-bit words is a float32, and is summed apart.
// ROW_MAJOR: none. Its result is its operand, which XLA must lay out so.
// KERNEL: which of the CPU's kernels, and then its parameters.
// PAD, SLICE, SLICE_UPDATE and REDUCE_WINDOW have one struct for each dimension.

typedef enum lz_comparison { LZ_EQ, LZ_NE, LZ_LT, LZ_LE, LZ_GT, LZ_GE } lz_comparison;

typedef struct lz_padding {
  int64_t low, high, interior;
} lz_padding;

typedef struct lz_bounds {
  int64_t start, size, step;
} lz_bounds;

// Just past the last element.
static inline int64_t lz_bounds_end(lz_bounds bounds) {
  return bounds.size ? bounds.start + (bounds.size - 1) * bounds.step + 1 : bounds.start;
}

static inline bool lz_bounds_equal(const lz_bounds *a, const lz_bounds *b, int rank) {
  return memcmp(a, b, (size_t)rank * sizeof(lz_bounds)) == 0;
}

static inline bool lz_bounds_are_apart(const lz_bounds *a, const lz_bounds *b, int rank) {
  for (int dim = 0; dim < rank; dim++) {
    if (lz_bounds_end(a[dim]) <= b[dim].start || lz_bounds_end(b[dim]) <= a[dim].start) return true;
  }
  return false;
}

typedef struct lz_reduce_attrs {
  int64_t combiner;  // ADD, MUL, MAX, MIN, AND or OR; for ARG_REDUCE, MAX or MIN.
  int64_t axes;
} lz_reduce_attrs;

// A scatter's combiner that keeps the update.
#define LZ_REPLACE LZ_PRIM_COUNT

typedef struct lz_index_attrs {
  int64_t axes;      // The dimensions that the coordinates address.
  int64_t combiner;  // For SCATTER: as for a reduction, or LZ_REPLACE.
} lz_index_attrs;

// How a window slides along one dimension.
typedef struct lz_slide {
  int64_t size, stride, dilation, pad_low, pad_high;
} lz_slide;

// How many positions it has in a dimension of `length`.
static inline int64_t lz_slide_count(lz_slide slide, int64_t length) {
  int64_t room = length + slide.pad_low + slide.pad_high - ((slide.size - 1) * slide.dilation + 1);
  return room < 0 ? 0 : room / slide.stride + 1;
}

typedef struct lz_reduce_window_attrs {
  int64_t combiner;
  lz_slide slides[LZ_MAX_RANK];  // Only the operand's rank of them are stored.
} lz_reduce_window_attrs;

#define LZ_MAX_SPATIAL 3

// StableHLO's convolution, on [batch, feature, spatial...] and [out, in, spatial...]. A pad_high below zero
// leaves out the end of the input, and is only for a GPU.
typedef struct lz_general_conv_attrs {
  int64_t feature_groups, batch_groups;
  int64_t input_dilation[LZ_MAX_SPATIAL];
  lz_slide slides[LZ_MAX_SPATIAL];
} lz_general_conv_attrs;

typedef enum lz_fft_kind { LZ_FFT_FORWARD, LZ_FFT_INVERSE, LZ_FFT_FROM_REAL, LZ_FFT_TO_REAL } lz_fft_kind;

typedef struct lz_fft_attrs {
  int64_t kind, rank;  // Over the last `rank` dimensions, 1 to 3.
} lz_fft_attrs;

typedef struct lz_solve_attrs {
  int64_t left, lower, unit_diagonal;
} lz_solve_attrs;

// Among all of a program's replicas, along dimension 0. EXCHANGE_PAIRS has instead a word for each
// replica: the one that it sends to, or -1.
typedef struct lz_collective_attrs {
  int64_t replica_count;
  int64_t combiner;  // For the two that reduce: ADD, MUL, MAX or MIN.
} lz_collective_attrs;

// From q, k, v and perhaps a bias, to the output and the log-sum-exp; or from q, k, v, the log-sum-exp, the
// output's gradient, perhaps a bias, and the output, to the gradients of q, k and v. Dimensions are as for
// lz_attention, but neighboring query heads may share a key and a value head, and the bias has every query
// and key. Two int32 vectors may come last, with how many queries and keys each batch entry has. The results
// are then unspecified for the others.
typedef struct lz_cudnn_attention_attrs {
  int64_t is_backward, has_bias, has_lengths, causal;
  // For each of q, k and v: whether it lies in memory as [batch, length, heads, width]. So does its gradient,
  // and the output lies as q does.
  int64_t interleaves_heads[3];
  double scale;
} lz_cudnn_attention_attrs;

#endif  // LZ_IR_PRIMS_H_
