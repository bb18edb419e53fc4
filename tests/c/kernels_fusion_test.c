// Loops, reductions, scans and resampling against float64, and random words and orders against their
// definitions.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/order.h"
#include "backends/cpu/kernels/random.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/scan.h"
#include "kernels_support.h"

static lz_fusion *make_fusion(lz_fusion header, const lz_fusion_input *inputs, const int64_t *elements,
                              const lz_instruction *code) {
  lz_fusion *fusion = test_alloc(1, 4096);
  *fusion = header;
  memcpy((void *)lz_fusion_inputs(fusion), inputs, (size_t)header.input_count * sizeof *inputs);
  memcpy((void *)lz_fusion_output_elements(fusion), elements, (size_t)header.output_count * sizeof *elements);
  memcpy((void *)lz_fusion_instructions(fusion), code, (size_t)header.instruction_count * sizeof *code);
  return fusion;
}

static lz_fusion_input in_order(int64_t buffer, int64_t count) {
  return (lz_fusion_input){LZ_ELEMENT_F32, buffer, 0, {1, 1, 1, 1, count}, {0, 0, 0, 0, 1}};
}

// Of every magnitude, with most where the functions change their method.
static float *awkward_floats(int64_t count) {
  static const float specials[] = {0,   -0.0F, 1,     -1,     INFINITY, -INFINITY,
                                   NAN, 88.7F, 88.8F, -87.3F, -104,     1e-40F};
  float *x = random_floats(count);
  for (int64_t i = 0; i < count; i++) {
    x[i] = ldexpf(x[i], (int)(one_in(4) ? random_int(-126, 127) : random_int(-3, 7)));
    if (one_in(20)) x[i] = specials[random_int(0, LZ_COUNT_OF(specials) - 1)];
  }
  return x;
}

static double logistic(double x) { return x < -88.72283 ? 0 : 1 / (1 + exp(-x)); }
static double inverse_root(double x) { return 1 / sqrt(x); }
static double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

static void test_functions(const lz_cpu *cpu) {
  static const struct {
    const char *name;
    lz_fusion_op op;
    double (*function)(double);
  } cases[] = {{"exp", LZ_FUSION_EXP, exp},    {"expm1", LZ_FUSION_EXPM1, expm1},
               {"log", LZ_FUSION_LOG, log},    {"log1p", LZ_FUSION_LOG1P, log1p},
               {"tanh", LZ_FUSION_TANH, tanh}, {"logistic", LZ_FUSION_LOGISTIC, logistic},
               {"erf", LZ_FUSION_ERF, erf},    {"rsqrt", LZ_FUSION_RSQRT, inverse_root},
               {"sqrt", LZ_FUSION_SQRT, sqrt}, {"sign", LZ_FUSION_SIGN, sign},
               {"abs", LZ_FUSION_ABS, fabs},   {"sin", LZ_FUSION_SIN, sin},
               {"cos", LZ_FUSION_COS, cos}};
  const int64_t count = random_int(5000, 6000);
  float *x = awkward_floats(count), *y = stale_floats(count);
  exact *expected = exact_zeros(count);
  const lz_fusion_input input = in_order(0, count);
  for (int i = 0; i < LZ_COUNT_OF(cases); i++) {
    const lz_fusion *fusion = make_fusion((lz_fusion){count, 1, 1, 1, 2}, &input, (int64_t[]){LZ_ELEMENT_F32},
                                          &(lz_instruction){(uint8_t)cases[i].op, 1});
    CHECK(lz_fusion_run(cpu, fusion, (void *[]){x}, (void *[]){y}));
    for (int64_t j = 0; j < count; j++) {
      const double value = cases[i].function(x[j]);
      expected[j] = (exact){isinf((float)value) ? (float)value : value, fmax(fabs(value), 0x1p-126)};
      CHECK_THAT(value != 0 || !signbit(value) == !signbit(y[j]), "%s(%g) has the wrong sign", cases[i].name,
                 x[j]);
    }
    check_near(cases[i].name, y, expected, count, 6);
  }
}

// `sizes` in any order in memory, with gaps or repeats.
static lz_fusion_input random_view(lz_element element, int64_t buffer, const int64_t *sizes,
                                   int64_t *out_extent) {
  lz_fusion_input view = {element, buffer, random_int(0, 3)};
  const int64_t inner = one_in(2) ? 0 : random_int(0, LZ_FUSION_RANK - 1);
  int64_t stride = 1;
  *out_extent = view.offset + 1;
  for (int64_t i = LZ_FUSION_RANK - 1; i >= 0; i--) {
    const int64_t dim = (i + inner) % LZ_FUSION_RANK;
    view.size[dim] = sizes[dim];
    view.stride[dim] = one_in(4) ? 0 : stride;
    stride = stride * sizes[dim] + one_in(4);
    *out_extent += (sizes[dim] - 1) * view.stride[dim];
  }
  return view;
}

