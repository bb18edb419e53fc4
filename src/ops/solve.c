// Cholesky and LU factors, and the systems that they solve, over batches of matrices.
#include "ops/formula.h"
#include "ops/indices.h"

static lz_value transposed(lz_value x) { return lz_swap_dims(x, lz_rank(x) - 2, lz_rank(x) - 1); }
static lz_value adjoint(lz_value x) { return lz_conj(transposed(x)); }
static lz_axes matrix_axes(lz_value x) {
  return lz_rank(x) < 2 ? 0 : lz_axes_range(lz_rank(x) - 2, lz_rank(x));
}
static lz_shape batch_shape(lz_value x) { return lz_shape_pick(lz_shape_of(x), ~matrix_axes(x)); }

static lz_value row_against_column(lz_comparison comparison, lz_value x) {
  return lz_compare(comparison, lz_positions(x, lz_rank(x) - 2), lz_positions(x, lz_rank(x) - 1));
}

static lz_value matrix_arg(lz_call *call, int index, bool is_square) {
  lz_value x = lz_arg_value(call, index);
  if (lz_rank(x) < 2 || (is_square && lz_dim(x, -1) != lz_dim(x, -2))) {
    return lz_fail(call, "expected %smatrices, but got %s", is_square ? "square " : "",
                   LZ_SHOW(lz_shape_of(x)));
  }
  return call->dtype == lz_wide_dtype(call) ? x : lz_decline(call, "16-bit floats");
}

// As LAPACK lays matrices out.
static void set_column_major(lz_call *call, int result, lz_value x) {
  lz_shape batch = lz_axes_list(lz_axes_range(0, lz_rank(x) - 2));
  lz_set_result_order(call, result, lz_shape_join(batch, LZ_SHAPE(lz_rank(x) - 1, lz_rank(x) - 2)));
}

static lz_value solve(lz_value a, lz_value b, lz_solve_attrs attrs) {
  return lz_count(b) == 0 ? b : lz_triangular_solve(a, b, attrs);
}

// ---- Triangular systems ----

typedef struct equations {
  lz_value a, b;
} equations;

// A X = B if `left`, and else X A = B, with the batches broadcast.
static equations equations_at(lz_call *call, int a_index, int b_index, bool left) {
  lz_require_same_dtype(call, LZ_ARG(a_index) | LZ_ARG(b_index));
  lz_value a = matrix_arg(call, a_index, true), b = matrix_arg(call, b_index, false);
  if (lz_failed(call)) return (equations){a, b};
  lz_shape batch = batch_shape(a), other = batch_shape(b);
  if (lz_dim(b, left ? -2 : -1) != lz_dim(a, -1) || !lz_shape_broadcast(&batch, other.dims, other.rank)) {
    lz_fail(call, "cannot solve %s with A of %s and B of %s", left ? "A X = B" : "X A = B",
            LZ_SHOW(lz_shape_of(a)), LZ_SHOW(lz_shape_of(b)));
  }
  return (equations){lz_broadcast(a, lz_shape_join(batch, LZ_SHAPE(lz_dim(a, -2), lz_dim(a, -1)))),
                     lz_broadcast(b, lz_shape_join(batch, LZ_SHAPE(lz_dim(b, -2), lz_dim(b, -1))))};
}

static lz_value solve_triangular(lz_call *call) {
  lz_solve_attrs attrs = {lz_arg_bool(call, 3), !lz_arg_bool(call, 2), lz_arg_bool(call, 4)};
  equations e = equations_at(call, 0, 1, attrs.left);
  if (lz_failed(call)) return NULL;
  set_column_major(call, 0, e.b);
  return solve(e.a, e.b, attrs);
}

// The older form, which also returns A.
static lz_value triangular_solve(lz_call *call) {
  equations e = equations_at(call, 1, 0, true);
  if (lz_failed(call)) return NULL;
  bool upper = lz_arg_bool(call, 2), transposes = lz_arg_bool(call, 3);
  lz_set_result(call, 1, e.a);
  set_column_major(call, 0, e.b);
  set_column_major(call, 1, e.a);
  return solve(transposes ? transposed(e.a) : e.a, e.b,
               (lz_solve_attrs){true, upper == transposes, lz_arg_bool(call, 4)});
}

// ---- Cholesky ----

static const lz_solve_attrs kLower = {.left = true, .lower = true}, kUpper = {.left = true};

