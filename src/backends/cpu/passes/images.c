// Places the kernels that work on channels-last images: convolution, pooling, resampling and batch
// normalization.
#include "backends/cpu/passes/fusion_ops.h"
#include "backends/cpu/passes/passes.h"

// One placement: a node of the source, and its operands in the new graph.
typedef struct {
  lz_rewriter *rewriter;
  const lz_node *node;
  const lz_value *operands;
  lz_value *results;
} site;

static lz_value floats(const site *s, int operand) { return lz_convert(s->operands[operand], LZ_F32); }
static lz_value image(const site *s, int operand) {
  return lz_convert(lz_channels_last(s->operands[operand]), LZ_F32);
}
static lz_type image_type(const site *s) {
  return LZ_FLOATS(lz_channels_last_shape(lz_shape_of(s->node->results)));
}

static void set_plain(const site *s, int result, lz_value x) {
  s->results[result] = lz_convert(x, lz_dtype_of(s->node->results + result));
}

static void set_image(const site *s, int result, lz_value x) {
  s->results[result] = lz_channels_first(s->rewriter, lz_convert(x, lz_dtype_of(s->node->results + result)));
}

// One spatial dimension runs as an image of one row. Kernels index an image's pixels in 32 bits.
static bool make_sweep(lz_shape in, lz_shape out, const lz_slide *slides, lz_sweep *out_sweep) {
  if (in.rank > 4) return false;
  lz_sweep_axis axes[2] = {{1, 1, 1, 1, 0, 1}};
  for (int i = 0; i < in.rank - 2; i++) {
    axes[i + 4 - in.rank] = (lz_sweep_axis){in.dims[2 + i],   out.dims[2 + i],   slides[i].size,
                                            slides[i].stride, slides[i].pad_low, slides[i].dilation};
  }
  *out_sweep = (lz_sweep){in.dims[0], axes[0], axes[1]};
  return lz_sweep_in_pixels(out_sweep) <= INT32_MAX && lz_sweep_out_pixels(out_sweep) <= INT32_MAX;
}

void lz_conv_slides(const lz_conv_attrs *attrs, lz_value filters, lz_slide *out_slides) {
  for (int i = 0; i < LZ_MAX_SPATIAL; i++) {
    out_slides[i] = (lz_slide){lz_dim(filters, 2 + i), attrs->stride[i], attrs->dilation[i],
                               attrs->padding[i], attrs->padding[i]};
  }
}

// Halves the dimension that the call sums over, if it can take pairs, and gives their distance in each
// operand.
static bool take_pairs(const site *s, lz_conv_params *p, int64_t *out_distances) {
  const lz_convolution conv = {p->sweep, p->in_channels, p->out_channels, p->groups};
  if (lz_dtype_of(s->operands[0]) != LZ_BF16 || !lz_convolution_gains_from_pairs(&conv)) return false;
  int64_t *summed = s->node->prim == LZ_CONV ? &p->in_channels : &p->out_channels;
  out_distances[0] = 1;
  out_distances[1] = lz_sweep_taps(&p->sweep) * (s->node->prim == LZ_CONV ? 1 : p->in_channels);
  if (s->node->prim == LZ_CONV_GRAD_WEIGHT) {
    summed = &p->sweep.batch;
    for (int i = 0; i < 2; i++) out_distances[i] = lz_count(s->operands[i]) / p->sweep.batch;
  }
  if (*summed % 2) return false;
  *summed /= 2;
  return true;
}

