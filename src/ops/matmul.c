// Products of matrices and vectors.
#include <inttypes.h>

#include "ops/formula.h"
#include "ops/strides.h"
#include "tensor/layout.h"

typedef struct factors {
  lz_value a, b;
} factors;

static void check_factors(lz_call *call, lz_value a, lz_value b, int a_rank, int b_rank) {
  int64_t a_inner = lz_dim(a, -1), b_inner = lz_dim(b, b_rank == 1 ? -1 : -2);
  if (lz_rank(a) != a_rank || lz_rank(b) != b_rank) {
    lz_fail(call, "cannot multiply %s by %s: expected %d and %d dimensions", LZ_SHOW(lz_shape_of(a)),
            LZ_SHOW(lz_shape_of(b)), a_rank, b_rank);
  } else if (a_inner != b_inner) {
    lz_fail(call, "cannot multiply %s by %s: inner sizes %" PRId64 " and %" PRId64 " differ",
            LZ_SHOW(lz_shape_of(a)), LZ_SHOW(lz_shape_of(b)), a_inner, b_inner);
  } else if (a_rank == 3 && lz_dim(a, 0) != lz_dim(b, 0)) {
    lz_fail(call, "cannot multiply %s by %s: batch sizes %" PRId64 " and %" PRId64 " differ",
            LZ_SHOW(lz_shape_of(a)), LZ_SHOW(lz_shape_of(b)), lz_dim(a, 0), lz_dim(b, 0));
  }
}

// Arguments `first` and `first + 1`, checked to have these ranks, one dtype and sizes that fit.
static factors factors_at(lz_call *call, int first, int a_rank, int b_rank) {
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 1));
  lz_value a = lz_arg_value(call, first), b = lz_arg_value(call, first + 1);
  check_factors(call, a, b, a_rank, b_rank);
  return lz_is(a, LZ_KIND_FLOAT8) ? (factors){lz_convert(a, LZ_F32), lz_convert(b, LZ_F32)} : (factors){a, b};
}

static lz_value matrix_product(lz_call *call, int first, int rank) {
  factors f = factors_at(call, first, rank, rank);
  return lz_matmul(f.a, f.b);
}

static lz_value vector_product(lz_call *call, int first) {
  factors f = factors_at(call, first, 2, 1);
  return lz_flatten(lz_matmul(f.a, lz_reshape(f.b, LZ_SHAPE(lz_count(f.b), 1))));
}

// beta * self + alpha * product, for arguments (self, a, b, beta, alpha). With a beta of 0, NaN in self is
// ignored.
static lz_value accumulate(lz_call *call, lz_value product) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_shape shape = lz_shape_of(product), joint = lz_arg_shape(call, 0);
  if (!lz_shape_broadcast(&joint, shape.dims, shape.rank) || !lz_shape_equal(&joint, &shape)) {
    return lz_fail(call, "cannot add %s to a product of shape %s", LZ_SHOW(lz_arg_shape(call, 0)),
                   LZ_SHOW(shape));
  }
  lz_value scaled = lz_scale_by_arg(call, 4, lz_convert(product, lz_wide_dtype(call)));
  return lz_arg_equals(call, 3, 0) ? scaled : lz_add(scaled, lz_scale_by_arg(call, 3, lz_arg_wide(call, 0)));
}

static lz_value mm(lz_call *call) { return matrix_product(call, 0, 2); }
static lz_value bmm(lz_call *call) { return matrix_product(call, 0, 3); }
static lz_value mv(lz_call *call) { return vector_product(call, 0); }
static lz_value addmm(lz_call *call) { return accumulate(call, matrix_product(call, 1, 2)); }
static lz_value baddbmm(lz_call *call) { return accumulate(call, matrix_product(call, 1, 3)); }
static lz_value addmv(lz_call *call) { return accumulate(call, vector_product(call, 1)); }

