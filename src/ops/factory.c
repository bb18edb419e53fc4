// Tensors made from a few numbers. PyTorch's factories allocate the result and call these `out=` overloads.
#include <math.h>

#include "ops/indices.h"

static bool adopt_out_dtype(lz_call *call, int kinds) {
  if (call->outs && lz_dtype_is(call->outs[0].tensor.dtype, kinds)) {
    call->dtype = call->outs[0].tensor.dtype;
  } else {
    lz_decline(call, "this dtype");
  }
  return !lz_failed(call);
}

static bool all_numbers_are(const lz_call *call, int kinds) {
  for (int i = 0; i < call->arg_count; i++) {
    if (!lz_dtype_is(lz_arg_dtype(&call->args[i]), kinds)) return false;
  }
  return true;
}

// Doubles hold every integer up to this one.
static const double kLargestExact = 0x1p53;

static lz_value arange(lz_call *call) {
  if (!adopt_out_dtype(call, LZ_KIND_REAL)) return NULL;
  bool integers = all_numbers_are(call, LZ_KIND_BITS);
  if (!all_numbers_are(call, LZ_KIND_ORDERED) || (!integers && !lz_dtype_is(call->dtype, LZ_KIND_FLOAT))) {
    return lz_decline(call, "bounds that the dtype cannot hold");
  }
  double start = lz_arg_real(call, 0), end = lz_arg_real(call, 1), step = lz_arg_real(call, 2);
  double count = ceil((end - start) / step);
  if (step == 0 || !(step > 0 ? end >= start : end <= start) || !(count < kLargestExact)) {
    return lz_fail(call, "unsupported range: cannot count from %g to %g in steps of %g", start, end, step);
  }
  if (fmax(fabs(start), fabs(end)) > kLargestExact / 2) return lz_decline(call, "very large bounds");

  lz_value x = lz_iota(call->graph, LZ_I64, LZ_SHAPE((int64_t)count), 0);
  lz_dtype exact = integers ? LZ_I64 : LZ_F64;
  if (step != 1) x = lz_mul(lz_convert(x, exact), lz_arg_as(call, 2, exact));
  if (start != 0) x = lz_add(lz_convert(x, exact), lz_arg_as(call, 0, exact));
  return lz_convert(x, call->dtype);
}

// The first half counts up from the start and the second down from the end, so that both are exact.
static lz_value evenly_spaced(lz_call *call, lz_dtype dtype) {
  int64_t count = lz_arg_int(call, 2);
  if (count < 0) return lz_fail(call, "the number of steps must not be negative");
  if (!lz_dtype_is(dtype, LZ_KIND_COMPLEX) && !all_numbers_are(call, LZ_KIND_ORDERED)) {
    return lz_decline(call, "complex bounds");
  }
  lz_value start = lz_arg_as(call, 0, dtype), end = lz_arg_as(call, 1, dtype);
  if (count < 2) return lz_broadcast(start, LZ_SHAPE(count));
  lz_value i = lz_iota(call->graph, lz_index_dtype(count), LZ_SHAPE(count), 0),
           last = lz_int_like(i, count - 1);
  lz_value step = lz_div(lz_sub(end, start), lz_convert(last, dtype));
  lz_value is_early = lz_lt(i, lz_int_like(i, count / 2));
  lz_value steps = lz_convert(lz_select(is_early, i, lz_sub(i, last)), dtype);
  return lz_add(lz_select(is_early, start, end), lz_mul(step, steps));
}

// Integers are left to the host: truncation would magnify a difference in the last bit.
static lz_value linspace(lz_call *call) {
  if (!adopt_out_dtype(call, LZ_KIND_INEXACT)) return NULL;
  return evenly_spaced(call, lz_wide_dtype(call));
}

static lz_value logspace(lz_call *call) {
  if (!adopt_out_dtype(call, LZ_KIND_FLOAT)) return NULL;
  return lz_narrow(call, lz_pow(lz_arg_as(call, 3, LZ_F64), evenly_spaced(call, LZ_F64)));
}

// clang-format off
LZ_OP_FAMILY(factory,
  {"arange", "start_out", arange, LZ_KIND_ANY},
  {"linspace", "out", linspace, LZ_KIND_ANY},
  {"logspace", "out", logspace, LZ_KIND_ANY})
// clang-format on
