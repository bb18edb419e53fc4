// Recording merges no equal nodes, but XLA does. Passes that must foresee that find such twins by hashing.
#ifndef LZ_BACKENDS_XLA_PASSES_TWINS_H_
#define LZ_BACKENDS_XLA_PASSES_TWINS_H_

#include "base/hash.h"
#include "ir/graph.h"

// Of all that decides a value, except its node's operands. A parameter has no twin.
static inline uint64_t lz_hash_without_operands(lz_value value) {
  const lz_node *node = value->node;
  const int64_t which = lz_node_has(node, LZ_PRIM_PARAMETER) ? value->id : value - node->results;
  uint64_t hash = lz_hash64_add((uint64_t)node->prim << 8 | lz_dtype_of(value), (uint64_t)which);
  for (int i = 0; i < lz_rank(value); i++) hash = lz_hash64_add(hash, (uint64_t)lz_dim(value, i));
  for (int i = 0; i < node->attr_count; i++) hash = lz_hash64_add(hash, (uint64_t)node->attrs[i]);
  return hash;
}

#endif  // LZ_BACKENDS_XLA_PASSES_TWINS_H_
