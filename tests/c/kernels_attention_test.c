// Attention against float64, and with narrow operands against itself.
#include <math.h>
#include <stdlib.h>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/reference/half.h"
#include "kernels_support.h"

// As [batch, heads, rows, width] or as [batch, rows, heads, width].
static lz_head_layout random_heads(int64_t heads, int64_t rows, int64_t width) {
  const int64_t batch = heads * rows * width;
  return one_in(2) ? (lz_head_layout){0, batch, rows * width, width}
                   : (lz_head_layout){0, batch, width, heads * width};
}

static int64_t row_at(const lz_heads *h, const lz_head_layout *layout, int64_t head, int64_t row) {
  const int64_t group = layout == &h->k || layout == &h->v ? h->group : 1;
  return layout->offset + head / h->heads * layout->batch + head % h->heads / group * layout->head +
         row * layout->row;
}

// ---- In float64 ----

static double dot(const float *a, const float *b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
  return sum;
}

static void add_scaled(exact *sums, const float *x, int64_t count, double factor, double factor_magnitude) {
  for (int64_t i = 0; i < count; i++) {
    sums[i].value += factor * x[i];
    sums[i].magnitude += factor_magnitude * fabsf(x[i]);
  }
}

typedef struct {
  exact *out, *log_sum_exp, *dq, *dk, *dv;
  double *scores;
} attention_results;

static void attend_exactly(const lz_heads *h, const lz_head_arrays *a, int64_t head, int64_t query,
                           const attention_results *r) {
  const int64_t keys = h->causal ? lz_min64(h->keys, query + 1) : h->keys;
  const float *q = (const float *)a->q + row_at(h, &h->q, head, query),
              *dout = (const float *)a->dout + row_at(h, &h->dout, head, query);
  const float *all_k = a->k, *all_v = a->v, *biases = a->bias;
  double total = 0, mean_dp = 0;
  for (int64_t j = 0; j < keys; j++) {
    const double bias = biases ? biases[row_at(h, &h->bias, head, query) + j] : 0;
    r->scores[j] = exp(a->scale * dot(q, all_k + row_at(h, &h->k, head, j), h->width) + bias);
    total += r->scores[j];
    mean_dp += r->scores[j] * dot(dout, all_v + row_at(h, &h->v, head, j), h->value_width);
  }
  if (total == 0) total = 1;
  r->log_sum_exp[head * h->queries + query] = (exact){log(total), 1 + fabs(log(total))};
  for (int64_t j = 0; j < keys; j++) {
    const float *k = all_k + row_at(h, &h->k, head, j), *v = all_v + row_at(h, &h->v, head, j);
    const double p = r->scores[j] / total,
                 ds = a->scale * p * (dot(dout, v, h->value_width) - mean_dp / total);
    const double ds_magnitude = a->scale * p * sqrt((double)h->value_width);
    add_scaled(r->out + row_at(h, &h->out, head, query), v, h->value_width, p, p);
    add_scaled(r->dv + row_at(h, &h->dv, head, j), dout, h->value_width, p, p);
    add_scaled(r->dq + row_at(h, &h->dq, head, query), k, h->width, ds, ds_magnitude);
    add_scaled(r->dk + row_at(h, &h->dk, head, j), q, h->width, ds, ds_magnitude);
  }
}

// ---- Operands ----

// Numbers that every type holds.
static float *short_floats(int64_t count) {
  float *values = random_floats(count);
  for (int64_t i = 0; i < count; i++) values[i] = roundf(values[i] * 128) / 128;
  return values;
}

// For each query, head or both, or for all. Some keys are masked, often all those at either end, and one row
// may see none. The others get `only`, unless that is NaN.
static float *random_bias(lz_heads *h, float only, int64_t *out_count) {
  const int64_t rows = one_in(3) ? 1 : h->queries, heads = one_in(2) ? 1 : h->heads;
  h->bias = (lz_head_layout){.head = heads > 1 ? rows * h->keys : 0, .row = rows > 1 ? h->keys : 0};
  float *bias = short_floats(*out_count = heads * rows * h->keys);
  const int64_t blind = random_int(0, 2 * heads * rows), first = one_in(2) ? 0 : random_int(0, h->keys - 1),
                end = random_int(first + 1, h->keys);
  for (int64_t i = 0; i < *out_count; i++) {
    const int64_t row = i / h->keys, key = i % h->keys;
    if (!isnan(only)) bias[i] = only;
    if (row == blind || one_in(5) || key < first || key >= end + row % 20) bias[i] = -INFINITY;
  }
  return bias;
}

typedef struct {
  lz_heads heads;
  lz_head_arrays arrays;
  int64_t q_count, k_count, v_count, out_count, row_count, bias_count;  // Those of k and v count all heads.
} problem;

