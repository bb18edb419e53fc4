// A value as strides into another, so that a kernel can read a transpose, a slice or a broadcast in place.
#ifndef LZ_BACKENDS_CPU_PASSES_STRIDED_H_
#define LZ_BACKENDS_CPU_PASSES_STRIDED_H_

#include "ir/build.h"

typedef struct {
  lz_value base;  // Row-major.
  int64_t offset, strides[LZ_MAX_RANK];
} lz_strided;

// The value as its own base.
lz_strided lz_strided_whole(lz_value x);
// Whether it is a transpose, a reshape, a broadcast or a fixed slice.
bool lz_only_rearranges(const lz_node *node);
// The view of such a node's result, from that of its operand; or its whole, if strides cannot follow.
lz_strided lz_strided_follow(const lz_strided *from, lz_value x);
// Looks back through the nodes that only rearrange `x`, which must not be empty, as far as strides can
// follow.
lz_strided lz_strided_trace(lz_value x);
// And through one cast among them, so the base may have another dtype.
lz_strided lz_strided_trace_past_cast(lz_value x);
// The same if the cast is from a 16-bit float to float32.
lz_strided lz_strided_trace_widened(lz_value x);
// The operand of such a cast, or else `x`.
lz_value lz_before_widening(lz_value x);

#endif  // LZ_BACKENDS_CPU_PASSES_STRIDED_H_
