#include "backends/xla/passes/in_place.h"

#include <stdlib.h>

#include "backends/xla/passes/twins.h"
#include "ir/build.h"

// How far back two computations are compared. XLA merges equal ones, which then share their memory.
enum { kTwinDepth = 4 };
// A search that visits more values than this assumes the worst, so that the pass takes linear time.
enum { kMostVisits = 1024 };

// ---- Which values may share memory ----

// The value whose memory XLA may use for this one, if there is one.
static lz_value viewed_by(lz_value value) {
  const lz_node *node = value->node;
  switch (node->prim) {
    case LZ_RESHAPE:
    case LZ_TRANSPOSE:
    case LZ_BITCAST:
    case LZ_SHARD:
    case LZ_BARRIER: return node->operands[value - node->results];
    default: return NULL;
  }
}

// By value id. Without `shallower`, the hashes of one level less, operands are ignored.
static uint64_t *hash_memories(const lz_graph *graph, const uint64_t *shallower) {
  uint64_t *hashes = lz_alloc((size_t)graph->value_count * sizeof(uint64_t));
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    for (lz_value value = node->results; value < node->results + node->result_count; value++) {
      lz_value viewed = viewed_by(value);
      uint64_t hash = viewed ? hashes[viewed->id] : lz_hash_without_operands(value);
      for (int j = 0; shallower && !viewed && j < node->operand_count; j++)
        hash = lz_hash64_add(hash, shallower[node->operands[j]->id]);
      hashes[value->id] = hash;
    }
  }
  return hashes;
}

typedef struct reading {
  lz_value value;
  bool is_in_order;  // Each of its elements goes only into the update's element of the same place.
} reading;

typedef struct search {
  uint64_t *memories;         // By value id: equal for values that may share memory.
  lz_hash_set first_readers;  // By memory: the first node that does more with it than view it.
  const lz_node *(*seen)[2];  // By value id and `is_in_order`: the last write whose search came by.
  LZ_LIST(reading) waiting;
} search;

static search search_begin(const lz_graph *graph) {
  search state = {.memories = hash_memories(graph, NULL)};
  for (int depth = 0; depth < kTwinDepth; depth++) {
    uint64_t *shallower = state.memories;
    state.memories = hash_memories(graph, shallower);
    free(shallower);
  }
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    for (int j = 0; j < node->operand_count && !viewed_by(node->results); j++) {
      const uint64_t memory = state.memories[node->operands[j]->id];
      if (!lz_hash_set_has(&state.first_readers, memory)) lz_hash_set_put(&state.first_readers, memory, node);
    }
  }
  state.seen = lz_alloc((size_t)graph->value_count * sizeof *state.seen);
  return state;
}

static void search_end(search *state) {
  free(state->memories);
  lz_hash_set_release(&state->first_readers);
  free((void *)state->seen);
  free(state->waiting.items);
}

// ---- Whether a write's loop could read what it has written ----

// A fixed slice of the base is harmless if it is never written, or each element is read just before it is.
static bool is_harmless(reading read, const lz_node *write) {
  const lz_node *slice = read.value->node;
  lz_value base = write->operands[0];
  if (!lz_node_is_fixed(write, LZ_SLICE_UPDATE) || !lz_node_is_fixed(slice, LZ_SLICE) ||
      slice->operands[0] != base) {
    return false;
  }
  const lz_bounds *from = lz_node_attrs(slice), *to = lz_node_attrs(write);
  return lz_bounds_are_apart(from, to, lz_rank(base)) ||
         (read.is_in_order && lz_bounds_equal(from, to, lz_rank(base)));
}

