// What has been seen of the steps that differ only in their numbers: sizes, bounds and constants.
//
// Each such number is a *slot*. Slots that have been equal in every step so far are one *symbol*. Dimensions
// that a shape rule makes equal therefore share a symbol, and no algebra is needed to know it.
#ifndef LZ_PADDING_FAMILY_H_
#define LZ_PADDING_FAMILY_H_

#include "ir/graph.h"
#include "padding/buckets.h"

typedef struct lz_symbol {
  int64_t value;       // In the latest step.
  int64_t earlier[2];  // In the family's first two different steps.
  // Its value in each step times a random weight of that step's, summed, and the sum of those weights. A
  // linear relation between two symbols' sums has held in every step.
  uint64_t sum, weights;
  bool varies;
  lz_bucket_set buckets;  // Those that it has been padded to.
  // Until it varies: the value that it usually has, and the one exception that it was allowed.
  int64_t usual, exception;
  int64_t seen_in;  // The visit that last gave it its value.
} lz_symbol;

enum { LZ_MOST_VARIANTS = 24 };

// Zero has seen nothing.
typedef struct lz_family {
  uint64_t skeleton;
  LZ_LIST(int) slots;  // The symbol of each.
  LZ_LIST(lz_symbol) symbols;
  LZ_LIST(int) first_slots;  // By the id of a value. A node's attributes come just before its first result.
  int64_t visits, changes;   // A change is a visit with other numbers than the one before.
  uint64_t variant;          // A hash of the latest step's numbers.
  uint64_t variants[LZ_MOST_VARIANTS];
  int variant_count;
} lz_family;

// Of all that is no slot.
uint64_t lz_skeleton_hash(const lz_graph *graph);
// For a graph with the family's skeleton, whose values the functions below then take.
void lz_family_visit(lz_family *family, const lz_graph *graph);
void lz_family_release(lz_family *family);

static inline int lz_symbol_of_dim(const lz_family *family, lz_value x, int dim) {
  return family->slots.items[family->first_slots.items[x->id] + dim];
}

// How many of its attribute words are slots: all or none.
static inline int lz_attr_slot_count(const lz_node *node) {
  return lz_node_has(node, LZ_PRIM_BOUNDS) || node->prim == LZ_CONSTANT ? node->attr_count : 0;
}

static inline int lz_symbol_of_attr(const lz_family *family, const lz_node *node, int word) {
  return lz_symbol_of_dim(family, node->results, word - node->attr_count);
}

// In every step so far.
bool lz_symbols_differ_by_a_constant(const lz_symbol *a, const lz_symbol *b);
bool lz_symbols_are_proportional(const lz_symbol *a, const lz_symbol *b);

#endif  // LZ_PADDING_FAMILY_H_
