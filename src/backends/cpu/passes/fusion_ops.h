// What an elementwise node is in a fusion: how it reads its operands, and which instructions it takes.
#ifndef LZ_BACKENDS_CPU_PASSES_FUSION_OPS_H_
#define LZ_BACKENDS_CPU_PASSES_FUSION_OPS_H_

#include "backends/cpu/simd/fusion.h"
#include "ir/graph.h"

// Either operation may be a COPY, which needs no instruction.
typedef struct {
  lz_fusion_op op;
  lz_fusion_op narrowing;  // Then makes the 32-bit result a value of its own type.
  bool swaps_operands;
} lz_fused_node;

// For a node that lz_fusion_computes. `reads_member` says whether the fusion computes its first operand too.
lz_fused_node lz_fusion_translate(const lz_node *node, bool reads_member);
// How that node reads an operand from outside the fusion.
lz_element lz_fusion_operand_element(const lz_node *node, lz_value operand);
// How a value of any type that a fusion computes is stored.
lz_element lz_element_of(lz_dtype dtype);
static inline lz_element lz_fusion_element(lz_value x) { return lz_element_of(lz_dtype_of(x)); }

#endif  // LZ_BACKENDS_CPU_PASSES_FUSION_OPS_H_
