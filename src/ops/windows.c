// The gradients of views that are windows, and sliding windows laid out as columns.
#include "ops/indices.h"
#include "ops/layer.h"

// Zeros of `shape`, with `grad` at `along` in `dim`.
static lz_value place(lz_value grad, lz_shape shape, int dim, lz_bounds along) {
  lz_bounds bounds[LZ_MAX_RANK];
  for (int i = 0; i < shape.rank; i++) bounds[i] = i == dim ? along : (lz_bounds){0, shape.dims[i], 1};
  lz_value zeros = lz_zeros(lz_graph_of(grad), lz_dtype_of(grad), shape);
  shape.dims[dim] = along.size;
  return lz_slice_update(zeros, lz_broadcast(grad, shape), bounds, NULL);
}

static lz_value select_backward(lz_call *call) {
  lz_shape shape = lz_arg_ints(call, 1);
  if (shape.rank < 1) return lz_decline(call, "no dimensions");
  int dim = lz_arg_dim(call, 2, shape.rank);
  int64_t index = lz_arg_int(call, 3);
  lz_value grad = lz_broadcast(lz_arg_value(call, 0), lz_shape_pick(shape, ~lz_axis(dim)));
  return place(lz_unsqueeze(grad, dim), shape, dim,
               (lz_bounds){index < 0 ? index + shape.dims[dim] : index, 1, 1});
}

static int64_t clamp_bound(int64_t bound, int64_t length) {
  return bound < 0 ? lz_max64(bound + length, 0) : lz_min64(bound, length);
}

static lz_value slice_backward(lz_call *call) {
  lz_shape shape = lz_arg_ints(call, 1);
  int64_t step = lz_arg_int(call, 5);
  if (shape.rank < 1 || step < 1) return lz_decline(call, "an invalid slice");
  int dim = lz_arg_dim(call, 2, shape.rank);
  int64_t start = clamp_bound(lz_arg_int(call, 3), shape.dims[dim]);
  int64_t end = clamp_bound(lz_arg_int(call, 4), shape.dims[dim]);
  int64_t size = end > start ? (end - start - 1) / step + 1 : 0;
  return place(lz_arg_value(call, 0), shape, dim, (lz_bounds){start, size, size > 1 ? step : 1});
}

// [windows, slide.size]: the position of each element of each window, counted from the start of the padding.
static lz_value window_positions(lz_graph *graph, lz_slide slide, int64_t length) {
  lz_shape shape = LZ_SHAPE(lz_slide_count(slide, length), slide.size);
  lz_dtype dtype = lz_index_dtype(length + slide.pad_low + slide.pad_high);
  return lz_add(lz_mul(lz_iota(graph, dtype, shape, 0), lz_const_int(graph, dtype, slide.stride)),
                lz_mul(lz_iota(graph, dtype, shape, 1), lz_const_int(graph, dtype, slide.dilation)));
}

// Replaces `dim` with two: the windows, and their elements.
static lz_value unfold(lz_value x, int dim, lz_slide slide) {
  lz_value padded = lz_pad_along(x, lz_const_like(x, 0), dim, slide.pad_low, slide.pad_high);
  return lz_take(padded, dim, window_positions(lz_graph_of(x), slide, lz_dim(x, dim)));
}

// The reverse, adding where windows overlap.
static lz_value fold(lz_value windows, int dim, lz_slide slide, int64_t length) {
  lz_graph *graph = lz_graph_of(windows);
  lz_shape shape = lz_shape_pick(lz_shape_of(windows), ~lz_axis(dim + 1));
  shape.dims[dim] = length;
  lz_value positions = window_positions(graph, slide, length);
  positions = lz_sub(positions, lz_int_like(positions, slide.pad_low));
  return lz_put(LZ_ADD, lz_zeros(graph, lz_dtype_of(windows), shape), dim, positions, windows);
}

static lz_value unfold_backward(lz_call *call) {
  lz_value grad = lz_arg_wide(call, 0);
  lz_shape shape = lz_arg_ints(call, 1);
  lz_slide slide = {.size = lz_arg_int(call, 3), .stride = lz_arg_int(call, 4), .dilation = 1};
  if (slide.size < 0 || slide.stride < 1 || lz_rank(grad) != shape.rank + 1) {
    return lz_decline(call, "an invalid window");
  }
  if (shape.rank == 0) return lz_sum(grad, lz_axis(0));
  int dim = lz_arg_dim(call, 2, shape.rank);
  return lz_reshape(fold(lz_move_dim(grad, shape.rank, dim + 1), dim, slide, shape.dims[dim]), shape);
}

