#include "backends/cpu/kernels/winograd.h"

#include <limits.h>
#include <string.h>

// Two factors whose product is exact in float32 cannot both span more bits than this.
enum { MOST_EXACT_BITS = 12 };

// Ordinary data is told from its first few values. Subnormals alone count as coarse: a transform would round
// them to whole multiples of the least.
static bool is_coarse(const float *values, int64_t count) {
  int highest = INT_MIN / 2, lowest = INT_MAX / 2;
  bool is_blank = true;
  for (int64_t i = 0; i < count && highest - lowest < MOST_EXACT_BITS; i++) {
    uint32_t bits;
    memcpy(&bits, &values[i], sizeof bits);
    const int exponent = (int)(bits >> 23 & 0xFF);
    is_blank &= bits << 1 == 0;
    if (exponent == 0) continue;
    const int last_bit = exponent - 23 + __builtin_ctz(bits | 1U << 23);
    highest = exponent > highest ? exponent : highest;
    lowest = last_bit < lowest ? last_bit : lowest;
  }
  return !is_blank && highest - lowest < MOST_EXACT_BITS;
}

bool lz_has_coarse_part(const float *values, int64_t parts, int64_t part_floats) {
  for (int64_t i = 0; i < parts; i++) {
    if (is_coarse(values + i * part_floats, part_floats)) return true;
  }
  return false;
}
