// Pooling. For maxima, a small window is unrolled into one strided slice for each of its elements, its
// *taps*, which XLA fuses into one loop. A large one is gathered, and its gradient scattered.
#include "ir/expand.h"
#include "ir/planes.h"

enum { kMostUnrolledTaps = 32, kMostRank = 2 + LZ_MAX_SPATIAL };

// A tap in the padding is moved, by whole dilations, to the nearest one of its window that is not.
static lz_value sliding_taps(lz_graph *graph, lz_slide slide, int64_t length) {
  lz_shape shape = LZ_SHAPE(lz_slide_count(slide, length), slide.size);
  lz_value dilation = lz_const_int(graph, LZ_I32, slide.dilation);
  lz_value last = lz_const_int(graph, LZ_I32, length - 1);
  lz_value start = lz_mul(lz_iota(graph, LZ_I32, shape, 0), lz_const_int(graph, LZ_I32, slide.stride));
  start = lz_sub(start, lz_const_int(graph, LZ_I32, slide.pad_low));
  lz_value lowest = lz_rem(lz_add(lz_rem(start, dilation), dilation), dilation);
  lz_value highest = lz_sub(last, lz_rem(lz_sub(last, start), dilation));
  return lz_min(lz_max(lz_add(start, lz_mul(lz_iota(graph, LZ_I32, shape, 1), dilation)), lowest), highest);
}

typedef struct pooling {
  const lz_slide *slides;
  lz_shape input, output;
  int64_t tap_count;
} pooling;

static pooling pooling_of(const lz_node *node, lz_shape input, lz_shape output) {
  const lz_pool_attrs *attrs = lz_node_attrs(node);
  pooling pool = {attrs->slides, input, output, 1};
  for (int i = 0; i < input.rank - 2; i++) pool.tap_count *= pool.slides[i].size;
  return pool;
}

static lz_value pad_planes(const pooling *pool, lz_value x, lz_scalar fill) {
  lz_padding padding[kMostRank] = {0};
  for (int i = 2; i < pool->input.rank; i++) {
    padding[i] = (lz_padding){pool->slides[i - 2].pad_low, pool->slides[i - 2].pad_high, 0};
  }
  return lz_pad(x, lz_constant(lz_graph_of(x), lz_dtype_of(x), fill), padding);
}

// Each element's position, as [1, 1, padded spatial...]. The padding has one that never wins.
static lz_value padded_positions(const pooling *pool, lz_graph *graph) {
  lz_shape plane = lz_shape_collapse(pool->input, lz_axes_range(0, 2));
  lz_dtype dtype = lz_position_dtype(plane);
  lz_value positions = lz_reshape(lz_iota(graph, dtype, LZ_SHAPE(lz_shape_count(plane)), 0), plane);
  return pad_planes(pool, positions, lz_dtype_highest(dtype));
}

// Where one tap of every window lies in `padded`.
static void tap_bounds(const pooling *pool, lz_value padded, int64_t tap, lz_bounds *out_bounds) {
  for (int i = 0; i < 2; i++) out_bounds[i] = (lz_bounds){0, lz_dim(padded, i), 1};
  for (int i = 2; i < pool->input.rank; i++) {
    lz_slide slide = pool->slides[i - 2];
    out_bounds[i] = (lz_bounds){tap % slide.size * slide.dilation, pool->output.dims[i], slide.stride};
    tap /= slide.size;
  }
}

static lz_value read_tap(const pooling *pool, lz_value padded, int64_t tap) {
  lz_bounds bounds[kMostRank];
  tap_bounds(pool, padded, tap, bounds);
  return lz_slice(padded, bounds, NULL);
}

// The reverse of padding the input and reading a tap, with zeros everywhere else.
static lz_value spread_tap(const pooling *pool, lz_value values, int64_t tap) {
  lz_bounds bounds[kMostRank];
  lz_padding padding[kMostRank] = {0};
  tap_bounds(pool, values, tap, bounds);
  for (int i = 2; i < pool->input.rank; i++) {
    int64_t low = bounds[i].start - pool->slides[i - 2].pad_low;
    int64_t span = (bounds[i].size - 1) * bounds[i].step + 1;
    padding[i] = (lz_padding){low, pool->input.dims[i] - low - span, bounds[i].step - 1};
  }
  return lz_pad(values, lz_const_like(values, 0), padding);
}

