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

static lz_value scores_of(const lz_node *node, const lz_attention_operands *in) {
  lz_value scores = lz_mul(lz_matmul(in->q, transposed(in->k)), in->scale);
  if (in->bias) scores = lz_add(scores, in->bias);
  const lz_attention_attrs *attrs = lz_node_attrs(node);
  return attrs->causal ? lz_hide_later_keys(scores) : scores;
}

lz_value lz_hide_later_keys(lz_value scores) {
  lz_value query = lz_iota(lz_graph_of(scores), LZ_I32, lz_shape_of(scores), kQueryDim);
  lz_value key = lz_iota(lz_graph_of(scores), LZ_I32, lz_shape_of(scores), kKeyDim);
  return lz_select(lz_le(key, query), scores, lz_const_like(scores, -INFINITY));
}

lz_value lz_boolean_mask_of(lz_value bias) {
  lz_value choice = bias->node->prim == LZ_RESHAPE ? bias->node->operands[0] : bias;
  const lz_value *options = choice->node->operands;
  if (choice->node->prim != LZ_SELECT || !lz_is_constant(options[1], 0) ||
      !lz_is_constant(options[2], -INFINITY))
    return NULL;
  return lz_reshape(lz_broadcast(options[0], lz_shape_of(choice)), lz_shape_of(bias));
}

// A permutation of the 32-bit words, in which each bit of the result depends on all of `x`.
static lz_value scramble(lz_value x) {
  static const int64_t kOdd[] = {0x85ebca6b, 0xc2b2ae35}, kShifts[] = {16, 13};  // MurmurHash3's.
  for (int i = 0; i < LZ_COUNT_OF(kOdd); i++) {
    x = lz_xor(x, lz_shift_right(x, lz_const_like(x, (double)kShifts[i])));
    x = lz_mul(x, lz_const_int(lz_graph_of(x), LZ_U32, kOdd[i]));
  }
  return x;
}

// XLA writes all of Philox's bits to memory before it uses them, which for a word per weight costs more than
// the attention. So each query and each key of a head draws one word, and a weight scrambles its two. Any
// three weights are then independent.
lz_dropout lz_draw_dropout(lz_value seed, lz_value offset, lz_value rate, lz_shape scores) {
  const int64_t queries = scores.dims[kQueryDim], keys = scores.dims[kKeyDim];
  lz_value words =
      lz_random_bits(seed, offset, LZ_U32, LZ_SHAPE(scores.dims[0], scores.dims[1], queries + keys));
  lz_value query_words = lz_slice_along(words, 2, 0, queries);
  return (lz_dropout){query_words, lz_slice_along(words, 2, queries, keys), rate};
}

lz_value lz_dropout_mask(lz_dropout dropout) {
  const lz_shape scores =
      lz_shape_insert(lz_shape_of(dropout.query_words), kKeyDim, lz_dim(dropout.key_words, 2));
  const lz_axes all = lz_axes_range(0, scores.rank);
  lz_value of_query = lz_broadcast_along(dropout.query_words, scores, all & ~lz_axis(kKeyDim));
  lz_value of_key = lz_broadcast_along(dropout.key_words, scores, all & ~lz_axis(kQueryDim));
  lz_value least = lz_mul(dropout.rate, lz_const_like(dropout.rate, 0x1p32));
  return lz_ge(scramble(lz_xor(of_query, of_key)), lz_convert(least, LZ_U32));
}

// What dropout multiplies each weight by, or NULL.
static lz_value dropout_factors(lz_dropout dropout, lz_value weights) {
  if (!dropout.rate) return NULL;
  lz_value one = lz_const_like(weights, 1);
  return lz_select(lz_dropout_mask(dropout), lz_div(one, lz_sub(one, dropout.rate)),
                   lz_const_like(weights, 0));
}

static lz_value dropped(lz_value x, lz_value factors) { return factors ? lz_mul(x, factors) : x; }

void lz_expand_attention_with(lz_value (*matmul)(lz_value weights, lz_value v), const lz_node *node,
                              const lz_value *operands, lz_value *out_results) {
  const lz_attention_operands in = lz_attention_operands_of(node, operands);
  lz_value scores = scores_of(node, &in);
  // The replacements are for a query that sees no key.
  lz_value peak = replace(lz_reduce(LZ_MAX, scores, lz_axis(kKeyDim)), -INFINITY, 0);
  lz_value weights = lz_exp(lz_sub(scores, for_each_query(peak, scores)));
  lz_value total = replace(lz_sum(weights, lz_axis(kKeyDim)), 0, 1);
  lz_value mixed = matmul(dropped(weights, dropout_factors(in.dropout, weights)), in.v);
  out_results[0] = lz_div(mixed, for_each_query(total, mixed));
  out_results[1] = lz_add(peak, lz_log(total));
}

void lz_expand_attention(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_expand_attention_with(lz_matmul, node, operands, out_results);
}

void lz_expand_attention_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_attention_operands in = lz_attention_operands_of(node, operands);
  lz_value scores = scores_of(node, &in);
  lz_value weights = lz_exp(lz_sub(scores, for_each_query(in.log_sum_exp, scores)));
  lz_value factors = dropout_factors(in.dropout, weights);
  // Softmax's gradient subtracts sum(weights * weights_grad), which equals this smaller sum.
  lz_value expected = for_each_query(lz_sum(lz_mul(in.grad, in.output), lz_axis(kKeyDim)), scores);
  lz_value weights_grad = dropped(lz_matmul(in.grad, transposed(in.v)), factors);
  lz_value product_grad = lz_mul(lz_mul(weights, lz_sub(weights_grad, expected)), in.scale);
  out_results[0] = lz_matmul(product_grad, in.k);
  out_results[1] = lz_matmul(transposed(product_grad), in.q);
  out_results[2] = lz_matmul(transposed(dropped(weights, factors)), in.grad);
}
