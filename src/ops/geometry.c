// Distances between points, and cross products.
#include <math.h>

#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/reduction.h"

// XLA may keep every coordinate's difference in memory, which the host's loop does not.
enum { kMostDifferences = 1 << 26 };

// [..., P, M] and [..., R, M] give [..., P, R, M].
static lz_value differences(lz_call *call, lz_value a, lz_value b) {
  lz_value each = lz_sub(lz_unsqueeze(a, lz_rank(a) - 1), lz_unsqueeze(b, lz_rank(b) - 2));
  return lz_count(each) > kMostDifferences ? lz_decline(call, "so many points") : each;
}

static lz_value arg_points(lz_call *call, int index, int order_index) {
  lz_value points = lz_arg_value(call, index);
  bool is_usual = lz_rank(points) >= 2 && lz_dtype_of(points) == lz_wide_dtype(call);
  if (!is_usual || !(lz_arg_real(call, order_index) >= 0)) lz_decline(call, "these arguments");
  return points;
}

static lz_value lengths(lz_value vectors, double order) {
  lz_axes last = lz_axis(lz_rank(vectors) - 1);
  lz_reduction reduction = {last, lz_dim(vectors, -1), lz_shape_pick(lz_shape_of(vectors), ~last)};
  if (lz_count(vectors) == 0) return lz_zeros(lz_graph_of(vectors), lz_dtype_of(vectors), reduction.shape);
  return lz_vector_norm(&reduction, vectors, order);
}

// The gradient of `norms`, the lengths of `vectors`. Where a length has no slope it is 0.
static lz_value lengths_backward(lz_call *call, lz_value grad, lz_value vectors, lz_value norms,
                                 double order) {
  if (order == 0 || lz_count(vectors) == 0) return lz_zeros(call->graph, call->dtype, lz_shape_of(vectors));
  lz_value pull = lz_mul(lz_signum(vectors), lz_unsqueeze(grad, lz_rank(grad))), size = lz_abs(vectors);
  if (order == 1) return pull;
  norms = lz_unsqueeze(norms, lz_rank(norms));
  if (isinf(order)) return lz_mul(pull, lz_convert(lz_eq(size, norms), call->dtype));
  lz_value share = lz_div(size, norms);
  if (order != 2) share = lz_pow(share, lz_derived_number(call, order - 1));
  return lz_replace_where(lz_or(lz_equals(size, 0), lz_equals(norms, 0)), 0, lz_mul(pull, share));
}

// ---- cdist: from each point of one set to each of another ----

static lz_value differences_between(lz_call *call, int first) {
  lz_value a = arg_points(call, first, first + 2), b = arg_points(call, first + 1, first + 2);
  if (lz_dim(a, -1) != lz_dim(b, -1)) lz_decline(call, "points of different dimensions");
  return lz_failed(call) ? a : differences(call, a, b);
}

static lz_value cdist(lz_call *call) {
  lz_value vectors = differences_between(call, 0);
  return lz_failed(call) ? NULL : lengths(vectors, lz_arg_real(call, 2));
}

static lz_value cdist_backward(lz_call *call) {
  lz_value vectors = differences_between(call, 1);
  if (lz_failed(call)) return NULL;
  lz_value each =
      lengths_backward(call, lz_arg_wide(call, 0), vectors, lz_arg_wide(call, 4), lz_arg_real(call, 3));
  return lz_sum(each, lz_axis(lz_rank(vectors) - 2));
}

// ---- pdist: the upper triangle of a set's distances from itself, row by row ----

typedef struct pairs {
  lz_value first, second, vectors;
} pairs;

static pairs arg_pairs(lz_call *call, int index) {
  lz_value points = arg_points(call, index, index + 1);
  int64_t n = lz_dim(points, -2);
  if (lz_rank(points) != 2 || lz_max64(lz_count(points), n) / 2 > kMostDifferences / lz_max64(n, 1)) {
    return (pairs){.vectors = lz_decline(call, "so many points")};
  }
  int64_t count = n * (n - 1) / 2;
  if (count == 0) {
    lz_value none = lz_zeros(call->graph, LZ_I32, LZ_SHAPE(0));
    return (pairs){none, none, lz_slice_along(points, 0, 0, 0)};
  }
  lz_value row_lengths = lz_plus(lz_neg(lz_iota(call->graph, LZ_I32, LZ_SHAPE(n - 1), 0)), (double)(n - 1));
  lz_value ends = lz_scan(LZ_ADD, row_lengths, 0);
  pairs p = {lz_segment_ids(lz_sub(ends, row_lengths), count)};
  p.second = lz_plus(lz_sub(lz_positions(p.first, 0), lz_take(ends, 0, p.first)), (double)n);
  p.vectors = lz_sub(lz_take(points, 0, p.first), lz_take(points, 0, p.second));
  return p;
}

static lz_value pdist(lz_call *call) {
  pairs p = arg_pairs(call, 0);
  return lz_failed(call) ? NULL : lengths(p.vectors, lz_arg_real(call, 1));
}

static lz_value pdist_backward(lz_call *call) {
  pairs p = arg_pairs(call, 1);
  if (lz_failed(call)) return NULL;
  lz_value each =
      lengths_backward(call, lz_arg_wide(call, 0), p.vectors, lz_arg_wide(call, 3), lz_arg_real(call, 2));
  lz_value zeros = lz_zeros(call->graph, call->dtype, lz_arg_shape(call, 1));
  return lz_put(LZ_ADD, lz_put(LZ_ADD, zeros, 0, p.first, each), 0, p.second, lz_neg(each));
}

// ---- Cross products ----

// Component i is component i + steps of `x`, cyclically.
static lz_value rotated(lz_value x, int dim, int64_t steps) {
  return lz_concat((lz_value[]){lz_slice_along(x, dim, steps, 3 - steps), lz_slice_along(x, dim, 0, steps)},
                   2, dim);
}

static lz_value cross(lz_call *call) {
  lz_require_same_dtype(call, LZ_FIRST_TWO);
  lz_value a = lz_arg_wide(call, 0), b = lz_arg_wide(call, 1);
  int dim = lz_arg_dim(call, 2, lz_rank(a));
  if (lz_rank(a) != lz_rank(b) || lz_dim(a, dim) != 3 || lz_dim(b, dim) != 3) {
    return lz_fail(call, "needs tensors of one rank with length 3 in dimension %d, but got %s and %s", dim,
                   LZ_SHOW(lz_shape_of(a)), LZ_SHOW(lz_shape_of(b)));
  }
  return lz_sub(lz_mul(rotated(a, dim, 1), rotated(b, dim, 2)),
                lz_mul(rotated(a, dim, 2), rotated(b, dim, 1)));
}

// clang-format off
LZ_OP_FAMILY(geometry,
  {"_cdist_forward", "default", cdist, LZ_KIND_FLOAT},
  {"_cdist_backward", "default", cdist_backward, LZ_KIND_FLOAT},
  {"_pdist_forward", "default", pdist, LZ_KIND_FLOAT},
  {"_pdist_backward", "default", pdist_backward, LZ_KIND_FLOAT},
  {"linalg_cross", "default", cross, LZ_KIND_NUMBER, LZ_OP_DISJOINT_OUT})
// clang-format on
