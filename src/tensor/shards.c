#include "tensor/shards.h"

#include <stdlib.h>
#include <string.h>

#include "base/limits.h"

#include "tensor/cluster.h"
#include "tensor/layout.h"

// One device's tile, in its buffer and in the whole.
typedef struct placed_tile {
  lz_type buffer;
  lz_shape size;
  int64_t byte_offset, whole_strides[LZ_MAX_RANK], buffer_strides[LZ_MAX_RANK];
} placed_tile;

static placed_tile place_tile(const lz_array *array, int device) {
  const lz_shape whole = lz_array_buffer_type(array).shape;
  lz_tile tile = lz_sharding_tile(array->sharding, whole, lz_backend_global_number(array->backend, device));
  placed_tile placed = {lz_type_make(array->type.dtype, tile.padded), tile.size};
  lz_contiguous_strides(&whole, placed.whole_strides);
  lz_contiguous_strides(&tile.padded, placed.buffer_strides);
  for (int i = 0; i < tile.size.rank && lz_shape_count(tile.size); i++)
    placed.byte_offset += tile.start.dims[i] * placed.whole_strides[i] * lz_dtype_bytes(array->type.dtype);
  return placed;
}

static lz_status allocate_tile(const placed_tile *tile, char **memory) {
  int64_t bytes = lz_type_bytes(&tile->buffer);
  if (!*memory) *memory = malloc((size_t)bytes);
  return *memory ? NULL : lz_out_of_memory(bytes);
}

static lz_status upload_tile(lz_array *array, int device, const placed_tile *tile, const char *data,
                             const int64_t *data_strides, char **scratch) {
  LZ_TRY(allocate_tile(tile, scratch));
  if (lz_shape_count(tile->size) < tile->buffer.count)
    memset(*scratch, 0, (size_t)lz_type_bytes(&tile->buffer));
  lz_copy_strided(&tile->size, lz_dtype_bytes(tile->buffer.dtype), data, data_strides, *scratch,
                  tile->buffer_strides);
  lz_array_weigh_upload(array, device, *scratch, lz_type_bytes(&tile->buffer));
  LZ_TRY(array->backend->buffers->upload(array->backend, device, &tile->buffer, *scratch,
                                         &array->shards[device]));
  lz_array_recount(array);
  return NULL;
}

lz_array *lz_shards_create(lz_backend *backend, const lz_type *type, const lz_sharding *sharding) {
  lz_array *array = lz_array_create(backend, type);
  array->sharding = sharding;
  array->is_uploaded = true;
  array->state = LZ_ARRAY_READY;
  return array;
}

lz_status lz_shards_upload_one(lz_array *array, int device, const char *data, const int64_t *data_strides) {
  placed_tile tile = place_tile(array, device);
  char *scratch = NULL;
  lz_status status = upload_tile(array, device, &tile, data, data_strides, &scratch);
  free(scratch);
  return status;
}

lz_status lz_shards_upload(lz_backend *backend, const lz_type *type, const lz_sharding *sharding,
                           const char *data, lz_array **out_array) {
  lz_array *array = lz_shards_create(backend, type, sharding);
  char *scratch = NULL;
  lz_status status = NULL;
  for (int device = 0; device < array->shard_count && !status; device++) {
    placed_tile tile = place_tile(array, device);
    status = upload_tile(array, device, &tile, data + tile.byte_offset, tile.whole_strides, &scratch);
  }
  free(scratch);
  if (status) lz_array_release(array);
  *out_array = status ? NULL : array;
  return status;
}

static lz_status download_tile(const lz_array *array, int device, const placed_tile *tile, char *out_data,
                               const int64_t *data_strides, char **scratch) {
  const char *source = array->backend->buffers->host_data(array->backend, array->shards[device]);
  if (!source) {
    LZ_TRY(allocate_tile(tile, scratch));
    LZ_TRY(array->backend->buffers->download(array->backend, array->shards[device], &tile->buffer, *scratch));
    source = *scratch;
  }
  lz_copy_strided(&tile->size, lz_dtype_bytes(tile->buffer.dtype), source, tile->buffer_strides, out_data,
                  data_strides);
  return NULL;
}

lz_status lz_shards_download_one(const lz_array *array, int device, char *out_data,
                                 const int64_t *data_strides) {
  placed_tile tile = place_tile(array, device);
  char *scratch = NULL;
  lz_status status = download_tile(array, device, &tile, out_data, data_strides, &scratch);
  free(scratch);
  return status;
}

lz_status lz_shards_download(const lz_array *array, char *out_data) {
  if (lz_array_is_spread(array))
    return lz_status_create(LZ_UNAVAILABLE,
                            "a tensor is split among processes, so this one cannot copy all of it");
  bool is_copied[LZ_MAX_DEVICES] = {0};
  char *scratch = NULL;
  lz_status status = NULL;
  for (int device = 0; device < array->shard_count && !status; device++) {
    int64_t index = array->sharding->tile_of[lz_backend_global_number(array->backend, device)];
    if (is_copied[index]) continue;
    is_copied[index] = true;
    placed_tile tile = place_tile(array, device);
    status = download_tile(array, device, &tile, out_data + tile.byte_offset, tile.whole_strides, &scratch);
  }
  free(scratch);
  return status;
}