// `only` is as above.
static problem random_problem(lz_heads h, float only) {
  h.group = random_int(1, 3);
  h.heads *= h.group;
  const int64_t heads = h.batch * h.heads;
  problem p = {.q_count = heads * h.queries * h.width,
               .k_count = heads * h.keys * h.width,
               .v_count = heads * h.keys * h.value_width,
               .out_count = heads * h.queries * h.value_width,
               .row_count = heads * h.queries};
  h.causal = one_in(3);
  h.q = random_heads(h.heads, h.queries, h.width);
  h.dq = random_heads(h.heads, h.queries, h.width);
  h.k = random_heads(h.heads / h.group, h.keys, h.width);
  h.dk = random_heads(h.heads, h.keys, h.width);
  h.v = random_heads(h.heads / h.group, h.keys, h.value_width);
  h.dv = random_heads(h.heads, h.keys, h.value_width);
  h.out = random_heads(h.heads, h.queries, h.value_width);
  h.dout = random_heads(h.heads, h.queries, h.value_width);
  h.q.offset = 3;
  p.arrays = (lz_head_arrays){.q = short_floats(p.q_count + 3),
                              .k = short_floats(p.k_count / h.group),
                              .v = short_floats(p.v_count / h.group),
                              .bias = one_in(3) ? NULL : random_bias(&h, only, &p.bias_count),
                              .scale = 2 / sqrtf((float)h.width),
                              .out = stale_floats(p.out_count),
                              .log_sum_exp = stale_floats(p.row_count),
                              .dout = short_floats(p.out_count),
                              .dq = stale_floats(p.q_count),
                              .dk = stale_floats(p.k_count),
                              .dv = stale_floats(p.v_count)};
  p.heads = h;
  return p;
}

// ---- Checks ----

// A key that a bias hides still passes its NaN on. One that is hidden by causality may.
static void check_against_float64(const lz_cpu *cpu, lz_heads shape) {
  problem p = random_problem(shape, NAN);
  const lz_heads *h = &p.heads;
  const lz_head_arrays *a = &p.arrays;
  const int64_t spoiled = h->causal ? -1 : random_int(0, 7);
  if (spoiled == 0 && a->bias) *(float *)a->bias = NAN;
  if (spoiled == 1) ((float *)a->q)[3 + random_int(0, p.q_count - 1)] = NAN;
  if (spoiled == 2) ((float *)a->k)[random_int(0, p.k_count / h->group - 1)] = NAN;
  if (spoiled == 3) ((float *)a->v)[random_int(0, p.v_count / h->group - 1)] = NAN;
  if (spoiled == 4) spoil((float *)a->v, p.v_count / h->group);
  p.heads.is_bounded = (spoiled < 2 || spoiled > 4) && one_in(2);
  const attention_results r = {exact_zeros(p.out_count), exact_zeros(p.row_count),
                               exact_zeros(p.q_count),   exact_zeros(p.k_count),
                               exact_zeros(p.v_count),   test_alloc(h->keys, sizeof(double))};
  for (int64_t i = 0; i < p.row_count; i++) attend_exactly(h, a, i / h->queries, i % h->queries, &r);

  CHECK(lz_heads_attend(cpu, h, a));
  check_near("out", a->out, r.out, p.out_count, 32);
  check_near("log_sum_exp", a->log_sum_exp, r.log_sum_exp, p.row_count, 16);
  if (spoiled == 4) return;  // Which infinities cancel in a gradient depends on its formula.
  CHECK(lz_heads_attend_gradient(cpu, h, a));
  check_near("dq", a->dq, r.dq, p.q_count, 48);
  check_near("dk", a->dk, r.dk, p.k_count, 48);
  check_near("dv", a->dv, r.dv, p.v_count, 48);
}

static uint16_t narrowed(float x, int64_t element) {
  return element == LZ_ELEMENT_BF16 ? lz_narrow_BF16(x) : lz_narrow_F16(x);
}

// A copy in a random 16-bit type, which the layout then has.
static void *narrow_copy(const float *x, int64_t count, lz_head_layout *layout) {
  layout->element = one_in(2) ? LZ_ELEMENT_BF16 : LZ_ELEMENT_F16;
  uint16_t *copy = test_alloc(count, sizeof(uint16_t));
  for (int64_t i = 0; i < count; i++) copy[i] = narrowed(x[i], layout->element);
  return copy;
}

static void check_rounded(const uint16_t *actual, const float *wide, int64_t count, lz_head_layout layout) {
  for (int64_t i = 0; i < count; i++) {
    const uint16_t expected = narrowed(wide[i], layout.element);
    CHECK_THAT(abs(actual[i] - expected) <= 1 || fabsf(wide[i]) < 1e-3F, "%x is not %x", actual[i], expected);
  }
}

