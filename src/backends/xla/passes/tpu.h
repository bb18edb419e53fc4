// A TPU has no 64-bit arithmetic. XLA rewrites 64-bit and complex values as pairs of 32-bit ones, and refuses
// a program if it has no such rule for one of its ops.
#ifndef LZ_BACKENDS_XLA_PASSES_TPU_H_
#define LZ_BACKENDS_XLA_PASSES_TPU_H_

#include "ir/program.h"

// The rule that gives those ops, in an expanded program, a form with the same result.
bool lz_guard_tpu(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results);

// Whether what is recorded may reach a TPU, so that an operator with no such form must decline. Thread-safe.
bool lz_tpu_is_target(void);
void lz_tpu_set_target(bool is_target);

#endif  // LZ_BACKENDS_XLA_PASSES_TPU_H_
