// XLA's CPU backend updates a slice in place, in one loop that also computes the update. It means to keep
// reads of the updated value out of that loop, but misses them once a reshape stands between, and it moves
// reshapes there by itself. The loop then reads elements that it has already overwritten.
#ifndef LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_
#define LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_

#include "ir/program.h"

// Gives another form to each slice update whose loop could do so, and to each such scatter to one place,
// which XLA would turn into a slice update. Gives NULL if there is none.
LZ_MUST_USE lz_status lz_program_guard_updates(const lz_program *source, lz_program **out_program);

#endif  // LZ_BACKENDS_XLA_PASSES_IN_PLACE_H_
