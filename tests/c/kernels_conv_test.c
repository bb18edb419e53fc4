// Every convolution method against float64.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/reference/half.h"
#include "kernels_support.h"

typedef struct {
  lz_convolution conv;
  int64_t x_count, y_count, filter_count;
  float *x, *dy, *filters;
  exact *y, *dx, *dfilters;
  const void *narrow_filters;  // The same values, or NULL.
} problem;

// One tap on one pixel, for all three results. `x_at` is negative in the padding, which holds zeros.
static void add_tap(const problem *p, int64_t x_at, int64_t y_at, int64_t tap) {
  const lz_convolution *conv = &p->conv;
  const int64_t in = conv->in_channels / conv->groups, out = conv->out_channels / conv->groups,
                taps = lz_sweep_taps(&conv->sweep);
  for (int64_t o = 0; o < conv->out_channels; o++) {
    const double dy = p->dy[y_at + o];
    for (int64_t c = 0; c < in; c++) {
      const int64_t x_index = x_at + o / out * in + c, filter_index = (o * in + c) * taps + tap;
      const double x = x_at < 0 ? 0 : p->x[x_index], filter = p->filters[filter_index];
      exact_add(&p->y[y_at + o], x * filter);
      if (x_at >= 0) exact_add(&p->dx[x_index], dy * filter);
      // The depthwise method skips the padding, which matters only to a gradient that is not finite.
      if (x_at >= 0 || conv->method != LZ_CONV_DEPTHWISE) exact_add(&p->dfilters[filter_index], x * dy);
    }
  }
}

static int64_t tap_position(const lz_sweep_axis *axis, int64_t out, int64_t tap) {
  const int64_t in = out * axis->stride - axis->padding + tap * axis->dilation;
  return in < axis->in ? in : -1;
}

// Leaves the first channel only its first pixel, or clears the end of the last image.
static void clear_some(float *images, int64_t count, int64_t channels, int64_t batch) {
  const int64_t step = one_in(2) ? channels : 1, first = step == 1 ? count - count / batch / 2 : channels;
  for (int64_t i = first; i < count; i += step) images[i] = 0;
}

typedef enum { ORDINARY, POISONED, SUBNORMAL_IMAGES, SUBNORMAL_FILTERS, NARROW_FILTERS } data;

// The other factor is so large that the products are normal.
static void trade_exponents(float *small, int64_t small_count, float *large, int64_t large_count) {
  make_subnormal(small, small_count);
  for (int64_t i = 0; i < large_count; i++) large[i] *= 0x1p60F;
}

static problem solve(lz_convolution conv, data kind) {
  const lz_sweep *w = &conv.sweep;
  problem p = {conv, w->batch * lz_sweep_in_pixels(w) * conv.in_channels,
               w->batch * lz_sweep_out_pixels(w) * conv.out_channels,
               conv.out_channels * conv.in_channels / conv.groups * lz_sweep_taps(w)};
  p.x = random_floats(p.x_count);
  p.dy = random_floats(p.y_count);
  p.filters = random_floats(p.filter_count);
  if (kind == SUBNORMAL_IMAGES) {
    trade_exponents(p.x, p.x_count, p.filters, p.filter_count);
    for (int64_t i = 0; i < p.y_count; i++) p.dy[i] *= 0x1p40F;
  } else if (kind == SUBNORMAL_FILTERS) {
    trade_exponents(p.filters, p.filter_count, p.x, p.x_count);
    for (int64_t i = 0; i < p.y_count; i++) p.dy[i] *= 0x1p40F;
  } else if (kind == POISONED) {
    spoil(p.x, p.x_count);
    spoil(p.dy, p.y_count);
  } else if (one_in(2)) {
    clear_some(p.x, p.x_count, conv.in_channels, w->batch);
    clear_some(p.dy, p.y_count, conv.out_channels, w->batch);
  }
  if (kind == NARROW_FILTERS)
    p.narrow_filters = narrow_weights(p.conv.filter_element = one_in(2) ? LZ_ELEMENT_BF16 : LZ_ELEMENT_F16,
                                      p.filters, p.filter_count);
  p.y = exact_zeros(p.y_count);
  p.dx = exact_zeros(p.x_count);
  p.dfilters = exact_zeros(p.filter_count);
  for (int64_t pixel = 0; pixel < w->batch * lz_sweep_out_pixels(w); pixel++) {
    for (int64_t tap = 0; tap < lz_sweep_taps(w); tap++) {
      const int64_t y = tap_position(&w->down, pixel / w->across.out % w->down.out, tap / w->across.taps);
      const int64_t x = tap_position(&w->across, pixel % w->across.out, tap % w->across.taps);
      const int64_t in_pixel = (pixel / lz_sweep_out_pixels(w) * w->down.in + y) * w->across.in + x;
      add_tap(&p, y < 0 || x < 0 ? -1 : in_pixel * conv.in_channels, pixel * conv.out_channels, tap);
    }
  }
  return p;
}

