// Column sums, batch, layer and group normalization, and max pooling against float64.
#include <math.h>

#include "backends/cpu/kernels/groups.h"
#include "backends/cpu/kernels/pool.h"
#include "backends/cpu/kernels/rows.h"
#include "kernels_support.h"

static lz_columns random_shape(void) {
  const int64_t cols = random_int(1, one_in(2) ? 24 : one_in(3) ? 700 : 130);
  return (lz_columns){random_int(1, one_in(3) ? 600000 / (cols + 8) : 40), cols};
}

// Sometimes far from zero, where E[x²] - E[x]² would lose every digit.
static float *random_samples(int64_t count) {
  float *x = random_floats(count);
  const float offset = one_in(2) ? 4096 : 0;
  for (int64_t i = 0; i < count; i++) x[i] += offset;
  if (one_in(4)) spoil(x, count);
  return x;
}

// The groups that are normalized: the columns, or the rows.
typedef struct {
  lz_columns shape;
  bool by_rows;
  int64_t count, size;
} groups;

static groups groups_of(lz_columns shape, bool by_rows) {
  return (groups){shape, by_rows, by_rows ? shape.rows : shape.cols, by_rows ? shape.cols : shape.rows};
}

static int64_t group_at(const groups *g, int64_t i) {
  return g->by_rows ? i / g->shape.cols : i % g->shape.cols;
}

static void exact_moments(const groups *g, const float *x, exact *mean, exact *variance) {
  for (int64_t i = 0; i < g->count * g->size; i++) exact_add(&mean[group_at(g, i)], x[i] / (double)g->size);
  for (int64_t i = 0; i < g->count * g->size; i++) {
    const double d = x[i] - mean[group_at(g, i)].value;
    exact_add(&variance[group_at(g, i)], d * d / (double)g->size);
  }
  for (int64_t i = 0; i < g->count; i++) variance[i].magnitude += 1e-9;  // The reference's own rounding.
}

static void check_gradient(const lz_cpu *cpu, const groups *g, const float *x, const float *mean,
                           const float *inverse_std) {
  const int64_t count = g->count * g->size, cols = g->shape.cols;
  const lz_norm_gradient n = {random_floats(count), x,
                              random_floats(cols),  mean,
                              inverse_std,          stale_floats(count),
                              stale_floats(cols),   stale_floats(cols)};
  exact *dx = exact_zeros(count), *dscale = exact_zeros(cols), *dbias = exact_zeros(cols);
  exact *sums = exact_zeros(g->count), *products = exact_zeros(g->count);
  for (int64_t i = 0; i < count; i++) {
    const int64_t group = group_at(g, i);
    const double unit = ((double)x[i] - mean[group]) * inverse_std[group],
                 scaled = (double)n.dy[i] * n.scale[i % cols];
    exact_add(&dscale[i % cols], n.dy[i] * unit);
    exact_add(&dbias[i % cols], n.dy[i]);
    exact_add(&sums[group], scaled / (double)g->size);
    exact_add(&products[group], scaled * unit / (double)g->size);
  }
  for (int64_t i = 0; i < count; i++) {
    const int64_t group = group_at(g, i);
    const double unit = ((double)x[i] - mean[group]) * inverse_std[group],
                 scaled = (double)n.dy[i] * n.scale[i % cols];
    dx[i].value = (scaled - sums[group].value - unit * products[group].value) * inverse_std[group];
    dx[i].magnitude =
        (fabs(scaled) + sums[group].magnitude + fabs(unit) * products[group].magnitude) * inverse_std[group];
  }
  const lz_row_norm_gradient by_rows = {{(float *)n.dy}, {(float *)x},         {(float *)n.scale}, {n.dx},
                                        (float *)mean,   (float *)inverse_std, n.dscale,           n.dbias};
  CHECK(g->by_rows ? lz_rows_normalize_gradient(cpu, g->shape, &by_rows)
                   : lz_columns_normalize_gradient(cpu, g->shape, &n));
  check_near("dx", n.dx, dx, count, 8);
  check_near("dscale", n.dscale, dscale, cols, 8);
  check_near("dbias", n.dbias, dbias, cols, 8);
}

static void test_column_sums(const lz_cpu *cpu) {
  const lz_columns shape = random_shape();
  const int64_t batch = random_int(1, 2), size = shape.rows * shape.cols;
  float *x = random_samples(batch * size), *sums = stale_floats(batch * shape.cols);
  exact *expected = exact_zeros(batch * shape.cols);
  for (int64_t i = 0; i < batch * size; i++)
    exact_add(&expected[i / size * shape.cols + i % shape.cols], x[i]);
  CHECK(lz_columns_sum(cpu, shape, batch, x, sums));
  check_near("sums", sums, expected, batch * shape.cols, 8);
}

