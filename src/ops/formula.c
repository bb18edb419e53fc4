#include "ops/formula.h"

#include <float.h>
#include <math.h>

lz_value lz_scale_by_arg(lz_call *call, int index, lz_value x) {
  const lz_arg *factor = lz_arg_at(call, index);
  bool is_default =
      factor->kind == LZ_ARG_NONE ||
      (factor->kind == LZ_ARG_SCALAR && factor->scalar.dtype == LZ_I64 && factor->scalar.integer == 1);
  return is_default ? x : lz_mul(lz_arg_parameter(call, index), x);
}

double lz_largest_finite(lz_dtype dtype) {
  return dtype == LZ_F16 ? 65504 : dtype == LZ_BF16 ? 0x1.fep127 : dtype == LZ_F32 ? FLT_MAX : DBL_MAX;
}

int64_t lz_last_whole_number(lz_dtype dtype) {
  switch (dtype) {
    case LZ_BF16: return 1 << 8;
    case LZ_F16: return 1 << 11;
    case LZ_F32: return 1 << 24;
    case LZ_F64: return (int64_t)1 << 53;
    case LZ_U64: return INT64_MAX;
    default: return lz_dtype_highest(dtype).integer;
  }
}

static bool fits(lz_scalar number, lz_dtype dtype) {
  if (dtype == LZ_BOOL || number.dtype == LZ_BOOL) return true;
  if (lz_dtype_is(dtype, LZ_KIND_FLOAT8)) return lz_scalar_fits(number, dtype);
  double value = lz_scalar_to_real(number);
  if (lz_dtype_is(dtype, LZ_KIND_INTEGER)) {
    return value >= lz_scalar_to_real(lz_dtype_lowest(dtype)) &&
           value <= lz_scalar_to_real(lz_dtype_highest(dtype));
  }
  return !isfinite(value) || fabs(value) <= lz_largest_finite(lz_dtype_real(dtype));
}

lz_value lz_arg_fitted(lz_call *call, int index, lz_dtype dtype) {
  const lz_arg *arg = lz_arg_at(call, index);
  bool is_number = arg->kind == LZ_ARG_SCALAR || arg->kind == LZ_ARG_HOST_SCALAR;
  bool drops_a_part = lz_dtype_is(lz_arg_dtype(arg), LZ_KIND_COMPLEX) && !lz_dtype_is(dtype, LZ_KIND_COMPLEX);
  if (drops_a_part || (is_number && !fits(arg->scalar, dtype))) {
    return lz_decline(call, "a number outside the dtype's range");
  }
  return lz_arg_as(call, index, dtype);
}

lz_value lz_magnitude(lz_value x) { return lz_is(x, LZ_KIND_BOOL | LZ_KIND_UNSIGNED) ? x : lz_abs(x); }

lz_value lz_signum(lz_value x) {
  if (lz_is(x, LZ_KIND_BOOL)) return x;
  lz_value positive = lz_convert(lz_above(x, 0), lz_dtype_of(x));
  return lz_sub(positive, lz_convert(lz_below(x, 0), lz_dtype_of(x)));
}

lz_value lz_trunc(lz_value x) {
  lz_value up = lz_ceil(x), down = lz_floor(x);
  return lz_select(lz_below(x, 0), up, down);
}

lz_value lz_sign_bit(lz_value x) {
  int bytes = lz_dtype_bytes(lz_dtype_of(x));
  return lz_below(lz_bitcast(x, bytes == 2 ? LZ_I16 : bytes == 4 ? LZ_I32 : LZ_I64), 0);
}

lz_value lz_copy_sign(lz_value magnitude, lz_value sign) {
  lz_value positive = lz_abs(magnitude), negative = lz_neg(positive);
  return lz_select(lz_sign_bit(sign), negative, positive);
}

lz_value lz_is_no_probability(lz_value x) { return lz_ne(lz_at_most(lz_at_least(x, 0), 1), x); }

lz_value lz_bounded_erf(lz_value x) {
  lz_value is_level = lz_above(lz_abs(x), lz_dtype_of(x) == LZ_F64 ? 6 : 3.9), level = lz_sign(x);
  return lz_select(is_level, level, lz_erf(x));
}
