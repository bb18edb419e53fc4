// Places the kernel that rolls, and that pads with a mirror image or the edge.
#include "backends/cpu/passes/layers.h"

// By the dimensions of the value.
typedef struct {
  lz_shift_edge edge;
  lz_shift_axis axes[LZ_MAX_RANK];
  lz_value starts[LZ_MAX_RANK];  // Those that only the run knows.
} shifts;

static shifts no_shifts(lz_value x, lz_shift_edge edge) {
  shifts s = {edge};
  for (int dim = 0; dim < lz_rank(x); dim++) s.axes[dim] = (lz_shift_axis){lz_dim(x, dim), lz_dim(x, dim)};
  return s;
}

static bool is_still(const shifts *s, int dim) {
  return !s->starts[dim] && s->axes[dim].start == 0 && s->axes[dim].length == s->axes[dim].result_length;
}

// NULL if there are too many dimensions, after neighbours that stay still were joined.
static lz_value place_shifts(lz_rewriter *rewriter, lz_kernel_call call, const shifts *s, lz_value x) {
  const lz_storage_order stored = lz_storage_order_of(rewriter, x);
  const lz_shape dims = lz_permutation_inverse(stored.order);
  lz_shift_params params = {{s->edge, lz_dtype_bytes(lz_dtype_of(x))}};
  lz_shifting *shifting = &params.shifting;
  lz_value inputs[1 + LZ_SHIFT_RANK] = {lz_to_storage_order(&stored, x)};
  int input_count = 1;
  lz_shape shape = dims;
  for (int i = 0; i < dims.rank; i++) {
    const int dim = (int)dims.dims[i];
    const lz_shift_axis *axis = &s->axes[dim];
    shape.dims[i] = call == LZ_CALL_SHIFT ? axis->result_length : axis->length;
    if (i > 0 && is_still(s, dim) && is_still(s, (int)dims.dims[i - 1])) {
      lz_shift_axis *joined = &shifting->axes[shifting->rank - 1];
      joined->result_length = joined->length *= axis->length;
      continue;
    }
    if (shifting->rank == LZ_SHIFT_RANK) return NULL;
    if (s->starts[dim]) {
      const lz_dtype dtype = lz_index_dtype(2 * lz_count(x));
      params.start_bytes = lz_dtype_bytes(dtype);
      params.start_operands[shifting->rank] = input_count;
      if (lz_dtype_of(s->starts[dim]) != dtype) return NULL;
      inputs[input_count++] = s->starts[dim];
    }
    shifting->axes[shifting->rank++] = *axis;
  }
  const lz_type type = lz_type_make(lz_dtype_of(x), shape);
  lz_value y = lz_place_call(
      call, &params, &(lz_node_spec){.operands = inputs, .operand_count = input_count, LZ_DECLARE(type)});
  return lz_from_storage_order(rewriter, &stored, y);
}

lz_value lz_place_border(lz_rewriter *rewriter, const lz_node *node, lz_value x) {
  const lz_border_attrs *attrs = lz_node_attrs(node);
  const bool is_gradient = node->prim == LZ_BORDER_GRAD;
  if (is_gradient && lz_dtype_of(x) != LZ_F32) return NULL;
  shifts s = no_shifts(is_gradient ? node->results : x, attrs->reflects ? LZ_SHIFT_REFLECT : LZ_SHIFT_REPEAT);
  for (int i = 0; i < lz_rank(x) - 2; i++) {
    s.axes[2 + i].result_length += attrs->low[i] + attrs->high[i];
    s.axes[2 + i].start = -attrs->low[i];
  }
  return place_shifts(rewriter, is_gradient ? LZ_CALL_SHIFT_GRADIENT : LZ_CALL_SHIFT, &s, x);
}

// A roll is recorded as a slice of two copies of an array, end to end. Returns its dimension, or -1.
static int rolled_dim(const lz_node *slice) {
  const lz_node *twice = slice->prim == LZ_SLICE ? slice->operands[0]->node : NULL;
  if (!twice || twice->prim != LZ_CONCAT || twice->operand_count != 2 ||
      twice->operands[0] != twice->operands[1])
    return -1;
  const int dim = (int)twice->attrs[0];
  const lz_bounds *bounds = lz_node_attrs(slice);
  return bounds[dim].step == 1 && lz_type_equal(slice->results->type, twice->operands[0]->type) ? dim : -1;
}

// Rolls along other dimensions that only this one reads join it, and their own calls are left unused.
lz_value lz_place_roll(lz_rewriter *rewriter, const lz_node *node) {
  if (rolled_dim(node) < 0) return NULL;
  lz_value x = node->results;
  shifts s = no_shifts(x, LZ_SHIFT_WRAP);
  for (int dim; (dim = rolled_dim(x->node)) >= 0 && is_still(&s, dim);) {
    const lz_node *slice = x->node;
    if (slice->operand_count > 1) s.starts[dim] = rewriter->mapped[slice->operands[1 + dim]->id];
    s.axes[dim].start = ((const lz_bounds *)lz_node_attrs(slice))[dim].start;
    x = slice->operands[0]->node->operands[0];
    if (rewriter->uses[x->id] > 2) break;
  }
  return place_shifts(rewriter, LZ_CALL_SHIFT, &s, rewriter->mapped[x->id]);
}
