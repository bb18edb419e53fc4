// Matrix GEMMs and transposes against float64.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/transpose.h"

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
    static const lz_element elements[] = {LZ_ELEMENT_BF16, LZ_ELEMENT_F16, LZ_ELEMENT_I8};
    if (one_in(4)) spoil(b, b_count);
    p.b = narrow_weights(p.b_element = elements[random_int(0, 2)], b, b_count);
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

int main(void) {
  for_each_cpu("small product", 100, test_small_gemm);
  for_each_cpu("tiny products", 40, test_tiny_gemms);
  for_each_cpu("blocked product", 4, test_blocked_gemm);
  for_each_cpu("vector product", 16, test_vector_gemm);
  for_each_cpu("transpose", 20, test_transpose);
  return 0;
}
