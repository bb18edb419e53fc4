// The transforms of Winograd's F(4x4, 3x3), with a channel in each lane.
//
// In one dimension, y = Aᵀ[(G w) ⊙ (Bᵀ x)] and dw = Gᵀ[(A dy) ⊙ (Bᵀ x)]; in two, each transform runs down and
// then across. The matrices come from interpolating at 0, ±P, ±Q and infinity. Points on either side of 1
// keep their entries close in size, which rounds better than the usual ±1 and ±2.
#include "backends/cpu/simd/epilogue.h"

#define P 0.625F
#define Q 1.5F
#define P2 (P * P)
#define Q2 (Q * Q)
// One over the product of a point's distances to the other finite points.
#define WEIGHT_0 (1 / (P2 * Q2))
#define WEIGHT_P (1 / (2 * P2 * (P2 - Q2)))
#define WEIGHT_Q (1 / (2 * Q2 * (Q2 - P2)))

enum { IN = LZ_WINOGRAD_IN, OUT = LZ_WINOGRAD_OUT, TAPS = 3 };

// A patch is uneven if one pixel, summed over its channels, is this many times another. Fewer channels than
// these can be so by chance.
enum { MOST_CONTRAST = 16, LEAST_JUDGED_CHANNELS = 8 };

// A filter's gradient is doubted if one, three or all of its taps are below these shares of the sum of its
// planes' magnitudes, which is some 200 times an ordinary tap. The first is above the rounding of a sum that
// should be zero, and chance seldom meets any of them.
#define ONE_TAP_BELOW 0x1p-23F
#define THREE_TAPS_BELOW 0x1p-14F
#define ALL_TAPS_BELOW 0x1p-11F

LZ_INLINE void apply_bt(const lz_vec x[IN], lz_vec out[IN]) {
  const lz_vec even_p = x[4] - Q2 * x[2], odd_p = x[3] - Q2 * x[1];
  const lz_vec even_q = x[4] - P2 * x[2], odd_q = x[3] - P2 * x[1];
  out[0] = x[4] - (P2 + Q2) * x[2] + P2 * Q2 * x[0];
  out[1] = even_p + P * odd_p;
  out[2] = even_p - P * odd_p;
  out[3] = even_q + Q * odd_q;
  out[4] = even_q - Q * odd_q;
  out[5] = x[5] - (P2 + Q2) * x[3] + P2 * Q2 * x[1];
}

LZ_INLINE void apply_a(const lz_vec y[OUT], lz_vec out[IN]) {
  const lz_vec even_p = y[0] + P2 * y[2], odd_p = y[1] + P2 * y[3];
  const lz_vec even_q = y[0] + Q2 * y[2], odd_q = y[1] + Q2 * y[3];
  out[0] = y[0];
  out[1] = even_p + P * odd_p;
  out[2] = even_p - P * odd_p;
  out[3] = even_q + Q * odd_q;
  out[4] = even_q - Q * odd_q;
  out[5] = y[3];
}

LZ_INLINE void apply_at(const lz_vec m[IN], lz_vec out[OUT]) {
  const lz_vec even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
  out[0] = m[0] + even_p + even_q;
  out[1] = P * odd_p + Q * odd_q;
  out[2] = P2 * even_p + Q2 * even_q;
  out[3] = m[5] + P * P2 * odd_p + Q * Q2 * odd_q;
}

LZ_INLINE void apply_g(const lz_vec w[TAPS], lz_vec out[IN]) {
  const lz_vec even_p = WEIGHT_P * (w[0] + P2 * w[2]), even_q = WEIGHT_Q * (w[0] + Q2 * w[2]);
  out[0] = WEIGHT_0 * w[0];
  out[1] = even_p + WEIGHT_P * P * w[1];
  out[2] = even_p - WEIGHT_P * P * w[1];
  out[3] = even_q + WEIGHT_Q * Q * w[1];
  out[4] = even_q - WEIGHT_Q * Q * w[1];
  out[5] = w[2];
}

