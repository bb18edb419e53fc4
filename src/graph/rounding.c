// XLA may compute a value once for each of its readers, and fuse a product with the following sum for only
// some of them. Those then differ in the last bit, which a *decision* can turn into a whole step: a
// position's index would come from one side of a boundary and its fraction from the other, or no element
// would equal the maximum of them all.
#include <stdlib.h>

#include "graph/build.h"
#include "graph/program.h"

static bool is_float(lz_value x) { return lz_dtype_is(lz_dtype_of(x), LZ_KIND_FLOAT); }

static bool is_number(lz_value x) {
  while (x->node->prim == LZ_BROADCAST || x->node->prim == LZ_CONVERT) x = x->node->operands[0];
  return x->node->prim == LZ_CONSTANT || x->node->prim == LZ_SCALAR;
}

// Comparing with a number, as ReLU does, is not one: that is common, and a value is seldom within a bit of
// it.
static bool is_decision(const lz_node *node) {
  if (node->prim == LZ_COMPARE) {
    lz_value a = node->operands[0], b = node->operands[1];
    return a != b && !is_number(a) && !is_number(b);
  }
  if (node->prim == LZ_CONVERT) return lz_dtype_is(lz_dtype_of(node->results), LZ_KIND_INTEGER);
  return node->prim == LZ_FLOOR || node->prim == LZ_CEIL || node->prim == LZ_ROUND || node->prim == LZ_REM;
}

static bool may_be_recomputed(const lz_node *node) {
  switch (node->prim) {
    case LZ_RESHAPE:
    case LZ_BROADCAST:
    case LZ_TRANSPOSE:
    case LZ_REVERSE:
    case LZ_CONCAT:
    case LZ_PAD:
    case LZ_WINDOW:
    case LZ_GATHER: return true;
    default: return lz_node_has(node, LZ_PRIM_ELEMENTWISE);
  }
}

// XLA divides by a constant by multiplying.
static bool is_product(const lz_node *node, bool also_float64) {
  lz_dtype dtype = lz_dtype_of(node->results);
  return (node->prim == LZ_MUL || node->prim == LZ_DIV) &&
         (dtype == LZ_F32 || (also_float64 && dtype == LZ_F64));
}

// Sets the last bit of one tiny number, since LLVM fuses across a barrier, a selection, and whatever it can
// prove to change nothing.
static bool round_product(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                          lz_value *out_results) {
  const bool *is_rounded = rewriter->context;
  if (!is_rounded[node->results->id]) return false;
  lz_value product = lz_graph_add_like(rewriter->graph, node, operands);
  lz_dtype dtype = lz_dtype_of(product), bits = dtype == LZ_F32 ? LZ_U32 : LZ_U64;
  lz_value is_tiny = lz_convert(lz_eq(product, lz_const_like(product, 0x1p-100)), bits);
  *out_results = lz_bitcast(lz_or(lz_bitcast(product, bits), is_tiny), dtype);
  return true;
}

lz_status lz_program_round_products(const lz_program *source, bool also_float64, lz_program **out_program) {
  size_t count = (size_t)source->graph.value_count;
  bool *decides = lz_alloc(count), *is_rounded = lz_alloc(count), has_product = false;  // By value id.
  for (int i = source->graph.nodes.count - 1; i >= 0; i--) {
    const lz_node *node = source->graph.nodes.items[i];
    bool result_decides = decides[node->results->id];
    is_rounded[node->results->id] = result_decides && is_product(node, also_float64);
    has_product |= is_rounded[node->results->id];
    if (!is_decision(node) && !(result_decides && may_be_recomputed(node))) continue;
    for (int j = 0; j < node->operand_count; j++)
      decides[node->operands[j]->id] |= is_float(node->operands[j]);
  }
  *out_program = NULL;
  lz_status status = has_product ? lz_program_rewrite(source, round_product, is_rounded, out_program) : NULL;
  free(decides);
  free(is_rounded);
  return status;
}
