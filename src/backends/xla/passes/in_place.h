// XLA's CPU backend updates a slice in place, in one loop that also computes the update. It means to keep
// reads of the updated value out of that loop, but misses them once a reshape stands between, and it moves
// reshapes there by itself. The loop then reads elements that it has already overwritten.
#ifndef LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_
#define LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_

#include "ir/program.h"

// For a SLICE_UPDATE or a SCATTER, with these operands: false if that loop could read what it has written.
bool lz_may_update_in_place(const lz_node *write, const lz_value *operands);
// The rule for a scatter to one place, which XLA would turn into such an update. It gets a second place, out
// of range.
bool lz_guard_lone_scatter(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                           lz_value *out_results);

#endif  // LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_
