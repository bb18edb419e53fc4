#include "tensor/transfer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/precision.h"
#include "tensor/shards.h"

static lz_status allocate(int64_t bytes, char **out_memory) {
  *out_memory = malloc((size_t)bytes);
  return *out_memory ? NULL
                     : lz_status_create(LZ_OUT_OF_MEMORY, "out of host memory: %" PRId64 " bytes", bytes);
}

// Bytes on the host, and the memory to free after using them, if they are a copy.
typedef struct host_bytes {
  const char *data;
  char *owned;
} host_bytes;

static void replace_bytes(host_bytes *bytes, char *owned) {
  free(bytes->owned);
  *bytes = (host_bytes){owned, owned};
}

static lz_status convert_bytes(host_bytes *bytes, int64_t count, lz_dtype from, lz_dtype to) {
  if (from == to) return NULL;
  char *converted = NULL;
  LZ_TRY(allocate(count * lz_dtype_bytes(to), &converted));
  lz_convert_floats(from, bytes->data, count, to, converted);
  replace_bytes(bytes, converted);
  return NULL;
}

static lz_status rearrange_bytes(host_bytes *bytes, const lz_shape *shape, lz_dtype dtype,
                                 const int64_t *from_strides, const int64_t *to_strides) {
  char *arranged = NULL;
  LZ_TRY(allocate(lz_shape_count(*shape) * lz_dtype_bytes(dtype), &arranged));
  lz_copy_strided(shape, lz_dtype_bytes(dtype), bytes->data, from_strides, arranged, to_strides);
  replace_bytes(bytes, arranged);
  return NULL;
}

lz_status lz_upload_for(const lz_tensor *tensor, lz_client *client, const lz_sharding *sharding,
                        const void *data, const int64_t *data_strides, lz_array **out_array) {
  lz_shape shape = lz_tensor_shape(tensor), order = lz_tensor_order(tensor), in_memory = shape;
  int64_t strides[LZ_MAX_RANK];
  lz_dense_strides(&shape, &order, strides);
  bool is_packed = true;
  for (int i = 0; i < shape.rank; i++) {
    in_memory.dims[i] = shape.dims[order.dims[i]];
    is_packed = is_packed && (shape.dims[i] == 1 || strides[i] == data_strides[i]);
  }
  lz_type type = lz_type_make(lz_stored_dtype(tensor->dtype, shape.rank), in_memory);
  host_bytes bytes = {data};
  lz_status status = is_packed ? NULL : rearrange_bytes(&bytes, &shape, tensor->dtype, data_strides, strides);
  if (!status) status = convert_bytes(&bytes, type.count, tensor->dtype, type.dtype);
  if (!status) {
    status = sharding
                 ? lz_shards_upload(client, &type, sharding, bytes.data, out_array)
                 : lz_array_upload(client, tensor->storage->recording->device, &type, bytes.data, out_array);
  }
  free(bytes.owned);
  return status;
}

bool lz_snapshot_take(const lz_tensor *tensor, lz_snapshot *out_snapshot) {
  lz_span span = lz_tensor_span(tensor);
  *out_snapshot = (lz_snapshot){0};
  for (int i = 0; i < lz_storage_region_count(tensor->storage); i++) {
    const lz_region *region = lz_storage_region(tensor->storage, i);
    if (lz_span_contains(region->span, span)) lz_snapshot_release(out_snapshot);  // It hides the base.
    if (lz_span_overlaps(region->span, span)) LZ_PUSH(*out_snapshot, lz_region_share(region));
  }
  for (int i = 0; i < out_snapshot->count; i++) {
    if (out_snapshot->items[i].kind == LZ_REGION_PENDING) {
      lz_snapshot_release(out_snapshot);
      return false;
    }
  }
  return true;
}

void lz_snapshot_release(lz_snapshot *snapshot) {
  for (int i = 0; i < snapshot->count; i++) lz_region_clear(&snapshot->items[i]);
  free(snapshot->items);
  *snapshot = (lz_snapshot){0};
}

bool lz_snapshot_is_computed(const lz_snapshot *snapshot) {
  for (int i = 0; i < snapshot->count; i++) {
    const lz_region *region = &snapshot->items[i];
    if (region->kind == LZ_REGION_ARRAY && region->array->state == LZ_ARRAY_PROMISED) return false;
  }
  return true;
}

