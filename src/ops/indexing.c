// Reading and writing by index tensors and masks: `x[i, j]`, take, put, masked_scatter and nonzero_static.
#include <inttypes.h>

#include "ops/indices.h"
#include "ops/strides.h"

// What a list of index tensors and Nones selects.
typedef struct selection {
  lz_axes axes;
  lz_shape shape;  // To which the indices broadcast.
  int place;       // Of that shape in the result: where the axes were if they are adjacent, else first.
  lz_value indices[LZ_MAX_RANK];
  int count;
  bool has_mask;
} selection;

static selection arg_selection(lz_call *call, lz_value x) {
  const lz_arg *list = lz_arg_list(call, 1, LZ_ARG_LIST);
  selection s = {0};
  if (list->count > lz_rank(x)) {
    lz_fail_index(call, "%d indices are too many for %s", list->count, LZ_SHOW(lz_shape_of(x)));
    return s;
  }
  for (int dim = 0; dim < list->count; dim++) {
    if (list->list[dim].kind == LZ_ARG_NONE) continue;
    if (list->list[dim].kind != LZ_ARG_TENSOR) lz_fail(call, "an index must be a tensor or None");
    lz_dtype dtype = lz_arg_dtype(&list->list[dim]);
    s.has_mask |= dtype == LZ_BOOL || dtype == LZ_U8;
    if (dtype != LZ_BOOL && dtype != LZ_U8 && dtype != LZ_I64 && dtype != LZ_I32) {
      lz_fail_index(call, "an index must be int64, int32 or bool, not %s", lz_dtype_name(dtype));
    }
    s.place = s.count == 0 ? dim : lz_axes_has(s.axes, dim - 1) ? s.place : 0;
    s.axes |= lz_axis(dim);
    s.indices[s.count++] = lz_read_arg(call, &list->list[dim], dtype);
  }
  if (s.count == 0) lz_decline(call, "no index");
  return s;
}

// Finds the selection's shape.
static lz_value coordinates(lz_call *call, lz_value x, selection *s) {
  if (s->has_mask) return lz_decline(call, "the shape depends on a mask's values");
  for (int i = 0; i < s->count; i++) {
    lz_shape so_far = s->shape, shape = lz_shape_of(s->indices[i]);
    if (!lz_shape_broadcast(&s->shape, shape.dims, shape.rank)) {
      return lz_fail_index(call, "indices of %s and %s do not broadcast", LZ_SHOW(so_far), LZ_SHOW(shape));
    }
  }
  lz_shape dims = lz_axes_list(s->axes);
  for (int i = 0; i < s->count && lz_shape_count(s->shape) > 0; i++) {
    s->indices[i] = lz_wrap_indices(call, s->indices[i], lz_dim(x, (int)dims.dims[i]));
  }
  return lz_coordinates(x, s->indices, s->count, s->shape);
}

// PyTorch lays the result out as if it were pointwise in the indexed tensor and the indices, each broadcast
// along the other's dimensions. So a shuffled batch of channels-last images stays channels-last.
static void follow_layouts(lz_call *call, const selection *s, lz_shape shape) {
  const lz_arg *list = lz_arg_at(call, 1);
  const lz_tensor *x = &lz_arg_at(call, 0)->tensor;
  int64_t strides[2][LZ_MAX_RANK] = {0};
  for (int dim = 0, at = 0; dim < x->rank; dim++) {
    if (at == s->place) at += s->shape.rank;
    if (!lz_axes_has(s->axes, dim)) strides[0][at++] = x->strides[dim];
  }
  for (int at = 0; at < shape.rank; at++) {
    // Nothing is broadcast along a dimension of size 1, so there the reshaped indices have a stride.
    if (shape.dims[at] == 1) strides[1][at] = at < s->place ? lz_shape_count(s->shape) : 1;
  }
  const lz_tensor *first = &list->list[__builtin_ctz(s->axes)].tensor;
  for (int dim = 0, at = s->place + s->shape.rank - first->rank; dim < first->rank; dim++, at++) {
    if (first->sizes[dim] == shape.dims[at]) strides[1][at] = first->strides[dim];
  }
  lz_arg operands[2];
  for (int i = 0; i < 2; i++) {
    operands[i] = (lz_arg){LZ_ARG_TENSOR, .tensor = {.rank = shape.rank, shape.dims, strides[i]}};
  }
  lz_set_result_order(call, 0, lz_pointwise_order(operands, 2, &shape));
}

