// Runs a collective as a program of its own, outside any step. Thread-safe.
#ifndef LZ_RUNTIME_EXCHANGE_H_
#define LZ_RUNTIME_EXCHANGE_H_

#include "runtime/cache.h"

// An input is reshaped to the operand, and what the collective gives is made the result.
typedef struct lz_exchange_types {
  lz_shape operand;
  lz_type result;
} lz_exchange_types;

// Takes a ready array from each of the device assignment's devices in this process, all of one type, and
// gives a ready one for each. Blocks, so hold no lock.
LZ_MUST_USE lz_status lz_exchange(lz_cache *cache, lz_backend *backend, const lz_collective *collective,
                                  const lz_device_assignment *assignment, const lz_exchange_types *types,
                                  lz_array *const *inputs, lz_array **out_arrays);

#endif  // LZ_RUNTIME_EXCHANGE_H_