static void check_narrow(const lz_cpu *cpu, lz_heads shape) {
  const float only = one_in(2) ? NAN : 0.5F;
  const problem p = random_problem(shape, only);
  lz_heads h = p.heads;
  lz_head_arrays a = p.arrays;
  a.q = narrow_copy(a.q, p.q_count + 3, &h.q);
  a.k = narrow_copy(a.k, p.k_count / h.group, &h.k);
  a.v = narrow_copy(a.v, p.v_count / h.group, &h.v);
  a.dout = narrow_copy(a.dout, p.out_count, &h.dout);
  a.out = narrow_copy(a.out, p.out_count, &h.out);
  a.dq = narrow_copy(a.dq, p.q_count, &h.dq);
  a.dk = narrow_copy(a.dk, p.k_count, &h.dk);
  a.dv = narrow_copy(a.dv, p.v_count, &h.dv);
  if (a.bias && isnan(only)) {
    a.bias = narrow_copy(a.bias, p.bias_count, &h.bias);
  } else if (a.bias) {
    uint8_t *mask = test_alloc(p.bias_count, 1);
    const bool true_hides = one_in(4);
    for (int64_t i = 0; i < p.bias_count; i++) mask[i] = (((const float *)a.bias)[i] == only) != true_hides;
    a.bias = mask;
    a.if_true = true_hides ? -INFINITY : only;
    a.if_false = true_hides ? only : -INFINITY;
    h.bias.element = LZ_ELEMENT_BOOL;
  }
  CHECK(lz_heads_attend(cpu, &p.heads, &p.arrays) && lz_heads_attend(cpu, &h, &a));
  check_rounded(a.out, p.arrays.out, p.out_count, h.out);
  for (int64_t i = 0; i < p.out_count; i++) {
    const uint16_t half = ((const uint16_t *)a.out)[i];
    ((float *)p.arrays.out)[i] = h.out.element == LZ_ELEMENT_BF16 ? lz_widen_BF16(half) : lz_widen_F16(half);
  }
  CHECK(lz_heads_attend_gradient(cpu, &p.heads, &p.arrays) && lz_heads_attend_gradient(cpu, &h, &a));
  check_rounded(a.dq, p.arrays.dq, p.q_count, h.dq);
  check_rounded(a.dk, p.arrays.dk, p.k_count, h.dk);
  check_rounded(a.dv, p.arrays.dv, p.v_count, h.dv);
}

static void check_attention(const lz_cpu *cpu, lz_heads shape) {
  (one_in(3) ? check_narrow : check_against_float64)(cpu, shape);
}

// Equal scores, but for a third key whose probability would be subnormal and is dropped. Subnormal values are
// kept.
static void test_subnormal_attention(const lz_cpu *cpu) {
  const lz_head_layout rows = {.row = 1};
  const lz_heads h = {1,          1,          1,         3,         1,           1,
                      .group = 1, .q = rows,  .k = rows, .v = rows, .out = rows, .dout = rows,
                      .dq = rows, .dk = rows, .dv = rows};
  float out = 1, log_sum_exp = 1, dq = 1, dk[3], dv[3];
  const lz_head_arrays a = {.q = (float[]){1},
                            .k = (float[]){0, 0, one_in(2) ? -95 : -86.9F},
                            .v = (float[]){0x1p-140F, 0x1p-141F, 1},
                            .scale = 1,
                            .out = &out,
                            .log_sum_exp = &log_sum_exp,
                            .dout = (float[]){0x1p-140F},
                            .dq = &dq,
                            .dk = dk,
                            .dv = dv};
  CHECK(lz_heads_attend(cpu, &h, &a));
  CHECK(out == 0x3p-142F);
  CHECK(lz_heads_attend_gradient(cpu, &h, &a));
  CHECK(dv[0] == 0x1p-141F && dv[1] == 0x1p-141F && dv[2] == 0);
}

static int64_t random_width(void) { return one_in(2) ? random_int(1, 20) : 16 * random_int(1, 2); }

static void test_short_attention(const lz_cpu *cpu) {
  check_attention(cpu, (lz_heads){random_int(1, 2), random_int(1, 2), random_int(1, 55), random_int(1, 55),
                                  random_int(1, 20), random_int(1, 20)});
}

static void test_decoding(const lz_cpu *cpu) {
  check_attention(cpu, (lz_heads){random_int(1, 2), random_int(1, 2), one_in(3) ? random_int(2, 4) : 1,
                                  random_int(1, one_in(4) ? 1100 : 100), random_width(), random_width()});
}

static void test_long_attention(const lz_cpu *cpu) {
  check_attention(
      cpu, (lz_heads){1, 1, random_int(257, 300), random_int(257, 560), random_int(1, 9), random_int(1, 9)});
  check_attention(
      cpu, (lz_heads){1, 1, random_int(1, 20), random_int(1, 9), random_int(257, 300), random_int(257, 300)});
}

// An argument multiplies the number of runs.
int main(int argc, char **argv) {
  const int times = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 1;
  for_each_cpu("short attention", 24 * times, test_short_attention);
  for_each_cpu("decoding", 32 * times, test_decoding);
  for_each_cpu("subnormal attention", 4, test_subnormal_attention);
  for_each_cpu("long attention", 4 * times, test_long_attention);
  return 0;
}
