// Pooling to a given output size, with windows that are spread evenly (adaptive) or at random (fractional).
#include <inttypes.h>

#include "ir/composite.h"
#include "ir/planes.h"
#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/layer.h"
#include "ops/resample.h"

// The shape of `x` with the output_size at argument `index`.
static lz_shape output_shape(lz_call *call, lz_value x, int index) {
  int rank = lz_spatial_rank(call);
  if (lz_arg_at(call, index)->count != rank) lz_fail(call, "output_size needs %d entries", rank);
  lz_shape plane = lz_arg_spatial(call, index, rank, 0, "output_size");
  if (lz_shape_count(plane) == 0) lz_decline(call, "an empty output size");
  return lz_shape_join(LZ_SHAPE(lz_dim(x, 0), lz_dim(x, 1)), plane);
}

// The gradient at argument 0, wide, which must have the batch and the channels of `input`.
static lz_value grad_arg(lz_call *call, lz_shape input) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_value grad = lz_arg_batched(call, 0, lz_wide_dtype(call));
  if (lz_dim(grad, 0) == input.dims[0] && lz_dim(grad, 1) == input.dims[1]) return grad;
  return lz_fail(call, "gradient %s does not fit input %s", LZ_SHOW(lz_shape_of(grad)), LZ_SHOW(input));
}

// ---- Adaptive: window i of n reaches from floor(i * length / n) up to ceil((i + 1) * length / n) ----

// All as [windows, taps]. A window that is shorter than the longest has indices past its end.
typedef struct windows {
  lz_value indices, start, end;
} windows;

static windows adaptive_windows(lz_call *call, int64_t length, int64_t count) {
  int64_t longest = (length + count - 1) / count + (length % count != 0 && count % length != 0);
  lz_dtype dtype = lz_index_dtype((length + 1) * count);
  lz_value offset = lz_times(lz_iota(call->graph, dtype, LZ_SHAPE(count, longest), 0), (double)length);
  lz_value start = lz_div(offset, lz_int_like(offset, count));
  lz_value end = lz_div(lz_plus(offset, (double)(length + count - 1)), lz_int_like(offset, count));
  return (windows){lz_add(start, lz_iota(call->graph, dtype, lz_shape_of(start), 1)), start, end};
}

static lz_filter averaging(lz_call *call, int64_t length, int64_t count) {
  windows w = adaptive_windows(call, length, count);
  lz_value sizes = lz_convert(lz_sub(w.end, w.start), lz_wide_dtype(call));
  return (lz_filter){w.indices, lz_reciprocal(sizes), lz_lt(w.indices, w.end)};
}

static lz_value divided(lz_value x, int64_t count) {
  return count == 1 ? x : lz_div(x, lz_const_like(x, (double)count));
}

static lz_value adaptive_avg_pool(lz_call *call) {
  lz_value x = lz_arg_batched(call, 0, lz_wide_dtype(call));
  lz_shape output = output_shape(call, x, 1);
  for (int i = 2; i < output.rank && !lz_failed(call); i++) {
    int64_t length = lz_dim(x, i), count = output.dims[i];
    x = length % count == 0 ? divided(lz_sum_runs(x, i, length / count), length / count)
                            : lz_resample(x, i, averaging(call, length, count));
  }
  return lz_unbatch_like(call, x, 0);
}

static lz_value adaptive_avg_pool_backward(lz_call *call) {
  lz_shape input = lz_shape_of(lz_arg_batched(call, 1, call->dtype));
  lz_value grad = grad_arg(call, input);
  for (int i = 2; i < input.rank && !lz_failed(call); i++) {
    int64_t length = input.dims[i], count = lz_dim(grad, i);
    grad = length % count == 0 ? lz_repeat_each(divided(grad, length / count), i, length / count)
                               : lz_resample_grad(grad, i, averaging(call, length, count), length);
  }
  return lz_return_input_grad(call, grad);
}

static lz_value adaptive_max_pool(lz_call *call) {
  lz_value x = lz_arg_batched(call, 0, call->dtype), taps[LZ_MAX_SPATIAL], maxima, positions;
  lz_shape output = output_shape(call, x, 1);
  if (lz_failed(call)) return NULL;
  for (int i = 2; i < output.rank; i++) {
    windows w = adaptive_windows(call, lz_dim(x, i), output.dims[i]);
    taps[i - 2] = lz_min(w.indices, lz_plus(w.end, -1));
  }
  lz_max_of_windows(x, taps, &maxima, &positions);
  return lz_return_maxima(call, maxima, positions, lz_rank(x) == 4);
}

// The last argument holds the positions of the maxima.
static lz_value max_pool_backward(lz_call *call) {
  int last = call->arg_count - 1;
  lz_shape input = lz_shape_of(lz_arg_batched(call, 1, call->dtype));
  lz_value grad = grad_arg(call, input);
  if (!lz_require_shape(call, last, lz_arg_shape(call, 0), "indices")) return NULL;
  return lz_return_input_grad(call, lz_scatter_to_planes(LZ_ADD, grad, lz_arg_as(call, last, LZ_I64), input));
}