// Winograd's error follows the size of a whole patch. A sum of zeros is exact all the same, unless the
// channels are too few for that to be told from chance.
static void spread_magnitudes(exact *results, int64_t count, bool keeps_zeros) {
  double largest = 0;
  for (int64_t i = 0; i < count; i++) {
    if (isfinite(results[i].magnitude)) largest = fmax(largest, results[i].magnitude);
  }
  for (int64_t i = 0; i < count; i++) {
    if (results[i].magnitude != 0 || !keeps_zeros) results[i].magnitude = fmax(largest, results[i].magnitude);
  }
}

static void check_conv_on(const lz_cpu *cpu, lz_convolution conv, data kind) {
  const problem p = solve(conv, kind);
  const bool winograd = conv.method == LZ_CONV_WINOGRAD;
  const double roundings = winograd ? 40 : 8;
  if (winograd) {
    spread_magnitudes(p.y, p.y_count, conv.out_channels >= 8);
    spread_magnitudes(p.dx, p.x_count, conv.in_channels >= 8);
    spread_magnitudes(p.dfilters, p.filter_count, true);
  }

  const lz_epilogue forward = random_epilogue(conv.out_channels, p.y_count);
  float *y = stale_floats(p.y_count);
  for (int64_t i = 0; i < p.y_count; i++) exact_finish(&p.y[i], &forward, i % conv.out_channels, i);
  CHECK(lz_convolution_forward(cpu, &p.conv, p.x, p.narrow_filters ? p.narrow_filters : p.filters, &forward,
                               y));
  check_near("y", y, p.y, p.y_count, roundings);

  const lz_epilogue backward = random_epilogue(conv.in_channels, p.x_count);
  float *dx = stale_floats(p.x_count);
  for (int64_t i = 0; i < p.x_count; i++) exact_finish(&p.dx[i], &backward, i % conv.in_channels, i);
  CHECK(lz_convolution_input_gradient(cpu, &conv, p.dy, p.filters, &backward, dx));
  check_near("dx", dx, p.dx, p.x_count, roundings);

  float *dfilters = stale_floats(p.filter_count), *again = stale_floats(p.filter_count);
  CHECK(lz_convolution_filter_gradient(cpu, &conv, p.x, p.dy, dfilters));
  check_near("dfilters", dfilters, p.dfilters, p.filter_count, roundings);
  CHECK(lz_convolution_filter_gradient(cpu, &conv, p.x, p.dy, again));
  CHECK(memcmp(dfilters, again, lz_float_bytes(p.filter_count)) == 0);
}

static void check_conv(const lz_cpu *cpu, lz_convolution conv) {
  check_conv_on(cpu, conv, one_in(4) ? POISONED : ORDINARY);
}

static lz_sweep random_sweep(int64_t max_size) {
  lz_sweep sweep = {.batch = random_int(1, 3)};
  sweep.down = random_sweep_axis(max_size);
  sweep.across = random_sweep_axis(max_size);
  // As a transposed convolution's output padding does.
  if (one_in(4)) sweep.down.in += sweep.down.dilation - 1;
  return sweep;
}

static void test_any_geometry(const lz_cpu *cpu) {
  lz_convolution conv = {random_sweep(11), .method = one_in(2) ? LZ_CONV_DIRECT : LZ_CONV_SCATTER};
  conv.groups = one_in(3) ? random_int(2, 3) : 1;
  conv.in_channels = conv.groups * random_int(1, one_in(3) ? 40 : 5);
  conv.out_channels = conv.groups * random_int(1, one_in(3) ? 40 : 5);
  check_conv(cpu, conv);
}

// Multiples of 128 channels get another layout when they are padded.
static void test_many_channels(const lz_cpu *cpu) {
  check_conv(cpu, (lz_convolution){random_sweep(4), 128, one_in(2) ? 128 : 5, 1, LZ_CONV_DIRECT});
}

// Enough chunks for 2 threads to share, but not for 3 or 4.
static void test_scatter_in_chunks(const lz_cpu *cpu) {
  const lz_sweep_axis axis = {.in = 10, .out = 10, .taps = 7, .stride = 1, .padding = 3, .dilation = 1};
  check_conv(cpu, (lz_convolution){{9, axis, axis}, 9, 3, 1, LZ_CONV_SCATTER});
}

static void test_depthwise(const lz_cpu *cpu) {
  const int64_t channels = random_int(2, 90);
  check_conv(cpu, (lz_convolution){random_sweep(one_in(4) ? 40 : 9), channels, channels, channels,
                                   LZ_CONV_DEPTHWISE});
}

static lz_sweep_axis three_taps(int64_t low, int64_t high) {
  const int64_t padding = random_int(0, 3), in = lz_max64(3 - 2 * padding, random_int(low, high));
  return (lz_sweep_axis){in, in + 2 * padding - 2, 3, 1, padding, 1};
}

