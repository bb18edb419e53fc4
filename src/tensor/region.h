// A contiguous part of a storage, and the one value that it holds. Call under the device's lock.
#ifndef LZ_TENSOR_REGION_H_
#define LZ_TENSOR_REGION_H_

#include "tensor/frame.h"
#include "tensor/layout.h"

typedef enum lz_region_kind {
  LZ_REGION_UNWRITTEN,
  LZ_REGION_FILLED,   // One host number everywhere. It outlives steps without ever being computed.
  LZ_REGION_PENDING,  // A value of the device's graph.
  LZ_REGION_ARRAY,
} lz_region_kind;

typedef struct lz_region {
  lz_span span;
  lz_region_kind kind;
  lz_dtype dtype;  // As PyTorch sees it. A value or an array has its lz_stored_dtype.
  // A value keeps the shape in which it was written, so these say in which order its dimensions lie.
  bool is_permuted;
  uint8_t order[LZ_MAX_RANK];
  bool is_constant;  // FILLED: the number is part of the program, not an input.
  lz_crop *crop;     // If set, the value or array is a frame, of which the region holds the slice.
  union {
    lz_bits bits;
    lz_value value;
    lz_array *array;  // Retained and owned.
  };
} lz_region;

typedef LZ_LIST(lz_region) lz_region_list;

// What writing `value` through a dense tensor leaves. `order` is NULL for row-major.
lz_region lz_region_of_value(lz_span span, lz_value value, const lz_shape *order);
lz_region lz_region_of_array(lz_span span, lz_dtype dtype, lz_array *array);
// Replaces a pending value by the array that a step makes of it.
void lz_region_settle(lz_region *region, lz_array *array);
// A second owner of the same contents.
lz_region lz_region_share(const lz_region *region);
// Leaves it unwritten.
void lz_region_clear(lz_region *region);

static inline bool lz_region_is_poisoned(const lz_region *region) {
  return region->kind == LZ_REGION_ARRAY && region->array->state == LZ_ARRAY_POISONED;
}

// For a pending or array region.
static inline const lz_type *lz_region_type(const lz_region *region) {
  return region->kind == LZ_REGION_ARRAY ? &region->array->type : region->value->type;
}
lz_shape lz_region_order(const lz_region *region);
// Of its elements: the type's, unless it is cropped.
lz_shape lz_region_shape(const lz_region *region);
// Whether the tensor has the sizes and strides with which the region was written.
bool lz_region_is_as_written(const lz_region *region, const lz_tensor *tensor);
// Its value or array, in PyTorch's dtype.
lz_value lz_region_uncropped(const lz_region *region, lz_graph *graph);

// The contents in the order of memory, as `dtype`, whose size must divide the region's.
lz_value lz_region_contents(const lz_region *region, lz_graph *graph, lz_dtype dtype);

// For a tensor that has elements and lies inside the region. Both ignore its lazy bits.
lz_value lz_region_read(const lz_region *region, lz_graph *graph, const lz_tensor *tensor, bool slides);
// The region's contents after the write, in the order of memory.
lz_value lz_region_updated(const lz_region *region, const lz_tensor *tensor, lz_value value, bool slides);

#endif  // LZ_TENSOR_REGION_H_
