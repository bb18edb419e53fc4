// Conversions between a fusion's 32-bit lanes and each lz_element in memory.
#ifndef LZ_BACKENDS_CPU_SIMD_ELEMENTS_H_
#define LZ_BACKENDS_CPU_SIMD_ELEMENTS_H_

#include "backends/cpu/simd/functions.h"

// Compilers convert well only between neighbouring widths.
typedef int8_t lz_i8vec __attribute__((vector_size(LZ_LANES)));
typedef uint8_t lz_u8vec __attribute__((vector_size(LZ_LANES)));
typedef int16_t lz_i16vec __attribute__((vector_size(LZ_LANES * sizeof(int16_t))));
typedef uint16_t lz_u16vec __attribute__((vector_size(LZ_LANES * sizeof(int16_t))));
typedef int64_t lz_i64vec __attribute__((vector_size(LZ_LANES * sizeof(int64_t))));
typedef uint64_t lz_u64vec __attribute__((vector_size(LZ_LANES * sizeof(int64_t))));

// ---- Numbers ----

// Toward zero. It saturates, and NaN becomes 0.
LZ_INLINE lz_ivec lz_vec_to_int(lz_vec x) {
  const lz_vec inside = lz_vec_select(lz_vec_abs(x) < 0x1p31F, x, (lz_vec){0});
  return __builtin_convertvector(inside, lz_ivec) | ((x >= 0x1p31F) & INT32_MAX) |
         ((x <= -0x1p31F) & INT32_MIN);
}

// To the nearest, and on a tie to even.
LZ_INLINE lz_vec lz_vec_round_to_bf16(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  const __m512i bits = (__m512i)x, below_half = (__m512i)((lz_uvec)x + 0x7FFF);
  const __m512i carried = _mm512_mask_add_epi32(
      below_half, _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000)), bits, _mm512_set1_epi32(0x8000));
  return (lz_vec)_mm512_mask_and_epi32((__m512i)lz_vec_splat(NAN),
                                       _mm512_cmp_ps_mask((__m512)x, (__m512)x, _CMP_ORD_Q), carried,
                                       _mm512_set1_epi32(-0x10000));
#else
  const lz_uvec bits = (lz_uvec)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  return lz_vec_select(lz_vec_is_nan(x), lz_vec_splat(NAN), (lz_vec)rounded);
#endif
}

enum { LZ_F16_REBIAS = (127 - 15) << 23 };

// Rounds in the same way.
LZ_INLINE lz_u16vec lz_vec_to_f16(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  return (lz_u16vec)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(LZ_VEC_AVX2) && defined(__F16C__)
  return (lz_u16vec)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT);
#else
  const lz_vec size = lz_vec_min(lz_vec_abs(x), lz_vec_splat(0x1p16F));
  const lz_uvec bits = (lz_uvec)size, normal = (bits - LZ_F16_REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;
  // The last bit of one half is worth the least subnormal.
  const lz_uvec subnormal = (lz_uvec)(size + 0.5F) & 0x7FF;
  const lz_vec number = lz_vec_select(size < 0x1p-14F, (lz_vec)subnormal, (lz_vec)normal);
  const lz_vec magnitude = lz_vec_select(lz_vec_is_nan(x), (lz_vec)((lz_uvec){0} + 0x7E00), number);
  return __builtin_convertvector((lz_uvec)magnitude | ((lz_uvec)x >> 31 << 15), lz_u16vec);
#endif
}

LZ_INLINE lz_vec lz_vec_from_f16(lz_u16vec halves) {
#if defined(LZ_VEC_AVX512)
  return (lz_vec)_mm512_cvtph_ps((__m256i)halves);
#elif defined(LZ_VEC_AVX2) && defined(__F16C__)
  return (lz_vec)_mm256_cvtph_ps((__m128i)halves);
#else
  const lz_uvec bits = __builtin_convertvector(halves, lz_uvec);
  const lz_ivec size = (lz_ivec)bits & 0x7FFF;
  const lz_ivec normal = ((size << 13) + LZ_F16_REBIAS) | ((size >= 0x7C00) & 0x7F800000);
  const lz_vec subnormal = __builtin_convertvector(size, lz_vec) * 0x1p-24F;
  return lz_vec_with_sign_of(lz_vec_select(size < 0x400, subnormal, (lz_vec)normal), (lz_vec)(bits << 16));
#endif
}

