// Explains each compile by the nearest earlier program. An explanation is written when a step misses the
// cache, under its locks, and told once the same thread has let go of them. Where there is no compile to
// explain, it serves only to say in a trace what each run computes.
#ifndef LZ_DIAGNOSTICS_EXPLAIN_H_
#define LZ_DIAGNOSTICS_EXPLAIN_H_

#include "runtime/observer.h"

extern const lz_observer lz_explainer;

// What ended a step, such as "a read".
const char *lz_cut_cause_name(lz_cut_cause cause);

#endif  // LZ_DIAGNOSTICS_EXPLAIN_H_
