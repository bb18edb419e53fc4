// lz_tensor_lend and lz_tensor_borrow of lazuli.h.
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
  if (!status) {
    const lz_array *array = staged->base.array;
    status = array->backend->buffers->address(array->backend, array->shards[0], out_address);
  }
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
  *out_array = lz_array_adopt(backend, &type, buffer);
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
