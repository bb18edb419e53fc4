// Group normalization, from sums over each channel's plane, which suit either order in memory.
#include "ir/arithmetic.h"
#include "ir/expand.h"
#include "ir/planes.h"

static lz_shape grouped_shape(lz_value x, int64_t groups) {
  return LZ_SHAPE(lz_dim(x, 0), groups, lz_dim(x, 1) / groups);
}

// From a sum for each plane of `x` to a mean for each group, as [batch, groups].
static lz_value group_means(lz_value sums, lz_value x, int64_t groups) {
  const int64_t members = lz_dim(x, 1) / groups;
  lz_value totals = lz_sum(lz_reshape(sums, grouped_shape(x, groups)), lz_axis(2));
  return lz_div(totals, lz_const_like(totals, (double)(members * lz_dim(x, 2))));
}

// From [batch, groups] to [batch, channel].
static lz_value for_each_plane(lz_value values, lz_value x) {
  lz_value copies = lz_broadcast_along(values, grouped_shape(x, lz_dim(values, 1)), lz_axes_range(0, 2));
  return lz_reshape(copies, LZ_SHAPE(lz_dim(x, 0), lz_dim(x, 1)));
}

static lz_value over_planes(lz_value values, lz_value x) {
  return lz_broadcast_along(values, lz_shape_of(x), lz_axes_range(0, 2));
}

// Made anew for each use, which is cheaper than keeping it.
static lz_value deviations(lz_value x, lz_value mean) {
  return lz_sub(x, over_planes(for_each_plane(mean, x), x));
}

void lz_expand_group_norm(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const int64_t groups = node->attrs[0];
  lz_value x = lz_flatten_planes(operands[0]), scale = operands[1], bias = operands[2], epsilon = operands[3];
  lz_value guess = group_means(lz_sum(x, lz_axis(2)), x, groups), distance = deviations(x, guess);
  lz_value offset = group_means(lz_sum(distance, lz_axis(2)), x, groups);
  lz_moments moments =
      lz_moments_about(guess, offset, group_means(lz_sum(lz_square(distance), lz_axis(2)), x, groups));
  lz_value inverse_std = lz_rsqrt(lz_add(moments.variance, epsilon));
  lz_value gain = over_planes(lz_mul(for_each_plane(inverse_std, x), scale), x);
  lz_value scaled = lz_mul(deviations(x, moments.mean), gain);
  lz_value y = lz_add(scaled, lz_broadcast_along(bias, lz_shape_of(x), lz_axis(1)));
  out_results[0] = lz_reshape(y, lz_shape_of(operands[0]));
  out_results[1] = moments.mean;
  out_results[2] = inverse_std;
}

// With d = x - mean and g = grad * scale: dx = (g - mean(g) - d * mean(g d) * inverse_std²) * inverse_std.
void lz_expand_group_norm_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value grad = lz_flatten_planes(operands[0]), x = lz_flatten_planes(operands[1]);
  lz_value scale = operands[2], mean = operands[3], inverse_std = operands[4];
  const int64_t groups = lz_dim(mean, 1);
  lz_value plane_inverse_std = for_each_plane(inverse_std, x), sums = lz_sum(grad, lz_axis(2));
  lz_value products = lz_mul(lz_sum(lz_mul(grad, deviations(x, mean)), lz_axis(2)), plane_inverse_std);
  lz_value shift = lz_mul(group_means(lz_mul(sums, scale), x, groups), inverse_std);
  lz_value stretch =
      lz_mul(lz_mul(group_means(lz_mul(products, scale), x, groups), inverse_std), inverse_std);
  lz_value of_grad = over_planes(lz_mul(scale, plane_inverse_std), x);
  lz_value of_one = over_planes(for_each_plane(shift, x), x);
  lz_value projected = lz_mul(deviations(x, mean), over_planes(for_each_plane(stretch, x), x));
  lz_value x_grad = lz_sub(lz_sub(lz_mul(grad, of_grad), of_one), projected);
  out_results[0] = lz_reshape(x_grad, lz_shape_of(node->results));
  out_results[1] = lz_sum(products, lz_axis(0));
  out_results[2] = lz_sum(sums, lz_axis(0));
}