// For each matrix, whether a diagonal element is not positive. A failed factor is NaN.
static lz_value has_bad_pivot(lz_value factor) {
  lz_value is_bad = lz_not(lz_above(lz_real(factor), 0));
  return lz_reduce(LZ_OR, lz_and(row_against_column(LZ_EQ, factor), is_bad), matrix_axes(factor));
}

static lz_value block(lz_value x, int64_t row, int64_t column, int64_t size) {
  return lz_slice_along(lz_slice_along(x, lz_rank(x) - 2, row, size), lz_rank(x) - 1, column, size);
}

// Adds a last row and column from the identity.
static lz_value grown(lz_value a) {
  lz_padding padding[LZ_MAX_RANK] = {0};
  padding[lz_rank(a) - 2].high = padding[lz_rank(a) - 1].high = 1;
  lz_value larger = lz_pad(a, lz_const_like(a, 0), padding);
  lz_value is_last = lz_equals(lz_positions(larger, lz_rank(a) - 1), (double)lz_dim(a, -1));
  return lz_replace_where(lz_and(is_last, row_against_column(LZ_EQ, larger)), 1, larger);
}

// The order of the first leading minor that is not positive, given that there is one. XLA does not tell, so
// this bisects: it lies in the first half if that has no factor, and else in that half's Schur complement.
// The sizes halve, so all rounds together do less arithmetic than the factorization.
static lz_value first_bad_minor(lz_value a) {
  int64_t size = lz_dim(a, -1);
  lz_value order = lz_const_int(lz_graph_of(a), LZ_I32, 1);
  while (lz_dim(a, -1) > 1) {
    if (lz_dim(a, -1) % 2) a = grown(a);
    int64_t half = lz_dim(a, -1) / 2;
    lz_value first = block(a, 0, 0, half), factor = lz_cholesky(first), is_in_first = has_bad_pivot(factor);
    lz_value coupling = lz_triangular_solve(factor, adjoint(block(a, half, 0, half)), kLower);
    lz_value complement = lz_sub(block(a, half, half, half), lz_matmul(adjoint(coupling), coupling));
    a = lz_select(lz_keep_dims(is_in_first, lz_shape_of(first), matrix_axes(first)), first, complement);
    order = lz_select(is_in_first, order, lz_plus(order, (double)half));
  }
  return lz_at_most(order, (double)size);
}

static lz_value cholesky(lz_call *call) {
  lz_value a = matrix_arg(call, 0, true);
  if (lz_arg_bool(call, 2)) return lz_decline(call, "check_errors");
  if (lz_failed(call)) return NULL;
  set_column_major(call, 0, a);
  lz_value no_errors = lz_zeros(call->graph, LZ_I32, batch_shape(a));
  if (lz_count(a) == 0) {
    lz_set_result(call, 1, no_errors);
    return a;
  }
  bool upper = lz_arg_bool(call, 1);
  if (upper) a = adjoint(a);
  lz_value factor = lz_replace_where(row_against_column(LZ_LT, a), 0, lz_cholesky(a));
  lz_set_result(call, 1, lz_select(has_bad_pivot(factor), first_bad_minor(a), no_errors));
  return upper ? adjoint(factor) : factor;
}

// Solves A X = B, given A's factor.
static lz_value solve_factored(lz_value factor, lz_value b, bool upper) {
  lz_value lower = upper ? adjoint(factor) : factor;
  return solve(adjoint(lower), solve(lower, b, kLower), kUpper);
}

static lz_value cholesky_solve(lz_call *call) {
  equations e = equations_at(call, 1, 0, true);
  if (lz_failed(call)) return NULL;
  if (call->form != LZ_FORM_OUT) set_column_major(call, 0, e.b);
  return solve_factored(e.a, e.b, lz_arg_bool(call, 2));
}

static lz_value cholesky_inverse(lz_call *call) {
  lz_value factor = matrix_arg(call, 0, true);
  if (lz_failed(call)) return NULL;
  set_column_major(call, 0, factor);
  lz_value diagonal = row_against_column(LZ_EQ, factor);
  lz_check_at_run_time(call, lz_and(diagonal, lz_equals(factor, 0)), "the factor has a zero on its diagonal");
  return solve_factored(factor, lz_convert(diagonal, call->dtype), lz_arg_bool(call, 1));
}

// ---- LU ----

// StableHLO has no LU, so the elimination is unrolled, and each column adds to the compile. This size serves
// the systems of geometry, up to that of a perspective warp.
enum { kLargestLu = 8 };

static bool has_shape(lz_value x, lz_shape shape) { return lz_shape_equal(&x->type->shape, &shape); }

