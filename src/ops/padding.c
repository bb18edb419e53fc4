// Padding with a value, a mirror image or the edge. A negative amount crops.
#include <inttypes.h>

#include "ir/layers.h"
#include "ops/formula.h"
#include "ops/layer.h"

// Padding lists a pair for each of the last dimensions, the last first. Returns how many pairs.
static int arg_padding(lz_call *call, int index, lz_shape shape, lz_padding *out_padding) {
  const lz_arg *list = lz_arg_list(call, index, LZ_ARG_INTS);
  if (list->count % 2 != 0 || list->count > 2 * shape.rank) {
    lz_fail(call, "%d amounts of padding do not fit %s", list->count, LZ_SHOW(shape));
    return 0;
  }
  for (int i = 0; i < list->count; i += 2) {
    if (lz_min64(list->ints[i], list->ints[i + 1]) < -INT32_MAX ||
        lz_max64(list->ints[i], list->ints[i + 1]) > INT32_MAX) {
      lz_decline(call, "very large padding");
      return 0;
    }
    out_padding[shape.rank - 1 - i / 2] = (lz_padding){list->ints[i], list->ints[i + 1]};
  }
  return list->count / 2;
}

static lz_value constant_pad(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  lz_padding padding[LZ_MAX_RANK] = {0};
  arg_padding(call, 1, lz_shape_of(x), padding);
  bool only_crops = true;
  for (int i = 0; i < lz_rank(x) && !lz_failed(call); i++) {
    only_crops &= padding[i].low <= 0 && padding[i].high <= 0;
    if (lz_min64(padding[i].low, 0) + lz_min64(padding[i].high, 0) < -lz_dim(x, i)) {
      return lz_fail(call, "the padding crops more than dimension %d of %s has", i, LZ_SHOW(lz_shape_of(x)));
    }
  }
  if (only_crops) lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  return lz_pad(x, lz_arg_equals(call, 2, 0) ? lz_const_like(x, 0) : lz_arg_fitted(call, 2, call->dtype),
                padding);
}

// For the batched `x`, whose spatial dimensions begin at 2.
static lz_border_attrs arg_border(lz_call *call, int index, lz_value x, bool reflects) {
  lz_padding padding[LZ_MAX_RANK] = {0};
  lz_border_attrs attrs = {reflects};
  if (arg_padding(call, index, lz_shape_of(x), padding) != lz_spatial_rank(call)) {
    lz_fail(call, "needs two amounts of padding for each of %d dimensions", lz_spatial_rank(call));
  }
  for (int dim = 2; dim < lz_rank(x) && !lz_failed(call); dim++) {
    lz_padding pad = padding[dim];
    if (reflects && lz_max64(pad.low, pad.high) >= lz_dim(x, dim)) {
      lz_fail(call, "cannot reflect %" PRId64 " elements of %" PRId64 ": the padding must be smaller",
              lz_max64(pad.low, pad.high), lz_dim(x, dim));
    }
    if (lz_dim(x, dim) + pad.low + pad.high < 1) lz_decline(call, "an empty result");
    attrs.low[dim - 2] = pad.low;
    attrs.high[dim - 2] = pad.high;
  }
  return attrs;
}

static lz_value extend(lz_call *call, bool reflects) {
  lz_value x = lz_arg_batched(call, 0, call->dtype);
  const lz_border_attrs attrs = arg_border(call, 1, x, reflects);
  return lz_unbatch_like(call, lz_border(x, &attrs), 0);
}

static lz_value extend_backward(lz_call *call, bool reflects) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_value x = lz_arg_batched(call, 1, call->dtype), grad = lz_arg_batched(call, 0, lz_wide_dtype(call));
  const lz_border_attrs attrs = arg_border(call, 2, x, reflects);
  if (lz_failed(call)) return NULL;
  lz_shape padded = lz_shape_of(x);
  for (int i = 0; i < padded.rank - 2; i++) padded.dims[2 + i] += attrs.low[i] + attrs.high[i];
  if (!lz_shape_equal(&padded, &grad->type->shape)) {
    return lz_fail(call, "the gradient must be %s, but is %s", LZ_SHOW(padded), LZ_SHOW(lz_shape_of(grad)));
  }
  return lz_return_input_grad(call, lz_border_grad(grad, &attrs));
}

static lz_value reflect(lz_call *call) { return extend(call, true); }
static lz_value replicate(lz_call *call) { return extend(call, false); }
static lz_value reflect_backward(lz_call *call) { return extend_backward(call, true); }
static lz_value replicate_backward(lz_call *call) { return extend_backward(call, false); }

// clang-format off
LZ_OP_FAMILY(padding,
  {"constant_pad_nd", "default", constant_pad, LZ_KIND_STORED, LZ_OP_KEEPS_FORMAT},
  {"reflection_pad1d", "default", reflect, LZ_KIND_NUMBER},
  {"reflection_pad2d", "default", reflect, LZ_KIND_NUMBER, LZ_OP_KEEPS_FORMAT},
  {"reflection_pad3d", "default", reflect, LZ_KIND_NUMBER, LZ_OP_KEEPS_FORMAT},
  {"replication_pad1d", "default", replicate, LZ_KIND_NUMBER},
  {"replication_pad2d", "default", replicate, LZ_KIND_NUMBER, LZ_OP_KEEPS_FORMAT},
  {"replication_pad3d", "default", replicate, LZ_KIND_NUMBER, LZ_OP_KEEPS_FORMAT},
  {"reflection_pad1d_backward", "default", reflect_backward, LZ_KIND_INEXACT},
  {"reflection_pad2d_backward", "default", reflect_backward, LZ_KIND_INEXACT},
  {"reflection_pad3d_backward", "default", reflect_backward, LZ_KIND_INEXACT},
  {"replication_pad1d_backward", "default", replicate_backward, LZ_KIND_INEXACT},
  {"replication_pad2d_backward", "default", replicate_backward, LZ_KIND_INEXACT},
  {"replication_pad3d_backward", "default", replicate_backward, LZ_KIND_INEXACT})
// clang-format on
