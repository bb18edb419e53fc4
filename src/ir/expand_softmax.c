// Softmax and its logarithm, and their gradients.
#include <math.h>

#include "ir/arithmetic.h"
#include "ir/expand.h"
#include "ir/layers.h"

static lz_value across(lz_prim combiner, lz_value x, const lz_softmax_attrs *attrs) {
  const lz_axes axis = lz_axis((int)attrs->dim);
  return lz_keep_dims(lz_reduce(combiner, x, axis), lz_shape_of(x), axis);
}

void lz_expand_softmax(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_softmax_attrs *attrs = lz_node_attrs(node);
  lz_value peak = across(LZ_MAX, operands[0], attrs), shifted = lz_sub(operands[0], peak);
  lz_value exps = lz_exp(shifted), total = across(LZ_ADD, exps, attrs);
  lz_value y = attrs->is_log ? lz_sub(shifted, lz_log(total)) : lz_div(exps, total);
  *out_results = attrs->is_safe ? lz_replace_where(lz_equals(peak, -INFINITY), 0, y) : y;
}

void lz_expand_softmax_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_softmax_attrs *attrs = lz_node_attrs(node);
  lz_value grad = operands[0], y = operands[1];
  lz_value total = across(LZ_ADD, attrs->is_log ? grad : lz_mul(grad, y), attrs);
  *out_results = attrs->is_log ? lz_sub(grad, lz_mul(lz_exp(y), total)) : lz_mul(y, lz_sub(grad, total));
}
