// What PT_XLA_DEBUG and PT_XLA_DEBUG_LEVEL ask to be told, and where it is written. Thread-safe.
#ifndef LZ_BASE_DEBUG_H_
#define LZ_BASE_DEBUG_H_

#include "base/status.h"

enum { LZ_DEBUG_COMPILES = 1, LZ_DEBUG_STEPS = 2 };

// As of now. PT_XLA_DEBUG_LEVEL decides if it is set.
LZ_MUST_USE lz_status lz_debug_level(int *out_level);
// For a level that has already been accepted.
bool lz_debug_is_on(void);
// To the end of PT_XLA_DEBUG_FILE, or to standard error.
LZ_PRINTF(1, 2) void lz_debug_print(const char *format, ...);

#endif  // LZ_BASE_DEBUG_H_
