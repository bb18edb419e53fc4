// Comparing elements, and choosing between them.
#include <math.h>

#include "ops/formula.h"

// Defines `lower_<name>` on the arguments as rounded to the call's dtype, which is where PyTorch compares.
#define LOWER_COMPARISON(name, function) \
  static lz_value lower_##name(lz_call *call) { \
    lz_value a = lz_arg_promoted(call, 0), b = lz_arg_promoted(call, 1); \
    return function(a, b); \
  }

static lz_value unless_nan(lz_prim prim, lz_value a, lz_value b) {
  if (!lz_is(a, LZ_KIND_FLOAT)) return lz_binary(prim, a, b);
  lz_value first = lz_select(lz_is_nan(a), b, a), second = lz_select(lz_is_nan(b), a, b);
  return lz_binary(prim, first, second);
}
static lz_value max_unless_nan(lz_value a, lz_value b) { return unless_nan(LZ_MAX, a, b); }
static lz_value min_unless_nan(lz_value a, lz_value b) { return unless_nan(LZ_MIN, a, b); }

LOWER_COMPARISON(eq, lz_eq)
LOWER_COMPARISON(ne, lz_ne)
LOWER_COMPARISON(lt, lz_lt)
LOWER_COMPARISON(le, lz_le)
LOWER_COMPARISON(gt, lz_gt)
LOWER_COMPARISON(ge, lz_ge)
LOWER_COMPARISON(fmax, max_unless_nan)
LOWER_COMPARISON(fmin, min_unless_nan)

// ---- Bounds ----

static lz_value bound(lz_call *call, lz_prim prim, lz_value x, int index) {
  return lz_arg_is_none(call, index) ? x : lz_binary(prim, x, lz_arg_fitted(call, index, call->dtype));
}

static lz_value maximum(lz_call *call) { return bound(call, LZ_MAX, lz_arg_promoted(call, 0), 1); }
static lz_value minimum(lz_call *call) { return bound(call, LZ_MIN, lz_arg_promoted(call, 0), 1); }

static lz_value clamp(lz_call *call) {
  if (lz_arg_is_none(call, 1) && lz_arg_is_none(call, 2)) return lz_fail(call, "needs a min or a max");
  return bound(call, LZ_MIN, maximum(call), 2);
}

// ---- Choosing ----

static lz_value mask_arg(lz_call *call, int index) {
  lz_dtype dtype = lz_arg_dtype(lz_arg_at(call, index));
  if (dtype != LZ_BOOL) return lz_fail(call, "the mask must be bool, not %s", lz_dtype_name(dtype));
  return lz_arg_value(call, index);
}

static lz_value where(lz_call *call) {
  if (lz_arg_dtype(lz_arg_at(call, 0)) == LZ_U8) return lz_decline(call, "a uint8 condition");
  lz_value condition = mask_arg(call, 0), a = lz_arg_promoted(call, 1), b = lz_arg_promoted(call, 2);
  return lz_select(condition, a, b);
}

static lz_value masked_fill(lz_call *call) {
  lz_shape value_shape = lz_arg_shape(call, 2);
  if (value_shape.rank > 0) return lz_fail(call, "the value must be 0-dim, not %s", LZ_SHOW(value_shape));
  lz_value x = lz_arg_value(call, 0), mask = mask_arg(call, 1);
  return lz_as_contiguous(call, lz_select(mask, lz_arg_fitted(call, 2, call->dtype), x));
}

static lz_value heaviside(lz_call *call) {
  if (lz_arg_dtype(lz_arg_at(call, 0)) != lz_arg_dtype(lz_arg_at(call, 1)))
    return lz_decline(call, "mixed dtypes");
  lz_value x = lz_arg_promoted(call, 0), at_zero = lz_arg_promoted(call, 1);
  lz_value step = lz_convert(lz_above(x, 0), call->dtype);
  return lz_select(lz_equals(x, 0), at_zero, step);
}

// ---- Classes of numbers ----

static lz_value nowhere(lz_value x) { return lz_zeros(lz_graph_of(x), LZ_BOOL, lz_shape_of(x)); }

