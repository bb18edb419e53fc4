// Pooling with sliding windows. PyTorch turns one spatial dimension into two before it gets here.
#include "ir/composite.h"
#include "ir/planes.h"
#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/layer.h"

typedef struct geometry {
  lz_pool_attrs attrs;
  lz_shape input, output;  // With a batch dimension.
} geometry;

// In ceiling mode a last window may overhang the padding, as long as it starts before the input ends.
static lz_slide ceiled(lz_slide slide, int64_t length) {
  lz_slide longer = slide;
  longer.pad_high += slide.stride - 1;
  int64_t count = lz_slide_count(longer, length), last_start = (count - 1) * slide.stride - slide.pad_low;
  if (count == lz_slide_count(slide, length) || last_start >= length) return slide;
  longer.pad_high = last_start + (slide.size - 1) * slide.dilation + 1 - length;
  return longer;
}

// The arguments from `first` on are kernel_size, stride, padding, dilation if `dilates`, and ceil_mode.
static geometry geometry_of(lz_call *call, lz_value x, int first, bool dilates) {
  int rank = lz_spatial_rank(call);
  lz_shape kernel = lz_arg_spatial(call, first, rank, 1, "kernel_size");
  lz_shape stride =
      lz_arg_at(call, first + 1)->count ? lz_arg_spatial(call, first + 1, rank, 1, "stride") : kernel;
  lz_shape padding = lz_arg_spatial(call, first + 2, rank, 0, "padding");
  lz_shape dilation = dilates ? lz_arg_spatial(call, first + 3, rank, 1, "dilation") : LZ_SHAPE(1, 1, 1);
  geometry pool = {.input = lz_shape_of(x), .output = lz_shape_of(x)};
  for (int i = 0; i < rank; i++) {
    int64_t length = lz_dim(x, 2 + i);
    lz_slide slide = {kernel.dims[i], stride.dims[i], dilation.dims[i], padding.dims[i], padding.dims[i]};
    if (lz_arg_bool(call, first + 3 + dilates)) slide = ceiled(slide, length);
    pool.attrs.slides[i] = slide;
    pool.output.dims[2 + i] = lz_slide_count(slide, length);
    if (slide.pad_low > slide.size / 2) {
      lz_fail(call, "padding %s is more than half of kernel_size %s", LZ_SHOW(padding), LZ_SHOW(kernel));
    } else if (pool.output.dims[2 + i] < 1) {
      lz_fail(call, "input %s is too small for kernel_size %s", LZ_SHOW(pool.input), LZ_SHOW(kernel));
    } else if (slide.pad_low > 0 && slide.dilation > length) {
      lz_decline(call, "a window that may step over the whole input");
    }
  }
  return pool;
}

// The gradient at argument 0, which must have the shape that pooling gives.
static lz_value grad_arg(lz_call *call, const geometry *pool, lz_dtype dtype) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_value grad = lz_arg_batched(call, 0, dtype);
  if (lz_shape_equal(&grad->type->shape, &pool->output)) return grad;
  return lz_fail(call, "expected a gradient of shape %s, but got %s", LZ_SHOW(pool->output),
                 LZ_SHOW(lz_shape_of(grad)));
}

// ---- Maxima ----

static lz_value max_pool(lz_call *call) {
  lz_value x = lz_arg_batched(call, 0, call->dtype);
  geometry pool = geometry_of(call, x, 1, true);
  lz_value maxima = lz_max_pool(x, &pool.attrs);
  return lz_return_maxima(call, maxima, maxima + 1, true);
}

static lz_value max_pool_backward(lz_call *call) {
  geometry pool = geometry_of(call, lz_arg_batched(call, 1, call->dtype), 2, true);
  lz_value grad = grad_arg(call, &pool, call->dtype), positions = lz_arg_batched(call, 7, LZ_I64);
  return lz_return_input_grad(call, lz_max_pool_grad(grad, positions, pool.input, &pool.attrs));
}

