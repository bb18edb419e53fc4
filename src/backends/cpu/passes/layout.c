// Keeps images channels-last between kernels.
//
// A kernel's result enters the graph through a transpose to PyTorch's order. A node that reads such a
// transpose is rebuilt to read what is under it, and its result is transposed instead. So the transposes sink
// until they cancel against the next kernel's, or meet a node that needs PyTorch's order.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/passes/passes.h"

// Dimension i of the channels-last form is dimension dims[i] of the image.
static lz_shape last_order(int rank) {
  return lz_shape_insert(lz_axes_list(lz_axes_range(0, rank) & ~lz_axis(1)), rank - 1, 1);
}

static int last_dim(int dim, int rank) { return dim == 0 ? 0 : dim == 1 ? rank - 1 : dim - 1; }

static lz_axes last_axes(lz_axes axes, int rank) {
  lz_axes moved = 0;
  for (int dim = 0; dim < rank; dim++) moved |= lz_axes_has(axes, dim) ? lz_axis(last_dim(dim, rank)) : 0;
  return moved;
}

lz_shape lz_channels_last_shape(lz_shape shape) {
  lz_shape moved = shape;
  for (int dim = 0; dim < shape.rank; dim++) moved.dims[last_dim(dim, shape.rank)] = shape.dims[dim];
  return moved;
}

// How many of `axes` lie before `dim`.
static int count_before(lz_axes axes, int dim) { return __builtin_popcount(axes & lz_axes_range(0, dim)); }

// With only `axes` of the image left, where each stands in the channels-last order of those.
static lz_shape places_among(lz_axes axes, int rank) {
  lz_shape places = lz_axes_list(axes);
  for (int i = 0; i < places.rank; i++)
    places.dims[i] = count_before(last_axes(axes, rank), last_dim((int)places.dims[i], rank));
  return places;
}

lz_value lz_channels_last(lz_value x) {
  const int rank = lz_rank(x);
  if (rank < 3) return x;
  if (x->node->prim != LZ_BROADCAST) return lz_transpose(x, last_order(rank));
  // Move the few values, not their copies.
  lz_axes axes = 0;
  for (int i = 0; i < x->node->attr_count; i++) axes |= lz_axis((int)x->node->attrs[i]);
  lz_value few = lz_transpose(x->node->operands[0], lz_permutation_inverse(places_among(axes, rank)));
  return lz_broadcast_along(few, lz_channels_last_shape(lz_shape_of(x)), last_axes(axes, rank));
}

lz_value lz_channels_first(lz_rewriter *rewriter, lz_value x) {
  if (lz_rank(x) < 3) return x;
  lz_image_marks *marks = rewriter->context;
  while (marks->count <= x->id) LZ_PUSH(*marks, false);
  marks->items[x->id] = true;
  return lz_transpose(x, lz_permutation_inverse(last_order(lz_rank(x))));
}

static bool turns_channels_first(lz_value x) {
  if (x->node->prim != LZ_TRANSPOSE) return false;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    if (x->node->attrs[dim] != last_dim(dim, lz_rank(x))) return false;
  }
  return true;
}

bool lz_is_sinking(const lz_rewriter *rewriter, lz_value x) {
  if (!turns_channels_first(x)) return false;
  const lz_image_marks *marks = rewriter->context;
  const int id = x->node->operands[0]->id;
  return id < marks->count && marks->items[id];
}

// The node's attributes for channels-last operands. False if it is not a node that can take them.
static bool move_attrs(const lz_node *node, int rank, int64_t *out_attrs) {
  int header = 0;  // Words before those that come once for each dimension.
  switch (node->prim) {
    case LZ_CONCAT: *out_attrs = last_dim((int)*node->attrs, rank); return true;
    case LZ_REVERSE: *out_attrs = last_axes((lz_axes)*node->attrs, rank); return true;
    case LZ_REDUCE_WINDOW: header = 1; break;
    case LZ_PAD:
    case LZ_SLICE:
    case LZ_SLICE_UPDATE: break;
    default:
      if (!lz_node_has(node, LZ_PRIM_ELEMENTWISE)) return false;
      header = node->attr_count;
  }
  const int64_t each = (node->attr_count - header) / rank;
  for (int i = 0; i < header; i++) out_attrs[i] = node->attrs[i];
  for (int dim = 0; dim < rank; dim++) {
    for (int i = 0; i < each; i++)
      out_attrs[header + last_dim(dim, rank) * each + i] = node->attrs[header + dim * each + i];
  }
  return true;
}

