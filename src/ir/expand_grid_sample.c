// Reading an image at the points of a grid. Each point is a weighted sum of the elements around it, its
// *taps*, and a tap's weight is the product of one factor for each spatial dimension.
#include "ir/arithmetic.h"
#include "ir/expand.h"
#include "ir/layers.h"
#include "ir/planes.h"

static const double kCubicSlope = -0.75;

// A value and its derivative by the grid's number.
typedef struct dual {
  lz_value value, slope;
} dual;

static dual clipped(dual x, int64_t length) {
  lz_value is_past_start = lz_above(x.value, 0), zero = lz_const_like(x.value, 0);
  lz_value is_inside = lz_and(is_past_start, lz_below(x.value, (double)(length - 1)));
  return (dual){lz_select(is_past_start, lz_at_most(x.value, (double)(length - 1)), zero),
                lz_select(is_inside, x.slope, zero)};
}

// The mirrors stand at the outer elements' centers if corners are aligned, and else at their edges.
static dual reflected(dual x, int64_t length, bool aligns_corners) {
  double low = aligns_corners ? 0 : -0.5, span = (double)(length - aligns_corners);
  if (span == 0) return x;  // Clipping leaves the one element.
  lz_value shifted = lz_plus(x.value, -low),
           phase = lz_rem(lz_abs(shifted), lz_const_like(shifted, 2 * span));
  lz_value is_outbound = lz_below(phase, span);
  return (dual){lz_plus(lz_select(is_outbound, phase, lz_plus(lz_neg(phase), 2 * span)), low),
                lz_select(lz_ne(is_outbound, lz_below(shifted, 0)), x.slope, lz_neg(x.slope))};
}

static dual padded(dual x, int64_t length, lz_grid_attrs o) {
  if (o.padding == LZ_GRID_ZEROS) return x;
  return clipped(o.padding == LZ_GRID_REFLECTION ? reflected(x, length, o.aligns_corners) : x, length);
}

// The derivative of lz_cubic_kernel.
static lz_value cubic_slope(lz_value distance, double a) {
  lz_value near = lz_mul(lz_plus(lz_times(distance, 3 * (a + 2)), -2 * (a + 3)), distance);
  lz_value far = lz_times(lz_plus(lz_mul(lz_plus(lz_times(distance, 3), -10), distance), 8), a);
  return lz_select(lz_below(distance, 1), near, far);
}

// Along one dimension, as [batch, points, taps].
typedef struct factor {
  lz_value coordinate;
  dual weight;
} factor;

// `numbers` is [batch, points, 1], with -1 and 1 at the image's ends.
static factor factor_of(lz_value numbers, int64_t length, lz_grid_attrs o) {
  double half = (double)(length - o.aligns_corners) / 2;
  dual x = {lz_times(lz_plus(numbers, 1), half), lz_const_like(numbers, half)};
  if (!o.aligns_corners) x.value = lz_plus(x.value, -0.5);
  if (o.mode != LZ_GRID_CUBIC) x = padded(x, length, o);
  if (o.mode == LZ_GRID_NEAREST) {
    lz_value zeros = lz_zeros(lz_graph_of(numbers), lz_dtype_of(numbers), lz_shape_of(numbers));
    return (factor){lz_round(x.value), {lz_plus(zeros, 1), zeros}};
  }
  lz_shape shape = LZ_SHAPE(lz_dim(numbers, 0), lz_dim(numbers, 1), o.mode == LZ_GRID_CUBIC ? 4 : 2);
  lz_value offset =
      lz_plus(lz_iota(lz_graph_of(numbers), lz_dtype_of(numbers), shape, 2), -(o.mode == LZ_GRID_CUBIC));
  lz_value base = lz_floor(x.value), tap = lz_add(base, offset);
  lz_value distance = lz_abs(lz_sub(lz_sub(x.value, base), offset));
  lz_value approach = lz_select(lz_above(offset, 0), x.slope, lz_neg(x.slope));
  if (o.mode == LZ_GRID_LINEAR) return (factor){tap, {lz_one_minus(distance), approach}};
  lz_value slope = lz_neg(lz_mul(cubic_slope(distance, kCubicSlope), approach));
  return (factor){padded((dual){tap, x.slope}, length, o).value,
                  {lz_cubic_kernel(distance, kCubicSlope), slope}};
}

// Every value here is [batch, points, taps...], with a dimension of taps for each spatial one.
typedef struct sampling {
  int rank;
  lz_value image;                   // [batch, channel, position]
  lz_value coordinates, is_inside;  // For a gather from the image, so with a last dimension of 2.
  dual weights[LZ_MAX_SPATIAL];
} sampling;

static const lz_axes kImageAxes = 1 | 4;

static lz_value for_each_channel(lz_value x) {
  return lz_reshape(x, lz_shape_insert(lz_shape_of(x), lz_rank(x), 1));
}

