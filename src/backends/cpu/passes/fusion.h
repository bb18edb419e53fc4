// Turning elementwise nodes into fusions (simd/fusion.h): fusion.c groups them, and fusion_code.c writes
// each call.
#ifndef LZ_BACKENDS_CPU_PASSES_FUSION_H_
#define LZ_BACKENDS_CPU_PASSES_FUSION_H_

#include "backends/cpu/passes/passes.h"

// Whether a fusion can compute the node. A reshape also can be in one, since a fusion only counts elements.
bool lz_fusion_computes(const lz_node *node);
// Whether the node is a transpose that a fusion can make by reading it, as it does any view.
bool lz_fusion_copies(const lz_node *node);
// Whether it can so read the concatenation of these, which are then alike views of one array.
bool lz_fusion_joins(lz_value a, lz_value b, int dim);

// Nodes of the source, in order, with equally many elements. Nothing outside reads one before the last.
typedef struct {
  const lz_node *nodes[LZ_FUSION_MAX_OUTPUTS];
  int count;
  // By node, unless NULL: it is read only to be summed, and this receives the sums of its blocks instead.
  lz_value *block_sums[LZ_FUSION_MAX_OUTPUTS];
} lz_fusion_nodes;

// Adds their call, and maps to its results those that anything else reads.
void lz_place_fusion(lz_rewriter *rewriter, const lz_fusion_nodes *members);

#endif  // LZ_BACKENDS_CPU_PASSES_FUSION_H_
