// Softmax, its logarithm and their gradients, along rows or down columns.
#include "backends/cpu/simd/row_sums.h"

// A row's maximum may pass over a NaN, which spoils the sum anyway.

#define LOAD(array) lz_vec_load_first((array) + at, count)
#define STORE(array, v) lz_vec_store_first((array) + at, v, count)

// For x <= 0, or NaN.
LZ_INLINE lz_vec exp_of_negative(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  const lz_vec_power e = lz_vec_split_exp(x);
  return (lz_vec)_mm512_maskz_scalef_ps(_mm512_cmp_ps_mask((__m512)x, _mm512_set1_ps(-104), _CMP_NLT_UQ),
                                        (__m512)(e.fraction + 1), _mm512_cvtepi32_ps((__m512i)e.n));
#else
  // In two factors, so that the result can underflow.
  const lz_ivec vanishes = x < -104.0F;
  const lz_vec_power e = lz_vec_split_exp((lz_vec)(~vanishes & (lz_ivec)x));
  const lz_vec factor = (lz_vec)(~vanishes & (lz_ivec)lz_vec_two_to(e.n + 64));
  return (e.fraction + 1) * factor * 0x1p-64F;
#endif
}

// ---- Rows ----

// Short rows take each step together, so that none waits for its own last step.
enum { MOST_ROWS = 16 };

LZ_INLINE float row_peak(const float *x, int64_t length) {
  lz_vec peak = lz_vec_splat(-INFINITY), other = peak;
  for (; length >= 2 * LZ_LANES; x += 2 * LZ_LANES, length -= 2 * LZ_LANES) {
    peak = lz_vec_larger(lz_vec_load(x), peak);
    other = lz_vec_larger(lz_vec_load(x + LZ_LANES), other);
  }
  LZ_FOR_EACH_VECTOR(length, peak = lz_vec_larger(lz_vec_or_else(LOAD(x), count, -INFINITY), peak));
  peak = lz_vec_larger(other, peak);
  LZ_UNROLL for (int half = LZ_LANES / 2; half > 0; half /= 2) {
    LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) other[i] = peak[i ^ half];
    peak = lz_vec_larger(other, peak);
  }
  return peak[0];
}

// The terms go to `out`, if there is one.
LZ_INLINE float row_total(const float *x, int64_t length, float peak, float *out) {
  lz_vec total = {0};
  for (int64_t start = 0; start < length; start += LZ_SUM_BLOCK / 2) {
    const int64_t width = length - start < LZ_SUM_BLOCK / 2 ? length - start : LZ_SUM_BLOCK / 2;
    lz_vec part = {0};
    LZ_FOR_EACH_VECTOR(width, {
      const lz_vec term = exp_of_negative(lz_vec_or_else(LOAD(x + start) - peak, count, -INFINITY));
      part += term;
      if (out) STORE(out + start, term);
    });
    total += part;
  }
  return lz_vec_sum(total);
}

static void softmax_rows(const lz_softmax_args *s, const float *x, int64_t rows, float *out) {
  const int64_t length = s->length;
  const bool is_log = s->is_log, is_safe = s->is_safe;
  float peaks[MOST_ROWS], totals[MOST_ROWS];
  for (int64_t row = 0; row < rows; row++) {
    const float peak = row_peak(x + row * length, length);
    peaks[row] = is_safe && peak == -INFINITY ? 0 : peak;
  }
  for (int64_t row = 0; row < rows; row++)
    totals[row] = row_total(x + row * length, length, peaks[row], is_log ? NULL : out + row * length);
  for (int64_t row = 0; row < rows; row++, x += length, out += length) {
    const float peak = peaks[row], total = totals[row];
    if (is_log) {
      const float logarithm = logf(total);
      LZ_FOR_EACH_VECTOR(length, STORE(out, LOAD(x) - peak - logarithm));
    } else if (total != 0) {
      const float share = 1 / total;
      LZ_FOR_EACH_VECTOR(length, STORE(out, LOAD(out) * share));
    }
  }
}

LZ_INLINE lz_vec gradient_of(lz_vec y, lz_vec dy, lz_vec total, bool is_log) {
  return is_log ? dy - lz_vec_rounded(lz_vec_exp(y) * total) : y * (dy - total);
}

