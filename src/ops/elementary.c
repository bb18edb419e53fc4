// The functions of <math.h> and <complex.h>.
#include <math.h>

#include "ops/formula.h"

// ---- Signs and rounding ----

static lz_value sgn(lz_value x) {
  if (!lz_is(x, LZ_KIND_COMPLEX)) return lz_signum(x);
  lz_value size = lz_abs(x), real = lz_div(lz_real(x), size),
           unit = lz_complex(real, lz_div(lz_imag(x), size));
  return lz_replace_where(lz_equals(size, 0), 0, unit);
}

static lz_value absolute(lz_call *call) {
  if (call->form == LZ_FORM_IN_PLACE && lz_dtype_is(call->dtype, LZ_KIND_COMPLEX)) {
    return lz_fail(call, "cannot be in place for a complex tensor, because the result is real");
  }
  return lz_magnitude(lz_arg_wide(call, 0));
}

static lz_value round_down(lz_value x) { return lz_is(x, LZ_KIND_FLOAT) ? lz_floor(x) : x; }
static lz_value round_up(lz_value x) { return lz_is(x, LZ_KIND_FLOAT) ? lz_ceil(x) : x; }
static lz_value round_to_even(lz_value x) { return lz_is(x, LZ_KIND_FLOAT) ? lz_round(x) : x; }
static lz_value round_to_zero(lz_value x) { return lz_is(x, LZ_KIND_FLOAT) ? lz_trunc(x) : x; }
static lz_value fraction(lz_value x) { return lz_sub(x, lz_trunc(x)); }

static lz_value round_to_decimals(lz_call *call) {
  double decimals = lz_arg_real(call, 1);
  lz_value x = lz_arg_wide(call, 0), scale = lz_derived_number(call, pow(10, fabs(decimals)));
  return decimals < 0 ? lz_mul(lz_round(lz_div(x, scale)), scale) : lz_div(lz_round(lz_mul(x, scale)), scale);
}

static lz_value next_after(lz_call *call) {
  lz_value from = lz_arg_promoted(call, 0);
  lz_require_support(call, LZ_NEXTAFTER, lz_dtype_of(from));
  return lz_nextafter(from, lz_arg_promoted(call, 1));
}

LZ_LOWER_UNARY(neg, lz_neg)
LZ_LOWER_UNARY(sgn, sgn)
LZ_LOWER_UNARY(floor, round_down)
LZ_LOWER_UNARY(ceil, round_up)
LZ_LOWER_UNARY(round, round_to_even)
LZ_LOWER_UNARY(trunc, round_to_zero)
LZ_LOWER_UNARY(frac, fraction)
LZ_LOWER_BINARY(copysign, lz_copy_sign)

// ---- Branch cuts ----

// On a cut the sign of a zero chooses the side, which XLA ignores. So each of these functions is computed on
// the positive side of its cut, and mirrored. `across` is LZ_REAL or LZ_IMAG: the part that is zero on the
// cut.
static lz_value with_cut(lz_prim function, lz_prim across, lz_value z) {
  if (!lz_is(z, LZ_KIND_COMPLEX)) return lz_unary(function, z);
  lz_value mirrors = lz_sign_bit(lz_unary(across, z));
  lz_value w = lz_unary(function, lz_select(mirrors, across == LZ_IMAG ? lz_conj(z) : lz_neg(z), z));
  return lz_select(mirrors, across == LZ_IMAG ? lz_conj(w) : lz_neg(w), w);
}

static lz_value lower_sqrt(lz_call *call) { return with_cut(LZ_SQRT, LZ_IMAG, lz_arg_wide(call, 0)); }
static lz_value lower_asin(lz_call *call) { return with_cut(LZ_ASIN, LZ_IMAG, lz_arg_wide(call, 0)); }
static lz_value lower_acos(lz_call *call) { return with_cut(LZ_ACOS, LZ_IMAG, lz_arg_wide(call, 0)); }
static lz_value lower_atan(lz_call *call) { return with_cut(LZ_ATAN, LZ_REAL, lz_arg_wide(call, 0)); }
static lz_value lower_asinh(lz_call *call) { return with_cut(LZ_ASINH, LZ_REAL, lz_arg_wide(call, 0)); }
static lz_value lower_acosh(lz_call *call) { return with_cut(LZ_ACOSH, LZ_IMAG, lz_arg_wide(call, 0)); }
static lz_value lower_atanh(lz_call *call) { return with_cut(LZ_ATANH, LZ_IMAG, lz_arg_wide(call, 0)); }

