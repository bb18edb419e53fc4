// CHOLESKY and TRIANGULAR_SOLVE, on copies in float64 or complex128. Both go a band at a time, and take what
// the earlier bands contribute off with one contraction.
#include <stdatomic.h>

#include "backends/cpu/reference/complex_math.h"
#include "backends/cpu/reference/contract.h"
#include "backends/cpu/reference/primitives.h"

enum { BAND = 32 };

// The functions for a band, which begins at `first` on the diagonal of an `n` by `n` matrix.
#define DEFINE_BANDS(N, T, multiply, divide, conjugate, real) \
  static bool factor_band_##N(void *matrix, int64_t n, int64_t first, int64_t end) { \
    T *a = matrix; \
    for (int64_t j = first; j < end; j++) { \
      double pivot = 0; \
      for (int64_t i = j; i < n; i++) { \
        T sum = a[i * n + j]; \
        for (int64_t k = first; k < j; k++) sum -= multiply(a[i * n + k], conjugate(a[j * n + k])); \
        if (i == j && !(real(sum) > 0)) return false; \
        if (i == j) pivot = sqrt(real(sum)); \
        a[i * n + j] = i == j ? pivot : sum / pivot; \
      } \
    } \
    return true; \
  } \
  static void solve_band_##N(const void *matrix, int64_t n, int64_t first, int64_t end, bool unit_diagonal, \
                             void *sides, int64_t width) { \
    const T *a = matrix; \
    for (int64_t i = first; i < end; i++) { \
      T *row = (T *)sides + i * width; \
      for (int64_t k = first; k < i; k++) { \
        const T factor = a[i * n + k], *solved = (T *)sides + k * width; \
        for (int64_t j = 0; j < width; j++) row[j] -= multiply(factor, solved[j]); \
      } \
      const T pivot = a[i * n + i]; \
      for (int64_t j = 0; j < width && !unit_diagonal; j++) row[j] = divide(row[j], pivot); \
    } \
  }

#define TIMES(a, b) ((a) * (b))
#define OVER(a, b) ((a) / (b))
DEFINE_BANDS(F64, double, TIMES, OVER, , )
DEFINE_BANDS(C128, _Complex double, lz_multiply_C128, lz_divide_C128, conj, creal)

typedef struct {
  lz_cpu cpu;  // For one matrix.
  lz_dtype dtype, wide;
  int64_t n, width;  // `width` counts the right-hand sides.
  lz_solve_attrs attrs;
  const lz_operand *operands;
  void *result;
  atomic_bool lacks_memory;
} plan;

// out[rows, cols] -= a[rows, depth] b[depth, cols], where `b` may be the adjoint of what lies there.
static void subtract_product(plan *p, int64_t rows, int64_t cols, int64_t depth, const void *a, const void *b,
                             bool is_adjoint, void *out, int64_t stride) {
  if (depth == 0) return;
  lz_contraction c;
  lz_contraction_init(&c, p->wide, a, b, out);
  c.subtracts = true;
  c.conjugates = is_adjoint;
  lz_nest_add(&c.rows, rows, p->n, stride);
  lz_nest_add(&c.cols, cols, is_adjoint ? stride : 1, 1);
  lz_nest_add(&c.depth, depth, 1, is_adjoint ? 1 : stride);
  if (!lz_contract(&p->cpu, &c)) atomic_store(&p->lacks_memory, true);
}

static void factor_matrices(void *context, int64_t first, int64_t end, void *a) {
  plan *p = context;
  const int64_t n = p->n;
  for (int64_t matrix = first; matrix < end; matrix++) {
    lz_convert_run(p->dtype, p->wide, n * n, lz_at(p->operands[0].data, p->dtype, matrix * n * n), a);
    bool is_definite = true;
    for (int64_t j = 0; j < n && is_definite; j += BAND) {
      const int64_t width = lz_min64(BAND, n - j);
      void *left = lz_at(a, p->wide, j * n);
      subtract_product(p, n - j, width, j, left, left, true, lz_at(left, p->wide, j), n);
      is_definite = (p->wide == LZ_F64 ? factor_band_F64 : factor_band_C128)(a, n, j, j + width);
    }
    const double zero[2] = {0, 0}, failure[2] = {NAN, NAN};
    for (int64_t i = 0; i < n; i++) lz_fill(p->wide, n - i - 1, zero, lz_at(a, p->wide, i * n + i + 1));
    if (!is_definite) lz_fill(p->wide, n * n, failure, a);
    lz_convert_run(p->wide, p->dtype, n * n, a, lz_at(p->result, p->dtype, matrix * n * n));
  }
}

