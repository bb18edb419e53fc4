// Distributions whose elements are drawn one by one, and the layers that use them. PyTorch's factories, such
// as `randn` and `randint`, are composites of these.
#include <inttypes.h>
#include <math.h>

#include "ops/formula.h"
#include "ops/stream.h"

// ---- Continuous ----

// The real and imaginary parts of a complex tensor are drawn along a last dimension.
static lz_shape parts_shape(lz_call *call, lz_shape shape) {
  return lz_dtype_is(call->dtype, LZ_KIND_COMPLEX) ? lz_shape_insert(shape, shape.rank, 2) : shape;
}

static lz_value join_parts(lz_call *call, lz_value parts, lz_shape shape) {
  if (!lz_dtype_is(call->dtype, LZ_KIND_COMPLEX)) return parts;
  lz_value real = lz_slice_along(parts, shape.rank, 0, 1);
  return lz_reshape(lz_complex(real, lz_slice_along(parts, shape.rank, 1, 1)), shape);
}

// From argument `first` up to the next, in the real type of the call's dtype.
static lz_value draw_between(lz_call *call, int first, lz_shape shape) {
  lz_dtype dtype = lz_dtype_real(call->dtype), wide = lz_dtype_widen(dtype);
  double from = lz_arg_real(call, first), to = lz_arg_real(call, first + 1),
         largest = lz_largest_finite(dtype);
  if (!(from <= to && from >= -largest && to <= largest && to - from <= largest)) {
    return lz_fail(call, "[%g, %g) is no range of %s", from, to, lz_dtype_name(dtype));
  }
  lz_value low = lz_arg_as(call, first, wide), high = lz_arg_as(call, first + 1, wide),
           span = lz_sub(high, low);
  lz_value x = lz_convert(lz_add(lz_mul(lz_draw_uniform(call, dtype, shape), span), low), dtype);
  // Rounding can reach the upper end, which is excluded.
  lz_value is_inside = lz_lt(x, lz_arg_as(call, first + 1, dtype));
  return lz_select(is_inside, x, lz_arg_as(call, first, dtype));
}

static lz_value uniform(lz_call *call) {
  lz_shape shape = lz_arg_shape(call, 0);
  return join_parts(call, draw_between(call, 1, parts_shape(call, shape)), shape);
}

// The mean is argument `first`, and the standard deviation the next.
static lz_value draw_normal(lz_call *call, int first, lz_shape shape) {
  lz_dtype real = lz_dtype_widen(lz_dtype_real(call->dtype));
  lz_value mean = lz_arg_as(call, first, real), deviation = lz_arg_as(call, first + 1, real);
  if (lz_arg_at(call, first + 1)->kind == LZ_ARG_TENSOR) {
    lz_value is_valid = lz_ge(deviation, lz_const_like(deviation, 0));
    lz_check_values_at_run_time(call, lz_not(is_valid), "every element of std must be at least 0");
  } else if (!(lz_arg_real(call, first + 1) >= 0)) {
    return lz_fail(call, "std must be at least 0, but is %g", lz_arg_real(call, first + 1));
  }
  if (lz_dtype_is(call->dtype, LZ_KIND_COMPLEX)) deviation = lz_times(deviation, M_SQRT1_2);
  lz_value noise = lz_draw_normal(call, real, parts_shape(call, shape));
  return join_parts(call, lz_add(lz_mul(noise, deviation), mean), shape);
}

static lz_value fill_normal(lz_call *call) { return draw_normal(call, 1, lz_arg_shape(call, 0)); }

static lz_value normal(lz_call *call) {
  lz_shape shape = lz_arg_shape(call, 0), other = lz_arg_shape(call, 1);
  bool has_means = lz_arg_at(call, 0)->kind == LZ_ARG_TENSOR;
  call->dtype = lz_arg_dtype(lz_arg_at(call, has_means ? 0 : 1));
  if (!lz_shape_broadcast(&shape, other.dims, other.rank)) {
    return lz_fail(call, "a mean of %s and a std of %s do not broadcast", LZ_SHOW(lz_arg_shape(call, 0)),
                   LZ_SHOW(other));
  }
  if (!lz_dtype_is(call->dtype, LZ_KIND_FLOAT) ||
      lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_COMPLEX)) {
    return lz_decline(call, "parameters that are not floats");
  }
  return draw_normal(call, 0, shape);
}