static bool place_conv(const site *s, lz_value x, lz_value filters, lz_value y) {
  const lz_conv_attrs *attrs = lz_node_attrs(s->node);
  lz_slide slides[LZ_MAX_SPATIAL];
  lz_conv_slides(attrs, filters, slides);
  lz_conv_params params = {.epilogue_parts = {lz_dim(s->node->results, 1)},
                           .in_channels = lz_dim(x, 1),
                           .out_channels = lz_dim(y, 1),
                           .groups = attrs->groups};
  if (!make_sweep(lz_shape_of(x), lz_shape_of(y), slides, &params.sweep)) return false;
  const bool gives_filters = s->node->prim == LZ_CONV_GRAD_WEIGHT;
  lz_value inputs[] = {lz_channels_last(s->operands[0]),
                       gives_filters ? lz_channels_last(s->operands[1]) : s->operands[1]};
  int64_t distances[2];
  params.takes_pairs = take_pairs(s, &params, distances);
  const bool keeps_filters = s->node->prim == LZ_CONV && lz_dim(filters, 1) > 1 && !params.takes_pairs;
  if (keeps_filters) params.filter_element = lz_element_of(lz_dtype_of(filters));
  for (int i = 0; i < (keeps_filters ? 1 : 2); i++)
    inputs[i] = params.takes_pairs ? lz_place_pairs(inputs[i], distances[i]) : lz_convert(inputs[i], LZ_F32);
  const lz_node_spec spec = {LZ_OPERANDS(inputs[0], inputs[1]),
                             LZ_RESULTS(gives_filters ? LZ_FLOATS(lz_shape_of(filters)) : image_type(s))};
  if (gives_filters) {
    set_plain(s, 0, lz_place_call(LZ_CALL_CONV_FILTERS, &params, &spec));
  } else {
    set_image(s, 0,
              lz_place_call(s->node->prim == LZ_CONV ? LZ_CALL_CONV : LZ_CALL_CONV_INPUT, &params, &spec));
  }
  return true;
}

static bool make_pool(const site *s, lz_value x, lz_value y, lz_pool *out_pool) {
  const lz_pool_attrs *attrs = lz_node_attrs(s->node);
  out_pool->channels = lz_dim(x, 1);
  return make_sweep(lz_shape_of(x), lz_shape_of(y), attrs->slides, &out_pool->sweep);
}

static bool place_max_pool(const site *s) {
  lz_pool pool;
  if (!make_pool(s, s->operands[0], s->node->results, &pool)) return false;
  const lz_type types[] = {image_type(s), lz_type_make(LZ_I32, image_type(s).shape)};
  const bool wants_positions = s->rewriter->uses[s->node->results[1].id] > 0;
  lz_value x = image(s, 0);
  lz_value maxima =
      lz_place_call(LZ_CALL_MAX_POOL, &pool,
                    &(lz_node_spec){LZ_OPERANDS(x), .types = types, .type_count = wants_positions ? 2 : 1});
  set_image(s, 0, maxima);
  set_image(s, 1, wants_positions ? maxima + 1 : lz_zeros(s->rewriter->graph, LZ_I64, types[1].shape));
  return true;
}

static bool place_max_pool_grad(const site *s) {
  lz_pool pool;
  if (!make_pool(s, s->node->results, s->operands[0], &pool)) return false;
  lz_value positions = lz_channels_last(s->operands[1]);
  if (positions->node->prim == LZ_CONVERT && lz_dtype_of(positions->node->operands[0]) == LZ_I32) {
    positions = positions->node->operands[0];
  }
  const lz_node_spec spec = {LZ_OPERANDS(image(s, 0), lz_convert(positions, LZ_I32)),
                             LZ_RESULTS(image_type(s))};
  set_image(s, 0, lz_place_call(LZ_CALL_MAX_POOL_GRADIENT, &pool, &spec));
  return true;
}

// As a depthwise convolution by ones.
static bool place_sum_pool(const site *s, lz_kernel_call call, lz_value x, lz_value y) {
  lz_pool pool;
  if (!make_pool(s, x, y, &pool)) return false;
  const lz_conv_params params = {{pool.channels}, pool.sweep, pool.channels, pool.channels, pool.channels};
  lz_value source = image(s, 0);
  lz_value ones = lz_broadcast(lz_const_like(source, 1), LZ_SHAPE(pool.channels, lz_sweep_taps(&pool.sweep)));
  set_image(
      s, 0,
      lz_place_call(call, &params, &(lz_node_spec){LZ_OPERANDS(source, ones), LZ_RESULTS(image_type(s))}));
  return true;
}