static void gradient_rows(const lz_softmax_args *s, int64_t first, int64_t rows) {
  const int64_t length = s->length;
  const bool is_log = s->is_log;
  const float *y = s->x + first, *dy = s->dy + first;
  float totals[MOST_ROWS], *dx = s->out + first;
  for (int64_t row = 0; row < rows; row++) {
    const lz_row_sums sums = lz_sum_row(y + row * length, 0, dy + row * length, length);
    totals[row] = is_log ? sums.sum : sums.product;
  }
  for (int64_t row = 0; row < rows; row++, y += length, dy += length, dx += length) {
    const lz_vec total = lz_vec_splat(totals[row]);
    LZ_FOR_EACH_VECTOR(length, STORE(dx, gradient_of(LOAD(y), LOAD(dy), total, is_log)));
  }
}

void LZ_SIMD(cross_entropy_gradient)(const lz_one_hot_args *args) {
  const lz_one_hot_args h = *args;  // A copy cannot alias the stores.
  for (int64_t row = 0; row < h.rows; row++) {
    const float *y = h.y + row * h.length;
    float *dx = h.out + row * h.length;
    const bool is_inside = h.classes[row] >= 0 && h.classes[row] < h.length;
    const float value = is_inside ? h.values[row] : 0;
    LZ_FOR_EACH_VECTOR(h.length, STORE(dx, 0 - lz_vec_rounded(lz_vec_exp(LOAD(y)) * value)));
    if (is_inside) dx[h.classes[row]] += value;
  }
}

// ---- Columns ----

enum { MOST_VECTORS = 16, BLOCK_ROWS = 64 };

// The statements get the vector's number `v`, its place `at` and the `count` of its lanes.
#define FOR_EACH_IN(first_row, end_row, ...) \
  for (int64_t row = (first_row); row < (end_row); row++) { \
    for (int64_t v = 0, at = first + row * s.stride, count = cols; count > 0; \
         v++, at += LZ_LANES, count -= LZ_LANES) { \
      __VA_ARGS__; \
    } \
  }

static void softmax_columns(const lz_softmax_args *args, int64_t first, int64_t cols) {
  const lz_softmax_args s = *args;  // A copy cannot alias the stores.
  const int64_t vectors = (cols + LZ_LANES - 1) / LZ_LANES;
  lz_vec peaks[MOST_VECTORS], totals[MOST_VECTORS], parts[MOST_VECTORS];
  for (int v = 0; v < MOST_VECTORS; v++) {
    peaks[v] = lz_vec_splat(-INFINITY);
    totals[v] = parts[v] = (lz_vec){0};
  }
  FOR_EACH_IN(0, s.dy ? 0 : s.length, peaks[v] = lz_vec_larger(LOAD(s.x), peaks[v]))
  for (int v = 0; s.is_safe && v < vectors; v++)
    peaks[v] = lz_vec_select(peaks[v] == -INFINITY, (lz_vec){0}, peaks[v]);
  for (int64_t start = 0; start < s.length; start += BLOCK_ROWS) {
    const int64_t end = start + BLOCK_ROWS < s.length ? start + BLOCK_ROWS : s.length;
    if (s.dy) {
      FOR_EACH_IN(start, end, parts[v] += s.is_log ? LOAD(s.dy) : LOAD(s.dy) * LOAD(s.x))
    } else {
      FOR_EACH_IN(start, end, {
        const lz_vec term = exp_of_negative(LOAD(s.x) - peaks[v]);
        parts[v] += term;
        if (!s.is_log) STORE(s.out, term);
      })
    }
    for (int v = 0; v < vectors; v++) {
      totals[v] += parts[v];
      parts[v] = (lz_vec){0};
    }
  }
  if (s.dy) {
    FOR_EACH_IN(0, s.length, STORE(s.out, gradient_of(LOAD(s.x), LOAD(s.dy), totals[v], s.is_log)))
    return;
  }
  for (int v = 0; v < vectors; v++)
    totals[v] = s.is_log ? lz_vec_log(totals[v]) : lz_vec_select(totals[v] == 0, totals[v], 1 / totals[v]);
  FOR_EACH_IN(0, s.length,
              STORE(s.out, s.is_log ? LOAD(s.x) - peaks[v] - totals[v] : LOAD(s.out) * totals[v]))
}

void LZ_SIMD(softmax)(const lz_softmax_args *args) {
  const int64_t step = args->stride > 1 ? MOST_VECTORS * LZ_LANES : MOST_ROWS, length = args->length;
  for (int64_t first = 0; first < args->count; first += step) {
    const int64_t count = args->count - first < step ? args->count - first : step;
    if (args->stride > 1) {
      softmax_columns(args, first, count);
    } else if (args->dy) {
      gradient_rows(args, first * length, count);
    } else {
      softmax_rows(args, args->x + first * length, count, args->out + first * length);
    }
  }
}