static lz_value lu_matrix_arg(lz_call *call) {
  lz_value a = lz_arg_value(call, 0);
  if (lz_rank(a) < 2 || lz_dim(a, -1) != lz_dim(a, -2) || lz_count(a) == 0 || lz_dim(a, -1) > kLargestLu) {
    return lz_decline(call, "not small square matrices");
  }
  return matrix_arg(call, 0, true);
}

// Exchanges the numbers `k` and `other`, which has one for each matrix, in `rows`.
static lz_value exchanged(lz_value rows, int64_t k, lz_value other) {
  other = lz_unsqueeze(other, lz_rank(other));
  lz_value row = lz_int_like(rows, k);
  return lz_select(lz_eq(rows, row), other, lz_select(lz_eq(rows, other), row, rows));
}

// `pivots` has one for each matrix of `x` and counts from 1, as LAPACK's do.
static lz_value exchange_rows(lz_value x, lz_value pivots, int64_t first, bool backwards) {
  int dim = lz_rank(x) - 2;
  lz_shape batch = batch_shape(x), shape = lz_shape_join(batch, LZ_SHAPE(lz_dim(x, dim)));
  lz_value sources = lz_iota(lz_graph_of(x), LZ_I32, shape, dim);
  int64_t count = lz_dim(pivots, -1);
  for (int64_t turn = 0; turn < count; turn++) {
    // A row's source is found by undoing the exchanges.
    int64_t k = backwards ? turn : count - 1 - turn;
    sources =
        exchanged(sources, first + k, lz_plus(lz_reshape(lz_slice_along(pivots, dim, k, 1), batch), -1));
  }
  return lz_take_along(x, dim, lz_broadcast(lz_unsqueeze(sources, dim + 1), lz_shape_of(x)));
}

typedef struct lu_factors {
  lz_value lu, pivots, info;
} lu_factors;

// With partial pivoting. `info` counts from 1 to the first zero on U's diagonal.
static lu_factors factor_lu(lz_value a) {
  int down = lz_rank(a) - 2, across = down + 1;
  int size = (int)lz_dim(a, -1);
  lz_shape batch = batch_shape(a);
  lz_value pivots[kLargestLu], info = lz_zeros(lz_graph_of(a), LZ_I32, batch);
  for (int k = 0; k < size; k++) {
    lz_value candidates = lz_abs(lz_slice_along(lz_slice_along(a, across, k, 1), down, k, size - k));
    lz_value largest = lz_arg_reduce(LZ_MAX, candidates, down) + 1;  // Its second result, the index.
    pivots[k] = lz_plus(lz_convert(largest, LZ_I32), k + 1);
    a = exchange_rows(a, pivots[k], k, false);

    lz_value pivot = block(a, k, k, 1), is_zero = lz_equals(pivot, 0);
    info = lz_replace_where(lz_and(lz_reshape(is_zero, batch), lz_equals(info, 0)), k + 1, info);
    lz_value ratios = lz_div(lz_slice_along(a, across, k, 1), lz_replace_where(is_zero, 1, pivot));
    lz_value rest = lz_sub(a, lz_mul(ratios, lz_slice_along(a, down, k, 1))),
             columns = lz_positions(a, across);
    lz_value below = lz_select(lz_above(columns, k), rest, lz_select(lz_equals(columns, k), ratios, a));
    a = lz_select(lz_above(lz_positions(a, down), k), below, a);
  }
  return (lu_factors){a, lz_concat(pivots, size, down), info};
}

// Solves A X = B, or that with A transposed, given A's factors. B has the whole batch.
static lz_value solve_lu(lz_value lu, lz_value pivots, lz_value b, bool transposes) {
  if (lz_count(b) == 0) return b;
  int64_t size = lz_dim(lu, -1);
  lu = lz_broadcast(lu, lz_shape_join(batch_shape(b), LZ_SHAPE(size, size)));
  pivots = lz_broadcast(pivots, lz_shape_join(batch_shape(b), LZ_SHAPE(size)));
  if (!transposes) {
    b = solve(lu, exchange_rows(b, pivots, 0, false), (lz_solve_attrs){true, true, true});
    return solve(lu, b, kUpper);
  }
  b = solve(transposed(lu), solve(transposed(lu), b, kLower), (lz_solve_attrs){true, false, true});
  return exchange_rows(b, pivots, 0, true);
}

// Also X A = B, which is the transposed system.
static lz_value solve_lu_on_side(lz_call *call, lu_factors factors, lz_value b, bool left, bool transposes) {
  if (left) set_column_major(call, 0, b);
  lz_value x = solve_lu(factors.lu, factors.pivots, left ? b : transposed(b), transposes == left);
  return left ? x : transposed(x);
}

