// Primitives that a tuned kernel wants whole. Each has a plain form (lz_expand), which is what the portable
// target prints and what the kernel is tested against.
//
// Dimensions are in PyTorch's order, whatever the memory format: activations are [batch, channel,
// spatial...] and weights [out, in / groups, spatial...], with one to three spatial dimensions. Operands
// share one dtype, and are in the order of the arguments below.
#ifndef LZ_IR_COMPOSITE_H_
#define LZ_IR_COMPOSITE_H_

#include "ir/build.h"

// All three nodes describe the forward convolution. Entries past the spatial rank are zero.
typedef struct lz_conv_attrs {
  int64_t groups;
  int64_t stride[LZ_MAX_SPATIAL], padding[LZ_MAX_SPATIAL], dilation[LZ_MAX_SPATIAL];
} lz_conv_attrs;

lz_value lz_conv(lz_value x, lz_value weight, const lz_conv_attrs *attrs);
// Also the transposed convolution. Its output padding may make `x_shape` longer than any forward input of
// that output size, by less than the dilation.
lz_value lz_conv_grad_input(lz_value grad, lz_value weight, lz_shape x_shape, const lz_conv_attrs *attrs);
lz_value lz_conv_grad_weight(lz_value x, lz_value grad, lz_shape weight_shape, const lz_conv_attrs *attrs);

// Entries past the spatial rank are zero. Ceiling mode is a larger pad_high.
typedef struct lz_pool_attrs {
  lz_slide slides[LZ_MAX_SPATIAL];
} lz_pool_attrs;

// Two results: the maxima, and their int64 positions in the flattened spatial dimensions. The first of equal
// maxima wins, but the last NaN.
lz_value lz_max_pool(lz_value x, const lz_pool_attrs *attrs);
// Each position must lie in its own window, as those of lz_max_pool do.
lz_value lz_max_pool_grad(lz_value grad, lz_value positions, lz_shape x_shape, const lz_pool_attrs *attrs);

// The sum of each window, without dilation. The padding is zero.
lz_value lz_sum_pool(lz_value x, const lz_pool_attrs *attrs);
lz_value lz_sum_pool_grad(lz_value grad, lz_shape x_shape, const lz_pool_attrs *attrs);

// Along `dim`, result[i] = Σ weights[i][t] * x[indices[i][t]]. The indices are int32, and in range, or else
// -1 for a tap that is left out.
lz_value lz_resample_taps(lz_value x, int dim, lz_value indices, lz_value weights);
lz_value lz_resample_taps_grad(lz_value grad, int dim, lz_value indices, lz_value weights, lz_shape x_shape);

typedef struct lz_order_attrs {
  int64_t dim, count, descending;
} lz_order_attrs;

// The positions of the first `count` elements along `dim`, were it sorted. NaN is the largest value, and
// equal elements keep their order, also when descending.
lz_value lz_order(lz_value x, lz_order_attrs attrs);

// Normalizes each channel of [batch, channel, ...] by the batch's own statistics. `epsilon` has rank 0.
// Three results: the output, and each channel's mean and biased variance.
lz_value lz_batch_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon);
// Three results: the gradients of x, scale and bias. `inverse_std` is 1 / sqrt(variance + epsilon).
lz_value lz_batch_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std);

// Normalizes each row of [rows, width]. Three results: the output, and each row's mean and inverse_std.
lz_value lz_layer_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon);
// Three results: the gradients of x, scale and bias.
lz_value lz_layer_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std);

typedef struct lz_attention_attrs {
  int64_t causal;       // Query i sees keys 0 to i.
  int64_t given_dtype;  // The narrowest that holds q, k, v and the bias exactly.
} lz_attention_attrs;

// Zeroes each weight with probability `rate`, which is below 1, and divides the others by 1 - rate. The words
// are random, one for each query and each key of a head.
typedef struct lz_dropout {
  lz_value query_words, key_words, rate;
} lz_dropout;

// For scores of [batch, heads, queries, keys]. `seed` and `offset` are as for lz_random_bits.
lz_dropout lz_draw_dropout(lz_value seed, lz_value offset, lz_value rate, lz_shape scores);

// In the order of a node's operands, which leave out what is NULL.
typedef struct lz_attention_operands {
  lz_value grad, output, log_sum_exp;  // For the gradient only.
  lz_value q, k, v, scale, bias;
  lz_dropout dropout;
} lz_attention_operands;

// softmax(scale * q k^T + bias) v, for q [batch, heads, queries, width] and k, v [batch, heads, keys, any].
// `scale` has rank 0. `bias` is NULL, or has rank 4 and broadcasts to [batch, heads, queries, keys].
// Two results: the output, and each query's log-sum-exp. Both are 0 for a query that sees no key.
lz_value lz_attention(lz_value q, lz_value k, lz_value v, lz_value scale, lz_value bias,
                      lz_attention_attrs attrs);
// Three results: the gradients of q, k and v.
lz_value lz_attention_grad(lz_value grad, lz_value output, lz_value log_sum_exp, lz_value q, lz_value k,
                           lz_value v, lz_value scale, lz_value bias, lz_attention_attrs attrs);
// The second if it is given a `grad`, and else the first. Dropout leaves the log-sum-exp as it is.
lz_value lz_attention_node(const lz_attention_operands *in, lz_attention_attrs attrs);
// Names the operands of either node, or what they became in another graph.
lz_attention_operands lz_attention_operands_of(const lz_node *node, const lz_value *operands);
// The causal mask: sets them to -inf in [batch, heads, queries, keys].
lz_value lz_hide_later_keys(lz_value scores);
// Which weights it keeps.
lz_value lz_dropout_mask(lz_dropout dropout);
// Which keys are seen, if the bias is a choice between 0 and -inf; otherwise NULL.
lz_value lz_boolean_mask_of(lz_value bias);

#endif  // LZ_IR_COMPOSITE_H_
