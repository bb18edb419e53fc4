// A device: its pending work, the lock on it, and the ending of steps.
#ifndef LZ_RUNTIME_DEVICE_H_
#define LZ_RUNTIME_DEVICE_H_

#include "runtime/caps.h"
#include "runtime/history.h"
#include "runtime/launcher.h"
#include "runtime/overlap.h"
#include "runtime/padder.h"

// As lz_thread_grouping and lz_thread_swap_digest describe.
extern _Thread_local struct lz_thread_state {
  lz_grouping grouping;
  uint64_t digest;
} lz_this_thread;

typedef struct lz_device {
  lz_cache *cache;  // A device that only captures has neither.
  lz_launcher *launcher;
  _Atomic int64_t step_count, uncapped_step_count;

  // Guards what follows, and every storage of the device. Never held across a host callback.
  pthread_mutex_t mutex;
  lz_recording recording;
  lz_numerics numerics;  // The strictest that a pending operator asked for.
  int thread;            // Who has recorded the pending operators: 0 for nobody, and -1 for several.
  lz_history history;
  lz_caps caps;
  lz_overlap overlap;
  lz_plan plan;
  lz_padder padder;
  int64_t shared_step_count;  // Of those with other processes.
} lz_device;

LZ_MUST_USE lz_status lz_device_init(lz_device *device, int index, lz_backend *backend, lz_cache *cache);

static inline void lz_device_lock(lz_device *device) { pthread_mutex_lock(&device->mutex); }
static inline void lz_device_unlock(lz_device *device) { pthread_mutex_unlock(&device->mutex); }

// Bracket the recording of an operator. Beginning takes the lock, after ending the step if it is over a cap.
LZ_MUST_USE lz_status lz_device_begin_op(lz_device *device, uint64_t signature);
void lz_device_end_op(lz_device *device, const char *op, lz_form form);

// These take the lock themselves.
// For what is pending too.
void lz_device_set_backend(lz_device *device, lz_backend *backend);
// From now on the backend divides the steps of this device, the first, among all of its own, or of its
// cluster's.
void lz_device_partition(lz_device *device);
LZ_MUST_USE lz_status lz_device_cut(lz_device *device);
// After each operator of eager mode.
LZ_MUST_USE lz_status lz_device_cut_eagerly(lz_device *device);
// For a caller that will then wait, and so may as well run a short step itself.
LZ_MUST_USE lz_status lz_device_cut_to_wait(lz_device *device);
// Whether this thread may have pending work launched before its step ends. Needs no lock.
bool lz_device_may_launch_early(const lz_device *device);
// Cuts as a marker does, but counts no step and raises no error of an earlier one.
LZ_MUST_USE lz_status lz_device_launch_early(lz_device *device);
// The same, but it counts a step, and cuts on any backend and also in an unbroken step.
LZ_MUST_USE lz_status lz_device_cut_for_collective(lz_device *device);
// As lz_device_end_turn describes.
LZ_MUST_USE lz_status lz_device_cut_turn(lz_device *device);
// For what adds nodes without being an operator. Where a cut costs no compile, ends a step that is over a
// cap.
LZ_MUST_USE lz_status lz_device_cut_if_full(lz_device *device);
// Queues a step of the pending checks alone, if there are any, and no other process would have to join it.
LZ_MUST_USE lz_status lz_device_cut_checks(lz_device *device);
// True if no check can fail that came after the recording had that `checks_before`. Tries the pending ones at
// once where that costs little.
bool lz_device_pass_checks(lz_device *device, int64_t checks_before);
LZ_MUST_USE lz_status lz_device_download(lz_device *device, const lz_tensor *tensor, void *out_data,
                                         const int64_t *data_strides);
// As lz_part_download, for the local device `shard`.
LZ_MUST_USE lz_status lz_device_download_part(lz_device *device, const lz_tensor *tensor,
                                              const lz_sharding *sharding, int shard, void *out_data);
// Has a step make a copy that is split so. Downloads its part on `shard`, or if that is negative all of it.
LZ_MUST_USE lz_status lz_device_download_copy(lz_device *device, const lz_tensor *tensor,
                                              const lz_sharding *sharding, int shard, void *out_data,
                                              const int64_t *data_strides);

#endif  // LZ_RUNTIME_DEVICE_H_
