// Operations along one row: softmax for attention, and layer normalization.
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

// x - center, with zeros in the lanes past the row's end.
LZ_INLINE lz_vec centered(const float *x, int64_t count, float center) {
  const lz_vec d = lz_vec_load_first(x, count) - center;
  return count < LZ_LANES ? lz_vec_select(lz_vec_lanes_below(count), d, (lz_vec){0}) : d;
}

void LZ_SIMD(norm_row)(const lz_norm_row_args *args) {
  const lz_norm_row_args row = *args;
  const float width = (float)row.width;
  lz_vec sums = {0}, errors = {0}, squares = {0};
  for (int64_t at = 0; at < row.width; at += LZ_LANES) sums += lz_vec_load_first(row.x + at, row.width - at);
  const float guess = lz_vec_sum(sums) / width;
  // By blocks, since each term loses more to rounding as the sum that it joins grows.
  enum { kBlock = 128 * LZ_LANES };
  for (int64_t start = 0; start < row.width; start += kBlock) {
    const int64_t end = start + kBlock < row.width ? start + kBlock : row.width;
    lz_vec block_errors = {0}, block_squares = {0};
    for (int64_t at = start; at < end; at += LZ_LANES) {
      const lz_vec d = centered(row.x + at, row.width - at, guess);
      block_errors += d;
      block_squares += d * d;
    }
    errors += block_errors;
    squares += block_squares;
  }
  // What rounding took from the first sum shows up as the mean of the deviations.
  const float error = lz_vec_sum(errors) / width, mean_square = lz_vec_sum(squares) / width;
  const float variance = isinf(mean_square) ? mean_square : mean_square - error * error;
  const float mean = isfinite(error) ? guess + error : guess;
  const float inverse_std = 1 / sqrtf((variance < 0 ? 0 : variance) + row.epsilon);
  for (int64_t at = 0; at < row.width; at += LZ_LANES) {
    const int64_t count = row.width - at;
    const lz_vec unit = (lz_vec_load_first(row.x + at, count) - mean) * inverse_std;
    lz_vec_store_first(
        row.out + at,
        unit * lz_vec_load_first(row.scale + at, count) + lz_vec_load_first(row.bias + at, count), count);
  }
  *row.out_mean = mean;
  *row.out_inverse_std = inverse_std;
}

// With u the normalized row and g = dy * scale: dx = (g - mean(g) - u * mean(g u)) * inverse_std.
void LZ_SIMD(norm_row_gradient)(const lz_norm_row_args *args) {
  const lz_norm_row_args row = *args;
  lz_vec sums = {0}, products = {0};
  for (int64_t at = 0; at < row.width; at += LZ_LANES) {
    const int64_t count = row.width - at;
    const lz_vec unit = centered(row.x + at, count, row.mean) * row.inverse_std;
    const lz_vec dy = lz_vec_load_first(row.dy + at, count),
                 g = dy * lz_vec_load_first(row.scale + at, count);
    sums += g;
    products += g * unit;
    lz_vec_store_first(row.dscale + at, lz_vec_load_first(row.dscale + at, count) + dy * unit, count);
    lz_vec_store_first(row.dbias + at, lz_vec_load_first(row.dbias + at, count) + dy, count);
  }
  const float mean_g = lz_vec_sum(sums) / (float)row.width, mean_gu = lz_vec_sum(products) / (float)row.width;
  for (int64_t at = 0; at < row.width; at += LZ_LANES) {
    const int64_t count = row.width - at;
    const lz_vec unit = (lz_vec_load_first(row.x + at, count) - row.mean) * row.inverse_std;
    const lz_vec g = lz_vec_load_first(row.dy + at, count) * lz_vec_load_first(row.scale + at, count);
    lz_vec_store_first(row.out + at, (g - mean_g - unit * mean_gu) * row.inverse_std, count);
  }
}
