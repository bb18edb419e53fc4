#include "backends/xla/passes/cuda.h"
#include "ir/build.h"

enum { kChannelDim = 1 };

static bool was_narrow(lz_value x) {
  return x->node->prim == LZ_CONVERT && lz_is(x->node->operands[0], LZ_KIND_FLOAT) &&
         lz_dtype_bytes(lz_dtype_of(x->node->operands[0])) == 2;
}

static lz_value spread(lz_value vector, lz_value x) {
  return lz_broadcast_along(vector, lz_shape_of(x), lz_axis(kChannelDim));
}

// From the middle of the first image, since borders are often unlike the rest.
static lz_value sample_of_each_channel(lz_value x) {
  lz_bounds bounds[LZ_MAX_RANK] = {{0, 1, 1}, {0, lz_dim(x, kChannelDim), 1}};
  for (int i = kChannelDim + 1; i < lz_rank(x); i++) bounds[i] = (lz_bounds){lz_dim(x, i) / 2, 1, 1};
  return lz_convert(lz_flatten(lz_slice(x->node->operands[0], bounds, NULL)), lz_dtype_of(x));
}

// mean(d^2) - mean(d)^2 cancels unless d is near zero, so d is the distance from one of the values. The sums
// have 13 bits or more to spare, which covers a value some ninety deviations from the mean.
bool lz_cuda_place_batch_norm(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                              lz_value *out_results) {
  (void)rewriter;
  if (node->prim != LZ_BATCH_NORM || !was_narrow(operands[0])) return false;
  lz_value x = operands[0], scale = operands[1], bias = operands[2], epsilon = operands[3];
  lz_axes others = lz_axes_range(0, lz_rank(x)) & ~lz_axis(kChannelDim);
  lz_value sample = sample_of_each_channel(x), distance = lz_sub(x, spread(sample, x));
  lz_value offset = lz_mean(distance, others);
  lz_moments moments = lz_moments_about(sample, offset, lz_mean(lz_mul(distance, distance), others));
  lz_value mean = moments.mean, variance = moments.variance;
  lz_value gain = lz_mul(lz_rsqrt(lz_add(variance, epsilon)), scale);
  out_results[0] = lz_add(lz_mul(lz_sub(x, spread(mean, x)), spread(gain, x)), spread(bias, x));
  out_results[1] = mean;
  out_results[2] = variance;
  return true;
}
