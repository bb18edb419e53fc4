// Loops along one row.
#ifndef LZ_BACKENDS_CPU_SIMD_ROW_SUMS_H_
#define LZ_BACKENDS_CPU_SIMD_ROW_SUMS_H_

#include "backends/cpu/simd/functions.h"

// Runs the statements for each vector of a row, with `at` and the `count` of its lanes that are real. That is
// a constant in all but the last, so they need no mask.
#define LZ_FOR_EACH_VECTOR(width, ...) \
  do { \
    int64_t at = 0; \
    for (; at + LZ_LANES <= (width); at += LZ_LANES) { \
      const int64_t count = LZ_LANES; \
      __VA_ARGS__; \
    } \
    if (at < (width)) { \
      const int64_t count = (width)-at; \
      __VA_ARGS__; \
    } \
  } while (0)

LZ_INLINE lz_vec lz_vec_or_else(lz_vec v, int64_t count, float filler) {
  return count < LZ_LANES ? lz_vec_select(lz_vec_lanes_below(count), v, lz_vec_splat(filler)) : v;
}

// Long sums go by blocks, since each term loses more to rounding as the sum that it joins grows.
enum { LZ_SUM_BLOCK = 128 * LZ_LANES };

typedef struct {
  float sum, product;
} lz_row_sums;

// With d = x - center, and g = `weight` or else d: Σ g and Σ g d.
LZ_INLINE lz_row_sums lz_sum_row(const float *x, float center, const float *weight, int64_t width) {
  enum { GROUP = 4 };  // Vectors in flight, to hide the latency of each.
  lz_vec sum = {0}, product = {0};
  for (int64_t start = 0; start < width; start += LZ_SUM_BLOCK) {
    const int64_t end = start + LZ_SUM_BLOCK < width ? start + LZ_SUM_BLOCK : width;
    lz_vec sums[GROUP] = {{0}}, products[GROUP] = {{0}};
    int64_t at = start;
    for (; at + GROUP * LZ_LANES <= end; at += GROUP * LZ_LANES) {
      LZ_UNROLL for (int v = 0; v < GROUP; v++) {
        const lz_vec d = lz_vec_load(x + at + v * LZ_LANES) - center;
        const lz_vec g = weight ? lz_vec_load(weight + at + v * LZ_LANES) : d;
        sums[v] += g;
        products[v] += g * d;
      }
    }
    for (; at < end; at += LZ_LANES) {
      const lz_vec d = lz_vec_or_else(lz_vec_load_first(x + at, end - at) - center, end - at, 0);
      const lz_vec g = weight ? lz_vec_load_first(weight + at, end - at) : d;
      sums[0] += g;
      products[0] += g * d;
    }
    sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    product += (products[0] + products[1]) + (products[2] + products[3]);
  }
  return (lz_row_sums){lz_vec_sum(sum), lz_vec_sum(product)};
}

#endif  // LZ_BACKENDS_CPU_SIMD_ROW_SUMS_H_
