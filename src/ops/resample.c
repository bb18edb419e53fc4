#include "ops/resample.h"

#include "ir/composite.h"
#include "ops/formula.h"
#include "ops/indices.h"

static lz_value indices_of(lz_filter filter) {
  lz_value indices = lz_convert(filter.indices, LZ_I32);
  return filter.used ? lz_select(filter.used, indices, lz_int_like(indices, -1)) : indices;
}

static lz_shape with_length(lz_shape shape, int dim, int64_t length) {
  shape.dims[dim] = length;
  return shape;
}

// Gives each element `count` copies along a new dimension after `dim`.
static lz_value copies(lz_value x, int dim, int64_t count) {
  lz_shape shape = lz_shape_insert(lz_shape_of(x), dim + 1, count);
  return lz_broadcast_along(x, shape, lz_axes_range(0, shape.rank) & ~lz_axis(dim + 1));
}

lz_value lz_resample(lz_value x, int dim, lz_filter filter) {
  if (filter.weights) return lz_resample_taps(x, dim, indices_of(filter), filter.weights);
  return lz_take(x, dim, lz_flatten(filter.indices));
}

lz_value lz_resample_grad(lz_value grad, int dim, lz_filter filter, int64_t length) {
  lz_value weights =
      filter.weights ? filter.weights : lz_broadcast(lz_const_like(grad, 1), lz_shape_of(filter.indices));
  return lz_resample_taps_grad(grad, dim, indices_of(filter), weights,
                               with_length(lz_shape_of(grad), dim, length));
}

lz_value lz_repeat_each(lz_value x, int dim, int64_t times) {
  if (times == 1) return x;
  return lz_reshape(copies(x, dim, times), with_length(lz_shape_of(x), dim, lz_dim(x, dim) * times));
}

lz_value lz_sum_runs(lz_value x, int dim, int64_t run) {
  if (run == 1) return x;
  lz_shape runs = lz_shape_insert(with_length(lz_shape_of(x), dim, lz_dim(x, dim) / run), dim + 1, run);
  return lz_sum(lz_reshape(x, runs), lz_axis(dim + 1));
}
