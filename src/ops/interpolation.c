// The modes of `interpolate`. Each is a filter (ops/resample.h), applied to every spatial dimension in turn.
// The last arguments are align_corners, unless the mode is nearest or area, and a scale factor for each
// dimension.
#include <math.h>

#include "ops/formula.h"
#include "ops/layer.h"
#include "ops/resample.h"

// How one dimension changes.
typedef struct stretch {
  int64_t from, to;
  bool aligns_corners;
  double step;         // From one new element to the next, in old ones.
  bool step_is_given;  // By the user's scale factor, and not by the sizes.
} stretch;

typedef struct mode {
  lz_filter (*filter)(lz_call *call, stretch s);
  bool is_nearest, is_area;
} mode;

static lz_value step_of(lz_call *call, stretch s, lz_dtype dtype) {
  return (s.step_is_given ? lz_runtime_scalar : lz_constant)(call->graph, dtype, lz_scalar_real(s.step));
}

static lz_value clamped_indices(lz_value coordinates, stretch s) {
  return lz_at_most(lz_at_least(lz_convert(coordinates, LZ_I32), 0), (double)(s.from - 1));
}

// ---- Nearest. PyTorch rounds in float32 whatever the dtype. ----

static lz_filter nearest_to(lz_call *call, stretch s, double offset) {
  lz_value index = lz_plus(lz_iota(call->graph, LZ_F32, LZ_SHAPE(s.to, 1), 0), offset);
  return (lz_filter){clamped_indices(lz_mul(index, step_of(call, s, LZ_F32)), s)};
}

static lz_filter nearest_filter(lz_call *call, stretch s) { return nearest_to(call, s, 0); }
static lz_filter nearest_exact_filter(lz_call *call, stretch s) { return nearest_to(call, s, 0.5); }

// ---- Linear and cubic: a fixed number of taps, with the edge elements repeated ----

// Where each new element lies among the old, as [new length, taps].
static lz_value source_of(lz_call *call, stretch s, int taps) {
  lz_dtype dtype = lz_wide_dtype(call);
  lz_value index = lz_iota(call->graph, dtype, LZ_SHAPE(s.to, taps), 0), step = step_of(call, s, dtype);
  return s.aligns_corners ? lz_mul(index, step) : lz_plus(lz_mul(lz_plus(index, 0.5), step), -0.5);
}

// With each tap's distance from `source` as its weight.
static lz_filter taps_around(lz_call *call, stretch s, lz_value source) {
  int64_t before = lz_dim(source, 1) / 2 - 1;
  lz_value base = lz_at_most(lz_floor(source), (double)(s.from - 1));
  lz_value offset =
      lz_plus(lz_iota(call->graph, lz_dtype_of(source), lz_shape_of(source), 1), (double)-before);
  lz_value distance = lz_abs(lz_sub(lz_at_most(lz_sub(source, base), 1), offset));
  return (lz_filter){clamped_indices(lz_add(base, offset), s), distance};
}

static lz_filter linear_filter(lz_call *call, stretch s) {
  lz_filter filter = taps_around(call, s, lz_at_least(source_of(call, s, 2), 0));
  return (lz_filter){filter.indices, lz_one_minus(filter.weights)};
}

static lz_filter cubic_filter(lz_call *call, stretch s) {
  lz_filter filter = taps_around(call, s, source_of(call, s, 4));
  return (lz_filter){filter.indices, lz_cubic_kernel(filter.weights, -0.75)};
}

// ---- Antialiased: shrinking widens the kernel, and its weights inside the image are scaled to sum to 1 ----

static lz_filter antialiased(lz_call *call, stretch s, double radius, lz_value (*kernel)(lz_value distance)) {
  lz_dtype dtype = lz_wide_dtype(call);
  lz_shape shape = LZ_SHAPE(s.to, (int64_t)fmin(2 * ceil(radius * fmax(s.step, 1)) + 1, (double)s.from));
  lz_value step = step_of(call, s, dtype), widening = lz_at_least(step, 1),
           support = lz_times(widening, radius);
  lz_value center = lz_mul(lz_plus(lz_iota(call->graph, dtype, shape, 0), 0.5), step);
  lz_value first = lz_at_least(lz_floor(lz_plus(lz_sub(center, support), 0.5)), 0);
  lz_value end = lz_at_most(lz_floor(lz_plus(lz_add(center, support), 0.5)), (double)s.from);
  lz_value tap = lz_add(first, lz_iota(call->graph, dtype, shape, 1)), used = lz_lt(tap, end);
  lz_value distance = lz_div(lz_abs(lz_plus(lz_sub(tap, center), 0.5)), widening);
  lz_value weights =
      lz_select(lz_and(used, lz_below(distance, radius)), kernel(distance), lz_const_like(tap, 0));
  lz_value total = lz_keep_dims(lz_sum(weights, lz_axis(1)), shape, lz_axis(1));
  return (lz_filter){lz_convert(tap, LZ_I32),
                     lz_div(weights, lz_replace_where(lz_equals(total, 0), 1, total)), used};
}

