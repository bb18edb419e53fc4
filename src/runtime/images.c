#include "runtime/images.h"

#include <stdlib.h>

#include "ir/build.h"

enum { kRank = 4 };

// Where each of an image's dimensions lies when it is channels-last.
static const int64_t kLastPlace[kRank] = {0, 3, 1, 2};

// An image that an earlier part has left channels-last is read through such a transpose.
static bool reads_kept_image(const lz_node *node) {
  if (node->operands[0]->node->prim != LZ_INPUT) return false;
  for (int i = 0; i < kRank; i++) {
    if (node->attrs[i] != kLastPlace[i]) return false;
  }
  return true;
}

static bool makes_image(const lz_node *node, const bool *is_image) {
  if (lz_rank(node->results) != kRank) return false;
  switch (node->prim) {
    case LZ_CONV:
    case LZ_CONV_GRAD_INPUT:
    case LZ_MAX_POOL:
    case LZ_MAX_POOL_GRAD:
    case LZ_SUM_POOL:
    case LZ_SUM_POOL_GRAD:
    case LZ_BATCH_NORM:
    case LZ_BATCH_NORM_GRAD: return lz_dtype_widen(lz_dtype_of(node->results)) == LZ_F32;
    case LZ_TRANSPOSE: return reads_kept_image(node);
    case LZ_CONCAT: break;
    default:
      if (!lz_node_has(node, LZ_PRIM_ELEMENTWISE)) return false;
  }
  for (int i = 0; i < node->operand_count; i++) {
    if (is_image[node->operands[i]->id]) return true;
  }
  return false;
}

void lz_keep_images_channels_last(lz_recording *recording) {
  const lz_graph *graph = &recording->graph;
  bool *is_image = lz_alloc((size_t)graph->value_count);
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    if (!makes_image(node, is_image)) continue;
    for (int j = 0; j < node->result_count; j++)
      is_image[node->results[j].id] = lz_rank(node->results + j) == kRank;
  }
  for (int i = 0; i < recording->storages.count; i++) {
    lz_storage *storage = recording->storages.items[i];
    lz_region *region = &storage->base;
    // An update keeps the form of what it replaces, so that it can be made in place.
    if (region->kind != LZ_REGION_PENDING || region->crop || storage->earlier.count ||
        storage->patches.count || !is_image[region->value->id] || region->value->node->prim == LZ_TRANSPOSE)
      continue;
    const lz_shape order = lz_region_order(region);
    region->value = lz_transpose(region->value, LZ_SHAPE(0, 2, 3, 1));
    region->is_permuted = false;
    for (int dim = 0; dim < kRank; dim++) {
      region->order[dim] = (uint8_t)kLastPlace[order.dims[dim]];
      region->is_permuted |= region->order[dim] != dim;
    }
  }
  free(is_image);
}
