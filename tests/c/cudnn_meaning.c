#include "cudnn_meaning.h"

#include <math.h>

#include "check.h"
#include "ir/composite.h"

static lz_value floats(lz_value x) { return lz_convert(x, LZ_F32); }
static lz_value transposed(lz_value x) { return lz_swap_dims(x, 2, 3); }
static lz_value column(lz_value x) { return lz_reshape(x, lz_shape_insert(lz_shape_of(x), 3, 1)); }
static lz_value rounded(lz_value x, lz_dtype dtype) { return floats(lz_convert(x, dtype)); }

static lz_shape in_groups(lz_value x, int64_t groups, int64_t heads) {
  return LZ_SHAPE(lz_dim(x, 0), groups, heads / groups, lz_dim(x, 2), lz_dim(x, 3));
}

static lz_value for_each_head(lz_value x, int64_t heads) {
  lz_value apart =
      lz_broadcast_along(floats(x), in_groups(x, lz_dim(x, 1), heads), lz_axes_range(0, 5) & ~lz_axis(2));
  return lz_reshape(apart, LZ_SHAPE(lz_dim(x, 0), heads, lz_dim(x, 2), lz_dim(x, 3)));
}

static lz_value gradient_of(lz_value x, lz_value by_head) {
  by_head = rounded(by_head, lz_dtype_of(x));
  return lz_convert(lz_sum(lz_reshape(by_head, in_groups(x, lz_dim(x, 1), lz_dim(by_head, 1))), lz_axis(2)),
                    lz_dtype_of(x));
}

// `in` starts with q and k, and has the bias and then the lengths at the places given.
static lz_value scores_of(const lz_cudnn_attention_attrs *attrs, const lz_value *in, int bias_at,
                          int lengths_at) {
  lz_value q = in[0], k = in[1], bias = attrs->has_bias ? in[bias_at] : NULL;
  lz_value scores = lz_matmul(floats(q), transposed(for_each_head(k, lz_dim(q, 1))));
  scores = lz_mul(scores, lz_const_like(scores, attrs->scale));
  if (bias) {
    const int64_t queries = lz_dim(q, 2), keys = lz_dim(k, 2);
    CHECK(lz_dtype_of(bias) == lz_dtype_of(q) && lz_dim(bias, 2) == queries && lz_dim(bias, 3) == keys);
    CHECK(!attrs->is_backward || (queries % 2 == 0 && keys % 2 == 0 && keys % 128 != 64));
    bias = floats(bias);
    // The real kernel may overflow on a bias that is this large.
    lz_value is_safe = lz_le(lz_abs(bias), lz_const_like(bias, 0x1p24));
    scores = lz_add(scores, lz_select(is_safe, bias, lz_const_like(bias, NAN)));
  }
  if (attrs->has_lengths) {
    const lz_shape shape = lz_shape_of(scores);
    CHECK(lz_is_constant(in[lengths_at], (double)lz_dim(q, 2)) && lz_count(in[lengths_at]) == lz_dim(q, 0));
    lz_value counts = lz_broadcast_along(in[lengths_at + 1], shape, lz_axis(0));
    scores = lz_select(lz_lt(lz_iota(lz_graph_of(q), LZ_I32, shape, 3), counts), scores,
                       lz_const_like(scores, -INFINITY));
  }
  return attrs->causal ? lz_hide_later_keys(scores) : scores;
}

static void forward(const lz_cudnn_attention_attrs *attrs, const lz_value *in, lz_value *out_results) {
  const lz_dtype dtype = lz_dtype_of(in[0]);
  lz_value scores = scores_of(attrs, in, 3, 3 + (int)attrs->has_bias);
  lz_value peak = lz_reduce(LZ_MAX, scores, lz_axis(3)), weights = lz_exp(lz_sub(scores, column(peak)));
  lz_value total = lz_sum(weights, lz_axis(3));
  lz_value mixed = lz_matmul(rounded(weights, dtype), for_each_head(in[2], lz_dim(in[0], 1)));
  out_results[0] = lz_convert(lz_div(mixed, column(total)), dtype);
  out_results[1] = lz_add(peak, lz_log(total));
}

static void backward(const lz_cudnn_attention_attrs *attrs, const lz_value *in, lz_value *out_results) {
  lz_value q = in[0], k = in[1], v = in[2], log_sum_exp = in[3], grad = in[4],
           output = in[5 + attrs->has_bias];
  const lz_dtype dtype = lz_dtype_of(q);
  CHECK(lz_type_equal(grad->type, q->type) && lz_type_equal(output->type, q->type));
  lz_value weights = lz_exp(lz_sub(scores_of(attrs, in, 5, 6 + (int)attrs->has_bias), column(log_sum_exp)));
  lz_value expected = column(lz_sum(lz_mul(floats(grad), floats(output)), lz_axis(3)));
  lz_value weights_grad = lz_matmul(floats(grad), transposed(for_each_head(v, lz_dim(q, 1))));
  lz_value scores_grad = lz_mul(weights, lz_sub(weights_grad, expected));
  scores_grad = rounded(lz_mul(scores_grad, lz_const_like(weights, attrs->scale)), dtype);
  out_results[0] = lz_convert(lz_matmul(scores_grad, for_each_head(k, lz_dim(q, 1))), dtype);
  out_results[1] = gradient_of(k, lz_matmul(transposed(scores_grad), floats(q)));
  out_results[2] = gradient_of(v, lz_matmul(transposed(rounded(weights, dtype)), floats(grad)));
}

bool give_cudnn_its_meaning(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results) {
  (void)rewriter;
  for (int i = 0; node->prim == LZ_BARRIER && i < node->result_count; i++) out_results[i] = operands[i];
  if (node->prim != LZ_CUDNN_ATTENTION) return node->prim == LZ_BARRIER;
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
  CHECK(lz_dim(operands[0], 2) > 1 && lz_type_equal(operands[1]->type, operands[2]->type));
  (attrs->is_backward ? backward : forward)(attrs, operands, out_results);
  return true;
}
