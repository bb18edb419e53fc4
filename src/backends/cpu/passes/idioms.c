// Rewrites runs of nodes into others that compute the same bits, and that a fusion does with less work.
#include "backends/cpu/passes/passes.h"

static bool is_of(lz_value x, lz_prim prim, lz_value operand) {
  return x->node->prim == prim && x->node->operands[0] == operand;
}

// where(|x| > limit, sign(x), erf(x)), which guards against an erf that never reaches 1. A fusion's does.
static lz_value without_erf_guard(const lz_value *options) {
  const lz_node *condition = options[0]->node;
  if (options[2]->node->prim != LZ_ERF || lz_dtype_of(options[2]) != LZ_F32 || lz_count(options[2]) == 0)
    return NULL;
  lz_value x = options[2]->node->operands[0];
  const bool is_guard = is_of(options[1], LZ_SIGN, x) && condition->prim == LZ_COMPARE &&
                        condition->attrs[0] == LZ_GT && is_of(condition->operands[0], LZ_ABS, x) &&
                        lz_is_constant(condition->operands[1], LZ_LEVEL_ERF);
  return is_guard ? options[2] : NULL;
}

bool lz_rewrite_idiom(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  *out_results = node->prim == LZ_SELECT ? without_erf_guard(operands) : NULL;
  return *out_results != NULL;
}
