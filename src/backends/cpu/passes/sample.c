// Places the kernel that reads images at the points of a grid.
#include "backends/cpu/passes/layers.h"

// From so many reads for a point, vectors of channels pay for the transposes to and from channels-last.
enum { MANY_READS = 16 };

static lz_sampling sampling_of(const lz_node *node, lz_value x, lz_value grid) {
  const lz_grid_attrs *attrs = lz_node_attrs(node);
  const int rank = lz_rank(x) - 2;
  lz_sampling s = {.rank = rank,
                   .taps = attrs->mode == LZ_GRID_NEAREST  ? 1
                           : attrs->mode == LZ_GRID_LINEAR ? 2
                                                           : 4,
                   .clips = attrs->padding != LZ_GRID_ZEROS,
                   .reflects = attrs->padding == LZ_GRID_REFLECTION,
                   .aligns_corners = attrs->aligns_corners != 0,
                   .batch = lz_dim(x, 0),
                   .channels = lz_dim(x, 1),
                   .points = lz_count_of_dims(grid, 1, 1 + rank)};
  for (int i = 0; i < rank; i++) s.sizes[i] = lz_dim(x, 2 + i);
  return s;
}

static bool prefers_channels_last(const lz_rewriter *rewriter, const lz_sampling *s, lz_value x) {
  const lz_storage_order stored = lz_storage_order_of(rewriter, x);
  const int64_t reads = s->channels * s->taps * s->taps, pixels = lz_count_of_dims(x, 2, lz_rank(x));
  return lz_is_channels_last(&stored) || (reads >= MANY_READS && s->channels >= 8 && 4 * s->points >= pixels);
}

static lz_value image_operand(const lz_sampling *s, lz_value x) {
  return lz_convert(s->is_channels_last ? lz_channels_last(x) : x, LZ_F32);
}

static lz_value place_image(lz_rewriter *rewriter, lz_kernel_call call, const lz_sampling *s, lz_value from,
                            lz_value grid, lz_value like) {
  const lz_shape shape = s->is_channels_last ? lz_channels_last_shape(lz_shape_of(like)) : lz_shape_of(like);
  lz_value y = lz_place_call(call, s, &(lz_node_spec){LZ_OPERANDS(from, grid), LZ_RESULTS(LZ_FLOATS(shape))});
  y = lz_convert(y, lz_dtype_of(like));
  return s->is_channels_last ? lz_channels_first(rewriter, y) : y;
}

bool lz_place_sampling(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                       lz_value *out_results) {
  const bool is_gradient = node->prim == LZ_GRID_SAMPLE_GRAD;
  lz_value x = operands[is_gradient], grid = lz_convert(operands[is_gradient + 1], LZ_F32);
  if (lz_count_of_dims(x, 2, lz_rank(x)) > INT32_MAX) return false;
  lz_sampling s = sampling_of(node, x, grid);
  for (int i = 0; i < s.rank; i++) {
    if (s.sizes[i] > 1 << 24) return false;  // A float must hold each coordinate.
  }
  s.is_channels_last = prefers_channels_last(rewriter, &s, x);
  x = image_operand(&s, x);
  if (!is_gradient) {
    *out_results = place_image(rewriter, LZ_CALL_SAMPLE, &s, x, grid, node->results);
    return true;
  }
  lz_value grad = image_operand(&s, operands[0]);
  out_results[0] = place_image(rewriter, LZ_CALL_SAMPLE_INPUT, &s, grad, grid, node->results);
  if (s.taps == 1) {
    out_results[1] = lz_zeros(rewriter->graph, lz_dtype_of(node->results + 1), lz_shape_of(grid));
    return true;
  }
  lz_value grid_grad = lz_place_call(LZ_CALL_SAMPLE_GRID, &s,
                                     &(lz_node_spec){LZ_OPERANDS(grad, x, grid), LZ_DECLARE(*grid->type)});
  out_results[1] = lz_convert(grid_grad, lz_dtype_of(node->results + 1));
  return true;
}