// ---- Fractional: each plane's windows are shifted by its own random number ----

// As [batch, channel, windows], from `samples` of [batch, channel, 1]. The last window starts at `room`.
static lz_value fractional_starts(lz_call *call, lz_value samples, int64_t room, int64_t count) {
  lz_shape shape = LZ_SHAPE(lz_dim(samples, 0), lz_dim(samples, 1), count);
  lz_value window = lz_iota(call->graph, lz_dtype_of(samples), shape, 2);
  double step = count > 1 ? (double)room / (double)(count - 1) : 0;
  lz_value start =
      lz_sub(lz_floor(lz_times(lz_add(window, samples), step)), lz_floor(lz_times(samples, step)));
  return lz_replace_where(lz_equals(window, (double)(count - 1)), (double)room, start);
}

static lz_value fractional_max_pool(lz_call *call) {
  int rank = lz_spatial_rank(call);
  lz_value x = lz_arg_batched(call, 0, call->dtype), samples = lz_arg_value(call, 3);
  lz_shape kernel = lz_arg_spatial(call, 1, rank, 1, "kernel_size"), output = output_shape(call, x, 2);
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(3));
  if (call->dtype != lz_wide_dtype(call)) return lz_decline(call, "windows placed in 16-bit arithmetic");
  if (lz_rank(samples) != 3 || lz_dim(samples, 0) < lz_dim(x, 0) || lz_dim(samples, 1) != lz_dim(x, 1) ||
      lz_dim(samples, 2) != rank) {
    return lz_fail(call, "samples %s do not fit input %s", LZ_SHOW(lz_shape_of(samples)),
                   LZ_SHOW(lz_shape_of(x)));
  }
  if (lz_failed(call)) return NULL;
  lz_shape grid = lz_shape_join(output, kernel);
  lz_dtype dtype = lz_position_dtype(lz_plane_shape(lz_shape_of(x)));
  lz_value positions = lz_const_int(call->graph, dtype, 0), maxima;
  for (int i = 2; i < output.rank; i++) {
    int64_t room = lz_dim(x, i) - kernel.dims[i - 2];
    // PyTorch wants one more element to spare in three dimensions, and orders the samples otherwise.
    if (output.dims[i] > room + (rank == 2)) {
      return lz_fail(call, "input %s has no room for output %s with kernel_size %s", LZ_SHOW(lz_shape_of(x)),
                     LZ_SHOW(output), LZ_SHOW(kernel));
    }
    lz_value sample =
        lz_slice_along(lz_slice_along(samples, 0, 0, lz_dim(x, 0)), 2, rank == 2 ? 3 - i : i - 2, 1);
    lz_value start = lz_convert(fractional_starts(call, sample, room, output.dims[i]), dtype);
    lz_value along = lz_add(lz_broadcast_along(start, grid, lz_axes_range(0, 2) | lz_axis(i)),
                            lz_iota(call->graph, dtype, grid, rank + i));
    positions = lz_add(lz_times(positions, (double)lz_dim(x, i)), along);
  }
  lz_value elements = lz_reshape(lz_take_along(lz_flatten_planes(x), 2, lz_flatten_planes(positions)), grid);
  lz_max_with_positions(elements, positions, lz_axes_range(output.rank, grid.rank), &maxima, &positions);
  return lz_return_maxima(call, maxima, positions, false);
}

LZ_OP_FAMILY(adaptive_pooling,  //
             {"_adaptive_avg_pool2d", "default", adaptive_avg_pool, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"_adaptive_avg_pool3d", "default", adaptive_avg_pool, LZ_KIND_FLOAT},
             {"_adaptive_avg_pool2d_backward", "default", adaptive_avg_pool_backward, LZ_KIND_FLOAT},
             {"_adaptive_avg_pool3d_backward", "default", adaptive_avg_pool_backward, LZ_KIND_FLOAT},
             {"adaptive_max_pool2d", "default", adaptive_max_pool, LZ_KIND_FLOAT},
             {"adaptive_max_pool3d", "default", adaptive_max_pool, LZ_KIND_FLOAT},
             {"adaptive_max_pool2d_backward", "default", max_pool_backward, LZ_KIND_FLOAT},
             {"adaptive_max_pool3d_backward", "default", max_pool_backward, LZ_KIND_FLOAT},
             {"fractional_max_pool2d", "default", fractional_max_pool, LZ_KIND_FLOAT},
             {"fractional_max_pool3d", "default", fractional_max_pool, LZ_KIND_FLOAT},
             {"fractional_max_pool2d_backward", "default", max_pool_backward, LZ_KIND_FLOAT},
             {"fractional_max_pool3d_backward", "default", max_pool_backward, LZ_KIND_FLOAT})