static int64_t place_in(const lz_fusion_input *view, int64_t position) {
  int64_t at = view->offset;
  for (int dim = LZ_FUSION_RANK - 1; dim >= 0; position /= view->size[dim--])
    at += position % view->size[dim] * view->stride[dim];
  return at;
}

static float widened(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// With x in place: x = where(flag, x * half, max(y, 2)); and also bfloat16(x) and x < y.
static void test_views_and_types(const lz_cpu *cpu) {
  enum { X, Y, HALF, FLAG, TWO, NEW_X, ROUNDED, IS_LESS, PRODUCT, LARGER, SLOTS };
  int64_t sizes[LZ_FUSION_RANK], count = 1, extents[3];
  for (int dim = 0; dim < LZ_FUSION_RANK; dim++)
    count *= sizes[dim] = dim < LZ_FUSION_RANK - 1 ? random_int(1, 4) : random_int(1, one_in(2) ? 40 : 3000);
  lz_fusion_input inputs[] = {in_order(0, count), {0}, {0}, {0}, {LZ_ELEMENT_F32, -1, 0x40000000}};
  for (int i = 0; i < 3; i++) inputs[Y + i] = random_view((lz_element)i, Y + i, sizes, &extents[i]);
  const lz_instruction code[] = {{LZ_FUSION_MUL, PRODUCT, X, HALF},
                                 {LZ_FUSION_MAX, LARGER, Y, TWO},
                                 {LZ_FUSION_SELECT, NEW_X, FLAG, PRODUCT, LARGER},
                                 {LZ_FUSION_ROUND_TO_BF16, ROUNDED, NEW_X},
                                 {LZ_FUSION_LT, IS_LESS, NEW_X, Y}};
  const lz_fusion *fusion = make_fusion((lz_fusion){count, 5, 3, LZ_COUNT_OF(code), SLOTS}, inputs,
                                        (int64_t[]){LZ_ELEMENT_F32, LZ_ELEMENT_BF16, LZ_ELEMENT_BOOL}, code);
  float *x = random_floats(count), *y = awkward_floats(extents[0]), *rounded_back = stale_floats(count);
  uint16_t *halves = test_alloc(extents[1], 2), *rounded = test_alloc(count, 2);
  uint8_t *flags = test_alloc(extents[2], 1), *is_less = test_alloc(count, 1);
  for (int64_t i = 0; i < extents[1]; i++) halves[i] = (uint16_t)random_int(0x3E00, 0x4100);
  for (int64_t i = 0; i < extents[2]; i++) flags[i] = (uint8_t)random_int(0, 2);
  exact *expected = exact_zeros(count);
  for (int64_t i = 0; i < count; i++) {
    const float other = y[place_in(&inputs[Y], i)];
    const float value = flags[place_in(&inputs[FLAG], i)] ? x[i] * widened(halves[place_in(&inputs[HALF], i)])
                        : other < 2                       ? 2
                                                          : other;
    expected[i] = (exact){value, fabsf(value)};
  }
  CHECK(lz_fusion_run(cpu, fusion, (void *[]){x, y, halves, flags}, (void *[]){x, rounded, is_less}));
  check_near("x", x, expected, count, 0);
  for (int64_t i = 0; i < count; i++) {
    CHECK(is_less[i] == (x[i] < y[place_in(&inputs[Y], i)]));
    rounded_back[i] = widened(rounded[i]);
  }
  check_near("rounded", rounded_back, expected, count, 0x1p16);
}

static void check_reduction(const lz_cpu *cpu, lz_reduction r) {
  const int64_t size = r.count * r.inner, results = r.outer * r.inner;
  float *x = random_floats(r.outer * size), *out = stale_floats(results);
  for (int64_t i = 0; i < r.outer * size; i++) x[i] -= 2;  // So that no stray zero passes for a maximum.
  if (one_in(3)) spoil(x, r.outer * size);
  exact *expected = exact_zeros(results);
  for (int64_t i = 0; i < r.outer * size; i++) {
    exact *result = &expected[i / size * r.inner + i % r.inner];
    if (!r.is_max) exact_add(result, x[i]);
    if (r.is_max && (i % size < r.inner || isnan(x[i]) || x[i] > result->value)) result->value = x[i];
  }
  CHECK(lz_reduction_run(cpu, &r, x, out));
  check_near("reduced", out, expected, results, 8);
}

static void test_reductions(const lz_cpu *cpu) {
  check_reduction(cpu, (lz_reduction){random_int(1, 300), random_int(1, 100), 1, one_in(2)});
  check_reduction(cpu, (lz_reduction){random_int(1, 3), random_int(900, 40000), 1, one_in(2)});
  check_reduction(cpu, (lz_reduction){random_int(1, 9), random_int(1, 100), random_int(2, 700), one_in(2)});
  if (one_in(8)) check_reduction(cpu, (lz_reduction){1, random_int(1100000, 1200000), 1, one_in(2)});
}

static void test_resampling(const lz_cpu *cpu) {
  lz_resampling r = {random_int(1, 9), random_int(1, 30), random_int(1, 30)};
  r.inner = random_int(1, one_in(2) ? 9 : 700);
  r.taps = random_int(1, 4);
  r.backward = one_in(2);
  const int64_t from = r.backward ? r.new_length : r.old_length,
                to = r.backward ? r.old_length : r.new_length;
  const int64_t entries = r.new_length * r.taps, count = r.outer * to * r.inner;
  float *x = random_floats(r.outer * from * r.inner), *weights = random_floats(entries),
        *out = stale_floats(count);
  if (one_in(2)) spoil(x, r.outer * from * r.inner);
  int32_t *indices = test_alloc(entries, sizeof(int32_t));
  exact *expected = exact_zeros(count);
  for (int64_t i = 0; i < entries; i++) {
    indices[i] = (int32_t)random_int(-1, r.old_length);
    if (indices[i] < 0 || indices[i] == r.old_length) continue;
    const int64_t source = r.backward ? i / r.taps : indices[i], row = r.backward ? indices[i] : i / r.taps;
    for (int64_t j = 0; j < r.outer * r.inner; j++) {
      exact_add(&expected[(j / r.inner * to + row) * r.inner + j % r.inner],
                (double)weights[i] * x[(j / r.inner * from + source) * r.inner + j % r.inner]);
    }
  }
  CHECK(lz_resampling_run(cpu, &r, x, indices, weights, out));
  check_near("resampled", out, expected, count, 8);
}

static void test_random_words(const lz_cpu *cpu) {
  const int64_t count = random_int(1, one_in(2) ? 70 : 200000);
  // The counter carries into its high half.
  const uint64_t state[] = {(uint64_t)random_int(0, INT32_MAX) * 0x123456789, -(uint64_t)random_int(1, 9), 5};
  uint32_t *words = test_alloc(count, sizeof(uint32_t));
  CHECK(lz_random_words(cpu, count, state, words));
  for (int64_t i = 0; i < count; i += random_int(1, 7)) {
    const uint64_t low = state[1] + (uint64_t)i / 4, high = state[2] + (low < state[1]);
    uint32_t x[] = {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)};
    for (uint32_t round = 0; round < 10; round++) {
      const uint64_t first = (uint64_t)x[0] * 0xD2511F53, second = (uint64_t)x[2] * 0xCD9E8D57;
      x[0] = (uint32_t)(second >> 32) ^ x[1] ^ ((uint32_t)state[0] + round * 0x9E3779B9);
      x[2] = (uint32_t)(first >> 32) ^ x[3] ^ ((uint32_t)(state[0] >> 32) + round * 0xBB67AE85);
      x[1] = (uint32_t)second;
      x[3] = (uint32_t)first;
    }
    CHECK(words[i] == x[i % 4]);
  }
}