LZ_INLINE void apply_gt(const lz_vec m[IN], lz_vec out[TAPS]) {
  const lz_vec even_p = m[1] + m[2], even_q = m[3] + m[4];
  out[0] = WEIGHT_0 * m[0] + WEIGHT_P * even_p + WEIGHT_Q * even_q;
  out[1] = WEIGHT_P * P * (m[1] - m[2]) + WEIGHT_Q * Q * (m[3] - m[4]);
  out[2] = m[5] + WEIGHT_P * P2 * even_p + WEIGHT_Q * Q2 * even_q;
}

// The side of a square names its transform: 6 for the input, 4 for the output, 3 for the filter.
LZ_INLINE void widen(int side, const lz_vec *in, lz_vec out[IN]) {
  if (side == IN) apply_bt(in, out);
  if (side == OUT) apply_a(in, out);
  if (side == TAPS) apply_g(in, out);
}

LZ_INLINE void narrow(int side, const lz_vec in[IN], lz_vec *out) {
  if (side == OUT) apply_at(in, out);
  if (side == TAPS) apply_gt(in, out);
}

// The second pass to the planes. `half[j]` is column j after the first.
LZ_INLINE void widen_rows(int side, lz_vec half[][IN], float *planes, int64_t plane_stride) {
  LZ_UNROLL for (int i = 0; i < IN; i++) {
    lz_vec row[IN], out[IN];
    LZ_UNROLL for (int j = 0; j < side; j++) row[j] = half[j][i];
    widen(side, row, out);
    LZ_UNROLL for (int j = 0; j < IN; j++, planes += plane_stride) lz_vec_store(planes, out[j]);
  }
}

// Both passes from the planes. Returns the sum of their magnitudes.
LZ_INLINE lz_vec narrow_planes(int side, const float *planes, int64_t plane_stride, lz_vec out[][OUT]) {
  lz_vec half[IN][OUT], total = {0};
  LZ_UNROLL for (int i = 0; i < IN; i++) {
    lz_vec row[IN], of_row = {0};
    LZ_UNROLL for (int j = 0; j < IN; j++, planes += plane_stride) {
      row[j] = lz_vec_load(planes);
      of_row = j ? of_row + lz_vec_abs(row[j]) : lz_vec_abs(row[j]);
    }
    total += of_row;
    narrow(side, row, half[i]);
  }
  LZ_UNROLL for (int j = 0; j < side; j++) {
    lz_vec column[IN], result[OUT];
    LZ_UNROLL for (int i = 0; i < IN; i++) column[i] = half[i][j];
    narrow(side, column, result);
    LZ_UNROLL for (int i = 0; i < side; i++) out[i][j] = result[i];
  }
  return total;
}

LZ_INLINE bool inside(int64_t position, int64_t size) { return position >= 0 && position < size; }

// `pixels` holds NULL for those outside the image.
LZ_INLINE void widen_pixels(int side, const float *pixels[IN][IN], int64_t channel, int64_t count,
                            float *planes, int64_t plane_stride) {
  lz_vec half[IN][IN];
  LZ_UNROLL for (int j = 0; j < side; j++) {
    lz_vec column[IN];
    LZ_UNROLL for (int i = 0; i < side; i++) {
      column[i] = pixels[i][j] ? lz_vec_load_first(pixels[i][j] + channel, count) : (lz_vec){0};
    }
    widen(side, column, half[j]);
  }
  widen_rows(side, half, planes + channel, plane_stride);
}

LZ_INLINE void widen_patch(int side, const lz_winograd_patch_args *args) {
  const float *pixels[IN][IN];
  for (int i = 0; i < side; i++) {
    for (int j = 0; j < side; j++) {
      const int64_t y = args->top + i, x = args->left + j;
      const bool real = inside(y, args->height) && inside(x, args->width);
      pixels[i][j] = real ? args->source + (y * args->width + x) * args->pixel_stride : NULL;
    }
  }
  const int64_t channels = args->channels, plane_stride = args->plane_stride;
  float *planes = args->planes;
  int64_t c = 0;
  for (; c + LZ_LANES <= channels; c += LZ_LANES)
    widen_pixels(side, pixels, c, LZ_LANES, planes, plane_stride);
  if (c < channels) widen_pixels(side, pixels, c, channels - c, planes, plane_stride);
}

