#include "tensor/transfer.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/limits.h"
#include "base/metrics.h"
#include "base/precision.h"
#include "tensor/cluster.h"
#include "tensor/shards.h"

static lz_status allocate(int64_t bytes, char **out_memory) {
  *out_memory = malloc((size_t)bytes);
  return *out_memory ? NULL : lz_out_of_memory(bytes);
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

static lz_status upload(lz_backend *backend, int device, const lz_type *type, const lz_sharding *sharding,
                        const char *data, lz_array **out_array) {
  if (sharding) return lz_shards_upload(backend, type, sharding, data, out_array);
  LZ_TRY(lz_array_upload(backend, device, type, data, out_array));
  lz_array_weigh_upload(*out_array, 0, data, lz_type_bytes(type));
  return NULL;
}

lz_status lz_upload_for(const lz_tensor *tensor, const lz_sharding *sharding, const void *data,
                        const int64_t *data_strides, lz_array **out_array) {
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
  const lz_recording *recording = tensor->storage->recording;
  if (!status) status = upload(recording->backend, recording->device, &type, sharding, bytes.data, out_array);
  free(bytes.owned);
  return status;
}

bool lz_snapshot_take(const lz_tensor *tensor, lz_snapshot *out_snapshot) {
  lz_span span = lz_tensor_span(tensor);
  *out_snapshot = (lz_snapshot){0};
  const lz_storage *storage = tensor->storage;
  lz_patch_range under = lz_storage_patches_under(storage, span);
  bool hides_base =
      under.first < under.end && lz_span_contains(storage->patches.items[under.first].span, span);
  if (!hides_base && lz_span_overlaps(storage->base.span, span))
    LZ_PUSH(*out_snapshot, lz_region_share(&storage->base));
  for (int i = under.first; i < under.end; i++)
    LZ_PUSH(*out_snapshot, lz_region_share(&storage->patches.items[i]));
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

bool lz_snapshot_is_spread(const lz_snapshot *snapshot) {
  for (int i = 0; i < snapshot->count; i++) {
    if (snapshot->items[i].kind == LZ_REGION_ARRAY && lz_array_is_spread(snapshot->items[i].array))
      return true;
  }
  return false;
}

static lz_status fetch_buffer(const lz_array *array, host_bytes *out_bytes) {
  if (array->state == LZ_ARRAY_POISONED) return lz_status_copy(array->failure->status);
  if (!array->shards[0]) return lz_status_create(LZ_INTERNAL, "an array was overwritten");
  const lz_buffer_functions *buffers = array->backend->buffers;
  out_bytes->data = array->sharding ? NULL : buffers->host_data(array->backend, array->shards[0]);
  if (out_bytes->data) return NULL;
  const lz_type type = lz_array_buffer_type(array);
  LZ_TRY(allocate(lz_type_bytes(&type), &out_bytes->owned));
  out_bytes->data = out_bytes->owned;
  return array->sharding ? lz_shards_download(array, out_bytes->owned)
                         : buffers->download(array->backend, array->shards[0], &type, out_bytes->owned);
}

static lz_status fetch_array(const lz_array *array, host_bytes *out_bytes) {
  LZ_TRY(fetch_buffer(array, out_bytes));
  if (lz_array_is_padded_so(array, NULL)) return NULL;
  const lz_array_padding *padding = array->padding;
  int64_t padded[LZ_MAX_RANK], packed[LZ_MAX_RANK];
  lz_contiguous_strides(&padding->capacities, padded);
  lz_contiguous_strides(&padding->sizes, packed);
  return rearrange_bytes(out_bytes, &padding->sizes, array->type.dtype, padded, packed);
}

// The padding is NaN, -1 or true, so that a result which depended on it would show.
static lz_status add_padding(host_bytes *bytes, lz_dtype dtype, const lz_array_padding *padding) {
  const int64_t size = lz_shape_count(padding->shape) * lz_dtype_bytes(dtype);
  char *all = NULL;
  LZ_TRY(allocate(size, &all));
  memset(all, dtype == LZ_BOOL ? 1 : 0xff, (size_t)size);
  int64_t padded[LZ_MAX_RANK], packed[LZ_MAX_RANK];
  lz_contiguous_strides(&padding->capacities, padded);
  lz_contiguous_strides(&padding->sizes, packed);
  lz_copy_strided(&padding->sizes, lz_dtype_bytes(dtype), bytes->data, packed, all, padded);
  replace_bytes(bytes, all);
  return NULL;
}

// An array of the model's backend, type and sharding.
static lz_status upload_padded(const lz_array *model, int device, const lz_array_padding *padding,
                               host_bytes *bytes, lz_array **out_array) {
  const lz_type type = padding ? lz_type_make(model->type.dtype, padding->shape) : model->type;
  if (padding) LZ_TRY(add_padding(bytes, type.dtype, padding));
  LZ_TRY(upload(model->backend, device, &type, model->sharding, bytes->data, out_array));
  lz_array_set_padding(*out_array, &model->type.shape, padding);
  return NULL;
}

lz_status lz_array_repad(lz_array *array, int device, const lz_array_padding *padding, bool keeps_copy,
                         lz_array **out_array) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // For every chain of copies.
  pthread_mutex_lock(&mutex);
  lz_array *found = array;
  LZ_INVARIANT(found);
  while (found && !(found->shards[0] && lz_array_is_padded_so(found, padding))) found = found->repadded;
  *out_array = found ? lz_array_retain(found) : NULL;
  pthread_mutex_unlock(&mutex);
  if (found) return NULL;

  const int64_t start_ns = lz_now_ns();
  host_bytes bytes = {0};
  lz_status status = fetch_array(array, &bytes);
  if (!status) status = upload_padded(array, device, padding, &bytes, out_array);
  free(bytes.owned);
  lz_metric_add_time_since("RepadTime", start_ns);
  if (status || !keeps_copy) return status;
  pthread_mutex_lock(&mutex);
  (*out_array)->repadded = array->repadded;
  array->repadded = lz_array_retain(*out_array);
  pthread_mutex_unlock(&mutex);
  return NULL;
}

lz_status lz_upload_again(const lz_recording *recording, const lz_array *array, const lz_sharding *sharding,
                          lz_array **out_array) {
  host_bytes bytes = {0};
  lz_status status = fetch_array(array, &bytes);
  if (!status)
    status = upload(recording->backend, recording->device, &array->type, sharding, bytes.data, out_array);
  free(bytes.owned);
  return status;
}

// Where a region's elements lie in its array. Dimensions are in the order of the storage.
typedef struct arrangement {
  lz_shape shape;
  int64_t offset, strides[LZ_MAX_RANK];
} arrangement;

static arrangement arrangement_of(const lz_region *region) {
  lz_shape order = lz_region_order(region), shape = lz_region_shape(region);
  int64_t row_major[LZ_MAX_RANK];
  lz_contiguous_strides(&region->array->type.shape, row_major);
  arrangement found = {{shape.rank}};
  for (int i = 0; i < shape.rank; i++) {
    found.shape.dims[i] = shape.dims[order.dims[i]];
    found.strides[i] = row_major[order.dims[i]];
    if (region->crop) found.offset += region->crop->frame.slice[i].start * row_major[i];
  }
  return found;
}

// Narrows it to the smallest box around elements `first` to `last`. Returns how many of the box come first.
static int64_t narrow(arrangement *box, int64_t first, int64_t last) {
  int64_t inner = lz_shape_count(box->shape);
  for (int i = 0; i < box->shape.rank; i++) {
    inner /= box->shape.dims[i];
    int64_t start = first / inner;
    box->offset += start * box->strides[i];
    box->shape.dims[i] = last / inner - start + 1;
    first -= start * inner;
    last -= start * inner;
    if (box->shape.dims[i] > 1) break;
  }
  return first;
}

// The bytes of `span`, which lies inside an array region.
static lz_status fetch_region(const lz_region *region, lz_span span, host_bytes *out_bytes) {
  LZ_TRY(fetch_array(region->array, out_bytes));
  lz_dtype stored = region->array->type.dtype;
  int64_t size = lz_dtype_bytes(region->dtype), start = span.start - region->span.start;
  int64_t first = start / size, last = (span.end - 1 - region->span.start) / size, skipped = first;
  if (region->is_permuted || region->crop) {
    arrangement box = arrangement_of(region);
    skipped = narrow(&box, first, last);
    int64_t packed[LZ_MAX_RANK];
    lz_contiguous_strides(&box.shape, packed);
    out_bytes->data += box.offset * lz_dtype_bytes(stored);
    LZ_TRY(rearrange_bytes(out_bytes, &box.shape, stored, box.strides, packed));
  }
  out_bytes->data += skipped * lz_dtype_bytes(stored);
  LZ_TRY(convert_bytes(out_bytes, last - first + 1, stored, region->dtype));
  out_bytes->data += start % size;
  return NULL;
}

// Writes the region's part of `canvas`, which stands for `span`.
static lz_status paint(const lz_region *region, lz_span span, char *canvas) {
  if (!lz_span_overlaps(span, region->span)) return NULL;
  lz_span part = {lz_max64(span.start, region->span.start), lz_min64(span.end, region->span.end)};
  int64_t bytes = lz_span_bytes(part);
  char *target = canvas + (part.start - span.start);
  if (region->kind == LZ_REGION_UNWRITTEN) {
    memset(target, 0, (size_t)bytes);
  } else if (region->kind == LZ_REGION_FILLED) {
    int64_t skipped = part.start - region->span.start, within_element = lz_dtype_bytes(region->dtype) - 1;
    for (int64_t i = 0; i < bytes; i++)
      target[i] = ((const char *)&region->bits)[(skipped + i) & within_element];
  } else {
    host_bytes source = {0};
    lz_status status = fetch_region(region, part, &source);
    if (!status && source.data) memcpy(target, source.data, (size_t)bytes);
    free(source.owned);
    return status;
  }
  return NULL;
}

// The bytes of `span`.
static lz_status fetch_span(const lz_region_list *layers, lz_span span, host_bytes *out_bytes) {
  int lowest = layers->count - 1;
  while (lowest > 0 && !lz_span_contains(layers->items[lowest].span, span)) lowest--;
  const lz_region *under = &layers->items[lowest];
  bool is_covered = lz_span_contains(under->span, span);
  if (is_covered && lowest == layers->count - 1 && under->kind == LZ_REGION_ARRAY)
    return fetch_region(under, span, out_bytes);
  LZ_TRY(allocate(lz_span_bytes(span), &out_bytes->owned));
  out_bytes->data = out_bytes->owned;
  if (!is_covered) memset(out_bytes->owned, 0, (size_t)lz_span_bytes(span));
  for (int i = lowest; i < layers->count; i++) LZ_TRY(paint(&layers->items[i], span, out_bytes->owned));
  return NULL;
}

// A distance in the storage as one in the array. Adds to `reach` how far `count` of them go in each
// dimension.
static int64_t translate(const arrangement *array, int64_t distance, int64_t count, int64_t *reach) {
  int64_t translated = 0;
  for (int i = array->shape.rank - 1; i >= 0; i--) {
    int64_t index = distance % array->shape.dims[i];
    distance /= array->shape.dims[i];
    reach[i] += count * index;
    translated += index * array->strides[i];
  }
  return translated;
}

// Finds the tensor as strides into a permuted array, so that a column costs no more to read than a row.
static bool find_in_array(const lz_region *region, const lz_tensor *tensor, int64_t *out_offset,
                          int64_t *out_strides) {
  int64_t size = lz_dtype_bytes(tensor->dtype), reach[LZ_MAX_RANK] = {0};
  if (region->kind != LZ_REGION_ARRAY || !region->is_permuted || region->dtype != tensor->dtype ||
      region->array->type.dtype != tensor->dtype || region->span.start % size) {
    return false;
  }
  arrangement array = arrangement_of(region);
  *out_offset = array.offset + translate(&array, tensor->offset - region->span.start / size, 1, reach);
  for (int i = 0; i < tensor->rank; i++)
    out_strides[i] = translate(&array, tensor->strides[i], tensor->sizes[i] - 1, reach);
  for (int i = 0; i < array.shape.rank; i++) {
    if (reach[i] >= array.shape.dims[i]) return false;
  }
  return true;
}

lz_status lz_snapshot_copy(const lz_snapshot *snapshot, const lz_tensor *tensor, void *out_data,
                           const int64_t *data_strides) {
  for (int i = 0; i < snapshot->count; i++) {
    if (snapshot->items[i].kind == LZ_REGION_ARRAY) LZ_TRY(lz_array_tell(snapshot->items[i].array));
  }
  host_bytes bytes = {0};
  lz_shape shape = lz_tensor_shape(tensor);
  int size = lz_dtype_bytes(tensor->dtype);
  int64_t offset = 0, strides[LZ_MAX_RANK];
  bool is_found = snapshot->count == 1 && find_in_array(snapshot->items, tensor, &offset, strides);
  lz_status status = is_found ? fetch_array(snapshot->items->array, &bytes)
                              : fetch_span(snapshot, lz_tensor_span(tensor), &bytes);
  if (!status) {
    lz_copy_strided(&shape, size, bytes.data + (is_found ? offset * size : 0),
                    is_found ? strides : tensor->strides, out_data, data_strides);
  }
  free(bytes.owned);
  return status;
}

lz_status lz_upload_like(const lz_region *like, int device, const lz_region_list *layers,
                         lz_array **out_array) {
  const lz_array *model = like->array;
  host_bytes bytes = {0};
  lz_status status = fetch_span(layers, like->span, &bytes);
  if (!status && like->is_permuted) {
    arrangement target = arrangement_of(like);
    int64_t packed[LZ_MAX_RANK];
    lz_contiguous_strides(&target.shape, packed);
    status = rearrange_bytes(&bytes, &target.shape, like->dtype, packed, target.strides);
  }
  if (!status) status = convert_bytes(&bytes, model->type.count, like->dtype, model->type.dtype);
  if (!status) status = upload_padded(model, device, model->padding, &bytes, out_array);
  free(bytes.owned);
  return status;
}
