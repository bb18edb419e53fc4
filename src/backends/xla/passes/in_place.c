#include "backends/xla/passes/in_place.h"

#include <stdlib.h>
#include <string.h>

#include "ir/build.h"

// How far back two computations are compared. XLA merges equal ones, which then share their memory.
enum { kTwinDepth = 4 };

// The value whose memory XLA may use for this one.
static lz_value origin_of(lz_value value) {
  while (value->node->prim == LZ_RESHAPE || value->node->prim == LZ_TRANSPOSE ||
         value->node->prim == LZ_BITCAST || value->node->prim == LZ_SHARD)
    value = value->node->operands[0];
  return value;
}

// NOLINTNEXTLINE(misc-no-recursion): at most kTwinDepth deep.
static bool may_share_memory(lz_value a, lz_value b, int depth) {
  a = origin_of(a);
  b = origin_of(b);
  if (a == b) return true;
  const lz_node *x = a->node, *y = b->node;
  if (x->prim != y->prim || lz_node_has(x, LZ_PRIM_PARAMETER) || !lz_type_equal(a->type, b->type) ||
      x->operand_count != y->operand_count || x->attr_count != y->attr_count ||
      (x->attr_count && memcmp(x->attrs, y->attrs, (size_t)x->attr_count * sizeof(int64_t)) != 0)) {
    return false;
  }
  for (int i = 0; i < x->operand_count && depth < kTwinDepth; i++) {
    if (!may_share_memory(x->operands[i], y->operands[i], depth + 1)) return false;
  }
  return true;
}

typedef struct {
  lz_value value;
  bool is_in_order;  // Each of its elements goes only into the update's element of the same place.
} source;

// A fixed slice of the base is harmless if it is never written, or each element is read just before it is.
static bool is_harmless(source read, const lz_node *write, lz_value base) {
  const lz_node *slice = read.value->node;
  if (!lz_node_is_fixed(write, LZ_SLICE_UPDATE) || !lz_node_is_fixed(slice, LZ_SLICE) ||
      slice->operands[0] != base) {
    return false;
  }
  const lz_bounds *from = lz_node_attrs(slice), *to = lz_node_attrs(write);
  return lz_bounds_are_apart(from, to, lz_rank(base)) ||
         (read.is_in_order && lz_bounds_equal(from, to, lz_rank(base)));
}

bool lz_may_update_in_place(const lz_node *write, const lz_value *operands) {
  lz_value base = operands[0];
  bool(*is_seen)[2] = lz_alloc((size_t)lz_graph_of(base)->value_count * sizeof *is_seen), is_safe = true;
  LZ_LIST(source) waiting = {0};
  for (int i = 1; i < write->operand_count; i++) LZ_PUSH(waiting, (source){operands[i], true});
  while (is_safe && waiting.count) {
    const source read = waiting.items[--waiting.count];
    const lz_node *node = read.value->node;
    if (is_seen[read.value->id][read.is_in_order] || is_harmless(read, write, base)) continue;
    is_seen[read.value->id][read.is_in_order] = true;
    is_safe = !may_share_memory(read.value, base, 0);
    const bool keeps_order =
        read.is_in_order && (node->prim == LZ_RESHAPE || lz_node_has(node, LZ_PRIM_ELEMENTWISE));
    // A kernel has finished before the loop starts.
    for (int i = 0; node->prim != LZ_KERNEL && i < node->operand_count; i++)
      LZ_PUSH(waiting, (source){node->operands[i], keeps_order});
  }
  free(waiting.items);
  free((void *)is_seen);
  return is_safe;
}

bool lz_guard_lone_scatter(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                           lz_value *out_results) {
  if (node->prim != LZ_SCATTER) return false;
  lz_value base = operands[0], place = operands[1], update = operands[2];
  const int batch_rank = lz_rank(place) - 1;
  const int64_t axis_count = lz_dim(place, batch_rank);
  if (lz_count(place) != axis_count || lz_may_update_in_place(node, operands)) return false;
  place = lz_reshape(place, LZ_SHAPE(1, axis_count));
  lz_value nowhere = lz_broadcast(lz_const_int(rewriter->graph, lz_dtype_of(place), -1), lz_shape_of(place));
  const lz_shape row = lz_shape_pick(lz_shape_of(update), lz_axes_range(batch_rank, lz_rank(update)));
  update = lz_reshape(update, lz_shape_join(LZ_SHAPE(1), row));
  *out_results = lz_graph_add_like(rewriter->graph, node,
                                   (lz_value[]){base, lz_concat((lz_value[]){place, nowhere}, 2, 0),
                                                lz_concat((lz_value[]){update, update}, 2, 0)});
  return true;
}
