// What the elementwise families share: the shapes of their rows, and pieces of formulas.
#ifndef LZ_OPS_FORMULA_H_
#define LZ_OPS_FORMULA_H_

#include "ir/arithmetic.h"
#include "ops/call.h"

// For a row's `promotes`. Named arguments take part in promotion also when they are numbers.
enum { LZ_FIRST_TWO = LZ_ARG(0) | LZ_ARG(1), LZ_FIRST_THREE = LZ_FIRST_TWO | LZ_ARG(2) };

// For a row's `flags`.
enum {
  LZ_OP_POINTWISE_EACH = LZ_OP_POINTWISE | LZ_OP_FOREACH,
  LZ_OP_MATH = LZ_OP_POINTWISE | LZ_OP_TO_FLOAT,
  LZ_OP_MATH_EACH = LZ_OP_MATH | LZ_OP_FOREACH,
};

// Each defines `lower_<name>`, which applies a function of values to the wide arguments.
#define LZ_LOWER_UNARY(name, function) \
  static lz_value lower_##name(lz_call *call) { return function(lz_arg_wide(call, 0)); }
#define LZ_LOWER_BINARY(name, function) \
  static lz_value lower_##name(lz_call *call) { \
    lz_value a = lz_arg_wide(call, 0), b = lz_arg_wide(call, 1); \
    return function(a, b); \
  }

// Of a float type.
double lz_largest_finite(lz_dtype dtype);
// Up to here an ordered type, and int64, hold every whole number.
int64_t lz_last_whole_number(lz_dtype dtype);

// ---- Arguments ----

// `x` times a factor such as `alpha`. Only the default, the integer 1, is left out of the program: a float
// may be a learning rate that passes through 1.0.
lz_value lz_scale_by_arg(lz_call *call, int index, lz_value x);
// These two decline a number that the dtype cannot hold, which PyTorch refuses in most operators.
lz_value lz_arg_fitted(lz_call *call, int index, lz_dtype dtype);
static inline lz_value lz_arg_parameter(lz_call *call, int index) {
  return lz_arg_fitted(call, index, lz_wide_dtype(call));
}
// A number that the host has derived from the user's, as a run-time input of the call's wide dtype.
static inline lz_value lz_derived_number(lz_call *call, double value) {
  return lz_runtime_scalar(call->graph, lz_wide_dtype(call), lz_scalar_real(value));
}

// For the few pointwise operators whose result is contiguous whatever their arguments are.
static inline lz_value lz_as_contiguous(lz_call *call, lz_value result) {
  lz_set_result_order(call, 0, lz_axes_list(lz_axes_range(0, lz_rank(result))));
  return result;
}

// ---- Functions that are no primitive ----

// Also for bools and unsigned integers, which are their own.
lz_value lz_magnitude(lz_value x);
// -1, 0 or 1; 0 for NaN.
lz_value lz_signum(lz_value x);
// These three take floats.
lz_value lz_trunc(lz_value x);
lz_value lz_sign_bit(lz_value x);
lz_value lz_copy_sign(lz_value magnitude, lz_value sign);
// Whether it is NaN, or outside 0 to 1.
lz_value lz_is_no_probability(lz_value x);
// XLA's float32 erf levels off beside -1 and 1, an error that gelu would multiply by its argument.
lz_value lz_bounded_erf(lz_value x);

#endif  // LZ_OPS_FORMULA_H_
