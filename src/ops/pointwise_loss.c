// Losses that have a term for each element of the input. The others of this kind, such as l1_loss and
// binary_cross_entropy_with_logits, are PyTorch's composites.
#include "ops/formula.h"
#include "ops/indices.h"

enum { kNoReduction, kMean };

static lz_value reduce_losses(lz_call *call, int reduction_index, lz_value losses) {
  int64_t reduction = lz_arg_int(call, reduction_index);
  lz_axes all = lz_axes_range(0, lz_rank(losses));
  if (reduction != kNoReduction) return reduction == kMean ? lz_mean(losses, all) : lz_sum(losses, all);
  if (lz_arg_shape(call, 0).rank == lz_rank(losses)) lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  return losses;
}

// A backward operator takes the loss's gradient, then the input. `slopes` is each loss's derivative.
static lz_value chain(lz_call *call, int reduction_index, lz_value slopes) {
  lz_value grad = lz_arg_wide(call, 0);
  if (lz_arg_int(call, reduction_index) == kMean) grad = lz_times(grad, 1 / (double)lz_arg_elements(call, 1));
  return lz_mul(slopes, grad);
}

// The input, at `index`, minus the target, which follows it.
static lz_value residual(lz_call *call, int index) {
  lz_value input = lz_arg_wide(call, index);
  return lz_sub(input, lz_arg_wide(call, index + 1));
}

static lz_value mse(lz_call *call) { return reduce_losses(call, 2, lz_square(residual(call, 0))); }
static lz_value mse_backward(lz_call *call) { return chain(call, 3, lz_times(residual(call, 1), 2)); }

static lz_value smooth_l1(lz_call *call) {
  if (lz_arg_real(call, 3) < 0)
    return lz_fail(call, "beta must not be negative, but is %g", lz_arg_real(call, 3));
  lz_value distance = lz_abs(residual(call, 0)), beta = lz_arg_wide(call, 3);
  lz_value near = lz_div(lz_times(lz_square(distance), 0.5), beta),
           far = lz_sub(distance, lz_times(beta, 0.5));
  return reduce_losses(call, 2, lz_select(lz_lt(distance, beta), near, far));
}

static lz_value smooth_l1_backward(lz_call *call) {
  lz_value x = residual(call, 1), beta = lz_arg_wide(call, 4);
  return chain(call, 3, lz_at_most(lz_at_least(lz_div(x, beta), -1), 1));
}

static lz_value huber(lz_call *call) {
  if (!(lz_arg_real(call, 3) > 0))
    return lz_fail(call, "delta must be positive, but is %g", lz_arg_real(call, 3));
  lz_value distance = lz_abs(residual(call, 0)), quadratic = lz_min(distance, lz_arg_wide(call, 3));
  return reduce_losses(call, 2, lz_mul(quadratic, lz_sub(distance, lz_times(quadratic, 0.5))));
}

static lz_value huber_backward(lz_call *call) {
  lz_value x = residual(call, 1), delta = lz_arg_wide(call, 4);
  return chain(call, 3, lz_min(lz_max(x, lz_neg(delta)), delta));
}

static lz_value weighted(lz_call *call, int weight_index, lz_value x) {
  if (lz_arg_is_none(call, weight_index)) return x;
  return lz_mul(x, lz_broadcast(lz_arg_wide(call, weight_index), lz_shape_of(x)));
}

// The input and the target of binary_cross_entropy, from `index` on.
static void require_alike(lz_call *call, int index) {
  lz_shape input = lz_arg_shape(call, index), target = lz_arg_shape(call, index + 1);
  lz_require_same_dtype(call, LZ_ARG(index) | LZ_ARG(index + 1));
  if (!lz_shape_equal(&input, &target)) lz_decline(call, "a target of another shape");
}

static lz_value binary_cross_entropy(lz_call *call) {
  require_alike(call, 0);
  lz_value x = lz_arg_wide(call, 0), target = lz_arg_wide(call, 1), bad_input = lz_is_no_probability(x);
  lz_check_values_at_run_time(call, lz_or(bad_input, lz_is_no_probability(target)),
                              "every element of the input and of the target must be from 0 to 1");
  lz_value if_false = lz_at_least(lz_log1p(lz_neg(x)), -100), if_true = lz_at_least(lz_log(x), -100);
  lz_value false_part = lz_mul(lz_plus(target, -1), if_false);
  return reduce_losses(call, 3, weighted(call, 2, lz_sub(false_part, lz_mul(target, if_true))));
}

static lz_value binary_cross_entropy_backward(lz_call *call) {
  require_alike(call, 1);
  lz_value x = lz_arg_wide(call, 1), variance = lz_at_least(lz_mul(lz_one_minus(x), x), 1e-12F);
  return chain(call, 4, weighted(call, 3, lz_div(residual(call, 1), variance)));
}

