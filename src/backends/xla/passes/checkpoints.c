// A recomputation shows as a run of nodes that repeat earlier ones. It must repeat a matmul or a composite,
// since the formulas of gradients repeat cheaper nodes all the time. A wrong guess changes no result.
#include "backends/xla/passes/checkpoints.h"

#include <stdlib.h>

#include "backends/xla/passes/twins.h"
#include "ir/build.h"

// Nested checkpoints repeat a node twice. More often it is a loop's invariant, which XLA does well to merge.
enum { kMostRepeats = 2 };

// What a value is computed from: the last of these that applies.
typedef enum origin { kNumbers, kNoise, kTensors } origin;

typedef struct facts {
  uint64_t hash;
  origin origin;
  lz_value original;  // Its earliest twin, or itself.
  int repeats;        // Of an original.
  int read_by;        // The run that was last found to read it, counting from 1.
} facts;

// Stands before the node `start`. Its operands are the last `count` of those that wait.
typedef struct barrier {
  const lz_node *start;
  int count;
} barrier;

// Both lists have the program's first barrier last.
typedef struct schedule {
  LZ_LIST(barrier) barriers;
  LZ_LIST(lz_value) operands;
} schedule;

static bool is_costly(const lz_node *node) {
  return node->prim == LZ_MATMUL || lz_node_has(node, LZ_PRIM_COMPOSITE);
}

static origin origin_of(const lz_node *node, const facts *values) {
  if (lz_node_has(node, LZ_PRIM_PARAMETER)) return lz_rank(node->results) ? kTensors : kNumbers;
  origin found = node->prim == LZ_RANDOM_BITS ? kNoise : kNumbers;
  for (int i = 0; i < node->operand_count; i++) {
    if (values[node->operands[i]->id].origin > found) found = values[node->operands[i]->id].origin;
  }
  return found;
}

// A recomputation gets its numbers and its random state as new parameters, so all of those count as equal.
static uint64_t hash_of(lz_value value, const facts *values) {
  if (values[value->id].origin == kNumbers && lz_rank(value) == 0) return lz_dtype_of(value);
  const lz_node *node = value->node;
  uint64_t hash = lz_hash_without_operands(value);
  for (int i = 0; i < node->operand_count; i++) {
    const int id = node->operands[i]->id;
    // A network that runs on one sample of noise and then on another repeats nothing.
    const bool is_sample = is_costly(node) && values[id].origin == kNoise;
    hash = lz_hash64_add(hash, is_sample ? (uint64_t)id : values[id].hash);
  }
  return hash;
}

static facts *find_originals(const lz_graph *graph) {
  facts *values = lz_alloc((size_t)graph->value_count * sizeof(facts));
  lz_hash_set originals = {0};
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    const origin from = origin_of(node, values);
    for (lz_value value = node->results; value < node->results + node->result_count; value++) {
      facts *own = &values[value->id];
      own->origin = from;
      own->hash = hash_of(value, values);
      own->original = lz_hash_set_value(&originals, own->hash);
      if (own->original) {
        values[own->original->id].repeats++;
      } else {
        own->original = value;
        lz_hash_set_put(&originals, own->hash, value);
      }
    }
  }
  lz_hash_set_release(&originals);
  return values;
}

static bool is_repeat(const lz_node *node, const facts *values) {
  return values[node->results->id].original != node->results;
}

static bool is_recomputed(const lz_node *node, const facts *values) {
  return is_costly(node) && is_repeat(node, values) &&
         values[values[node->results->id].original->id].repeats <= kMostRepeats;
}

static bool is_read_by(const lz_node *node, const facts *values, int run) {
  for (int i = 0; i < node->result_count; i++) {
    if (values[node->results[i].id].read_by == run) return true;
  }
  return false;
}

