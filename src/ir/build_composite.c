#include "ir/composite.h"

lz_value lz_conv(lz_value x, lz_value weight, const lz_conv_attrs *attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_CONV, LZ_OPERANDS(x, weight), LZ_ATTRS(*attrs)});
}

static lz_value add_gradient(lz_prim prim, lz_value a, lz_value b, lz_shape shape, const void *attrs,
                             size_t bytes) {
  lz_type type = lz_type_make(lz_dtype_of(a), shape);
  return lz_graph_add(lz_graph_of(a),
                      &(lz_node_spec){prim, LZ_OPERANDS(a, b), attrs, bytes, LZ_DECLARE(type)});
}

lz_value lz_conv_grad_input(lz_value grad, lz_value weight, lz_shape x_shape, const lz_conv_attrs *attrs) {
  return add_gradient(LZ_CONV_GRAD_INPUT, grad, weight, x_shape, attrs, sizeof(*attrs));
}

lz_value lz_conv_grad_weight(lz_value x, lz_value grad, lz_shape weight_shape, const lz_conv_attrs *attrs) {
  return add_gradient(LZ_CONV_GRAD_WEIGHT, x, grad, weight_shape, attrs, sizeof(*attrs));
}

lz_value lz_max_pool(lz_value x, const lz_pool_attrs *attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_MAX_POOL, &x, 1, LZ_ATTRS(*attrs)});
}

lz_value lz_max_pool_grad(lz_value grad, lz_value positions, lz_shape x_shape, const lz_pool_attrs *attrs) {
  return add_gradient(LZ_MAX_POOL_GRAD, grad, positions, x_shape, attrs, sizeof(*attrs));
}

lz_value lz_sum_pool(lz_value x, const lz_pool_attrs *attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_SUM_POOL, &x, 1, LZ_ATTRS(*attrs)});
}

lz_value lz_sum_pool_grad(lz_value grad, lz_shape x_shape, const lz_pool_attrs *attrs) {
  lz_type type = lz_type_make(lz_dtype_of(grad), x_shape);
  return lz_graph_add(lz_graph_of(grad),
                      &(lz_node_spec){LZ_SUM_POOL_GRAD, &grad, 1, LZ_ATTRS(*attrs), LZ_DECLARE(type)});
}

lz_value lz_resample_taps(lz_value x, int dim, lz_value indices, lz_value weights) {
  int64_t attr = dim;
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_RESAMPLE, LZ_OPERANDS(x, indices, weights), LZ_ATTRS(attr)});
}

lz_value lz_resample_taps_grad(lz_value grad, int dim, lz_value indices, lz_value weights, lz_shape x_shape) {
  int64_t attr = dim;
  lz_type type = lz_type_make(lz_dtype_of(grad), x_shape);
  return lz_graph_add(lz_graph_of(grad),
                      &(lz_node_spec){LZ_RESAMPLE_GRAD, LZ_OPERANDS(grad, indices, weights), LZ_ATTRS(attr),
                                      LZ_DECLARE(type)});
}

lz_value lz_order(lz_value x, lz_order_attrs attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_ORDER, &x, 1, LZ_ATTRS(attrs)});
}

lz_value lz_batch_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_BATCH_NORM, LZ_OPERANDS(x, scale, bias, epsilon)});
}

lz_value lz_batch_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_BATCH_NORM_GRAD, LZ_OPERANDS(grad, x, scale, mean, inverse_std)});
}

lz_value lz_layer_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_LAYER_NORM, LZ_OPERANDS(x, scale, bias, epsilon)});
}

lz_value lz_layer_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_LAYER_NORM_GRAD, LZ_OPERANDS(grad, x, scale, mean, inverse_std)});
}

lz_value lz_attention_node(const lz_attention_operands *in, lz_attention_attrs attrs) {
  const lz_dropout *dropout = &in->dropout;
  lz_value operands[] = {
      in->grad, in->output,           in->log_sum_exp,    in->q,        in->k, in->v, in->scale,
      in->bias, dropout->query_words, dropout->key_words, dropout->rate};
  int count = 0;
  for (int i = 0; i < LZ_COUNT_OF(operands); i++) {
    if (operands[i]) operands[count++] = operands[i];
  }
  return lz_graph_add(lz_graph_of(in->q), &(lz_node_spec){in->grad ? LZ_ATTENTION_GRAD : LZ_ATTENTION,
                                                          operands, count, LZ_ATTRS(attrs)});
}

lz_value lz_attention(lz_value q, lz_value k, lz_value v, lz_value scale, lz_value bias,
                      lz_attention_attrs attrs) {
  return lz_attention_node(&(lz_attention_operands){.q = q, k, v, scale, bias}, attrs);
}

lz_value lz_attention_grad(lz_value grad, lz_value output, lz_value log_sum_exp, lz_value q, lz_value k,
                           lz_value v, lz_value scale, lz_value bias, lz_attention_attrs attrs) {
  return lz_attention_node(&(lz_attention_operands){grad, output, log_sum_exp, q, k, v, scale, bias}, attrs);
}

lz_attention_operands lz_attention_operands_of(const lz_node *node, const lz_value *operands) {
  const lz_value *next = operands, *end = operands + node->operand_count;
  lz_attention_operands in = {0};
  if (node->prim == LZ_ATTENTION_GRAD) {
    in.grad = *next++;
    in.output = *next++;
    in.log_sum_exp = *next++;
  }
  in.q = *next++;
  in.k = *next++;
  in.v = *next++;
  in.scale = *next++;
  if (end - next >= 3) {
    end -= 3;
    in.dropout = (lz_dropout){end[0], end[1], end[2]};
  }
  if (next < end) in.bias = *next;
  return in;
}
