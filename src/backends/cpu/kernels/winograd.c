#include "backends/cpu/kernels/winograd.h"

#include <limits.h>

#include "backends/cpu/reference/half.h"

// Two factors whose product is exact in float32 cannot both span more bits than this.
enum { MOST_EXACT_BITS = 12 };
enum { PARTS_AHEAD = 16 };

static float value_at(const void *values, lz_element element, int64_t at) {
  if (element == LZ_ELEMENT_WORD) return ((const float *)values)[at];
  const uint16_t half = ((const uint16_t *)values)[at];
  return element == LZ_ELEMENT_BF16 ? lz_widen_BF16(half) : lz_widen_F16(half);
}

// Ordinary data is told from its first few values. Subnormals alone count as coarse: a transform would round
// them to whole multiples of the least.
static bool is_coarse(const void *values, lz_element element, int64_t first, int64_t count) {
  int highest = INT_MIN / 2, lowest = INT_MAX / 2;
  bool is_blank = true;
  for (int64_t i = 0; i < count && highest - lowest < MOST_EXACT_BITS; i++) {
    const uint32_t bits = lz_float_to_word(value_at(values, element, first + i));
    const int exponent = (int)(bits >> 23 & 0xFF);
    is_blank &= bits << 1 == 0;
    if (exponent == 0) continue;
    const int last_bit = exponent - 23 + __builtin_ctz(bits | 1U << 23);
    highest = exponent > highest ? exponent : highest;
    lowest = last_bit < lowest ? last_bit : lowest;
  }
  return !is_blank && highest - lowest < MOST_EXACT_BITS;
}

bool lz_has_coarse_weights(const void *values, lz_element element, int64_t parts, int64_t part_count) {
  for (int64_t i = 0; i < parts; i++) {
    __builtin_prefetch((const char *)values +
                       (i + PARTS_AHEAD) * part_count * lz_weight_bytes(element, false));
    if (is_coarse(values, element, i * part_count, part_count)) return true;
  }
  return false;
}

void lz_planes_multiply(const lz_simd *simd, lz_multiply_args gemm, const lz_planes *a, const lz_planes *b,
                        const lz_planes *c, const lz_runs later[2]) {
  for (int64_t plane = 0; plane < LZ_WINOGRAD_PLANES; plane++) {
    gemm.a = a->data + plane * a->plane_stride;
    gemm.b = b->data + plane * b->plane_stride;
    gemm.c = c->data + plane * c->plane_stride;
    lz_fetch fetch = {0};
    for (int i = 0; i < 2; i++) lz_fetch_add(&fetch, lz_runs_share(later[i], plane, LZ_WINOGRAD_PLANES));
    lz_fetch_during(&fetch, simd, &gemm);
    simd->multiply(&gemm);
  }
}
