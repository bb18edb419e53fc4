// Reading an image at the points of a grid. Each point is a weighted sum of the elements around it, its
// *taps*, and a tap's weight is the product of one factor for each spatial dimension.
#include "ir/planes.h"
#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/layer.h"
#include "ops/resample.h"

enum { kBilinear, kNearest, kBicubic };
enum { kZeros, kBorder, kReflection };
static const double kCubicSlope = -0.75;

typedef struct options {
  int64_t mode, padding;
  bool aligns_corners;
} options;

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

static dual padded(dual x, int64_t length, options o) {
  if (o.padding == kZeros) return x;
  return clipped(o.padding == kReflection ? reflected(x, length, o.aligns_corners) : x, length);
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
static factor factor_of(lz_value numbers, int64_t length, options o) {
  double half = (double)(length - o.aligns_corners) / 2;
  dual x = {lz_times(lz_plus(numbers, 1), half), lz_const_like(numbers, half)};
  if (!o.aligns_corners) x.value = lz_plus(x.value, -0.5);
  if (o.mode != kBicubic) x = padded(x, length, o);
  if (o.mode == kNearest) {
    lz_value zeros = lz_zeros(lz_graph_of(numbers), lz_dtype_of(numbers), lz_shape_of(numbers));
    return (factor){lz_round(x.value), {lz_plus(zeros, 1), zeros}};
  }
  lz_shape shape = LZ_SHAPE(lz_dim(numbers, 0), lz_dim(numbers, 1), o.mode == kBicubic ? 4 : 2);
  lz_value offset =
      lz_plus(lz_iota(lz_graph_of(numbers), lz_dtype_of(numbers), shape, 2), -(o.mode == kBicubic));
  lz_value base = lz_floor(x.value), tap = lz_add(base, offset);
  lz_value distance = lz_abs(lz_sub(lz_sub(x.value, base), offset));
  lz_value approach = lz_select(lz_above(offset, 0), x.slope, lz_neg(x.slope));
  if (o.mode == kBilinear) return (factor){tap, {lz_one_minus(distance), approach}};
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
  lz_shape output;
} sampling;

static const lz_axes kImageAxes = 1 | 4;

// The image and the grid are arguments `first` and `first + 1`, and the options follow.
static sampling sampling_of(lz_call *call, int first) {
  int rank = lz_spatial_rank(call);
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 1));
  lz_value x = lz_arg_wide(call, first), grid = lz_arg_wide(call, first + 1);
  options o = {lz_arg_int(call, first + 2), lz_arg_int(call, first + 3), lz_arg_bool(call, first + 4)};
  lz_shape plane = lz_plane_shape(lz_shape_of(x));
  if (lz_rank(x) != rank + 2 || lz_rank(grid) != rank + 2 || lz_dim(grid, 0) != lz_dim(x, 0) ||
      lz_dim(grid, -1) != rank || lz_shape_count(plane) == 0) {
    lz_fail(call, "cannot sample input %s at grid %s", LZ_SHOW(lz_shape_of(x)), LZ_SHOW(lz_shape_of(grid)));
  }
  if (o.mode < kBilinear || o.mode > kBicubic || o.padding < kZeros || o.padding > kReflection ||
      (o.mode == kBicubic && rank == 3)) {
    lz_decline(call, "this mode");
  }
  if (lz_failed(call)) return (sampling){0};
  lz_shape points = lz_shape_pick(lz_shape_of(grid), lz_axes_range(1, rank + 1));
  sampling s = {rank, lz_flatten_planes(x),
                .output = lz_shape_join(LZ_SHAPE(lz_dim(x, 0), lz_dim(x, 1)), points)};
  grid = lz_reshape(grid, LZ_SHAPE(lz_dim(x, 0), lz_shape_count(points), rank));
  lz_shape shape = {rank + 2, {lz_dim(grid, 0), lz_dim(grid, 1)}};
  factor factors[LZ_MAX_SPATIAL];
  for (int i = 0; i < rank; i++) {
    factors[i] = factor_of(lz_slice_along(grid, 2, rank - 1 - i, 1), plane.dims[i], o);
    shape.dims[2 + i] = lz_dim(factors[i].coordinate, 2);
  }
  lz_value position = lz_const_int(call->graph, lz_position_dtype(plane), 0);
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
  lz_value indices[] = {lz_positions(position, 0),
                        lz_select(s.is_inside, position, lz_int_like(position, -1))};
  s.coordinates = lz_coordinates(s.image, indices, 2, shape);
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

static lz_value for_each_channel(lz_value x) { return lz_unsqueeze(x, lz_rank(x)); }

// [batch, points, taps..., channel]
static lz_value tap_values(const sampling *s) {
  LZ_INVARIANT(s->is_inside);
  lz_value values = lz_gather(s->image, s->coordinates, kImageAxes);
  return lz_select(for_each_channel(s->is_inside), values, lz_const_like(values, 0));
}

static lz_value grid_sample(lz_call *call) {
  sampling s = sampling_of(call, 0);
  if (lz_failed(call)) return NULL;
  lz_value weighted = lz_mul(tap_values(&s), for_each_channel(tap_weights(&s, -1)));
  return lz_reshape(lz_swap_dims(lz_sum(weighted, lz_axes_range(2, 2 + s.rank)), 1, 2), s.output);
}

static lz_value grid_sample_backward(lz_call *call) {
  sampling s = sampling_of(call, 1);
  if (!lz_require_shape(call, 0, s.output, "a gradient")) return NULL;
  lz_value values = tap_values(&s), slopes[LZ_MAX_SPATIAL];
  lz_axes taps = lz_axes_range(2, 2 + s.rank);
  lz_value grad =
      lz_keep_dims(lz_swap_dims(lz_flatten_planes(lz_arg_wide(call, 0)), 1, 2), lz_shape_of(values), taps);
  lz_value weight_grad = lz_sum(lz_mul(values, grad), lz_axis(2 + s.rank));
  for (int i = 0; i < s.rank; i++) {
    slopes[s.rank - 1 - i] = lz_unsqueeze(lz_sum(lz_mul(weight_grad, tap_weights(&s, i)), taps), 2);
  }
  lz_set_result(call, 1, lz_narrow(call, lz_reshape(lz_concat(slopes, s.rank, 2), lz_arg_shape(call, 2))));
  if (!lz_wants_result(call, 6, 0)) return NULL;
  lz_value zeros = lz_zeros(call->graph, lz_dtype_of(grad), lz_shape_of(s.image));
  lz_value shares = lz_mul(grad, for_each_channel(tap_weights(&s, -1)));
  return lz_reshape(lz_scatter(LZ_ADD, zeros, s.coordinates, kImageAxes, shares), lz_arg_shape(call, 1));
}

LZ_OP_FAMILY(grid_sample,  //
             {"grid_sampler_2d", "default", grid_sample, LZ_KIND_FLOAT},
             {"grid_sampler_3d", "default", grid_sample, LZ_KIND_FLOAT},
             {"grid_sampler_2d_backward", "default", grid_sample_backward, LZ_KIND_FLOAT},
             {"grid_sampler_3d_backward", "default", grid_sample_backward, LZ_KIND_FLOAT})
