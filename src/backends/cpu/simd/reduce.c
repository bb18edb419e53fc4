// Sums and maxima along rows or down columns, and weighted sums of rows.
#include "backends/cpu/simd/functions.h"

enum { GROUP = 4 };  // Vectors in flight, to hide the latency of each.

LZ_INLINE lz_vec identity(bool is_max) { return lz_vec_splat(is_max ? -INFINITY : 0); }
LZ_INLINE lz_vec combine(lz_vec a, lz_vec b, bool is_max) { return is_max ? lz_vec_max(a, b) : a + b; }

LZ_INLINE float combine_lanes(lz_vec v, bool is_max) {
  LZ_UNROLL for (int half = LZ_LANES / 2; half > 0; half /= 2) {
    lz_vec other;
    LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) other[i] = v[i ^ half];
    v = combine(v, other, is_max);
  }
  return v[0];
}

LZ_INLINE float reduce_row(const float *x, int64_t count, bool is_max) {
  lz_vec parts[GROUP];
  LZ_UNROLL for (int v = 0; v < GROUP; v++) parts[v] = identity(is_max);
  int64_t at = 0;
  for (; at + GROUP * LZ_LANES <= count; at += GROUP * LZ_LANES) {
    LZ_UNROLL for (int v = 0; v < GROUP; v++) parts[v] =
        combine(parts[v], lz_vec_load(x + at + v * LZ_LANES), is_max);
  }
  lz_vec total = combine(combine(parts[0], parts[1], is_max), combine(parts[2], parts[3], is_max), is_max);
  for (; at < count; at += LZ_LANES) {
    const lz_vec next = lz_vec_load_first(x + at, count - at);
    total = combine(total, lz_vec_select(lz_vec_lanes_below(count - at), next, identity(is_max)), is_max);
  }
  return combine_lanes(total, is_max);
}

void LZ_SIMD(reduce_rows)(const lz_reduce_args *args) {
  const lz_reduce_args r = *args;  // A copy cannot alias the stores.
  for (int64_t row = 0; row < r.rows; row++) {
    const float *x = r.x + row * r.row_stride;
    r.out[row] = r.is_max ? reduce_row(x, r.cols, true) : reduce_row(x, r.cols, false);
  }
}

// Only `last` lanes of the last vector are real.
LZ_INLINE void reduce_down(const lz_reduce_args *r, int64_t col, int vectors, int64_t last, bool is_max) {
  lz_vec parts[GROUP];
  LZ_UNROLL for (int v = 0; v < vectors; v++) parts[v] = identity(is_max);
  for (int64_t row = 0; row < r->rows; row++) {
    const float *x = r->x + row * r->row_stride + col;
    LZ_UNROLL for (int v = 0; v < vectors; v++) parts[v] =
        combine(parts[v], lz_vec_load_first(x + v * LZ_LANES, last), is_max);
  }
  LZ_UNROLL for (int v = 0; v < vectors; v++) lz_vec_store_first(r->out + col + v * LZ_LANES, parts[v], last);
}

LZ_INLINE void reduce_columns(const lz_reduce_args *r, bool is_max) {
  int64_t col = 0;
  for (; col + GROUP * LZ_LANES <= r->cols; col += GROUP * LZ_LANES)
    reduce_down(r, col, GROUP, LZ_LANES, is_max);
  for (; col < r->cols; col += LZ_LANES) reduce_down(r, col, 1, r->cols - col, is_max);
}

void LZ_SIMD(reduce_columns)(const lz_reduce_args *args) {
  const lz_reduce_args r = *args;
  if (r.is_max) {
    reduce_columns(&r, true);
  } else {
    reduce_columns(&r, false);
  }
}

LZ_INLINE void blend_vectors(const lz_blend_args *b, int64_t row, int64_t col, int vectors, int64_t last) {
  lz_vec sums[GROUP];
  // Unlike 0, this keeps the sign of a lone zero.
  LZ_UNROLL for (int v = 0; v < vectors; v++) sums[v] = -(lz_vec){0};
  for (int32_t i = b->starts[row]; i < b->starts[row + 1]; i++) {
    const float *x = b->x + b->sources[i] * b->cols + col;
    LZ_UNROLL for (int v = 0; v < vectors; v++) sums[v] +=
        b->weights[i] * lz_vec_load_first(x + v * LZ_LANES, last);
  }
  const bool has_terms = b->starts[row] < b->starts[row + 1];
  LZ_UNROLL for (int v = 0; v < vectors; v++) lz_vec_store_first(b->out + row * b->cols + col + v * LZ_LANES,
                                                                 has_terms ? sums[v] : (lz_vec){0}, last);
}

void LZ_SIMD(blend_rows)(const lz_blend_args *args) {
  const lz_blend_args b = *args;
  for (int64_t row = b.first; row < b.end; row++) {
    int64_t col = 0;
    for (; col + GROUP * LZ_LANES <= b.cols; col += GROUP * LZ_LANES)
      blend_vectors(&b, row, col, GROUP, LZ_LANES);
    for (; col < b.cols; col += LZ_LANES) blend_vectors(&b, row, col, 1, b.cols - col);
  }
}
