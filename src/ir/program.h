// A program is a graph that stands alone: what one executable computes.
#ifndef LZ_IR_PROGRAM_H_
#define LZ_IR_PROGRAM_H_

#include "base/assignment.h"
#include "base/precision.h"
#include "ir/graph.h"

typedef struct lz_program_output {
  lz_value value;
  int donor;  // The parameter whose buffer it takes over, or -1.
  // In a partitioned program: whether it must have this sharding, or gets one of XLA's choice.
  bool is_pinned;
  const lz_sharding *sharding;
} lz_program_output;

typedef struct lz_program {
  lz_graph graph;
  LZ_LIST(lz_value) parameters;  // Its INPUT and SCALAR nodes, in the order of the arguments.
  LZ_LIST(lz_program_output) outputs;
  lz_numerics numerics;
  lz_device_assignment assignment;
} lz_program;

lz_program *lz_program_create(void);
void lz_program_release(lz_program *program);

// Checks what a plugin may assume: operands come first and belong to the graph, every shape rule holds, no
// composite node is left, and each sharding fits its value, and each donor is used once and has its output's
// type and sharding.
LZ_MUST_USE lz_status lz_program_verify(const lz_program *program);

// By the id of a value: how many of the nodes that an output needs read it, counting outputs. Free the table.
int *lz_program_count_uses(const lz_program *program);
static inline bool lz_node_is_used(const lz_node *node, const int *uses) {
  for (int i = 0; i < node->result_count; i++) {
    if (uses[node->results[i].id]) return true;
  }
  return false;
}
// Roughly what computing a node takes, in floating-point operations, judging by sizes alone.
double lz_node_work(const lz_node *node);

// ---- Rewriting: one pass over a program that builds another ----

typedef struct lz_rewriter {
  const lz_program *source;
  lz_graph *graph;   // The one being built.
  lz_value *mapped;  // By the id of a source value: what it became, once its node was visited.
  const int *uses;   // By the id of a source value: its users, counting outputs.
  void *context;
} lz_rewriter;

// Is offered each node that an output needs, in order, with its operands in the new graph. It either writes
// a value of the same type for each result and returns true, or returns false to have the node copied.
typedef bool (*lz_rewrite_rule)(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                                lz_value *out_results);

// Parameters are all kept. Nodes that a rule leaves unused stay until the next rewrite; a NULL rule only
// drops those.
LZ_MUST_USE lz_status lz_program_rewrite(const lz_program *source, lz_rewrite_rule rule, void *context,
                                         lz_program **out_program);

// The rule that replaces each composite node by its plain form.
bool lz_expand(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands, lz_value *out_results);

#endif  // LZ_IR_PROGRAM_H_
