// Shape rules of the composite primitives.
#include "ir/composite.h"
#include "ir/rules.h"

static bool is_image(lz_value x) { return lz_rank(x) >= 3 && lz_rank(x) <= 2 + LZ_MAX_SPATIAL; }

// The shape of the forward convolution's output.
static bool conv_shape(const lz_node *node, lz_value x, lz_value weight, lz_shape *out_shape) {
  const lz_conv_attrs *attrs = lz_node_attrs(node);
  if (!is_image(x) || lz_rank(weight) != lz_rank(x) || lz_dtype_of(weight) != lz_dtype_of(x)) return false;
  if (attrs->groups < 1 || lz_dim(weight, 0) % attrs->groups) return false;
  *out_shape = lz_shape_of(x);
  out_shape->dims[1] = lz_dim(weight, 0);
  for (int i = 0; i < lz_rank(x) - 2; i++) {
    lz_slide slide = {lz_dim(weight, i + 2), attrs->stride[i], attrs->dilation[i], attrs->padding[i],
                      attrs->padding[i]};
    if (!lz_slide_is_valid(slide)) return false;
    out_shape->dims[i + 2] = lz_slide_count(slide, lz_dim(x, i + 2));
  }
  return lz_dim(x, 1) == lz_dim(weight, 1) * attrs->groups;
}

// An output padding can make room for more positions than the gradient has.
static bool is_conv_grad(const lz_node *node, lz_value grad, lz_value x, lz_value weight) {
  const lz_conv_attrs *attrs = lz_node_attrs(node);
  lz_shape shape;
  if (!conv_shape(node, x, weight, &shape) || lz_dtype_of(grad) != lz_dtype_of(x)) return false;
  for (int i = 2; i < shape.rank; i++) {
    int64_t missing = shape.dims[i] - lz_dim(grad, i);
    if (missing > 0 && missing * attrs->stride[i - 2] < attrs->dilation[i - 2]) shape.dims[i] -= missing;
  }
  return lz_has_shape(grad, shape);
}

void lz_conv_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_conv_attrs)));
  LZ_REQUIRE(node, conv_shape(node, node->operands[0], node->operands[1], &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_conv_grad_input_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_conv_attrs)));
  LZ_REQUIRE(node, is_conv_grad(node, node->operands[0], node->results, node->operands[1]));
}

void lz_conv_grad_weight_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_conv_attrs)));
  LZ_REQUIRE(node, is_conv_grad(node, node->operands[1], node->operands[0], node->results));
}

static bool pooled_shape(const lz_node *node, lz_value x, lz_shape *out_shape) {
  const lz_pool_attrs *attrs = lz_node_attrs(node);
  if (!is_image(x)) return false;
  *out_shape = lz_shape_of(x);
  for (int i = 2; i < out_shape->rank; i++) {
    if (!lz_slide_is_valid(attrs->slides[i - 2])) return false;
    out_shape->dims[i] = lz_slide_count(attrs->slides[i - 2], out_shape->dims[i]);
  }
  return true;
}

void lz_max_pool_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node,
             lz_node_takes(node, 1, sizeof(lz_pool_attrs)) && pooled_shape(node, node->operands[0], &shape));
  lz_node_set_types(
      node, (lz_type[]){lz_type_make(lz_dtype_of(node->operands[0]), shape), lz_type_make(LZ_I64, shape)}, 2);
}

void lz_max_pool_grad_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node,
             lz_node_takes(node, 2, sizeof(lz_pool_attrs)) && pooled_shape(node, node->results, &shape));
  lz_value grad = node->operands[0], positions = node->operands[1];
  LZ_REQUIRE(node, lz_has_shape(grad, shape) && lz_dtype_of(grad) == lz_dtype_of(node->results));
  LZ_REQUIRE(node, lz_has_shape(positions, shape) && lz_dtype_of(positions) == LZ_I64);
}

void lz_sum_pool_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node,
             lz_node_takes(node, 1, sizeof(lz_pool_attrs)) && pooled_shape(node, node->operands[0], &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_sum_pool_grad_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node,
             lz_node_takes(node, 1, sizeof(lz_pool_attrs)) && pooled_shape(node, node->results, &shape));
  lz_value grad = node->operands[0];
  LZ_REQUIRE(node, lz_has_shape(grad, shape) && lz_dtype_of(grad) == lz_dtype_of(node->results));
}

static bool resampled_shape(const lz_node *node, lz_value x, lz_shape *out_shape) {
  if (!lz_node_takes(node, 3, sizeof(int64_t)) || node->attrs[0] < 0 || node->attrs[0] >= lz_rank(x))
    return false;
  lz_value indices = node->operands[1], weights = node->operands[2];
  *out_shape = lz_shape_of(x);
  out_shape->dims[node->attrs[0]] = lz_dim(indices, 0);
  return lz_rank(indices) == 2 && lz_dtype_of(indices) == LZ_I32 &&
         lz_has_shape(weights, lz_shape_of(indices)) && lz_dtype_of(weights) == lz_dtype_of(x);
}

void lz_resample_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, node->operand_count > 0 && resampled_shape(node, node->operands[0], &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_resample_grad_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, resampled_shape(node, node->results, &shape));
  lz_value grad = node->operands[0];
  LZ_REQUIRE(node, lz_has_shape(grad, shape) && lz_dtype_of(grad) == lz_dtype_of(node->results));
}