// The arguments from `first` on are the kernel's size, dilation, padding and stride. Returns the shape
// [kernel height, kernel width, windows down, windows across] for an image of `size`.
static lz_shape arg_slides(lz_call *call, int first, lz_shape size, lz_slide out_slides[2]) {
  lz_shape kernel = lz_arg_spatial(call, first, 2, 1, "kernel_size"), columns = {.rank = 4};
  lz_shape dilation = lz_arg_spatial(call, first + 1, 2, 1, "dilation");
  lz_shape padding = lz_arg_spatial(call, first + 2, 2, 0, "padding");
  lz_shape stride = lz_arg_spatial(call, first + 3, 2, 1, "stride");
  for (int i = 0; i < 2; i++) {
    out_slides[i] =
        (lz_slide){kernel.dims[i], stride.dims[i], dilation.dims[i], padding.dims[i], padding.dims[i]};
    columns.dims[i] = out_slides[i].size;
    columns.dims[2 + i] = lz_slide_count(out_slides[i], size.dims[i]);
    if (columns.dims[2 + i] == 0) lz_fail(call, "the kernel does not fit an image of %s", LZ_SHOW(size));
  }
  return columns;
}

// The batch dimension, if `x` has one before its `rank` others.
static lz_shape batch_of(lz_call *call, lz_value x, int rank) {
  lz_shape shape = lz_shape_of(x);
  bool is_batch = shape.rank == rank + 1;
  if ((!is_batch && shape.rank != rank) || lz_shape_count(lz_shape_collapse(shape, is_batch)) == 0) {
    lz_fail(call, "expected %d dimensions that are not empty, and perhaps a batch, but got %s", rank,
            LZ_SHOW(shape));
  }
  return lz_shape_pick(shape, is_batch);
}

static lz_value im2col(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  lz_slide slides[2];
  lz_shape batch = batch_of(call, x, 3), size = LZ_SHAPE(lz_dim(x, -2), lz_dim(x, -1));
  lz_shape columns = arg_slides(call, 1, size, slides);
  if (lz_failed(call)) return NULL;
  int64_t channels = lz_dim(x, -3);
  lz_value planes = lz_reshape(x, lz_shape_insert(size, 0, lz_shape_count(batch) * channels));
  lz_value windows =
      lz_transpose(unfold(unfold(planes, 2, slides[1]), 1, slides[0]), LZ_SHAPE(0, 2, 4, 1, 3));
  const int64_t *n = columns.dims;
  return lz_reshape(windows, lz_shape_join(batch, LZ_SHAPE(channels * n[0] * n[1], n[2] * n[3])));
}

static lz_value col2im(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0);
  lz_slide slides[2];
  lz_shape batch = batch_of(call, x, 2), size = lz_arg_ints(call, 1);
  if (size.rank != 2)
    return lz_fail(call, "the output size must be a height and a width, not %s", LZ_SHOW(size));
  lz_shape columns = arg_slides(call, 2, size, slides);
  if (lz_failed(call)) return NULL;
  const int64_t *n = columns.dims;
  int64_t channels = lz_dim(x, -2) / (n[0] * n[1]);
  if (channels * n[0] * n[1] != lz_dim(x, -2) || n[2] * n[3] != lz_dim(x, -1)) {
    return lz_fail(call, "%s does not hold %s windows of %s", LZ_SHOW(lz_shape_of(x)),
                   LZ_SHOW(LZ_SHAPE(n[2], n[3])), LZ_SHOW(LZ_SHAPE(n[0], n[1])));
  }
  lz_value windows = lz_reshape(x, lz_shape_insert(columns, 0, lz_shape_count(batch) * channels));
  windows = lz_transpose(windows, LZ_SHAPE(0, 3, 1, 4, 2));
  lz_value planes = fold(fold(windows, 1, slides[0], size.dims[0]), 2, slides[1], size.dims[1]);
  return lz_reshape(planes, lz_shape_join(batch, lz_shape_insert(size, 0, channels)));
}

// clang-format off
LZ_OP_FAMILY(windows,
  {"select_backward", "default", select_backward, LZ_KIND_STORED},
  {"slice_backward", "default", slice_backward, LZ_KIND_STORED},
  {"unfold_backward", "default", unfold_backward, LZ_KIND_ANY},
  {"im2col", "default", im2col, LZ_KIND_INEXACT | LZ_KIND_BOOL},
  {"col2im", "default", col2im, LZ_KIND_INEXACT | LZ_KIND_BOOL})
// clang-format on
