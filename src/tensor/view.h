// Turns sizes, strides and an offset into nodes. No history of view operations is kept, or needed.
//
// `base` holds a run of memory in row-major order, in any shape, and has the view's dtype. The view's offset
// counts from the start of that run, its storage is not used, and it has at least one element.
// If it `slides`, its offset is an input of the program.
#ifndef LZ_TENSOR_VIEW_H_
#define LZ_TENSOR_VIEW_H_

#include "ir/build.h"

// A slice, a reshape, a transpose and a broadcast, each only if needed; or else a gather.
lz_value lz_view_read(lz_value base, const lz_tensor *view, bool slides);

// The base, in its own shape, after `value` was written through the view.
lz_value lz_view_write(lz_value base, const lz_tensor *view, lz_value value, bool slides);

#endif  // LZ_TENSOR_VIEW_H_
