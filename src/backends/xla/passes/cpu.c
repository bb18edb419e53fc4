// Other forms for the nodes that XLA's CPU backend would spoil.
#include <math.h>

#include "backends/xla/passes/guards.h"
#include "ir/build.h"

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

// ---- Barriers, which it removes before it schedules. It then runs each node as early as it can. ----

// False, which XLA cannot tell before it has computed `awaited`.
static lz_value false_after(lz_value awaited) {
  lz_bounds corner[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(awaited); i++) corner[i] = (lz_bounds){0, 1, 1};
  lz_value x = lz_convert(lz_reshape(lz_slice(awaited, corner, NULL), LZ_SCALAR_SHAPE), LZ_F32);
  return lz_and(lz_lt(x, lz_const_like(x, 0)), lz_gt(lz_floor(x), lz_const_like(x, 0)));
}

// Makes the other results depend on the last. That takes a copy, which weights are spared if anything is not.
static bool enforce_barrier(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const int last = node->operand_count - 1;
  if (lz_count(operands[last]) == 0) return false;
  bool has_computed = false;
  for (int i = 0; i < last; i++) has_computed |= !lz_node_has(operands[i]->node, LZ_PRIM_PARAMETER);
  lz_graph *graph = lz_graph_of(operands[0]);
  lz_value results = lz_graph_add_like(graph, node, operands);
  if (graph->error) return true;
  lz_value never = false_after(results + last);
  for (int i = 0; i <= last; i++) {
    const bool stays = i == last || (has_computed && lz_node_has(operands[i]->node, LZ_PRIM_PARAMETER));
    out_results[i] = stays ? results + i : lz_select(never, lz_const_like(results + i, 0), results + i);
  }
  return true;
}

bool lz_guard_cpu(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  (void)rewriter;
  if (node->prim == LZ_BARRIER) return enforce_barrier(node, operands, out_results);
  if (!lz_is(node->results, LZ_KIND_INEXACT)) return false;
  if (node->prim == LZ_GENERAL_CONV) *out_results = convolve_in_groups(node, operands[0], operands[1]);
  if (node->prim == LZ_REDUCE) *out_results = sum_by_dimensions(node, operands[0]);
  return *out_results != NULL;
}