// A system on the right is the transpose of one on the left, and an upper triangle read backwards is a lower
// one. So all are copied into the one form.
static void solve_systems(void *context, int64_t first, int64_t end, void *scratch) {
  plan *p = context;
  const int64_t n = p->n, width = p->width, left = p->attrs.left;
  const int64_t sign = !p->attrs.lower == !left ? 1 : -1, side_step = left ? width : 1;
  const int64_t a_start = sign < 0 ? n * n - 1 : 0, b_start = sign < 0 ? (n - 1) * side_step : 0;
  lz_nest triangle, sides;
  lz_nest_init(&triangle, p->dtype);
  lz_nest_add(&triangle, n, sign * (left ? n : 1), 0);
  lz_nest_add(&triangle, n, sign * (left ? 1 : n), 0);
  lz_nest_init(&sides, p->dtype);
  lz_nest_add(&sides, n, sign * side_step, sign * side_step);
  lz_nest_add(&sides, width, left ? 1 : n, left ? 1 : n);
  void *b = lz_at(scratch, p->wide, n * n);
  for (int64_t matrix = first; matrix < end; matrix++) {
    const int64_t b_offset = matrix * n * width + b_start;
    const void *a = lz_nest_load(&triangle, lz_at(p->operands[0].data, p->dtype, matrix * n * n + a_start), 0,
                                 n * n, p->wide, scratch);
    lz_nest_read(&sides, lz_at(p->operands[1].data, p->dtype, b_offset), 0, n * width, p->wide, b);
    for (int64_t i = 0; i < n; i += BAND) {
      const int64_t height = lz_min64(BAND, n - i);
      subtract_product(p, height, width, i, lz_at(a, p->wide, i * n), b, false, lz_at(b, p->wide, i * width),
                       width);
      (p->wide == LZ_F64 ? solve_band_F64 : solve_band_C128)(a, n, i, i + height, p->attrs.unit_diagonal, b,
                                                             width);
    }
    lz_nest_write(&sides, lz_at(p->result, p->dtype, b_offset), 0, n * width, p->wide, b);
  }
}

static bool run_matrices(const lz_cpu *cpu, const lz_node *node, plan *p,
                         void (*run)(void *, int64_t, int64_t, void *)) {
  const int64_t n = p->n, count = lz_count(node->operands[0]) / (n * n);
  const lz_cpu alone = lz_cpu_alone(cpu);
  const bool shares_each = count < cpu->threads && n > 4 * BAND;
  p->cpu = shares_each ? *cpu : alone;
  p->dtype = lz_dtype_of(node->results);
  p->wide = lz_dtype_is(p->dtype, LZ_KIND_COMPLEX) ? LZ_C128 : LZ_F64;
  const double cycles = (double)(n * n) * (double)(p->width ? p->width : n) / 4 + 200;
  const lz_ranges job = {count, cycles, run, p, n * (n + p->width) * lz_dtype_bytes(p->wide)};
  return lz_run_ranges(shares_each ? &alone : cpu, &job) && !atomic_load(&p->lacks_memory);
}

bool lz_evaluate_cholesky(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                          void *const *results) {
  plan p = {.n = lz_dim(node->results, -1), .operands = operands, .result = results[0]};
  return run_matrices(cpu, node, &p, factor_matrices);
}

bool lz_evaluate_triangular_solve(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                                  void *const *results) {
  const lz_solve_attrs *attrs = lz_node_attrs(node);
  plan p = {.n = lz_dim(node->operands[0], -1),
            .width = lz_dim(node->results, attrs->left ? -1 : -2),
            .attrs = *attrs,
            .operands = operands,
            .result = results[0]};
  return run_matrices(cpu, node, &p, solve_systems);
}
