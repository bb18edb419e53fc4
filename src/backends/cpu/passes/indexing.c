// Places the kernels that move elements of any dtype: gathers and scatters along one dimension, the checks of
// their indices, and shifts.
#include "backends/cpu/passes/layers.h"
#include "backends/cpu/passes/strided.h"

static bool is_index(lz_value x) { return lz_dtype_of(x) == LZ_I32 || lz_dtype_of(x) == LZ_I64; }

// Coordinates are narrowed for the sake of accelerators. That changes none that passed its check.
static lz_value unconverted(lz_value x) {
  return x->node->prim == LZ_CONVERT && is_index(x->node->operands[0]) ? x->node->operands[0] : x;
}

typedef struct {
  lz_along params;
  lz_value indices;
  int dim;
} addressing;

// One stride for the dimensions from `first` to `end`. False if they do not step evenly.
static bool join_strides(lz_value x, const lz_strided *view, int first, int end, int64_t *out_stride) {
  int64_t count = 1;
  *out_stride = 0;
  for (int dim = end - 1; dim >= first; count *= lz_dim(x, dim--)) {
    if (lz_dim(x, dim) == 1) continue;
    if (count == 1) *out_stride = view->strides[dim];
    if (view->strides[dim] != count * *out_stride) return false;
  }
  return true;
}

static bool describe_indices(lz_value indices, const lz_strided *view, addressing *a) {
  a->indices = view->base;
  a->params.index_offset = view->offset;
  a->params.count_stride = view->strides[a->dim];
  return join_strides(indices, view, 0, a->dim, &a->params.outer_stride) &&
         join_strides(indices, view, a->dim + 1, lz_rank(indices), &a->params.inner_stride);
}

// An index for each element, as lz_take_along has them: the other coordinates are the element's own.
static bool address_elements(lz_value x, lz_value coordinates, addressing *a) {
  const lz_node *columns = coordinates->node;
  const int rank = lz_rank(x);
  if (columns->prim != LZ_CONCAT || columns->operand_count != rank || lz_rank(coordinates) != rank + 1 ||
      columns->attrs[0] != rank)
    return false;
  const lz_shape shape = lz_shape_pick(lz_shape_of(coordinates), lz_axes_range(0, rank));
  int index_columns = 0;
  for (int dim = 0; dim < rank; dim++) {
    lz_value column = lz_under_reshapes(columns->operands[dim]);
    if (lz_dim(columns->operands[dim], rank) != 1) return false;
    if (column->node->prim == LZ_IOTA && column->node->attrs[0] == dim && shape.dims[dim] == lz_dim(x, dim) &&
        lz_shape_equal(&shape, &column->type->shape)) {
      continue;
    }
    index_columns++;
    a->dim = dim;
  }
  if (index_columns != 1) return false;
  lz_value indices = lz_reshape(unconverted(lz_under_reshapes(columns->operands[a->dim])), shape);
  const lz_strided traced = lz_strided_trace(indices), whole = lz_strided_whole(indices);
  a->params.count = shape.dims[a->dim];
  return describe_indices(indices, &traced, a) || describe_indices(indices, &whole, a);
}

// The node has one axis, and so an index for each slice.
static void address_slices(lz_value coordinates, lz_axes axes, addressing *a) {
  a->dim = (int)lz_axes_list(axes).dims[0];
  a->indices = unconverted(lz_under_reshapes(coordinates));
  a->params.count = lz_count(coordinates);
  a->params.count_stride = 1;
}

static lz_axes axes_of(const lz_node *node) {
  return (lz_axes)((const lz_index_attrs *)lz_node_attrs(node))->axes;
}
static bool takes_slices(const lz_node *node) { return __builtin_popcount(axes_of(node)) == 1; }

static bool address(const lz_node *node, const lz_value *operands, addressing *a) {
  lz_value x = operands[0];
  *a = (addressing){{.bytes = lz_dtype_bytes(lz_dtype_of(x))}};
  if (a->params.bytes > 8 || lz_is(x, LZ_KIND_COMPLEX) || !is_index(operands[1]) ||
      lz_count(operands[1]) == 0)
    return false;
  if (takes_slices(node)) {
    address_slices(operands[1], axes_of(node), a);
  } else if (axes_of(node) != lz_axes_range(0, lz_rank(x)) || !address_elements(x, operands[1], a)) {
    return false;
  }
  a->params.outer = lz_count_of_dims(x, 0, a->dim);
  a->params.length = lz_dim(x, a->dim);
  a->params.inner = lz_count_of_dims(x, a->dim + 1, lz_rank(x));
  a->params.index_bytes = lz_dtype_bytes(lz_dtype_of(a->indices));
  return true;
}

