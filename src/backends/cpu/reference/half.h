// Between the 16-bit floats and float32, without branches, so that loops over them are vectorized.
#ifndef LZ_BACKENDS_CPU_REFERENCE_HALF_H_
#define LZ_BACKENDS_CPU_REFERENCE_HALF_H_

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t lz_float_to_word(float x) {
  uint32_t word = 0;
  memcpy(&word, &x, sizeof word);
  return word;
}

static inline float lz_word_to_float(uint32_t word) {
  float x = 0;
  memcpy(&x, &word, sizeof x);
  return x;
}

static inline uint32_t lz_choose_word(bool condition, uint32_t if_true, uint32_t if_false) {
  return if_false ^ ((if_true ^ if_false) & (0U - condition));
}

static inline float lz_widen_BF16(uint16_t x) { return lz_word_to_float((uint32_t)x << 16); }

static inline uint16_t lz_narrow_BF16(float x) {
  const uint32_t word = lz_float_to_word(x), rounded = word + 0x7fff + (word >> 16 & 1);
  return (uint16_t)(lz_choose_word((int32_t)(word & 0x7fffffff) > 0x7f800000, word | 0x400000, rounded) >>
                    16);
}

// The exponents' biases differ by this much, in float32's field.
enum { LZ_F16_REBIAS = (127 - 15) << 23 };

static inline float lz_widen_F16(uint16_t x) {
  const int32_t size = x & 0x7fff;
  const uint32_t normal =
      ((uint32_t)size << 13) + lz_choose_word(size >= 0x7c00, 2 * LZ_F16_REBIAS, LZ_F16_REBIAS);
  const uint32_t subnormal = lz_float_to_word((float)size * 0x1p-24F);
  return lz_word_to_float(lz_choose_word(size < 0x400, subnormal, normal) | (uint32_t)(x & 0x8000) << 16);
}

static inline uint16_t lz_narrow_F16(float x) {
  const uint32_t word = lz_float_to_word(x), size = word & 0x7fffffff;
  const uint32_t normal = (size - LZ_F16_REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
  // The last place of 0.5 is a subnormal's, so the sum does the rounding.
  const uint32_t subnormal = lz_float_to_word(lz_word_to_float(size) + 0.5F) - lz_float_to_word(0.5F);
  const uint32_t finite = lz_choose_word((int32_t)size < 0x38800000, subnormal, normal);
  const uint32_t special = lz_choose_word((int32_t)size > 0x7f800000, 0x7e00, 0x7c00);
  return (uint16_t)(lz_choose_word((int32_t)size < 0x47800000, finite, special) | (word >> 16 & 0x8000));
}

#endif  // LZ_BACKENDS_CPU_REFERENCE_HALF_H_
