// Variances, norms and histograms.
#include <math.h>

#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/reduction.h"

static lz_value squared_magnitude(lz_value x) {
  if (!lz_is(x, LZ_KIND_COMPLEX)) return lz_square(x);
  return lz_add(squared_magnitude(lz_real(x)), squared_magnitude(lz_imag(x)));
}

// The point of the numbers' range that is nearest to zero. Measured from there, a small spread around a large
// mean is exact, and equal numbers have no spread at all.
static lz_value pivot_of(lz_value x, lz_axes axes, lz_value *out_reach) {
  lz_value low = lz_reduce_keeping_dims(LZ_MIN, x, axes), high = lz_reduce_keeping_dims(LZ_MAX, x, axes);
  lz_value pivot = lz_min(lz_at_least(low, 0), high);
  pivot = lz_replace_where(lz_equals(lz_abs(pivot), INFINITY), 0, pivot);
  *out_reach = lz_max(lz_sub(high, pivot), lz_sub(pivot, low));
  return pivot;
}

// A power of two, in whose multiples squares up to `reach` neither overflow nor underflow. The CPU has that
// room because it sums float32 in float64.
static lz_value unit_for(lz_value reach) {
  double limit = lz_dtype_of(reach) == LZ_F64 ? 0x1p340 : 0x1p42;
  lz_value unit = lz_replace_where(lz_above(reach, limit), limit * limit, lz_const_like(reach, 1));
  return lz_replace_where(lz_below(reach, 1 / limit), 1 / (limit * limit), unit);
}

typedef struct spread {
  lz_value mean;
  lz_value squares, unit;  // The sum of the squared deviations, each in that unit.
} spread;

// Two passes, because E[x^2] - E[x]^2 cancels when the mean is large.
static spread spread_of_reals(lz_value x, lz_axes axes) {
  lz_value reach, pivot = pivot_of(x, axes, &reach), unit = unit_for(reach);
  lz_value offsets = lz_mul(lz_sub(x, pivot), lz_reciprocal(unit));
  lz_value center = lz_keep_dims(lz_mean(offsets, axes), lz_shape_of(x), axes);
  lz_value squares = lz_reduce_keeping_dims(LZ_ADD, lz_square(lz_sub(offsets, center)), axes);
  return (spread){lz_add(pivot, lz_mul(center, unit)), squares, unit};
}

static lz_value squares_in(lz_value unit, spread part) {
  lz_value ratio = lz_div(part.unit, unit);
  return lz_mul(lz_mul(part.squares, ratio), ratio);
}

static spread spread_of(lz_value x, lz_axes axes) {
  if (!lz_is(x, LZ_KIND_COMPLEX)) return spread_of_reals(x, axes);
  spread real = spread_of_reals(lz_real(x), axes), imaginary = spread_of_reals(lz_imag(x), axes);
  lz_value unit = lz_max(real.unit, imaginary.unit), of_real = squares_in(unit, real);
  return (spread){lz_complex(real.mean, imaginary.mean), lz_add(of_real, squares_in(unit, imaginary)), unit};
}

static lz_value variance(lz_call *call, bool with_mean, bool takes_root) {
  lz_reduction reduction = lz_arg_reduction(call, 1, 3);
  spread found = spread_of(lz_arg_wide(call, 0), reduction.axes);
  if (with_mean) lz_set_result(call, 1, lz_narrow(call, lz_reshape(found.mean, reduction.shape)));
  double correction = lz_arg_is_none(call, 2) ? 1 : lz_arg_real(call, 2);
  lz_scalar freedom = lz_scalar_real(fmax(0, (double)reduction.count - correction));
  bool is_usual = correction == 0 || correction == 1;
  call->dtype = lz_dtype_real(call->dtype);
  lz_value scaled = lz_div(found.squares, (is_usual ? lz_constant : lz_runtime_scalar)(
                                              call->graph, lz_dtype_of(found.unit), freedom));
  scaled = takes_root ? lz_sqrt(scaled) : lz_mul(scaled, found.unit);
  return lz_reshape(lz_mul(scaled, found.unit), reduction.shape);
}

static lz_value var(lz_call *call) { return variance(call, /*with_mean=*/false, /*takes_root=*/false); }
static lz_value std(lz_call *call) { return variance(call, /*with_mean=*/false, /*takes_root=*/true); }
static lz_value var_mean(lz_call *call) { return variance(call, /*with_mean=*/true, /*takes_root=*/false); }
static lz_value std_mean(lz_call *call) { return variance(call, /*with_mean=*/true, /*takes_root=*/true); }

lz_value lz_vector_norm(const lz_reduction *reduction, lz_value x, double order) {
  if (order == 2 && reduction->count != 1) {
    return lz_sqrt(lz_reduce_by(reduction, LZ_ADD, squared_magnitude(x)));
  }
  lz_value size = lz_abs(x);
  lz_dtype dtype = lz_dtype_of(size);
  if (order == 0) return lz_reduce_by(reduction, LZ_ADD, lz_convert(lz_convert(size, LZ_BOOL), dtype));
  if (order == 1 || reduction->count == 1) return lz_reduce_by(reduction, LZ_ADD, size);
  if (isinf(order)) return lz_reduce_by(reduction, order > 0 ? LZ_MAX : LZ_MIN, size);
  lz_value power = lz_runtime_scalar(lz_graph_of(x), dtype, lz_scalar_real(order));
  return lz_pow(lz_reduce_by(reduction, LZ_ADD, lz_pow(size, power)), lz_reciprocal(power));
}

