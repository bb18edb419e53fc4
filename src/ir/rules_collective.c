// Shape rules of the primitives by which a program's replicas exchange values.
#include "ir/rules.h"

void lz_replica_id_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 0, 0));
  lz_node_set_type(node, LZ_U32, LZ_SCALAR_SHAPE);
}

void lz_collective_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_collective_attrs)));
  const lz_collective_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0];
  lz_shape shape = lz_shape_of(x);
  bool reduces = node->prim == LZ_ALL_REDUCE || node->prim == LZ_REDUCE_SCATTER;
  bool scatters = node->prim == LZ_ALL_TO_ALL || node->prim == LZ_REDUCE_SCATTER;
  LZ_REQUIRE(node, attrs->replica_count > 0 && (node->prim == LZ_ALL_REDUCE || shape.rank > 0));
  LZ_REQUIRE(node, !reduces || lz_can_combine(attrs->combiner, x));
  LZ_REQUIRE(node, !scatters || shape.dims[0] % attrs->replica_count == 0);
  if (node->prim == LZ_ALL_GATHER) shape.dims[0] *= attrs->replica_count;
  if (node->prim == LZ_REDUCE_SCATTER) shape.dims[0] /= attrs->replica_count;
  lz_node_set_type(node, lz_dtype_of(x), shape);
}

void lz_exchange_pairs_rule(lz_node *node) {
  LZ_REQUIRE(node, node->operand_count == 1 && node->attr_count <= LZ_MAX_DEVICES);
  bool receives[LZ_MAX_DEVICES] = {0};
  for (int i = 0; i < node->attr_count; i++) {
    int64_t target = node->attrs[i];
    if (target == -1) continue;
    LZ_REQUIRE(node, target >= 0 && target < node->attr_count && !receives[target]);
    receives[target] = true;
  }
  lz_node_share_type(node, node->operands[0]->type);
}
