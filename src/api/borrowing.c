// The functions of lazuli.h that lend and borrow memory.
#include "api/tensors.h"
#include "base/precision.h"

static lz_status find_sharer(const lz_tensor *tensor, lz_device **out_device) {
  LZ_TRY(lz_device_of(tensor->storage, out_device));
  lz_device_lock(*out_device);
  LZ_TRY(lz_unlock_with(*out_device, lz_tensor_validate(tensor)));
  bool is_plain = !(*out_device)->recording.is_capture && !lz_runtime_is_spmd() &&
                  lz_stored_dtype(tensor->dtype, tensor->rank) == tensor->dtype &&
                  lz_shape_count(lz_tensor_shape(tensor)) > 0;
  return is_plain ? NULL : lz_status_create(LZ_UNIMPLEMENTED, "this tensor has no memory that can be shared");
}

lz_status lz_tensor_lend(const lz_tensor *tensor, const void **out_address, lz_storage **out_owner) {
  lz_device *device = NULL;
  LZ_TRY(find_sharer(tensor, &device));
  lz_storage *staged = NULL;
  lz_status status = lz_stage_and_cut(device, tensor, &staged);
  if (!status) status = lz_device_wait(device->recording.device);
  if (!status) status = lz_array_tell(staged->base.array);
  lz_array *array = NULL;
  if (!status)
    status = lz_array_repad(staged->base.array, device->recording.device, NULL, /*keeps_copy=*/true, &array);
  if (!status) status = array->backend->buffers->address(array->backend, array->shards[0], out_address);
  lz_array_release(array);
  if (status) lz_storage_release(staged);
  *out_owner = status ? NULL : staged;
  return status;
}

static lz_status view_memory(const lz_tensor *tensor, const void *address, lz_device **out_device,
                             lz_array **out_array) {
  LZ_TRY(find_sharer(tensor, out_device));
  if (!lz_tensor_is_contiguous(tensor))
    return lz_status_create(LZ_INVALID_ARGUMENT, "only a contiguous tensor can borrow memory");
  lz_type type = lz_type_make(tensor->dtype, lz_tensor_shape(tensor));
  lz_buffer *buffer = NULL;
  lz_backend *backend = (*out_device)->recording.backend;
  LZ_TRY(backend->buffers->view(backend, (*out_device)->recording.device, &type, address, &buffer));
  *out_array = lz_array_adopt(backend, (*out_device)->recording.device, &type, buffer);
  return NULL;
}

lz_status lz_tensor_borrow(const lz_tensor *tensor, const void *address, void (*give_back)(void *context),
                           void *context) {
  lz_device *device = NULL;
  lz_array *array = NULL;
  lz_status status = view_memory(tensor, address, &device, &array);
  if (status) {
    give_back(context);
    return status;
  }
  array->give_back = give_back;
  array->lender = context;
  lz_device_lock(device);
  status = lz_tensor_validate(tensor);
  if (!status) lz_tensor_write_array(tensor, array);
  lz_array_release(array);
  return lz_unlock_with(device, status);
}

// ---- Host memory ----

enum { kHostAlignment = 64 };

static lz_status needs_a_copy(void) {
  return lz_status_create(LZ_UNIMPLEMENTED, "this tensor cannot share host memory");
}

static lz_status find_host_sharer(const lz_tensor *tensor, lz_device **out_device) {
  LZ_TRY(find_sharer(tensor, out_device));
  return (*out_device)->recording.backend->is_accelerator ? needs_a_copy() : NULL;
}

// Where the first element lies, if the region has them all, computed and in the order of the storage.
static const char *find_on_host(const lz_region *region, const lz_tensor *tensor) {
  const lz_span span = lz_tensor_span(tensor);
  if (region->kind != LZ_REGION_ARRAY || region->is_permuted || region->crop ||
      !lz_span_contains(region->span, span)) {
    return NULL;
  }
  const lz_array *array = region->array;
  const int64_t skipped = span.start - region->span.start;
  if (!lz_array_is_padded_so(array, NULL) || array->type.dtype != tensor->dtype ||
      region->dtype != tensor->dtype || skipped % lz_dtype_bytes(tensor->dtype)) {
    return NULL;
  }
  const char *data = array->backend->buffers->host_data(array->backend, array->shards[0]);
  return data ? data + skipped : NULL;
}

lz_status lz_tensor_lend_to_host(const lz_tensor *tensor, const void **out_address, lz_storage **out_owner) {
  lz_device *device = NULL;
  *out_address = NULL;
  *out_owner = NULL;
  LZ_TRY(find_host_sharer(tensor, &device));
  // As a second owner, the clone keeps any step from overwriting the memory.
  lz_tensor lent = *tensor;
  LZ_TRY(lz_storage_clone(tensor->storage, &lent.storage));
  // Reading one element ends the step, waits and reports errors, all as a download would.
  lz_bits element;
  const lz_tensor first = {lent.storage, lent.dtype, 0, lent.sizes, lent.strides, lent.offset};
  lz_status status = lz_tensor_download(&first, &element, lent.strides);
  lz_snapshot snapshot = {0};
  lz_device_lock(device);
  if (!status && lz_snapshot_take(&lent, &snapshot) && snapshot.count == 1)
    *out_address = find_on_host(snapshot.items, &lent);
  lz_snapshot_release(&snapshot);
  lz_device_unlock(device);
  if (!*out_address) {
    lz_storage_release(lent.storage);
    return status ? status : needs_a_copy();
  }
  *out_owner = lent.storage;
  return NULL;
}

lz_status lz_tensor_borrow_from_host(const lz_tensor *tensor, const void *address,
                                     void (*give_back)(void *context), void *context) {
  lz_device *device = NULL;
  lz_status status = find_host_sharer(tensor, &device);
  if (!status && ((uintptr_t)address % kHostAlignment || !lz_tensor_is_contiguous(tensor)))
    status = needs_a_copy();
  if (!status) return lz_tensor_borrow(tensor, address, give_back, context);
  give_back(context);
  return status;
}
