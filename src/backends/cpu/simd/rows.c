// Softmax along one row of attention scores.
#include "backends/cpu/simd/functions.h"

LZ_INLINE lz_vec masked_scores(const lz_softmax_row_args *row, int64_t at) {
  lz_vec s = lz_vec_load(row->scores + at) * row->scale;
  if (row->bias) s += lz_vec_load_first(row->bias + at, row->visible - at);
  return lz_vec_select(lz_vec_lanes_below(row->visible - at), s, lz_vec_splat(-INFINITY));
}

float LZ_SIMD(softmax_row)(const lz_softmax_row_args *args) {
  const lz_softmax_row_args row = *args;  // A copy cannot alias the stores.
  lz_vec largest = lz_vec_splat(-INFINITY), sums = {0};
  for (int64_t at = 0; at < row.visible; at += LZ_LANES) {
    const lz_vec s = masked_scores(&row, at);
    largest = lz_vec_select(s > largest, s, largest);
    lz_vec_store(row.scores + at, s);
  }
  float peak = largest[0];
  LZ_UNROLL for (int i = 1; i < LZ_LANES; i++) peak = largest[i] > peak ? largest[i] : peak;
  if (peak == -INFINITY) peak = 0;
  for (int64_t at = 0; at < row.visible; at += LZ_LANES) {
    const lz_vec e = lz_vec_bounded_exp(lz_vec_load(row.scores + at) - peak);
    sums += e;
    lz_vec_store(row.scores + at, e);
  }
  const float sum = lz_vec_sum(sums), share = sum == 0 ? 0 : 1 / sum;
  // As in the gradient, a probability too small to be normal is zero: it would slow each product that read
  // it.
  const float least = sum * 0x1p-126F;
  for (int64_t at = 0; at < row.count; at += LZ_LANES) {
    const lz_vec e = at < row.visible ? lz_vec_load(row.scores + at) : (lz_vec){0};
    lz_vec_store(row.scores + at, at < row.visible ? lz_vec_select(e < least, (lz_vec){0}, e) * share : e);
  }
  return sum == 0 ? 0 : peak + logf(sum);
}

void LZ_SIMD(softmax_row_gradient)(const lz_softmax_row_args *args) {
  const lz_softmax_row_args row = *args;
  for (int64_t at = 0; at < row.count; at += LZ_LANES) {
    lz_vec p = {0}, ds = {0};
    if (at < row.visible) {
      // The scores may round otherwise than they did forward, which must not overflow when they are huge.
      const lz_vec log_p = masked_scores(&row, at) - row.log_sum_exp;
      p = lz_vec_bounded_exp(lz_vec_select(log_p > 0.0F, (lz_vec){0}, log_p));
      ds = p * (lz_vec_load(row.gradients + at) - row.output_dot_gradient) * row.scale;
    }
    lz_vec_store(row.scores + at, p);
    lz_vec_store(row.gradients + at, ds);
  }
}
