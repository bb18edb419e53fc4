// Copies between host memory and a tensor's *parts*, as lazuli.h describes them. Shardings are interned, and
// have the tensor's own order of dimensions. Needs no lock.
#ifndef LZ_TENSOR_PARTS_H_
#define LZ_TENSOR_PARTS_H_

#include "tensor/transfer.h"

// Makes the array that lz_tensor_write_array takes, from a part for each local device.
LZ_MUST_USE lz_status lz_parts_upload(const lz_tensor *tensor, const lz_sharding *sharding,
                                      const void *const *parts, lz_array **out_array);
// Copies a local device's part out of a computed snapshot of the tensor.
LZ_MUST_USE lz_status lz_part_download(const lz_snapshot *snapshot, const lz_tensor *tensor,
                                       const lz_sharding *sharding, int device, void *out_data);

#endif  // LZ_TENSOR_PARTS_H_