// ---- Powers and logarithms ----

// Exact at integers, unlike exp(x * log(2)).
static lz_value two_to_the(lz_value x) { return lz_pow(lz_const_like(x, 2), x); }

// Exact at whole powers of the base, where a floor or a ceiling often follows.
static lz_value log_in_base(lz_value x, double base) {
  lz_value estimate = lz_times(lz_log(x), 1 / log(base));
  if (lz_is(x, LZ_KIND_COMPLEX)) return estimate;
  lz_value whole = lz_round(estimate);
  return lz_select(lz_eq(lz_pow(lz_const_like(x, base), whole), x), whole, estimate);
}
static lz_value binary_log(lz_value x) { return log_in_base(x, 2); }
static lz_value decimal_log(lz_value x) { return log_in_base(x, 10); }

static lz_value log_of_sum(lz_value a, lz_value b, double log_base) {
  // Equal infinities have no difference.
  lz_value distance = lz_abs(lz_sub(a, b));
  distance = lz_replace_where(lz_eq(a, b), 0, distance);
  lz_value rest = lz_times(lz_log1p(lz_exp(lz_times(distance, -log_base))), 1 / log_base);
  return lz_add(lz_max(a, b), rest);
}
static lz_value log_add_exp(lz_value a, lz_value b) { return log_of_sum(a, b, 1); }
static lz_value log_add_exp2(lz_value a, lz_value b) { return log_of_sum(a, b, M_LN2); }

// Scaled by the longer side, so that the squares neither overflow nor vanish.
static lz_value hypotenuse(lz_value a, lz_value b) {
  lz_value x = lz_abs(a), y = lz_abs(b), longer = lz_max(x, y), ratio = lz_div(lz_min(x, y), longer);
  lz_value length = lz_mul(longer, lz_sqrt(lz_plus(lz_square(ratio), 1)));
  length = lz_replace_where(lz_equals(longer, 0), 0, length);
  lz_value x_is_infinite = lz_equals(x, INFINITY);
  return lz_replace_where(lz_or(x_is_infinite, lz_equals(y, INFINITY)), INFINITY, length);
}

LZ_LOWER_UNARY(reciprocal, lz_reciprocal)
LZ_LOWER_UNARY(rsqrt, lz_rsqrt)
LZ_LOWER_UNARY(exp, lz_exp)
LZ_LOWER_UNARY(exp2, two_to_the)
LZ_LOWER_UNARY(expm1, lz_expm1)
LZ_LOWER_UNARY(log, lz_log)
LZ_LOWER_UNARY(log2, binary_log)
LZ_LOWER_UNARY(log10, decimal_log)
LZ_LOWER_UNARY(log1p, lz_log1p)
LZ_LOWER_BINARY(logaddexp, log_add_exp)
LZ_LOWER_BINARY(logaddexp2, log_add_exp2)
LZ_LOWER_BINARY(hypot, hypotenuse)

// ---- Circular and hyperbolic functions ----

LZ_LOWER_UNARY(sin, lz_sin)
LZ_LOWER_UNARY(cos, lz_cos)
LZ_LOWER_UNARY(tan, lz_tan)
LZ_LOWER_UNARY(sinh, lz_sinh)
LZ_LOWER_UNARY(cosh, lz_cosh)
LZ_LOWER_UNARY(tanh, lz_tanh)
LZ_LOWER_BINARY(atan2, lz_atan2)

// ---- Complex numbers ----

static lz_value phase(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0);
  if (lz_is(x, LZ_KIND_COMPLEX)) {
    lz_value imaginary = lz_imag(x);
    return lz_as_contiguous(call, lz_atan2(imaginary, lz_real(x)));
  }
  lz_value angle = lz_times(lz_convert(lz_sign_bit(x), lz_dtype_of(x)), M_PI);
  return lz_select(lz_is_nan(x), x, angle);
}

