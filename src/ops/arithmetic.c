// Sums, products, quotients and powers.
#include <math.h>

#include "ops/formula.h"

static bool arg_is_kind(const lz_call *call, int index, int kinds) {
  return !lz_arg_is_none(call, index) && lz_dtype_is(lz_arg_dtype(lz_arg_at(call, index)), kinds);
}

// ---- Sums and products ----

static lz_value times_alpha(lz_call *call, int index) {
  bool inexact_alpha = arg_is_kind(call, 2, LZ_KIND_INEXACT) && lz_dtype_is(call->dtype, LZ_KIND_BITS);
  bool complex_alpha = arg_is_kind(call, 2, LZ_KIND_COMPLEX) && !lz_dtype_is(call->dtype, LZ_KIND_COMPLEX);
  if (inexact_alpha || complex_alpha || (arg_is_kind(call, 2, LZ_KIND_BOOL) && call->dtype != LZ_BOOL)) {
    const char *kind = complex_alpha ? "complex" : inexact_alpha ? "a floating point number" : "a bool";
    return lz_fail(call, "alpha must not be %s when the result is %s", kind, lz_dtype_name(call->dtype));
  }
  return lz_scale_by_arg(call, 2, lz_arg_wide(call, index));
}

static lz_value add(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0);
  return lz_add(x, times_alpha(call, 1));
}

static lz_value difference(lz_call *call, int minuend, int subtrahend) {
  if (arg_is_kind(call, 0, LZ_KIND_BOOL) || arg_is_kind(call, 1, LZ_KIND_BOOL)) {
    return lz_fail(call, "cannot subtract with a bool: use `~` to invert a mask, or `^` to compare two");
  }
  lz_value x = lz_arg_wide(call, minuend);
  return lz_sub(x, times_alpha(call, subtrahend));
}

static lz_value sub(lz_call *call) { return difference(call, 0, 1); }
static lz_value rsub(lz_call *call) { return difference(call, 1, 0); }

LZ_LOWER_BINARY(mul, lz_mul)
LZ_LOWER_BINARY(div, lz_div)

// self + value * (tensor1 `combine` tensor2)
static lz_value add_combined(lz_call *call, lz_prim combine) {
  lz_value x = lz_arg_wide(call, 0), a = lz_scale_by_arg(call, 3, lz_arg_wide(call, 1));
  return lz_add(x, lz_binary(combine, a, lz_arg_wide(call, 2)));
}

static lz_value addcmul(lz_call *call) { return add_combined(call, LZ_MUL); }

static lz_value addcdiv(lz_call *call) {
  if (arg_is_kind(call, 1, LZ_KIND_BITS) && arg_is_kind(call, 2, LZ_KIND_BITS)) {
    return lz_fail(call,
                   "cannot divide one integer tensor by another: convert one to a floating point dtype");
  }
  return add_combined(call, LZ_DIV);
}

static lz_value is_near_start(lz_value weight) { return lz_below(lz_abs(weight), 0.5); }

static lz_value from_nearer_end(lz_value weight) {
  lz_value from_end = lz_plus(weight, -1);
  return lz_select(is_near_start(weight), weight, from_end);
}

// Measured from the nearer end, so that both ends are exact.
static lz_value lerp(lz_call *call) {
  bool weight_is_typed = lz_arg_at(call, 2)->kind == LZ_ARG_TENSOR && lz_arg_shape(call, 2).rank > 0;
  lz_require_same_dtype(call, weight_is_typed ? LZ_FIRST_THREE : LZ_FIRST_TWO);
  lz_value start = lz_arg_wide(call, 0), end = lz_arg_wide(call, 1), weight = lz_arg_parameter(call, 2);
  lz_value base = lz_select(lz_derive_once(call, is_near_start, weight), start, end);
  lz_value offset = lz_derive_once(call, from_nearer_end, weight);
  return lz_add(base, lz_mul(offset, lz_sub(end, start)));
}

// ---- Rounded quotients and remainders ----

