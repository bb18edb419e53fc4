#include "base/float8.h"

#include <math.h>
#include <string.h>

static lz_float8_rounding rounding = {
    .e4m3fn_saturates = true, .e8m0fnu_is_nearest = true, .doubles_round_once = true};

void lz_runtime_set_float8_rounding(lz_float8_rounding chosen) { rounding = chosen; }

lz_float8_format lz_float8_format_of(lz_dtype dtype) {
  // clang-format off
  static const lz_float8_format kFormats[LZ_DTYPE_COUNT] = {
    //                  mantissa, bias, largest, overflow, NaN, is_signed
    [LZ_F8_E4M3]     = {3,        7,    0x7e,    0x7e,     0x7f, true},
    [LZ_F8_E5M2]     = {2,        15,   0x7b,    0x7c,     0x7f, true},
    [LZ_F8_E4M3FNUZ] = {3,        8,    0x7f,    0x80,     0x80, true},
    [LZ_F8_E5M2FNUZ] = {2,        16,   0x7f,    0x80,     0x80, true},
    [LZ_F8_E8M0]     = {0,        127,  0xfe,    0xff,     0xff, false},
    [LZ_F8_E5M3FNU]  = {3,        15,   0xfe,    0xfe,     0xff, false}};
  // clang-format on
  lz_float8_format format = kFormats[dtype];
  if (dtype == LZ_F8_E4M3 && !rounding.e4m3fn_saturates) format.overflow = format.nan;
  return format;
}

double lz_float8_largest(lz_dtype dtype) {
  const lz_float8_format format = lz_float8_format_of(dtype);
  const int one = 1 << format.mantissa_bits;
  return ldexp(one + format.largest % one, format.largest / one - format.bias - format.mantissa_bits);
}

int32_t lz_float8_first_rounded_up(void) { return rounding.e8m0fnu_is_nearest ? 0x600000 : 0x400001; }

bool lz_float8_rounds_doubles_once(void) { return rounding.doubles_round_once; }

static int code_of(double exact, const lz_float8_format *format) {
  float size = (float)exact;
  int32_t bits = 0;
  memcpy(&bits, &size, sizeof(bits));
  // To odd, after which a second rounding gives what a single one would.
  if (rounding.doubles_round_once && size != exact) bits = (bits - (size > exact)) | 1;
  memcpy(&size, &bits, sizeof(size));
  if (isinf(size)) return format->overflow;
  if (format->mantissa_bits == 0) return bits < lz_float8_first_rounded_up() ? 0 : (bits + 0x400000) >> 23;
  // Count in units of the last place. A count that rounds up to the next power carries into the exponent.
  const int least = 1 - format->bias, exponent = size < ldexpf(1, least) ? least : ilogbf(size);
  const int code = ((exponent - least) << format->mantissa_bits) +
                   (int)nearbyintf(ldexpf(size, format->mantissa_bits - exponent));
  return code < format->overflow ? code : format->overflow;
}

uint8_t lz_float8_bits(double value, lz_dtype dtype) {
  const lz_float8_format format = lz_float8_format_of(dtype);
  const int code = isnan(value) ? format.nan : code_of(fabs(value), &format);
  const bool has_sign = format.is_signed && signbit(value) && (code != 0 || format.nan != 0x80);
  return (uint8_t)(code | has_sign << 7);
}
