// Decides which steps of a device are padded (padding/pad.h), and plans their padded form. Call under the
// device's lock.
#ifndef LZ_RUNTIME_PADDER_H_
#define LZ_RUNTIME_PADDER_H_

#include "padding/pad.h"
#include "runtime/plan.h"

typedef struct lz_padder {
  lz_padding_policy policy;
  LZ_LIST(struct lz_known_family *) families;  // The one that was met last comes first.
  bool has_padded;

  // Of the latest step:
  lz_graph source;                   // What the family sees: the plan's nodes, some in their plain form.
  LZ_LIST(lz_value) copies;          // In that, by their number in the plan.
  LZ_LIST(const lz_node *) origins;  // For each of its nodes, the plan's.
  LZ_LIST(lz_value) outputs;
  lz_padded_graph padded;
  lz_plan plan;
} lz_padder;

// It points into itself, so it must not be moved after this.
void lz_padder_init(lz_padder *padder);
void lz_padder_forget(lz_padder *padder);

// Returns the padder's own plan, which lasts until the next call, or NULL if `exact` is to be run. Sets its
// sizing. `is_compiled` is whether it has an executable, and `is_one_operator` whether each operator is made
// a step.
const lz_plan *lz_padder_plan(lz_padder *padder, lz_plan *exact, bool is_compiled, bool is_one_operator);
// The latest padded plan did not compile, so its family stays exact.
void lz_padder_give_up(lz_padder *padder);

#endif  // LZ_RUNTIME_PADDER_H_