// ---- Memory ----

LZ_INLINE int64_t lz_element_bytes(lz_element element) {
#define LZ_ELEMENT_BYTES(NAME, bytes) bytes,
  static const uint8_t sizes[] = {LZ_ELEMENTS(LZ_ELEMENT_BYTES)};
#undef LZ_ELEMENT_BYTES
  return sizes[element];
}

LZ_INLINE uint32_t lz_bits_of_float(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// Element `at` of `buffer`, as a `type` that may alias anything.
#define LZ_AT(type) \
  (*(type *)memcpy(&(type){0}, (const char *)buffer + at * (int64_t)sizeof(type), sizeof(type)))

// One element, as a slot holds it.
LZ_INLINE uint32_t lz_element_read(const void *buffer, lz_element element, int64_t at) {
  if (element == LZ_ELEMENT_WORD) return LZ_AT(uint32_t);
  switch (element) {
    case LZ_ELEMENT_BF16: return (uint32_t)LZ_AT(uint16_t) << 16;
    case LZ_ELEMENT_BOOL: return LZ_AT(uint8_t) ? UINT32_MAX : 0;
    case LZ_ELEMENT_F16: return ((lz_uvec)lz_vec_from_f16((lz_u16vec){LZ_AT(uint16_t)}))[0];
    case LZ_ELEMENT_U8: return LZ_AT(uint8_t);
    case LZ_ELEMENT_I8: return (uint32_t)LZ_AT(int8_t);
    case LZ_ELEMENT_U16: return LZ_AT(uint16_t);
    case LZ_ELEMENT_I16: return (uint32_t)LZ_AT(int16_t);
    case LZ_ELEMENT_I64: return (uint32_t)LZ_AT(int64_t);
    case LZ_ELEMENT_F64: return lz_bits_of_float((float)LZ_AT(double));
    case LZ_ELEMENT_I64_CLAMPED: {
      const int64_t number = LZ_AT(int64_t);
      return (uint32_t)(number < INT32_MIN ? INT32_MIN : number > INT32_MAX ? INT32_MAX : number);
    }
    case LZ_ELEMENT_I64_AS_FLOAT: return lz_bits_of_float((float)LZ_AT(int64_t));
    case LZ_ELEMENT_POSITION: return (uint32_t)at;
    default: return lz_bits_of_float((float)at);
  }
}

#undef LZ_AT

LZ_INLINE lz_vec lz_element_repeat(const void *buffer, lz_element element, int64_t at) {
  return (lz_vec)((lz_uvec){0} + lz_element_read(buffer, element, at));
}

LZ_INLINE lz_vec lz_element_positions(lz_element element, int64_t at, int64_t stride) {
  const lz_ivec positions = (lz_ivec)((lz_uvec)lz_vec_lane_numbers() * (uint32_t)stride + (uint32_t)at);
  return element == LZ_ELEMENT_POSITION ? (lz_vec)positions : __builtin_convertvector(positions, lz_vec);
}

#define LZ_WIDEN(x, type) ((lz_vec) __builtin_convertvector(x, type))

// A whole vector of neighbours.
LZ_INLINE lz_vec lz_element_load(const void *buffer, lz_element element, int64_t at) {
  const char *from = (const char *)buffer + at * lz_element_bytes(element);
#define LZ_LANES_OF(type) (*(type *)memcpy(&(type){0}, from, sizeof(type)))
  // GCC would widen each half of the lanes by itself.
#if defined(LZ_VEC_AVX512)
  if (element == LZ_ELEMENT_BF16) return (lz_vec)((lz_uvec)_mm512_cvtepu16_epi32(LZ_LANES_OF(__m256i)) << 16);
  if (element == LZ_ELEMENT_BOOL) return (lz_vec)_mm512_cvtepi8_epi32((__m128i)(LZ_LANES_OF(lz_i8vec) != 0));
#elif defined(LZ_VEC_AVX2)
  if (element == LZ_ELEMENT_BF16) return (lz_vec)((lz_uvec)_mm256_cvtepu16_epi32(LZ_LANES_OF(__m128i)) << 16);
  if (element == LZ_ELEMENT_BOOL)
    return (lz_vec)((lz_ivec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(LZ_LANES_OF(int64_t))) > 0);
#endif
  switch (element) {
    case LZ_ELEMENT_BF16: return (lz_vec)(__builtin_convertvector(LZ_LANES_OF(lz_u16vec), lz_uvec) << 16);
    case LZ_ELEMENT_BOOL:
      return LZ_WIDEN(__builtin_convertvector(LZ_LANES_OF(lz_i8vec) != 0, lz_i16vec), lz_ivec);
    case LZ_ELEMENT_F16: return lz_vec_from_f16(LZ_LANES_OF(lz_u16vec));
    case LZ_ELEMENT_U8: return LZ_WIDEN(__builtin_convertvector(LZ_LANES_OF(lz_u8vec), lz_u16vec), lz_uvec);
    case LZ_ELEMENT_I8: return LZ_WIDEN(__builtin_convertvector(LZ_LANES_OF(lz_i8vec), lz_i16vec), lz_ivec);
    case LZ_ELEMENT_U16: return LZ_WIDEN(LZ_LANES_OF(lz_u16vec), lz_uvec);
    case LZ_ELEMENT_I16: return LZ_WIDEN(LZ_LANES_OF(lz_i16vec), lz_ivec);
    case LZ_ELEMENT_I64: return (lz_vec) __builtin_convertvector(LZ_LANES_OF(lz_u64vec), lz_uvec);
    case LZ_ELEMENT_F64: return __builtin_convertvector(LZ_LANES_OF(lz_dvec), lz_vec);
    case LZ_ELEMENT_I64_CLAMPED: {
      const lz_u64vec numbers = LZ_LANES_OF(lz_u64vec);
      const lz_ivec low = (lz_ivec) __builtin_convertvector(numbers, lz_uvec);
      const lz_ivec high = (lz_ivec) __builtin_convertvector(numbers >> 32, lz_uvec);
      return lz_vec_select(high == low >> 31, (lz_vec)low, (lz_vec)((high >> 31) ^ INT32_MAX));
    }
    case LZ_ELEMENT_I64_AS_FLOAT: return __builtin_convertvector(LZ_LANES_OF(lz_i64vec), lz_vec);
    default: return lz_vec_load((const float *)from);
  }
#undef LZ_LANES_OF
}

#undef LZ_WIDEN

LZ_INLINE lz_u16vec lz_vec_low_halves(lz_uvec bits) {
#if defined(LZ_VEC_AVX512)
  return (lz_u16vec)_mm512_cvtepi32_epi16((__m512i)bits);
#else
  return __builtin_convertvector(bits, lz_u16vec);
#endif
}

// The first `count` lanes, which hold values of the element's type.
LZ_INLINE void lz_element_store(lz_vec v, lz_element element, void *buffer, int64_t at, int64_t count) {
  char *to = (char *)buffer + at * lz_element_bytes(element);
  const size_t bytes = (size_t)(count * lz_element_bytes(element));
  const lz_uvec bits = element == LZ_ELEMENT_BF16 ? (lz_uvec)v >> 16 : (lz_uvec)v;
  if (element == LZ_ELEMENT_WORD) {
    lz_vec_store_first((float *)to, v, count);
  } else if (element == LZ_ELEMENT_I64) {
    const lz_i64vec wide = __builtin_convertvector((lz_ivec)v, lz_i64vec);
    memcpy(to, &wide, bytes);
  } else if (element == LZ_ELEMENT_F64) {
    const lz_dvec wide = LZ_TO_DOUBLES(v);
    memcpy(to, &wide, bytes);
  } else if (lz_element_bytes(element) == 2) {
    const lz_u16vec halves = element == LZ_ELEMENT_F16 ? lz_vec_to_f16(v) : lz_vec_low_halves(bits);
    memcpy(to, &halves, bytes);
  } else {
    lz_u8vec narrow = __builtin_convertvector(__builtin_convertvector(bits, lz_u16vec), lz_u8vec);
    if (element == LZ_ELEMENT_BOOL) narrow &= 1;
    memcpy(to, &narrow, bytes);
  }
}

#endif  // LZ_BACKENDS_CPU_SIMD_ELEMENTS_H_
