// Reading and writing along one dimension: single elements (gather, scatter) or whole slices (index_select,
// index_add). The arguments begin (self, dim, index, source).
#include "ops/formula.h"
#include "ops/indices.h"

// Where a call writes, and what.
typedef struct writes {
  lz_value (*put)(lz_prim combiner, lz_value x, int dim, lz_value indices, lz_value updates);
  lz_value x, indices, source;
  int dim;
} writes;

static lz_value with_shape_of_self(lz_call *call, lz_value x) { return lz_reshape(x, lz_arg_shape(call, 0)); }

static lz_value write_all(const writes *w, lz_prim combiner, lz_value x, lz_value values) {
  return w->put(combiner, x, w->dim, w->indices, lz_broadcast(values, lz_shape_of(w->source)));
}

static lz_value combine(lz_call *call, const writes *w, lz_prim combiner) {
  lz_dtype dtype = combiner == LZ_REPLACE ? call->dtype : lz_wide_dtype(call);
  return with_shape_of_self(call,
                            write_all(w, combiner, lz_convert(w->x, dtype), lz_convert(w->source, dtype)));
}

static lz_value floor_divide_by_positive(lz_value a, lz_value b) {
  return lz_sub(lz_div(a, b), lz_convert(lz_lt(lz_rem(a, b), lz_int_like(a, 0)), lz_dtype_of(a)));
}

static lz_value divide_by_counts(const writes *w, lz_value sums, bool include_self) {
  lz_graph *graph = lz_graph_of(sums);
  lz_value one = lz_const_int(graph, LZ_I64, 1);
  lz_value counts = write_all(w, LZ_ADD, lz_zeros(graph, LZ_I64, lz_shape_of(w->x)), one);
  counts = lz_reshape(include_self ? lz_add(counts, one) : lz_max(counts, one), lz_shape_of(sums));
  if (lz_is(sums, LZ_KIND_INEXACT)) return lz_div(sums, lz_convert(counts, lz_dtype_of(sums)));
  return lz_convert(floor_divide_by_positive(lz_convert(sums, LZ_I64), counts), lz_dtype_of(sums));
}

// The arguments go on with the reduction's name and include_self.
static lz_value reduce(lz_call *call, writes w) {
  bool is_mean = lz_arg_is(call, 4, "mean"), include_self = lz_arg_bool(call, 5);
  lz_prim combiner = LZ_ADD;
  lz_scalar identity = lz_scalar_int(0);
  if (lz_arg_is(call, 4, "prod")) {
    combiner = LZ_MUL, identity = lz_scalar_int(1);
  } else if (lz_arg_is(call, 4, "amax") && lz_is(w.x, LZ_KIND_ORDERED)) {
    combiner = LZ_MAX, identity = lz_dtype_lowest(call->dtype);
  } else if (lz_arg_is(call, 4, "amin") && lz_is(w.x, LZ_KIND_ORDERED)) {
    combiner = LZ_MIN, identity = lz_dtype_highest(call->dtype);
  } else if (is_mean ? lz_is(w.x, LZ_KIND_BOOL) : !lz_arg_is(call, 4, "sum")) {
    return lz_decline(call, "this reduction");
  }
  if (!include_self) w.x = write_all(&w, LZ_REPLACE, w.x, lz_constant(call->graph, call->dtype, identity));
  lz_value result = combine(call, &w, combiner);
  return is_mean ? divide_by_counts(&w, result, include_self) : result;
}

static lz_value arg_source(lz_call *call) {
  if (lz_arg_at(call, 3)->kind == LZ_ARG_SCALAR) return lz_arg_fitted(call, 3, call->dtype);
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(3));
  return lz_at_least_1d(lz_arg_promoted(call, 3));
}

// ---- Single elements ----

// Fails unless `indices` has the rank of `x` and is no larger, except along `free_axes`.
static void require_within(lz_call *call, lz_value indices, lz_value x, lz_axes free_axes) {
  bool fits = lz_rank(indices) == lz_rank(x);
  for (int i = 0; i < lz_rank(x); i++)
    fits &= lz_axes_has(free_axes, i) || lz_dim(indices, i) <= lz_dim(x, i);
  if (!fits) {
    lz_fail(call, "an index of %s does not fit %s", LZ_SHOW(lz_shape_of(indices)), LZ_SHOW(lz_shape_of(x)));
  }
}

// An empty index may have any shape and dtype.
static lz_value arg_element_indices(lz_call *call, lz_value x, int dim) {
  if (lz_shape_count(lz_arg_shape(call, 2)) == 0) {
    return lz_zeros(call->graph, LZ_I64, (lz_shape){.rank = lz_rank(x)});
  }
  lz_value indices = lz_at_least_1d(lz_arg_indices(call, 2));
  require_within(call, indices, x, lz_axis(dim));
  if (lz_dim(x, dim) == 0) return lz_fail(call, "cannot index a dimension of size 0");
  return lz_check_indices(call, indices, lz_dim(x, dim));
}

static lz_value gather(lz_call *call) {
  lz_value x = lz_at_least_1d(lz_arg_value(call, 0));
  int dim = lz_arg_dim(call, 1, lz_rank(x));
  return lz_reshape(lz_take_along(x, dim, arg_element_indices(call, x, dim)), lz_arg_shape(call, 2));
}

