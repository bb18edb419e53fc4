// Draws that compare random numbers with each other: orders, weighted choices, and rejection sampling.
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/reduction.h"
#include "ops/stream.h"

// The positions along `dim` in order of ascending key.
static lz_value ranking(lz_value keys, int dim) { return lz_sort(keys, lz_positions(keys, dim), dim) + 1; }

static lz_value randperm(lz_call *call) {
  int64_t count = lz_arg_int(call, 0);
  if (count < 0) return lz_fail(call, "n must not be negative, but is %" PRId64, count);
  if (!call->outs) return lz_fail(call, "needs an `out=` tensor");
  call->dtype = lz_arg_dtype(&call->outs[0]);
  if (!lz_dtype_is(call->dtype, LZ_KIND_REAL) || count - 1 > lz_last_whole_number(call->dtype)) {
    return lz_decline(call, "a dtype that cannot hold every position");
  }
  // With 64 bits, equal keys are too rare to bias the order.
  return lz_narrow(call, ranking(lz_draw_bits(call, LZ_U64, LZ_SHAPE(count)), 0));
}

// Each class waits for an exponential time with its weight as the rate, and the first to finish are taken.
static lz_value without_replacement(lz_call *call, lz_value weights, int64_t count) {
  lz_value waits = lz_draw_exponential(call, lz_dtype_of(weights), lz_shape_of(weights));
  lz_value speeds = lz_div(lz_abs(weights), waits);
  return count == 1 ? lz_arg_reduce(LZ_MAX, speeds, 1) + 1
                    : lz_slice_along(ranking(lz_neg(speeds), 1), 1, 0, count);
}

// Each sample descends a binary tree of sums. Unlike a search in rounded cumulative sums, this never ends at
// a weight of 0, and keeps small weights among millions.
static lz_value with_replacement(lz_call *call, lz_value weights, int64_t count) {
  int64_t rows = lz_dim(weights, 0), classes = lz_dim(weights, 1);
  lz_value pairs[64];
  int depth = 0;
  for (int64_t width = classes; width > 1; width = (width + 1) / 2) {
    pairs[depth] = lz_pad(weights, lz_const_like(weights, 0), (lz_padding[]){{0}, {.high = width % 2}});
    weights = lz_sum(lz_reshape(pairs[depth++], LZ_SHAPE(rows, (width + 1) / 2, 2)), lz_axis(2));
  }
  lz_value chosen = lz_zeros(call->graph, lz_index_dtype(classes), LZ_SHAPE(rows, count));
  while (depth-- > 0) {
    lz_value first = lz_times(chosen, 2), second = lz_plus(first, 1);
    lz_value u = lz_draw_open_uniform(call, lz_dtype_of(weights), lz_shape_of(chosen));
    lz_value for_first = lz_mul(u, lz_take_along(pairs[depth], 1, first));
    lz_value for_second = lz_take_along(pairs[depth], 1, second);
    chosen = lz_select(lz_gt(lz_mul(lz_one_minus(u), for_second), for_first), second, first);
  }
  return chosen;
}

static lz_value multinomial(lz_call *call) {
  lz_shape shape = lz_arg_shape(call, 0);
  if (shape.rank != 1 && shape.rank != 2)
    return lz_fail(call, "the weights must be 1-D or 2-D, not %s", LZ_SHOW(shape));
  int64_t count = lz_arg_int(call, 1), classes = shape.dims[shape.rank - 1];
  bool replaces = lz_arg_bool(call, 2);
  if (count <= 0 || classes == 0 || (!replaces && count > classes)) {
    return lz_fail(call, "cannot draw %" PRId64 " of %" PRId64 " classes %s replacement", count, classes,
                   replaces ? "with" : "without");
  }
  lz_value weights = lz_reshape(lz_arg_wide(call, 0), LZ_SHAPE(shape.rank == 2 ? shape.dims[0] : 1, classes));
  lz_value largest = lz_reduce(LZ_MAX, weights, lz_axis(1)), is_positive = lz_above(largest, 0);
  lz_check_values_at_run_time(call, lz_below(weights, 0), "a weight is negative");
  lz_check_values_at_run_time(call, lz_not(lz_and(is_positive, lz_below(largest, INFINITY))),
                              "the weights are all 0, or one is infinite or NaN");
  lz_value chosen = replaces && count > 1 ? with_replacement(call, weights, count)
                                          : without_replacement(call, weights, count);
  shape.dims[shape.rank - 1] = count;
  return lz_reshape(lz_convert(chosen, LZ_I64), shape);
}

// Marsaglia and Tsang's method, for a shape `alpha`. It accepts over 95% of its candidates, so all eight fail
// less than once in 10^10 draws. The result is a logarithm, because small shapes underflow.
static lz_value draw_log_gamma(lz_call *call, lz_value alpha) {
  lz_dtype dtype = lz_dtype_of(alpha);
  lz_shape shape = lz_shape_of(alpha), tries = lz_shape_insert(shape, 0, 8);
  // Gamma(a) is Gamma(a + 1) * U^(1 / a).
  lz_value is_small = lz_below(alpha, 1), d = lz_plus(lz_add(alpha, lz_convert(is_small, dtype)), -1.0 / 3);
  lz_value shrinkage = lz_div(lz_draw_exponential(call, dtype, shape), alpha);
  lz_value x = lz_draw_normal(call, dtype, tries);
  lz_value log_v = lz_times(lz_log1p(lz_mul(x, lz_rsqrt(lz_times(d, 9)))), 3);
  lz_value penalty = lz_mul(d, lz_sub(lz_expm1(log_v), log_v));
  penalty = lz_sub(penalty, lz_times(lz_square(x), 0.5));
  lz_value accepted = lz_convert(lz_gt(lz_draw_exponential(call, dtype, tries), penalty), dtype);
  log_v = lz_reshape(lz_take_along(log_v, 0, lz_unsqueeze(lz_arg_reduce(LZ_MAX, accepted, 0) + 1, 0)), shape);
  lz_value sample = lz_add(lz_log(d), log_v);
  return lz_select(is_small, lz_sub(sample, shrinkage), sample);
}

// Neither distribution has 0 in its support.
static lz_value keep_positive(const lz_call *call, lz_value x) {
  return lz_at_least(x, call->dtype == LZ_F64 ? DBL_MIN : call->dtype == LZ_F16 ? 0x1p-14 : FLT_MIN);
}

static lz_value standard_gamma(lz_call *call) {
  return keep_positive(call, lz_exp(draw_log_gamma(call, lz_arg_wide(call, 0))));
}

static lz_value dirichlet(lz_call *call) {
  lz_value alpha = lz_arg_wide(call, 0);
  if (lz_rank(alpha) == 0) return lz_decline(call, "a 0-dim tensor");
  lz_axes last = lz_axis(lz_rank(alpha) - 1);
  lz_value logs = draw_log_gamma(call, alpha),
           shares = lz_exp(lz_sub(logs, lz_reduce_keeping_dims(LZ_MAX, logs, last)));
  shares = lz_div(shares, lz_reduce_keeping_dims(LZ_ADD, shares, last));
  return lz_at_most(keep_positive(call, shares), 1 - 1 / (double)lz_last_whole_number(call->dtype));
}

// clang-format off
LZ_OP_FAMILY(sampling,
  {"randperm", "generator_out", randperm, LZ_KIND_ANY},
  {"multinomial", "default", multinomial, LZ_KIND_FLOAT},
  {"_standard_gamma", "default", standard_gamma, LZ_KIND_FLOAT},
  {"_sample_dirichlet", "default", dirichlet, LZ_KIND_FLOAT})
