// Groups elementwise nodes into fusions. A fusion has any number of results, so each node is computed once.
//
// A group is open until something outside reads one of its values. A node joins, and merges, the open groups
// of its operands. Nothing depends on an open group, so that makes no cycle.
#include "backends/cpu/passes/fusion.h"

#include <stdlib.h>

#include "backends/cpu/passes/strided.h"

// By the id of a node's result. All but `leader` and `next` count only in a group's leader, its last node.
typedef struct {
  const lz_node *node;  // NULL outside any group.
  int leader;           // On the way to it.
  int first, next;      // The list of members, in order; -1 ends it.
  int node_count, read_count;
  int kernels_before;  // How many nodes that need a pass of their own came before its last.
  int64_t held_bytes;  // Of the temporaries that it reads.
  bool is_closed;
  bool is_stored;       // Of any value: a reader that cannot follow strides needs it in memory.
  bool is_folded;       // Of any value: it is a cast that its reduction makes.
  bool is_summed;       // Of any value: its one reader can start from the sums of its blocks,
  lz_value block_sums;  // which are these, if it is in a fusion.
} member;

// NULL outside any group.
static member *group_of(member *members, lz_value x) {
  if (!members[x->id].node) return NULL;
  int id = x->id;
  while (members[id].leader != id) id = members[id].leader = members[members[id].leader].leader;
  return &members[id];
}

// To join a later node, a group waits and keeps all that it reads. A sum over the turns of a loop would so
// keep every turn's term, where by itself it would keep one result.
static bool can_wait(const member *group, const member *into) {
  enum { NEGLIGIBLE_BYTES = 1 << 20 };
  const int64_t result_bytes = lz_count(group->node->results) * (int64_t)sizeof(float);
  return group->kernels_before == into->kernels_before ||
         group->held_bytes <= lz_max64(result_bytes, NEGLIGIBLE_BYTES);
}

static bool can_merge(const member *group, const member *into) {
  return group && can_wait(group, into) && !group->is_closed &&
         lz_count(group->node->results) == lz_count(into->node->results) &&
         into->node_count + group->node_count <= LZ_FUSION_MAX_OUTPUTS &&
         into->read_count + group->read_count <= LZ_FUSION_MAX_INPUTS;
}

static bool sums_whole_blocks(const lz_node *node) {
  if (lz_placed_call(node) != LZ_CALL_REDUCE) return false;
  const lz_reduction *sum = lz_placed_params(node);
  return !sum->is_max && sum->inner == 1 && sum->count > LZ_FUSION_BLOCK &&
         (sum->outer == 1 || sum->count % LZ_FUSION_BLOCK == 0);
}

static bool joins_views(const lz_node *node) {
  return node->prim == LZ_CONCAT && node->operand_count == 2 &&
         lz_fusion_joins(node->operands[0], node->operands[1], (int)node->attrs[0]);
}

// A concatenation copies those as fast from a view.
static bool has_whole_rows(lz_value x) {
  enum { SHORTEST_ROW = 8 };
  return lz_count(x) > 0 && lz_dim(x, -1) >= SHORTEST_ROW && lz_strided_trace(x).strides[lz_rank(x) - 1] == 1;
}

static void mark_readers(member *members, const lz_program *program, const int *uses) {
  for (int i = 0; i < program->outputs.count; i++)
    members[program->outputs.items[i].value->id].is_stored = true;
  for (int i = program->graph.nodes.count - 1; i >= 0; i--) {
    const lz_node *node = program->graph.nodes.items[i];
    if (!lz_node_is_used(node, uses)) continue;
    if (lz_reduces_a_cast(node, uses)) members[node->operands[0]->id].is_folded = true;
    if (sums_whole_blocks(node) && uses[node->operands[0]->id] == 1)
      members[node->operands[0]->id].is_summed = true;
    const bool stores =
        node->prim == LZ_KERNEL || (node->prim == LZ_RESHAPE && members[node->results->id].is_stored);
    for (int j = 0; j < node->operand_count; j++) {
      lz_value x = node->operands[j];
      members[x->id].is_stored |= stores || (node->prim == LZ_CONCAT && !has_whole_rows(x));
    }
  }
}