// Returns `b`, which is argument 1.
static lz_value divisor(lz_call *call, lz_value b) {
  if (!lz_is(b, LZ_KIND_INTEGER)) return b;
  if (lz_arg_equals(call, 1, 0)) return lz_fail(call, "ZeroDivisionError");
  if (lz_arg_at(call, 1)->kind == LZ_ARG_TENSOR && lz_shape_count(lz_arg_shape(call, 0)) > 0) {
    lz_check_values_at_run_time(call, lz_equals(b, 0), "ZeroDivisionError");
  }
  return b;
}

// Where rounding the quotient down differs from rounding it toward zero.
static lz_value rounds_further(lz_value rest, lz_value b) {
  lz_value negative = lz_below(rest, 0), inexact = lz_not(lz_equals(rest, 0));
  return lz_and(inexact, lz_ne(negative, lz_below(b, 0)));
}

// As in Python: floor(a / b) would be off by one where the quotient rounds up to an integer.
static lz_value floor_divide(lz_call *call) {
  lz_value a = lz_arg_wide(call, 0), b = divisor(call, lz_arg_wide(call, 1));
  lz_value rest = lz_rem(a, b), quotient = lz_div(a, b);
  lz_value borrow = lz_convert(rounds_further(rest, b), lz_dtype_of(a));
  if (lz_is(a, LZ_KIND_INTEGER)) return lz_sub(quotient, borrow);
  lz_value whole = lz_round(lz_sub(lz_div(lz_sub(a, rest), b), borrow));
  lz_value signed_whole = lz_copy_sign(whole, quotient);
  return lz_select(lz_equals(b, 0), quotient, signed_whole);
}

static lz_value div_with_mode(lz_call *call) {
  if (lz_arg_is_none(call, 2)) {
    if (lz_dtype_is(call->dtype, LZ_KIND_BITS)) call->dtype = call->default_float;
    return lower_div(call);
  }
  if (!lz_dtype_is(call->dtype, LZ_KIND_REAL)) return lz_decline(call, "rounding a bool or complex quotient");
  if (lz_arg_is(call, 2, "floor")) return floor_divide(call);
  if (!lz_arg_is(call, 2, "trunc")) return lz_fail(call, "rounding_mode must be None, 'trunc' or 'floor'");
  lz_value a = lz_arg_wide(call, 0), quotient = lz_div(a, divisor(call, lz_arg_wide(call, 1)));
  if (lz_is(a, LZ_KIND_INTEGER)) return quotient;
  // As on the CPU, a 16-bit quotient is rounded first, unless there is a single divisor.
  bool is_rounded = call->dtype != lz_dtype_of(quotient) && lz_arg_elements(call, 1) != 1;
  return lz_trunc(is_rounded ? lz_narrow(call, quotient) : quotient);
}

// Unlike other arithmetic, a remainder first rounds a number to the call's dtype.
static lz_value rounded_arg(lz_call *call, int index) {
  return lz_convert(lz_arg_promoted(call, index), lz_wide_dtype(call));
}

static lz_value truncated_remainder(lz_call *call) {
  lz_value a = rounded_arg(call, 0);
  return lz_rem(a, divisor(call, rounded_arg(call, 1)));
}

static lz_value floored_remainder(lz_call *call) {
  lz_value a = rounded_arg(call, 0), b = divisor(call, rounded_arg(call, 1));
  lz_value rest = lz_rem(a, b), wrapped = lz_add(rest, b);
  return lz_select(rounds_further(rest, b), wrapped, rest);
}

// ---- Powers ----

// XLA reads only this many bits of an integer exponent.
enum { kDigitBits = 6, kDigitLimit = 1 << kDigitBits };

