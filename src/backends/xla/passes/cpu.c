// Other forms for the nodes whose results XLA's CPU backend would spoil.
#include <math.h>

#include "ir/build.h"
#include "ir/program.h"

// ---- Grouped convolutions, which it fills with zeros between the groups. Zero times NaN is NaN. ----

// It has groups of features, but not of the batch.
static lz_value batch_groups_to_features(lz_value x, lz_general_conv_attrs *attrs) {
  int64_t groups = attrs->batch_groups;
  if (groups == 1) return x;
  lz_shape merged = lz_shape_of(x), split = lz_shape_insert(merged, 0, groups);
  merged.dims[0] = split.dims[1] /= groups;
  merged.dims[1] *= groups;
  attrs->feature_groups = groups;
  attrs->batch_groups = 1;
  return lz_reshape(lz_swap_dims(lz_reshape(x, split), 0, 1), merged);
}

static lz_value is_finite(lz_value x) { return lz_lt(lz_abs(x), lz_const_like(x, INFINITY)); }

// It has no groups in float64. So the finite numbers are convolved by themselves, and a float32 convolution
// of the signs finds the results that are not finite.
static lz_value convolve_float64(const lz_value *operands, const lz_general_conv_attrs *attrs) {
  lz_value finite[2], signs[2];
  for (int i = 0; i < 2; i++) {
    lz_value x = operands[i], is_number = is_finite(x);
    finite[i] = lz_select(is_number, x, lz_const_like(x, 0));
    signs[i] = lz_convert(lz_select(is_number, lz_sign(x), x), LZ_F32);
  }
  lz_value sums = lz_general_conv(finite[0], finite[1], attrs);
  lz_value special = lz_convert(lz_general_conv(signs[0], signs[1], attrs), LZ_F64);
  return lz_select(is_finite(special), sums, special);
}

static lz_value convolve_in_groups(const lz_node *node, lz_value x, lz_value weight) {
  lz_general_conv_attrs attrs = *(const lz_general_conv_attrs *)lz_node_attrs(node);
  if (attrs.feature_groups == 1 && attrs.batch_groups == 1) return NULL;
  x = batch_groups_to_features(x, &attrs);
  return lz_dtype_of(x) == LZ_F64 ? convolve_float64((lz_value[]){x, weight}, &attrs)
                                  : lz_general_conv(x, weight, &attrs);
}

// ---- Sums, of which it adds up to 32 elements of each dimension in turn: a million, over four. ----

enum { kMostInTurn = 64 };

static lz_value sum_by_dimensions(const lz_node *node, lz_value x) {
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  lz_axes axes = (lz_axes)attrs->axes;
  if (attrs->combiner != LZ_ADD || lz_shape_count(lz_shape_pick(lz_shape_of(x), axes)) <= kMostInTurn)
    return NULL;
  // A change of sign between two sums keeps XLA from joining them again.
  lz_shape dims = lz_axes_list(axes);
  for (int i = dims.rank - 1; i >= 0; i--) {
    x = lz_sum(x, lz_axis((int)dims.dims[i]));
    if (i > 0 || dims.rank % 2 == 0) x = lz_sub(lz_const_like(x, 0), x);
  }
  return x;
}

bool lz_guard_cpu(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  (void)rewriter;
  if (!lz_is(node->results, LZ_KIND_INEXACT)) return false;
  if (node->prim == LZ_GENERAL_CONV) *out_results = convolve_in_groups(node, operands[0], operands[1]);
  if (node->prim == LZ_REDUCE) *out_results = sum_by_dimensions(node, operands[0]);
  return *out_results != NULL;
}