// A node puts the dimensions of its indices first, and the kernel leaves them where they address. This takes
// the kernel's order to the node's.
static lz_shape order_of_slices(const lz_value *operands, int dim) {
  const int added = lz_rank(operands[1]) - 1, rank = lz_rank(operands[0]) - 1 + added;
  LZ_INVARIANT(dim >= 0 && added >= 0 && rank >= 0);
  const lz_axes moved = lz_axes_range(dim, dim + added);
  return lz_shape_join(lz_axes_list(moved), lz_axes_list(lz_axes_range(0, rank) & ~moved));
}

// The plain evaluator reads a view in place, where a kernel needs a copy of it all.
static bool is_large_view(lz_value x, int64_t wanted) {
  return lz_only_rearranges(lz_under_reshapes(x)->node) && lz_count(x) > 2 * wanted;
}

static lz_value place_gather(const lz_node *node, const lz_value *operands) {
  lz_value x = operands[0];
  addressing a;
  if (is_large_view(x, lz_count(node->results)) || !address(node, operands, &a)) return NULL;
  const lz_shape order =
      takes_slices(node) ? order_of_slices(operands, a.dim) : lz_row_major_order(lz_rank(x)).order;
  lz_shape shape = order;
  for (int i = 0; i < order.rank; i++) shape.dims[order.dims[i]] = lz_dim(node->results, i);
  const lz_node_spec spec = {LZ_OPERANDS(x, a.indices), LZ_RESULTS(lz_type_make(lz_dtype_of(x), shape))};
  return lz_transpose(lz_place_call(LZ_CALL_GATHER, &a.params, &spec), order);
}

static lz_value place_scatter(const lz_node *node, const lz_value *operands) {
  const int64_t combiner = ((const lz_index_attrs *)lz_node_attrs(node))->combiner;
  lz_value x = operands[0], updates = operands[2];
  const bool adds = combiner == LZ_ADD && lz_dtype_bytes(lz_dtype_of(x)) >= 4;
  addressing a;
  // The plain evaluator replaces slices as fast, and reads a view of the updates in place.
  if (!(adds || (combiner == LZ_REPLACE && !takes_slices(node))) || !address(node, operands, &a)) return NULL;
  a.params.combiner = !adds                     ? LZ_ALONG_REPLACE
                      : lz_is(x, LZ_KIND_FLOAT) ? LZ_ALONG_ADD_FLOATS
                                                : LZ_ALONG_ADD_INTEGERS;
  if (takes_slices(node))
    updates = lz_transpose(updates, lz_permutation_inverse(order_of_slices(operands, a.dim)));
  return lz_place_call(LZ_CALL_SCATTER, &a.params,
                       &(lz_node_spec){LZ_OPERANDS(x, a.indices, updates), LZ_DECLARE(*x->type)});
}

// any(uint64(indices) >= size)
static lz_value place_check(const lz_node *node, lz_value outside) {
  const lz_node *compare = outside->node;
  if (((const lz_reduce_attrs *)lz_node_attrs(node))->combiner != LZ_OR || lz_rank(node->results) > 0 ||
      compare->prim != LZ_COMPARE || compare->attrs[0] != LZ_GE ||
      lz_dtype_of(compare->operands[0]) != LZ_U64) {
    return NULL;
  }
  lz_value indices = unconverted(compare->operands[0]);
  const lz_node *size = compare->operands[1]->node;
  if (!is_index(indices) || size->prim != LZ_CONSTANT || size->attrs[0] <= 0 || size->attrs[0] > INT32_MAX)
    return NULL;
  // Neither their order nor their copies matter.
  while (lz_only_rearranges(indices->node) && indices->node->prim != LZ_SLICE)
    indices = indices->node->operands[0];
  const lz_index_range params = {lz_count(indices), lz_dtype_bytes(lz_dtype_of(indices)), size->attrs[0]};
  return lz_place_call(LZ_CALL_CHECK_INDICES, &params,
                       &(lz_node_spec){LZ_OPERANDS(indices), LZ_DECLARE(*node->results->type)});
}

bool lz_place_indexing_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                              lz_value *out_results) {
  if (node->operand_count == 0 || lz_count(operands[0]) == 0 || lz_count(node->results) == 0) return false;
  switch (node->prim) {
    case LZ_GATHER: *out_results = place_gather(node, operands); break;
    case LZ_SCATTER: *out_results = place_scatter(node, operands); break;
    case LZ_REDUCE: *out_results = place_check(node, operands[0]); break;
    case LZ_SLICE: *out_results = lz_place_roll(rewriter, node); break;
    case LZ_BORDER:
    case LZ_BORDER_GRAD: *out_results = lz_place_border(rewriter, node, operands[0]); break;
    default: return false;
  }
  return *out_results != NULL;
}
