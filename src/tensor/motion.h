// Notices which slices change from step to step, so that their bounds can become inputs of the program.
//
// A *site* is the n-th access of one kind in a step, where the kind covers the operator, the storage's size
// and the strides. So `x[:, t]` in an unrolled loop stays static, while one that advances with each step
// does not. A wrong guess costs a compile or some speed, never a result. Call under the device's lock.
#ifndef LZ_TENSOR_MOTION_H_
#define LZ_TENSOR_MOTION_H_

#include "base/shape.h"

typedef struct lz_slice_site {
  uint64_t key;
  int ordinal;   // Among the sites of its kind.
  int variants;  // How many different offsets, or sizes, it has had. Counts only as far as matters.
  int64_t first_offset;
  lz_shape first_sizes;
  uint64_t second_sizes_hash;
  lz_axes resized;  // The dimensions whose size has changed.
  int64_t largest_count;
  int64_t frame_offsets[4];  // Of the first operands, when they were last framed; or -1.
  // How often its slice was computed in a frame, and how often that was then needed at its own size.
  int64_t framed_count, wasted_count;
  // In the first site of a kind: how many of that kind the latest step to have any has visited.
  int64_t step;
  int visit_count;
} lz_slice_site;

// Zero has seen nothing.
typedef struct lz_motion {
  lz_slice_site *sites;
  int count, capacity;
  int64_t step;
  const void *caller;   // The operator being recorded.
  int64_t frame_bytes;  // Of all frames that crops keep alive.
} lz_motion;

// What stays the same while a tensor's slice moves or changes size. `seed` tells uses apart.
uint64_t lz_motion_kind(uint64_t seed, const lz_tensor *tensor, int64_t storage_bytes);

// The step's next site of that kind. A site stays valid until the next visit.
lz_slice_site *lz_motion_visit(lz_motion *motion, uint64_t kind);
// NULL if it has been forgotten.
lz_slice_site *lz_motion_find(const lz_motion *motion, uint64_t key);
void lz_motion_forget(lz_motion *motion);

// Whether the site has ever had another offset.
bool lz_slice_site_slides(lz_slice_site *site, int64_t offset);
// The dimensions that change size, or none until there have been three different sizes: two are common, as
// with the last batch of an epoch, and cost only two programs.
lz_axes lz_slice_site_resizes(lz_slice_site *site, const lz_shape *sizes);

#endif  // LZ_TENSOR_MOTION_H_
