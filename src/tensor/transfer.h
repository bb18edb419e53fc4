// Copies between host memory and tensors. All layout work is done on the host, so none causes a compile.
#ifndef LZ_TENSOR_TRANSFER_H_
#define LZ_TENSOR_TRANSFER_H_

#include "tensor/storage.h"

// Uploads host data of the tensor's sizes in the form that lz_tensor_write_array takes. `sharding` is in
// the order of memory. Needs no lock.
LZ_MUST_USE lz_status lz_upload_for(const lz_tensor *tensor, const lz_sharding *sharding, const void *data,
                                    const int64_t *data_strides, lz_array **out_array);

// A copy of a partitioned recording's uploaded array, split another way.
LZ_MUST_USE lz_status lz_upload_again(const lz_recording *recording, const lz_array *array,
                                      const lz_sharding *sharding, lz_array **out_array);

// The array itself if its buffer is padded so, and else a copy made through the host, for which this waits.
// With `keeps_copy` that lasts as long as the array, and is found again. Release the result. Needs no lock.
LZ_MUST_USE lz_status lz_array_repad(lz_array *array, int device, const lz_array_padding *padding,
                                     bool keeps_copy, lz_array **out_array);

// The regions under a tensor at one moment, lowest layer first. It owns their arrays, so no step overwrites
// them.
typedef lz_region_list lz_snapshot;

// Under the device's lock. Returns false, and takes nothing, if part of the tensor is pending.
bool lz_snapshot_take(const lz_tensor *tensor, lz_snapshot *out_snapshot);
// Under the device's lock.
void lz_snapshot_release(lz_snapshot *snapshot);
// Whether none of its arrays is still promised.
bool lz_snapshot_is_computed(const lz_snapshot *snapshot);
// Whether lz_array_is_spread holds of one of its arrays, so that it cannot be copied.
bool lz_snapshot_is_spread(const lz_snapshot *snapshot);
// Copies the tensor out of a computed snapshot. Needs no lock.
LZ_MUST_USE lz_status lz_snapshot_copy(const lz_snapshot *snapshot, const lz_tensor *tensor, void *out_data,
                                       const int64_t *data_strides);

// The bytes that `layers` have in the span of an array region, as a new array of the same form. Needs no
// lock.
LZ_MUST_USE lz_status lz_upload_like(const lz_region *like, int device, const lz_region_list *layers,
                                     lz_array **out_array);

#endif  // LZ_TENSOR_TRANSFER_H_
