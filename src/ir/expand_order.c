// The order of a dimension, as a stable sort of its positions.
#include <math.h>

#include "ir/expand.h"

// StableHLO sorts floats in their total order, where the signs of NaN and zero count.
static lz_value as_keys(lz_value x) {
  if (!lz_is(x, LZ_KIND_FLOAT)) return x;
  lz_value zero = lz_const_like(x, 0);
  return lz_select(lz_is_nan(x), lz_const_like(x, NAN), lz_select(lz_eq(x, zero), zero, x));
}

void lz_expand_order(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_order_attrs *attrs = lz_node_attrs(node);
  int dim = (int)attrs->dim;
  lz_value keys = as_keys(operands[0]);
  lz_value positions = lz_iota(lz_graph_of(keys), lz_dtype_of(node->results), lz_shape_of(keys), dim);
  lz_axes mirrored = attrs->descending ? lz_axis(dim) : 0;
  lz_value order = lz_sort(lz_reverse(keys, mirrored), lz_reverse(positions, mirrored), dim) + 1;
  out_results[0] = lz_slice_along(lz_reverse(order, mirrored), dim, 0, attrs->count);
}
