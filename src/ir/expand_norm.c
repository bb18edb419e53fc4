// Batch and layer normalization. They are one formula, and differ in what the statistics are taken over.
// Both have their scale and bias along dimension 1.
#include "ir/expand.h"

static lz_axes other_axes(lz_value x, lz_axes axes) { return lz_axes_range(0, lz_rank(x)) & ~axes; }

static lz_value spread(lz_value vector, lz_value x, int dim) {
  return lz_broadcast_along(vector, lz_shape_of(x), lz_axis(dim));
}

// Leaves one mean for each index along `dim`.
static lz_value mean_along(lz_value x, int dim) { return lz_mean(x, other_axes(x, lz_axis(dim))); }

typedef struct normalized {
  lz_value output, mean, variance, inverse_std;
} normalized;

// The variance takes a second pass, because mean(x^2) - mean(x)^2 cancels badly far from zero.
static normalized normalize(const lz_value *operands, int dim) {
  lz_value x = operands[0], scale = operands[1], bias = operands[2], epsilon = operands[3];
  lz_value guess = mean_along(x, dim), distance = lz_sub(x, spread(guess, x, dim));
  lz_value offset = mean_along(distance, dim);
  lz_moments moments = lz_moments_about(guess, offset, mean_along(lz_mul(distance, distance), dim));
  lz_value centered = lz_sub(x, spread(moments.mean, x, dim));
  lz_value inverse_std = lz_rsqrt(lz_add(moments.variance, epsilon));
  lz_value scaled = lz_mul(lz_mul(centered, spread(inverse_std, x, dim)), spread(scale, x, 1));
  return (normalized){lz_add(scaled, spread(bias, x, 1)), moments.mean, moments.variance, inverse_std};
}

void lz_expand_batch_norm(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  (void)node;
  normalized result = normalize(operands, 1);
  out_results[0] = result.output;
  out_results[1] = result.mean;
  out_results[2] = result.variance;
}

void lz_expand_layer_norm(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  (void)node;
  normalized result = normalize(operands, 0);
  out_results[0] = result.output;
  out_results[1] = result.mean;
  out_results[2] = result.inverse_std;
}

// Writes the gradients of scale and bias, and returns (x - mean) * inverse_std.
static lz_value parameter_grads(const lz_value *operands, int dim, lz_value *out_results) {
  lz_value grad = operands[0], x = operands[1], mean = operands[3], inverse_std = operands[4];
  lz_value unit = lz_mul(lz_sub(x, spread(mean, x, dim)), spread(inverse_std, x, dim));
  out_results[1] = lz_sum(lz_mul(grad, unit), other_axes(x, lz_axis(1)));
  out_results[2] = lz_sum(grad, other_axes(x, lz_axis(1)));
  return unit;
}

// grad - mean(grad) - unit * mean(grad * unit): the output ignores a shift or a stretch of the input.
static lz_value project(lz_value grad, lz_value unit, lz_value mean_grad, lz_value mean_product, int dim) {
  return lz_sub(lz_sub(grad, spread(mean_grad, grad, dim)), lz_mul(unit, spread(mean_product, grad, dim)));
}

void lz_expand_batch_norm_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  (void)node;
  lz_value grad = operands[0], scale = operands[2], inverse_std = operands[4];
  lz_value unit = parameter_grads(operands, 1, out_results);
  lz_shape others = lz_shape_pick(lz_shape_of(grad), other_axes(grad, lz_axis(1)));
  lz_value count = lz_const_like(grad, (double)lz_shape_count(others));
  lz_value projected = project(grad, unit, lz_div(out_results[2], count), lz_div(out_results[1], count), 1);
  out_results[0] = lz_mul(projected, spread(lz_mul(scale, inverse_std), grad, 1));
}

void lz_expand_layer_norm_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  (void)node;
  lz_value scale = operands[2], inverse_std = operands[4];
  lz_value unit = parameter_grads(operands, 0, out_results);
  lz_value grad = lz_mul(operands[0], spread(scale, unit, 1));
  lz_value projected = project(grad, unit, mean_along(grad, 0), mean_along(lz_mul(grad, unit), 0), 0);
  out_results[0] = lz_mul(projected, spread(inverse_std, grad, 0));
}
