// Resampling as a gather and a sum, and its gradient as a scatter. Both put the taps' two dimensions first.
#include "ir/expand.h"

// A weight of 0 would not do for a tap that is left out, because it lets NaN and infinity through.
static lz_value weigh(lz_value taps, lz_value indices, lz_value weights) {
  lz_shape shape = lz_shape_of(taps);
  lz_value is_used =
      lz_broadcast_along(lz_ge(indices, lz_const_like(indices, 0)), shape, lz_axes_range(0, 2));
  return lz_select(is_used, lz_mul(taps, lz_broadcast_along(weights, shape, lz_axes_range(0, 2))),
                   lz_const_like(taps, 0));
}

static lz_value as_coordinates(lz_value indices) {
  return lz_reshape(indices, lz_shape_insert(lz_shape_of(indices), 2, 1));
}

void lz_expand_resample(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  int dim = (int)node->attrs[0];
  lz_value indices = operands[1], taps = lz_gather(operands[0], as_coordinates(indices), lz_axis(dim));
  out_results[0] = lz_move_dim(lz_sum(weigh(taps, indices, operands[2]), lz_axis(1)), 0, dim);
}

void lz_expand_resample_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  int dim = (int)node->attrs[0];
  lz_value grad = lz_move_dim(operands[0], dim, 0), indices = operands[1];
  lz_shape shape = lz_shape_insert(lz_shape_of(grad), 1, lz_dim(indices, 1));
  lz_value copies = lz_broadcast_along(grad, shape, lz_axes_range(0, shape.rank) & ~lz_axis(1));
  lz_value zeros = lz_zeros(lz_graph_of(grad), lz_dtype_of(grad), lz_shape_of(node->results));
  out_results[0] =
      lz_scatter(LZ_ADD, zeros, as_coordinates(indices), lz_axis(dim), weigh(copies, indices, operands[2]));
}