void lz_order_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_order_attrs)));
  const lz_order_attrs *attrs = lz_node_attrs(node);
  lz_shape shape = lz_shape_of(node->operands[0]);
  LZ_REQUIRE(node, attrs->dim >= 0 && attrs->dim < shape.rank);
  int64_t length = shape.dims[attrs->dim];
  LZ_REQUIRE(node, attrs->count >= 0 && attrs->count <= length);
  shape.dims[attrs->dim] = attrs->count;
  lz_node_set_type(node, lz_index_dtype(length), shape);
}

// Both normalizations scale dimension 1. They differ in the dimension that keeps its own statistics.
static void set_norm_results(lz_node *node, int statistics_dim) {
  lz_value x = node->operands[0];
  lz_shape scales = LZ_SHAPE(lz_dim(x, 1));
  LZ_REQUIRE(node, lz_node_has_one_dtype(node) && lz_rank(node->operands[3]) == 0);
  LZ_REQUIRE(node, lz_has_shape(node->operands[1], scales) && lz_has_shape(node->operands[2], scales));
  lz_type statistics = lz_type_make(lz_dtype_of(x), LZ_SHAPE(lz_dim(x, statistics_dim)));
  lz_node_set_types(node, (lz_type[]){*x->type, statistics, statistics}, 3);
}

static void set_norm_grad_results(lz_node *node, int statistics_dim) {
  lz_value x = node->operands[1], scale = node->operands[2];
  lz_shape statistics = LZ_SHAPE(lz_dim(x, statistics_dim));
  LZ_REQUIRE(node, lz_node_has_one_dtype(node) && lz_has_shape(node->operands[0], lz_shape_of(x)));
  LZ_REQUIRE(node, lz_has_shape(scale, LZ_SHAPE(lz_dim(x, 1))));
  LZ_REQUIRE(node,
             lz_has_shape(node->operands[3], statistics) && lz_has_shape(node->operands[4], statistics));
  lz_node_set_types(node, (lz_type[]){*x->type, *scale->type, *scale->type}, 3);
}

void lz_batch_norm_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 4, 0) && lz_rank(node->operands[0]) >= 2);
  set_norm_results(node, 1);
}

void lz_batch_norm_grad_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 5, 0) && lz_rank(node->operands[0]) >= 2);
  set_norm_grad_results(node, 1);
}

void lz_layer_norm_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 4, 0) && lz_rank(node->operands[0]) == 2);
  set_norm_results(node, 0);
}

void lz_layer_norm_grad_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 5, 0) && lz_rank(node->operands[0]) == 2);
  set_norm_grad_results(node, 0);
}

static bool has_type(lz_value x, lz_dtype dtype, lz_shape shape) {
  return lz_has_shape(x, shape) && lz_dtype_of(x) == dtype;
}

// The output's and the log-sum-exp's types. `first` is where q stands among the operands.
static bool attention_types(const lz_node *node, int first, lz_type *out_types) {
  int optional = node->operand_count - first - 4;  // One for a bias, and three for dropout.
  if (optional < 0 || optional == 2 || optional > 4 ||
      !lz_node_takes(node, node->operand_count, sizeof(lz_attention_attrs)))
    return false;
  lz_attention_operands in = lz_attention_operands_of(node, node->operands);
  lz_dtype dtype = lz_dtype_of(in.q);
  for (int i = 0; i < first + 4 + (in.bias != NULL); i++) {
    if (lz_dtype_of(node->operands[i]) != dtype) return false;
  }
  int64_t batch = lz_dim(in.q, 0), heads = lz_dim(in.q, 1), queries = lz_dim(in.q, 2), keys = lz_dim(in.k, 2);
  if (in.dropout.rate && !(has_type(in.dropout.query_words, LZ_U32, LZ_SHAPE(batch, heads, queries)) &&
                           has_type(in.dropout.key_words, LZ_U32, LZ_SHAPE(batch, heads, keys)) &&
                           has_type(in.dropout.rate, dtype, LZ_SCALAR_SHAPE)))
    return false;
  if (in.bias) {
    lz_shape scores = LZ_SHAPE(batch, heads, queries, keys);
    if (lz_rank(in.bias) != 4) return false;
    for (int i = 0; i < 4; i++) {
      if (lz_dim(in.bias, i) != 1 && lz_dim(in.bias, i) != scores.dims[i]) return false;
    }
  }
  out_types[0] = lz_type_make(dtype, LZ_SHAPE(batch, heads, queries, lz_dim(in.v, 3)));
  out_types[1] = lz_type_make(dtype, LZ_SHAPE(batch, heads, queries));
  return lz_rank(in.q) == 4 && lz_rank(in.scale) == 0 &&
         lz_has_shape(in.k, LZ_SHAPE(batch, heads, keys, lz_dim(in.q, 3))) &&
         lz_has_shape(in.v, LZ_SHAPE(batch, heads, keys, lz_dim(in.v, 3)));
}

void lz_attention_rule(lz_node *node) {
  lz_type types[2];
  LZ_REQUIRE(node, attention_types(node, 0, types));
  lz_node_set_types(node, types, 2);
}

void lz_attention_grad_rule(lz_node *node) {
  lz_type types[2];
  const lz_value *operands = node->operands;
  LZ_REQUIRE(node, attention_types(node, 3, types) && lz_type_equal(operands[0]->type, &types[0]));
  LZ_REQUIRE(node,
             lz_type_equal(operands[1]->type, &types[0]) && lz_type_equal(operands[2]->type, &types[1]));
  lz_node_set_types(node, (lz_type[]){*operands[3]->type, *operands[4]->type, *operands[5]->type}, 3);
}
