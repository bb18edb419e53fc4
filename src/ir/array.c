#include "ir/array.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/usage.h"

lz_array *lz_array_create(lz_backend *backend, const lz_type *type) {
  int shard_count = backend ? backend->device_count : 0;
  lz_array *array = lz_alloc(sizeof(lz_array) + (size_t)shard_count * sizeof(lz_buffer *));
  atomic_init(&array->references, 1);
  array->backend = backend;
  array->type = *type;
  array->shard_count = shard_count;
  return array;
}

lz_array *lz_array_adopt(lz_backend *backend, int device, const lz_type *type, lz_buffer *buffer) {
  lz_array *array = lz_array_create(backend, type);
  array->shards[0] = buffer;
  array->device = device;
  array->state = LZ_ARRAY_READY;
  lz_array_recount(array);
  return array;
}

lz_status lz_array_upload(lz_backend *backend, int device, const lz_type *type, const void *data,
                          lz_array **out_array) {
  lz_buffer *buffer = NULL;
  LZ_TRY(backend->buffers->upload(backend, device, type, data, &buffer));
  *out_array = lz_array_adopt(backend, device, type, buffer);
  (*out_array)->is_uploaded = true;
  return NULL;
}

void lz_array_recount(lz_array *array) {
  lz_type each = lz_array_buffer_type(array);
  if (array->sharding)
    each = lz_type_make(each.dtype, lz_sharding_tile(array->sharding, each.shape, 0).padded);
  int64_t bytes = 0;
  for (int i = 0; i < array->shard_count; i++) bytes += array->shards[i] ? lz_type_bytes(&each) : 0;
  lz_usage_add_buffers(array->device, bytes - array->counted_bytes);
  array->counted_bytes = bytes;
}

void lz_array_set_padding(lz_array *array, const lz_shape *shape, const lz_array_padding *padding) {
  array->type = lz_type_make(array->type.dtype, *shape);
  if (padding) array->padding = memcpy(lz_alloc(sizeof(*padding)), padding, sizeof(*padding));
}

static bool adds_nothing(const lz_array_padding *padding) {
  return !padding || lz_shape_equal(&padding->sizes, &padding->capacities);
}

bool lz_array_is_padded_so(const lz_array *array, const lz_array_padding *padding) {
  const lz_array_padding *own = array->padding;
  if (adds_nothing(own) || adds_nothing(padding)) return adds_nothing(own) && adds_nothing(padding);
  return lz_shape_equal(&own->shape, &padding->shape) && lz_shape_equal(&own->sizes, &padding->sizes) &&
         lz_shape_equal(&own->capacities, &padding->capacities);
}

lz_array *lz_array_retain(lz_array *array) {
  atomic_fetch_add_explicit(&array->references, 1, memory_order_relaxed);
  return array;
}

void lz_array_release(lz_array *array) {
  while (array && atomic_fetch_sub(&array->references, 1) == 1) {
    lz_array *copy = array->foreign_copy;
    for (int i = 0; i < array->shard_count; i++)
      array->backend->buffers->release(array->backend, array->shards[i]);
    if (array->counted_bytes) lz_usage_add_buffers(array->device, -array->counted_bytes);
    if (array->give_back) array->give_back(array->lender);
    lz_failure_release(array->failure);
    lz_array_release(array->repadded);
    free(array->padding);
    free(array);
    array = copy;
  }
}

lz_status lz_array_tell(const lz_array *array) {
  bool is_due = array->state == LZ_ARRAY_POISONED || (array->failure && !array->failure->is_told);
  return is_due ? lz_failure_tell(array->failure) : NULL;
}

lz_status lz_array_for(lz_array *array, lz_backend *backend, int device, lz_array **out_array) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  *out_array = array;
  if (array->backend->buffers == backend->buffers) return NULL;
  pthread_mutex_lock(&mutex);
  lz_status status = NULL;
  if (!array->foreign_copy) {
    const void *data = array->backend->buffers->host_data(array->backend, array->shards[0]);
    const lz_type type = lz_array_buffer_type(array);
    status = lz_array_upload(backend, device, &type, data, &array->foreign_copy);
    if (!status) lz_array_set_padding(array->foreign_copy, &array->type.shape, array->padding);
  }
  *out_array = array->foreign_copy;
  pthread_mutex_unlock(&mutex);
  return status;
}