static void test_batch_norm(const lz_cpu *cpu) {
  const groups g = groups_of(random_shape(), false);
  const int64_t count = g.count * g.size, cols = g.count;
  float *x = random_samples(count), *mean = stale_floats(cols), *variance = stale_floats(cols),
        *y = stale_floats(count);
  exact *exact_mean = exact_zeros(cols), *exact_variance = exact_zeros(cols), *exact_y = exact_zeros(count);
  exact_moments(&g, x, exact_mean, exact_variance);
  CHECK(lz_columns_moments(cpu, g.shape, x, mean, variance));
  check_near("mean", mean, exact_mean, cols, 4);
  check_near("variance", variance, exact_variance, cols, 12);

  lz_epilogue epilogue = random_epilogue(cols, count);
  epilogue.bias = NULL;
  epilogue.scale = random_floats(cols);
  epilogue.shift = random_floats(cols);
  for (int64_t i = 0; i < count; i++) {
    exact_add(&exact_y[i], (double)x[i] - mean[i % cols]);
    exact_finish(&exact_y[i], &epilogue, i % cols, i);
  }
  CHECK(lz_columns_normalize(cpu, g.shape, x, mean, &epilogue, y));
  check_near("y", y, exact_y, count, 4);

  float *inverse_std = variance;
  for (int64_t c = 0; c < cols; c++) inverse_std[c] = 1 / sqrtf(variance[c] + 1e-3F);
  check_gradient(cpu, &g, x, mean, inverse_std);
}

static void test_layer_norm(const lz_cpu *cpu) {
  const groups g = groups_of(random_shape(), true);
  const int64_t count = g.count * g.size, rows = g.count, cols = g.size;
  float *x = random_samples(count), *scale = random_floats(cols), *bias = random_floats(cols);
  const lz_row_norm n = {
      {x}, {scale}, {bias}, {stale_floats(count)}, 1e-3F, stale_floats(rows), stale_floats(rows)};
  exact *mean = exact_zeros(rows), *inverse_std = exact_zeros(rows), *y = exact_zeros(count);
  exact_moments(&g, x, mean, inverse_std);
  for (int64_t i = 0; i < rows; i++)
    inverse_std[i].value = inverse_std[i].magnitude = 1 / sqrt(inverse_std[i].value + n.epsilon);
  CHECK(lz_rows_normalize(cpu, g.shape, &n));
  check_near("mean", n.mean, mean, rows, 4);
  check_near("inverse_std", n.inverse_std, inverse_std, rows, 16);
  for (int64_t i = 0; i < count; i++) {
    exact_add(&y[i], ((double)x[i] - n.mean[i / cols]) * n.inverse_std[i / cols] * scale[i % cols]);
    exact_add(&y[i], bias[i % cols]);
  }
  check_near("y", n.y.data, y, count, 5);
  check_gradient(cpu, &g, x, n.mean, n.inverse_std);
}

static void test_group_norm(const lz_cpu *cpu) {
  const int64_t members = random_int(1, 5), group_count = random_int(1, 9), batch = random_int(1, 3);
  const lz_channel_groups form = {batch, members * group_count, random_int(1, one_in(4) ? 2000 : 70),
                                  group_count, one_in(2)};
  const int64_t channels = form.channels, count = batch * channels * form.pixels,
                statistics = batch * group_count;
  const double size = (double)(members * form.pixels);
  const lz_group_norm_arrays n = {
      random_samples(count), random_floats(channels),  random_floats(channels), 1e-3F,
      stale_floats(count),   stale_floats(statistics), stale_floats(statistics)};
  const lz_norm_gradient g = {
      random_floats(count),  n.x, n.scale, n.mean, n.inverse_std, stale_floats(count), stale_floats(channels),
      stale_floats(channels)};
  CHECK(lz_groups_normalize(cpu, &form, &n) && lz_groups_normalize_gradient(cpu, &form, &g));
  exact *mean = exact_zeros(statistics), *inverse_std = exact_zeros(statistics),
        *sums = exact_zeros(statistics), *products = exact_zeros(statistics);
  exact *y = exact_zeros(count), *dx = exact_zeros(count), *dscale = exact_zeros(channels),
        *dbias = exact_zeros(channels);
  for (int pass = 0; pass < 2; pass++) {
    for (int64_t i = 0; i < count; i++) {
      const int64_t c = (form.is_channels_last ? i : i / form.pixels) % channels;
      const int64_t at = i / (channels * form.pixels) * group_count + c / members;
      const double unit = ((double)n.x[i] - n.mean[at]) * n.inverse_std[at],
                   scaled = (double)g.dy[i] * n.scale[c];
      if (pass == 0) {
        exact_add(&mean[at], n.x[i] / size);
        exact_add(&y[i], unit * n.scale[c]);
        exact_add(&y[i], n.bias[c]);
        exact_add(&dscale[c], g.dy[i] * unit);
        exact_add(&dbias[c], g.dy[i]);
        exact_add(&sums[at], scaled / size);
        exact_add(&products[at], scaled * unit / size);
      } else {
        exact_add(&inverse_std[at], pow(n.x[i] - mean[at].value, 2) / size);
        dx[i] = (exact){
            (scaled - sums[at].value - unit * products[at].value) * n.inverse_std[at],
            (fabs(scaled) + sums[at].magnitude + fabs(unit) * products[at].magnitude) * n.inverse_std[at]};
      }
    }
  }
  for (int64_t i = 0; i < statistics; i++) {
    const double value = 1 / sqrt(inverse_std[i].value + n.epsilon);
    // Channels-last, the spread between channels comes from means that were rounded.
    inverse_std[i] =
        (exact){value, value * (1 + (form.is_channels_last ? mean[i].magnitude * value / 8 : 0))};
  }
  check_near("mean", n.mean, mean, statistics, 4);
  check_near("inverse_std", n.inverse_std, inverse_std, statistics, 16);
  check_near("y", n.y, y, count, 5);
  check_near("dx", g.dx, dx, count, 8);
  check_near("dscale", g.dscale, dscale, channels, 8);
  check_near("dbias", g.dbias, dbias, channels, 8);
}