static lz_value max_unpool(lz_call *call) {
  int rank = lz_spatial_rank(call);
  lz_value x = lz_arg_batched(call, 0, call->dtype);
  lz_shape plane = lz_arg_ints(call, 2);
  if (plane.rank != rank) return lz_fail(call, "output_size %s needs %d entries", LZ_SHOW(plane), rank);
  if (lz_arg_dtype(lz_arg_at(call, 1)) != LZ_I64) return lz_fail(call, "indices must be int64");
  lz_require_shape(call, 1, lz_arg_shape(call, 0), "indices");
  if (rank == 3) lz_arg_spatial(call, 3, rank, 1, "stride");
  lz_shape shape =
      lz_shape_join(LZ_SHAPE(lz_dim(x, 0), lz_dim(x, 1)), lz_arg_spatial(call, 2, rank, 0, "output_size"));
  lz_value positions = lz_check_indices(call, lz_arg_value(call, 1), lz_shape_count(plane));
  return lz_unbatch_like(call, lz_scatter_to_planes(LZ_REPLACE, x, positions, shape), 0);
}

// ---- Averages ----

// How many elements each window has along a dimension. It never counts what overhangs the padding.
static lz_value window_sizes(lz_call *call, const geometry *pool, int dim, bool counts_padding) {
  lz_slide slide = pool->attrs.slides[dim - 2];
  int64_t margin = counts_padding ? slide.pad_low : 0;
  lz_value windows = lz_iota(call->graph, LZ_I32, LZ_SHAPE(pool->output.dims[dim]), 0);
  lz_value start = lz_plus(lz_times(windows, (double)slide.stride), (double)-slide.pad_low);
  lz_value end = lz_at_most(lz_plus(start, (double)slide.size), (double)(pool->input.dims[dim] + margin));
  return lz_broadcast_along(lz_sub(end, lz_at_least(start, (double)-margin)), pool->output, lz_axis(dim));
}

// The arguments from `first` on are count_include_pad and divisor_override.
static lz_value divisors(lz_call *call, const geometry *pool, int first) {
  if (!lz_arg_is_none(call, first + 1)) {
    return lz_arg_equals(call, first + 1, 0) ? lz_fail(call, "the divisor is 0")
                                             : lz_arg_wide(call, first + 1);
  }
  bool counts_padding = lz_arg_bool(call, first);
  lz_value count = lz_const_int(call->graph, LZ_I32, 1);
  for (int i = 2; i < pool->input.rank; i++) {
    lz_slide slide = pool->attrs.slides[i - 2];
    bool all_whole = slide.pad_high == (counts_padding ? slide.pad_low : 0);
    count = all_whole ? lz_times(count, (double)slide.size)
                      : lz_mul(count, window_sizes(call, pool, i, counts_padding));
  }
  return lz_convert(count, lz_wide_dtype(call));
}

static lz_value avg_pool(lz_call *call) {
  lz_value x = lz_arg_batched(call, 0, lz_wide_dtype(call));
  geometry pool = geometry_of(call, x, 1, false);
  for (int i = 2; i < lz_rank(x); i++) {
    if (lz_rank(x) == 5 && lz_dim(x, i) < pool.attrs.slides[i - 2].size) {
      return lz_fail(call, "input %s is smaller than the kernel", LZ_SHOW(pool.input));
    }
  }
  return lz_unbatch_like(call, lz_div(lz_sum_pool(x, &pool.attrs), divisors(call, &pool, 5)), 0);
}

static lz_value avg_pool_backward(lz_call *call) {
  geometry pool = geometry_of(call, lz_arg_batched(call, 1, call->dtype), 2, false);
  lz_value shares = lz_div(grad_arg(call, &pool, lz_wide_dtype(call)), divisors(call, &pool, 6));
  return lz_return_input_grad(call, lz_sum_pool_grad(shares, pool.input, &pool.attrs));
}

LZ_OP_FAMILY(pooling,  //
             {"max_pool2d_with_indices", "default", max_pool, LZ_KIND_REAL},
             {"max_pool3d_with_indices", "default", max_pool, LZ_KIND_REAL},
             {"max_pool2d_with_indices_backward", "default", max_pool_backward, LZ_KIND_FLOAT},
             {"max_pool3d_with_indices_backward", "default", max_pool_backward, LZ_KIND_FLOAT},
             {"max_unpool2d", "default", max_unpool, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"max_unpool3d", "default", max_unpool, LZ_KIND_FLOAT},
             {"avg_pool2d", "default", avg_pool, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"avg_pool3d", "default", avg_pool, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"avg_pool2d_backward", "default", avg_pool_backward, LZ_KIND_FLOAT},
             {"avg_pool3d_backward", "default", avg_pool_backward, LZ_KIND_FLOAT})
