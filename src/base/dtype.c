#include "base/dtype.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/float8.h"

#define INFO(name, bytes, kind, torch_name, hlo_name, pjrt_name) \
  {bytes, LZ_KIND_##kind, torch_name, hlo_name},
const lz_dtype_info lz_dtypes[LZ_DTYPE_COUNT] = {LZ_DTYPES(INFO)};

lz_dtype lz_dtype_unsigned(int bytes) {
  return bytes == 1 ? LZ_U8 : bytes == 2 ? LZ_U16 : bytes == 4 ? LZ_U32 : LZ_U64;
}

double lz_scalar_to_real(lz_scalar scalar) {
  if (scalar.dtype == LZ_U64) return (double)(uint64_t)scalar.integer;
  return lz_dtype_is(scalar.dtype, LZ_KIND_BITS) ? (double)scalar.integer : scalar.real;
}

int64_t lz_scalar_to_int(lz_scalar scalar) {
  if (lz_dtype_is(scalar.dtype, LZ_KIND_BITS)) return scalar.integer;
  if (isnan(scalar.real)) return 0;
  if (scalar.real >= 0x1p63) return INT64_MAX;
  return scalar.real <= -0x1p63 ? INT64_MIN : (int64_t)scalar.real;
}

static uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

static uint64_t bfloat16_bits(float value) {
  if (isnan(value)) return 0x7fc0;
  uint32_t bits = float_bits(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

static uint64_t float16_bits(float value) {
  if (isnan(value)) return 0x7e00;
  uint64_t sign = signbit(value) ? 0x8000 : 0;
  float size = fabsf(value);
  if (size >= 65520) return sign | 0x7c00;
  // Count in units of the last place. A count that rounds up to the next power carries into the exponent.
  int exponent = size < 0x1p-14F ? -14 : ilogbf(size);
  return sign | (((uint64_t)(exponent + 14) << 10) + (uint64_t)nearbyintf(ldexpf(size, 10 - exponent)));
}

lz_bits lz_scalar_to_bits(lz_scalar scalar, lz_dtype dtype) {
  double parts[2] = {lz_scalar_to_real(scalar),
                     lz_dtype_is(scalar.dtype, LZ_KIND_COMPLEX) ? scalar.imaginary : 0};
  if (lz_dtype_is(dtype, LZ_KIND_FLOAT8)) return (lz_bits){{lz_float8_bits(parts[0], dtype)}};
  lz_bits bits = {0};
  switch (dtype) {
    case LZ_BOOL: bits.words[0] = parts[0] != 0 || parts[1] != 0; break;
    case LZ_F16: bits.words[0] = float16_bits((float)parts[0]); break;
    case LZ_BF16: bits.words[0] = bfloat16_bits((float)parts[0]); break;
    case LZ_F32: bits.words[0] = float_bits((float)parts[0]); break;
    case LZ_C64:
      bits.words[0] = float_bits((float)parts[0]) | (uint64_t)float_bits((float)parts[1]) << 32;
      break;
    case LZ_F64:
    case LZ_C128: memcpy(&bits, parts, (size_t)lz_dtype_bytes(dtype)); break;
    default:
      bits.words[0] = (uint64_t)lz_scalar_to_int(scalar) & (UINT64_MAX >> (64 - 8 * lz_dtype_bytes(dtype)));
  }
  return bits;
}

lz_scalar lz_dtype_highest(lz_dtype dtype) {
  if (lz_dtype_is(dtype, LZ_KIND_INEXACT)) return lz_scalar_real(INFINITY);
  int value_bits = dtype == LZ_BOOL ? 1 : 8 * lz_dtype_bytes(dtype) - lz_dtype_is(dtype, LZ_KIND_SIGNED);
  return (lz_scalar){dtype, .integer = (int64_t)(UINT64_MAX >> (64 - value_bits))};
}

lz_scalar lz_dtype_lowest(lz_dtype dtype) {
  if (lz_dtype_is(dtype, LZ_KIND_INEXACT)) return lz_scalar_real(-INFINITY);
  return lz_scalar_int(lz_dtype_is(dtype, LZ_KIND_SIGNED) ? -lz_dtype_highest(dtype).integer - 1 : 0);
}

bool lz_scalar_fits(lz_scalar scalar, lz_dtype dtype) {
  double value = lz_scalar_to_real(scalar);
  bool is_complex = lz_dtype_is(scalar.dtype, LZ_KIND_COMPLEX) && scalar.imaginary != 0;
  if (dtype == LZ_BOOL) return true;
  if (is_complex && !lz_dtype_is(dtype, LZ_KIND_COMPLEX)) return false;
  if (lz_dtype_is(dtype, LZ_KIND_FLOAT8))
    return isinf(value) ? lz_float8_has_infinity(dtype) : !(fabs(value) > lz_float8_largest(dtype));
  if (lz_dtype_is(dtype, LZ_KIND_INEXACT)) {
    lz_dtype part = lz_dtype_real(dtype);
    double largest = part == LZ_F16    ? 65504
                     : part == LZ_BF16 ? 0x1.fep127
                     : part == LZ_F32  ? FLT_MAX
                                       : DBL_MAX;
    return !isfinite(value) || fabs(value) <= largest;
  }
  double highest = lz_scalar_to_real(lz_dtype_highest(dtype));
  // A negative integer may wrap into an unsigned type, so that -1 is all ones.
  bool wraps = lz_dtype_is(dtype, LZ_KIND_UNSIGNED) && lz_dtype_is(scalar.dtype, LZ_KIND_BITS);
  return value <= highest && value >= (wraps ? -highest : lz_scalar_to_real(lz_dtype_lowest(dtype)));
}
