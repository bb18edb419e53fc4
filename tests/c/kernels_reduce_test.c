// Reductions, scans and resampling against float64, and random words and orders against their definitions.
#include <math.h>

#include "backends/cpu/kernels/order.h"
#include "backends/cpu/kernels/random.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/scan.h"
#include "kernels_support.h"

static void check_reduction(const lz_cpu *cpu, lz_reduction r) {
  const int64_t size = r.count * r.inner, results = r.outer * r.inner;
  float *x = random_floats(r.outer * size), *out = stale_floats(results);
  for (int64_t i = 0; i < r.outer * size; i++) x[i] -= 2;  // So that no stray zero passes for a maximum.
  if (one_in(3)) spoil(x, r.outer * size);
  if (r.outer * size < 9999 && one_in(3)) make_subnormal(x, r.outer * size);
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
  for_each_cpu("reductions", 12, test_reductions);
  for_each_cpu("running totals", 12, test_running_totals);
  for_each_cpu("resampling", 16, test_resampling);
  return 0;
}
