// The negative log-likelihood of class targets, for scores of [C], [N, C] or [N, C, H, W].
#include <inttypes.h>

#include "ops/formula.h"
#include "ops/indices.h"

enum { kNoReduction, kMean };

// Each value has the shape of the scores, with one entry in place of the classes.
typedef struct targets {
  int class_dim;
  lz_shape shape;  // Without the classes.
  lz_value classes, ignored;
  lz_value weights;  // NULL if there are none.
} targets;

// The arguments from `first` on are the scores, the targets, the weights, the reduction and ignore_index.
static targets arg_targets(lz_call *call, int first, bool spatial) {
  lz_shape scores = lz_arg_shape(call, first), given = lz_arg_shape(call, first + 1);
  targets t = {.class_dim = scores.rank > 1};
  t.shape = lz_shape_pick(scores, ~lz_axis(t.class_dim));
  int64_t class_count = scores.dims[t.class_dim];
  lz_dtype dtype = lz_arg_dtype(lz_arg_at(call, first + 1));
  if (spatial ? scores.rank != 4 : scores.rank != 1 && scores.rank != 2) {
    lz_fail(call, "the input must have %s dimensions, but is %s", spatial ? "4" : "1 or 2", LZ_SHOW(scores));
  } else if (scores.rank == 1 && given.rank == 1) {
    if (given.dims[0] != 1) lz_decline(call, "many targets for one sample");
  } else if (!lz_shape_equal(&t.shape, &given)) {
    lz_fail(call, "an input of %s needs a target of %s, not %s", LZ_SHOW(scores), LZ_SHOW(t.shape),
            LZ_SHOW(given));
  }
  // PyTorch takes only int64 and uint8, but PyTorch/XLA any.
  if (!lz_dtype_is(dtype, LZ_KIND_REAL))
    lz_fail(call, "the target must have integers or floats, not %s", lz_dtype_name(dtype));
  if (class_count == 0) lz_decline(call, "no classes");

  t.classes = lz_reshape(lz_arg_as(call, first + 1, LZ_I64), lz_shape_collapse(scores, lz_axis(t.class_dim)));
  t.ignored = lz_eq(t.classes, lz_arg_as(call, first + 4, LZ_I64));
  if (lz_arg_is_none(call, first + 2)) return t;
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 2));
  lz_value weights = lz_arg_wide(call, first + 2);
  if (lz_count(weights) != class_count) {
    lz_fail(call, "there are %" PRId64 " classes, but the weight is %s", class_count,
            LZ_SHOW(lz_shape_of(weights)));
  }
  t.weights = lz_take(lz_flatten(weights), 0, t.classes);
  return t;
}

// A select, because an ignored sample's score may be infinite.
static lz_value weigh(const targets *t, lz_value x) {
  return lz_replace_where(t->ignored, 0, t->weights ? lz_mul(x, t->weights) : x);
}

static lz_value forward(lz_call *call, bool spatial) {
  targets t = arg_targets(call, 0, spatial);
  if (lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_FLOAT)) {
    lz_value given = lz_arg_value(call, 1);
    lz_check_values_at_run_time(call, lz_ne(lz_floor(given), given), "a class label is not a whole number");
  }
  lz_value scores = lz_arg_wide(call, 0);
  lz_value classes =
      lz_check_indices(call, lz_replace_where(t.ignored, 0, t.classes), lz_dim(scores, t.class_dim));
  lz_value losses = weigh(&t, lz_neg(lz_take_along(scores, t.class_dim, classes)));
  int64_t reduction = lz_arg_int(call, 3);
  if (reduction == kNoReduction && t.shape.rank > 0) {
    lz_set_result(call, 1, lz_const_int(call->graph, call->dtype, 0));
    return lz_reshape(losses, t.shape);
  }
  lz_axes all = lz_axes_range(0, lz_rank(losses));
  lz_value total = lz_sum(losses, all), total_weight = lz_sum(weigh(&t, lz_const_like(scores, 1)), all);
  lz_set_result(call, 1, lz_narrow(call, total_weight));
  return reduction == kMean ? lz_div(total, total_weight) : total;
}

// A comparison with each class, which XLA fuses into the softmax's gradient; a scatter would not be.
static lz_value backward(lz_call *call, bool spatial) {
  targets t = arg_targets(call, 1, spatial);
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_value grad = lz_arg_wide(call, 0);
  int64_t reduction = lz_arg_int(call, 4);
  grad = lz_reshape(grad, reduction == kNoReduction ? lz_shape_of(t.classes) : LZ_SCALAR_SHAPE);
  if (reduction == kMean) grad = lz_div(grad, lz_reshape(lz_arg_wide(call, 6), LZ_SCALAR_SHAPE));
  lz_shape shape = lz_arg_shape(call, 1);
  lz_value each_class = lz_iota(call->graph, lz_index_dtype(shape.dims[t.class_dim]), shape, t.class_dim);
  lz_value is_target = lz_eq(each_class, lz_convert(t.classes, lz_dtype_of(each_class)));
  return lz_select(is_target, weigh(&t, lz_neg(grad)), lz_const_like(grad, 0));
}

static lz_value nll_loss(lz_call *call) { return forward(call, false); }
static lz_value nll_loss2d(lz_call *call) { return forward(call, true); }
static lz_value nll_loss_backward(lz_call *call) { return backward(call, false); }
static lz_value nll_loss2d_backward(lz_call *call) { return backward(call, true); }

// clang-format off
LZ_OP_FAMILY(nll_loss,
  {"nll_loss_forward", "default", nll_loss, LZ_KIND_FLOAT},
  {"nll_loss2d_forward", "default", nll_loss2d, LZ_KIND_FLOAT},
  {"nll_loss_backward", "default", nll_loss_backward, LZ_KIND_FLOAT},
  {"nll_loss2d_backward", "default", nll_loss2d_backward, LZ_KIND_FLOAT})
// clang-format on