static lz_value index_tensor(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  selection s = arg_selection(call, x);
  lz_value at = coordinates(call, x, &s);
  lz_value result = lz_move_dims(lz_gather(x, at, s.axes), 0, s.shape.rank, s.place);
  if (!lz_failed(call)) follow_layouts(call, &s, lz_shape_of(result));
  return result;
}

// How many earlier elements of the flattened mask are true, for each true one.
static lz_value ordinals(lz_value mask) {
  lz_value ones = lz_convert(lz_flatten(mask), lz_index_dtype(lz_count(mask)));
  return lz_sub(lz_scan(LZ_ADD, ones, 0), ones);
}

static void check_true_count(lz_call *call, lz_value mask, lz_comparison is_wrong, int64_t count) {
  lz_value found = lz_sum(lz_convert(lz_flatten(mask), LZ_I64), lz_axis(0));
  lz_check_at_run_time(call, lz_compare(is_wrong, found, lz_int_like(found, count)),
                       "the number of values does not fit the number of true elements in the mask");
}

// `x[:, mask] = values`. Each place finds its value, so the host never needs to count the mask.
static lz_value put_where(lz_call *call, lz_value x, const selection *s, lz_value values, bool accumulate) {
  lz_value mask = lz_convert(s->indices[0], LZ_BOOL);
  int dim = s->place, end = dim + lz_rank(mask), selected_rank = lz_rank(x) - lz_rank(mask) + 1;
  if (lz_rank(mask) == 0 || lz_arg_at(call, 1)->count + lz_rank(mask) - 1 > lz_rank(x)) {
    return lz_decline(call, "a mask of this rank");
  }
  lz_shape shape = lz_shape_of(x), masked = lz_shape_pick(shape, lz_axes_range(dim, end));
  if (!lz_shape_equal(&masked, &mask->type->shape)) {
    return lz_fail_index(call, "a mask of %s does not fit %s at dimension %d", LZ_SHOW(lz_shape_of(mask)),
                         LZ_SHOW(shape), dim);
  }
  lz_axes others = ~lz_axes_range(dim, end);
  if (lz_rank(values) > 0) {
    int64_t count = lz_rank(values) >= selected_rank - dim ? lz_dim(values, dim - selected_rank) : 1;
    values = lz_broadcast(values, lz_shape_insert(lz_shape_pick(shape, others), dim, count));
    if (count != 1) check_true_count(call, mask, LZ_NE, count);
    if (count == 0) return x;
    values = count == 1 ? lz_reshape(values, lz_shape_collapse(shape, ~others))
                        : lz_reshape(lz_take(values, dim, ordinals(mask)), shape);
  }
  mask = lz_reshape(mask, lz_shape_collapse(shape, others));
  return lz_select(mask, accumulate ? lz_add(x, values) : values, x);
}

// A tensor that is written to, or its source. Sums are taken in the wide dtype.
static lz_value arg_updated(lz_call *call, int index, bool accumulate) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(index));
  return accumulate ? lz_arg_wide(call, index) : lz_arg_promoted(call, index);
}

static lz_value index_put(lz_call *call) {
  bool accumulate = lz_arg_bool(call, 3);
  lz_value x = arg_updated(call, 0, accumulate), values = arg_updated(call, 2, accumulate);
  selection s = arg_selection(call, x);
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  if (s.has_mask && s.count == 1) return put_where(call, x, &s, values, accumulate);
  lz_value at = coordinates(call, x, &s);
  lz_shape shape = lz_shape_pick(lz_shape_of(x), ~s.axes);
  for (int i = 0; i < s.shape.rank; i++) shape = lz_shape_insert(shape, s.place + i, s.shape.dims[i]);
  lz_value updates = lz_move_dims(lz_broadcast(values, shape), s.place, s.shape.rank, 0);
  return lz_scatter(accumulate ? LZ_ADD : LZ_REPLACE, x, at, s.axes, updates);
}

static lz_value take(lz_call *call) {
  lz_value x = lz_flatten(lz_arg_value(call, 0));
  return lz_take(x, 0, lz_wrap_indices(call, lz_arg_int64_indices(call, 1), lz_count(x)));
}

