// Window operations that keep channels apart, with a channel in each lane: max pooling, depthwise
// convolution, and the sum of overlapping windows.
#include <math.h>

#include "backends/cpu/simd/epilogue.h"

// Several sums are in flight, to hide the latency of each: GROUP vectors of a pixel, or a PAIR each of a RUN.
enum { GROUP = 4, PAIR = 2, RUN = 4 };

// In the routines below, only `last` lanes of the last of `vectors` vectors are real.
#define LANES_IN(v) ((v) == vectors - 1 ? last : LZ_LANES)

// The part of an `lz_reach` for one result position.
typedef struct {
  int32_t count;
  const int32_t *position, *tap;
} span;

LZ_INLINE span span_at(const lz_reach *reach, int64_t i) {
  return (span){reach->count[i], reach->position + i * reach->stride, reach->tap + i * reach->stride};
}

// One vector of channels, for `pixels` neighbours that meet the same taps, `step` source pixels apart.
LZ_INLINE void max_pixels(const lz_window_row_args *args, int64_t x, int pixels, int64_t step,
                          int64_t channel, int64_t lanes) {
  const span down = span_at(&args->down, args->row), across = span_at(&args->across, x);
  const int32_t first =
      down.count && across.count ? *down.position * (int32_t)args->source_width + *across.position : 0;
  lz_vec best[RUN], where[RUN];  // `where` holds the bits of integers, as for the first of the neighbours.
  LZ_UNROLL for (int p = 0; p < pixels; p++) {
    best[p] = lz_vec_splat(-INFINITY);
    where[p] = (lz_vec)((lz_ivec){0} + first);
  }
  for (int32_t i = 0; i < down.count; i++) {
    for (int32_t j = 0; j < across.count; j++) {
      const int32_t pixel = down.position[i] * (int32_t)args->source_width + across.position[j];
      LZ_UNROLL for (int p = 0; p < pixels; p++) {
        const lz_vec value =
            lz_vec_load_first(args->source + (pixel + p * step) * args->channels + channel, lanes);
        const lz_ivec wins = (value > best[p]) | (value != value);  // NOLINT(misc-redundant-expression): NaN.
        best[p] = lz_vec_select(wins, value, best[p]);
        where[p] = lz_vec_select(wins, (lz_vec)((lz_ivec){0} + pixel), where[p]);
      }
    }
  }
  LZ_UNROLL for (int p = 0; p < pixels; p++) {
    const int64_t at = (x + p) * args->channels + channel;
    lz_vec_store_first(args->out + at, best[p], lanes);
    if (args->indices)
      lz_vec_store_first((float *)args->indices + at, (lz_vec)((lz_ivec)where[p] + (int32_t)(p * step)),
                         lanes);
  }
}

// `pixels` neighbours that meet the same taps, `step` source pixels apart, share each vector of the filter.
LZ_INLINE void depthwise_pixels(const lz_window_row_args *args, int64_t x, int pixels, int64_t step,
                                int64_t channel, int vectors, int64_t last) {
  const span down = span_at(&args->down, args->row), across = span_at(&args->across, x);
  const int64_t channels = args->channels;
  // A run crosses memory in an order that the processor does not foresee. Only the last row is new to the
  // cache.
  if (pixels > 1 && down.count > 0) {
    const int64_t last_row =
        down.position[0] > down.position[down.count - 1] ? down.position[0] : down.position[down.count - 1];
    const float *next =
        args->source + (last_row * args->source_width + *across.position) * channels + channel;
    LZ_UNROLL for (int p = RUN; p < 2 * RUN; p++) LZ_UNROLL for (int c = 0; c < vectors * LZ_LANES; c += 16) {
      __builtin_prefetch(next + (p + 2) * step * channels + c);
      __builtin_prefetch(args->out + (x + p) * channels + channel + c);
    }
  }
  lz_vec sums[RUN][GROUP];
  LZ_UNROLL for (int p = 0; p < pixels; p++) LZ_UNROLL for (int v = 0; v < vectors; v++) sums[p][v] =
      (lz_vec){0};
  for (int32_t i = 0; i < down.count; i++) {
    const float *source_row = args->source + down.position[i] * args->source_width * channels + channel;
    const float *filter_row = args->filter + down.tap[i] * args->across.stride * channels + channel;
    for (int32_t j = 0; j < across.count; j++) {
      const float *source = source_row + across.position[j] * channels;
      LZ_UNROLL for (int v = 0; v < vectors; v++) {
        const lz_vec tap =
            lz_vec_load_first(filter_row + across.tap[j] * channels + v * LZ_LANES, LANES_IN(v));
        LZ_UNROLL for (int p = 0; p < pixels; p++) {
          sums[p][v] += tap * lz_vec_load_first(source + p * step * channels + v * LZ_LANES, LANES_IN(v));
        }
      }
    }
  }
  LZ_UNROLL for (int p = 0; p < pixels; p++) LZ_UNROLL for (int v = 0; v < vectors; v++) {
    const int64_t c = channel + v * LZ_LANES, at = (x + p) * channels + c;
    lz_vec_store_first(args->out + at, lz_vec_finish(sums[p][v], &args->epilogue, c, at, LANES_IN(v)),
                       LANES_IN(v));
  }
}

LZ_INLINE void depthwise_pixel(const lz_window_row_args *args, int64_t x, int64_t channel, int vectors,
                               int64_t last) {
  depthwise_pixels(args, x, 1, 0, channel, vectors, last);
}