static lz_value norm(lz_call *call) {
  lz_dtype given = call->dtype, dtype = lz_requested_dtype(call, given);
  bool widens =
      lz_dtypes[dtype].kind == lz_dtypes[given].kind && lz_dtype_bytes(dtype) > lz_dtype_bytes(given);
  if (dtype != given && !widens) return lz_decline(call, "a dtype that loses precision");
  if (!lz_arg_is_none(call, 1) && lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_COMPLEX)) {
    return lz_decline(call, "a complex order");
  }
  double order = lz_arg_is_none(call, 1) ? 2 : lz_arg_real(call, 1);
  lz_reduction reduction = lz_arg_reduction(call, 2, 3);
  if (reduction.count == 0 && (order < 0 || isinf(order))) return lz_decline(call, "an empty dimension");
  call->dtype = lz_dtype_real(dtype);
  return lz_vector_norm(&reduction, lz_arg_as(call, 0, lz_dtype_widen(dtype)), order);
}

lz_value lz_limit_norm(lz_value x, lz_axes axes, double order, lz_value limit) {
  lz_shape shape = lz_shape_of(x);
  lz_reduction reduction = {axes, lz_shape_count(lz_shape_pick(shape, axes)), lz_shape_collapse(shape, axes)};
  lz_value norms = lz_vector_norm(&reduction, x, order);
  return lz_select(lz_gt(norms, limit), lz_mul(x, lz_div(limit, lz_plus(norms, 1e-7))), x);
}

static lz_value renorm(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0);
  if (lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_COMPLEX) ||
      lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 3)), LZ_KIND_COMPLEX) || lz_count(x) == 0) {
    return lz_decline(call, "complex numbers or an empty tensor");
  }
  double order = lz_arg_real(call, 1);
  if (lz_rank(x) < 2 || !(order > 0) || !(lz_arg_real(call, 3) >= 0)) {
    return lz_fail(call, "needs at least 2 dimensions, a positive p and a maxnorm that is not negative");
  }
  lz_axes others = lz_axes_range(0, lz_rank(x)) & ~lz_axis(lz_arg_dim(call, 2, lz_rank(x)));
  return lz_limit_norm(x, others, order, lz_arg_wide(call, 3));
}

// Of integers, which CUDA takes and the CPU does not. Equal limits stand for the range of the data.
static lz_value histc(lz_call *call) {
  const int64_t bins = lz_arg_int(call, 1);
  if (bins <= 0) return lz_fail(call, "bins must be > 0");
  if (lz_arg_real(call, 2) > lz_arg_real(call, 3)) return lz_fail(call, "max must be larger than min");
  lz_value x = lz_flatten(lz_arg_as(call, 0, LZ_I64));
  lz_value low = lz_arg_as(call, 2, LZ_I64), high = lz_arg_as(call, 3, LZ_I64);
  if (lz_count(x)) {
    lz_value is_open = lz_eq(low, high);
    low = lz_select(is_open, lz_reduce(LZ_MIN, x, lz_axis(0)), low);
    high = lz_select(is_open, lz_reduce(LZ_MAX, x, lz_axis(0)), high);
  }
  lz_value margin = lz_convert(lz_eq(low, high), LZ_I64);
  low = lz_sub(low, margin);
  high = lz_add(high, margin);
  lz_value bin = lz_div(lz_mul(lz_sub(x, low), lz_int_like(x, bins)), lz_sub(high, low));
  bin = lz_select(lz_and(lz_ge(x, low), lz_le(x, high)), lz_min(bin, lz_int_like(x, bins - 1)),
                  lz_int_like(x, -1));
  lz_value counts = lz_scatter(LZ_ADD, lz_zeros(call->graph, LZ_I64, LZ_SHAPE(bins)), lz_unsqueeze(bin, 1),
                               lz_axis(0), lz_broadcast(lz_int_like(x, 1), lz_shape_of(x)));
  return lz_convert(counts, call->dtype);
}

// clang-format off
LZ_OP_FAMILY(statistics,
  {"var", "correction", var, LZ_KIND_INEXACT},
  {"std", "correction", std, LZ_KIND_INEXACT},
  {"var_mean", "correction", var_mean, LZ_KIND_INEXACT},
  {"std_mean", "correction", std_mean, LZ_KIND_INEXACT},
  {"linalg_vector_norm", "default", norm, LZ_KIND_INEXACT},
  {"norm", "Scalar ScalarOpt_dtype", norm, LZ_KIND_INEXACT, LZ_OP_FOREACH},
  {"norm", "ScalarOpt_dim ScalarOpt_dim_dtype", norm, LZ_KIND_INEXACT},
  {"histc", "default", histc, LZ_KIND_INTEGER},
  {"renorm", "default", renorm, LZ_KIND_FLOAT})
// clang-format on