static lz_value integer_power(lz_value base, lz_value exponent) {
  lz_value power = lz_const_like(base, 1), factor = base, digits = exponent;
  for (int bit = 0; bit < 8 * lz_dtype_bytes(lz_dtype_of(base)); bit += kDigitBits) {
    power = lz_mul(power, lz_pow(factor, lz_and(digits, lz_const_like(digits, kDigitLimit - 1))));
    factor = lz_square(lz_pow(factor, lz_const_like(factor, kDigitLimit >> 1)));
    digits = lz_shift_right(digits, lz_const_like(digits, kDigitBits));
  }
  // A negative power truncates to 0 unless the base is 1 or -1, for which the exponent's last bit decides.
  lz_value negative = lz_below(exponent, 0), is_unit = lz_equals(lz_magnitude(base), 1);
  return lz_replace_where(lz_and(negative, lz_not(is_unit)), 0, power);
}

// The exponents for which PyTorch, too, has a cheaper formula. NULL for any other.
static lz_value simple_power(lz_value x, double exponent) {
  if (exponent == 0) return lz_broadcast(lz_const_like(x, 1), lz_shape_of(x));
  if (exponent == 1) return x;
  if (exponent == 2) return lz_square(x);
  if (exponent == 3) return lz_mul(lz_square(x), x);
  if (exponent == 0.5 && lz_is(x, LZ_KIND_FLOAT)) return lz_sqrt(x);
  if (exponent == -0.5) return lz_rsqrt(x);
  if (exponent == -1) return lz_reciprocal(x);
  if (exponent == -2) return lz_reciprocal(lz_square(x));
  return NULL;
}

static lz_value power(lz_call *call) {
  lz_value base = lz_arg_wide(call, 0);
  bool is_integer = lz_is(base, LZ_KIND_INTEGER);
  if (lz_arg_at(call, 1)->kind == LZ_ARG_SCALAR && !arg_is_kind(call, 1, LZ_KIND_COMPLEX)) {
    double exponent = lz_arg_real(call, 1);
    if (is_integer && exponent < 0)
      return lz_fail(call, "cannot raise integers to the negative power %g", exponent);
    lz_value simple = simple_power(base, exponent);
    if (simple) return simple;
    if (is_integer && exponent < kDigitLimit) return lz_pow(base, lz_arg_wide(call, 1));
  }
  lz_value result =
      is_integer ? integer_power(base, lz_arg_parameter(call, 1)) : lz_pow(base, lz_arg_wide(call, 1));
  return lz_arg_at(call, 0)->kind == LZ_ARG_SCALAR ? lz_as_contiguous(call, result) : result;
}

// clang-format off
LZ_OP_FAMILY(arithmetic,
  {"add", "Tensor Scalar", add, LZ_KIND_ANY, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO},
  {"sub", "Tensor Scalar", sub, LZ_KIND_ANY, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO},
  {"rsub", "Tensor Scalar", rsub, LZ_KIND_ANY, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"mul", "Tensor Scalar", lower_mul, LZ_KIND_STORED, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO},
  {"div", "Tensor Scalar", lower_div, LZ_KIND_INEXACT, LZ_OP_MATH_EACH, LZ_FIRST_TWO},
  {"div", "Tensor_mode Scalar_mode", div_with_mode, LZ_KIND_ANY, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"floor_divide", "default Scalar", floor_divide, LZ_KIND_REAL, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"fmod", "Tensor Scalar", truncated_remainder, LZ_KIND_REAL, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"remainder", "Tensor Scalar Scalar_Tensor", floored_remainder, LZ_KIND_REAL, LZ_OP_POINTWISE,
   LZ_FIRST_TWO},
  {"pow", "Tensor_Tensor Tensor_Scalar Scalar", power, LZ_KIND_NUMBER, LZ_OP_POINTWISE_EACH | LZ_OP_BINDS_NUMBERS,
   LZ_FIRST_TWO},
  {"addcmul", "default", addcmul, LZ_KIND_NUMBER, LZ_OP_POINTWISE_EACH, LZ_FIRST_THREE},
  {"addcdiv", "default", addcdiv, LZ_KIND_INEXACT, LZ_OP_POINTWISE_EACH, LZ_FIRST_THREE},
  {"lerp", "Tensor Scalar", lerp, LZ_KIND_INEXACT, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO})
