// Attention with its whole [queries, keys] matrix written out.
#include <math.h>

#include "ir/expand.h"

enum { kQueryDim = 2, kKeyDim = 3 };

static lz_value transposed(lz_value x) { return lz_swap_dims(x, kQueryDim, kKeyDim); }

static lz_value for_each_query(lz_value values, lz_value like) {
  return lz_broadcast_along(values, lz_shape_of(like), lz_axes_range(0, kKeyDim));
}

static lz_value replace(lz_value x, double value, double replacement) {
  return lz_select(lz_eq(x, lz_const_like(x, value)), lz_const_like(x, replacement), x);
}

// From q, k, v, scale and perhaps bias, which are the node's operands from `first` on.
static lz_value scores_of(const lz_node *node, const lz_value *operands, int first) {
  lz_value q = operands[first], k = operands[first + 1], scale = operands[first + 3];
  lz_value scores = lz_mul(lz_matmul(q, transposed(k)), scale);
  if (node->operand_count > first + 4) scores = lz_add(scores, operands[first + 4]);
  const lz_attention_attrs *attrs = lz_node_attrs(node);
  if (!attrs->causal) return scores;
  lz_value query = lz_iota(lz_graph_of(q), LZ_I32, lz_shape_of(scores), kQueryDim);
  lz_value key = lz_iota(lz_graph_of(q), LZ_I32, lz_shape_of(scores), kKeyDim);
  return lz_select(lz_le(key, query), scores, lz_const_like(scores, -INFINITY));
}

void lz_expand_attention(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value scores = scores_of(node, operands, 0), v = operands[2];
  // The replacements are for a query that sees no key.
  lz_value peak = replace(lz_reduce(LZ_MAX, scores, lz_axis(kKeyDim)), -INFINITY, 0);
  lz_value weights = lz_exp(lz_sub(scores, for_each_query(peak, scores)));
  lz_value total = replace(lz_sum(weights, lz_axis(kKeyDim)), 0, 1);
  lz_value mixed = lz_matmul(weights, v);
  out_results[0] = lz_div(mixed, for_each_query(total, mixed));
  out_results[1] = lz_add(peak, lz_log(total));
}

void lz_expand_attention_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value grad = operands[0], output = operands[1], log_sum_exp = operands[2];
  lz_value q = operands[3], k = operands[4], v = operands[5], scale = operands[6];
  lz_value scores = scores_of(node, operands, 3);
  lz_value weights = lz_exp(lz_sub(scores, for_each_query(log_sum_exp, scores)));
  // Softmax's gradient subtracts sum(weights * weights_grad), which equals this smaller sum.
  lz_value expected = for_each_query(lz_sum(lz_mul(grad, output), lz_axis(kKeyDim)), scores);
  lz_value weights_grad = lz_matmul(grad, transposed(v));
  lz_value product_grad = lz_mul(lz_mul(weights, lz_sub(weights_grad, expected)), scale);
  out_results[0] = lz_matmul(product_grad, k);
  out_results[1] = lz_matmul(transposed(product_grad), q);
  out_results[2] = lz_matmul(transposed(weights), grad);
}
