// What the rules that place the calls of kernels/layer_calls.h share.
#ifndef LZ_BACKENDS_CPU_PASSES_LAYERS_H_
#define LZ_BACKENDS_CPU_PASSES_LAYERS_H_

#include "backends/cpu/passes/passes.h"
#include "ir/layers.h"

static inline int64_t lz_count_of_dims(lz_value x, int first, int end) {
  int64_t count = 1;
  for (int dim = first; dim < end; dim++) count *= lz_dim(x, dim);
  return count;
}

static inline lz_value lz_under_reshapes(lz_value x) {
  while (x->node->prim == LZ_RESHAPE) x = x->node->operands[0];
  return x;
}

// The order of a value's dimensions in memory. A kernel that works in that order needs no transposes.
typedef struct {
  lz_shape order;  // Dimension i of the value is dimension order.dims[i] in memory.
  bool is_image;   // It is channels-last, and its transpose is sinking.
} lz_storage_order;

lz_storage_order lz_storage_order_of(const lz_rewriter *rewriter, lz_value x);
static inline lz_storage_order lz_row_major_order(int rank) {
  return (lz_storage_order){lz_axes_list(lz_axes_range(0, rank))};
}
static inline bool lz_is_channels_last(const lz_storage_order *stored) {
  const lz_shape *order = &stored->order;
  for (int dim = 0; dim < order->rank; dim++) {
    if (order->dims[dim] != (dim == 1 ? order->rank - 1 : dim - (dim > 0))) return false;
  }
  return order->rank > 2;
}
// Any value of that rank with its dimensions in that order, and the way back.
lz_value lz_to_storage_order(const lz_storage_order *stored, lz_value x);
lz_value lz_from_storage_order(lz_rewriter *rewriter, const lz_storage_order *stored, lz_value x);

// The array that a kernel of kernels/rows.h reads for a float: the 16-bit one that was widened, if any.
lz_value lz_narrowest_floats(lz_value x, int64_t *out_element);
int64_t lz_float_element(lz_dtype dtype);

// Each returns NULL, or false, if the node is not one that it takes.
lz_value lz_place_rms_norm(lz_rewriter *rewriter, const lz_node *node);
lz_value lz_place_roll(lz_rewriter *rewriter, const lz_node *node);
lz_value lz_place_border(lz_rewriter *rewriter, const lz_node *node, lz_value x);
bool lz_place_sampling(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                       lz_value *out_results);

#endif  // LZ_BACKENDS_CPU_PASSES_LAYERS_H_
