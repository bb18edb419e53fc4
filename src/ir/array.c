#include "ir/array.h"

#include <stdlib.h>

#include "base/memory.h"

lz_array *lz_array_create(lz_client *client, const lz_type *type, int shard_count) {
  lz_array *array = lz_alloc(sizeof(lz_array) + (size_t)shard_count * sizeof(lz_buffer *));
  atomic_init(&array->references, 1);
  array->client = client;
  array->type = *type;
  array->shard_count = shard_count;
  return array;
}

lz_array *lz_array_adopt(lz_client *client, const lz_type *type, lz_buffer *buffer) {
  lz_array *array = lz_array_create(client, type, lz_client_device_count(client));
  array->shards[0] = buffer;
  array->state = LZ_ARRAY_READY;
  return array;
}

lz_status lz_array_upload(lz_client *client, int device, const lz_type *type, const void *data,
                          lz_array **out_array) {
  lz_buffer *buffer = NULL;
  LZ_TRY(lz_buffer_upload(client, device, type, data, &buffer));
  *out_array = lz_array_adopt(client, type, buffer);
  (*out_array)->is_uploaded = true;
  return NULL;
}

lz_array *lz_array_retain(lz_array *array) {
  atomic_fetch_add_explicit(&array->references, 1, memory_order_relaxed);
  return array;
}

void lz_array_release(lz_array *array) {
  if (!array || atomic_fetch_sub(&array->references, 1) > 1) return;
  for (int i = 0; i < array->shard_count; i++) lz_buffer_release(array->client, array->shards[i]);
  if (array->give_back) array->give_back(array->lender);
  lz_status_release(array->error);
  free(array);
}
