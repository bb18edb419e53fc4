#include "padding/extent.h"

// ---- Extents ----

static lz_extent *extent_of(lz_graph *graph, lz_factor factor) {
  lz_extent *extent = lz_arena_alloc(&graph->arena, sizeof(lz_extent));
  extent->graph = graph;
  extent->size = factor.size;
  extent->capacity = factor.capacity;
  extent->count = 1;
  extent->factors[0] = factor;
  extent->positions = extent->is_true = NULL;
  return extent;
}

lz_extent *lz_extent_fixed(lz_graph *graph, int64_t size) {
  return extent_of(graph, (lz_factor){size, size, .scale = 1});
}

lz_extent *lz_extent_create(int64_t size, int64_t capacity, lz_value length) {
  if (capacity < size) lz_graph_fail(lz_graph_of(length), LZ_INTERNAL, "a dimension outgrew its padding");
  return extent_of(lz_graph_of(length), (lz_factor){size, capacity, length, 1});
}

lz_extent *lz_extent_packed(lz_extent *extent, int64_t capacity) {
  if (lz_extent_is_packed(extent) && capacity == extent->capacity) return extent;
  return lz_extent_create(extent->size, capacity, lz_extent_length(extent));
}

static void append(lz_extent *extent, lz_factor next) {
  lz_factor *last = &extent->factors[extent->count - 1];
  extent->size *= next.size;
  extent->capacity *= next.capacity;
  if (!next.length) {
    *last = (lz_factor){last->size * next.size, last->capacity * next.size, last->length,
                        last->scale * next.size};
  } else if (!last->length && last->size == 1) {
    *last = next;
  } else if (extent->count < LZ_MOST_FACTORS) {
    extent->factors[extent->count++] = next;
  } else {
    lz_graph_fail(extent->graph, LZ_UNIMPLEMENTED, "too many changing dimensions are merged");
  }
}

lz_extent *lz_extent_join(lz_graph *graph, lz_extent *const *parts, int count) {
  lz_extent *joined = lz_extent_fixed(graph, 1);
  for (int i = 0; i < count; i++) {
    for (int j = 0; j < parts[i]->count; j++) append(joined, parts[i]->factors[j]);
  }
  return joined;
}

static bool has_same_sizes(const lz_extent *a, const lz_extent *b) {
  bool same = a->count == b->count;
  for (int i = 0; same && i < a->count; i++) same = a->factors[i].size == b->factors[i].size;
  return same;
}

bool lz_extent_matches(const lz_extent *a, const lz_extent *b) {
  bool same = has_same_sizes(a, b);
  for (int i = 0; same && i < a->count; i++) same = a->factors[i].capacity == b->factors[i].capacity;
  return same;
}

// ---- Positions and places ----

static lz_value number(const lz_extent *extent, lz_dtype dtype, int64_t value) {
  if (extent->capacity >= INT32_MAX / 2)
    lz_graph_fail(extent->graph, LZ_UNIMPLEMENTED, "a changing dimension has 2^30 elements or more");
  return lz_const_int(extent->graph, dtype, value);
}

static lz_value size_of(const lz_extent *extent, int index, lz_dtype dtype) {
  const lz_factor *factor = &extent->factors[index];
  if (!factor->length) return number(extent, dtype, factor->size);
  lz_value length = lz_convert(factor->length, dtype);
  return factor->scale == 1 ? length : lz_mul(length, number(extent, dtype, factor->scale));
}

static lz_value capacity_of(const lz_extent *extent, int index, lz_dtype dtype) {
  return number(extent, dtype, extent->factors[index].capacity);
}

lz_value lz_extent_length(const lz_extent *extent) {
  lz_value length = size_of(extent, 0, LZ_I32);
  for (int i = 1; i < extent->count; i++) length = lz_mul(length, size_of(extent, i, LZ_I32));
  return length;
}

typedef lz_value radix(const lz_extent *extent, int index, lz_dtype dtype);

// The number with the same digits in another mixed radix.
static lz_value change_radix(const lz_extent *extent, lz_value x, radix *from, radix *to) {
  const lz_dtype dtype = lz_dtype_of(x);
  lz_value digits[LZ_MOST_FACTORS];
  for (int i = extent->count - 1; i > 0; i--) {
    digits[i] = lz_rem(x, from(extent, i, dtype));
    x = lz_div(x, from(extent, i, dtype));
  }
  for (int i = 1; i < extent->count; i++) x = lz_add(lz_mul(x, to(extent, i, dtype)), digits[i]);
  return x;
}

lz_value lz_extent_place_of(const lz_extent *extent, lz_value positions) {
  return change_radix(extent, positions, size_of, capacity_of);
}

lz_value lz_extent_position_of(const lz_extent *extent, lz_value places) {
  return change_radix(extent, places, capacity_of, size_of);
}

static lz_value places(const lz_extent *extent) {
  return lz_iota(extent->graph, LZ_I32, LZ_SHAPE(extent->capacity), 0);
}

lz_value lz_extent_positions(lz_extent *extent) {
  if (!extent->positions) extent->positions = lz_extent_position_of(extent, places(extent));
  return extent->positions;
}