void LZ_SIMD(winograd_input)(const lz_winograd_patch_args *args) { widen_patch(IN, args); }
void LZ_SIMD(winograd_output_gradient)(const lz_winograd_patch_args *args) { widen_patch(OUT, args); }

LZ_INLINE void store_pixels(const lz_winograd_patch_args *args, lz_vec out[OUT][OUT], int64_t rows,
                            int64_t cols, int64_t channel, int64_t count) {
  for (int64_t i = 0; i < rows; i++) {
    int64_t at = ((args->top + i) * args->width + args->left) * args->pixel_stride + channel;
    for (int64_t j = 0; j < cols; j++, at += args->pixel_stride) {
      lz_vec_store_first(args->target + at, lz_vec_finish(out[i][j], &args->epilogue, channel, at, count),
                         count);
    }
  }
}

// Pixels past the image's edge add to the rounding of the others, but their own does not matter.
LZ_INLINE bool is_finite_and_even(lz_vec magnitudes[OUT][OUT], int64_t rows, int64_t cols, int64_t channels) {
  float least = INFINITY, most = 0, total = 0;
  LZ_UNROLL for (int i = 0; i < OUT; i++) {
    LZ_UNROLL for (int j = 0; j < OUT; j++) {
      const float pixel = lz_vec_sum(magnitudes[i][j]);
      total += pixel;
      most = pixel > most ? pixel : most;
      least = i < rows && j < cols && pixel < least ? pixel : least;
    }
  }
  return isfinite(total) && (channels < LEAST_JUDGED_CHANNELS || most <= MOST_CONTRAST * least);
}

bool LZ_SIMD(winograd_output)(const lz_winograd_patch_args *args) {
  const lz_winograd_patch_args patch = *args;  // A copy cannot alias the stores.
  const int64_t rows = patch.height - patch.top < OUT ? patch.height - patch.top : OUT;
  const int64_t cols = patch.width - patch.left < OUT ? patch.width - patch.left : OUT;
  lz_vec magnitudes[OUT][OUT];
  LZ_UNROLL for (int i = 0; i < OUT * OUT; i++) magnitudes[i / OUT][i % OUT] = (lz_vec){0};
  for (int64_t c = 0; c < patch.channels; c += LZ_LANES) {
    lz_vec out[OUT][OUT];
    narrow_planes(OUT, patch.planes + c, patch.plane_stride, out);
    LZ_UNROLL for (int i = 0; i < OUT * OUT; i++) {
      magnitudes[i / OUT][i % OUT] += lz_vec_abs(out[i / OUT][i % OUT]);
    }
    if (cols == OUT && c + LZ_LANES <= patch.channels) {
      store_pixels(&patch, out, rows, OUT, c, LZ_LANES);
    } else {
      store_pixels(&patch, out, rows, cols, c, patch.channels - c);
    }
  }
  return is_finite_and_even(magnitudes, rows, cols, patch.channels);
}

// A true comparison is -1, so lanes count by subtracting them.
LZ_INLINE int64_t total_count(lz_ivec counts) {
  return (int64_t)lz_vec_sum(__builtin_convertvector(counts, lz_vec));
}