static bool is_temporary(lz_value x) {
  while (x->node->prim == LZ_RESHAPE || x->node->prim == LZ_TRANSPOSE) x = x->node->operands[0];
  return x->node->operand_count > 0 && x->node->prim != LZ_BROADCAST && x->node->prim != LZ_SLICE;
}

static void add_node(member *members, const lz_node *node, int kernels_before) {
  const int id = node->results->id;
  member *self = &members[id];
  const bool is_copy = (self->is_stored && lz_fusion_copies(node)) || joins_views(node);
  if (is_copy || (lz_fusion_computes(node) && !self->is_folded) || node->prim == LZ_RESHAPE) {
    *self = (member){.node = node,
                     .leader = id,
                     .first = -1,
                     .next = -1,
                     .node_count = 1,
                     .read_count = node->operand_count,
                     .kernels_before = kernels_before,
                     .is_summed = self->is_summed};
  }
  for (int i = 0; i < node->operand_count; i++) {
    member *group = group_of(members, node->operands[i]);
    if (self->node && !is_copy && group != self && can_merge(group, self)) {
      group->leader = id;
      self->node_count += group->node_count;
      self->read_count += group->read_count;
      self->held_bytes += group->held_bytes;
    }
    if (self->node && group_of(members, node->operands[i]) == self) {
      self->read_count--;
      continue;
    }
    if (group) group->is_closed = true;
    if (is_temporary(node->operands[i])) self->held_bytes += lz_type_bytes(node->operands[i]->type);
  }
  if (node->prim == LZ_RESHAPE && self->node_count == 1) self->node = NULL;
}

// A fusion widens each bool to four bytes, where the plain evaluator keeps to one.
static bool has_only_bools(const lz_fusion_nodes *group) {
  for (int i = 0; i < group->count; i++) {
    const lz_node *node = group->nodes[i];
    if (lz_dtype_of(node->results) != LZ_BOOL || lz_dtype_of(node->operands[0]) != LZ_BOOL) return false;
  }
  return true;
}

static lz_value sum_blocks(const lz_node *node, lz_value block_sums) {
  lz_reduction sum = *(const lz_reduction *)lz_placed_params(node);
  sum.count = lz_count(block_sums) / sum.outer;
  return lz_place_call(LZ_CALL_REDUCE, &sum,
                       &(lz_node_spec){LZ_OPERANDS(block_sums), LZ_DECLARE(*node->results->type)});
}

static bool place_at_last_member(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                                 lz_value *out_results) {
  member *members = rewriter->context;
  const member *self = &members[node->results->id];
  if (sums_whole_blocks(node) && members[node->operands[0]->id].block_sums) {
    *out_results = sum_blocks(node, members[node->operands[0]->id].block_sums);
    return true;
  }
  if (!self->node || self->leader != node->results->id) return false;
  *out_results = lz_graph_add_copy(rewriter->graph, node, operands);
  lz_fusion_nodes nodes;
  nodes.count = 0;
  for (int id = self->first; id >= 0; id = members[id].next) {
    nodes.block_sums[nodes.count] = members[id].is_summed ? &members[id].block_sums : NULL;
    nodes.nodes[nodes.count++] = members[id].node;
  }
  if (!has_only_bools(&nodes)) lz_place_fusion(rewriter, &nodes);
  return true;
}

lz_status lz_place_fusions(const lz_program *source, lz_program **out_program) {
  const lz_graph *graph = &source->graph;
  member *members = lz_alloc((size_t)graph->value_count * sizeof(member));
  int *uses = lz_program_count_uses(source);
  mark_readers(members, source, uses);
  for (int i = 0, kernels = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    if (!lz_node_is_used(node, uses)) continue;
    add_node(members, node, kernels);
    kernels += !lz_node_has(node, LZ_PRIM_ELEMENTWISE) && node->operand_count && !lz_only_rearranges(node);
  }
  free(uses);
  for (int i = graph->nodes.count - 1; i >= 0; i--) {
    lz_value x = graph->nodes.items[i]->results;
    member *group = group_of(members, x);
    if (!group) continue;
    members[x->id].next = group->first;
    group->first = x->id;
  }
  lz_status status = lz_program_rewrite(source, place_at_last_member, members, out_program);
  free(members);
  return status;
}
