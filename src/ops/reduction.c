// Sums, products, extremes and truth tests over dimensions.
#include "ops/reduction.h"

#include <math.h>

#include "ops/formula.h"
#include "ops/indices.h"

static bool has_dims(const lz_call *call, int index) {
  const lz_arg *arg = lz_arg_at(call, index);
  return arg->kind == LZ_ARG_SCALAR || (arg->kind == LZ_ARG_INTS && arg->count > 0);
}

lz_reduction lz_arg_reduction(lz_call *call, int dim_index, int keepdim_index) {
  lz_shape shape = lz_arg_shape(call, 0);
  lz_axes all = lz_axes_range(0, shape.rank);
  lz_axes axes = has_dims(call, dim_index) ? lz_arg_axes(call, dim_index, shape.rank) : all;
  bool keeps_dims = lz_arg_equals(call, keepdim_index, 1);
  return (lz_reduction){axes, lz_shape_count(lz_shape_pick(shape, axes)),
                        keeps_dims ? lz_shape_collapse(shape, axes) : lz_shape_pick(shape, all & ~axes)};
}

lz_dtype lz_requested_dtype(const lz_call *call, lz_dtype if_none) {
  for (int i = 1; i < call->arg_count; i++) {
    if (call->args[i].kind == LZ_ARG_DTYPE) return call->args[i].dtype;
  }
  return if_none;
}

lz_value lz_to_accumulate(lz_call *call, lz_value x) {
  lz_dtype inferred = lz_is(x, LZ_KIND_BITS) ? LZ_I64 : lz_dtype_of(x);
  if (call->form == LZ_FORM_IN_PLACE) inferred = lz_dtype_of(x);
  if (call->outs) inferred = call->outs[0].tensor.dtype;
  call->dtype = lz_requested_dtype(call, inferred);
  return lz_convert(lz_convert(x, call->dtype), lz_wide_dtype(call));
}

static lz_value accumulate(lz_call *call, lz_prim combiner, lz_value x) {
  lz_reduction reduction = lz_arg_reduction(call, 1, 2);
  return lz_reduce_by(&reduction, combiner, lz_to_accumulate(call, x));
}

static lz_value sum(lz_call *call) { return accumulate(call, LZ_ADD, lz_arg_value(call, 0)); }
static lz_value prod(lz_call *call) { return accumulate(call, LZ_MUL, lz_arg_value(call, 0)); }

static lz_value nansum(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  return accumulate(call, LZ_ADD, lz_replace_where(lz_is_nan(x), 0, x));
}

static lz_value mean(lz_call *call) {
  lz_dtype dtype = lz_requested_dtype(call, call->dtype);
  lz_reduction reduction = lz_arg_reduction(call, 1, 2);
  lz_value x = lz_to_accumulate(call, lz_arg_value(call, 0));
  if (!lz_dtype_is(dtype, LZ_KIND_INEXACT) || !lz_is(x, LZ_KIND_INEXACT)) {
    return lz_fail(call, "needs a floating point or complex dtype, not %s",
                   lz_dtype_name(lz_is(x, LZ_KIND_INEXACT) ? dtype : call->dtype));
  }
  return lz_reshape(lz_mean(x, reduction.axes), reduction.shape);
}

static lz_value count_nonzero(lz_call *call) {
  lz_reduction reduction = lz_arg_reduction(call, 1, 2);
  return lz_reduce_by(&reduction, LZ_ADD, lz_convert(lz_arg_as(call, 0, LZ_BOOL), LZ_I64));
}

// Shifted by the largest element, unless that is infinite.
static lz_value logsumexp(lz_call *call) {
  if (lz_arg_at(call, 1)->count == 0) return lz_decline(call, "an empty list of dimensions");
  lz_reduction reduction = lz_arg_reduction(call, 1, 2);
  lz_value x = lz_arg_wide(call, 0), peak = lz_reduce_keeping_dims(LZ_MAX, x, reduction.axes);
  lz_value shift = lz_replace_where(lz_equals(lz_abs(peak), INFINITY), 0, peak);
  lz_value total = lz_reduce_by(&reduction, LZ_ADD, lz_exp(lz_sub(x, shift)));
  return lz_add(lz_log(total), lz_reshape(shift, reduction.shape));
}

static lz_value truth(lz_call *call, lz_prim combiner) {
  lz_value x = lz_arg_as(call, 0, LZ_BOOL);
  // Only here does an empty list mean no dimension.
  if (lz_arg_is_none(call, 1) || has_dims(call, 1)) {
    lz_reduction reduction = lz_arg_reduction(call, 1, 2);
    x = lz_reduce_by(&reduction, combiner, x);
  }
  bool as_bytes = (call->outs ? call->outs[0].tensor.dtype : call->dtype) == LZ_U8;
  return as_bytes ? lz_convert(x, LZ_U8) : x;
}

