// A graph is a list of nodes in which operands come before their users, so every pass is one loop and
// nothing recurses. Nodes are never changed or freed one by one: a rewrite builds another graph.
//
// A graph keeps its first error. From then on every builder function returns a harmless stand-in value, so
// code that builds needs no error handling; its caller takes the error at the end. One thread at a time.
#ifndef LZ_IR_GRAPH_H_
#define LZ_IR_GRAPH_H_

#include "base/memory.h"
#include "base/status.h"
#include "ir/array.h"
#include "ir/prims.h"

typedef struct lz_graph lz_graph;
typedef struct lz_node lz_node;

// One result of a node. A node's results are adjacent, so `value + 1` is its next.
typedef const struct lz_result {
  lz_node *node;
  const lz_type *type;
  int id;  // Counts the graph's results from 0: an index for a pass's own tables.
} * lz_value;

struct lz_node {
  lz_graph *graph;
  lz_prim prim;
  int operand_count, attr_count, result_count;
  int depth;  // The longest chain of nodes that ends here.
  const lz_value *operands;
  const int64_t *attrs;
  struct lz_result *results;
  const lz_sharding *sharding;  // Interned. Of an INPUT or a SHARD; XLA chooses for the other nodes.
  const char *line;             // Interned, or NULL. The user's, for debugging; it is not hashed.
  // What a parameter stands for in this step. It is no part of the program, and is not hashed.
  union {
    lz_array *array;  // INPUT; NULL in a program.
    lz_bits bits;     // SCALAR
  } bound;
};

// A run-time check: `failed` is one bool, and `message` says what it means. Checks are numbered from 1.
typedef struct lz_check {
  lz_value failed;
  const char *op, *message;  // Both live as long as the process.
  lz_code code;
  int cause;  // If not 0, it stands for this check of another thread, and for all before that one.

  // Set by lz_graph_add_check:
  int thread, previous;  // Who recorded it, and that thread's check before it, or 0.
  lz_value any_failed;   // It, or one before it in its thread.
} lz_check;

struct lz_graph {
  lz_arena arena;
  LZ_LIST(lz_node *) nodes;
  LZ_LIST(lz_check) checks;
  LZ_LIST(lz_array *) inputs;  // Retained until the graph is reset.
  int value_count, depth;
  const char *line;  // For the nodes that are added next.
  // Of all nodes so far, used or not.
  uint64_t rolling_hash;
  // The inputs of the latest random draw, and how many draws have used them (ops/stream.c).
  struct lz_draws {
    lz_value seed, offset;
    uint64_t count;
  } draws;
  // Some of the types in the arena, each at a place that it chooses. Values share them, since a type is
  // larger than its node and a graph has few different ones.
  const lz_type *known_types[128];
  lz_status error;
  lz_node failed_node;
  struct lz_result failed_results[4];
};

// A graph points into itself, so it must not be moved after this.
void lz_graph_init(lz_graph *graph);
// Empties it, keeping its memory.
void lz_graph_reset(lz_graph *graph);
void lz_graph_release(lz_graph *graph);

// Keeps the error if it is the first, and returns the stand-in value.
LZ_PRINTF(3, 4) lz_value lz_graph_fail(lz_graph *graph, lz_code code, const char *format, ...);
lz_value lz_graph_fail_with(lz_graph *graph, lz_status status);
// After this the graph can be built on again.
LZ_MUST_USE lz_status lz_graph_take_error(lz_graph *graph);

typedef struct lz_node_spec {
  lz_prim prim;
  const lz_value *operands;
  int operand_count;
  const void *attrs;
  size_t attr_bytes;
  const lz_type *types;  // For LZ_PRIM_DECLARED.
  int type_count;
  const lz_sharding *sharding;
} lz_node_spec;

// For the initializer of an lz_node_spec.
#define LZ_OPERANDS(...) \
  .operands = (lz_value[]){__VA_ARGS__}, \
  .operand_count = (int)(sizeof((lz_value[]){__VA_ARGS__}) / sizeof(lz_value))
#define LZ_ATTRS(object) .attrs = &(object), .attr_bytes = sizeof(object)
#define LZ_DECLARE(type) .types = &(type), .type_count = 1

// Adds a node, after its shape rule has checked it, and returns its first result. All of `spec` is copied.
lz_value lz_graph_add(lz_graph *graph, const lz_node_spec *spec);
// Adds a node like one of any graph, with other operands.
lz_value lz_graph_add_like(lz_graph *graph, const lz_node *node, const lz_value *operands);
// The same for operands of the very types that the node's own have. It checks nothing, and so is much
// quicker. The graph's depth and rolling hash leave it out.
lz_value lz_graph_add_copy(lz_graph *graph, const lz_node *node, const lz_value *operands);
// The graph's one INPUT node for an array. An array is an input of one graph at a time.
lz_value lz_graph_input(lz_graph *graph, lz_array *array);

static inline lz_graph *lz_graph_of(lz_value x) { return x->node->graph; }
static inline lz_dtype lz_dtype_of(lz_value x) { return x->type->dtype; }
static inline lz_shape lz_shape_of(lz_value x) { return x->type->shape; }
static inline int lz_rank(lz_value x) { return x->type->shape.rank; }
static inline int64_t lz_count(lz_value x) { return x->type->count; }
// A negative `dim` counts from the end. A dimension that the value lacks has size 1.
static inline int64_t lz_dim(lz_value x, int dim) {
  if (dim < 0) dim += lz_rank(x);
  return dim >= 0 && dim < lz_rank(x) ? x->type->shape.dims[dim] : 1;
}
static inline bool lz_is(lz_value x, int kinds) { return lz_dtype_is(lz_dtype_of(x), kinds); }
static inline bool lz_node_has(const lz_node *node, int flag) {
  return (lz_prims[node->prim].flags & flag) != 0;
}
// Whether it is this kind of slice, SLICE or SLICE_UPDATE, with no starts among its operands.
static inline bool lz_node_is_fixed(const lz_node *node, lz_prim prim) {
  return node->prim == prim && node->operand_count == (prim == LZ_SLICE ? 1 : 2);
}
static inline const void *lz_node_attrs(const lz_node *node) { return node->attrs; }

#endif  // LZ_IR_GRAPH_H_
