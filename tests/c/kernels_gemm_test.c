// Matrix GEMMs, transposes and attention against float64.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/transpose.h"
#include "backends/cpu/reference/half.h"
#include "kernels_support.h"

// Row-major or column-major, perhaps with gaps.
static lz_matrix_layout random_layout(int64_t batch, int64_t rows, int64_t cols, int64_t *out_count) {
  const bool by_rows = !one_in(3);
  const int64_t step = one_in(6) ? 2 : 1, line = (by_rows ? cols : rows) * step + (one_in(3) ? 70 : 0);
  const int64_t matrix = line * (by_rows ? rows : cols);
  *out_count = lz_max64(1, batch * matrix);
  return (lz_matrix_layout){lz_nest_of(batch, matrix), lz_nest_of(rows, by_rows ? line : step),
                            lz_nest_of(cols, by_rows ? step : line)};
}

static int64_t offset_in(const lz_matrix_layout *layout, int64_t batch, int64_t row, int64_t col) {
  return batch * layout->batch.stride[2] + row * layout->rows.stride[2] + col * layout->cols.stride[2];
}

// Gives the GEMM its `b` in some width, and leaves in `values` what that holds.
static void narrow_weights(lz_gemm *gemm, float *values, int64_t count) {
  static const lz_element elements[] = {LZ_ELEMENT_BF16, LZ_ELEMENT_F16, LZ_ELEMENT_I8};
  gemm->b_element = elements[random_int(0, 2)];
  void *narrow = test_alloc(count, (size_t)lz_weight_bytes(gemm->b_element, false));
  gemm->b = narrow;
  if (one_in(4)) spoil(values, count);
  for (int64_t i = 0; i < count; i++) {
    if (gemm->b_element == LZ_ELEMENT_I8) {
      values[i] = ((int8_t *)narrow)[i] = (int8_t)random_int(-128, 127);
    } else if (gemm->b_element == LZ_ELEMENT_BF16) {
      values[i] = lz_widen_BF16(((uint16_t *)narrow)[i] = lz_narrow_BF16(values[i]));
    } else {
      values[i] = lz_widen_F16(((uint16_t *)narrow)[i] = lz_narrow_F16(values[i]));
    }
  }
}

static void check_gemm(const lz_cpu *cpu, int64_t batch, int64_t rows, int64_t depth, int64_t cols) {
  int64_t a_count = 0, b_count = 0, c_count = 0;
  lz_gemm p = {.a_layout = random_layout(batch, rows, depth, &a_count), .epilogue_batch_stride = cols};
  p.b_layout = random_layout(batch, depth, cols, &b_count);
  p.c_layout = random_layout(batch, rows, cols, &c_count);
  float *a = random_floats(a_count);
  float *b = random_floats(b_count);
  p.b = b;
  if (one_in(4)) spoil(a, a_count);
  if (batch * rows * depth * cols < 9999 && one_in(4)) {
    make_subnormal(a, a_count);
    for (int64_t i = 0; i < b_count; i++) b[i] *= 0x1p127F;
  } else if (one_in(2)) {
    narrow_weights(&p, b, b_count);
  }
  p.a = a;
  p.c = stale_floats(c_count);
  p.epilogue = random_epilogue(batch * cols, c_count);
  const int64_t part_depth = random_int(1, 40);
  if (depth && depth % part_depth == 0) p.part_depth = part_depth;

  exact *c = exact_zeros(c_count);
  for (int64_t i = 0; i < c_count; i++) c[i].value = p.c[i];  // The gaps must be left alone.
  for (int64_t i = 0; i < batch * rows * cols; i++) {
    const int64_t n = i / cols / rows, row = i / cols % rows, col = i % cols,
                  at = offset_in(&p.c_layout, n, row, col);
    c[at].value = 0;
    for (int64_t k = 0; k < depth; k++) {
      exact_add(&c[at],
                (double)p.a[offset_in(&p.a_layout, n, row, k)] * b[offset_in(&p.b_layout, n, k, col)]);
    }
    exact_finish(&c[at], &p.epilogue, n * cols + col, at);
  }
  CHECK(lz_gemm_run(cpu, &p));
  check_near("c", p.c, c, c_count, 8);

  const float *first = p.c;
  p.c = stale_floats(c_count);
  CHECK(lz_gemm_run(cpu, &p));
  CHECK(memcmp(first, p.c, lz_float_bytes(c_count)) == 0);
}

