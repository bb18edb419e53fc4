// Finds the chains (kernels/chain.h) of a program: runs of large fusions around a sum, such as the gradient
// of a normalization that is written out, and runs of large elementwise nodes that no fusion takes.
//
// A chain is made where its last stage stood. Between its stages stand only nodes that cost little, and that
// do not read it, so nothing is kept alive much longer.
#include <stdlib.h>

#include "backends/cpu/passes/chain.h"
#include "backends/cpu/passes/layers.h"
#include "backends/cpu/passes/strided.h"

enum {
  LARGE = 1 << 16,  // Elements. Smaller arrays stay in cache anyway.
  SMALL = 1 << 13,
  FEWEST_ROWS = 16,
  WIDEST_ROW = 1 << 15,
};

// A chain, from which `lz_chain_add` can build it again.
typedef struct {
  int64_t rows;
  int first, last;  // Nodes.
} span;

typedef struct {
  const lz_graph *graph;
  const int *uses;
  LZ_LIST(span) spans;
  int next;  // The first span that is not placed.
  lz_chain_builder chain;
} search;

static bool is_large(const lz_node *node) {
  if (node->operand_count == 0) return false;
  if (node->prim != LZ_KERNEL)
    return lz_node_has(node, LZ_PRIM_ELEMENTWISE) && lz_count(node->results) >= LARGE;
  const lz_kernel_call call = lz_placed_call(node);
  if (call == LZ_CALL_FUSION) return ((const lz_fusion *)lz_placed_params(node))->count >= LARGE;
  return call == LZ_CALL_REDUCE && lz_count(node->operands[0]) >= LARGE;
}

static bool is_cheap(const lz_node *node) {
  if (node->operand_count == 0 || lz_only_rearranges(node)) return true;
  for (int i = 0; i < node->operand_count; i++) {
    if (lz_count(node->operands[i]) > SMALL) return false;
  }
  return lz_count(node->results) <= SMALL;
}

// The rows of the first sum along rows that follows closely, or else of the first down columns; or 0.
static int64_t rows_from(const search *s, int first) {
  const lz_node *start = s->graph->nodes.items[first];
  if (start->prim != LZ_KERNEL) return lz_count(start->results);
  int64_t rows = 0;
  for (int i = first, seen = 0; i < s->graph->nodes.count && seen < LZ_CHAIN_MAX_STAGES; i++) {
    const lz_node *node = s->graph->nodes.items[i];
    if (!lz_node_is_used(node, s->uses)) continue;
    seen++;
    const lz_reduction *r = lz_placed_call(node) == LZ_CALL_REDUCE ? lz_placed_params(node) : NULL;
    if (r && r->inner == 1 && r->outer >= FEWEST_ROWS) return r->outer;
    if (r && r->inner > 1 && r->outer == 1 && !rows) rows = r->count;
    if (!r && lz_placed_call(node) != LZ_CALL_FUSION && !is_cheap(node)) break;
  }
  return rows;
}

// Builds the longest chain from node `first` that ends by `limit`. Returns its last stage that reads another,
// or `first`; later ones would gain nothing.
static int grow(search *s, int64_t rows, int first, int limit) {
  int last = first;
  lz_chain_begin(&s->chain, rows);
  for (int i = first; i <= limit && i - last < 8 * LZ_CHAIN_MAX_STAGES; i++) {
    const lz_node *node = s->graph->nodes.items[i];
    if (!lz_node_is_used(node, s->uses) || node->prim == LZ_RESHAPE) continue;
    const bool is_fed = lz_chain_feeds(&s->chain, node), is_wanted = is_fed || !is_cheap(node) || i == first;
    if (!is_wanted) continue;
    if (lz_count(node->results) > rows * WIDEST_ROW || lz_count(node->operands[0]) > rows * WIDEST_ROW ||
        !lz_chain_add(&s->chain, node))
      break;
    if (is_fed) last = i;
  }
  return last;
}