static void require_positive(lz_call *call, int index, const char *name) {
  double value = lz_arg_real(call, index);
  if (!(value > 0)) lz_fail(call, "%s must be positive, but is %g", name, value);
}

static lz_value log_normal(lz_call *call) {
  require_positive(call, 2, "std");
  return lz_exp(fill_normal(call));
}

static lz_value exponential(lz_call *call) {
  require_positive(call, 1, "lambda");
  lz_value rate = lz_arg_wide(call, 1);
  return lz_div(lz_draw_exponential(call, call->dtype, lz_arg_shape(call, 0)), rate);
}

static lz_value cauchy(lz_call *call) {
  require_positive(call, 2, "sigma");
  lz_value median = lz_arg_wide(call, 1), sigma = lz_arg_wide(call, 2);
  lz_value angle =
      lz_times(lz_plus(lz_draw_open_uniform(call, call->dtype, lz_arg_shape(call, 0)), -0.5), M_PI);
  return lz_add(median, lz_mul(sigma, lz_tan(angle)));
}

// ---- Discrete ----

static lz_value geometric(lz_call *call) {
  double p = lz_arg_real(call, 1);
  if (!(p > 0 && p < 1)) return lz_fail(call, "p must lie strictly between 0 and 1, but is %g", p);
  lz_value waits = lz_draw_exponential(call, call->dtype, lz_arg_shape(call, 0));
  lz_value rate = lz_runtime_scalar(call->graph, lz_dtype_of(waits), lz_scalar_real(-log1p(-p)));
  return lz_narrow(call, lz_ceil(lz_div(waits, rate)));
}

// Bools of argument 0's shape, true with the probability in argument `index`.
static lz_value draw_coins(lz_call *call, int index) {
  const lz_arg *arg = lz_arg_at(call, index);
  bool is_tensor = arg->kind == LZ_ARG_TENSOR;
  if (is_tensor && !lz_dtype_is(arg->tensor.dtype, LZ_KIND_FLOAT)) {
    return lz_fail(call, "probabilities must be floats, not %s", lz_dtype_name(arg->tensor.dtype));
  }
  if (!is_tensor && !(lz_arg_real(call, index) >= 0 && lz_arg_real(call, index) <= 1)) {
    return lz_fail(call, "p must be from 0 to 1, but is %g", lz_arg_real(call, index));
  }
  lz_shape shape = lz_arg_shape(call, 0);
  lz_value p = lz_arg_as(call, index, is_tensor ? lz_dtype_widen(arg->tensor.dtype) : LZ_F32);
  if (is_tensor) {
    lz_check_values_at_run_time(call, lz_is_no_probability(p), "every probability must be from 0 to 1");
    p = lz_broadcast(p, shape);
  }
  return lz_lt(lz_draw_uniform(call, lz_dtype_of(p), shape), p);
}

static lz_value fill_bernoulli(lz_call *call) { return lz_narrow(call, draw_coins(call, 1)); }
static lz_value bernoulli(lz_call *call) { return lz_narrow(call, draw_coins(call, 0)); }

// Whole numbers from `from` to just below argument `to_index`, or if that is no number to the dtype's last.
static lz_value draw_range(lz_call *call, int64_t from, int to_index) {
  bool is_float = lz_dtype_is(call->dtype, LZ_KIND_FLOAT);
  int64_t highest = lz_last_whole_number(call->dtype), last = highest;
  int64_t lowest = is_float ? -highest : lz_dtype_lowest(call->dtype).integer;
  if (lz_arg_at(call, to_index)->kind == LZ_ARG_SCALAR) {
    int64_t to = lz_arg_int(call, to_index);
    if (from >= to) return lz_fail(call, "the range from %" PRId64 " to %" PRId64 " is empty", from, to);
    last = to - 1;
  }
  if (from < lowest || last > highest || from > last)
    return lz_decline(call, "a range that the dtype cannot hold");
  // 0 stands for 2^64.
  lz_value count = lz_runtime_bits(call->graph, LZ_U64, (lz_bits){{(uint64_t)last - (uint64_t)from + 1}});
  lz_value start = lz_runtime_scalar(call->graph, LZ_I64, lz_scalar_int(from));
  lz_value bits = lz_draw_bits(call, LZ_U64, lz_arg_shape(call, 0)), within = lz_rem(bits, count);
  return lz_narrow(call, lz_add(lz_convert(lz_select(lz_equals(count, 0), bits, within), LZ_I64), start));
}