static bool place_resample(const site *s, lz_value old, lz_value new) {
  const int dim = (int)s->node->attrs[0];
  const lz_shape shape = lz_shape_of(old);
  if (dim < 2 || lz_count(s->operands[1]) > INT32_MAX) return false;
  const lz_resampling params = {
      shape.dims[0] * lz_shape_count(lz_shape_pick(shape, lz_axes_range(2, dim))),
      shape.dims[dim],
      lz_dim(new, dim),
      shape.dims[1] * lz_shape_count(lz_shape_pick(shape, lz_axes_range(dim + 1, shape.rank))),
      lz_dim(s->operands[1], 1),
      s->node->prim == LZ_RESAMPLE_GRAD};
  const lz_node_spec spec = {LZ_OPERANDS(image(s, 0), s->operands[1], floats(s, 2)),
                             LZ_RESULTS(image_type(s))};
  set_image(s, 0, lz_place_call(LZ_CALL_RESAMPLE, &params, &spec));
  return true;
}

static lz_columns pixels_by_channels(lz_value x) {
  return (lz_columns){lz_count(x) / lz_dim(x, 1), lz_dim(x, 1)};
}

// Two calls, so that the one that writes the image has a single result, and its users can fuse into it.
static bool place_batch_norm(const site *s) {
  const lz_columns shape = pixels_by_channels(s->operands[0]);
  const lz_type channels = LZ_FLOATS(LZ_SHAPE(shape.cols));
  lz_value x = image(s, 0);
  lz_value mean =
      lz_place_call(LZ_CALL_MOMENTS, &shape, &(lz_node_spec){LZ_OPERANDS(x), LZ_RESULTS(channels, channels)});
  lz_value variance = mean + 1, scale = lz_div(floats(s, 1), lz_sqrt(lz_add(variance, floats(s, 3))));
  const lz_normalize_params params = {{shape.cols, .scale = true, .shift = true}, shape};
  const lz_node_spec spec = {LZ_OPERANDS(x, mean, scale, floats(s, 2)), LZ_RESULTS(image_type(s))};
  set_image(s, 0, lz_place_call(LZ_CALL_NORMALIZE, &params, &spec));
  set_plain(s, 1, mean);
  set_plain(s, 2, variance);
  return true;
}

static bool place_batch_norm_grad(const site *s) {
  const lz_columns shape = pixels_by_channels(s->operands[0]);
  const lz_type channels = LZ_FLOATS(LZ_SHAPE(shape.cols));
  const lz_node_spec spec = {LZ_OPERANDS(image(s, 0), image(s, 1), floats(s, 2), floats(s, 3), floats(s, 4)),
                             LZ_RESULTS(image_type(s), channels, channels)};
  lz_value dx = lz_place_call(LZ_CALL_BATCH_NORM_GRADIENT, &shape, &spec);
  set_image(s, 0, dx);
  set_plain(s, 1, dx + 1);
  set_plain(s, 2, dx + 2);
  return true;
}

bool lz_place_image_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                           lz_value *out_results) {
  const site s = {rewriter, node, operands, out_results};
  switch (node->prim) {
    case LZ_CONV: return place_conv(&s, operands[0], operands[1], node->results);
    case LZ_CONV_GRAD_INPUT: return place_conv(&s, node->results, operands[1], operands[0]);
    case LZ_CONV_GRAD_WEIGHT: return place_conv(&s, operands[0], node->results, operands[1]);
    case LZ_MAX_POOL: return place_max_pool(&s);
    case LZ_MAX_POOL_GRAD: return place_max_pool_grad(&s);
    case LZ_SUM_POOL: return place_sum_pool(&s, LZ_CALL_CONV, operands[0], node->results);
    case LZ_SUM_POOL_GRAD: return place_sum_pool(&s, LZ_CALL_CONV_INPUT, node->results, operands[0]);
    case LZ_RESAMPLE: return place_resample(&s, operands[0], node->results);
    case LZ_RESAMPLE_GRAD: return place_resample(&s, node->results, operands[0]);
    case LZ_BATCH_NORM: return place_batch_norm(&s);
    case LZ_BATCH_NORM_GRAD: return place_batch_norm_grad(&s);
    default: return false;
  }
}
