// Gathers, scatters, shifts and sampling on a grid, against loops over single elements.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/kernels/layer_calls.h"
#include "kernels_support.h"

static char *random_bytes(int64_t count) {
  char *bytes = test_alloc(count, 1);
  for (int64_t i = 0; i < count; i++) bytes[i] = (char)random_int(0, 63);  // As floats, they are finite.
  return bytes;
}

static void combine(const lz_along *a, char *to, const char *from) {
#define ADD(T) *(T *)to += *(const T *)from
  if (a->combiner == LZ_ALONG_REPLACE) memcpy(to, from, (size_t)a->bytes);
  if (a->combiner == LZ_ALONG_ADD_INTEGERS && a->bytes == 4) ADD(uint32_t);
  if (a->combiner == LZ_ALONG_ADD_INTEGERS && a->bytes == 8) ADD(uint64_t);
  if (a->combiner == LZ_ALONG_ADD_FLOATS && a->bytes == 4) ADD(float);
  if (a->combiner == LZ_ALONG_ADD_FLOATS && a->bytes == 8) ADD(double);
#undef ADD
}

static void test_along(const lz_cpu *cpu) {
  lz_along a = {random_int(1, 3),
                random_int(1, 90),
                one_in(3) ? 1 : random_int(2, one_in(3) ? 200 : 40),
                random_int(1, one_in(4) ? 1200 : 30),
                1 << random_int(0, 3),
                one_in(2) ? 4 : 8,
                random_int(0, 3)};
  a.combiner = a.bytes < 4 ? LZ_ALONG_REPLACE : random_int(0, 2);
  a.inner_stride = random_int(0, 2);
  a.count_stride = one_in(8) ? 0 : lz_max64(1, a.inner * a.inner_stride);
  a.outer_stride = one_in(2) ? 0 : a.count * a.count_stride;
  const int64_t index_count = a.index_offset + (a.outer - 1) * a.outer_stride +
                              (a.count - 1) * a.count_stride + (a.inner - 1) * a.inner_stride + 1;
  int64_t *wide = test_alloc(index_count, sizeof *wide);
  int32_t *narrow = test_alloc(index_count, sizeof *narrow);
  for (int64_t i = 0; i < index_count; i++) wide[i] = narrow[i] = (int32_t)random_int(0, a.length - 1);
  const int64_t stray = one_in(2) ? random_int(0, index_count - 1) : -1;
  if (stray >= 0) {
    narrow[stray] = one_in(2) ? (int32_t)a.length : one_in(2) ? -1 : INT32_MIN;
    wide[stray] = a.index_bytes == 8 && one_in(2) ? (int64_t)1 << 32 : narrow[stray];
  }
  const void *indices = a.index_bytes == 4 ? (void *)narrow : wide;
  bool is_outside = stray < 0;
  CHECK(lz_indices_check(cpu, &(lz_index_range){index_count, a.index_bytes, a.length}, indices, &is_outside));
  CHECK(is_outside == (stray >= 0));

  const int64_t count = a.outer * a.count * a.inner, bytes = a.outer * a.length * a.inner * a.bytes;
  char *x = random_bytes(bytes), *updates = random_bytes(count * a.bytes),
       *taken = test_alloc(count, (size_t)a.bytes);
  char *expected = memcpy(test_alloc(bytes, 1), x, (size_t)bytes),
       *out = one_in(2) ? x : test_alloc(bytes, 1);
  CHECK(lz_along_gather(cpu, &a, x, indices, taken));
  for (int64_t n = 0; n < count; n++) {
    const int64_t i = n / a.inner / a.count, j = n / a.inner % a.count, k = n % a.inner;
    const int64_t index = wide[a.index_offset + i * a.outer_stride + j * a.count_stride + k * a.inner_stride];
    const int64_t row = lz_min64(lz_max64(index, 0), a.length - 1),
                  at = ((i * a.length + row) * a.inner + k) * a.bytes;
    CHECK(memcmp(taken + n * a.bytes, x + at, (size_t)a.bytes) == 0);
    if (row == index) combine(&a, expected + at, updates + n * a.bytes);
  }
  CHECK(lz_along_scatter(cpu, &a, x, indices, updates, out));
  CHECK(memcmp(out, expected, (size_t)bytes) == 0);
}

// ---- Shifts ----