static lz_value lu_factor(lz_call *call) {
  lz_value a = lu_matrix_arg(call);
  if (!lz_arg_bool(call, 1) || lz_arg_bool(call, 2)) return lz_decline(call, "no pivoting, or check_errors");
  if (lz_failed(call)) return NULL;
  lu_factors factors = factor_lu(a);
  set_column_major(call, 0, a);
  lz_set_result(call, 1, factors.pivots);
  lz_set_result(call, 2, factors.info);
  return factors.lu;
}

static lz_value lu_solve(lz_call *call) {
  lz_value lu = lu_matrix_arg(call), pivots = lz_arg_value(call, 1);
  if (lz_failed(call)) return NULL;
  lz_shape expected = lz_shape_join(batch_shape(lu), LZ_SHAPE(lz_dim(lu, -1)));
  if (lz_dtype_of(pivots) != LZ_I32 || !has_shape(pivots, expected)) {
    return lz_fail(call, "expected int32 pivots of %s, as lu_factor gives", LZ_SHOW(expected));
  }
  bool left = lz_arg_bool(call, 3), transposes = lz_arg_bool(call, 4);
  equations e = equations_at(call, 0, 2, left);
  if (lz_failed(call)) return NULL;
  lz_value is_bad = lz_or(lz_below(pivots, 1), lz_above(pivots, (double)lz_dim(lu, -1)));
  lz_check_values_at_run_time(call, is_bad, "a pivot is not between 1 and the number of rows");
  return solve_lu_on_side(call, (lu_factors){lu, pivots, NULL}, e.b, left, transposes);
}

static lz_value solve_general(lz_call *call) {
  lz_value a = lu_matrix_arg(call), b = lz_arg_value(call, 1);
  if (lz_arg_bool(call, 3)) return lz_decline(call, "check_errors");
  if (lz_failed(call)) return NULL;
  bool left = lz_arg_bool(call, 2);
  lz_shape vectors = lz_shape_join(batch_shape(a), LZ_SHAPE(lz_dim(a, -1)));
  bool is_vectors = lz_rank(b) == 1 || has_shape(b, vectors);
  if (is_vectors && (!left || lz_dim(b, -1) != lz_dim(a, -1) || lz_dtype_of(b) != call->dtype)) {
    return lz_decline(call, "vectors that do not fit");
  }
  b = is_vectors ? lz_broadcast(b, vectors) : equations_at(call, 0, 1, left).b;
  if (lz_failed(call)) return NULL;
  lu_factors factors = factor_lu(a);
  set_column_major(call, 1, a);
  lz_set_result(call, 1, factors.lu);
  lz_set_result(call, 2, factors.pivots);
  lz_set_result(call, 3, factors.info);
  if (!is_vectors) return solve_lu_on_side(call, factors, b, left, false);
  if (lz_rank(b) > 1) set_column_major(call, 0, b);  // As on the CPU, though these are no matrices.
  return lz_reshape(solve_lu(factors.lu, factors.pivots, lz_unsqueeze(b, lz_rank(b)), false), vectors);
}

static lz_value inverse(lz_call *call) {
  lz_value a = lu_matrix_arg(call);
  if (lz_arg_bool(call, 1)) return lz_decline(call, "check_errors");
  if (lz_failed(call)) return NULL;
  lu_factors factors = factor_lu(a);
  lz_set_result(call, 1, factors.info);
  return solve_lu_on_side(call, factors, lz_convert(row_against_column(LZ_EQ, a), call->dtype), true, false);
}

LZ_OP_FAMILY(solve,  //
             {"linalg_solve_triangular", "default", solve_triangular, LZ_KIND_INEXACT},
             {"triangular_solve", "default", triangular_solve, LZ_KIND_INEXACT},
             {"linalg_cholesky_ex", "default", cholesky, LZ_KIND_INEXACT},
             {"cholesky_solve", "default", cholesky_solve, LZ_KIND_INEXACT},
             {"cholesky_inverse", "default", cholesky_inverse, LZ_KIND_INEXACT},
             {"linalg_lu_factor_ex", "default", lu_factor, LZ_KIND_FLOAT},
             {"linalg_lu_solve", "default", lu_solve, LZ_KIND_FLOAT},
             {"_linalg_solve_ex", "default", solve_general, LZ_KIND_FLOAT},
             {"linalg_inv_ex", "default", inverse, LZ_KIND_FLOAT})