static void check_winograd(const lz_cpu *cpu, int64_t batch, int64_t size, int64_t in, int64_t out) {
  check_conv(
      cpu,
      (lz_convolution){
          {batch, three_taps(size / 2, size), three_taps(size / 2, size)}, in, out, 1, LZ_CONV_WINOGRAD});
}

static void test_winograd_small(const lz_cpu *cpu) {
  check_winograd(cpu, random_int(1, 3), random_int(2, 11), random_int(1, 35), random_int(1, 35));
}

// Enough patches to share the filters and to split the sums; then enough channels for several blocks.
static void test_winograd_blocks(const lz_cpu *cpu) {
  check_winograd(cpu, 40, 14, random_int(3, 9), random_int(3, 9));
  check_winograd(cpu, 140, 2, random_int(145, 150), 2);
  check_winograd(cpu, 140, 2, 2, random_int(129, 150));
  check_winograd(cpu, 1, 3, random_int(65, 140), random_int(129, 140));
}

static void test_subnormals(const lz_cpu *cpu) {
  lz_convolution conv = {{2, three_taps(4, 8), three_taps(4, 8)}, 8, 8, 1, LZ_CONV_WINOGRAD};
  if (one_in(2)) conv.method = one_in(2) ? LZ_CONV_DIRECT : LZ_CONV_SCATTER;
  check_conv_on(cpu, conv, SUBNORMAL_IMAGES);
  check_conv_on(cpu, conv, SUBNORMAL_FILTERS);
}

static void test_narrow_filters(const lz_cpu *cpu) {
  lz_convolution conv = {
      {2, three_taps(4, 8), three_taps(4, 8)}, random_int(2, 40), random_int(1, 70), 1, LZ_CONV_WINOGRAD};
  if (one_in(2))
    conv = (lz_convolution){random_sweep(7), 2 * random_int(2, 20), 2 * random_int(1, 20), random_int(1, 2),
                            LZ_CONV_DIRECT};
  check_conv_on(cpu, conv, NARROW_FILTERS);
}

static float rounded_if(bool rounds, float x) { return rounds ? lz_widen_BF16(lz_narrow_BF16(x)) : x; }

// Against the same call with no epilogue, bit for bit.
static void test_rounding(const lz_cpu *cpu) {
  static const lz_conv_method methods[] = {LZ_CONV_DIRECT, LZ_CONV_WINOGRAD, LZ_CONV_DEPTHWISE};
  lz_convolution conv = {{2, three_taps(1, 8), three_taps(1, 8)},
                         random_int(1, 50),
                         random_int(1, 70),
                         1,
                         methods[random_int(0, 2)]};
  if (conv.method == LZ_CONV_DEPTHWISE) conv.groups = conv.in_channels = conv.out_channels;
  const int64_t x_count = 2 * lz_sweep_in_pixels(&conv.sweep) * conv.in_channels,
                count = 2 * lz_sweep_out_pixels(&conv.sweep) * conv.out_channels;
  float *x = random_floats(x_count), *sums = stale_floats(count), *y = stale_floats(count);
  const float *filters = random_floats(9 * conv.in_channels * conv.out_channels / conv.groups);
  if (one_in(4)) spoil(x, x_count);
  lz_epilogue e = random_epilogue(conv.out_channels, count);
  e.rounds = (int)random_int(1, 15);
  CHECK(lz_convolution_forward(cpu, &conv, x, filters, &(lz_epilogue){0}, sums));
  CHECK(lz_convolution_forward(cpu, &conv, x, filters, &e, y));
  for (int64_t i = 0; i < count; i++) {
    const int64_t c = i % conv.out_channels;
    float v = rounded_if(e.rounds & LZ_ROUND_SUM, sums[i]);
    v = rounded_if(e.rounds & LZ_ROUND_BIASED, v + (e.bias ? e.bias[c] : 0));
    const volatile float scaled = e.scale ? v * e.scale[c] : v;  // Not fused with the sum.
    v = rounded_if(e.rounds & LZ_ROUND_SHIFTED, scaled + (e.shift ? e.shift[c] : 0));
    v = rounded_if(e.rounds & LZ_ROUND_WITH_RESIDUAL, v + (e.residual ? e.residual[i] : 0));
    CHECK(isnan(v) ? isnan(y[i]) : y[i] == (e.relu && v < 0 ? 0 : v));
  }
}

int main(void) {
  for_each_cpu("rounding", 24, test_rounding);
  for_each_cpu("narrow filters", 10, test_narrow_filters);
  for_each_cpu("subnormals", 8, test_subnormals);
  for_each_cpu("any geometry", 120, test_any_geometry);
  for_each_cpu("many channels", 4, test_many_channels);
  for_each_cpu("scatter in chunks", 4, test_scatter_in_chunks);
  for_each_cpu("depthwise", 30, test_depthwise);
  for_each_cpu("small Winograd", 24, test_winograd_small);
  for_each_cpu("Winograd in blocks", 2, test_winograd_blocks);
  return 0;
}
