// Rewrites runs of nodes into others that compute the same bits, with less work or in fewer instructions.
#include "backends/cpu/passes/fusion.h"
#include "backends/cpu/passes/strided.h"
#include "backends/cpu/reference/exponential.h"

static bool is_of(lz_value x, lz_prim prim, lz_value operand) {
  return x->node->prim == prim && x->node->operands[0] == operand;
}

// where(|x| > limit, sign(x), erf(x)), which guards against an erf that never reaches 1. Ours do.
static lz_value without_erf_guard(const lz_value *options) {
  const lz_node *condition = options[0]->node;
  const lz_dtype dtype = lz_dtype_of(options[2]);
  if (options[2]->node->prim != LZ_ERF || (dtype != LZ_F32 && dtype != LZ_F64) || lz_count(options[2]) == 0)
    return NULL;
  lz_value x = options[2]->node->operands[0];
  const bool is_guard =
      is_of(options[1], LZ_SIGN, x) && condition->prim == LZ_COMPARE && condition->attrs[0] == LZ_GT &&
      is_of(condition->operands[0], LZ_ABS, x) &&
      lz_is_constant(condition->operands[1], dtype == LZ_F32 ? LZ_LEVEL_ERF : LZ_LEVEL_DOUBLE_ERF);
  return is_guard ? options[2] : NULL;
}

// What a float is the negative of, or NULL. A 16-bit one is negated as a float32.
static lz_value negated(lz_value x) {
  lz_value wide = x->node->prim == LZ_CONVERT ? x->node->operands[0] : x;
  if (wide->node->prim != LZ_NEG) return NULL;
  lz_value operand = wide == x ? wide->node->operands[0] : lz_before_widening(wide->node->operands[0]);
  return lz_dtype_of(operand) == lz_dtype_of(x) ? operand : NULL;
}

// cat(-b, a), by which a rotary embedding turns the halves of each head. With the sign changed afterwards,
// the fusion that multiplies it reads both halves where they lie.
static lz_value negate_after_joining(const lz_node *node, const lz_value *parts) {
  const int dim = (int)node->attrs[0];
  lz_value first = node->operand_count == 2 ? negated(parts[0]) : NULL;
  if (!first || !lz_fusion_joins(first, parts[1], dim)) return NULL;
  lz_value joined = lz_concat((lz_value[]){first, parts[1]}, 2, dim);
  lz_value positions = lz_iota(lz_graph_of(first), LZ_I32, lz_shape_of(joined), dim);
  return lz_select(lz_lt(positions, lz_const_int(lz_graph_of(first), LZ_I32, lz_dim(first, dim))),
                   lz_neg(joined), joined);
}

// Bools that are reduced or broadcast along dimensions of size 1, as by isin with one candidate. A fusion
// goes on past a reshape.
static lz_value as_reshape(const lz_node *node, lz_value x) {
  const bool keeps_all =
      lz_dtype_of(x) == LZ_BOOL && lz_count(x) == lz_count(node->results) && lz_count(x) > 1;
  return keeps_all ? lz_reshape(x, lz_shape_of(node->results)) : NULL;
}

static lz_value rewritten(const lz_node *node, const lz_value *operands) {
  switch (node->prim) {
    case LZ_SELECT: return without_erf_guard(operands);
    case LZ_CONCAT: return negate_after_joining(node, operands);
    case LZ_REDUCE:
    case LZ_BROADCAST: return as_reshape(node, operands[0]);
    default: return NULL;
  }
}

bool lz_rewrite_idiom(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  *out_results = rewritten(node, operands);
  return *out_results != NULL;
}