// For nodes whose operands and result all have the image's rank, or none.
static lz_value sink_through(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands) {
  const int rank = lz_rank(node->results);
  int64_t attrs[sizeof(lz_reduce_window_attrs) / sizeof(int64_t)];
  if (rank < 3 || !move_attrs(node, rank, attrs)) return NULL;
  lz_value *moved = lz_alloc((size_t)node->operand_count * sizeof(lz_value));
  for (int i = 0; i < node->operand_count; i++) moved[i] = lz_channels_last(operands[i]);
  const int starts = node->operand_count - rank;  // A slice's run-time starts are its last operands.
  if ((node->prim == LZ_SLICE || node->prim == LZ_SLICE_UPDATE) && starts > 0) {
    for (int dim = 0; dim < rank; dim++) moved[starts + last_dim(dim, rank)] = operands[starts + dim];
  }
  lz_value result =
      lz_graph_add(rewriter->graph, &(lz_node_spec){node->prim, moved, node->operand_count, attrs,
                                                    (size_t)node->attr_count * sizeof(int64_t)});
  free((void *)moved);
  return lz_channels_first(rewriter, result);
}

static lz_value sink_reduce(lz_rewriter *rewriter, const lz_node *node, lz_value x) {
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  const int rank = lz_rank(x);
  const lz_axes axes = (lz_axes)attrs->axes;
  lz_value reduced = lz_reduce((lz_prim)attrs->combiner, lz_channels_last(x), last_axes(axes, rank));
  if (!lz_axes_has(axes, 0) && !lz_axes_has(axes, 1)) return lz_channels_first(rewriter, reduced);
  return lz_transpose(reduced, places_among(lz_axes_range(0, rank) & ~axes, rank));
}

// Only the spatial dimensions may be regrouped.
static lz_value sink_reshape(lz_rewriter *rewriter, lz_value x, lz_shape shape) {
  if (shape.rank < 3 || shape.dims[0] != lz_dim(x, 0) || shape.dims[1] != lz_dim(x, 1)) return NULL;
  return lz_channels_first(rewriter, lz_reshape(lz_channels_last(x), lz_channels_last_shape(shape)));
}

static lz_value sink_broadcast(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands) {
  if (node->attrs[0] != 0 || node->attrs[1] != 1) return NULL;
  return lz_channels_first(rewriter, lz_channels_last(lz_graph_add_like(rewriter->graph, node, operands)));
}

bool lz_sink_layout(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                    lz_value *out_results) {
  bool sinking = false;
  for (int i = 0; i < node->operand_count; i++) sinking = sinking || lz_is_sinking(rewriter, operands[i]);
  lz_value result = NULL;
  if (node->prim == LZ_TRANSPOSE) {
    result = lz_transpose(operands[0], lz_shape_from(node->attrs, node->attr_count));
    // An input that is channels-last already (runtime/images.h).
    if (lz_rank(result) == 4 && operands[0]->node->prim == LZ_INPUT && turns_channels_first(result))
      result = lz_channels_first(rewriter, operands[0]);
  } else if (sinking && node->prim == LZ_REDUCE) {
    result = sink_reduce(rewriter, node, operands[0]);
  } else if (sinking && node->prim == LZ_RESHAPE) {
    result = sink_reshape(rewriter, operands[0], lz_shape_of(node->results));
  } else if (sinking && node->prim == LZ_BROADCAST) {
    result = sink_broadcast(rewriter, node, operands);
  } else if (sinking) {
    result = sink_through(rewriter, node, operands);
  }
  *out_results = result;
  return result != NULL;
}