static lz_value random_to(lz_call *call) { return draw_range(call, 0, 1); }
static lz_value random_from(lz_call *call) { return draw_range(call, lz_arg_int(call, 1), 2); }

// ---- Layers ----

static lz_value keep_where(lz_value mask, lz_value x, lz_value scale) {
  return lz_mul(x, lz_select(mask, scale, lz_const_like(scale, 0)));
}

static lz_value dropout(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0);
  if (!lz_arg_is_none(call, 2) && !lz_arg_bool(call, 2)) {
    lz_set_result(call, 1, lz_broadcast(lz_const_int(call->graph, LZ_BOOL, true), lz_shape_of(x)));
    return x;
  }
  double p = lz_arg_real(call, 1);
  lz_value kept = lz_not(draw_coins(call, 1));
  lz_set_result(call, 1, kept);
  return keep_where(kept, x, lz_derived_number(call, p == 1 ? 0 : 1 / (1 - p)));
}

static lz_value dropout_backward(lz_call *call) {
  lz_value grad = lz_arg_wide(call, 0), kept = lz_arg_as(call, 1, LZ_BOOL);
  return keep_where(kept, grad, lz_arg_wide(call, 2));
}

static lz_value rrelu(lz_call *call) {
  lz_value x = lz_arg_wide(call, 0), slopes;
  lz_value leaks = lz_le(x, lz_const_like(x, 0));
  if (lz_arg_bool(call, 4)) {
    lz_shape noise_shape = lz_arg_shape(call, 1);
    if (!lz_shape_equal(&noise_shape, &x->type->shape)) return lz_decline(call, "noise of another shape");
    slopes = lz_convert(draw_between(call, 2, noise_shape), lz_dtype_of(x));
    lz_write_arg(call, lz_arg_at(call, 1), lz_replace_where(lz_not(leaks), 1, slopes));
  } else {
    slopes = lz_derived_number(call, (lz_arg_real(call, 2) + lz_arg_real(call, 3)) / 2);
  }
  return lz_select(leaks, lz_mul(x, slopes), x);
}

// clang-format off
LZ_OP_FAMILY(random,
  {"uniform_", "default", uniform, LZ_KIND_INEXACT},
  {"normal_", "default", fill_normal, LZ_KIND_INEXACT},
  {"normal", "Tensor_float float_Tensor Tensor_Tensor", normal, LZ_KIND_ANY},
  {"log_normal_", "default", log_normal, LZ_KIND_FLOAT},
  {"exponential_", "default", exponential, LZ_KIND_FLOAT},
  {"cauchy_", "default", cauchy, LZ_KIND_FLOAT},
  {"geometric_", "default", geometric, LZ_KIND_REAL},
  {"bernoulli_", "float Tensor", fill_bernoulli, LZ_KIND_ORDERED},
  {"bernoulli", "default", bernoulli, LZ_KIND_FLOAT, LZ_OP_CASTS_OUT},
  {"random_", "default to", random_to, LZ_KIND_ORDERED},
  {"random_", "from", random_from, LZ_KIND_ORDERED},
  {"native_dropout", "default", dropout, LZ_KIND_FLOAT, LZ_OP_POINTWISE},
  {"native_dropout_backward", "default", dropout_backward, LZ_KIND_FLOAT, LZ_OP_POINTWISE, LZ_ARG(0)},
  {"rrelu_with_noise", "default", rrelu, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT})