static lz_shift_axis random_axis(int64_t edge, int64_t longest) {
  const int64_t length = random_int(1, longest),
                reach = edge == LZ_SHIFT_REFLECT ? lz_min64(length - 1, 9) : 9;
  if (one_in(3)) return (lz_shift_axis){length, length, 0};
  if (edge == LZ_SHIFT_WRAP) return (lz_shift_axis){length, length, random_int(0, length)};
  const int64_t high = random_int(1 - length, reach),
                low = random_int(lz_min64(reach, lz_max64(-length - 3, 1 - length - high)), reach);
  return (lz_shift_axis){length, length + low + high, -low};
}

static int64_t source_of(const lz_shifting *s, int64_t place) {
  int64_t source = 0, stride = 1;
  for (int64_t dim = s->rank - 1; dim >= 0; stride *= s->axes[dim--].length) {
    const int64_t at = place % s->axes[dim].result_length + s->axes[dim].start,
                  last = s->axes[dim].length - 1;
    source += stride * (s->edge == LZ_SHIFT_WRAP      ? at % (last + 1)
                        : s->edge == LZ_SHIFT_REFLECT ? last - llabs(last - llabs(at))
                                                      : lz_min64(lz_max64(at, 0), last));
    place /= s->axes[dim].result_length;
  }
  return source;
}

static void test_shift(const lz_cpu *cpu) {
  lz_shifting s = {random_int(0, 2), one_in(2) ? 4 : 1 << random_int(0, 4), random_int(1, 4)};
  const int64_t long_dim = random_int(0, 2 * s.rank);
  int64_t count = 1, result_count = 1;
  for (int dim = 0; dim < s.rank; dim++) {
    s.axes[dim] = random_axis(s.edge, dim == long_dim ? 60000 >> 4 * (s.rank - 1) : 7);
    count *= s.axes[dim].length;
    result_count *= s.axes[dim].result_length;
  }
  char *x = random_bytes(count * s.bytes), *y = test_alloc(result_count, (size_t)s.bytes);
  float *dy = random_floats(result_count), *dx = stale_floats(count);
  exact *expected = exact_zeros(count);
  if (one_in(3)) spoil(dy, result_count);
  CHECK(lz_shifting_run(cpu, &s, x, y));
  for (int64_t i = 0; i < result_count; i++) {
    const int64_t source = source_of(&s, i);
    CHECK(memcmp(y + i * s.bytes, x + source * s.bytes, (size_t)s.bytes) == 0);
    exact_add(&expected[source], dy[i]);
  }
  if (s.edge == LZ_SHIFT_WRAP) return;
  s.bytes = sizeof(float);
  CHECK(lz_shifting_gradient(cpu, &s, dy, dx));
  check_near("dx", dx, expected, count, 8);
}

static void test_interleave(const lz_cpu *cpu) {
  const int64_t outer = random_int(1, 4), inner = random_int(1, 5),
                length = random_int(1, one_in(4) ? 9000 : 50);
  const int64_t strands = random_int(2, LZ_MOST_STRANDS), count = outer * strands * inner * length;
  lz_interleaving s = {{1, outer, 1, inner}, {0, count / outer, 0, length}, length, strands, inner * length};
  float *x = random_floats(count), *woven = stale_floats(count), *back = stale_floats(count);
  CHECK(lz_interleaving_run(cpu, &s, x, woven));
  s.unravels = true;
  CHECK(lz_interleaving_run(cpu, &s, woven, back));
  for (int64_t i = 0, strand = inner * length; i < count; i++)
    CHECK(woven[i] == x[(i / strands / strand * strands + i % strands) * strand + i / strands % strand] &&
          back[i] == x[i]);
}

// ---- Sampling ----

static double padded(const lz_sampling *s, double x, double length, double *slope) {
  const double low = s->aligns_corners ? 0 : -0.5, span = length - (double)s->aligns_corners;
  while (s->reflects && span > 0 && (x < low || x > low + span)) {
    x = 2 * (x < low ? low : low + span) - x;
    *slope = -*slope;
  }
  if (s->clips && (x <= 0 || x >= length - 1)) *slope = 0;
  return s->clips ? fmin(fmax(x, 0), length - 1) : x;
}

typedef struct {
  double place, weight, slope;
} tap;