// The sum over the batch joins the inner dimension.
static lz_value addbmm(lz_call *call) {
  factors f = factors_at(call, 1, 3, 3);
  int64_t inner = lz_dim(f.b, 0) * lz_dim(f.b, 1);
  lz_value a = lz_reshape(lz_swap_dims(f.a, 0, 1), LZ_SHAPE(lz_dim(f.a, 1), inner));
  lz_value product = lz_matmul(a, lz_reshape(f.b, LZ_SHAPE(inner, lz_dim(f.b, 2))));
  lz_shape self = lz_arg_shape(call, 0);
  if (call->form == LZ_FORM_IN_PLACE && !lz_shape_equal(&self, &product->type->shape))
    return lz_decline(call, "an in-place call, which PyTorch's kernel would resize");
  return accumulate(call, product);
}

static lz_value addr(lz_call *call) {
  bool is_plain = call->dtype != LZ_BOOL;
  for (int i = 0; i < 3; i++) is_plain &= lz_arg_dtype(lz_arg_at(call, i)) == call->dtype;
  if (!is_plain) return lz_decline(call, "booleans or mixed dtypes");
  lz_value a = lz_arg_wide(call, 1), b = lz_arg_wide(call, 2);
  if (lz_rank(a) != 1 || lz_rank(b) != 1)
    return lz_fail(call, "expected two vectors, but got %s and %s", LZ_SHOW(lz_shape_of(a)),
                   LZ_SHOW(lz_shape_of(b)));
  lz_shape shape = LZ_SHAPE(lz_count(a), lz_count(b)), self = lz_arg_shape(call, 0);
  if (lz_shape_equal(&self, &shape)) lz_set_result_order(call, 0, lz_pointwise_order(call->args, 1, &shape));
  return accumulate(
      call, lz_mul(lz_broadcast_along(a, shape, lz_axis(0)), lz_broadcast_along(b, shape, lz_axis(1))));
}

static lz_value inner_product(lz_call *call, bool conjugates) {
  factors f = factors_at(call, 0, 1, 1);
  lz_dtype wide = lz_wide_dtype(call);
  return lz_sum(lz_mul(lz_convert(conjugates ? lz_conj(f.a) : f.a, wide), lz_convert(f.b, wide)), lz_axis(0));
}

static lz_value dot(lz_call *call) { return inner_product(call, false); }
static lz_value vdot(lz_call *call) { return inner_product(call, true); }

// ---- Scaled products of float8 matrices ----

// at::blas::ScalingType.
enum { kTensorWise, kRowWise };

static bool is_scale(const lz_arg *scale, int64_t recipe, lz_shape row_wise) {
  if (lz_arg_dtype(scale) != LZ_F32) return false;
  lz_shape shape = scale->kind == LZ_ARG_TENSOR ? lz_tensor_shape(&scale->tensor) : LZ_SCALAR_SHAPE;
  return recipe == kTensorWise ? lz_shape_count(shape) == 1 : lz_shape_equal(&shape, &row_wise);
}

// Whether the scales are a number for each matrix, or for each row of the first and column of the second.
static bool are_scales(const lz_call *call, const lz_arg *of_a, const lz_arg *of_b, int64_t recipe) {
  return is_scale(of_a, recipe, LZ_SHAPE(lz_arg_shape(call, 0).dims[0], 1)) &&
         is_scale(of_b, recipe, LZ_SHAPE(1, lz_arg_shape(call, 1).dims[1]));
}

static lz_value scaled_by(lz_call *call, lz_value x, const lz_arg *scale) {
  lz_value factor = lz_read_arg(call, scale, LZ_F32);
  return lz_mul(x, lz_count(factor) == 1 ? lz_reshape(factor, LZ_SCALAR_SHAPE) : factor);
}

