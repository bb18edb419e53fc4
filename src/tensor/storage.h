// A storage holds the lazy value; tensors are only ways to look at it. Call under the device's lock.
//
// A storage is a base region that spans all of it, under any number of disjoint patches. A dense write to a
// part of the storage becomes a patch, and patches are joined only when something reaches across them, so
// many tensors in one flat buffer cost what separate tensors do.
#ifndef LZ_TENSOR_STORAGE_H_
#define LZ_TENSOR_STORAGE_H_

#include "tensor/region.h"

// A device's pending work.
typedef struct lz_recording {
  int device;
  lz_backend *_Atomic backend;  // Which will run it. Only the CPU's ever changes.
  lz_graph graph;
  LZ_LIST(lz_storage *) storages;  // Those that may have a pending region. Not retained.
  int64_t stranded_bytes;          // Of arrays that only the graph keeps alive, their tensors being gone.
  uint64_t last_mark;              // The last that the operator driver put on storages.
  lz_motion motion;
  int64_t checks_before;  // How many checks earlier steps had, so that each has a serial number of its own.
  bool is_partitioned;
  bool is_capture;  // It is never run as it is.
} lz_recording;

struct lz_storage {
  atomic_int references;
  int pending_index;  // In the recording's list, or -1.
  lz_recording *recording;
  lz_region base;
  lz_region_list patches;  // In the order of their spans.
  uint64_t mark;           // Scratch for the operator driver.
  // For undoing its pending writes (tensor/undo.h):
  lz_region_list earlier;
  int64_t born_after, written_after;
  struct lz_preferred_sharding
      *preferred;  // In a partitioned recording: how it is split (tensor/preferred_sharding.h).
};

// Needs no lock.
lz_storage *lz_storage_new(lz_recording *recording, int64_t bytes);
// Shares the contents and has the same preferred sharding.
lz_storage *lz_storage_copy(lz_storage *storage);
void lz_storage_destroy(lz_storage *storage);
// A failure is left in the graph, here and below.
void lz_storage_set_bytes(lz_storage *storage, int64_t bytes);

// The patches that overlap a span are `first` to `end` - 1.
typedef struct lz_patch_range {
  int first, end;
} lz_patch_range;

lz_patch_range lz_storage_patches_under(const lz_storage *storage, lz_span span);

// The base, then the patches.
static inline int lz_storage_region_count(const lz_storage *storage) { return 1 + storage->patches.count; }
static inline lz_region *lz_storage_region(lz_storage *storage, int index) {
  return index ? &storage->patches.items[index - 1] : &storage->base;
}

// Whether it divides into elements of `dtype`, and was written as nothing else.
bool lz_storage_holds_only(lz_storage *storage, lz_dtype dtype);

// Whether a tensor is well formed and lies inside its storage. The functions below rely on it.
LZ_MUST_USE lz_status lz_tensor_validate(const lz_tensor *tensor);

lz_value lz_tensor_read(const lz_tensor *tensor);
// `value` has the tensor's shape and dtype. Nothing changes if the graph has failed.
void lz_tensor_write(const lz_tensor *tensor, lz_value value);
// `array` has the tensor's elements in the order lz_tensor_order, as its lz_stored_dtype. Ignores the lazy
// bits.
void lz_tensor_write_array(const lz_tensor *tensor, lz_array *array);

// A new storage with a contiguous copy of the tensor, whose base is an array once the step has ended. The
// tensor must have elements.
lz_storage *lz_tensor_stage(const lz_tensor *tensor);

// ---- For computing in frames (tensor/frame.h) ----

// Whether it leaves out some of its storage, and is not a patch with a value of its own.
bool lz_tensor_is_slice(const lz_tensor *tensor);
// The crop, if the tensor is exactly the slice of one.
const lz_crop *lz_tensor_crop(const lz_tensor *tensor);
// The frame of such a tensor.
lz_value lz_tensor_read_uncropped(const lz_tensor *tensor);
// Makes a tensor that is all of its storage the slice of `whole`.
void lz_tensor_write_cropped(const lz_tensor *tensor, lz_value whole, const lz_frame *frame, uint64_t site);

// Call once a step has taken the checks, so that each is judged once.
void lz_recording_drop_checks(lz_recording *recording);
// Call once a step has settled every pending region.
void lz_recording_reset(lz_recording *recording);

#endif  // LZ_TENSOR_STORAGE_H_
