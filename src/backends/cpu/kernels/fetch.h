// Plans what a product fetches while it computes. Weights and large activations are seldom in a cache, and
// are read in pieces too short for the processor to see them coming.
#ifndef LZ_BACKENDS_CPU_KERNELS_FETCH_H_
#define LZ_BACKENDS_CPU_KERNELS_FETCH_H_

#include "backends/cpu/kernels/cpu.h"

static inline lz_runs lz_runs_of_floats(const float *start, int64_t count) {
  return (lz_runs){(const char *)start, count * (int64_t)sizeof(float), 0, count > 0};
}

// One of `shares` about equal parts.
static inline lz_runs lz_runs_share(lz_runs runs, int64_t share, int64_t shares) {
  if (runs.count == 0) return runs;
  const int64_t each = runs.count == 1 ? lz_round_up(lz_ceil_div(runs.bytes, shares), LZ_CACHE_LINE)
                                       : lz_ceil_div(runs.count, shares);
  if (runs.count == 1)
    return (lz_runs){runs.start + share * each, lz_min64(each, runs.bytes - share * each), 0, 1};
  return (lz_runs){runs.start + share * each * runs.stride, runs.bytes, runs.stride,
                   lz_min64(each, runs.count - share * each)};
}

static inline void lz_fetch_add(lz_fetch *fetch, lz_runs runs) {
  if (runs.count > 0 && runs.bytes > 0) fetch->parts[fetch->part_count++] = runs;
}

// Spreads the fetching over that product.
static inline void lz_fetch_during(lz_fetch *fetch, const lz_simd *simd, lz_multiply_args *product) {
  enum { MOST_LINES_EACH_TURN = 24 };  // What memory can deliver meanwhile.
  int64_t lines = 0;
  for (int64_t i = 0; i < fetch->part_count; i++)
    lines += fetch->parts[i].count * lz_ceil_div(fetch->parts[i].bytes, LZ_CACHE_LINE);
  const int64_t turns = lz_ceil_div(product->rows, LZ_TILE_ROWS) * lz_ceil_div(product->cols, simd->panel) *
                        lz_ceil_div(product->depth, LZ_FETCH_DEPTH);
  fetch->lines_each_turn = lz_min64(MOST_LINES_EACH_TURN, lz_ceil_div(lines, lz_max64(turns, 1)));
  product->fetch = lines ? fetch : NULL;
}

#endif  // LZ_BACKENDS_CPU_KERNELS_FETCH_H_
