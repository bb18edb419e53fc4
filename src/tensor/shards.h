// Copies between row-major host memory and an array that is split over devices. Needs no lock.
#ifndef LZ_TENSOR_SHARDS_H_
#define LZ_TENSOR_SHARDS_H_

#include "ir/array.h"

// Sends each local device only its tile.
LZ_MUST_USE lz_status lz_shards_upload(lz_backend *backend, const lz_type *type, const lz_sharding *sharding,
                                       const char *data, lz_array **out_array);
// For a ready array.
LZ_MUST_USE lz_status lz_shards_download(const lz_array *array, char *out_data);

// A ready array whose shards the caller has yet to upload.
lz_array *lz_shards_create(lz_backend *backend, const lz_type *type, const lz_sharding *sharding);
// These copy one local device's tile, without its padding.
LZ_MUST_USE lz_status lz_shards_upload_one(lz_array *array, int device, const char *data,
                                           const int64_t *data_strides);
LZ_MUST_USE lz_status lz_shards_download_one(const lz_array *array, int device, char *out_data,
                                             const int64_t *data_strides);

#endif  // LZ_TENSOR_SHARDS_H_
