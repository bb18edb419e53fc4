// Places the kernels whose speed is that of memory: reductions, running totals and transposes.
#include "backends/cpu/passes/layers.h"
#include "backends/cpu/passes/strided.h"

enum { SMALL_ARRAY = 4096 };           // Elements below which a fusion reads across a transpose as fast.
enum { LARGE_CAST_BYTES = 32 << 20 };  // From which a reduction is better off converting as it goes.

// One call for each run of adjacent dimensions, from the innermost.
static lz_value reduce_runs(lz_value x, lz_axes axes, bool is_max) {
  for (int end = lz_rank(x); end > 0; end--) {
    if (!lz_axes_has(axes, end - 1) || lz_dim(x, end - 1) == 1) continue;
    int first = end - 1;
    while (first > 0 && (lz_axes_has(axes, first - 1) || lz_dim(x, first - 1) == 1)) first--;
    const lz_reduction params = {lz_count_of_dims(x, 0, first), lz_count_of_dims(x, first, end),
                                 lz_count_of_dims(x, end, lz_rank(x)), is_max};
    const lz_shape shape = lz_shape_collapse(lz_shape_of(x), lz_axes_range(first, end));
    x = lz_place_call(LZ_CALL_REDUCE, &params, &(lz_node_spec){LZ_OPERANDS(x), LZ_RESULTS(LZ_FLOATS(shape))});
  }
  return x;
}

// A transpose is left until the array is small.
static lz_value place_reduce(const lz_node *node, lz_value x) {
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  const bool is_min = attrs->combiner == LZ_MIN, is_max = attrs->combiner == LZ_MAX;
  if ((attrs->combiner != LZ_ADD && !is_min && !is_max) || x->node->prim == LZ_BROADCAST) return NULL;
  lz_shape order = lz_axes_list(lz_axes_range(0, lz_rank(x)));
  if (x->node->prim == LZ_TRANSPOSE) {
    order = lz_shape_from(x->node->attrs, x->node->attr_count);
    x = x->node->operands[0];
  }
  lz_axes axes = 0;
  for (int dim = 0; dim < order.rank; dim++)
    axes |= lz_axes_has((lz_axes)attrs->axes, dim) ? lz_axis((int)order.dims[dim]) : 0;
  x = is_min ? lz_neg(reduce_runs(lz_neg(x), axes, true)) : reduce_runs(x, axes, is_max);
  return lz_reshape(lz_transpose(x, order), lz_shape_of(node->results));
}

// A window that reaches back to the start of one dimension.
static lz_value place_scan(const lz_node *node, lz_value x) {
  const lz_reduce_window_attrs *attrs = lz_node_attrs(node);
  int along = -1;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    const lz_slide slide = attrs->slides[dim];
    if (slide.stride != 1 || slide.dilation != 1 || slide.pad_high || slide.pad_low != slide.size - 1)
      return NULL;
    if (slide.size == 1) continue;
    if (along >= 0 || slide.size != lz_dim(x, dim)) return NULL;
    along = dim;
  }
  if (along < 0 || (attrs->combiner != LZ_ADD && attrs->combiner != LZ_MUL)) return NULL;
  const lz_running params = {lz_count_of_dims(x, 0, along), lz_dim(x, along),
                             lz_count_of_dims(x, along + 1, lz_rank(x)), attrs->combiner == LZ_MUL};
  return lz_place_call(LZ_CALL_SCAN, &params, &(lz_node_spec){LZ_OPERANDS(x), LZ_DECLARE(*x->type)});
}

// `woven` is `loose` with its dimensions in that order. False unless its last is a few strands, and the one
// before runs along them.
static bool describe_weave(lz_value woven, lz_value loose, lz_shape order, lz_interleaving *out) {
  enum { SHORT_STRAND = 8, MOST_LOOPS = LZ_WEAVE_RANK + 2 };
  const lz_strided whole = lz_strided_whole(loose);
  int64_t size[MOST_LOOPS], stride[MOST_LOOPS];  // From the innermost.
  int count = 0;
  for (int dim = order.rank - 1; dim >= 0; dim--) {
    const int64_t step = whole.strides[order.dims[dim]];
    if (lz_dim(woven, dim) == 1) continue;
    if (count == 0 || step != size[count - 1] * stride[count - 1]) {
      if (count == MOST_LOOPS) return false;
      size[count] = 1;
      stride[count++] = step;
    }
    size[count - 1] *= lz_dim(woven, dim);
  }
  if (count < 2 || size[0] > LZ_MOST_STRANDS || stride[1] != 1 || size[1] < SHORT_STRAND) return false;
  *out = (lz_interleaving){.length = size[1], .strands = size[0], .strand_stride = stride[0]};
  for (int i = 2; i < MOST_LOOPS; i++) {
    out->size[MOST_LOOPS - 1 - i] = i < count ? size[i] : 1;
    out->stride[MOST_LOOPS - 1 - i] = i < count ? stride[i] : 0;
  }
  return true;
}

static lz_value place_interleave(const lz_node *node, lz_value x) {
  const lz_shape order = lz_shape_from(node->attrs, node->attr_count);
  lz_interleaving params;
  if (!describe_weave(node->results, x, order, &params)) {
    if (!describe_weave(x, node->results, lz_permutation_inverse(order), &params)) return NULL;
    params.unravels = true;
  }
  return lz_place_call(LZ_CALL_INTERLEAVE, &params,
                       &(lz_node_spec){LZ_OPERANDS(x), LZ_DECLARE(*node->results->type)});
}

// An exchange of two runs of dimensions that end the shape.
static lz_value place_transpose(const lz_node *node, lz_value x) {
  const int rank = lz_rank(x);
  if (lz_count(x) < SMALL_ARRAY || x->node->prim == LZ_BROADCAST) return NULL;
  lz_value interleaved = place_interleave(node, x);
  if (interleaved) return interleaved;
  int first = 0;
  while (first < rank && node->attrs[first] == first) first++;
  if (first == rank) return NULL;
  const int split = (int)node->attrs[first];
  for (int dim = first; dim < rank; dim++) {
    if (node->attrs[dim] != first + (split - first + dim - first) % (rank - first)) return NULL;
  }
  const lz_matrices shape = {lz_count_of_dims(x, 0, first), lz_count_of_dims(x, first, split),
                             lz_count_of_dims(x, split, rank)};
  if (shape.rows == 1 || shape.cols == 1 || shape.rows * shape.cols < 256) return NULL;
  return lz_place_call(LZ_CALL_TRANSPOSE, &shape,
                       &(lz_node_spec){LZ_OPERANDS(x), LZ_DECLARE(*node->results->type)});
}

bool lz_place_memory_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results) {
  if (lz_reduces_a_cast(node, rewriter->uses) && lz_type_bytes(operands[0]->type) >= LARGE_CAST_BYTES)
    return false;
  *out_results = node->prim == LZ_REDUCE          ? place_reduce(node, operands[0])
                 : node->prim == LZ_REDUCE_WINDOW ? place_scan(node, operands[0])
                 : node->prim == LZ_TRANSPOSE     ? place_transpose(node, operands[0])
                                                  : NULL;
  return *out_results != NULL;
}
