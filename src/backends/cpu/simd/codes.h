// Turns vectors of codes into weights.
#ifndef LZ_BACKENDS_CPU_SIMD_CODES_H_
#define LZ_BACKENDS_CPU_SIMD_CODES_H_

#include "backends/cpu/simd/elements.h"

// Lanes of `a` and then `b`, by numbers that are constants at the call.
LZ_INLINE lz_vec lz_vec_pick(lz_vec a, lz_vec b, lz_ivec lanes) {
#ifdef __clang__
  lz_vec picked;
  LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) picked[i] = (lanes[i] < LZ_LANES ? a : b)[lanes[i] % LZ_LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

// Compilers widen bytes in two steps, or in halves.
LZ_INLINE lz_ivec lz_vec_load_bytes(const uint8_t *from) {
#if defined(LZ_VEC_AVX512)
  return (lz_ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(LZ_VEC_AVX2)
  return (lz_ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
  return (lz_ivec)lz_element_load(from, LZ_ELEMENT_I8, 0);
#endif
}

// A vector of scales or zeros. A NaN loses the low bits that rounding would carry.
LZ_INLINE lz_vec lz_vec_load_factors(const void *buffer, lz_element element, int64_t at) {
  if (element == LZ_ELEMENT_WORD) {
    const lz_vec x = lz_element_load(buffer, LZ_ELEMENT_WORD, at);
    return lz_vec_select(lz_vec_is_nan(x), lz_vec_splat(NAN), x);
  }
  if (element == LZ_ELEMENT_BF16) return lz_element_load(buffer, LZ_ELEMENT_BF16, at);
  if (element == LZ_ELEMENT_F16) return lz_element_load(buffer, LZ_ELEMENT_F16, at);
  const lz_ivec bytes = lz_vec_load_bytes((const uint8_t *)buffer + at);
  return __builtin_convertvector(element == LZ_ELEMENT_U8 ? bytes & 255 : bytes, lz_vec);
}

// `count` of them from `at` on, or none if that is negative, copied into `padded` before zeros.
static inline const void *lz_pad_factors(const void *buffer, lz_element element, int64_t at, int64_t count,
                                         lz_vec padded[2]) {
  const int64_t bytes = lz_element_bytes(element);
  padded[0] = padded[1] = (lz_vec){0};
  return count > 0 ? memcpy(padded, (const char *)buffer + at * bytes, (size_t)(count * bytes)) : padded;
}

// `mask` is 255 for unsigned bytes, and else all ones.
LZ_INLINE lz_vec lz_vec_from_bytes(const uint8_t *codes, int32_t mask, lz_vec scale, lz_vec zero,
                                   lz_element rounding) {
  const lz_vec weight = (__builtin_convertvector(lz_vec_load_bytes(codes) & mask, lz_vec) - zero) * scale;
  const lz_uvec bits = (lz_uvec)weight;
  if (rounding == LZ_ELEMENT_BF16) return (lz_vec)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return rounding == LZ_ELEMENT_F16 ? lz_vec_from_f16(lz_vec_to_f16(weight)) : weight;
}

// From the low four bits of each lane.
LZ_INLINE lz_vec lz_vec_from_nibbles(lz_uvec codes, lz_vec scale, lz_vec zero) {
#if defined(LZ_VEC_AVX512)
  const lz_vec numbers = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return (lz_vec)_mm512_permutexvar_ps((__m512i)codes, (__m512)numbers) * scale + zero;
#else
  return __builtin_convertvector((lz_ivec)(codes & 15) - 8, lz_vec) * scale + zero;
#endif
}

#endif  // LZ_BACKENDS_CPU_SIMD_CODES_H_