// Two float32 or two float64 tensors make a complex one, with no cast on either side.
static void require_parts(lz_call *call) {
  lz_dtype part = call->dtype, whole = lz_dtype_complex(part);
  lz_require_same_dtype(call, LZ_FIRST_TWO);
  if (part != lz_dtype_real(whole) || (call->outs && lz_arg_dtype(call->outs) != whole)) {
    lz_decline(call, "parts and a result of different precisions");
  }
}

static lz_value from_parts(lz_call *call) {
  require_parts(call);
  lz_value real = lz_arg_value(call, 0);
  return lz_complex(real, lz_arg_value(call, 1));
}

static lz_value from_polar(lz_call *call) {
  require_parts(call);
  lz_value size = lz_arg_value(call, 0), angle = lz_arg_value(call, 1), real = lz_mul(size, lz_cos(angle));
  return lz_complex(real, lz_mul(size, lz_sin(angle)));
}

LZ_LOWER_UNARY(conj, lz_conj)

// clang-format off
LZ_OP_FAMILY(elementary,
  {"neg", "default", lower_neg, LZ_KIND_NUMBER, LZ_OP_POINTWISE_EACH},
  {"abs", "default", absolute, LZ_KIND_NUMBER | LZ_KIND_FLOAT8, LZ_OP_POINTWISE_EACH},
  {"sign", "default", lower_sgn, LZ_KIND_ORDERED, LZ_OP_POINTWISE_EACH},
  {"sgn", "default", lower_sgn, LZ_KIND_ANY, LZ_OP_POINTWISE},
  {"floor", "default", lower_floor, LZ_KIND_REAL, LZ_OP_POINTWISE_EACH},
  {"ceil", "default", lower_ceil, LZ_KIND_REAL, LZ_OP_POINTWISE_EACH},
  {"round", "default", lower_round, LZ_KIND_REAL, LZ_OP_POINTWISE_EACH},
  {"round", "decimals", round_to_decimals, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"trunc", "default", lower_trunc, LZ_KIND_REAL, LZ_OP_POINTWISE_EACH},
  {"frac", "default", lower_frac, LZ_KIND_FLOAT, LZ_OP_POINTWISE_EACH},
  {"copysign", "Tensor Scalar", lower_copysign, LZ_KIND_FLOAT, LZ_OP_MATH, LZ_FIRST_TWO},
  {"nextafter", "default", next_after, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"reciprocal", "default", lower_reciprocal, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"sqrt", "default", lower_sqrt, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"rsqrt", "default", lower_rsqrt, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"exp", "default", lower_exp, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"exp2", "default", lower_exp2, LZ_KIND_INEXACT, LZ_OP_MATH},
  {"expm1", "default", lower_expm1, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"log", "default", lower_log, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"log2", "default", lower_log2, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"log10", "default", lower_log10, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"log1p", "default", lower_log1p, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"logaddexp", "default", lower_logaddexp, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"logaddexp2", "default", lower_logaddexp2, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"hypot", "default", lower_hypot, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"sin", "default", lower_sin, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"cos", "default", lower_cos, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"tan", "default", lower_tan, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"asin", "default", lower_asin, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"acos", "default", lower_acos, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"atan", "default", lower_atan, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"sinh", "default", lower_sinh, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"cosh", "default", lower_cosh, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"tanh", "default", lower_tanh, LZ_KIND_INEXACT, LZ_OP_MATH_EACH},
  {"asinh", "default", lower_asinh, LZ_KIND_INEXACT, LZ_OP_MATH},
  {"acosh", "default", lower_acosh, LZ_KIND_INEXACT, LZ_OP_MATH},
  {"atanh", "default", lower_atanh, LZ_KIND_INEXACT, LZ_OP_MATH},
  {"atan2", "default", lower_atan2, LZ_KIND_FLOAT, LZ_OP_MATH},
  {"angle", "default", phase, LZ_KIND_INEXACT, LZ_OP_MATH},
  {"_conj_physical", "default", lower_conj, LZ_KIND_ANY, LZ_OP_POINTWISE},
  {"conj_physical", "out", lower_conj, LZ_KIND_ANY, LZ_OP_POINTWISE},
  {"conj_physical_", "default", lower_conj, LZ_KIND_ANY, LZ_OP_POINTWISE},
  {"complex", "default", from_parts, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"polar", "default", from_polar, LZ_KIND_FLOAT, LZ_OP_POINTWISE})