static lz_value put(lz_call *call) {
  bool accumulate = lz_arg_bool(call, 3);
  lz_value x = arg_updated(call, 0, accumulate), source = lz_flatten(arg_updated(call, 2, accumulate));
  lz_value indices = lz_wrap_indices(call, lz_flatten(lz_arg_int64_indices(call, 1)), lz_count(x));
  if (lz_count(indices) != lz_count(source)) {
    return lz_fail_index(call, "there are %" PRId64 " indices for %" PRId64 " values", lz_count(indices),
                         lz_count(source));
  }
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  return lz_reshape(lz_put(accumulate ? LZ_ADD : LZ_REPLACE, lz_flatten(x), 0, indices, source),
                    lz_shape_of(x));
}

// Argument 1, broadcast together with argument 0.
static lz_value arg_mask(lz_call *call) {
  lz_value mask = lz_arg_value(call, 1);
  lz_shape given = lz_arg_shape(call, 0), shape = lz_shape_of(mask);
  if (!lz_is(mask, LZ_KIND_BOOL)) {
    return lz_fail(call, "the mask must be bool, not %s", lz_dtype_name(lz_dtype_of(mask)));
  }
  if (!lz_shape_broadcast(&shape, given.dims, given.rank)) {
    return lz_fail(call, "a mask of %s does not fit %s", LZ_SHOW(lz_shape_of(mask)), LZ_SHOW(given));
  }
  return lz_broadcast(mask, shape);
}

static lz_value masked_scatter(lz_call *call) {
  lz_value x = lz_arg_value(call, 0), mask = arg_mask(call), source = lz_flatten(arg_updated(call, 2, false));
  if (lz_count(source) < lz_count(mask)) check_true_count(call, mask, LZ_GT, lz_count(source));
  if (lz_count(source) == 0) return lz_broadcast(x, lz_shape_of(mask));
  return lz_select(mask, lz_reshape(lz_take(source, 0, ordinals(mask)), lz_shape_of(mask)), x);
}

static lz_value masked_scatter_backward(lz_call *call) {
  lz_value mask = arg_mask(call), grad = lz_flatten(lz_broadcast(lz_arg_value(call, 0), lz_shape_of(mask)));
  lz_shape shape = lz_arg_ints(call, 2);
  lz_value places = ordinals(mask),
           zeros = lz_zeros(call->graph, call->dtype, LZ_SHAPE(lz_shape_count(shape)));
  places = lz_select(lz_flatten(mask), places, lz_int_like(places, -1));
  return lz_reshape(lz_put(LZ_REPLACE, zeros, 0, places, grad), shape);
}

// The coordinates of the first `size` elements that are not zero.
static lz_value nonzero_static(lz_call *call) {
  lz_value mask = lz_arg_as(call, 0, LZ_BOOL);
  int64_t size = lz_arg_int(call, 1);
  if (size < 0) return lz_fail(call, "size must not be negative, but is %" PRId64, size);
  if (lz_rank(mask) == 0) return lz_zeros(call->graph, LZ_I64, LZ_SHAPE(size, 0));
  lz_value columns[LZ_MAX_RANK], places = ordinals(mask);
  for (int dim = 0; dim < lz_rank(mask); dim++) {
    columns[dim] =
        lz_reshape(lz_iota(call->graph, LZ_I64, lz_shape_of(mask), dim), LZ_SHAPE(lz_count(mask), 1));
  }
  lz_value filled = lz_broadcast(lz_arg_as(call, 2, LZ_I64), LZ_SHAPE(size, lz_rank(mask)));
  places = lz_select(lz_flatten(mask), places, lz_int_like(places, -1));
  return lz_put(LZ_REPLACE, filled, 0, places, lz_concat(columns, lz_rank(mask), 1));
}

// clang-format off
LZ_OP_FAMILY(indexing,
  {"index", "Tensor", index_tensor, LZ_KIND_STORED, LZ_OP_DISJOINT_OUT},
  {"index_put", "default", index_put, LZ_KIND_STORED},
  {"_index_put_impl", "default", index_put, LZ_KIND_STORED},
  {"take", "default", take, LZ_KIND_STORED, LZ_OP_DISJOINT_OUT},
  {"put", "default", put, LZ_KIND_STORED},
  {"nonzero_static", "default", nonzero_static, LZ_KIND_ANY},
  {"masked_scatter", "default", masked_scatter, LZ_KIND_STORED},
  {"masked_scatter_backward", "default", masked_scatter_backward, LZ_KIND_ANY})
// clang-format on
