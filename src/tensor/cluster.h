// Arrays whose shards lie in several processes. Needs no lock.
#ifndef LZ_TENSOR_CLUSTER_H_
#define LZ_TENSOR_CLUSTER_H_

#include "ir/array.h"

// Whether some process, not necessarily this one, lacks one of its tiles. So all processes answer alike.
bool lz_array_is_spread(const lz_array *array);

// Call with the bytes of each local shard that is uploaded, or for a whole array once, with device 0. An
// array's *imbalances* in all processes then sum to zero if the devices that share a tile got the same bytes.
void lz_array_weigh_upload(lz_array *array, int device, const void *data, int64_t bytes);

#endif  // LZ_TENSOR_CLUSTER_H_
