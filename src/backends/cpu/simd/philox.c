// Philox 4x32 with 10 rounds (Salmon and others, 2011), with a counter in each lane.
#include "backends/cpu/simd/functions.h"

typedef uint64_t wide __attribute__((vector_size(sizeof(lz_vec))));

// Of the low half of each 64 bits.
LZ_INLINE wide multiply_halves(wide x, uint32_t factor) {
#if defined(LZ_VEC_AVX512)
  return (wide)_mm512_mul_epu32((__m512i)x, _mm512_set1_epi64(factor));
#elif defined(LZ_VEC_AVX2)
  return (wide)_mm256_mul_epu32((__m256i)x, _mm256_set1_epi64x(factor));
#else
  return (x & UINT32_MAX) * factor;
#endif
}

void LZ_SIMD(philox)(const lz_philox_args *args) {
  // Each word is the low half of a 64-bit lane, and what the high half holds does not matter.
  enum { COUNTERS = LZ_LANES / 2, WORDS = 4 * COUNTERS };
  wide lanes;
  LZ_UNROLL for (int i = 0; i < COUNTERS; i++) lanes[i] = (uint64_t)i;
  const lz_philox_args p = *args;  // A copy cannot alias the stores.
  for (int64_t at = p.first; at < p.end; at += WORDS) {
    const wide low = lanes + (p.counter_low + (uint64_t)at / 4),
               high = p.counter_high - (wide)(low < p.counter_low);
    wide a = low, b = low >> 32, c = high, d = high >> 32;
    uint32_t key_low = (uint32_t)p.key, key_high = (uint32_t)(p.key >> 32);
    LZ_UNROLL for (int round = 0; round < 10; round++, key_low += 0x9E3779B9, key_high += 0xBB67AE85) {
      const wide first = multiply_halves(a, 0xD2511F53), second = multiply_halves(c, 0xCD9E8D57);
      a = second >> 32 ^ b ^ key_low;
      c = first >> 32 ^ d ^ key_high;
      b = second;
      d = first;
    }
    const wide front = (a & UINT32_MAX) | b << 32, back = (c & UINT32_MAX) | d << 32;
    uint64_t pairs[2 * COUNTERS];
    LZ_UNROLL for (int i = 0; i < COUNTERS; i++) {
      pairs[2 * i] = front[i];
      pairs[2 * i + 1] = back[i];
    }
    if (at + WORDS <= p.end) {
      memcpy(p.out + at, pairs, sizeof pairs);
    } else {
      memcpy(p.out + at, pairs, (size_t)(p.end - at) * sizeof(uint32_t));
    }
  }
}
