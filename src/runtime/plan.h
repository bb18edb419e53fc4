// From pending values to the description of a step: which nodes it needs, its parameters and outputs, which
// inputs it may overwrite, and the hash that finds its executable. Linear in the size of the graph.
#ifndef LZ_RUNTIME_PLAN_H_
#define LZ_RUNTIME_PLAN_H_

#include "base/hash.h"
#include "ir/program.h"

typedef struct lz_plan_value {
  bool is_wanted, is_needed;
  int number;     // Its place among the step's values, or -1.
  int parameter;  // The donatable parameter that it is, or is an in-place update of; or -1.
  int output;     // If wanted.
} lz_plan_value;

// Why a step has the sizes that it has.
typedef enum lz_sizing {
  LZ_SIZING_EXACT,    // Padding is off, is not worth it, or does not apply.
  LZ_SIZING_FIRST,    // No step of its family has had other sizes.
  LZ_SIZING_WATCHED,  // They have not yet changed enough.
  LZ_SIZING_REFUSED,
  LZ_SIZING_PADDED,
} lz_sizing;

// Zero is an empty plan. It keeps its memory from step to step.
typedef struct lz_plan {
  const lz_graph *graph;
  lz_numerics numerics;
  lz_device_assignment assignment;  // Its owner's to set.
  LZ_LIST(lz_plan_value) values;    // By id.
  LZ_LIST(const lz_node *) nodes;
  LZ_LIST(const lz_node *) parameters;
  LZ_LIST(lz_program_output) outputs;
  LZ_LIST(lz_program_output) pins;
  LZ_LIST(bool) donated;  // By parameter.
  // Of everything that the program's text depends on.
  lz_hash128 hash;
  bool may_donate;

  // Set by the padder (runtime/padder.h).
  lz_sizing sizing;
  // What caused LZ_SIZING_REFUSED. With LZ_SIZING_PADDED, what still needs a program for each window, or
  // NULL.
  const lz_node *obstacle;
  // In a plan of the padder's own: the one that it stands for, and how its arrays lie.
  const struct lz_plan *exact;
  const struct lz_padded_graph *padded;
} lz_plan;

// The graph must not grow between these.
void lz_plan_begin(lz_plan *plan, const lz_graph *graph, lz_numerics numerics);
void lz_plan_want(lz_plan *plan, lz_value value);
// Gives a wanted value of a partitioned step its sharding.
void lz_plan_pin(lz_plan *plan, lz_value value, const lz_sharding *sharding);
void lz_plan_finish(lz_plan *plan, bool may_donate);

static inline int lz_plan_output_of(const lz_plan *plan, lz_value wanted) {
  return plan->values.items[wanted->id].output;
}

// Equal for steps that differ only in shapes, slice bounds, shardings and donation.
uint64_t lz_plan_skeleton_hash(const lz_plan *plan);
// The sum of lz_node_work.
double lz_plan_work(const lz_plan *plan);
lz_program *lz_plan_to_program(const lz_plan *plan);
void lz_plan_release(lz_plan *plan);

#endif  // LZ_RUNTIME_PLAN_H_
