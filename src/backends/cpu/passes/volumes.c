// Convolution and max pooling in three spatial dimensions, by the kernels for two. Volumes are channels-last:
// [batch, depth, height, width, channels].
//
// A convolution *unfolds* the depth: each output plane becomes an image, whose channels are those of all the
// input planes under its window. A maximum is taken in each plane, and then across them.
#include "backends/cpu/passes/passes.h"

static lz_value volume(lz_value x) { return lz_convert(lz_channels_last(x), LZ_F32); }

static lz_value call(lz_kernel_call kernel, const void *params, lz_value a, lz_value b, lz_shape shape) {
  return lz_place_call(kernel, params, &(lz_node_spec){LZ_OPERANDS(a, b), LZ_RESULTS(LZ_FLOATS(shape))});
}

static lz_sweep_axis sweep_axis(lz_shape in, lz_shape out, const lz_slide *slides, int axis) {
  const lz_slide *s = &slides[axis];
  return (lz_sweep_axis){in.dims[2 + axis], out.dims[2 + axis], s->size, s->stride, s->pad_low, s->dilation};
}

static lz_value int_like(lz_value x, int64_t value) { return lz_const_int(lz_graph_of(x), LZ_I32, value); }

// ---- Convolution ----

typedef struct {
  lz_shape x;  // In PyTorch's order.
  lz_sweep_axis depth;
  int64_t groups;
} unfolding;

// Copies each plane of `x` to where windows cover it, as [batch, output plane, tap, plane...]; or sums back.
static lz_value spread_planes(const unfolding *u, lz_value x, bool backward) {
  const lz_sweep_axis *depth = &u->depth;
  const int64_t planes = depth->out * depth->taps, batch = u->x.dims[0];
  const lz_resampling params = {batch, depth->in, planes, lz_shape_count(u->x) / batch / depth->in,
                                1,     backward};
  const lz_shape windows = LZ_SHAPE(depth->out, depth->taps);
  lz_value window = lz_iota(lz_graph_of(x), LZ_I32, windows, 0),
           tap = lz_iota(lz_graph_of(x), LZ_I32, windows, 1);
  lz_value start = lz_sub(lz_mul(window, int_like(x, depth->stride)), int_like(x, depth->padding));
  lz_value indices = lz_add(start, lz_mul(tap, int_like(x, depth->dilation)));
  const lz_shape shape = backward ? lz_channels_last_shape(u->x) : LZ_SHAPE(batch * planes * params.inner);
  return lz_place_call(LZ_CALL_RESAMPLE, &params,
                       &(lz_node_spec){LZ_OPERANDS(x, indices, lz_broadcast(lz_const_like(x, 1), windows)),
                                       LZ_RESULTS(LZ_FLOATS(shape))});
}

// Exchanges the middle dimensions of `x`, seen as [outer, first, second, inner].
static lz_value exchange(lz_value x, int64_t first, int64_t second, int64_t inner) {
  return lz_swap_dims(lz_reshape(x, LZ_SHAPE(lz_count(x) / first / second / inner, first, second, inner)), 1,
                      2);
}

static lz_value convolve(const lz_node *node, const lz_value *operands, lz_value x, lz_value filters,
                         lz_value y) {
  const lz_conv_attrs *attrs = lz_node_attrs(node);
  lz_slide slides[LZ_MAX_SPATIAL];
  lz_conv_slides(attrs, filters, slides);
  const lz_shape in = lz_shape_of(x), out = lz_shape_of(y);
  const unfolding u = {in, sweep_axis(in, out, slides, 0), attrs->groups};
  const int64_t taps = u.depth.taps, each = lz_dim(filters, 1), images = in.dims[0] * u.depth.out;
  const lz_conv_params params = {{node->prim == LZ_CONV ? out.dims[1] : taps * in.dims[1]},
                                 {images, sweep_axis(in, out, slides, 1), sweep_axis(in, out, slides, 2)},
                                 taps * in.dims[1],
                                 out.dims[1],
                                 u.groups};
  const int64_t plane_groups = lz_sweep_in_pixels(&params.sweep) * u.groups,
                plane_taps = lz_sweep_taps(&params.sweep);
  if (node->prim == LZ_CONV_GRAD_INPUT) {
    lz_value unfolded = call(LZ_CALL_CONV_INPUT, &params, volume(operands[0]),
                             exchange(lz_convert(operands[1], LZ_F32), each, taps, plane_taps),
                             LZ_SHAPE(images * plane_groups * taps * each));
    return spread_planes(&u, exchange(unfolded, plane_groups, taps, each), true);
  }
  lz_value unfolded = exchange(spread_planes(&u, volume(operands[0]), false), taps, plane_groups, each);
  if (node->prim == LZ_CONV) {
    return call(LZ_CALL_CONV, &params, unfolded,
                exchange(lz_convert(operands[1], LZ_F32), each, taps, plane_taps),
                lz_channels_last_shape(out));
  }
  lz_value grad =
      call(LZ_CALL_CONV_FILTERS, &params, unfolded, volume(operands[1]), LZ_SHAPE(lz_count(filters)));
  return lz_reshape(exchange(grad, taps, each, plane_taps), lz_shape_of(filters));
}

