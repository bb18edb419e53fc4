// Builds one chain (kernels/chain.h) from nodes of a program whose fusions are placed.
#ifndef LZ_BACKENDS_CPU_PASSES_CHAIN_H_
#define LZ_BACKENDS_CPU_PASSES_CHAIN_H_

#include "backends/cpu/passes/passes.h"

typedef struct {
  lz_chain params;
  const lz_node *nodes[LZ_CHAIN_MAX_STAGES];
  lz_value values[LZ_CHAIN_MAX_ARRAYS];  // By array; never a reshape.
} lz_chain_builder;

// Whether the node is elementwise, and a loop of the plain evaluator can read its operands where they lie.
bool lz_is_plain_loop(const lz_node *node);
void lz_chain_begin(lz_chain_builder *chain, int64_t rows);
// The array that holds the value, or -1.
int lz_chain_find(const lz_chain_builder *chain, lz_value x);
// Whether the node reads what a stage writes.
bool lz_chain_feeds(const lz_chain_builder *chain, const lz_node *node);
// False, and nothing changes, if the node cannot be the next stage.
bool lz_chain_add(lz_chain_builder *chain, const lz_node *node);
// Adds the call, and maps the values that are read outside to its results. `is_read_outside` is by array.
void lz_chain_place(lz_rewriter *rewriter, lz_chain_builder *chain, const bool *is_read_outside);

#endif  // LZ_BACKENDS_CPU_PASSES_CHAIN_H_