static sampling sampling_of(lz_value x, lz_value grid, lz_grid_attrs o) {
  const int rank = lz_rank(x) - 2;
  const lz_shape plane = lz_plane_shape(lz_shape_of(x));
  const lz_shape points = lz_shape_pick(lz_shape_of(grid), lz_axes_range(1, rank + 1));
  sampling s = {rank, lz_flatten_planes(x)};
  grid = lz_reshape(grid, LZ_SHAPE(lz_dim(x, 0), lz_shape_count(points), rank));
  lz_shape shape = {rank + 2, {lz_dim(grid, 0), lz_dim(grid, 1)}};
  factor factors[LZ_MAX_SPATIAL];
  for (int i = 0; i < rank; i++) {
    factors[i] = factor_of(lz_slice_along(grid, 2, rank - 1 - i, 1), plane.dims[i], o);
    shape.dims[2 + i] = lz_dim(factors[i].coordinate, 2);
  }
  lz_value position = lz_const_int(lz_graph_of(x), lz_position_dtype(plane), 0);
  for (int i = 0; i < rank; i++) {
    lz_axes axes = lz_axes_range(0, 2) | lz_axis(2 + i);
    lz_value along = lz_broadcast_along(factors[i].coordinate, shape, axes);
    lz_value is_inside = lz_and(lz_above(along, -1), lz_below(along, (double)plane.dims[i]));
    s.is_inside = i ? lz_and(s.is_inside, is_inside) : is_inside;
    position = lz_add(lz_times(position, (double)plane.dims[i]), lz_convert(along, lz_dtype_of(position)));
    lz_value weight = lz_broadcast_along(factors[i].weight.value, shape, axes);
    // A point that is not finite reads as 0 in three dimensions, and as NaN in two.
    s.weights[i] = (dual){rank == 3 ? lz_select(is_inside, weight, lz_const_like(weight, 0)) : weight,
                          lz_broadcast_along(factors[i].weight.slope, shape, axes)};
  }
  // A scatter drops the taps at -1.
  position = lz_convert(lz_replace_where(lz_not(s.is_inside), -1, position), lz_index_dtype(lz_count(x)));
  lz_value image_number = lz_iota(lz_graph_of(x), lz_dtype_of(position), shape, 0);
  s.coordinates =
      lz_concat((lz_value[]){for_each_channel(image_number), for_each_channel(position)}, 2, shape.rank);
  return s;
}

// Each tap's weight, or its derivative along spatial dimension `differentiated` unless that is -1.
static lz_value tap_weights(const sampling *s, int differentiated) {
  lz_value product = NULL;
  for (int i = 0; i < s->rank; i++) {
    lz_value part = i == differentiated ? s->weights[i].slope : s->weights[i].value;
    product = product ? lz_mul(product, part) : part;
  }
  return product;
}

// [batch, points, taps..., channel]
static lz_value tap_values(const sampling *s) {
  LZ_INVARIANT(s->is_inside);
  lz_value values = lz_gather(s->image, s->coordinates, kImageAxes);
  return lz_select(for_each_channel(s->is_inside), values, lz_const_like(values, 0));
}

void lz_expand_grid_sample(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const sampling s = sampling_of(operands[0], operands[1], *(const lz_grid_attrs *)lz_node_attrs(node));
  lz_value weighted = lz_mul(tap_values(&s), for_each_channel(tap_weights(&s, -1)));
  lz_value sums = lz_sum(weighted, lz_axes_range(2, 2 + s.rank));
  *out_results = lz_reshape(lz_swap_dims(sums, 1, 2), lz_shape_of(node->results));
}

void lz_expand_grid_sample_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const sampling s = sampling_of(operands[1], operands[2], *(const lz_grid_attrs *)lz_node_attrs(node));
  lz_value values = tap_values(&s), slopes[LZ_MAX_SPATIAL];
  lz_axes taps = lz_axes_range(2, 2 + s.rank);
  lz_value grad = lz_keep_dims(lz_swap_dims(lz_flatten_planes(operands[0]), 1, 2), lz_shape_of(values), taps);
  lz_value weight_grad = lz_sum(lz_mul(values, grad), lz_axis(2 + s.rank));
  for (int i = 0; i < s.rank; i++)
    slopes[s.rank - 1 - i] = for_each_channel(lz_sum(lz_mul(weight_grad, tap_weights(&s, i)), taps));
  out_results[1] = lz_reshape(lz_concat(slopes, s.rank, 2), lz_shape_of(operands[2]));
  lz_value zeros = lz_zeros(lz_graph_of(grad), lz_dtype_of(grad), lz_shape_of(s.image));
  lz_value shares = lz_mul(grad, for_each_channel(tap_weights(&s, -1)));
  out_results[0] =
      lz_reshape(lz_scatter(LZ_ADD, zeros, s.coordinates, kImageAxes, shares), lz_shape_of(operands[1]));
}
