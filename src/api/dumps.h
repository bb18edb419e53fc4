// The settings that show each step, its source lines, or the program of one that fails.
#ifndef LZ_API_DUMPS_H_
#define LZ_API_DUMPS_H_

#include "runtime/observer.h"

// Reads them, and gives the observer that serves them and explains compiles. Call before any step.
LZ_MUST_USE lz_status lz_dumps_start(const lz_observer **out_observer);

#endif  // LZ_API_DUMPS_H_