static void test_small_gemm(const lz_cpu *cpu) {
  check_gemm(cpu, random_int(1, 2), random_int(1, 20), random_int(0, 20), random_int(1, 140));
}

// Each is one block, and there may be enough to share out.
static void test_tiny_gemms(const lz_cpu *cpu) {
  check_gemm(cpu, random_int(1, one_in(4) ? 2500 : 70), random_int(1, 8), random_int(0, 8), random_int(1, 8));
  check_gemm(cpu, random_int(1, 3), random_int(1, 3), random_int(1, 65),
             16 * random_int(1, 4) + random_int(-1, 1));
  check_gemm(cpu, random_int(1, 3), random_int(60, 65), random_int(1, 4), random_int(1, 65));
}

// Long in one direction at a time, and then large enough to share out.
static void test_blocked_gemm(const lz_cpu *cpu) {
  check_gemm(cpu, 1, random_int(1540, 1700), random_int(1, 9), random_int(1, 20));
  check_gemm(cpu, 2, random_int(1, 14), random_int(3000, 6000), random_int(1, 20));
  check_gemm(cpu, 1, random_int(1, 14), random_int(1, 40), random_int(513, 1100));
  check_gemm(cpu, 1, random_int(90, 110), random_int(385, 420), random_int(90, 140));
}

// Bound by reading the matrix, in either of its orders.
static void test_vector_gemm(const lz_cpu *cpu) {
  check_gemm(cpu, 1, random_int(5, 30), random_int(64, 500), random_int(30, 150));
  check_gemm(cpu, random_int(1, 2), random_int(1, 4), random_int(64, 600),
             16 * random_int(1, 30) - one_in(2));
  check_gemm(cpu, random_int(1, 2), random_int(1, 300), random_int(64, 600), random_int(1, 4));
}

static void test_transpose(const lz_cpu *cpu) {
  const lz_matrices shape = {random_int(1, 3), random_int(1, one_in(2) ? 300 : 9),
                             random_int(1, one_in(2) ? 300 : 9)};
  const int64_t size = shape.rows * shape.cols;
  float *x = random_floats(shape.batch * size), *out = stale_floats(shape.batch * size);
  CHECK(lz_matrices_transpose(cpu, shape, x, out));
  for (int64_t i = 0; i < shape.batch * size; i++) {
    CHECK(out[i / size * size + i % shape.cols * shape.rows + i % size / shape.cols] == x[i]);
  }
}

// As [batch, heads, rows, width] or as [batch, rows, heads, width].
static lz_head_layout random_heads(const lz_heads *h, int64_t rows, int64_t width) {
  const int64_t batch = h->heads * rows * width;
  return one_in(2) ? (lz_head_layout){0, batch, rows * width, width}
                   : (lz_head_layout){0, batch, width, h->heads * width};
}

static int64_t row_at(const lz_heads *h, const lz_head_layout *layout, int64_t head, int64_t row) {
  return layout->offset + head / h->heads * layout->batch + head % h->heads * layout->head +
         row * layout->row;
}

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
  const float *q = a->q + row_at(h, &h->q, head, query), *dout = a->dout + row_at(h, &h->dout, head, query);
  double total = 0, mean_dp = 0;
  for (int64_t j = 0; j < keys; j++) {
    const double bias = a->bias ? a->bias[row_at(h, &h->bias, head, query) + j] : 0;
    r->scores[j] = exp(a->scale * dot(q, a->k + row_at(h, &h->k, head, j), h->width) + bias);
    total += r->scores[j];
    mean_dp += r->scores[j] * dot(dout, a->v + row_at(h, &h->v, head, j), h->value_width);
  }
  if (total == 0) return;
  r->log_sum_exp[head * h->queries + query] = (exact){log(total), 1 + fabs(log(total))};
  for (int64_t j = 0; j < keys; j++) {
    const float *k = a->k + row_at(h, &h->k, head, j), *v = a->v + row_at(h, &h->v, head, j);
    const double p = r->scores[j] / total,
                 ds = a->scale * p * (dot(dout, v, h->value_width) - mean_dp / total);
    const double ds_magnitude = a->scale * p * sqrt((double)h->value_width);
    add_scaled(r->out + row_at(h, &h->out, head, query), v, h->value_width, p, p);
    add_scaled(r->dv + row_at(h, &h->dv, head, j), dout, h->value_width, p, p);
    add_scaled(r->dq + row_at(h, &h->dq, head, query), k, h->width, ds, ds_magnitude);
    add_scaled(r->dk + row_at(h, &h->dk, head, j), q, h->width, ds, ds_magnitude);
  }
}

