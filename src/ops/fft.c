// The three transforms that all of torch.fft is made of. Their arguments start (self, dim, normalization).
#include <math.h>

#include "ops/formula.h"
#include "tensor/layout.h"

enum { kMostFftDims = 3 };  // Of one StableHLO op.
enum { kUnscaled, kByRootOfLength, kByLength };

static lz_value signal_arg(lz_call *call) {
  lz_require_support(call, LZ_FFT, call->dtype);
  return call->dtype == lz_wide_dtype(call) ? lz_arg_value(call, 0) : lz_decline(call, "16-bit floats");
}

static lz_shape dims_arg(lz_call *call, lz_value x) {
  int rank = lz_rank(x);
  lz_shape dims = lz_arg_ints(call, 1);
  if (dims.rank == 0) lz_decline(call, "no dimensions");
  lz_axes seen = 0;
  for (int i = 0; i < dims.rank; i++) {
    if (dims.dims[i] < 0 || dims.dims[i] >= rank || lz_axes_has(seen, (int)dims.dims[i])) {
      lz_fail(call, "dim %s must name distinct dimensions from 0 to %d", LZ_SHOW(dims), rank - 1);
      return (lz_shape){0};
    }
    if (lz_dim(x, (int)dims.dims[i]) == 0) lz_decline(call, "an empty signal");
    seen |= lz_axis((int)dims.dims[i]);
  }
  return dims;
}

static lz_axes axes_of(lz_shape dims) {
  lz_axes axes = 0;
  for (int i = 0; i < dims.rank; i++) axes |= lz_axis((int)dims.dims[i]);
  return axes;
}

// As lz_fft, but also of an empty batch.
static lz_value fft(lz_value x, lz_fft_kind kind, int rank, int64_t real_length) {
  if (lz_count(x) > 0) return lz_fft(x, kind, rank, real_length);
  lz_shape shape = lz_shape_of(x);
  lz_dtype complex = lz_dtype_complex(lz_dtype_of(x));
  if (kind == LZ_FFT_FROM_REAL) shape.dims[shape.rank - 1] = lz_dim(x, -1) / 2 + 1;
  if (kind == LZ_FFT_TO_REAL) shape.dims[shape.rank - 1] = real_length;
  return lz_zeros(lz_graph_of(x), kind == LZ_FFT_TO_REAL ? lz_dtype_real(complex) : complex, shape);
}

// Transforms the last few of `dims`, and removes them from the list.
static lz_value transform_last(lz_value x, lz_shape *dims, lz_fft_kind kind, int64_t real_length) {
  int count = dims->rank < kMostFftDims ? dims->rank : kMostFftDims;
  dims->rank -= count;
  lz_shape last = lz_shape_from(dims->dims + dims->rank, count);
  lz_axes others = lz_axes_range(0, lz_rank(x)) & ~axes_of(last);
  lz_shape order = lz_shape_join(lz_axes_list(others), last);
  return lz_transpose(fft(lz_transpose(x, order), kind, count, real_length), lz_permutation_inverse(order));
}

static lz_value transform_all(lz_value x, lz_shape dims, lz_fft_kind kind) {
  while (dims.rank > 0) x = transform_last(x, &dims, kind, 0);
  return x;
}

// `signal` is the shape on the side that has all its elements. XLA's inverse has already divided by the
// length.
static lz_value normalized(lz_call *call, lz_value result, lz_shape signal, lz_shape dims, bool is_inverse) {
  double length = 1;
  for (int i = 0; i < dims.rank; i++) length *= (double)signal.dims[dims.dims[i]];
  int64_t mode = lz_arg_int(call, 2);
  if (mode < kUnscaled || mode > kByLength) return lz_fail(call, "unknown normalization");
  double scale = pow(length, is_inverse - (double)mode / 2);
  if (scale == 1) return result;
  if (!lz_is(result, LZ_KIND_COMPLEX)) return lz_times(result, scale);
  return lz_complex(lz_times(lz_real(result), scale), lz_times(lz_imag(result), scale));
}

// As MKL and cuFFT leave it: the batch, then the dimensions in `inner`, each in the input's order, and then
// `innermost` unless that is -1. A resized `out=` tensor is contiguous.
static void set_layout(lz_call *call, lz_shape inner, int64_t innermost) {
  if (call->form == LZ_FORM_OUT || lz_arg_at(call, 0)->kind != LZ_ARG_TENSOR) return;
  lz_shape input = lz_tensor_order(&lz_arg_at(call, 0)->tensor), parts[3] = {0};
  for (int i = 0; i < input.rank; i++) {
    int64_t dim = input.dims[i];
    lz_shape *part = &parts[dim == innermost ? 2 : lz_axes_has(axes_of(inner), (int)dim)];
    part->dims[part->rank++] = dim;
  }
  lz_set_result_order(call, 0, lz_shape_join(lz_shape_join(parts[0], parts[1]), parts[2]));
}

static lz_value complex_to_complex(lz_call *call) {
  lz_value x = signal_arg(call);
  lz_shape dims = dims_arg(call, x);
  if (lz_failed(call)) return NULL;
  set_layout(call, dims, -1);
  bool is_inverse = !lz_arg_bool(call, 3);
  lz_value result = transform_all(x, dims, is_inverse ? LZ_FFT_INVERSE : LZ_FFT_FORWARD);
  return normalized(call, result, lz_shape_of(x), dims, is_inverse);
}

static lz_value real_to_complex(lz_call *call) {
  lz_value x = signal_arg(call);
  lz_shape dims = dims_arg(call, x), rest = dims;
  if (lz_failed(call)) return NULL;
  set_layout(call, dims, dims.dims[dims.rank - 1]);
  bool is_one_sided = lz_arg_bool(call, 3);
  lz_value partial = is_one_sided ? transform_last(x, &rest, LZ_FFT_FROM_REAL, 0)
                                  : lz_convert(x, lz_dtype_complex(call->dtype));
  return normalized(call, transform_all(partial, rest, LZ_FFT_FORWARD), lz_shape_of(x), dims, false);
}

static lz_value complex_to_real(lz_call *call) {
  lz_value x = signal_arg(call);
  lz_shape dims = dims_arg(call, x);
  int64_t length = lz_arg_int(call, 3);
  if (length < 1) lz_fail(call, "the signal needs at least one element");
  if (lz_failed(call)) return NULL;
  int last = (int)dims.dims[dims.rank - 1];
  if (lz_dim(x, last) < length / 2 + 1) return lz_decline(call, "a spectrum that is too short");
  // The real transform must come after the others.
  lz_shape first = lz_shape_from(dims.dims, dims.rank - 1), real = LZ_SHAPE(last);
  set_layout(call, first, last);
  x = transform_all(lz_slice_along(x, last, 0, length / 2 + 1), first, LZ_FFT_INVERSE);
  lz_value result = transform_last(x, &real, LZ_FFT_TO_REAL, length);
  return normalized(call, result, lz_shape_of(result), dims, true);
}

LZ_OP_FAMILY(fft,  //
             {"_fft_c2c", "default", complex_to_complex, LZ_KIND_COMPLEX},
             {"_fft_r2c", "default", real_to_complex, LZ_KIND_FLOAT},
             {"_fft_c2r", "default", complex_to_real, LZ_KIND_COMPLEX})