static lz_value any(lz_call *call) { return truth(call, LZ_OR); }
static lz_value all(lz_call *call) { return truth(call, LZ_AND); }

static lz_value equal(lz_call *call) {
  lz_shape shape = lz_arg_shape(call, 0), other = lz_arg_shape(call, 1);
  if (!lz_shape_equal(&shape, &other)) return lz_const_int(call->graph, LZ_BOOL, false);
  lz_value a = lz_arg_promoted(call, 0);
  return lz_reduce(LZ_AND, lz_eq(a, lz_arg_promoted(call, 1)), lz_axes_range(0, shape.rank));
}

lz_reduction lz_arg_choice(lz_call *call, int dim_index, lz_code code_without_dims) {
  lz_reduction reduction = lz_arg_reduction(call, dim_index, dim_index + 1);
  if (reduction.count == 0) {
    lz_graph_fail(call->graph, has_dims(call, dim_index) ? LZ_OUT_OF_RANGE : code_without_dims,
                  "cannot reduce an empty dimension of %s", LZ_SHOW(lz_arg_shape(call, 0)));
  }
  return reduction;
}

static lz_value extreme(lz_call *call, lz_prim combiner) {
  lz_reduction reduction = lz_arg_choice(call, 1, LZ_INVALID_ARGUMENT);
  return lz_reduce_by(&reduction, combiner, lz_arg_value(call, 0));
}

static lz_value amax(lz_call *call) { return extreme(call, LZ_MAX); }
static lz_value amin(lz_call *call) { return extreme(call, LZ_MIN); }

static lz_value aminmax(lz_call *call) {
  if (call->outs && call->outs[0].tensor.storage == call->outs[1].tensor.storage) {
    return lz_decline(call, "out= tensors that may overlap");
  }
  lz_set_result(call, 1, amax(call));
  return amin(call);
}

// Returns the index, in the flattened tensor if no dimension is given.
static lz_value find_extreme(lz_call *call, lz_prim combiner, lz_value *out_value) {
  lz_reduction reduction = lz_arg_choice(call, 1, LZ_OUT_OF_RANGE);
  lz_value x = lz_arg_value(call, 0);
  lz_value found = has_dims(call, 1)
                       ? lz_arg_reduce(combiner, lz_at_least_1d(x), lz_arg_dim(call, 1, lz_rank(x)))
                       : lz_arg_reduce(combiner, lz_flatten(x), 0);
  if (out_value) *out_value = lz_reshape(found, reduction.shape);
  return lz_reshape(found + 1, reduction.shape);
}

static lz_value argmax(lz_call *call) { return find_extreme(call, LZ_MAX, NULL); }
static lz_value argmin(lz_call *call) { return find_extreme(call, LZ_MIN, NULL); }

static lz_value extreme_and_index(lz_call *call, lz_prim combiner) {
  lz_value value;
  lz_set_result(call, 1, find_extreme(call, combiner, &value));
  return value;
}

static lz_value max_dim(lz_call *call) { return extreme_and_index(call, LZ_MAX); }
static lz_value min_dim(lz_call *call) { return extreme_and_index(call, LZ_MIN); }

// clang-format off
LZ_OP_FAMILY(reduction,
  {"sum", "default dim_IntList", sum, LZ_KIND_STORED},
  {"prod", "default dim_int", prod, LZ_KIND_ANY},
  {"nansum", "default", nansum, LZ_KIND_ORDERED},
  {"mean", "default dim", mean, LZ_KIND_ANY},
  {"count_nonzero", "default dim_IntList", count_nonzero, LZ_KIND_ANY},
  {"logsumexp", "default", logsumexp, LZ_KIND_FLOAT, LZ_OP_TO_FLOAT},
  {"any", "default dim dims", any, LZ_KIND_STORED},
  {"all", "default dim dims", all, LZ_KIND_STORED},
  {"equal", "default", equal, LZ_KIND_STORED, .promotes = LZ_FIRST_TWO},
  {"amax", "default", amax, LZ_KIND_ORDERED},
  {"amin", "default", amin, LZ_KIND_ORDERED},
  {"aminmax", "default", aminmax, LZ_KIND_ORDERED},
  {"max", "default", amax, LZ_KIND_ORDERED, LZ_OP_FOREACH},
  {"min", "default", amin, LZ_KIND_ORDERED},
  {"max", "dim", max_dim, LZ_KIND_ORDERED},
  {"min", "dim", min_dim, LZ_KIND_ORDERED},
  {"argmax", "default", argmax, LZ_KIND_REAL},
  {"argmin", "default", argmin, LZ_KIND_REAL})
// clang-format on
