// Builders of the primitives that only move elements. They fold chains of their own kind, because every
// read through a view makes such a chain.
#include "ir/build.h"

static lz_value fail_dim(lz_value x, int dim) {
  return lz_graph_fail(lz_graph_of(x), LZ_INVALID_ARGUMENT, "%s has no dimension %d", LZ_SHOW(lz_shape_of(x)),
                       dim);
}

static bool has_dim(lz_value x, int dim) { return dim >= 0 && dim < lz_rank(x); }

// The value of rank 0 that `x` repeats, if it does.
static lz_value repeated_scalar(lz_value x) {
  return x->node->prim == LZ_BROADCAST && lz_rank(x->node->operands[0]) == 0 ? x->node->operands[0] : NULL;
}

static lz_value add_declared(lz_prim prim, lz_value x, lz_dtype dtype, lz_shape shape) {
  lz_type type = lz_type_make(dtype, shape);
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){prim, &x, 1, LZ_DECLARE(type)});
}

lz_value lz_reshape(lz_value x, lz_shape shape) {
  if (lz_shape_equal(&x->type->shape, &shape)) return x;
  if (x->node->prim == LZ_RESHAPE) x = x->node->operands[0];
  if (lz_shape_equal(&x->type->shape, &shape)) return x;
  lz_value scalar = repeated_scalar(x);
  if (scalar && lz_shape_count(shape) == lz_count(x)) return lz_broadcast(scalar, shape);
  return add_declared(LZ_RESHAPE, x, lz_dtype_of(x), shape);
}

static lz_value bitcast_real(lz_value x, lz_dtype dtype) {
  if (lz_dtype_of(x) == dtype) return x;
  int from = lz_dtype_bytes(lz_dtype_of(x)), to = lz_dtype_bytes(dtype);
  if (from == to) return add_declared(LZ_BITCAST, x, dtype, lz_shape_of(x));
  if (from > to) {
    // XLA merges adjacent casts even if they change the size by different factors, and then rejects the
    // result. No such cast gives a row, so a reshape always stays between them.
    lz_value row = lz_reshape(x, LZ_SHAPE(1, lz_count(x)));
    return lz_flatten(add_declared(LZ_BITCAST, row, dtype, LZ_SHAPE(1, lz_count(x), from / to)));
  }
  int64_t count = lz_count(x) / (to / from);
  return add_declared(LZ_BITCAST, lz_reshape(x, LZ_SHAPE(count, to / from)), dtype, LZ_SHAPE(count));
}

// StableHLO casts bits between real numbers only, so bools go through bytes and complex numbers through
// pairs.
lz_value lz_bitcast(lz_value x, lz_dtype dtype) {
  if (lz_dtype_of(x) == dtype) return x;
  lz_value parts = lz_dtype_of(x) == LZ_BOOL ? lz_convert(x, LZ_U8) : x;
  if (lz_is(x, LZ_KIND_COMPLEX)) {
    lz_value column = lz_reshape(x, LZ_SHAPE(lz_count(x), 1));
    parts = lz_concat((lz_value[]){lz_real(column), lz_imag(column)}, 2, 1);
  }
  lz_value cast = bitcast_real(parts, dtype == LZ_BOOL ? LZ_U8 : lz_dtype_real(dtype));
  if (lz_dtype_is(dtype, LZ_KIND_COMPLEX)) {
    lz_value pairs = lz_reshape(cast, LZ_SHAPE(lz_count(cast) / 2, 2));
    cast = lz_complex(lz_slice_along(pairs, 1, 0, 1), lz_slice_along(pairs, 1, 1, 1));
  }
  cast = lz_convert(cast, dtype);
  return lz_dtype_bytes(dtype) == lz_dtype_bytes(lz_dtype_of(x)) ? lz_reshape(cast, lz_shape_of(x))
                                                                 : lz_flatten(cast);
}

static bool is_permutation(const lz_shape *order, int rank) {
  lz_axes seen = 0;
  for (int i = 0; i < order->rank; i++) {
    if (order->dims[i] >= 0 && order->dims[i] < rank) seen |= lz_axis((int)order->dims[i]);
  }
  return order->rank == rank && seen == lz_axes_range(0, rank);
}

lz_value lz_transpose(lz_value x, lz_shape order) {
  if (!is_permutation(&order, lz_rank(x))) {
    return lz_graph_fail(lz_graph_of(x), LZ_INVALID_ARGUMENT, "%s does not permute the dimensions of %s",
                         LZ_SHOW(order), LZ_SHOW(lz_shape_of(x)));
  }
  if (x->node->prim == LZ_TRANSPOSE) {
    for (int i = 0; i < order.rank; i++) order.dims[i] = x->node->attrs[order.dims[i]];
    x = x->node->operands[0];
  }
  lz_shape shape = {order.rank};
  bool is_identity = true;
  for (int i = 0; i < order.rank; i++) {
    shape.dims[i] = lz_dim(x, (int)order.dims[i]);
    is_identity = is_identity && order.dims[i] == i;
  }
  if (is_identity) return x;
  if (repeated_scalar(x)) return lz_broadcast(repeated_scalar(x), shape);
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_TRANSPOSE, &x, 1, order.dims, (size_t)order.rank * sizeof(int64_t)});
}

