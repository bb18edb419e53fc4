// Copies an update that is computed from the array that it goes into, so that the slice can be written in
// place. The printer would otherwise make it safe with a pass over the whole array.
#include <string.h>

#include "backends/cpu/passes/passes.h"
#include "backends/xla/passes/in_place.h"

static bool copy_update(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                        lz_value *out_results) {
  if (node->prim != LZ_SLICE_UPDATE || lz_count(operands[1]) == 0 || lz_may_update_in_place(node, operands)) {
    return false;
  }
  lz_value with_copy[2 + LZ_MAX_RANK];
  memcpy((void *)with_copy, (const void *)operands, (size_t)node->operand_count * sizeof(lz_value));
  const int64_t bytes = lz_type_bytes(operands[1]->type);
  with_copy[1] = lz_place_call(LZ_CALL_COPY, &bytes,
                               &(lz_node_spec){LZ_OPERANDS(operands[1]), LZ_DECLARE(*operands[1]->type)});
  *out_results = lz_graph_add_like(rewriter->graph, node, with_copy);
  return true;
}

lz_status lz_place_update_copies(const lz_program *source, lz_program **out_program) {
  return lz_program_rewrite(source, copy_update, NULL, out_program);
}