lz_value lz_extent_is_true(lz_extent *extent) {
  if (extent->is_true) return extent->is_true;
  lz_value rest = places(extent);
  for (int i = extent->count - 1; i >= 0 && (i == extent->count - 1 || extent->factors[i].length); i--) {
    lz_value digit = i ? lz_rem(rest, capacity_of(extent, i, LZ_I32)) : rest;
    lz_value is_inside = lz_lt(digit, size_of(extent, i, LZ_I32));
    extent->is_true = extent->is_true ? lz_and(extent->is_true, is_inside) : is_inside;
    if (i) rest = lz_div(rest, capacity_of(extent, i, LZ_I32));
  }
  return extent->is_true;
}

// ---- Padded values ----

static lz_value mask_along(lz_value x, int dim, lz_extent *extent) {
  return lz_broadcast_along(lz_extent_is_true(extent), lz_shape_of(x), lz_axis(dim));
}

lz_value lz_padded_mask(const lz_padded *x, lz_axes axes) {
  lz_value mask = NULL;
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    if (!lz_axes_has(axes, dim) || lz_extent_is_fixed(x->extents[dim])) continue;
    lz_value along = mask_along(x->value, dim, x->extents[dim]);
    mask = mask ? lz_and(mask, along) : along;
  }
  return mask;
}

static int64_t count_after(lz_value x, int dim) {
  return lz_shape_count(lz_shape_pick(lz_shape_of(x), ~lz_axes_range(0, dim + 1)));
}

// The same dimension in the operand of a node that keeps zeros, and only casts or moves them; or -1.
static int dim_before(const lz_node *node, int dim) {
  lz_value x = node->results;
  if (node->prim == LZ_CONVERT) return dim;
  if (node->prim == LZ_TRANSPOSE) return (int)node->attrs[dim];
  if (node->prim != LZ_BROADCAST && node->prim != LZ_RESHAPE) return -1;
  lz_value operand = node->operands[0];
  for (int i = 0; i < lz_rank(operand); i++) {
    const bool is_there =
        node->prim == LZ_BROADCAST ? node->attrs[i] == dim : count_after(operand, i) == count_after(x, dim);
    if (is_there && lz_dim(operand, i) == lz_dim(x, dim)) return i;
  }
  return -1;
}

// Zeros go in below the views and casts, which a matmul or a kernel would otherwise no longer absorb.
static lz_value with_zeros(lz_value x, int dim, lz_extent *extent) {
  enum { kMostViews = 12 };
  const lz_node *views[kMostViews];
  int count = 0;
  for (int inner; count < kMostViews && (inner = dim_before(x->node, dim)) >= 0; dim = inner) {
    views[count++] = x->node;
    x = x->node->operands[0];
  }
  x = lz_select(mask_along(x, dim, extent), x, lz_const_like(x, 0));
  while (count--) x = lz_graph_add_like(extent->graph, views[count], &x);
  return x;
}

void lz_padded_fill(lz_padded *x, lz_axes axes, lz_scalar number) {
  if (lz_scalar_to_real(number) != 0) {
    lz_value mask = lz_padded_mask(x, axes);
    if (mask)
      x->value = lz_select(mask, x->value, lz_constant(lz_graph_of(mask), lz_dtype_of(x->value), number));
    return;
  }
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    if (lz_axes_has(axes, dim) && !lz_extent_is_fixed(x->extents[dim]))
      x->value = with_zeros(x->value, dim, x->extents[dim]);
  }
}

void lz_padded_take(lz_padded *x, int dim, lz_value positions, lz_extent *extent) {
  lz_value at = lz_reshape(lz_extent_place_of(x->extents[dim], positions), LZ_SHAPE(extent->capacity, 1));
  x->value = lz_move_dim(lz_gather(x->value, at, lz_axis(dim)), 0, dim);
  x->extents[dim] = extent;
}

// For extents that differ only in their capacities.
static lz_value resized(lz_value x, int dim, const lz_extent *from, const lz_extent *to) {
  lz_shape shape = lz_shape_of(x), split = lz_shape_pick(shape, ~lz_axis(dim));
  for (int i = 0; i < from->count; i++) split = lz_shape_insert(split, dim + i, from->factors[i].capacity);
  x = lz_reshape(x, split);
  if (to->graph->error) return x;
  lz_padding padding[LZ_MAX_RANK] = {0};
  for (int i = 0; i < from->count; i++) padding[dim + i].high = to->factors[i].capacity - split.dims[dim + i];
  shape.dims[dim] = to->capacity;
  return lz_reshape(lz_pad(x, lz_const_like(x, 0), padding), shape);
}

void lz_padded_refit(lz_padded *x, int dim, lz_extent *extent) {
  const lz_extent *from = x->extents[dim];
  if (from == extent || extent->graph->error) return;
  if (!has_same_sizes(from, extent)) {
    lz_padded_take(x, dim, lz_extent_positions(extent), extent);
  } else if (!lz_extent_matches(from, extent)) {
    x->value = resized(x->value, dim, from, extent);
  }
  x->extents[dim] = extent;
}

void lz_padded_pack(lz_padded *x, lz_axes axes) {
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    if (lz_axes_has(axes, dim))
      lz_padded_refit(x, dim, lz_extent_packed(x->extents[dim], x->extents[dim]->capacity));
  }
}