lz_value lz_swap_dims(lz_value x, int a, int b) {
  if (!has_dim(x, a) || !has_dim(x, b)) return fail_dim(x, has_dim(x, a) ? b : a);
  lz_shape order = lz_axes_list(lz_axes_range(0, lz_rank(x)));
  order.dims[a] = b;
  order.dims[b] = a;
  return lz_transpose(x, order);
}

lz_value lz_move_dim(lz_value x, int from, int to) {
  if (!has_dim(x, from) || !has_dim(x, to)) return fail_dim(x, has_dim(x, from) ? to : from);
  return lz_transpose(x,
                      lz_shape_insert(lz_axes_list(lz_axes_range(0, lz_rank(x)) & ~lz_axis(from)), to, from));
}

lz_shape lz_permutation_inverse(lz_shape order) {
  lz_shape inverse = {order.rank};
  for (int i = 0; i < order.rank; i++) inverse.dims[order.dims[i]] = i;
  return inverse;
}

lz_value lz_broadcast_along(lz_value x, lz_shape shape, lz_axes axes) {
  lz_shape places = lz_axes_list(axes);
  bool fits = places.rank == lz_rank(x) && (shape.rank < 0 || axes >> shape.rank == 0);
  for (int i = 0; fits && shape.rank >= 0 && i < places.rank; i++) {
    fits = lz_dim(x, i) == 1 || lz_dim(x, i) == shape.dims[places.dims[i]];
  }
  if (!fits) {
    return lz_graph_fail(lz_graph_of(x), LZ_INVALID_ARGUMENT, "cannot broadcast %s to %s",
                         LZ_SHOW(lz_shape_of(x)), LZ_SHOW(shape));
  }
  if (lz_shape_equal(&x->type->shape, &shape)) return x;
  if (x->node->prim == LZ_BROADCAST) {
    lz_shape outer = places;
    places.rank = x->node->attr_count;
    for (int i = 0; i < places.rank; i++) places.dims[i] = outer.dims[x->node->attrs[i]];
    x = x->node->operands[0];
  }
  lz_type type = lz_type_make(lz_dtype_of(x), shape);
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_BROADCAST, &x, 1, places.dims, (size_t)places.rank * sizeof(int64_t),
                                      LZ_DECLARE(type)});
}

lz_value lz_broadcast(lz_value x, lz_shape shape) {
  if (lz_shape_equal(&x->type->shape, &shape)) return x;
  int first = (int)lz_max64(shape.rank - lz_rank(x), 0);
  return lz_broadcast_along(x, shape, lz_axes_range(first, first + lz_rank(x)));
}

lz_value lz_reverse(lz_value x, lz_axes axes) {
  int64_t attr = axes;
  return axes ? lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_REVERSE, &x, 1, LZ_ATTRS(attr)}) : x;
}

lz_value lz_concat(const lz_value *parts, int count, int dim) {
  int64_t attr = dim;
  if (count == 1) return parts[0];
  return lz_graph_add(lz_graph_of(parts[0]), &(lz_node_spec){LZ_CONCAT, parts, count, LZ_ATTRS(attr)});
}

// XLA's CPU back end has given wrong values for negative padding, so that becomes a slice.
lz_value lz_pad(lz_value x, lz_value fill, const lz_padding *padding) {
  int rank = lz_rank(x);
  lz_padding added[LZ_MAX_RANK];
  bool adds = false, removes = false;
  for (int i = 0; i < rank; i++) {
    added[i] = (lz_padding){lz_max64(padding[i].low, 0), lz_max64(padding[i].high, 0), padding[i].interior};
    adds = adds || added[i].low || added[i].high || added[i].interior;
    removes = removes || padding[i].low < 0 || padding[i].high < 0;
  }
  if (adds) {
    x = lz_graph_add(lz_graph_of(x),
                     &(lz_node_spec){LZ_PAD, LZ_OPERANDS(x, fill), added, (size_t)rank * sizeof(lz_padding)});
  }
  if (!removes) return x;
  lz_bounds kept[LZ_MAX_RANK];
  for (int i = 0; i < rank; i++) {
    int64_t start = added[i].low - padding[i].low;
    kept[i] = (lz_bounds){start, lz_dim(x, i) - start - (added[i].high - padding[i].high), 1};
  }
  return lz_slice(x, kept, NULL);
}

