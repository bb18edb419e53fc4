// A program in the user's terms: which ATen calls it came from, and at which lines.
#ifndef LZ_DIAGNOSTICS_OUTLINE_H_
#define LZ_DIAGNOSTICS_OUTLINE_H_

#include "base/text.h"
#include "runtime/history.h"
#include "runtime/plan.h"

typedef struct lz_outline_call {
  const char *op;    // Interned: "add_", "_foreach_mul".
  const char *line;  // Interned; empty if it is not known.
  int node_end;      // Its nodes follow those of the call before, up to here.
} lz_outline_call;

enum { LZ_OUTLINE_BINS = 1024 };

typedef struct lz_outline {
  lz_program *program;  // At exact sizes.
  uint64_t skeleton_hash;
  bool is_padded;
  LZ_LIST(lz_outline_call) calls;  // At least one. Calls whose results were not needed are left out.
  int op_counts[LZ_OUTLINE_BINS];  // By a hash of the name.
} lz_outline;

// The history is still that of the plan's step.
void lz_outline_init(lz_outline *outline, const lz_plan *plan, const lz_history *history);
void lz_outline_release(lz_outline *outline);

// The index of the call that a node of the program belongs to; past the last node, the last.
int lz_outline_call_of(const lz_outline *outline, int node);

// Where the device's time may go, judging by sizes alone. A row for each of the heaviest operators and lines:
// "percent<TAB>operator<TAB>line".
void lz_outline_estimate_work(const lz_outline *outline, lz_text *out_text);

#endif  // LZ_DIAGNOSTICS_OUTLINE_H_