int64_t LZ_SIMD(winograd_filter)(const lz_winograd_filter_args *args) {
  const lz_winograd_filter_args filters = *args;
  const int64_t tap_stride = filters.flip ? -filters.row_stride : filters.row_stride;
  lz_ivec all_zeros = {0};
  for (int64_t row = 0; row < filters.rows; row++) {
    const float *taps = filters.taps + (row * 9 + (filters.flip ? 8 : 0)) * filters.row_stride;
    for (int64_t col = 0; col < filters.cols; col += LZ_LANES) {
      lz_vec half[TAPS][IN];
      lz_ivec zeros = {0};
      LZ_UNROLL for (int j = 0; j < TAPS; j++) {
        lz_vec column[TAPS];
        LZ_UNROLL for (int i = 0; i < TAPS; i++) {
          column[i] = lz_vec_load(taps + (i * TAPS + j) * tap_stride + col);
          zeros -= column[i] == 0.0F;
        }
        apply_g(column, half[j]);
      }
      all_zeros += zeros & lz_vec_lanes_below(filters.cols - col);
      widen_rows(TAPS, half, filters.planes + row * filters.row_stride + col, filters.plane_stride);
    }
  }
  return total_count(all_zeros);
}

bool LZ_SIMD(winograd_filter_gradient)(const lz_winograd_filter_args *args) {
  const lz_winograd_filter_args filters = *args;
  lz_vec poison = {0};
  for (int64_t row = 0; row < filters.rows; row++) {
    for (int64_t col = 0; col < filters.cols; col += LZ_LANES) {
      lz_vec out[TAPS][OUT];
      const lz_vec scale =
          narrow_planes(TAPS, filters.planes + row * filters.row_stride + col, filters.plane_stride, out);
      lz_ivec doubted = {0}, small_count = {0}, all_small = scale > 0.0F;
      LZ_UNROLL for (int tap = 0; tap < 9; tap++) {
        const lz_vec value = out[tap / TAPS][tap % TAPS], magnitude = lz_vec_abs(value);
        lz_vec_store(filters.taps + (row * 9 + tap) * filters.row_stride + col, value);
        doubted |= magnitude < ONE_TAP_BELOW * scale;
        small_count -= magnitude < THREE_TAPS_BELOW * scale;
        all_small &= magnitude < ALL_TAPS_BELOW * scale;
      }
      poison += scale * 2.0F * 0.0F;  // No tap is twice that sum.
      filters.doubted[row * filters.row_stride + col] =
          total_count(doubted | all_small | (small_count >= 3)) != 0;
    }
  }
  return lz_vec_sum(poison) == 0;
}

LZ_INLINE void add_patch_to_taps(const lz_patch_taps_args *a, float x[IN][IN], int64_t col) {
  lz_vec sums[TAPS * TAPS];
  LZ_UNROLL for (int tap = 0; tap < 9; tap++) sums[tap] = (lz_vec){0};
  for (int i = 0; i < OUT && a->top + i < a->dy_height; i++) {
    const float *pixel = a->dy + ((a->top + i) * a->dy_width + a->left) * a->dy_stride + col;
    for (int j = 0; j < OUT && a->left + j < a->dy_width; j++) {
      const lz_vec dy = lz_vec_load_first(pixel + j * a->dy_stride, a->cols - col);
      LZ_UNROLL for (int tap = 0; tap < 9; tap++) sums[tap] += x[i + tap / TAPS][j + tap % TAPS] * dy;
    }
  }
  LZ_UNROLL for (int tap = 0; tap < 9; tap++) {
    float *to = a->taps + tap * a->tap_stride + col;
    lz_vec_store(to, lz_vec_load(to) + sums[tap]);
  }
}

void LZ_SIMD(patch_taps)(const lz_patch_taps_args *args) {
  const lz_patch_taps_args a = *args;
  float x[IN][IN];
  bool is_blank = true;  // As most are, in a channel that is seldom active.
  for (int i = 0; i < IN; i++) {
    const int64_t down = a.top - a.top_padding + i;
    LZ_UNROLL for (int j = 0; j < IN; j++) {
      const int64_t across = a.left - a.left_padding + j;
      const bool real = inside(down, a.x_height) && inside(across, a.x_width);
      x[i][j] = real ? a.x[(down * a.x_width + across) * a.x_stride] : 0;
      is_blank &= x[i][j] == 0;
    }
  }
  for (int64_t v = 0; !is_blank && v < a.vector_count; v++) add_patch_to_taps(&a, x, a.vectors[v]);
}
