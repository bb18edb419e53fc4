// Finds x * rsqrt(mean(x²) + epsilon) * scale, with or without the scale and with any 16-bit casts around its
// parts. It looks back from each node that could end one, so the call is made again as the pattern grows, and
// the shorter calls are left unused.
#include "backends/cpu/passes/layers.h"

// Values of the source program.
typedef struct {
  lz_value x, epsilon, inverse_rms;
  lz_value unit, scale;  // What is scaled, perhaps rounded to 16 bits; and by what, or NULL.
  int first_dim;         // Of those that a row spans.
} pattern;

static const lz_node *made_by(lz_value x, lz_prim prim) { return x->node->prim == prim ? x->node : NULL; }

static lz_value unwidened(lz_value x) {
  int64_t element = 0;
  return made_by(x, LZ_CONVERT) ? lz_narrowest_floats(x, &element) : x;
}

static bool match_mean_square(lz_value mean, pattern *p) {
  const lz_node *division = made_by(lz_under_reshapes(mean), LZ_DIV);
  const lz_node *sum = division ? made_by(division->operands[0], LZ_REDUCE) : NULL;
  const lz_node *square = sum ? made_by(sum->operands[0], LZ_MUL) : NULL;
  if (!square || unwidened(square->operands[0]) != unwidened(square->operands[1])) return false;
  const lz_reduce_attrs *attrs = lz_node_attrs(sum);
  lz_value x = p->x = unwidened(square->operands[0]);
  p->first_dim = (int)lz_axes_list((lz_axes)attrs->axes).dims[0];
  const lz_shape statistics = lz_shape_collapse(lz_shape_of(x), (lz_axes)attrs->axes);
  return attrs->combiner == LZ_ADD && (lz_axes)attrs->axes == lz_axes_range(p->first_dim, lz_rank(x)) &&
         lz_shape_equal(&statistics, &mean->type->shape) &&
         lz_is_constant(division->operands[1], (double)lz_count_of_dims(x, p->first_dim, lz_rank(x)));
}

static bool match_factor(lz_value spread, pattern *p) {
  const lz_node *broadcast = made_by(spread, LZ_BROADCAST);
  const lz_node *root = broadcast ? made_by(broadcast->operands[0], LZ_RSQRT) : NULL;
  const lz_node *sum = root ? made_by(root->operands[0], LZ_ADD) : NULL;
  if (!sum) return false;
  const int side = lz_rank(sum->operands[0]) == 0;
  p->inverse_rms = root->results;
  p->epsilon = sum->operands[1 - side];
  return lz_rank(p->epsilon) == 0 && match_mean_square(sum->operands[side], p);
}

static bool match_unit(lz_value unit, pattern *p) {
  const lz_node *product = made_by(unit, LZ_MUL);
  for (int i = 0; product && lz_dtype_of(unit) == LZ_F32 && i < 2; i++) {
    if (match_factor(product->operands[i], p) && unwidened(product->operands[1 - i]) == p->x) return true;
  }
  return false;
}

// The row that `x` repeats, or NULL.
static lz_value repeated_row(lz_value x, const pattern *p) {
  const lz_node *broadcast = made_by(x, LZ_BROADCAST);
  lz_value row = broadcast ? broadcast->operands[0] : x;
  for (int dim = 0; broadcast && dim < lz_rank(row); dim++) {
    if (lz_dim(row, dim) > 1 && broadcast->attrs[dim] < p->first_dim) return NULL;
  }
  return lz_count(row) == lz_count_of_dims(p->x, p->first_dim, lz_rank(p->x)) ? row : NULL;
}

static bool match(lz_value y, pattern *p) {
  if (match_unit(y, p)) return true;
  const lz_node *product = made_by(y, LZ_MUL);
  for (int i = 0; product && lz_dtype_of(y) == LZ_F32 && i < 2; i++) {
    lz_value unit = unwidened(product->operands[i]);
    const bool is_rounded = lz_dtype_of(unit) != LZ_F32 && made_by(unit, LZ_CONVERT);
    if (!match_unit(is_rounded ? unit->node->operands[0] : unit, p)) continue;
    p->unit = unit;
    p->scale = repeated_row(product->operands[1 - i], p);
    return p->scale != NULL;
  }
  return false;
}

// Only the dimensions outside the rows may be permuted.
static bool keeps_rows(const lz_storage_order *stored, int first_dim) {
  for (int dim = first_dim; dim < stored->order.rank; dim++) {
    if (stored->order.dims[dim] != dim) return false;
  }
  return true;
}

lz_value lz_place_rms_norm(lz_rewriter *rewriter, const lz_node *node) {
  pattern p = {0};
  if (!match(node->prim == LZ_CONVERT ? node->operands[0] : node->results, &p)) return NULL;
  LZ_INVARIANT(p.first_dim >= 0);
  lz_value *mapped = rewriter->mapped;
  const lz_storage_order stored = lz_storage_order_of(rewriter, mapped[p.x->id]);
  if (!keeps_rows(&stored, p.first_dim)) return NULL;

  lz_value x = lz_to_storage_order(&stored, mapped[p.x->id]);
  const lz_shape shape = lz_shape_of(x);
  const lz_dtype dtype = lz_dtype_of(node->results), unit_dtype = p.unit ? lz_dtype_of(p.unit) : LZ_F32;
  lz_rows_params params = {
      {lz_count_of_dims(x, 0, p.first_dim), lz_count_of_dims(x, p.first_dim, shape.rank)},
      {{lz_float_element(lz_dtype_of(x))}, {lz_float_element(dtype), lz_float_element(unit_dtype)}}};
  lz_value inputs[] = {x, mapped[p.epsilon->id],
                       p.scale ? lz_narrowest_floats(mapped[p.scale->id], &params.elements.in[2]) : NULL};
  const lz_type types[] = {lz_type_make(dtype, shape),
                           LZ_FLOATS(lz_shape_collapse(shape, lz_axes_range(p.first_dim, shape.rank))),
                           lz_type_make(unit_dtype, shape)};
  // A backward pass reads these two.
  const bool keeps_unit = p.unit && rewriter->uses[p.unit->id] > 1;
  lz_value y = lz_place_call(LZ_CALL_RMS_NORM, &params,
                             &(lz_node_spec){.operands = inputs,
                                             .operand_count = 2 + (p.scale != NULL),
                                             .types = types,
                                             .type_count = 2 + keeps_unit});
  mapped[p.inverse_rms->id] = lz_from_storage_order(rewriter, &stored, y + 1);
  if (keeps_unit) mapped[p.unit->id] = lz_from_storage_order(rewriter, &stored, y + 2);
  return lz_from_storage_order(rewriter, &stored, y);
}
