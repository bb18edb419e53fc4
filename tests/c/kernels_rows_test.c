// Softmax and RMS normalization against float64, and the rows of 16-bit floats against those of float32.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/reference/half.h"
#include "kernels_support.h"

static lz_columns random_shape(void) {
  const int64_t cols = random_int(1, one_in(2) ? 40 : one_in(3) ? 5000 : 300);
  return (lz_columns){random_int(1, one_in(8) ? 200000 / (cols + 40) : 20), cols};
}

static float *copy_of(const float *x, int64_t count) {
  return memcpy(stale_floats(count), x, lz_float_bytes(count));
}

static float *random_logits(const lz_softmax_form *f, int64_t count) {
  float *x = random_floats(count);
  const float spread = one_in(3) ? 60 : 4;
  for (int64_t i = 0; i < count; i++) x[i] = one_in(10) ? -INFINITY : x[i] * spread;
  for (int64_t j = 0; j < f->length; j++) x[j * f->inner] = -INFINITY;
  if (one_in(3)) spoil(x, count);
  return x;
}

static void test_softmax(const lz_cpu *cpu) {
  const lz_columns shape = random_shape();
  const bool is_log = one_in(2);
  const lz_softmax_form f =
      one_in(2) ? (lz_softmax_form){shape.rows, shape.cols, 1, is_log, !is_log && one_in(2)}
                : (lz_softmax_form){random_int(1, 2), shape.rows, shape.cols, is_log, !is_log && one_in(2)};
  const int64_t count = f.outer * f.length * f.inner;
  float *x = random_logits(&f, count), *dy = random_floats(count);
  const bool in_place = one_in(2);
  float *y = in_place ? copy_of(x, count) : stale_floats(count),
        *dx = in_place ? copy_of(dy, count) : stale_floats(count);
  CHECK(lz_rows_softmax(cpu, &f, (lz_floats){in_place ? y : x}, (lz_floats){0}, (lz_floats){y}));
  CHECK(lz_rows_softmax(cpu, &f, (lz_floats){y}, (lz_floats){in_place ? dx : dy}, (lz_floats){dx}));
  exact *exact_y = exact_zeros(count), *exact_dx = exact_zeros(count);
  for (int64_t line = 0; line < f.outer * f.inner; line++) {
    const int64_t first = line / f.inner * f.length * f.inner + line % f.inner,
                  end = first + f.length * f.inner;
    double peak = -INFINITY, total = 0;
    exact dot = {0};
    for (int64_t i = first; i < end; i += f.inner) peak = x[i] > peak || isnan(x[i]) ? x[i] : peak;
    for (int64_t i = first; i < end; i += f.inner) {
      total += exp(x[i] - peak);
      exact_add(&dot, is_log ? dy[i] : (double)dy[i] * y[i]);
    }
    for (int64_t i = first; i < end; i += f.inner) {
      // The difference from the peak is rounded, and so is a subnormal result.
      const double gap = x[i] - peak, share = exp(gap) / total, factor = is_log ? exp((double)y[i]) : y[i];
      exact_y[i] = is_log ? (exact){gap - log(total), 1 - gap + log(total)}
                          : (exact){share, share * (1 - gap / 8) + 0x1p-126};
      if (f.is_safe && peak == -INFINITY) exact_y[i] = (exact){0};
      const double own = is_log ? dy[i] : dy[i] * factor;
      exact_dx[i] = (exact){own - factor * dot.value, fabs(own) + factor * dot.magnitude + 0x1p-126};
    }
  }
  check_near("y", y, exact_y, count, 16);
  check_near("dx", dx, exact_dx, count, 12);
}

static float rounded(float x, lz_element element) {
  return element == LZ_ELEMENT_BF16  ? lz_widen_BF16(lz_narrow_BF16(x))
         : element == LZ_ELEMENT_F16 ? lz_widen_F16(lz_narrow_F16(x))
                                     : x;
}

static lz_element random_element(void) {
  return one_in(3) ? LZ_ELEMENT_WORD : one_in(2) ? LZ_ELEMENT_BF16 : LZ_ELEMENT_F16;
}

// The same values in a random element, to which they are rounded.
static lz_floats narrowed(float *values, int64_t count) {
  const lz_element element = random_element();
  if (element == LZ_ELEMENT_WORD) return (lz_floats){copy_of(values, count)};
  uint16_t *halves = test_alloc(count, sizeof *halves);
  for (int64_t i = 0; i < count; i++) {
    halves[i] = element == LZ_ELEMENT_BF16 ? lz_narrow_BF16(values[i]) : lz_narrow_F16(values[i]);
    values[i] = rounded(values[i], element);
  }
  return (lz_floats){halves, element};
}

static void check_rounded(lz_floats actual, const float *wide, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const uint16_t *halves = actual.data;
    const float want = rounded(wide[i], actual.element);
    const float got = actual.element == LZ_ELEMENT_WORD   ? ((float *)actual.data)[i]
                      : actual.element == LZ_ELEMENT_BF16 ? lz_widen_BF16(halves[i])
                                                          : lz_widen_F16(halves[i]);
    CHECK_THAT(got == want || (isnan(got) && isnan(want)), "element %lld is %g, not %g", (long long)i, got,
               want);
  }
}

