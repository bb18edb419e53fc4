// A TPU has no 64-bit arithmetic. XLA rewrites 64-bit and complex values as pairs of 32-bit ones, and refuses
// a program if it has no such rule for one of its ops.
#ifndef LZ_BACKENDS_XLA_PASSES_TPU_H_
#define LZ_BACKENDS_XLA_PASSES_TPU_H_

#include "ir/program.h"

// The rule that gives those ops, in an expanded program, a form with the same result.
bool lz_guard_tpu(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results);

// Whether a primitive runs on a TPU, in that form if need be.
bool lz_tpu_supports(lz_prim prim, lz_dtype dtype);

#endif  // LZ_BACKENDS_XLA_PASSES_TPU_H_