static lz_value sinc(lz_value x) {
  lz_value angle = lz_times(x, M_PI);
  return lz_replace_where(lz_equals(x, 0), 1, lz_div(lz_sin(angle), angle));
}

static lz_value lanczos_kernel(lz_value distance) {
  return lz_mul(sinc(distance), sinc(lz_times(distance, 1.0 / 3)));
}
static lz_value soft_cubic_kernel(lz_value distance) { return lz_cubic_kernel(distance, -0.5); }

static lz_filter linear_aa_filter(lz_call *call, stretch s) { return antialiased(call, s, 1, lz_one_minus); }
static lz_filter cubic_aa_filter(lz_call *call, stretch s) {
  return antialiased(call, s, 2, soft_cubic_kernel);
}
static lz_filter lanczos_aa_filter(lz_call *call, stretch s) {
  return antialiased(call, s, 3, lanczos_kernel);
}

// ---- OpenCV's areas. Its choices at the edges of elements are made in float64. ----

// Each old element counts by how much of it the new one covers, unless that is a sliver.
static lz_filter covering_filter(lz_call *call, stretch s) {
  lz_shape shape = LZ_SHAPE(s.to, (int64_t)ceil(s.step) + 1);
  lz_value step = step_of(call, s, LZ_F64), start = lz_mul(lz_iota(call->graph, LZ_F64, shape, 0), step);
  lz_value end = lz_at_most(lz_add(start, step), (double)s.from);
  lz_value tap = lz_add(lz_floor(start), lz_iota(call->graph, LZ_F64, shape, 1));
  lz_value covered = lz_sub(lz_min(lz_plus(tap, 1), end), lz_max(tap, start));
  // It keeps the weights in float32, also for a float64 image.
  lz_value weights = lz_convert(lz_convert(lz_div(covered, lz_sub(end, start)), LZ_F32), lz_wide_dtype(call));
  return (lz_filter){clamped_indices(tap, s), weights, lz_above(covered, 1e-3)};
}

// A new element that straddles two old ones blends them.
static lz_filter straddling_filter(lz_call *call, stretch s) {
  lz_shape shape = LZ_SHAPE(s.to, 2);
  lz_value step = step_of(call, s, LZ_F64), index = lz_iota(call->graph, LZ_F64, shape, 0);
  lz_value base = lz_floor(lz_mul(index, step)), offset = lz_iota(call->graph, LZ_F64, shape, 1);
  lz_value beyond = lz_convert(lz_sub(lz_plus(index, 1), lz_div(lz_plus(base, 1), step)), LZ_F32);
  beyond = lz_at_least(beyond, 0);
  lz_value share = lz_sub(beyond, lz_floor(beyond));
  lz_value weights = lz_select(lz_equals(offset, 0), lz_one_minus(share), share);
  return (lz_filter){clamped_indices(lz_add(base, offset), s), lz_convert(weights, lz_wide_dtype(call))};
}

// ---- Applying a mode ----

static stretch stretch_of(lz_call *call, mode m, lz_shape input, lz_shape output, int dim) {
  int factors = call->arg_count - (input.rank - 2), factor = factors + dim - 2;
  stretch s = {input.dims[dim], output.dims[dim]};
  s.aligns_corners = !m.is_nearest && !m.is_area && lz_arg_bool(call, factors - 1);
  if (s.aligns_corners) {
    s.step = s.to > 1 ? (double)(s.from - 1) / (double)(s.to - 1) : 0;
    return s;
  }
  double by_sizes = (double)s.from / (double)s.to;
  s.step_is_given = !lz_arg_is_none(call, factor) && lz_arg_real(call, factor) > 0;
  s.step = s.step_is_given ? 1 / lz_arg_real(call, factor) : by_sizes;
  // Some of PyTorch's kernels then ignore the factor, and some do not.
  bool has_shortcut =
      s.to == s.from ? m.filter != linear_filter : s.to == 2 * s.from && m.filter == nearest_filter;
  if (has_shortcut && s.step != by_sizes && s.from > 1)
    lz_decline(call, "a scale factor that rounds to 1 or 2");
  return s;
}

// How many times each old element is simply repeated, or 0. Only for a power of two is the rounding exact.
static int64_t repeats(mode m, stretch s) {
  if (s.to == s.from) return 1;
  int64_t times = s.to / s.from;
  return m.is_nearest && s.to % s.from == 0 && (times & (times - 1)) == 0 && s.step * (double)times == 1
             ? times
             : 0;
}

