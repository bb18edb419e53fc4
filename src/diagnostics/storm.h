// Tells a storm of compiles from a warm-up. A storm is one line changing one kind of step, again and again in
// a short while, in a way that need never end. One thread at a time.
#ifndef LZ_DIAGNOSTICS_STORM_H_
#define LZ_DIAGNOSTICS_STORM_H_

#include "diagnostics/outline.h"

enum { LZ_STORM_COMPILES = 10 };

// Equal for programs that use the same operators, in any order and number.
uint64_t lz_storm_family(const lz_outline *outline);
// Counts a compile, made after `run_count` steps have run. Returns true if this is the one to warn at.
bool lz_storm_add(uint64_t family, const char *line, int64_t run_count);

#endif  // LZ_DIAGNOSTICS_STORM_H_
