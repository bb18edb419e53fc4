// Keeps XLA's partitioner from the splits that it gets wrong.
#include "backends/xla/passes/guards.h"
#include "ir/build.h"

static lz_value split_among_all(lz_value x, int dim, int device_count) {
  lz_sharding sharding = {lz_rank(x), device_count};
  for (int i = 0; i < sharding.rank; i++) sharding.parts[i] = i == dim ? device_count : 1;
  for (int i = 0; i < device_count; i++) sharding.tile_of[i] = i;
  return lz_shard(x, lz_sharding_intern(&sharding));
}

// Unless it can treat a convolution as a matrix product, it sums the partial results of all devices, also of
// those that hold copies of the same part. Here only the batch is split, and channels that are not grouped.
static lz_value guard_conv(const lz_node *node, const lz_value *operands, int device_count) {
  const lz_general_conv_attrs *attrs = lz_node_attrs(node);
  lz_value x = operands[0], weight = operands[1];
  lz_axes open = attrs->feature_groups > 1 ? lz_axis(0) : lz_axes_range(0, 2);
  if (attrs->batch_groups > 1) {  // A weight's gradient, whose dimension 1 is the batch.
    x = split_among_all(x, 1, device_count);
    weight = split_among_all(weight, 1, device_count);
    open = 0;
  } else {
    x = lz_split_only(x, open);
    weight = lz_split_only(weight, attrs->feature_groups > 1 ? 0 : open);
  }
  return lz_split_only(lz_graph_add_like(lz_graph_of(x), node, (lz_value[]){x, weight}), open);
}

// Where the coordinates do not divide, it scatters their padding too, or aborts.
static lz_value guard_scatter(const lz_node *node, const lz_value *operands, int device_count) {
  lz_value coordinates = operands[1], updates = operands[2];
  int batch_rank = lz_rank(coordinates) - 1;
  lz_axes divisible = 0;
  for (int i = 0; i < batch_rank; i++) divisible |= lz_dim(coordinates, i) % device_count ? 0 : lz_axis(i);
  coordinates = lz_split_only(coordinates, divisible);
  updates = lz_split_only(updates, divisible | lz_axes_range(batch_rank, lz_rank(updates)));
  return lz_graph_add_like(lz_graph_of(updates), node, (lz_value[]){operands[0], coordinates, updates});
}

bool lz_guard_partitioner(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                          lz_value *out_results) {
  int device_count = rewriter->source->assignment.count;
  switch (node->prim) {
    case LZ_GENERAL_CONV: *out_results = guard_conv(node, operands, device_count); return true;
    case LZ_SCATTER: *out_results = guard_scatter(node, operands, device_count); return true;
    default: return false;
  }
}
