// Explains each compile by the nearest earlier program. An explanation is written when a step misses the
// cache, under its locks, and told once the same thread has let go of them. Thread-safe.
#ifndef LZ_DIAGNOSTICS_EXPLAIN_H_
#define LZ_DIAGNOSTICS_EXPLAIN_H_

#include "runtime/history.h"
#include "runtime/plan.h"

typedef struct lz_explanation lz_explanation;

typedef enum lz_cut_cause { LZ_CUT_MARKER, LZ_CUT_READ, LZ_CUT_CAP, LZ_CUT_COLLECTIVE } lz_cut_cause;

// `program` is the plan's, and must outlast the explanation.
lz_explanation *lz_explanation_create(const lz_plan *plan, const lz_program *program, lz_history *history);
void lz_explanation_release(lz_explanation *explanation);
// Call when the compiler is done with the program.
void lz_explanation_finish(lz_explanation *explanation, bool was_on_disk);
// Call after each run of the program.
void lz_explanation_add_run(lz_explanation *explanation, int device, int64_t start_ns);

// Counts, traces, prints or warns of what this thread has compiled since its last call. Hold no lock.
void lz_explanations_tell(lz_cut_cause cause);

#endif  // LZ_DIAGNOSTICS_EXPLAIN_H_