static lz_value is_infinite(lz_value x) {
  if (lz_is(x, LZ_KIND_BITS)) return nowhere(x);
  if (lz_is(x, LZ_KIND_FLOAT8)) x = lz_convert(x, LZ_F32);
  if (lz_is(x, LZ_KIND_FLOAT)) return lz_equals(lz_abs(x), INFINITY);
  lz_value in_real = lz_equals(lz_abs(lz_real(x)), INFINITY);
  return lz_or(in_real, lz_equals(lz_abs(lz_imag(x)), INFINITY));
}
static lz_value is_highest(lz_value x) {
  return lz_is(x, LZ_KIND_FLOAT) ? lz_equals(x, INFINITY) : nowhere(x);
}
static lz_value is_lowest(lz_value x) {
  return lz_is(x, LZ_KIND_FLOAT) ? lz_equals(x, -INFINITY) : nowhere(x);
}
static lz_value has_sign(lz_value x) { return lz_is(x, LZ_KIND_FLOAT) ? lz_sign_bit(x) : lz_below(x, 0); }

LZ_LOWER_UNARY(isnan, lz_is_nan)
LZ_LOWER_UNARY(isinf, is_infinite)
LZ_LOWER_UNARY(isposinf, is_highest)
LZ_LOWER_UNARY(isneginf, is_lowest)
LZ_LOWER_UNARY(signbit, has_sign)

static lz_value finite_parts(lz_call *call, lz_value x) {
  double largest = lz_largest_finite(lz_dtype_of(x));
  const double defaults[] = {0, largest, -largest};
  const lz_value found[] = {lz_is_nan(x), is_highest(x), is_lowest(x)};
  for (int i = 0; i < 3; i++) {
    bool is_default = lz_arg_is_none(call, i + 1);
    x = lz_select(found[i],
                  is_default ? lz_const_like(x, defaults[i]) : lz_arg_as(call, i + 1, lz_dtype_of(x)), x);
  }
  return x;
}

static lz_value nan_to_num(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  if (!lz_is(x, LZ_KIND_COMPLEX)) return lz_is(x, LZ_KIND_FLOAT) ? finite_parts(call, x) : x;
  lz_value real = finite_parts(call, lz_real(x));
  return lz_complex(real, finite_parts(call, lz_imag(x)));
}

// clang-format off
LZ_OP_FAMILY(comparison,
  {"eq", "Tensor Scalar", lower_eq, LZ_KIND_STORED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"ne", "Tensor Scalar", lower_ne, LZ_KIND_STORED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"lt", "Tensor Scalar", lower_lt, LZ_KIND_ORDERED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"le", "Tensor Scalar", lower_le, LZ_KIND_ORDERED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"gt", "Tensor Scalar", lower_gt, LZ_KIND_ORDERED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"ge", "Tensor Scalar", lower_ge, LZ_KIND_ORDERED, LZ_OP_POINTWISE, LZ_FIRST_TWO},
  {"maximum", "default", maximum, LZ_KIND_ORDERED, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO},
  {"minimum", "default", minimum, LZ_KIND_ORDERED, LZ_OP_POINTWISE_EACH, LZ_FIRST_TWO},
  {"fmax", "default", lower_fmax, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"fmin", "default", lower_fmin, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"clamp", "default Tensor", clamp, LZ_KIND_REAL, LZ_OP_POINTWISE | LZ_OP_BINDS_NUMBERS, LZ_FIRST_THREE},
  {"clamp_min", "default Tensor", maximum, LZ_KIND_ORDERED, LZ_OP_POINTWISE_EACH | LZ_OP_BINDS_NUMBERS,
   LZ_FIRST_TWO},
  {"clamp_max", "default Tensor", minimum, LZ_KIND_ORDERED, LZ_OP_POINTWISE_EACH | LZ_OP_BINDS_NUMBERS,
   LZ_FIRST_TWO},
  {"where", "self", where, LZ_KIND_STORED, LZ_OP_POINTWISE, LZ_ARG(1) | LZ_ARG(2)},
  {"masked_fill", "Scalar Tensor", masked_fill, LZ_KIND_STORED, LZ_OP_POINTWISE, LZ_ARG(0)},
  {"heaviside", "default", heaviside, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"isnan", "default", lower_isnan, LZ_KIND_STORED, LZ_OP_POINTWISE},
  {"isinf", "default", lower_isinf, LZ_KIND_STORED, LZ_OP_POINTWISE},
  {"isposinf", "default", lower_isposinf, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"isneginf", "default", lower_isneginf, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"signbit", "default", lower_signbit, LZ_KIND_ORDERED, LZ_OP_POINTWISE},
  {"nan_to_num", "default", nan_to_num, LZ_KIND_ANY, LZ_OP_POINTWISE})