static void test_running_totals(const lz_cpu *cpu) {
  const lz_running r = {random_int(1, 11), random_int(2, 70), one_in(2) ? 1 : random_int(2, 600), one_in(2)};
  const int64_t count = r.outer * r.count * r.inner;
  float *x = one_in(3) ? awkward_floats(count) : random_floats(count), *y = stale_floats(count);
  double *totals = test_alloc(count, sizeof(double));
  CHECK(lz_running_totals(cpu, &r, x, y));
  for (int64_t i = 0; i < count; i++) {
    const bool is_first = i / r.inner % r.count == 0;
    totals[i] = is_first ? x[i] : r.multiplies ? totals[i - r.inner] * x[i] : totals[i - r.inner] + x[i];
    CHECK(y[i] == (float)totals[i] || (isnan(y[i]) && isnan(totals[i])));
  }
}

static bool comes_before(const lz_ordering *o, const float *row, int64_t a, int64_t b) {
  if (isnan(row[a]) != isnan(row[b])) return (isnan(row[a]) != 0) == o->nan_first;
  return row[a] == row[b] || isnan(row[a]) ? a < b : (row[a] > row[b]) == o->descending;
}

static void test_order(const lz_cpu *cpu) {
  lz_ordering o = {random_int(1, 40), random_int(1, one_in(2) ? 70 : 300)};
  o.count = random_int(1, o.cols);
  o.descending = one_in(2);
  o.nan_first = one_in(2);
  const float *x = awkward_floats(o.rows * o.cols);
  int32_t *positions = test_alloc(o.rows * o.count, sizeof(int32_t));
  CHECK(lz_rows_order(cpu, &o, x, positions));
  for (int64_t i = 0; i < o.rows * o.count; i++) {
    int64_t earlier = 0;
    for (int64_t j = 0; j < o.cols; j++)
      earlier += comes_before(&o, x + i / o.count * o.cols, j, positions[i]);
    CHECK(earlier == i % o.count);
  }
}

int main(void) {
  for_each_cpu("order", 12, test_order);
  for_each_cpu("random words", 8, test_random_words);
  for_each_cpu("functions", 4, test_functions);
  for_each_cpu("views and types", 24, test_views_and_types);
  for_each_cpu("reductions", 12, test_reductions);
  for_each_cpu("running totals", 12, test_running_totals);
  for_each_cpu("resampling", 16, test_resampling);
  return 0;
}