static writes arg_element_writes(lz_call *call) {
  writes w = {lz_put_along, lz_at_least_1d(lz_arg_value(call, 0)), .source = arg_source(call)};
  w.dim = lz_arg_dim(call, 1, lz_rank(w.x));
  w.indices = arg_element_indices(call, w.x, w.dim);
  if (lz_count(w.indices) == 0) w.source = lz_const_like(w.x, 0);
  if (lz_rank(w.source) > 0) require_within(call, w.indices, w.source, 0);
  for (int i = 0; i < lz_rank(w.source); i++) {
    if (lz_dim(w.source, i) > lz_dim(w.indices, i))
      w.source = lz_slice_along(w.source, i, 0, lz_dim(w.indices, i));
  }
  w.source = lz_broadcast(w.source, lz_shape_of(w.indices));
  return w;
}

static lz_value scatter(lz_call *call) {
  writes w = arg_element_writes(call);
  if (lz_arg_is_none(call, 4)) return combine(call, &w, LZ_REPLACE);
  if (lz_arg_is(call, 4, "add")) return combine(call, &w, LZ_ADD);
  if (lz_arg_is(call, 4, "multiply")) return combine(call, &w, LZ_MUL);
  return lz_fail(call, "reduce must be \"add\" or \"multiply\"");
}

static lz_value scatter_add(lz_call *call) {
  writes w = arg_element_writes(call);
  return combine(call, &w, LZ_ADD);
}

static lz_value scatter_reduce(lz_call *call) { return reduce(call, arg_element_writes(call)); }

// ---- Whole slices ----

static lz_value require_list(lz_call *call, lz_value indices) {
  if (lz_rank(indices) <= 1) return lz_flatten(indices);
  return lz_fail_index(call, "the index must be a vector, but is %s", LZ_SHOW(lz_shape_of(indices)));
}

static lz_value index_select(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  int dim = lz_arg_dim(call, 1, lz_rank(x));
  lz_value indices = require_list(call, lz_arg_indices(call, 2));
  if (lz_count(x) == 0 && lz_dim(x, dim) == 0 && lz_count(indices) > 0) {
    return lz_fail(call, "cannot index a dimension of size 0");
  }
  lz_value slices = lz_take(lz_at_least_1d(x), dim, lz_check_indices(call, indices, lz_dim(x, dim)));
  return lz_rank(x) == 0 ? with_shape_of_self(call, slices) : slices;
}

static writes slice_writes(lz_call *call, lz_value indices, lz_value source, bool wraps) {
  writes w = {lz_put, lz_at_least_1d(lz_arg_value(call, 0))};
  w.dim = lz_arg_dim(call, 1, lz_rank(w.x));
  w.indices =
      (wraps ? lz_wrap_indices : lz_check_indices)(call, require_list(call, indices), lz_dim(w.x, w.dim));
  lz_shape shape = lz_shape_of(w.x);
  shape.dims[w.dim] = lz_count(indices);
  if (lz_rank(source) > 0 && !lz_shape_equal(&shape, &source->type->shape)) {
    lz_fail(call, "the source must be %s, but is %s", LZ_SHOW(shape), LZ_SHOW(lz_shape_of(source)));
  }
  w.source = lz_broadcast(source, shape);
  return w;
}

static lz_value index_add(lz_call *call) {
  writes w = slice_writes(call, lz_arg_indices(call, 2), arg_source(call), false);
  w.source = lz_scale_by_arg(call, 4, lz_convert(w.source, lz_wide_dtype(call)));
  return combine(call, &w, LZ_ADD);
}

static lz_value index_copy(lz_call *call) {
  writes w = slice_writes(call, lz_arg_int64_indices(call, 2), arg_source(call), false);
  return combine(call, &w, LZ_REPLACE);
}

static lz_value index_fill(lz_call *call) {
  lz_value value = lz_arg_fitted(call, 3, call->dtype);
  if (lz_rank(value) > 0)
    return lz_fail(call, "the value must be 0-dim, but is %s", LZ_SHOW(lz_shape_of(value)));
  if (lz_arg_dtype(lz_arg_at(call, 2)) != LZ_I64) return lz_fail_index(call, "the index must be int64");
  writes w = slice_writes(call, lz_arg_value(call, 2), value, true);
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  return combine(call, &w, LZ_REPLACE);
}

static lz_value index_reduce(lz_call *call) {
  if (lz_arg_is(call, 4, "sum"))
    return lz_fail(call, "reduce must be \"prod\", \"mean\", \"amax\" or \"amin\"");
  return reduce(call, slice_writes(call, lz_arg_indices(call, 2), arg_source(call), false));
}

// clang-format off
LZ_OP_FAMILY(scatter,
  {"gather", "default", gather, LZ_KIND_STORED, LZ_OP_DISJOINT_OUT},
  {"scatter", "src value reduce value_reduce", scatter, LZ_KIND_STORED},
  {"scatter_add", "default", scatter_add, LZ_KIND_ANY},
  {"scatter_reduce", "two", scatter_reduce, LZ_KIND_ANY},
  {"index_select", "default", index_select, LZ_KIND_STORED, LZ_OP_DISJOINT_OUT},
  {"index_add", "default", index_add, LZ_KIND_ANY},
  {"index_copy", "default", index_copy, LZ_KIND_STORED},
  {"index_fill", "int_Scalar int_Tensor", index_fill, LZ_KIND_STORED},
  {"index_reduce", "default", index_reduce, LZ_KIND_REAL})
// clang-format on
