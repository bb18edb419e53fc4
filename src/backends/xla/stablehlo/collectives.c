// The nodes by which a program's replicas exchange values.
#include <inttypes.h>

#include "backends/xla/stablehlo/writer.h"

static void write_pairs(lz_writer *writer, const lz_node *node) {
  int count = 0;
  LZ_WRITE(writer, " {source_target_pairs = dense<[");
  for (int i = 0; i < node->attr_count; i++) {
    if (node->attrs[i] >= 0) LZ_WRITE(writer, "%s[%d, %" PRId64 "]", count++ ? ", " : "", i, node->attrs[i]);
  }
  LZ_WRITE(writer, "]> : tensor<%dx2xi64>}", count);
}

static void write_group(lz_writer *writer, const lz_node *node) {
  const lz_collective_attrs *attrs = lz_node_attrs(node);
  int count = (int)attrs->replica_count;
  if (node->prim == LZ_ALL_REDUCE || node->prim == LZ_REDUCE_SCATTER)
    lz_write_combiner(writer, attrs->combiner, lz_dtype_of(node->results));
  LZ_WRITE(writer, " {replica_groups = dense<[[");
  for (int i = 0; i < count; i++) LZ_WRITE(writer, "%s%d", i ? ", " : "", i);
  LZ_WRITE(writer, "]]> : tensor<1x%dxi64>", count);
  if (node->prim == LZ_REDUCE_SCATTER) LZ_WRITE(writer, ", scatter_dimension = 0 : i64");
  if (node->prim == LZ_ALL_GATHER) LZ_WRITE(writer, ", all_gather_dim = 0 : i64");
  if (node->prim == LZ_ALL_TO_ALL)
    LZ_WRITE(writer, ", split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = %d : i64",
             count);
  LZ_WRITE(writer, "}");
}

void lz_write_collective(lz_writer *writer, const lz_node *node) {
  lz_hlo_op op = {lz_prims[node->prim].hlo_name, LZ_SSAS(lz_ssa_of(node->operands[0])),
                  LZ_SSAS(lz_ssa_of(node->results))};
  lz_write_begin(writer, &op);
  (node->prim == LZ_EXCHANGE_PAIRS ? write_pairs : write_group)(writer, node);
  lz_write_end(writer, &op);
}
