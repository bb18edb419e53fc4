// A value on a device. It may not exist yet: a step's outputs are made when the step is queued, and get
// their buffers when it is launched.
#ifndef LZ_IR_ARRAY_H_
#define LZ_IR_ARRAY_H_

#include "base/failure.h"
#include "ir/backend.h"

typedef enum lz_array_state { LZ_ARRAY_PROMISED, LZ_ARRAY_READY, LZ_ARRAY_POISONED } lz_array_state;

// How an array lies in a buffer that is larger (padding/extent.h). The buffer is row-major over the
// capacities of the factors, and the array is its corner of their sizes.
typedef struct lz_array_padding {
  lz_shape shape;  // Of the buffer.
  lz_axes axes;    // The dimensions that are padded, if only by nothing.
  lz_shape sizes, capacities;
  uint8_t dims[LZ_MAX_RANK];  // The dimension of each factor.
  lz_axes fixed_factors;
} lz_array_padding;

typedef struct lz_array {
  atomic_int references;
  // Set last, by whoever computes the array. After that the failure and the shards may be read.
  _Atomic lz_array_state state;
  lz_failure *failure;  // Why it is poisoned. A ready array has one if that undid its update.
  lz_backend *backend;
  lz_type type;
  const lz_sharding *sharding;  // Interned.
  lz_array_padding *padding;    // NULL if its buffer has its own shape.
  bool is_uploaded;
  uint64_t imbalance;  // Of an upload to several processes (tensor/cluster.h).
  bool is_from_host;   // The host has promised it, and no job computes it.
  // Set if its memory is another library's. No step overwrites it, and a run that reads it holds it to its
  // end.
  void (*give_back)(void *lender);
  void *lender;
  struct lz_array *foreign_copy;  // For another backend, once that has read it.
  struct lz_array *repadded;      // The first of a chain of copies with other padding (tensor/transfer.h).

  int device;             // On whose account it is, and
  int64_t counted_bytes;  // with how much (base/usage.h).

  // Under the device's lock:
  int owners;                     // Who may still read it. With none, a step may overwrite it.
  const struct lz_result *input;  // Its node in the pending graph, if any.

  // A place for each of the backend's devices. An array of one device fills only the first; the launcher of a
  // partitioned step copies that to the others. A donated one is emptied.
  int shard_count;
  lz_buffer *shards[];
} lz_array;

// A promised array with one reference and no owner. Without a backend it never gets a value.
lz_array *lz_array_create(lz_backend *backend, const lz_type *type);
// A ready array that takes over one buffer.
lz_array *lz_array_adopt(lz_backend *backend, int device, const lz_type *type, lz_buffer *buffer);
// A ready array with a copy of row-major `data`.
LZ_MUST_USE lz_status lz_array_upload(lz_backend *backend, int device, const lz_type *type, const void *data,
                                      lz_array **out_array);

// Brings the device's account up to date. For whoever has given the array a buffer, or taken one.
void lz_array_recount(lz_array *array);

// For an array that nobody else has yet, whose buffer is to hold `shape` so. Copies the padding, which may be
// NULL.
void lz_array_set_padding(lz_array *array, const lz_shape *shape, const lz_array_padding *padding);

static inline lz_type lz_array_buffer_type(const lz_array *array) {
  return array->padding ? lz_type_make(array->type.dtype, array->padding->shape) : array->type;
}

// Up to this many elements, a trip through the host costs about as much as a launch.
enum { LZ_SMALL_ARRAY = 1 << 16 };
static inline bool lz_array_is_small(const lz_array *array) { return array->type.count <= LZ_SMALL_ARRAY; }

// Whether its buffer is what that padding, or NULL, describes.
bool lz_array_is_padded_so(const lz_array *array, const lz_array_padding *padding);

// These from any thread.
lz_array *lz_array_retain(lz_array *array);
void lz_array_release(lz_array *array);
// For a computed array that the user is about to get: why it is poisoned, or why its update was undone if
// nobody has been told of that yet.
LZ_MUST_USE lz_status lz_array_tell(const lz_array *array);
// The array itself if `backend` can use its buffers, or else a copy that lasts as long as it does. Only the
// CPU has two backends, so the array must then be whole, and in host memory.
LZ_MUST_USE lz_status lz_array_for(lz_array *array, lz_backend *backend, int device, lz_array **out_array);

#endif  // LZ_IR_ARRAY_H_