static lz_value scaled_product(lz_call *call, const lz_arg *of_a, const lz_arg *of_b, int bias_index,
                               int dtype_index) {
  if (!lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_FLOAT8)) return lz_decline(call, "no float8");
  lz_value a = lz_arg_as(call, 0, LZ_F32), b = lz_arg_as(call, 1, LZ_F32);
  check_factors(call, a, b, 2, 2);
  lz_value result = scaled_by(call, scaled_by(call, lz_matmul(a, b), of_a), of_b);
  if (!lz_arg_is_none(call, bias_index)) {
    lz_value bias = lz_arg_as(call, bias_index, LZ_F32);
    if (lz_count(bias) != lz_dim(b, 1)) {
      lz_fail(call, "the product has %" PRId64 " columns, but the bias is %s", lz_dim(b, 1),
              LZ_SHOW(lz_shape_of(bias)));
    }
    result = lz_add(result, lz_flatten(bias));
  }
  call->dtype = lz_arg_dtype_or(call, dtype_index, call->outs ? lz_arg_dtype(call->outs) : call->dtype);
  return lz_narrow(call, result);
}

// As on PyTorch's CPU, `scale_result` has no effect.
static lz_value scaled_mm(lz_call *call) {
  enum { kScaleA = 2, kScaleB, kBias, kScaleResult, kDtype };
  const lz_arg *of_a = lz_arg_at(call, kScaleA), *of_b = lz_arg_at(call, kScaleB);
  if (!are_scales(call, of_a, of_b, kTensorWise) && !are_scales(call, of_a, of_b, kRowWise))
    return lz_decline(call, "other scales");
  return scaled_product(call, of_a, of_b, kBias, kDtype);
}

// The entry of a list of one, `if_empty`, or -1.
static int64_t only_int(lz_call *call, int index, int64_t if_empty) {
  lz_shape list = lz_arg_ints(call, index);
  return list.rank == 0 ? if_empty : list.rank == 1 ? list.dims[0] : -1;
}

static lz_value scaled_mm_v2(lz_call *call) {
  enum { kScalesA = 2, kRecipeA, kSwizzleA, kScalesB, kRecipeB, kSwizzleB, kBias, kDtype, kContracted };
  const lz_arg *of_a = lz_arg_at(call, kScalesA), *of_b = lz_arg_at(call, kScalesB);
  int64_t recipe = only_int(call, kRecipeA, -1);
  if ((recipe != kTensorWise && recipe != kRowWise) || only_int(call, kRecipeB, -1) != recipe ||
      only_int(call, kSwizzleA, 0) || only_int(call, kSwizzleB, 0) || of_a->count != 1 || of_b->count != 1 ||
      !are_scales(call, of_a->list, of_b->list, recipe)) {
    return lz_decline(call, "other scales");
  }
  lz_shape contracted = lz_arg_ints(call, kContracted);
  if (contracted.rank && (contracted.rank != 2 || lz_wrap_dim(call, contracted.dims[0], 2) != 1 ||
                          lz_wrap_dim(call, contracted.dims[1], 2) != 0)) {
    return lz_fail(call, "contraction_dim must be (1, 0), not %s", LZ_SHOW(contracted));
  }
  return scaled_product(call, of_a->list, of_b->list, kBias, kDtype);
}

// clang-format off
LZ_OP_FAMILY(matmul,
  {"mm", "default", mm, LZ_KIND_NUMBER | LZ_KIND_FLOAT8},
  {"bmm", "default", bmm, LZ_KIND_NUMBER | LZ_KIND_FLOAT8},
  {"mv", "default", mv, LZ_KIND_NUMBER},
  {"addmm", "default", addmm, LZ_KIND_NUMBER | LZ_KIND_FLOAT8},
  {"baddbmm", "default", baddbmm, LZ_KIND_NUMBER},
  {"addmv", "default", addmv, LZ_KIND_NUMBER | LZ_KIND_FLOAT8},
  {"addbmm", "default", addbmm, LZ_KIND_NUMBER},
  {"addr", "default", addr, LZ_KIND_ANY},
  {"dot", "default", dot, LZ_KIND_NUMBER},
  {"vdot", "default", vdot, LZ_KIND_NUMBER},
  {"_scaled_mm", "default", scaled_mm, LZ_KIND_FLOAT8},
  {"_scaled_mm_v2", "default", scaled_mm_v2, LZ_KIND_FLOAT8})
// clang-format on