// Lists all that the run which ends at node `last` reads. It reaches back at most to a costly node that is
// new, which is the gradient of a later layer. Returns the position of its first node.
static int trace_run(const lz_graph *graph, int last, facts *values, schedule *found) {
  const int run = found->barriers.count + 1;
  int first = last;
  for (int i = last; i >= 0; i--) {
    const lz_node *node = graph->nodes.items[i];
    if (is_costly(node) && !is_repeat(node, values)) break;
    const bool feeds_run = node->operand_count && is_repeat(node, values) && is_read_by(node, values, run);
    if (!feeds_run && !is_recomputed(node, values)) continue;
    first = i;
    for (int j = 0; j < node->operand_count; j++) {
      facts *operand = &values[node->operands[j]->id];
      if (operand->read_by != run) LZ_PUSH(found->operands, node->operands[j]);
      operand->read_by = run;
    }
  }
  return first;
}

// The latest value before node `first` that is a sign of progress: in a backward pass, a gradient.
static lz_value latest_before(const lz_graph *graph, int first, const facts *values) {
  for (int i = first - 1; i >= 0; i--) {
    const lz_node *node = graph->nodes.items[i];
    if (node->operand_count && !is_repeat(node, values) && values[node->results->id].origin == kTensors)
      return node->results;
  }
  return NULL;
}

// Returns the position of the run's first node.
static int add_barrier(const lz_graph *graph, int last, facts *values, schedule *found) {
  const int before = found->operands.count, first = trace_run(graph, last, values, found);
  const lz_node *start = graph->nodes.items[first];
  lz_value awaited = latest_before(graph, first, values);
  int kept = before;
  for (int i = before; awaited && i < found->operands.count; i++) {
    lz_value read = found->operands.items[i];
    const bool is_outside = read->id < start->results->id || lz_node_has(read->node, LZ_PRIM_PARAMETER);
    if (is_outside && read != awaited && values[read->id].origin != kNumbers)
      found->operands.items[kept++] = read;
  }
  found->operands.count = kept;
  if (kept > before) LZ_PUSH(found->operands, awaited);
  LZ_PUSH(found->barriers, (barrier){start, found->operands.count - before});
  return first;
}

// From here on all nodes read the barrier's results, or XLA would drop the operands that the run ignores.
static void place_barrier(lz_rewriter *rewriter, const lz_value *sources, int count) {
  lz_value *operands = lz_arena_alloc(&rewriter->graph->arena, (size_t)count * sizeof(lz_value));
  for (int i = 0; i < count; i++) operands[i] = rewriter->mapped[sources[i]->id];
  lz_value results = lz_barrier(operands, count);
  for (int i = 0; i < count && !rewriter->graph->error; i++) rewriter->mapped[sources[i]->id] = results + i;
}

static bool delay(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  (void)operands;
  schedule *found = rewriter->context;
  if (!found->barriers.count || found->barriers.items[found->barriers.count - 1].start != node) return false;
  const int count = found->barriers.items[--found->barriers.count].count;
  if (count == 0) return false;
  found->operands.count -= count;
  place_barrier(rewriter, found->operands.items + found->operands.count, count);

  lz_graph *graph = rewriter->graph;
  lz_value *delayed = lz_arena_alloc(&graph->arena, (size_t)node->operand_count * sizeof(lz_value));
  for (int i = 0; i < node->operand_count; i++) delayed[i] = rewriter->mapped[node->operands[i]->id];
  lz_value copy = lz_graph_add_like(graph, node, delayed);
  for (int i = 0; i < node->result_count && !graph->error; i++) out_results[i] = copy + i;
  return true;
}

lz_status lz_program_delay_recomputations(const lz_program *source, lz_program **out_program) {
  const lz_graph *graph = &source->graph;
  facts *values = find_originals(graph);
  schedule found = {0};
  for (int i = graph->nodes.count - 1; i >= 0; i--) {
    if (is_recomputed(graph->nodes.items[i], values)) i = add_barrier(graph, i, values, &found);
  }
  *out_program = NULL;
  lz_status status = found.operands.count ? lz_program_rewrite(source, delay, &found, out_program) : NULL;
  free(found.barriers.items);
  free((void *)found.operands.items);
  free(values);
  return status;
}
