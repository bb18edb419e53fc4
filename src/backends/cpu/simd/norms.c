// Normalization of rows, and the casts around it.
#include "backends/cpu/simd/elements.h"
#include "backends/cpu/simd/row_sums.h"

#define LOAD(array) lz_vec_load_first((array) + at, count)
#define STORE(array, v) lz_vec_store_first((array) + at, v, count)

// ---- Casts ----

LZ_INLINE void widen(const char *from, lz_element element, int64_t count, float *to) {
  int64_t at = 0;
  for (; at + LZ_LANES <= count; at += LZ_LANES) lz_vec_store(to + at, lz_element_load(from, element, at));
  if (at == count) return;
  uint16_t last[LZ_LANES] = {0};
  memcpy(last, from + at * 2, (size_t)(count - at) * 2);
  lz_vec_store_first(to + at, lz_element_load(last, element, 0), count - at);
}

void LZ_SIMD(widen_halves)(const lz_cast_args *args) {
  if (args->element == LZ_ELEMENT_BF16) {
    widen(args->from, LZ_ELEMENT_BF16, args->count, args->to);
  } else {
    widen(args->from, LZ_ELEMENT_F16, args->count, args->to);
  }
}

void LZ_SIMD(narrow_to_halves)(const lz_cast_args *args) {
  const lz_cast_args cast = *args;  // A copy cannot alias the stores.
  const float *from = cast.from;
  if (cast.element == LZ_ELEMENT_BF16) {
    LZ_FOR_EACH_VECTOR(
        cast.count, lz_element_store(lz_vec_round_to_bf16(LOAD(from)), LZ_ELEMENT_BF16, cast.to, at, count));
  } else {
    LZ_FOR_EACH_VECTOR(cast.count, lz_element_store(LOAD(from), LZ_ELEMENT_F16, cast.to, at, count));
  }
}

// ---- By the mean and variance ----

void LZ_SIMD(layer_norm)(const lz_norm_rows_args *args) {
  const lz_norm_rows_args n = *args;
  const float width = (float)n.width;
  // The statistics of all rows come first, so that no row waits for its own root and divisions.
  for (int64_t row = 0; row < n.rows; row++) {
    lz_row_sums sums = lz_sum_row(n.x + row * n.width, 0, NULL, n.width);
    // A mean that is small beside the spread cancels little. Any other is only a guess to measure from.
    const float rough = sums.sum / width,
                guess = 8 * rough * sums.sum <= sums.product && isfinite(sums.product) ? 0 : rough;
    if (guess != 0) sums = lz_sum_row(n.x + row * n.width, guess, NULL, n.width);
    const float offset = sums.sum / width, mean_square = sums.product / width;
    const float variance = isinf(mean_square) ? mean_square : mean_square - offset * offset;
    n.mean[row] = isfinite(offset) ? guess + offset : guess;
    n.inverse_std[row] = 1 / sqrtf((variance < 0 ? 0 : variance) + n.epsilon);
  }
  for (int64_t row = 0; n.out && row < n.rows; row++) {
    const float *x = n.x + row * n.width, mean = n.mean[row], inverse_std = n.inverse_std[row];
    float *y = n.out + row * n.width;
    LZ_FOR_EACH_VECTOR(n.width, STORE(y, (LOAD(x) - mean) * inverse_std * LOAD(n.scale) + LOAD(n.bias)));
  }
}

// With u the normalized row and g = dy * scale: dx = (g - mean(g) - u * mean(g u)) * inverse_std.
void LZ_SIMD(layer_norm_gradient)(const lz_norm_rows_args *args) {
  const lz_norm_rows_args n = *args;
  for (int64_t row = 0; row < n.rows; row++) {
    const float *x = n.x + row * n.width, *dy = n.dy + row * n.width;
    const float mean = n.mean[row], inverse_std = n.inverse_std[row];
    lz_vec sums = {0}, products = {0};
    LZ_FOR_EACH_VECTOR(n.width, {
      const lz_vec unit = lz_vec_or_else(LOAD(x) - mean, count, 0) * inverse_std;
      const lz_vec given = LOAD(dy), g = given * LOAD(n.scale);
      sums += g;
      products += g * unit;
      STORE(n.dscale, LOAD(n.dscale) + given * unit);
      STORE(n.dbias, LOAD(n.dbias) + given);
    });
    const float mean_g = lz_vec_sum(sums) / (float)n.width, mean_gu = lz_vec_sum(products) / (float)n.width;
    float *dx = n.out + row * n.width;
    LZ_FOR_EACH_VECTOR(n.width, {
      const lz_vec unit = (LOAD(x) - mean) * inverse_std;
      STORE(dx, (LOAD(dy) * LOAD(n.scale) - mean_g - unit * mean_gu) * inverse_std);
    });
  }
}

// ---- By the root mean square ----

LZ_INLINE void scale_rows(const lz_norm_rows_args *n, lz_element rounding) {
  for (int64_t row = 0; row < n->rows; row++) {
    const int64_t first = row * n->width;
    const float inverse_std = n->inverse_std[row];
    LZ_FOR_EACH_VECTOR(n->width, {
      lz_vec unit = LOAD(n->x + first) * inverse_std;
      if (rounding == LZ_ELEMENT_BF16) unit = lz_vec_round_to_bf16(unit);
      if (rounding == LZ_ELEMENT_F16) unit = lz_vec_from_f16(lz_vec_to_f16(unit));
      if (n->unit) STORE(n->unit + first, unit);
      STORE(n->out + first, n->scale ? unit * LOAD(n->scale) : unit);
    });
  }
}

void LZ_SIMD(rms_norm)(const lz_norm_rows_args *args) {
  const lz_norm_rows_args n = *args;
  for (int64_t row = 0; row < n.rows; row++) {
    const float squares = lz_sum_row(n.x + row * n.width, 0, NULL, n.width).product;
    n.inverse_std[row] = 1 / sqrtf(squares / (float)n.width + n.epsilon);
  }
  switch (n.rounding) {
    case LZ_ELEMENT_BF16: scale_rows(&n, LZ_ELEMENT_BF16); break;
    case LZ_ELEMENT_F16: scale_rows(&n, LZ_ELEMENT_F16); break;
    default: scale_rows(&n, LZ_ELEMENT_WORD);
  }
}

// ---- The planes of a group of channels ----

void LZ_SIMD(plane_sums)(const lz_plane_args *args) {
  const lz_plane_args p = *args;
  for (int64_t row = 0; row < p.rows; row++) {
    const lz_row_sums sums = lz_sum_row(p.x + row * p.width, p.center, p.other + row * p.width, p.width);
    p.sum[row] = sums.sum;
    p.product[row] = sums.product;
  }
}

void LZ_SIMD(plane_affine)(const lz_plane_args *args) {
  const lz_plane_args p = *args;
  for (int64_t row = 0; row < p.rows; row++) {
    const int64_t first = row * p.width;
    const float scale = p.scale[row], shift = p.shift[row], other_scale = p.other ? p.other_scale[row] : 0;
    LZ_FOR_EACH_VECTOR(p.width, {
      // The next group is fetched while this one is written.
      __builtin_prefetch(p.x + p.rows * p.width + first + at, 0, 2);
      const lz_vec v = (LOAD(p.x + first) - p.center) * scale + shift;
      STORE(p.out + first, p.other ? v + LOAD(p.other + first) * other_scale : v);
    });
  }
}
