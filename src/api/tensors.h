// What the ways of recording on a device share.
#ifndef LZ_API_TENSORS_H_
#define LZ_API_TENSORS_H_

#include "api/runtime.h"

LZ_MUST_USE lz_status lz_device_of(const lz_storage *storage, lz_device **out_device);
// Ends a locked section that may have built on the graph, and returns its first error.
LZ_MUST_USE lz_status lz_unlock_with(lz_device *device, lz_status status);
// Under the device's lock: whether the tensors are well formed and are its own.
LZ_MUST_USE lz_status lz_check_tensors(const lz_device *device, const lz_tensor *tensors, int count);
// lz_tensor_stage, under the lock. The storage is the caller's to release, also after a failure.
LZ_MUST_USE lz_status lz_stage(lz_device *device, const lz_tensor *tensor, lz_storage **out_storage);
// Also ends the step.
LZ_MUST_USE lz_status lz_stage_and_cut(lz_device *device, const lz_tensor *tensor, lz_storage **out_storage);
// Under the lock, before an upload: gives the tensor the sharding of lz_runtime_shard_uploads, if any.
LZ_MUST_USE lz_status lz_auto_shard(const lz_tensor *tensor);
// Call after recording. If the step cannot end, the outputs are released.
LZ_MUST_USE lz_status lz_run_if_eager(lz_device *device, lz_outputs *outputs);

#endif  // LZ_API_TENSORS_H_