LZ_INLINE void depthwise_run(const lz_window_row_args *args, int64_t x, int pixels, int64_t step) {
  const int64_t all = args->channels;
  int64_t c = 0;
  for (; c + PAIR * LZ_LANES <= all; c += PAIR * LZ_LANES)
    depthwise_pixels(args, x, pixels, step, c, PAIR, LZ_LANES);
  for (; c < all; c += LZ_LANES) depthwise_pixels(args, x, pixels, step, c, 1, all - c);
}

// Whether RUN positions from `x` on meet the same taps.
LZ_INLINE bool starts_run(const lz_reach *reach, int64_t x) {
  const span first = span_at(reach, x);
  for (int p = 1; p < RUN; p++) {
    const span next = span_at(reach, x + p);
    if (first.count == 0 || next.count != first.count || *next.tap != *first.tap) return false;
  }
  return true;
}

LZ_INLINE void overlap_pixel(const lz_window_row_args *args, int64_t x, int64_t channel, int vectors,
                             int64_t last) {
  const span down = span_at(&args->down, args->row), across = span_at(&args->across, x);
  const int64_t channels = args->channels, tap_row = args->across.stride * channels,
                window = args->down.stride * tap_row;
  lz_vec sums[GROUP];
  LZ_UNROLL for (int v = 0; v < vectors; v++) sums[v] = (lz_vec){0};
  // The pairs of a span are evenly spaced.
  const int64_t window_row = args->source_width * window;
  const int64_t first = down.count ? down.position[0] * window_row + down.tap[0] * tap_row + channel : 0;
  const int64_t step =
      down.count > 1 ? down.position[1] * window_row + down.tap[1] * tap_row + channel - first : 0;
  for (int32_t j = 0; j < across.count; j++) {
    int64_t at = first + across.position[j] * window + across.tap[j] * channels;
    for (int32_t i = 0; i < down.count; i++, at += step) {
      const float *source = args->source + at;
      LZ_UNROLL for (int v = 0; v < vectors; v++) sums[v] +=
          lz_vec_load_first(source + v * LZ_LANES, LANES_IN(v));
    }
  }
  LZ_UNROLL for (int v = 0; v < vectors; v++) {
    const int64_t c = channel + v * LZ_LANES, at = x * channels + c;
    lz_vec_store_first(args->out + at, lz_vec_finish(sums[v], &args->epilogue, c, at, LANES_IN(v)),
                       LANES_IN(v));
  }
}

LZ_INLINE void dot_channels(const lz_channel_dot_args *args, int64_t first, int64_t channel, int vectors,
                            int64_t last) {
  const int64_t end = first + 32 < args->count ? first + 32 : args->count;
  lz_vec sums[GROUP];
  LZ_UNROLL for (int v = 0; v < vectors; v++) sums[v] = (lz_vec){0};
  for (int64_t i = first; i < end; i++) {
    const float *a = args->a + i * args->a_stride + channel, *b = args->b + i * args->b_stride + channel;
    LZ_UNROLL for (int v = 0; v < vectors; v++) {
      sums[v] +=
          lz_vec_load_first(a + v * LZ_LANES, LANES_IN(v)) * lz_vec_load_first(b + v * LZ_LANES, LANES_IN(v));
    }
  }
  LZ_UNROLL for (int v = 0; v < vectors; v++) {
    float *sum = args->sum + channel + v * LZ_LANES;
    lz_vec_store_first(sum, lz_vec_load_first(sum, LANES_IN(v)) + sums[v], LANES_IN(v));
  }
}

// Calls routine(args, position, channel, vectors, last) on all the channels.
#define FOR_CHANNELS(routine, args, position) \
  do { \
    const int64_t all = (args)->channels; \
    int64_t c = 0; \
    for (; c + GROUP * LZ_LANES <= all; c += GROUP * LZ_LANES) routine(args, position, c, GROUP, LZ_LANES); \
    for (; c + LZ_LANES < all; c += PAIR * LZ_LANES) routine(args, position, c, PAIR, all - c - LZ_LANES); \
    if (c < all) routine(args, position, c, 1, all - c); \
  } while (0)

void LZ_SIMD(max_row)(const lz_window_row_args *args) {
  const lz_window_row_args row = *args;  // A copy cannot alias the stores.
  for (int64_t x = 0; x < row.width;) {
    if (x + RUN <= row.width && starts_run(&row.across, x)) {
      const int64_t step = *span_at(&row.across, x + 1).position - *span_at(&row.across, x).position;
      for (int64_t c = 0; c < row.channels; c += LZ_LANES)
        max_pixels(&row, x, RUN, step, c, row.channels - c);
      x += RUN;
    } else {
      for (int64_t c = 0; c < row.channels; c += LZ_LANES) max_pixels(&row, x, 1, 0, c, row.channels - c);
      x++;
    }
  }
}

void LZ_SIMD(depthwise_row)(const lz_window_row_args *args) {
  const lz_window_row_args row = *args;
  for (int64_t x = 0; x < row.width;) {
    if (x + RUN <= row.width && starts_run(&row.across, x)) {
      depthwise_run(&row, x, RUN, *span_at(&row.across, x + 1).position - *span_at(&row.across, x).position);
      x += RUN;
    } else {
      FOR_CHANNELS(depthwise_pixel, &row, x);
      x++;
    }
  }
}

void LZ_SIMD(overlap_row)(const lz_window_row_args *args) {
  const lz_window_row_args row = *args;
  for (int64_t x = 0; x < row.width; x++) FOR_CHANNELS(overlap_pixel, &row, x);
}

void LZ_SIMD(channel_dot)(const lz_channel_dot_args *args) {
  const lz_channel_dot_args dot = *args;
  for (int64_t first = 0; first < dot.count; first += 32) FOR_CHANNELS(dot_channels, &dot, first);
}