static tap tap_along(const lz_sampling *s, double number, double length, int64_t which) {
  double slope = (length - (double)s->aligns_corners) / 2,
         x = (number + 1) * slope - (s->aligns_corners ? 0 : 0.5), unused = 0;
  if (s->taps < 4) x = padded(s, x, length, &slope);
  if (s->taps == 1) return (tap){nearbyint(x), 1, 0};
  const double place = floor(x) + (double)(which - (s->taps == 4)), d = fabs(x - place);
  if (place > x) slope = -slope;
  if (s->taps == 2) return (tap){place, 1 - d, -slope};
  return (tap){padded(s, place, length, &unused),
               d < 1 ? 1.25 * d * d * d - 2.25 * d * d + 1 : -0.75 * (d - 1) * (d - 2) * (d - 2),
               slope * (d < 1 ? 3.75 * d * d - 4.5 * d : -0.75 * (d - 2) * (3 * d - 4))};
}

// A weight is off by some roundings of 1, however small it is.
static void add_weighted(exact *sum, double weight, double most, double value) {
  sum->value += weight * value;
  sum->magnitude += most * fabs(value);
}

static void test_sampling(const lz_cpu *cpu) {
  lz_sampling s = {random_int(2, 3), {random_int(1, 6), random_int(1, 6), random_int(1, 6)}};
  s.taps = 1 << random_int(0, s.rank == 2 ? 2 : 1);
  s.clips = !one_in(3);
  s.reflects = s.clips && one_in(2);
  s.aligns_corners = one_in(2);
  s.is_channels_last = one_in(2);
  s.batch = random_int(1, 2);
  s.channels = random_int(1, one_in(2) ? 6 : 90);
  s.points = random_int(1, one_in(5) ? 1500 : 40);
  const int64_t pixels = s.sizes[0] * s.sizes[1] * (s.rank == 3 ? s.sizes[2] : 1),
                planes = s.batch * s.channels;
  const int64_t numbers = s.batch * s.points * s.rank;
  float *x = random_floats(planes * pixels), *dy = random_floats(planes * s.points),
        *grid = stale_floats(numbers);
  // Few bits, so that coordinates are exact, and at no mirror or edge.
  for (int64_t i = 0; i < numbers; i++) grid[i] = (float)(2 * random_int(-150, 150) + 1) / 128;
  if (s.taps == 1 && one_in(2)) spoil(x, planes * pixels);
  exact *y = exact_zeros(planes * s.points), *dx = exact_zeros(planes * pixels),
        *dgrid = exact_zeros(numbers);
  for (int64_t point = 0; point < s.batch * s.points; point++) {
    for (int64_t t = 0; t < s.taps * s.taps * (s.rank == 3 ? s.taps : 1); t++) {
      double weight = 1, slopes[3] = {1, 1, 1};
      int64_t pixel = 0, rest = t;
      for (int64_t dim = 0; dim < s.rank && pixel >= 0; dim++, rest /= s.taps) {
        const tap along =
            tap_along(&s, grid[(point + 1) * s.rank - 1 - dim], (double)s.sizes[dim], rest % s.taps);
        pixel = along.place < 0 || along.place >= (double)s.sizes[dim]
                    ? -1
                    : pixel * s.sizes[dim] + (int64_t)along.place;
        weight *= along.weight;
        for (int64_t other = 0; other < 3; other++)
          slopes[other] *= other == dim ? along.slope : along.weight;
      }
      for (int64_t c = 0, image = point / s.points; pixel >= 0 && c < s.channels; c++) {
        const int64_t from = s.is_channels_last ? (image * pixels + pixel) * s.channels + c
                                                : (image * s.channels + c) * pixels + pixel;
        const int64_t to = s.is_channels_last ? point * s.channels + c
                                              : (image * s.channels + c) * s.points + point % s.points;
        add_weighted(&y[to], weight, 1, x[from]);
        add_weighted(&dx[from], weight, 1, dy[to]);
        for (int64_t dim = 0; dim < s.rank; dim++)
          add_weighted(&dgrid[(point + 1) * s.rank - 1 - dim], slopes[dim], 3, (double)x[from] * dy[to]);
      }
    }
  }
  const exact *expected[] = {y, dx, dgrid};
  const int64_t counts[] = {planes * s.points, planes * pixels, numbers};
  for (int task = 0; task < 3; task++) {
    float *out = stale_floats(counts[task]);
    CHECK(lz_sampling_run(cpu, &s, (lz_sample_task)task, x, grid, dy, out));
    check_near(task ? "gradient" : "y", out, expected[task], counts[task], 8);
  }
}

int main(void) {
  for_each_cpu("gather and scatter", 24, test_along);
  for_each_cpu("shift", 24, test_shift);
  for_each_cpu("interleave", 6, test_interleave);
  for_each_cpu("sampling", 24, test_sampling);
  return 0;
}