static lz_value combine_windows(lz_prim combiner, const pooling *pool, lz_value x) {
  lz_slide slides[kMostRank] = {{1, 1, 1, 0, 0}, {1, 1, 1, 0, 0}};
  for (int i = 2; i < pool->input.rank; i++) slides[i] = pool->slides[i - 2];
  return lz_reduce_window(combiner, x, slides);
}

void lz_expand_sum_pool(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  pooling pool = pooling_of(node, lz_shape_of(operands[0]), lz_shape_of(node->results));
  out_results[0] = combine_windows(LZ_ADD, &pool, operands[0]);
}

// Each gradient is put where its window starts, and each element sums the starts from which a window reaches
// it.
void lz_expand_sum_pool_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value grad = operands[0];
  pooling pool = pooling_of(node, lz_shape_of(node->results), lz_shape_of(grad));
  lz_padding padding[kMostRank] = {0};
  lz_slide slides[kMostRank] = {{1, 1, 1, 0, 0}, {1, 1, 1, 0, 0}};
  for (int i = 2; i < pool.input.rank; i++) {
    lz_slide slide = pool.slides[i - 2];
    int64_t last_start = (pool.output.dims[i] - 1) * slide.stride - slide.pad_low;
    padding[i] =
        (lz_padding){slide.size - 1 - slide.pad_low, pool.input.dims[i] - 1 - last_start, slide.stride - 1};
    slides[i] = (lz_slide){slide.size, 1, 1, 0, 0};
  }
  out_results[0] = lz_reduce_window(LZ_ADD, lz_pad(grad, lz_const_like(grad, 0), padding), slides);
}

void lz_expand_max_pool(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value x = operands[0];
  lz_graph *graph = lz_graph_of(x);
  pooling pool = pooling_of(node, lz_shape_of(x), node->results[0].type->shape);
  if (lz_shape_count(pool.output) == 0) {
    out_results[0] = out_results[1] = lz_zeros(graph, lz_dtype_of(x), pool.output);
    return;
  }
  out_results[0] = combine_windows(LZ_MAX, &pool, x);
  if (pool.tap_count > kMostUnrolledTaps) {
    lz_value taps[LZ_MAX_SPATIAL];
    for (int i = 2; i < pool.input.rank; i++)
      taps[i - 2] = sliding_taps(graph, pool.slides[i - 2], lz_dim(x, i));
    lz_value gathered_maxima;  // Unused, so that inference gathers nothing.
    lz_max_of_windows(x, taps, &gathered_maxima, &out_results[1]);
    return;
  }
  lz_value padded = pad_planes(&pool, x, lz_dtype_lowest(lz_dtype_of(x)));
  lz_value positions = padded_positions(&pool, graph), least = NULL;
  for (int64_t tap = 0; tap < pool.tap_count; tap++) {
    lz_value offer = lz_bid(read_tap(&pool, padded, tap), out_results[0], read_tap(&pool, positions, tap));
    least = least ? lz_min(least, offer) : offer;
  }
  out_results[1] = lz_position_of_bid(least);
}

void lz_expand_max_pool_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  lz_value grad = operands[0], winners = operands[1];
  pooling pool = pooling_of(node, node->results[0].type->shape, lz_shape_of(grad));
  if (pool.tap_count > kMostUnrolledTaps || lz_count(grad) == 0) {
    out_results[0] = lz_scatter_to_planes(LZ_ADD, grad, winners, pool.input);
    return;
  }
  lz_value positions = padded_positions(&pool, lz_graph_of(grad)), total = NULL;
  winners = lz_convert(winners, lz_dtype_of(positions));
  for (int64_t tap = 0; tap < pool.tap_count; tap++) {
    lz_value won = lz_eq(winners, read_tap(&pool, positions, tap));
    lz_value share = spread_tap(&pool, lz_select(won, grad, lz_const_like(grad, 0)), tap);
    total = total ? lz_add(total, share) : share;
  }
  out_results[0] = total;
}
