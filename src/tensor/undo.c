#include "tensor/undo.h"

#include <stdlib.h>

#include "base/host.h"

// ---- Checks ----

static bool is_unwritten(const lz_storage *storage) {
  return storage->base.kind == LZ_REGION_UNWRITTEN && storage->patches.count == 0;
}

static bool is_one_number(lz_value x) {
  const lz_node *source = x->node->prim == LZ_BROADCAST ? x->node->operands[0]->node : x->node;
  return source->prim == LZ_SCALAR || source->prim == LZ_CONSTANT;
}

// A scatter is made to miss instead, so that it can still touch only its own elements.
static lz_value keep_if(lz_value failed, lz_value old, lz_value value) {
  const lz_node *node = value->node;
  if (node->prim != LZ_SCATTER || node->operands[0] != old) return lz_select(failed, old, value);
  lz_value nowhere = lz_const_int(node->graph, lz_dtype_of(node->operands[1]), -1);
  lz_value operands[] = {old, lz_select(failed, nowhere, node->operands[1]), node->operands[2]};
  return lz_graph_add_like(node->graph, node, operands);
}

lz_value lz_undo_guard(const lz_tensor *tensor, lz_value value) {
  lz_storage *storage = tensor->storage;
  lz_recording *recording = storage->recording;
  int latest = recording->is_capture ? 0 : lz_graph_latest_check(&recording->graph);
  if (!latest) return value;
  storage->written_after = recording->checks_before + latest;
  if (is_unwritten(storage) || lz_region_is_poisoned(&storage->base))
    storage->born_after = storage->written_after;
  // A fill has nothing of the bad input in it, and costs no memory as long as it stays one number.
  if (storage->born_after == storage->written_after || is_one_number(value)) return value;
  lz_value failed = recording->graph.checks.items[latest - 1].any_failed, old = lz_tensor_read(tensor);
  lz_value unsharded = value->node->prim == LZ_SHARD ? value->node->operands[0] : value;
  if (unsharded == old) return value;
  lz_value kept = keep_if(failed, old, unsharded);
  return unsharded == value ? kept : lz_graph_add_like(&recording->graph, value->node, &kept);
}

void lz_undo_inherit(lz_storage *storage) {
  lz_graph *graph = &storage->recording->graph;
  int cause = lz_undo_check_number(storage->recording, storage->written_after);
  // The check is gone if its call failed.
  if (!cause || cause > graph->checks.count) return;
  const lz_check *checks = graph->checks.items;
  if (checks[cause - 1].thread == lz_thread_id()) return;
  int latest = lz_graph_latest_check(graph), known = latest ? checks[latest - 1].cause : 0;
  if (known >= cause && checks[known - 1].thread == checks[cause - 1].thread) return;
  lz_graph_add_check(graph, (lz_check){.failed = checks[cause - 1].any_failed, .cause = cause});
}

// ---- What a storage held ----

static void add_layer(lz_region_list *earlier, const lz_region *region) {
  if (region->kind == LZ_REGION_ARRAY) lz_array_retain(region->array);
  LZ_PUSH(*earlier, *region);
}

void lz_undo_remember(lz_storage *storage, const lz_region *region) {
  if (region->kind != LZ_REGION_PENDING) {
    // This needs no step, so it stays whatever becomes of the step.
    bool is_whole = lz_span_contains(region->span, storage->base.span);
    if (is_whole) lz_undo_release(&storage->earlier);
    if (!is_whole && storage->earlier.count) add_layer(&storage->earlier, region);
    return;
  }
  // With patches, it either has been remembered, or is new in this step.
  bool was_pending =
      storage->pending_index >= 0 && (storage->patches.count || storage->base.kind == LZ_REGION_PENDING);
  if (was_pending || storage->earlier.count || is_unwritten(storage) || storage->base.crop) return;
  for (int i = 0; i < lz_storage_region_count(storage); i++)
    add_layer(&storage->earlier, lz_storage_region(storage, i));
}

void lz_undo_release(lz_region_list *earlier) {
  for (int i = 0; i < earlier->count; i++) {
    if (earlier->items[i].kind == LZ_REGION_ARRAY) lz_array_release(earlier->items[i].array);
  }
  free(earlier->items);
  *earlier = (lz_region_list){0};
}