// `input` with the output_size at argument 1.
static lz_shape output_shape(lz_call *call, lz_shape input) {
  int rank = lz_spatial_rank(call);
  if (input.rank != rank + 2 || lz_arg_at(call, 1)->count != rank) {
    lz_fail(call, "cannot resize %s to %s in %d dimensions", LZ_SHOW(input), LZ_SHOW(lz_arg_ints(call, 1)),
            rank);
  } else if (lz_shape_count(lz_shape_collapse(input, lz_axis(0))) <= 0) {
    lz_fail(call, "only the batch may be empty, but got %s", LZ_SHOW(input));
  }
  return lz_shape_join(LZ_SHAPE(input.dims[0], input.dims[1]),
                       lz_arg_spatial(call, 1, rank, 1, "output_size"));
}

static lz_value forward(lz_call *call, mode m) {
  if (call->dtype != LZ_U8 && !lz_dtype_is(call->dtype, LZ_KIND_FLOAT)) return lz_decline(call, "this dtype");
  lz_value x = m.is_nearest ? lz_arg_value(call, 0) : lz_arg_wide(call, 0);
  lz_shape input = lz_shape_of(x), output = output_shape(call, input);
  for (int i = input.rank - 1; i >= 2 && !lz_failed(call); i--) {
    stretch s = stretch_of(call, m, input, output, i);
    int64_t times = repeats(m, s);
    x = times ? lz_repeat_each(x, i, times) : lz_resample(x, i, m.filter(call, s));
  }
  return x;
}

static lz_value backward(lz_call *call, mode m) {
  lz_shape input = lz_arg_ints(call, 2), output = output_shape(call, input);
  lz_require_shape(call, 0, output, "a gradient");
  lz_value grad = lz_arg_wide(call, 0);
  for (int i = 2; i < input.rank && !lz_failed(call); i++) {
    stretch s = stretch_of(call, m, input, output, i);
    int64_t times = repeats(m, s);
    grad = times ? lz_sum_runs(grad, i, times) : lz_resample_grad(grad, i, m.filter(call, s), s.from);
  }
  return grad;
}

static lz_value inter_area(lz_call *call) {
  lz_shape input = lz_arg_shape(call, 0), output = output_shape(call, input);
  bool grows = false;
  for (int i = 2; i < input.rank && !lz_failed(call); i++) {
    grows |= stretch_of(call, (mode){.is_area = true}, input, output, i).step < 1;
  }
  return forward(call, (mode){grows ? straddling_filter : covering_filter, .is_area = true});
}

#define MODE(name, is_nearest) \
  static lz_value name(lz_call *call) { return forward(call, (mode){name##_filter, is_nearest}); } \
  static lz_value name##_backward(lz_call *call) { return backward(call, (mode){name##_filter, is_nearest}); }

MODE(nearest, true)
MODE(nearest_exact, true)
MODE(linear, false)
MODE(cubic, false)
MODE(linear_aa, false)
MODE(cubic_aa, false)
MODE(lanczos_aa, false)

// clang-format off
#define ROWS(op, name, kinds) \
  {op, "default", name, kinds, LZ_OP_KEEPS_FORMAT}, \
  {op "_backward", "default", name##_backward, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT}

LZ_OP_FAMILY(interpolation,
  {"_upsample_inter_area2d", "default", inter_area, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
  ROWS("upsample_nearest1d", nearest, LZ_KIND_REAL),
  ROWS("upsample_nearest2d", nearest, LZ_KIND_REAL),
  ROWS("upsample_nearest3d", nearest, LZ_KIND_REAL),
  ROWS("_upsample_nearest_exact1d", nearest_exact, LZ_KIND_REAL),
  ROWS("_upsample_nearest_exact2d", nearest_exact, LZ_KIND_REAL),
  ROWS("_upsample_nearest_exact3d", nearest_exact, LZ_KIND_REAL),
  ROWS("upsample_linear1d", linear, LZ_KIND_FLOAT),
  ROWS("upsample_bilinear2d", linear, LZ_KIND_FLOAT),
  ROWS("upsample_trilinear3d", linear, LZ_KIND_FLOAT),
  ROWS("upsample_bicubic2d", cubic, LZ_KIND_FLOAT),
  ROWS("_upsample_bilinear2d_aa", linear_aa, LZ_KIND_FLOAT),
  ROWS("_upsample_bicubic2d_aa", cubic_aa, LZ_KIND_FLOAT),
  ROWS("_upsample_lanczos2d_aa", lanczos_aa, LZ_KIND_FLOAT))
// clang-format on