static lz_value add_slice(lz_value x, lz_value update, const lz_bounds *bounds, const lz_value *starts) {
  lz_value operands[2 + LZ_MAX_RANK] = {x, update};
  int count = update ? 2 : 1;
  for (int i = 0; starts && i < lz_rank(x); i++) operands[count++] = starts[i];
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){update ? LZ_SLICE_UPDATE : LZ_SLICE, operands, count,
                                                      bounds, (size_t)lz_rank(x) * sizeof(lz_bounds)});
}

lz_value lz_slice(lz_value x, const lz_bounds *bounds, const lz_value *starts) {
  return add_slice(x, NULL, bounds, starts);
}

lz_value lz_slice_update(lz_value x, lz_value update, const lz_bounds *bounds, const lz_value *starts) {
  return add_slice(x, update, bounds, starts);
}

// A slice with steps is a fixed one inside a dense one that slides.
typedef struct sliding {
  lz_bounds outer[LZ_MAX_RANK], inner[LZ_MAX_RANK];
  lz_value starts[LZ_MAX_RANK];
  bool has_step;
} sliding;

static sliding split_sliding(lz_value x, const lz_bounds *bounds) {
  sliding parts = {0};
  lz_dtype dtype = lz_index_dtype(lz_count(x));
  for (int i = 0; i < lz_rank(x); i++) {
    parts.outer[i] = (lz_bounds){0, lz_bounds_end(bounds[i]) - bounds[i].start, 1};
    parts.inner[i] = (lz_bounds){0, bounds[i].size, bounds[i].step};
    parts.has_step |= bounds[i].step > 1;
    parts.starts[i] = parts.outer[i].size == lz_dim(x, i)
                          ? lz_const_int(lz_graph_of(x), dtype, 0)
                          : lz_runtime_scalar(lz_graph_of(x), dtype, lz_scalar_int(bounds[i].start));
  }
  return parts;
}

lz_value lz_dynamic_slice(lz_value x, const lz_bounds *bounds) {
  sliding parts = split_sliding(x, bounds);
  lz_value dense = lz_slice(x, parts.outer, parts.starts);
  return parts.has_step ? lz_slice(dense, parts.inner, NULL) : dense;
}

lz_value lz_dynamic_slice_update(lz_value x, lz_value update, const lz_bounds *bounds) {
  sliding parts = split_sliding(x, bounds);
  if (parts.has_step)
    update = lz_slice_update(lz_slice(x, parts.outer, parts.starts), update, parts.inner, NULL);
  return lz_slice_update(x, update, parts.outer, parts.starts);
}

lz_value lz_slice_along(lz_value x, int dim, int64_t start, int64_t size) {
  if (!has_dim(x, dim)) return fail_dim(x, dim);
  if (start == 0 && size == lz_dim(x, dim)) return x;
  lz_bounds bounds[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(x); i++) bounds[i] = (lz_bounds){0, lz_dim(x, i), 1};
  bounds[dim] = (lz_bounds){start, size, 1};
  return lz_slice(x, bounds, NULL);
}

lz_value lz_gather(lz_value x, lz_value coordinates, lz_axes axes) {
  // StableHLO cannot address an empty dimension, even with no coordinates.
  if (lz_count(coordinates) == 0 && lz_rank(coordinates) > 0) {
    lz_shape batch = lz_shape_pick(lz_shape_of(coordinates), ~lz_axis(lz_rank(coordinates) - 1));
    return lz_zeros(lz_graph_of(x), lz_dtype_of(x),
                    lz_shape_join(batch, lz_shape_pick(lz_shape_of(x), ~axes)));
  }
  lz_index_attrs attrs = {axes, LZ_REPLACE};
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_GATHER, LZ_OPERANDS(x, coordinates), LZ_ATTRS(attrs)});
}

lz_value lz_scatter(lz_prim combiner, lz_value x, lz_value coordinates, lz_axes axes, lz_value updates) {
  if (lz_count(x) == 0 || lz_count(coordinates) == 0) return x;
  lz_index_attrs attrs = {axes, combiner};
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_SCATTER, LZ_OPERANDS(x, coordinates, updates), LZ_ATTRS(attrs)});
}

lz_value lz_shard(lz_value x, const lz_sharding *sharding) {
  if (x->node->prim == LZ_SHARD) x = x->node->operands[0];
  int64_t open = 0;
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_SHARD, &x, 1, LZ_ATTRS(open), .sharding = sharding});
}

lz_value lz_split_only(lz_value x, lz_axes axes) {
  int64_t open = axes;
  if (axes == lz_axes_range(0, lz_rank(x))) return x;
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_SHARD, &x, 1, LZ_ATTRS(open)});
}

lz_value lz_barrier(const lz_value *values, int count) {
  lz_graph *graph = lz_graph_of(values[0]);
  lz_type *types = lz_arena_alloc(&graph->arena, (size_t)count * sizeof(lz_type));
  for (int i = 0; i < count; i++) types[i] = *values[i]->type;
  return lz_graph_add(graph, &(lz_node_spec){LZ_BARRIER, values, count, .types = types, .type_count = count});
}
