// A slice that changes size has no fixed shape to compile for. But its *frame* has: the slice, widened to
// all of each dimension that changes. Operators compute the whole frame (ops/framing.h), and only the
// slice's part of it counts. Call under the device's lock.
#ifndef LZ_TENSOR_FRAME_H_
#define LZ_TENSOR_FRAME_H_

#include "ir/build.h"
#include "tensor/motion.h"

// Where a slice lies in its frame.
typedef struct lz_frame {
  lz_shape shape;
  lz_bounds slice[LZ_MAX_RANK];  // Every step is 1, and an empty slice starts at 0.
  lz_axes axes;                  // The dimensions that are widened.
} lz_frame;

// Finds a view's frame along `axes` from its strides, and the offset at which the frame has those strides.
// False if they describe none.
bool lz_frame_of_view(const lz_tensor *view, int64_t storage_bytes, lz_axes axes, lz_frame *out_frame,
                      int64_t *out_offset);
lz_shape lz_frame_slice_shape(const lz_frame *frame);
// True inside the slice, whose bounds are inputs of the program.
lz_value lz_frame_mask(const lz_frame *frame, lz_graph *graph);
// Resizes `x` to `length` along `dim`, with the element at `from` moved to `to`. The distance is an input.
lz_value lz_frame_shift(lz_value x, int dim, int64_t from, int64_t to, int64_t length);

// Says that a region's elements are only the slice of the value that it holds. Shared, and never changed.
typedef struct lz_crop {
  int references;
  lz_frame frame;
  int64_t bytes;  // Of the frame.
  lz_motion *motion;
  uint64_t site;  // The key of the site that began computing in frames.
} lz_crop;

lz_crop *lz_crop_create(const lz_frame *frame, int64_t bytes, lz_motion *motion, uint64_t site);
void lz_crop_release(lz_crop *crop);
// The slice at its own size, for an operator that cannot work in the frame. Counts against the site.
lz_value lz_crop_apply(const lz_crop *crop, lz_value whole);

#endif  // LZ_TENSOR_FRAME_H_