// The terms of multi_margin_loss. All have two dimensions, for the samples and the classes.
typedef struct hinges {
  lz_value is_target, is_violated, violation;
  lz_value factor;  // The target's weight, over the number of classes.
  bool is_squared;
} hinges;

// The arguments from `first` on are the scores, the targets, the power, the margin and the weights.
static hinges arg_hinges(lz_call *call, int first) {
  lz_value x = lz_arg_wide(call, first), target = lz_arg_value(call, first + 1);
  int64_t samples = lz_dim(x, -2), classes = lz_dim(x, -1);
  lz_shape weights = lz_arg_shape(call, first + 4);
  bool is_weighted = !lz_arg_is_none(call, first + 4), is_squared = lz_arg_equals(call, first + 2, 2);
  if (lz_rank(x) > 2 || lz_rank(target) > 1 || lz_count(target) != samples || lz_dtype_of(target) != LZ_I64) {
    lz_fail(call, "needs scores of [N, C] or [C] and an int64 target for each sample, not %s and %s of %s",
            LZ_SHOW(lz_shape_of(x)), LZ_SHOW(lz_shape_of(target)), lz_dtype_name(lz_dtype_of(target)));
  }
  if (is_weighted && (weights.rank > 1 || lz_shape_count(weights) != classes)) {
    lz_fail(call, "needs a weight for each class, not %s", LZ_SHOW(weights));
  }
  if (!is_squared && !lz_arg_equals(call, first + 2, 1)) lz_fail(call, "p must be 1 or 2");
  if (lz_count(x) == 0) lz_decline(call, "no scores");

  x = lz_reshape(x, LZ_SHAPE(samples, classes));
  target = lz_check_indices(call, lz_reshape(target, LZ_SHAPE(samples, 1)), classes);
  hinges h = {lz_eq(lz_iota(call->graph, LZ_I64, lz_shape_of(x), 1), target), .is_squared = is_squared};
  lz_value margin = lz_arg_wide(call, first + 3);
  h.violation = lz_add(lz_sub(margin, lz_take_along(x, 1, target)), x);
  lz_value is_rival = lz_not(h.is_target);
  h.is_violated = lz_and(is_rival, lz_above(h.violation, 0));
  h.factor = lz_const_like(x, 1 / (double)classes);
  if (is_weighted) h.factor = lz_mul(h.factor, lz_take(lz_flatten(lz_arg_wide(call, first + 4)), 0, target));
  return h;
}

static lz_value where_violated(const hinges *h, lz_value x) {
  lz_value scaled = lz_mul(x, h->factor);
  return lz_select(h->is_violated, scaled, lz_const_like(x, 0));
}

static lz_value multi_margin(lz_call *call) {
  hinges h = arg_hinges(call, 0);
  lz_value losses =
      lz_sum(where_violated(&h, h.is_squared ? lz_square(h.violation) : h.violation), lz_axis(1));
  return reduce_losses(call, 5, lz_reshape(losses, lz_arg_shape(call, 1)));
}

static lz_value multi_margin_backward(lz_call *call) {
  hinges h = arg_hinges(call, 1);
  lz_value grad = lz_arg_wide(call, 0);
  grad = lz_reshape(grad, LZ_SHAPE(lz_count(grad), 1));
  if (lz_arg_int(call, 6) == kMean) grad = lz_times(grad, 1 / (double)lz_dim(h.violation, 0));
  lz_value of_rivals = where_violated(&h, h.is_squared ? lz_mul(grad, lz_times(h.violation, 2)) : grad);
  lz_value of_target = lz_neg(lz_unsqueeze(lz_sum(of_rivals, lz_axis(1)), 1));
  return lz_reshape(lz_select(h.is_target, of_target, of_rivals), lz_arg_shape(call, 1));
}

// clang-format off
LZ_OP_FAMILY(pointwise_loss,
  {"mse_loss", "default", mse, LZ_KIND_FLOAT, LZ_OP_CASTS_OUT, LZ_FIRST_TWO},
  {"mse_loss_backward", "default", mse_backward, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"smooth_l1_loss", "default", smooth_l1, LZ_KIND_FLOAT, LZ_OP_CASTS_OUT, LZ_FIRST_TWO},
  {"smooth_l1_loss_backward", "default", smooth_l1_backward, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"huber_loss", "default", huber, LZ_KIND_FLOAT, LZ_OP_CASTS_OUT, LZ_FIRST_TWO},
  {"huber_loss_backward", "default", huber_backward, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"multi_margin_loss", "default", multi_margin, LZ_KIND_FLOAT},
  {"multi_margin_loss_backward", "default", multi_margin_backward, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
  {"binary_cross_entropy", "default", binary_cross_entropy, LZ_KIND_FLOAT},
  {"binary_cross_entropy_backward", "default", binary_cross_entropy_backward, LZ_KIND_FLOAT, LZ_OP_POINTWISE,
   LZ_ARG(1)})
