// Operators that copy or fill.
#include "ops/call.h"
#include "ops/strides.h"
#include "tensor/preferred_sharding.h"

// c10::MemoryFormat.
enum { kContiguous, kPreserve, kChannelsLast, kChannelsLast3d };

static lz_value copy(lz_call *call) {
  const lz_arg *target = lz_arg_at(call, 0), *source = lz_arg_at(call, 1);
  // Python ends `x[i] += y` by copying the slice onto itself.
  bool are_tensors = target->kind == LZ_ARG_TENSOR && source->kind == LZ_ARG_TENSOR;
  if (are_tensors && lz_tensor_is_same_view(&target->tensor, &source->tensor)) return NULL;
  lz_value value = lz_broadcast(lz_arg_promoted(call, 1), lz_arg_shape(call, 0));
  return are_tensors ? lz_tensor_copy_sharding(&target->tensor, value) : value;
}

static lz_value clone_tensor(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  int64_t format = lz_arg_is_none(call, 1) ? kPreserve : lz_arg_int(call, 1);
  if (format == kPreserve) lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  if (format == kChannelsLast || format == kChannelsLast3d) {
    int rank = format == kChannelsLast ? 4 : 5;
    if (lz_rank(x) != rank)
      return lz_fail(call, "this memory format needs rank %d, not %d", rank, lz_rank(x));
    lz_set_result_order(call, 0, lz_channels_last_order(rank));
  }
  return x;
}

static lz_value fill(lz_call *call) {
  const lz_arg *value = lz_arg_at(call, 1);
  lz_shape value_shape = lz_arg_shape(call, 1);
  if (value_shape.rank > 0)
    return lz_fail(call, "the value must have no dimensions, but has shape %s", LZ_SHOW(value_shape));
  if (value->kind == LZ_ARG_SCALAR && !lz_scalar_fits(value->scalar, call->dtype)) {
    return lz_fail(call, "value cannot be converted to type %s without overflow", lz_dtype_name(call->dtype));
  }
  return lz_broadcast(lz_arg_promoted(call, 1), lz_arg_shape(call, 0));
}

static lz_value zero(lz_call *call) { return lz_zeros(call->graph, call->dtype, lz_arg_shape(call, 0)); }

LZ_OP_FAMILY(copy,                                        //
             {"copy_", "default", copy, LZ_KIND_STORED},  //
             {"clone", "default", clone_tensor, LZ_KIND_STORED},
             {"fill_", "Scalar Tensor", fill, LZ_KIND_STORED, LZ_OP_ALLOWS_OVERLAP},
             {"zero_", "default", zero, LZ_KIND_STORED, LZ_OP_ALLOWS_OVERLAP})
