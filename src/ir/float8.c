// Every step here is exact or an integer's, so no compiler can round otherwise.
#include "ir/float8.h"

#include <math.h>

#include "base/float8.h"
#include "ir/arithmetic.h"

enum { kSignBit = 0x80, kFloatMantissaBits = 23, kFloatBias = 127, kFloatInfinity = 0x7f800000 };

static lz_value masked(lz_value x, int32_t mask) { return lz_and(x, lz_const_like(x, mask)); }
static lz_value shifted_left(lz_value x, int bits) { return lz_shift_left(x, lz_const_like(x, bits)); }
static lz_value shifted_right(lz_value x, int bits) { return lz_shift_right(x, lz_const_like(x, bits)); }

// With no bitcast, which would end a fusion on the executor.
static lz_value magnitude(lz_value code, const lz_float8_format *format) {
  lz_value doublings = lz_at_least(lz_plus(shifted_right(code, format->mantissa_bits), -1), 0);
  lz_value units = lz_sub(code, shifted_left(doublings, format->mantissa_bits));
  lz_value factor = lz_shift_left(lz_const_like(code, 1), doublings);
  return lz_times(lz_mul(lz_convert(units, LZ_F32), lz_convert(factor, LZ_F32)),
                  ldexp(1, 1 - format->bias - format->mantissa_bits));
}

// The byte is a float32's exponent. But the first stands for a subnormal, which XLA would cast to zero.
static lz_value power_of_two(lz_value byte, const lz_float8_format *format, lz_dtype dtype) {
  lz_value value = lz_bitcast(shifted_left(byte, kFloatMantissaBits), LZ_F32);
  value = lz_convert(lz_replace_where(lz_equals(byte, format->nan), NAN, value), dtype);
  return lz_replace_where(lz_equals(byte, 0), ldexp(1, -format->bias), value);
}

lz_value lz_float8_decode(lz_value x, lz_dtype dtype) {
  // A matmul reads a transposed weight where it lies, but the formula would need a copy.
  if (x->node->prim == LZ_TRANSPOSE) {
    lz_value untransposed = lz_float8_decode(x->node->operands[0], dtype);
    return lz_transpose(untransposed, lz_shape_from(x->node->attrs, lz_rank(x)));
  }
  const lz_float8_format format = lz_float8_format_of(lz_dtype_of(x));
  lz_value byte = lz_convert(lz_bitcast(x, LZ_U8), LZ_I32);
  if (format.mantissa_bits == 0) return power_of_two(byte, &format, dtype);
  lz_value code = format.is_signed ? masked(byte, kSignBit - 1) : byte, value = magnitude(code, &format);
  if (format.nan != kSignBit) value = lz_replace_where(lz_above(code, format.largest), NAN, value);
  if (lz_float8_has_infinity(lz_dtype_of(x)))
    value = lz_replace_where(lz_equals(code, format.overflow), INFINITY, value);
  if (format.is_signed) value = lz_select(lz_below(byte, kSignBit), value, lz_neg(value));
  if (format.nan == kSignBit) value = lz_replace_where(lz_equals(byte, kSignBit), NAN, value);
  return lz_convert(value, dtype);
}

// `size` has the bits of the absolute value of `x`. The result may pass the format's last code.
static lz_value nearest_code(lz_value x, lz_value size, const lz_float8_format *format) {
  const int dropped = kFloatMantissaBits - format->mantissa_bits, half = 1 << (dropped - 1);
  if (format->mantissa_bits == 0) {
    return lz_replace_where(lz_below(size, lz_float8_first_rounded_up()), 0,
                            shifted_right(lz_plus(size, half), dropped));
  }
  const int32_t rebias = (kFloatBias - format->bias) << kFloatMantissaBits;
  lz_value is_odd = masked(shifted_right(size, dropped), 1);
  lz_value normal = shifted_right(lz_add(lz_plus(size, half - 1 - rebias), is_odd), dropped);
  lz_value units = lz_round(lz_times(lz_abs(x), ldexp(1, format->bias - 1 + format->mantissa_bits)));
  return lz_select(lz_below(size, rebias + (1 << kFloatMantissaBits)), lz_convert(units, LZ_I32), normal);
}

// A double is rounded to odd, after which a second rounding gives what a single one would.
static lz_value to_float32(lz_value x) {
  lz_value nearest = lz_convert(x, LZ_F32);
  if (lz_dtype_real(lz_dtype_of(x)) != LZ_F64 || !lz_float8_rounds_doubles_once()) return nearest;
  lz_value exact = lz_abs(lz_convert(x, LZ_F64)), rounded = lz_abs(lz_convert(nearest, LZ_F64));
  lz_value truncated = lz_sub(lz_bitcast(nearest, LZ_I32), lz_convert(lz_gt(rounded, exact), LZ_I32));
  return lz_bitcast(lz_or(truncated, lz_convert(lz_ne(rounded, exact), LZ_I32)), LZ_F32);
}

lz_value lz_float8_encode(lz_value x, lz_dtype dtype) {
  // The stand-in of a failed graph never gets the dtype, so lz_bitcast would come back here.
  if (lz_graph_of(x)->error) return x;
  x = to_float32(x);
  const lz_float8_format format = lz_float8_format_of(dtype);
  lz_value bits = lz_bitcast(x, LZ_I32), size = masked(bits, INT32_MAX);
  lz_value code = lz_at_most(nearest_code(x, size, &format), format.overflow);
  code = lz_replace_where(lz_above(size, kFloatInfinity), format.nan, code);
  lz_value byte = format.is_signed ? lz_or(code, masked(shifted_right(bits, 24), kSignBit)) : code;
  if (format.nan == kSignBit) byte = lz_replace_where(lz_equals(code, 0), 0, byte);
  return lz_bitcast(lz_convert(byte, LZ_U8), dtype);
}
