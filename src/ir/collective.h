// The collectives of lazuli.h, as what each replica computes.
#ifndef LZ_IR_COLLECTIVE_H_
#define LZ_IR_COLLECTIVE_H_

#include "ir/graph.h"

const char *lz_collective_name(const lz_collective *collective);

// Whether `count` replicas can run it on operands of `type`, and the shape of their results.
LZ_MUST_USE lz_status lz_collective_check(const lz_collective *collective, int count, const lz_type *type,
                                          lz_shape *out_shape);
// A permutation must have a pair.
lz_value lz_collective_build(const lz_collective *collective, int count, lz_value x);

#endif  // LZ_IR_COLLECTIVE_H_
