// Places the kernels that normalize rows.
#include "backends/cpu/passes/passes.h"

static bool place_layer_norm(lz_kernel_call call, const lz_node *node, const lz_value *operands,
                             lz_value *out_results) {
  lz_value inputs[LZ_CALL_MAX_OPERANDS] = {lz_convert(operands[0], LZ_F32)};
  lz_type types[LZ_CALL_MAX_RESULTS];
  for (int i = 1; i < node->operand_count; i++) inputs[i] = lz_convert(operands[i], LZ_F32);
  for (int i = 0; i < node->result_count; i++) types[i] = LZ_FLOATS(lz_shape_of(node->results + i));
  const lz_columns shape = {lz_dim(operands[0], 0), lz_dim(operands[0], 1)};
  const lz_node_spec spec = {.operands = inputs,
                             .operand_count = node->operand_count,
                             .types = types,
                             .type_count = node->result_count};
  lz_value first = lz_place_call(call, &shape, &spec);
  for (int i = 0; i < node->result_count; i++)
    out_results[i] = lz_convert(first + i, lz_dtype_of(node->results + i));
  return true;
}

bool lz_place_row_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                         lz_value *out_results) {
  (void)rewriter;
  switch (node->prim) {
    case LZ_LAYER_NORM: return place_layer_norm(LZ_CALL_LAYER_NORM, node, operands, out_results);
    case LZ_LAYER_NORM_GRAD:
      return place_layer_norm(LZ_CALL_LAYER_NORM_GRADIENT, node, operands, out_results);
    default: return false;
  }
}
