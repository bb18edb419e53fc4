// One vector of floats. The build compiles this folder once for each width, and defines:
//   LZ_SIMD_NAME      the suffix of that build's symbols
//   LZ_LANES          floats in a vector
//   LZ_PANEL_VECTORS  vectors across a product's tile: 2 with 16 vector registers, 4 with 32
// Any width compiles for any processor, so a machine without the instructions can still test it.
#ifndef LZ_BACKENDS_CPU_SIMD_VEC_H_
#define LZ_BACKENDS_CPU_SIMD_VEC_H_

#include <string.h>

#include "backends/cpu/simd/simd.h"

#if LZ_LANES == 16 && defined(__AVX512F__)
#define LZ_VEC_AVX512 1
#include <immintrin.h>
#elif LZ_LANES == 8 && defined(__AVX2__)
#define LZ_VEC_AVX2 1
#include <immintrin.h>
#endif

#define LZ_SIMD_JOIN_(name, suffix) lz_simd_##name##_##suffix
#define LZ_SIMD_JOIN(name, suffix) LZ_SIMD_JOIN_(name, suffix)
#define LZ_SIMD(name) LZ_SIMD_JOIN(name, LZ_SIMD_NAME)

#define LZ_SIMD_DECLARE(result, name, args) result LZ_SIMD(name)(const args *);
LZ_SIMD_ROUTINES(LZ_SIMD_DECLARE)
#undef LZ_SIMD_DECLARE

// Arrays of vectors live in registers only if their loops unroll and their sizes are constants at the call.
// With a sanitizer's checks in them, they would take minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define LZ_SANITIZED 1
#endif
#if defined(__OPTIMIZE__) && !defined(LZ_SANITIZED)
#define LZ_INLINE static inline __attribute__((always_inline))
#else
#define LZ_INLINE static inline
#endif
#if defined(LZ_SANITIZED)
#define LZ_UNROLL
#elif defined(__clang__)
#define LZ_UNROLL _Pragma("clang loop unroll(full)")
#else
#define LZ_UNROLL _Pragma("GCC unroll 16")
#endif

enum { LZ_PANEL = LZ_LANES * LZ_PANEL_VECTORS };

typedef float lz_vec __attribute__((vector_size(LZ_LANES * sizeof(float))));
typedef int32_t lz_ivec __attribute__((vector_size(LZ_LANES * sizeof(float))));
typedef float lz_unaligned_vec __attribute__((vector_size(LZ_LANES * sizeof(float)), aligned(4), may_alias));

LZ_INLINE lz_vec lz_vec_splat(float x) { return x - (lz_vec){0}; }
LZ_INLINE lz_vec lz_vec_load(const float *from) { return *(const lz_unaligned_vec *)from; }
LZ_INLINE void lz_vec_store(float *to, lz_vec v) { *(lz_unaligned_vec *)to = v; }

LZ_INLINE lz_ivec lz_vec_lane_numbers(void) {
  static const int32_t numbers[LZ_MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  lz_ivec v;
  memcpy(&v, numbers, sizeof v);
  return v;
}

LZ_INLINE lz_ivec lz_vec_lanes_below(int64_t count) {
  return lz_vec_lane_numbers() < (int32_t)(count < LZ_LANES ? count : LZ_LANES);
}

// The first `count` lanes, at least one, and zeros after them. Touches no memory beyond.
LZ_INLINE lz_vec lz_vec_load_first(const float *from, int64_t count) {
  if (count >= LZ_LANES) return lz_vec_load(from);
#if defined(LZ_VEC_AVX512)
  return (lz_vec)_mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#elif defined(LZ_VEC_AVX2)
  return (lz_vec)_mm256_maskload_ps(from, (__m256i)(lz_vec_lane_numbers() < (int32_t)count));
#else
  float lanes[LZ_LANES] = {0};
  memcpy(lanes, from, (size_t)count * sizeof(float));
  return lz_vec_load(lanes);
#endif
}

LZ_INLINE void lz_vec_store_first(float *to, lz_vec v, int64_t count) {
  if (count >= LZ_LANES) {
    lz_vec_store(to, v);
    return;
  }
#if defined(LZ_VEC_AVX512)
  _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), (__m512)v);
#else
  // In halving pieces, because AVX2's masked store is microcoded on AMD.
  float lanes[LZ_LANES];
  lz_vec_store(lanes, v);
  int64_t done = 0;
  LZ_UNROLL for (int piece = LZ_LANES / 2; piece > 0; piece /= 2) {
    if (!(count & piece)) continue;
    memcpy(to + done, lanes + done, (size_t)piece * sizeof(float));
    done += piece;
  }
#endif
}

LZ_INLINE lz_vec lz_vec_select(lz_ivec mask, lz_vec yes, lz_vec no) {
  return (lz_vec)((mask & (lz_ivec)yes) | (~mask & (lz_ivec)no));
}

LZ_INLINE lz_vec lz_vec_relu(lz_vec v) { return (lz_vec)(~(v < 0.0F) & (lz_ivec)v); }

// Keeps the compiler from fusing a product with the sum that reads it. The other builds have no such
// instruction.
LZ_INLINE lz_vec lz_vec_rounded(lz_vec product) {
#if defined(LZ_VEC_AVX512) || defined(LZ_VEC_AVX2)
  __asm__("" : "+v"(product));
#elif defined(__aarch64__) && LZ_LANES == 4
  __asm__("" : "+w"(product));
#endif
  return product;
}

LZ_INLINE float lz_vec_sum(lz_vec v) {
  LZ_UNROLL for (int half = LZ_LANES / 2; half > 0; half /= 2) {
    lz_vec other;
    LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) other[i] = v[i ^ half];
    v += other;
  }
  return v[0];
}

#endif  // LZ_BACKENDS_CPU_SIMD_VEC_H_