static bool may_read_itself(search *state, const lz_node *write) {
  const uint64_t memory = state->memories[write->operands[0]->id];
  const lz_node *first_reader = lz_hash_set_value(&state->first_readers, memory);
  state->waiting.count = 0;
  for (int i = 1; i < write->operand_count; i++) LZ_PUSH(state->waiting, (reading){write->operands[i], true});
  for (int visits = 0; state->waiting.count;) {
    const reading read = state->waiting.items[--state->waiting.count];
    const lz_node *node = read.value->node, **seen = &state->seen[read.value->id][read.is_in_order];
    if (*seen == write || is_harmless(read, write)) continue;
    *seen = write;
    if (state->memories[read.value->id] == memory) return true;
    if (read.value->id < first_reader->results->id) continue;
    visits += node->operand_count;
    if (visits > kMostVisits) return true;
    const bool keeps_order =
        read.is_in_order && (node->prim == LZ_RESHAPE || lz_node_has(node, LZ_PRIM_ELEMENTWISE));
    for (int i = 0; i < node->operand_count; i++)
      LZ_PUSH(state->waiting, (reading){node->operands[i], keeps_order});
  }
  return false;
}

// Whether XLA makes a slice update of it. The printer makes a selection of one that has steps.
static bool is_updated_in_place(const lz_node *node) {
  if (node->prim == LZ_SCATTER) return lz_count(node->operands[1]) == lz_dim(node->operands[1], -1);
  if (node->prim != LZ_SLICE_UPDATE) return false;
  const lz_bounds *bounds = lz_node_attrs(node);
  for (int i = 0; i < lz_rank(node->results); i++) {
    if (bounds[i].step > 1) return false;
  }
  return true;
}

// ---- The other forms ----

// `inside` in the write's slice, and zeros around it.
static lz_value surround(const lz_node *write, const lz_value *operands, lz_value inside) {
  const lz_bounds *bounds = lz_node_attrs(write);
  const lz_shape shape = lz_shape_of(write->results);
  lz_value zero = lz_const_like(inside, 0);
  if (!lz_node_is_fixed(write, LZ_SLICE_UPDATE))
    return lz_slice_update(lz_broadcast(zero, shape), inside, bounds, operands + 2);
  lz_padding padding[LZ_MAX_RANK];
  for (int i = 0; i < shape.rank; i++)
    padding[i] = (lz_padding){bounds[i].start, shape.dims[i] - lz_bounds_end(bounds[i])};
  return lz_pad(inside, zero, padding);
}

static lz_value update_by_selection(const lz_node *write, const lz_value *operands) {
  lz_value base = operands[0], update = operands[1];
  lz_value yes = lz_broadcast(lz_const_int(lz_graph_of(base), LZ_BOOL, 1), lz_shape_of(update));
  lz_value spread = surround(write, operands, update), mask = surround(write, operands, yes);
  return lz_select(mask, spread, base);
}

// The second place is out of range.
static lz_value scatter_to_two_places(const lz_node *write, const lz_value *operands) {
  lz_value base = operands[0], place = operands[1], update = operands[2];
  lz_graph *graph = lz_graph_of(base);
  const lz_shape row = lz_shape_pick(lz_shape_of(update), lz_axes_range(lz_rank(place) - 1, lz_rank(update)));
  place = lz_reshape(place, LZ_SHAPE(1, lz_count(place)));
  lz_value nowhere = lz_broadcast(lz_const_int(graph, lz_dtype_of(place), -1), lz_shape_of(place));
  update = lz_reshape(update, lz_shape_join(LZ_SHAPE(1), row));
  lz_value places = lz_concat((lz_value[]){place, nowhere}, 2, 0);
  lz_value updates = lz_concat((lz_value[]){update, update}, 2, 0);
  return lz_graph_add_like(graph, write, (lz_value[]){base, places, updates});
}

static bool guard(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  const bool *is_unsafe = rewriter->context;
  if (!is_unsafe[node->results->id]) return false;
  *out_results = (node->prim == LZ_SCATTER ? scatter_to_two_places : update_by_selection)(node, operands);
  return true;
}

lz_status lz_program_guard_updates(const lz_program *source, lz_program **out_program) {
  const lz_graph *graph = &source->graph;
  search state = search_begin(graph);
  bool *is_unsafe = lz_alloc((size_t)graph->value_count), has_unsafe = false;  // By value id.
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    is_unsafe[node->results->id] = is_updated_in_place(node) && may_read_itself(&state, node);
    has_unsafe |= is_unsafe[node->results->id];
  }
  search_end(&state);
  *out_program = NULL;
  lz_status status = has_unsafe ? lz_program_rewrite(source, guard, is_unsafe, out_program) : NULL;
  free(is_unsafe);
  return status;
}
