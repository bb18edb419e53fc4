#include "backends/xla/passes/words.h"

#include <math.h>

enum { kWordBits = 32, kFractionBits = 52, kExponentBias = 1023, kTopExponent = 2047, kLongestLeap = 512 };

static lz_value power_of_two(lz_value like, int exponent) { return lz_const_like(like, ldexp(1, exponent)); }

static lz_value shift_left(lz_value x, int bits) { return lz_shift_left(x, lz_const_like(x, bits)); }

static lz_value shift_right(lz_value x, int bits) { return lz_shift_right(x, lz_const_like(x, bits)); }

static lz_value scale_where(lz_value condition, lz_value x, int exponent) {
  return lz_select(condition, lz_mul(x, power_of_two(x, exponent)), x);
}

static lz_value add_where(lz_value condition, lz_value x, int amount) {
  return lz_select(condition, lz_add(x, lz_const_like(x, amount)), x);
}

// Scales the magnitude into [1, 2) by powers of two, which is exact, and counts them.
static lz_value bits_of_double(lz_value x) {
  lz_value size = lz_abs(x), scaled = size, exponent = lz_const_int(lz_graph_of(x), LZ_I32, kExponentBias);
  for (int leap = kLongestLeap; leap > 0; leap /= 2) {
    lz_value is_large = lz_ge(scaled, power_of_two(x, leap)),
             is_small = lz_lt(scaled, power_of_two(x, 1 - leap));
    scaled = scale_where(is_small, scale_where(is_large, scaled, -leap), leap);
    exponent = add_where(is_small, add_where(is_large, exponent, leap), -leap);
  }
  lz_value zero = lz_const_like(x, 0), fraction = lz_sub(scaled, lz_const_like(x, 1));
  lz_value is_finite = lz_lt(size, lz_const_like(x, INFINITY)), is_zero = lz_eq(size, zero);
  fraction = lz_select(lz_and(is_finite, lz_not(is_zero)), fraction, zero);
  fraction = lz_select(lz_is_nan(x), lz_const_like(x, 0.5), fraction);
  exponent = lz_select(is_finite, exponent, lz_const_like(exponent, kTopExponent));
  exponent = lz_select(is_zero, lz_const_like(exponent, 0), exponent);

  lz_value sign = shift_right(lz_bitcast(lz_convert(x, LZ_F32), LZ_U32), kWordBits - 1);
  lz_value head = lz_or(shift_left(lz_convert(sign, LZ_U64), 2 * kWordBits - 1),
                        shift_left(lz_convert(exponent, LZ_U64), kFractionBits));
  return lz_or(head,
               lz_convert(lz_convert(lz_mul(fraction, power_of_two(x, kFractionBits)), LZ_I64), LZ_U64));
}

static lz_value double_of_bits(lz_value bits) {
  lz_value head = lz_convert(shift_right(bits, kFractionBits), LZ_I32);
  lz_value exponent = lz_and(head, lz_const_like(head, kTopExponent)), none = lz_const_like(head, 0);
  lz_value whole = lz_convert(lz_and(bits, lz_const_like(bits, ldexp(1, kFractionBits) - 1)), LZ_I64);
  lz_value fraction = lz_convert(whole, LZ_F64), zero = lz_const_like(fraction, 0);
  lz_value size = lz_add(lz_mul(fraction, power_of_two(zero, -kFractionBits)), lz_const_like(zero, 1));

  lz_value power = lz_sub(exponent, lz_const_like(head, kExponentBias)), distance = lz_abs(power);
  for (int leap = 1; leap <= kLongestLeap; leap *= 2) {
    lz_value factor = lz_select(lz_lt(power, none), power_of_two(zero, -leap), power_of_two(zero, leap));
    size = lz_select(lz_eq(lz_and(distance, lz_const_like(head, leap)), none), size, lz_mul(size, factor));
  }
  lz_value special =
      lz_select(lz_eq(fraction, zero), lz_const_like(zero, INFINITY), lz_const_like(zero, NAN));
  size = lz_select(lz_eq(exponent, lz_const_like(head, kTopExponent)), special, size);
  size = lz_select(lz_eq(exponent, none), zero, size);
  return lz_select(lz_eq(head, exponent), size, lz_neg(size));
}

lz_words lz_words_split(lz_value x) {
  lz_value bits = lz_dtype_of(x) == LZ_F64 ? bits_of_double(x) : lz_convert(x, LZ_U64);
  return (lz_words){lz_convert(bits, LZ_U32), lz_convert(shift_right(bits, kWordBits), LZ_U32)};
}

lz_value lz_words_join(lz_words words, lz_dtype dtype) {
  lz_value bits = lz_or(shift_left(lz_convert(words.high, LZ_U64), kWordBits), lz_convert(words.low, LZ_U64));
  return dtype == LZ_F64 ? double_of_bits(bits) : lz_convert(bits, dtype);
}
