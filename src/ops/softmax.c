// Softmax and its logarithm, along one dimension.
#include "ir/layers.h"
#include "ops/indices.h"
#include "ops/reduction.h"

static int arg_dim(lz_call *call, int index, lz_value x) { return lz_arg_dim(call, index, lz_rank(x)); }

static lz_value normalize(lz_call *call, lz_value x, lz_softmax_attrs attrs) {
  lz_value rows = lz_at_least_1d(x);
  attrs.dim = arg_dim(call, 1, rows);
  return lz_reshape(lz_softmax(rows, attrs), lz_shape_of(x));
}

static lz_value arg_logits(lz_call *call) {
  if (lz_arg_bool(call, 2)) lz_decline(call, "half_to_float");
  return lz_arg_wide(call, 0);
}

static lz_value softmax(lz_call *call) { return normalize(call, arg_logits(call), (lz_softmax_attrs){0}); }

static lz_value safe_softmax(lz_call *call) {
  call->dtype = lz_requested_dtype(call, call->dtype);
  if (!lz_dtype_is(call->dtype, LZ_KIND_FLOAT)) return lz_decline(call, "a dtype that is not a float");
  lz_value x = lz_convert(lz_arg_promoted(call, 0), lz_wide_dtype(call));
  return normalize(call, x, (lz_softmax_attrs){.is_safe = true});
}

static lz_value log_softmax(lz_call *call) {
  return normalize(call, arg_logits(call), (lz_softmax_attrs){.is_log = true});
}

static lz_value arg_output(lz_call *call) {
  lz_shape grad = lz_arg_shape(call, 0), output = lz_arg_shape(call, 1);
  if (!lz_shape_equal(&grad, &output)) {
    return lz_fail(call, "a gradient of %s does not fit an output of %s", LZ_SHOW(grad), LZ_SHOW(output));
  }
  if (lz_requested_dtype(call, call->dtype) != call->dtype) return lz_decline(call, "half_to_float");
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  return lz_arg_wide(call, 1);
}

static lz_value backward(lz_call *call, bool is_log) {
  lz_value grad = lz_at_least_1d(lz_arg_wide(call, 0)), y = lz_at_least_1d(arg_output(call));
  const lz_softmax_attrs attrs = {arg_dim(call, 2, grad), is_log};
  return lz_reshape(lz_softmax_grad(grad, y, attrs), lz_arg_shape(call, 0));
}

static lz_value softmax_backward(lz_call *call) { return backward(call, false); }
static lz_value log_softmax_backward(lz_call *call) { return backward(call, true); }

// clang-format off
LZ_OP_FAMILY(softmax,
  {"_softmax", "default", softmax, LZ_KIND_FLOAT},
  {"_safe_softmax", "default", safe_softmax, LZ_KIND_ANY},
  {"_log_softmax", "default", log_softmax, LZ_KIND_FLOAT},
  {"_softmax_backward_data", "default", softmax_backward, LZ_KIND_FLOAT},
  {"_log_softmax_backward_data", "default", log_softmax_backward, LZ_KIND_FLOAT})
// clang-format on