// Shared by the heads, with some keys masked and one query that sees none.
static const float *random_bias(lz_heads *h, bool with_nan) {
  float *bias = random_floats(h->queries * h->keys);
  h->bias = (lz_head_layout){.row = h->keys};
  const int64_t blind = random_int(0, h->queries - 1);
  for (int64_t i = 0; i < h->queries * h->keys; i++) {
    if (i / h->keys == blind || one_in(5)) bias[i] = -INFINITY;
  }
  if (with_nan) bias[0] = NAN;
  return bias;
}

static void check_attention(const lz_cpu *cpu, lz_heads h) {
  const int64_t heads = h.batch * h.heads, q_count = heads * h.queries * h.width,
                k_count = heads * h.keys * h.width;
  const int64_t v_count = heads * h.keys * h.value_width, out_count = heads * h.queries * h.value_width;
  h.causal = one_in(2);
  h.q = random_heads(&h, h.queries, h.width);
  h.dq = random_heads(&h, h.queries, h.width);
  h.k = random_heads(&h, h.keys, h.width);
  h.dk = random_heads(&h, h.keys, h.width);
  h.v = random_heads(&h, h.keys, h.value_width);
  h.dv = random_heads(&h, h.keys, h.value_width);
  h.out = random_heads(&h, h.queries, h.value_width);
  h.dout = random_heads(&h, h.queries, h.value_width);
  h.q.offset = 3;
  const lz_head_arrays a = {.q = random_floats(q_count + 3),
                            .k = random_floats(k_count),
                            .v = random_floats(v_count),
                            .bias = one_in(2) ? random_bias(&h, !h.causal && one_in(3)) : NULL,
                            .scale = 2 / sqrtf((float)h.width),
                            .out = stale_floats(out_count),
                            .log_sum_exp = stale_floats(heads * h.queries),
                            .dout = random_floats(out_count),
                            .dq = stale_floats(q_count),
                            .dk = stale_floats(k_count),
                            .dv = stale_floats(v_count)};
  const attention_results r = {exact_zeros(out_count), exact_zeros(heads * h.queries),
                               exact_zeros(q_count),   exact_zeros(k_count),
                               exact_zeros(v_count),   test_alloc(h.keys, sizeof(double))};
  for (int64_t i = 0; i < heads * h.queries; i++) attend_exactly(&h, &a, i / h.queries, i % h.queries, &r);

  CHECK(lz_heads_attend(cpu, &h, &a));
  check_near("out", a.out, r.out, out_count, 32);
  check_near("log_sum_exp", a.log_sum_exp, r.log_sum_exp, heads * h.queries, 16);
  CHECK(lz_heads_attend_gradient(cpu, &h, &a));
  check_near("dq", a.dq, r.dq, q_count, 48);
  check_near("dk", a.dk, r.dk, k_count, 48);
  check_near("dv", a.dv, r.dv, v_count, 48);
}

// Equal scores, but for a third key whose probability would be subnormal and is dropped. Subnormal values are
// kept.
static void test_subnormal_attention(const lz_cpu *cpu) {
  const lz_head_layout rows = {.row = 1};
  const lz_heads h = {
      1,          1,          1,         3, 1, 1, .q = rows, .k = rows, .v = rows, .out = rows, .dout = rows,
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

static void test_short_attention(const lz_cpu *cpu) {
  check_attention(cpu, (lz_heads){random_int(1, 2), random_int(1, 3), random_int(1, 55), random_int(1, 55),
                                  random_int(1, 20), random_int(1, 20)});
}

static void test_long_attention(const lz_cpu *cpu) {
  check_attention(cpu, (lz_heads){1, random_int(1, 2), random_int(257, 300), random_int(257, 560),
                                  random_int(1, 9), random_int(1, 9)});
  check_attention(
      cpu, (lz_heads){1, 2, random_int(1, 9), random_int(1, 9), random_int(257, 300), random_int(257, 300)});
}

int main(void) {
  for_each_cpu("small product", 100, test_small_gemm);
  for_each_cpu("tiny products", 40, test_tiny_gemms);
  for_each_cpu("blocked product", 4, test_blocked_gemm);
  for_each_cpu("vector product", 16, test_vector_gemm);
  for_each_cpu("transpose", 20, test_transpose);
  for_each_cpu("short attention", 24, test_short_attention);
  for_each_cpu("subnormal attention", 4, test_subnormal_attention);
  for_each_cpu("long attention", 4, test_long_attention);
  return 0;
}
