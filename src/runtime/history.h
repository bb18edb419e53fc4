// The operators of the step being recorded, and the user's line for each. By the time a step is compiled its
// stack is gone, so the line is asked for as an operator is recorded, but only if no earlier step has got to
// the same point: a steady step asks for none. Call under the device's lock.
#ifndef LZ_RUNTIME_HISTORY_H_
#define LZ_RUNTIME_HISTORY_H_

#include "base/hash.h"
#include "ir/graph.h"

typedef struct lz_recorded_call {
  const char *op;
  lz_form form;
  int value_end;  // The graph's value_count after it.
  uint64_t rolling_hash;
} lz_recorded_call;

// Zero is an empty history.
typedef struct lz_history {
  lz_hash_set known;                // The rolling hash after each operator so far, with its line or NULL.
  LZ_LIST(lz_recorded_call) calls;  // Those of this step that added nodes.
  int new_call_count;
  int false_alarms;  // Steps that seemed new since the last one that compiled.
  int64_t started_ns;
} lz_history;

// Call after each operator. Returns true if its line is wanted, which is then put in `known`.
bool lz_history_add(lz_history *history, const lz_graph *graph, const char *op, lz_form form);
// Call once a step has been queued. `stopped_ns` is when the cut began.
void lz_history_end_step(lz_history *history, int device, int64_t stopped_ns);

#endif  // LZ_RUNTIME_HISTORY_H_