// Whether a later stage reads the first. If not, that is better off by itself, where it may work in place.
static bool first_stage_is_read(const lz_chain *c) {
  const lz_chain_stage *first = c->stages;
  for (const lz_chain_stage *stage = first + 1; stage < c->stages + c->stage_count; stage++) {
    for (int i = 0; i < stage->operand_count; i++) {
      const int result = stage->arrays[i] - first->arrays[first->operand_count];
      if (result >= 0 && result < first->result_count) return true;
    }
  }
  return false;
}

static void find_spans(search *s) {
  const int count = s->graph->nodes.count;
  for (int i = 0; i < count; i++) {
    const lz_node *node = s->graph->nodes.items[i];
    if (!is_large(node) || !lz_node_is_used(node, s->uses)) continue;
    const int64_t rows = rows_from(s, i);
    const int last = rows >= FEWEST_ROWS ? grow(s, rows, i, count - 1) : i;
    if (last == i || !first_stage_is_read(&s->chain.params)) continue;
    LZ_PUSH(s->spans, (span){rows, i, last});
    i = last;
  }
}

static bool is_stage(const lz_chain_builder *chain, const lz_node *node) {
  for (int i = 0; i < chain->params.stage_count; i++) {
    if (chain->nodes[i] == node) return true;
  }
  return false;
}

// The stages and the reshapes between them are copied as any node is, and are left unused.
static bool place_at_last_stage(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                                lz_value *out_results) {
  search *s = rewriter->context;
  if (s->next == s->spans.count || s->graph->nodes.items[s->spans.items[s->next].last] != node) return false;
  const span found = s->spans.items[s->next++];
  grow(s, found.rows, found.first, found.last);
  lz_value copy = lz_graph_add_copy(rewriter->graph, node, operands);
  for (int i = 0; i < node->result_count; i++) out_results[i] = copy + i;

  // A reshape passes its own readers on to the value under it.
  int readers[LZ_CHAIN_MAX_ARRAYS];
  bool is_read_outside[LZ_CHAIN_MAX_ARRAYS];
  for (int i = 0; i < s->chain.params.array_count; i++) readers[i] = s->uses[s->chain.values[i]->id];
  for (int i = found.first; i <= found.last; i++) {
    const lz_node *inside = s->graph->nodes.items[i];
    const bool is_reshape = inside->prim == LZ_RESHAPE && s->uses[inside->results->id];
    for (int j = 0; (is_reshape || is_stage(&s->chain, inside)) && j < inside->operand_count; j++) {
      const int array = lz_chain_find(&s->chain, inside->operands[j]);
      if (array >= 0) readers[array] += (is_reshape ? s->uses[inside->results->id] : 0) - 1;
    }
  }
  for (int i = 0; i < s->chain.params.array_count; i++) is_read_outside[i] = readers[i] > 0;
  lz_chain_place(rewriter, &s->chain, is_read_outside);
  for (int i = found.first; i < found.last; i++) {
    const lz_node *inside = s->graph->nodes.items[i];
    if (inside->prim != LZ_RESHAPE || !s->uses[inside->results->id] || !lz_chain_feeds(&s->chain, inside))
      continue;
    rewriter->mapped[inside->results->id] =
        lz_reshape(rewriter->mapped[inside->operands[0]->id], lz_shape_of(inside->results));
  }
  return true;
}

lz_status lz_place_chains(const lz_program *source, lz_program **out_program) {
  *out_program = NULL;
  const lz_graph *graph = &source->graph;
  bool has_large = false;
  for (int i = 0; i < graph->nodes.count && !has_large; i++) has_large = is_large(graph->nodes.items[i]);
  if (!has_large) return NULL;
  int *uses = lz_program_count_uses(source);
  search *s = lz_alloc(sizeof *s);
  s->graph = graph;
  s->uses = uses;
  find_spans(s);
  lz_status status = s->spans.count ? lz_program_rewrite(source, place_at_last_stage, s, out_program) : NULL;
  free(s->spans.items);
  free(s);
  free(uses);
  return status;
}
