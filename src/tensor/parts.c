#include "tensor/parts.h"

#include <stdlib.h>

#include "base/limits.h"
#include "base/precision.h"
#include "tensor/preferred_sharding.h"
#include "tensor/shards.h"

static lz_tile tile_of(const lz_tensor *tensor, const lz_sharding *sharding, int device) {
  const lz_shape shape = lz_tensor_shape(tensor);
  if (!sharding) return (lz_tile){shape, {shape.rank}, shape};
  return lz_sharding_tile(sharding, shape,
                          lz_backend_global_number(tensor->storage->recording->backend, device));
}

// Room for a part as the device stores it, or NULL if that is as the tensor has it.
static lz_status allocate_converted(lz_dtype dtype, lz_dtype stored, int64_t count, char **out_memory) {
  const int64_t bytes = count * lz_dtype_bytes(stored);
  if (dtype == stored || bytes == 0) return NULL;
  *out_memory = malloc((size_t)bytes);
  return *out_memory ? NULL : lz_out_of_memory(bytes);
}

static lz_status upload_part(const lz_tensor *tensor, const lz_sharding *sharding, int device,
                             const void *part, lz_array *array) {
  const lz_shape size = tile_of(tensor, sharding, device).size, order = lz_tensor_order(tensor);
  int64_t row_major[LZ_MAX_RANK], strides[LZ_MAX_RANK];
  lz_contiguous_strides(&size, row_major);
  for (int i = 0; i < size.rank; i++) strides[i] = row_major[order.dims[i]];
  char *converted = NULL;
  LZ_TRY(allocate_converted(tensor->dtype, array->type.dtype, lz_shape_count(size), &converted));
  if (converted) lz_convert_floats(tensor->dtype, part, lz_shape_count(size), array->type.dtype, converted);
  lz_status status = lz_shards_upload_one(array, device, converted ? converted : part, strides);
  free(converted);
  return status;
}

lz_status lz_parts_upload(const lz_tensor *tensor, const lz_sharding *sharding, const void *const *parts,
                          lz_array **out_array) {
  const lz_shape shape = lz_tensor_shape(tensor), order = lz_tensor_order(tensor);
  if (!sharding) {
    int64_t strides[LZ_MAX_RANK];
    lz_contiguous_strides(&shape, strides);
    return lz_upload_for(tensor, NULL, parts[0], strides, out_array);
  }
  const lz_preferred_sharding held = lz_sharding_in_memory(shape, order, sharding);
  const lz_type type = lz_type_make(lz_stored_dtype(tensor->dtype, shape.rank), held.shape);
  lz_array *array = lz_shards_create(tensor->storage->recording->backend, &type, held.sharding);
  lz_status status = NULL;
  for (int device = 0; device < array->shard_count && !status; device++)
    status = upload_part(tensor, sharding, device, parts[device], array);
  if (status) lz_array_release(array);
  *out_array = status ? NULL : array;
  return status;
}

// Whether the region's shards are the tensor's parts.
static bool is_split_so(const lz_region *region, const lz_tensor *tensor, const lz_sharding *sharding) {
  if (region->kind != LZ_REGION_ARRAY || region->crop || !lz_array_is_padded_so(region->array, NULL) ||
      !lz_tensor_is_dense(tensor) || !lz_span_contains(lz_tensor_span(tensor), region->span) ||
      !lz_span_contains(region->span, lz_tensor_span(tensor))) {
    return false;
  }
  const lz_preferred_sharding held = lz_sharding_in_memory(region->array->type.shape, lz_region_order(region),
                                                           region->array->sharding),
                              wanted = lz_sharding_in_memory(lz_tensor_shape(tensor), lz_tensor_order(tensor),
                                                             sharding);
  return sharding && held.sharding == wanted.sharding && lz_shape_equal(&held.shape, &wanted.shape);
}

static lz_status download_shard(const lz_region *region, const lz_tensor *tensor, int device, int64_t count,
                                void *out_data, const int64_t *data_strides) {
  const lz_array *array = region->array;
  LZ_TRY(lz_array_tell(array));
  const lz_shape array_order = lz_region_order(region), tensor_order = lz_tensor_order(tensor);
  int64_t strides[LZ_MAX_RANK];
  for (int i = 0; i < tensor->rank; i++) strides[array_order.dims[i]] = data_strides[tensor_order.dims[i]];
  char *stored = NULL;
  LZ_TRY(allocate_converted(region->dtype, array->type.dtype, count, &stored));
  lz_status status = lz_shards_download_one(array, device, stored ? stored : out_data, strides);
  if (stored && !status) lz_convert_floats(array->type.dtype, stored, count, region->dtype, out_data);
  free(stored);
  return status;
}

lz_status lz_part_download(const lz_snapshot *snapshot, const lz_tensor *tensor, const lz_sharding *sharding,
                           int device, void *out_data) {
  const lz_tile tile = tile_of(tensor, sharding, device);
  const int64_t count = lz_shape_count(tile.size);
  if (count == 0) return NULL;
  int64_t strides[LZ_MAX_RANK];
  lz_contiguous_strides(&tile.size, strides);
  if (snapshot->count == 1 && is_split_so(snapshot->items, tensor, sharding))
    return download_shard(snapshot->items, tensor, device, count, out_data, strides);
  lz_tensor part = *tensor;
  part.sizes = tile.size.dims;
  for (int i = 0; i < part.rank; i++) part.offset += tile.start.dims[i] * part.strides[i];
  return lz_snapshot_copy(snapshot, &part, out_data, strides);
}
