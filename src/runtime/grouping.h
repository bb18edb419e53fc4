// Eager mode, and the blocks in which a thread keeps its operators in one step. lazuli.h has the rest.
#ifndef LZ_RUNTIME_GROUPING_H_
#define LZ_RUNTIME_GROUPING_H_

#include "lazuli.h"

// Adds an operator to this thread's digest.
void lz_thread_add_op(uint64_t signature);

#endif  // LZ_RUNTIME_GROUPING_H_