static void test_rms_norm(const lz_cpu *cpu) {
  const lz_columns shape = random_shape();
  const int64_t cols = shape.cols, count = shape.rows * cols;
  float *x = random_floats(count), *scale = one_in(4) ? NULL : random_floats(cols);
  if (one_in(3)) spoil(x, count);
  lz_rms_norm n = {.x = narrowed(x, count), .epsilon = 1e-3F, .inverse_rms = stale_floats(shape.rows)};
  n.unit = narrowed(stale_floats(count), count);
  n.y = narrowed(stale_floats(count), count);
  if (scale) n.scale = narrowed(scale, cols);
  if (one_in(2)) n.unit.data = NULL;
  CHECK(lz_rows_divide_by_rms(cpu, shape, &n));
  exact *inverse = exact_zeros(shape.rows);
  float *unit = stale_floats(count), *y = stale_floats(count);
  for (int64_t i = 0; i < count; i++) {
    exact_add(&inverse[i / cols], (double)x[i] * x[i] / (double)cols);
    unit[i] = rounded(x[i] * n.inverse_rms[i / cols], n.unit.element);
    y[i] = scale ? unit[i] * scale[i % cols] : unit[i];
  }
  for (int64_t i = 0; i < shape.rows; i++)
    inverse[i].value = inverse[i].magnitude = 1 / sqrt(inverse[i].value + n.epsilon);
  check_near("inverse_rms", n.inverse_rms, inverse, shape.rows, 6);
  if (n.unit.data) check_rounded(n.unit, unit, count);
  check_rounded(n.y, y, count);
}

static void test_halves(const lz_cpu *cpu) {
  const lz_columns shape = random_shape();
  const int64_t rows = shape.rows, cols = shape.cols, count = rows * cols;
  float *x = random_floats(count), *dy = random_floats(count), *scale = random_floats(cols),
        *bias = random_floats(cols), *wide = stale_floats(count);
  if (one_in(3)) spoil(x, count);
  const lz_floats narrow_dy = narrowed(dy, count), out = narrowed(stale_floats(count), count);
  const lz_row_norm n = {narrowed(x, count), narrowed(scale, cols), narrowed(bias, cols), out, 1e-3F,
                         stale_floats(rows), stale_floats(rows)};
  CHECK(lz_rows_normalize(cpu, shape,
                          &(lz_row_norm){{x}, {scale}, {bias}, {wide}, n.epsilon, n.mean, n.inverse_std}));
  CHECK(lz_rows_normalize(cpu, shape, &n));
  check_rounded(out, wide, count);

  const lz_row_norm_gradient g = {
      {dy}, {x}, {scale}, {wide}, n.mean, n.inverse_std, stale_floats(cols), stale_floats(cols)};
  const lz_row_norm_gradient h = {
      narrow_dy, n.x, n.scale, out, n.mean, n.inverse_std, stale_floats(cols), stale_floats(cols)};
  CHECK(lz_rows_normalize_gradient(cpu, shape, &g) && lz_rows_normalize_gradient(cpu, shape, &h));
  check_rounded(out, wide, count);
  check_rounded((lz_floats){h.dscale}, g.dscale, cols);

  const lz_softmax_form f = {rows, cols, 1, one_in(2)};
  const bool is_gradient = one_in(2);
  CHECK(lz_rows_softmax(cpu, &f, (lz_floats){x}, (lz_floats){is_gradient ? dy : NULL}, (lz_floats){wide}));
  CHECK(lz_rows_softmax(cpu, &f, n.x, is_gradient ? narrow_dy : (lz_floats){0}, out));
  check_rounded(out, wide, count);
}

static void test_cross_entropy_gradient(const lz_cpu *cpu) {
  const lz_columns shape = random_shape();
  const int64_t count = shape.rows * shape.cols;
  float *y = random_floats(count), *values = random_floats(shape.rows),
        *dx = one_in(2) ? y : stale_floats(count);
  int32_t *classes = test_alloc(shape.rows, sizeof *classes);
  if (one_in(3)) spoil(y, count);
  exact *expected = exact_zeros(count);
  for (int64_t row = 0; row < shape.rows; row++) {
    classes[row] = (int32_t)random_int(-1, shape.cols);
    const double value = classes[row] < 0 || classes[row] == shape.cols ? 0 : values[row];
    for (int64_t col = 0, i = row * shape.cols; col < shape.cols; col++, i++) {
      exact_add(&expected[i], -exp((double)y[i]) * value);
      if (col == classes[row]) exact_add(&expected[i], value);
    }
  }
  CHECK(lz_rows_cross_entropy_gradient(cpu, shape, (lz_floats){y}, classes, values, (lz_floats){dx}));
  check_near("dx", dx, expected, count, 6);
}

int main(void) {
  for_each_cpu("softmax", 24, test_softmax);
  for_each_cpu("cross-entropy", 8, test_cross_entropy_gradient);
  for_each_cpu("RMS norm", 12, test_rms_norm);
  for_each_cpu("16-bit rows", 12, test_halves);
  return 0;
}
