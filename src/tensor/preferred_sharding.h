// A storage's *preferred sharding* is the sharding that its values go back to, so that a weight is split
// after a step as it was before. It is the one that the user asked for, or else that of the storage's last
// array. Shardings are interned. Call under the device's lock.
#ifndef LZ_TENSOR_PREFERRED_SHARDING_H_
#define LZ_TENSOR_PREFERRED_SHARDING_H_

#include "tensor/storage.h"

// Dimensions are in the order of memory, which is the same however a value was written.
typedef struct lz_preferred_sharding {
  lz_shape shape;
  const lz_sharding *sharding;
  bool is_asked_for;
} lz_preferred_sharding;

// Of a value whose dimensions lie in that order.
lz_preferred_sharding lz_sharding_in_memory(lz_shape shape, lz_shape order, const lz_sharding *sharding);

// Call before the storage's array is replaced.
void lz_storage_keep_sharding(lz_storage *storage);
// The preferred sharding, for the value or array of the base. False if there is none for its shape.
bool lz_storage_preferred_sharding(const lz_storage *storage, const lz_sharding **out_sharding);

// Asks for the sharding from now on. False, with nothing done, if the tensor is not all of its storage.
bool lz_tensor_prefer_sharding(const lz_tensor *tensor, const lz_sharding *sharding);
// Splits a tensor that has elements. A failure is left in the graph.
void lz_tensor_split(const lz_tensor *tensor, const lz_sharding *sharding);
// A contiguous copy of a tensor's bytes that is split so. The caller releases its storage.
lz_tensor lz_tensor_stage_split(const lz_tensor *tensor, const lz_sharding *sharding, int64_t *out_strides);
// How the tensor is split. False if it is pending, or is not all of its storage in the shape that it is kept
// in.
bool lz_tensor_find_sharding(const lz_tensor *tensor, const lz_sharding **out_sharding);
// What to write in order to copy `value` to the tensor. The same value could not have two preferred
// shardings.
lz_value lz_tensor_copy_sharding(const lz_tensor *tensor, lz_value value);
// What to pass to lz_upload_for.
const lz_sharding *lz_tensor_upload_sharding(const lz_tensor *tensor);

#endif  // LZ_TENSOR_PREFERRED_SHARDING_H_
