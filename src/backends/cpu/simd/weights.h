// What the routines of a GEMM share: reading weights of any width, and multiplying numbers or pairs.
#ifndef LZ_BACKENDS_CPU_SIMD_WEIGHTS_H_
#define LZ_BACKENDS_CPU_SIMD_WEIGHTS_H_

#include "backends/cpu/simd/elements.h"

// X(element) for those that this build reads. kernels/pairs.h explains pairs.
#ifdef LZ_PAIRS
enum { LZ_TAKES_PAIRS = true };
#define LZ_WEIGHT_ELEMENTS(X) X(WORD) X(I8)
#else
enum { LZ_TAKES_PAIRS = false };
#define LZ_WEIGHT_ELEMENTS(X) X(WORD) X(BF16) X(F16) X(I8)
#endif

LZ_INLINE lz_vec lz_vec_add_product(lz_vec sum, lz_vec a, lz_vec b) {
#ifdef LZ_PAIRS
  return (lz_vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else
  return sum + a * b;
#endif
}

// With no arithmetic, so that a pair keeps its bits.
LZ_INLINE lz_vec lz_vec_repeat(const float *from) {
  uint32_t bits;
  memcpy(&bits, from, sizeof bits);
  return (lz_vec)((lz_uvec){0} + bits);
}

LZ_INLINE const char *lz_weight_at(const void *weights, lz_element element, int64_t offset) {
  return (const char *)weights + offset * lz_weight_bytes(element, LZ_TAKES_PAIRS);
}

LZ_INLINE lz_vec lz_int8s_load(const char *from) {
#if defined(LZ_VEC_AVX512)
  const lz_ivec integers = (lz_ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
#elif defined(LZ_VEC_AVX2)
  const lz_ivec integers = (lz_ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
#else
  const lz_ivec integers = (lz_ivec)lz_element_load(from, LZ_ELEMENT_I8, 0);
#endif
  return __builtin_convertvector(integers, lz_vec);
}

LZ_INLINE lz_vec lz_weights_load(const char *from, lz_element element) {
#if defined(LZ_PAIRS)
  if (element == LZ_ELEMENT_I8)
    return (lz_vec)_mm512_cvtne2ps_pbh((__m512)lz_int8s_load(from + LZ_LANES), (__m512)lz_int8s_load(from));
#elif defined(LZ_VEC_AVX512)
  if (element == LZ_ELEMENT_BF16)
    return (lz_vec)((lz_uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
#elif defined(LZ_VEC_AVX2)
  if (element == LZ_ELEMENT_BF16)
    return (lz_vec)((lz_uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
#endif
  return element == LZ_ELEMENT_I8 ? lz_int8s_load(from) : lz_element_load(from, element, 0);
}

// The first `count`, at most a vector, and zeros after them. Touches no memory beyond.
static __attribute__((noinline, unused)) lz_vec lz_weights_load_first(const char *from, lz_element element,
                                                                      int64_t count) {
  if (element == LZ_ELEMENT_WORD) return lz_vec_load_first((const float *)from, count);
  char bytes[sizeof(lz_vec)] = {0};
  memcpy(bytes, from, (size_t)(count * lz_weight_bytes(element, LZ_TAKES_PAIRS)));
  return element == LZ_ELEMENT_I8     ? lz_weights_load(bytes, LZ_ELEMENT_I8)
         : element == LZ_ELEMENT_BF16 ? lz_weights_load(bytes, LZ_ELEMENT_BF16)
                                      : lz_weights_load(bytes, LZ_ELEMENT_F16);
}

// X(lane, size) for each lane.
#define LZ_FOUR_LANES(X, first, size) \
  X(first, size), X((first) + 1, size), X((first) + 2, size), X((first) + 3, size)
#if LZ_LANES == 4
#define LZ_EACH_LANE(X, size) LZ_FOUR_LANES(X, 0, size)
#elif LZ_LANES == 8
#define LZ_EACH_LANE(X, size) LZ_FOUR_LANES(X, 0, size), LZ_FOUR_LANES(X, 4, size)
#else
#define LZ_EACH_LANE(X, size) \
  LZ_FOUR_LANES(X, 0, size), LZ_FOUR_LANES(X, 4, size), LZ_FOUR_LANES(X, 8, size), LZ_FOUR_LANES(X, 12, size)
#endif

// In blocks of `size` lanes: the even blocks of two vectors in turn, and their odd blocks.
#define LZ_EVEN_LANE(lane, size) ((lane) & (size) ? LZ_LANES + (lane) - (size) : (lane))
#define LZ_ODD_LANE(lane, size) (LZ_EVEN_LANE(lane, size) + (size))
#define LZ_EVEN_BLOCKS(a, b, size) __builtin_shufflevector(a, b, LZ_EACH_LANE(LZ_EVEN_LANE, size))
#define LZ_ODD_BLOCKS(a, b, size) __builtin_shufflevector(a, b, LZ_EACH_LANE(LZ_ODD_LANE, size))

#endif  // LZ_BACKENDS_CPU_SIMD_WEIGHTS_H_