// The position that PyTorch picks in one channel of one window, or -1 if it is all padding.
static int64_t pick_maximum(const lz_pool *pool, const float *image, int64_t pixel) {
  const lz_sweep_axis *down = &pool->sweep.down, *across = &pool->sweep.across;
  int64_t best = -1;
  for (int64_t tap = 0; tap < down->taps * across->taps; tap++) {
    const int64_t y =
        pixel / across->out * down->stride - down->padding + tap / across->taps * down->dilation;
    const int64_t x =
        pixel % across->out * across->stride - across->padding + tap % across->taps * across->dilation;
    if (y < 0 || y >= down->in || x < 0 || x >= across->in) continue;
    const float value = image[(y * across->in + x) * pool->channels];
    if (best < 0 || isnan(value) || value > image[best * pool->channels]) best = y * across->in + x;
  }
  return best;
}

static void test_max_pool(const lz_cpu *cpu) {
  const lz_pool pool = {{random_int(1, 3), random_sweep_axis(20), random_sweep_axis(20)}, random_int(1, 90)};
  const int64_t channels = pool.channels, in = lz_sweep_in_pixels(&pool.sweep) * channels;
  const int64_t out = lz_sweep_out_pixels(&pool.sweep) * channels, x_count = pool.sweep.batch * in,
                y_count = pool.sweep.batch * out;
  float *x = random_floats(x_count), *y = stale_floats(y_count), *dy = random_floats(y_count),
        *dx = stale_floats(x_count);
  for (int64_t i = 0; i < x_count; i++)
    x[i] = one_in(20) ? NAN : one_in(4) ? -INFINITY : roundf(3 * x[i]);  // Many ties.
  int32_t *positions = test_alloc(y_count, sizeof(int32_t));
  exact *exact_y = exact_zeros(y_count), *exact_dx = exact_zeros(x_count);
  CHECK(lz_pool_max(cpu, &pool, x, y, positions));
  for (int64_t i = 0; i < y_count; i++) {
    const int64_t first = i / out * in + i % channels,
                  best = pick_maximum(&pool, x + first, i % out / channels);
    exact_y[i].value = best < 0 ? -INFINITY : x[first + best * channels];
    CHECK(best < 0 || positions[i] == best);
    if (best < 0) positions[i] = one_in(2) ? -1 : INT32_MAX;
    if (best >= 0) exact_add(&exact_dx[first + best * channels], dy[i]);
  }
  check_near("y", y, exact_y, y_count, 0);
  y = stale_floats(y_count);
  CHECK(lz_pool_max(cpu, &pool, x, y, NULL));
  check_near("y alone", y, exact_y, y_count, 0);
  CHECK(lz_pool_max_gradient(cpu, &pool, dy, positions, dx));
  check_near("dx", dx, exact_dx, x_count, 4);
}

int main(void) {
  for_each_cpu("column sums", 16, test_column_sums);
  for_each_cpu("batch norm", 20, test_batch_norm);
  for_each_cpu("layer norm", 16, test_layer_norm);
  for_each_cpu("group norm", 16, test_group_norm);
  for_each_cpu("max pool", 24, test_max_pool);
  return 0;
}