static lz_status fetch_array(const lz_array *array, host_bytes *out_bytes) {
  if (array->state == LZ_ARRAY_POISONED) return lz_status_copy(array->error);
  out_bytes->data = array->sharding ? NULL : lz_buffer_host_data(array->client, array->shards[0]);
  if (out_bytes->data) return NULL;
  LZ_TRY(allocate(lz_type_bytes(&array->type), &out_bytes->owned));
  out_bytes->data = out_bytes->owned;
  return array->sharding
             ? lz_shards_download(array, out_bytes->owned)
             : lz_buffer_download(array->client, array->shards[0], &array->type, out_bytes->owned);
}

lz_status lz_upload_again(const lz_array *array, const lz_sharding *sharding, lz_array **out_array) {
  host_bytes bytes = {0};
  lz_status status = fetch_array(array, &bytes);
  if (!status) {
    status = sharding ? lz_shards_upload(array->client, &array->type, sharding, bytes.data, out_array)
                      : lz_array_upload(array->client, 0, &array->type, bytes.data, out_array);
  }
  free(bytes.owned);
  return status;
}

// An array region's bytes, in the order of the storage.
static lz_status fetch_region(const lz_region *region, host_bytes *out_bytes) {
  LZ_TRY(fetch_array(region->array, out_bytes));
  const lz_type *type = &region->array->type;
  LZ_TRY(convert_bytes(out_bytes, type->count, type->dtype, region->dtype));
  if (!region->is_permuted && !region->crop) return NULL;
  lz_shape order = lz_region_order(region), shape = lz_region_shape(region);
  int64_t row_major[LZ_MAX_RANK], in_storage[LZ_MAX_RANK];
  lz_contiguous_strides(&type->shape, row_major);
  lz_dense_strides(&shape, &order, in_storage);
  for (int i = 0; region->crop && i < shape.rank; i++)
    out_bytes->data += region->crop->frame.slice[i].start * row_major[i] * lz_dtype_bytes(region->dtype);
  return rearrange_bytes(out_bytes, &shape, region->dtype, row_major, in_storage);
}

// Writes the region's part of `canvas`, which stands for `span`.
static lz_status paint(const lz_region *region, lz_span span, char *canvas) {
  int64_t start = lz_max64(span.start, region->span.start),
          bytes = lz_min64(span.end, region->span.end) - start;
  int64_t skipped = start - region->span.start;
  char *target = canvas + (start - span.start);
  if (region->kind == LZ_REGION_UNWRITTEN) {
    memset(target, 0, (size_t)bytes);
  } else if (region->kind == LZ_REGION_FILLED) {
    int64_t within_element = lz_dtype_bytes(region->dtype) - 1;
    for (int64_t i = 0; i < bytes; i++)
      target[i] = ((const char *)&region->bits)[(skipped + i) & within_element];
  } else {
    host_bytes source = {0};
    lz_status status = fetch_region(region, &source);
    if (!status && source.data) memcpy(target, source.data + skipped, (size_t)bytes);
    free(source.owned);
    return status;
  }
  return NULL;
}

// The bytes of `span`.
static lz_status fetch_span(const lz_snapshot *snapshot, lz_span span, host_bytes *out_bytes) {
  const lz_region *first = snapshot->items;
  if (snapshot->count == 1 && first->kind == LZ_REGION_ARRAY) {
    LZ_TRY(fetch_region(first, out_bytes));
    out_bytes->data += span.start - first->span.start;
    return NULL;
  }
  LZ_TRY(allocate(lz_span_bytes(span), &out_bytes->owned));
  out_bytes->data = out_bytes->owned;
  for (int i = 0; i < snapshot->count; i++) LZ_TRY(paint(&snapshot->items[i], span, out_bytes->owned));
  return NULL;
}

lz_status lz_snapshot_copy(const lz_snapshot *snapshot, const lz_tensor *tensor, void *out_data,
                           const int64_t *data_strides) {
  host_bytes bytes = {0};
  lz_shape shape = lz_tensor_shape(tensor);
  lz_status status = fetch_span(snapshot, lz_tensor_span(tensor), &bytes);
  if (!status)
    lz_copy_strided(&shape, lz_dtype_bytes(tensor->dtype), bytes.data, tensor->strides, out_data,
                    data_strides);
  free(bytes.owned);
  return status;
}
