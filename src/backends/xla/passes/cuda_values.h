// What the rewrites for a GPU share.
#ifndef LZ_BACKENDS_XLA_PASSES_CUDA_VALUES_H_
#define LZ_BACKENDS_XLA_PASSES_CUDA_VALUES_H_

#include "ir/build.h"

// The 16-bit float that `x` was widened from, or else `x`.
static inline lz_value lz_unwidened(lz_value x) {
  if (x->node->prim != LZ_CONVERT || lz_dtype_of(x) != LZ_F32) return x;
  lz_value source = x->node->operands[0];
  return lz_dtype_of(source) == LZ_BF16 || lz_dtype_of(source) == LZ_F16 ? source : x;
}

// The same value, behind a barrier. XLA stores it, and merges nothing that reads it with what reads `x`.
static inline lz_value lz_hide(lz_value x) { return lz_barrier(&x, 1); }

typedef struct lz_derived {
  lz_value value;
  bool is_cheap;  // Whether all else that the new nodes read is stored in any case.
} lz_derived;

// The same value as `value`, for a kernel that reads the batch `x` in any case. What cheap elementwise nodes
// derive from `x` and from numbers for each channel is derived again, so that the kernel need not read it.
lz_derived lz_derive_again(lz_value value, lz_value x);

#endif  // LZ_BACKENDS_XLA_PASSES_CUDA_VALUES_H_