// ---- Max pooling ----

static lz_value pool_with_positions(const lz_pool *pool, lz_value x, lz_shape shape) {
  return lz_place_call(
      LZ_CALL_MAX_POOL, pool,
      &(lz_node_spec){LZ_OPERANDS(x), LZ_RESULTS(LZ_FLOATS(shape), lz_type_make(LZ_I32, shape))});
}

static void pool_maxima(const lz_node *node, lz_value x, lz_value *out_results) {
  const lz_slide *slides = ((const lz_pool_attrs *)lz_node_attrs(node))->slides;
  const lz_shape in = lz_shape_of(x), out = lz_shape_of(node->results), shape = lz_channels_last_shape(out);
  const int64_t channels = in.dims[1], pixels = out.dims[3] * out.dims[4], each_volume = in.dims[2] * pixels;
  const lz_pool within = {
      {in.dims[0] * in.dims[2], sweep_axis(in, out, slides, 1), sweep_axis(in, out, slides, 2)}, channels};
  const lz_pool across = {{in.dims[0], sweep_axis(in, out, slides, 0), {pixels, pixels, 1, 1, 0, 1}},
                          channels};
  lz_value of_planes = pool_with_positions(&within, volume(x), LZ_SHAPE(in.dims[0] * each_volume * channels));
  lz_value maxima = pool_with_positions(&across, of_planes, shape), winner = maxima + 1;
  lz_graph *graph = lz_graph_of(x);
  lz_value pixel = lz_add(lz_mul(lz_iota(graph, LZ_I32, shape, 0), int_like(x, each_volume)), winner);
  lz_value place = lz_add(lz_mul(pixel, int_like(x, channels)), lz_iota(graph, LZ_I32, shape, 4));
  lz_value in_plane = lz_gather(of_planes + 1, lz_reshape(place, lz_shape_insert(shape, 5, 1)), lz_axis(0));
  out_results[0] = maxima;
  out_results[1] =
      lz_add(lz_mul(lz_div(winner, int_like(x, pixels)), int_like(x, in.dims[3] * in.dims[4])), in_plane);
}

// The kernel only follows positions, so a volume is one row to it.
static lz_value route_gradient(const lz_node *node, lz_value grad, lz_value positions) {
  const int64_t planes = lz_dim(grad, 0) * lz_dim(grad, 1);
  const lz_pool pool = {
      {lz_dim(grad, 0), {1, 1}, {lz_count(node->results) / planes, lz_count(grad) / planes}},
      lz_dim(grad, 1)};
  return call(LZ_CALL_MAX_POOL_GRADIENT, &pool, volume(grad), lz_convert(lz_channels_last(positions), LZ_I32),
              lz_channels_last_shape(lz_shape_of(node->results)));
}

bool lz_place_volume_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results) {
  lz_value result = node->results;
  // Positions are 32 bits.
  if (lz_rank(result) != 5 || lz_count(result) > INT32_MAX || lz_count(operands[0]) > INT32_MAX) return false;
  switch (node->prim) {
    case LZ_CONV: *out_results = convolve(node, operands, operands[0], operands[1], result); break;
    case LZ_CONV_GRAD_INPUT: *out_results = convolve(node, operands, result, operands[1], operands[0]); break;
    case LZ_CONV_GRAD_WEIGHT:
      *out_results = convolve(node, operands, operands[0], result, operands[1]);
      break;
    case LZ_MAX_POOL: pool_maxima(node, operands[0], out_results); break;
    case LZ_MAX_POOL_GRAD: *out_results = route_gradient(node, operands[0], operands[1]); break;
    default: return false;
  }
  for (int i = 0; i < node->result_count; i++) {
    out_results[i] = lz_convert(out_results[i], lz_dtype_of(result + i));
    if (node->prim != LZ_CONV_GRAD_WEIGHT) out_results[i] = lz_channels_first(rewriter, out_results[i]);
  }
  return true;
}
