// Copies between row-major host memory and an array that is split over devices. Needs no lock.
#ifndef LZ_TENSOR_SHARDS_H_
#define LZ_TENSOR_SHARDS_H_

#include "ir/array.h"

// Sends each device only its tile.
LZ_MUST_USE lz_status lz_shards_upload(lz_backend *backend, const lz_type *type, const lz_sharding *sharding,
                                       const char *data, lz_array **out_array);
// For a ready array.
LZ_MUST_USE lz_status lz_shards_download(const lz_array *array, char *out_data);

#endif  // LZ_TENSOR_SHARDS_H_
