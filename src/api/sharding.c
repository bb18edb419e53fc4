// The sharding functions of lazuli.h.
#include "api/tensors.h"
#include "base/hash.h"
#include "base/metrics.h"
#include "base/trace.h"
#include "tensor/parts.h"
#include "tensor/preferred_sharding.h"

static lz_status check_request(const lz_device *device, const lz_tensor *tensor,
                               const lz_sharding *sharding) {
  if (!lz_runtime_is_spmd() || device->recording.device != 0)
    return lz_status_create(LZ_INVALID_ARGUMENT, "only a tensor of the SPMD device can be sharded");
  int count = lz_backend_global_count(device->recording.backend);
  if (sharding->rank != tensor->rank || sharding->device_count != count) {
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "a sharding of %d dimensions over %d devices does not fit %d over %d",
                            sharding->rank, sharding->device_count, tensor->rank, count);
  }
  return lz_sharding_check(sharding);
}

// As no operator, so that a loader's thread, which does this before an upload, cannot move a step's cut.
static bool shard_unwritten(lz_device *device, const lz_tensor *tensor, const lz_sharding *sharding) {
  const lz_storage *storage = tensor->storage;
  lz_device_lock(device);
  lz_status invalid = lz_tensor_validate(tensor);
  const bool is_done = !invalid && device->recording.is_partitioned && !storage->patches.count &&
                       storage->base.kind == LZ_REGION_UNWRITTEN && lz_span_bytes(lz_tensor_span(tensor)) &&
                       lz_tensor_prefer_sharding(tensor, sharding);
  lz_device_unlock(device);
  lz_status_release(invalid);
  return is_done;
}

lz_status lz_tensor_shard(const lz_tensor *tensor, const lz_sharding *sharding) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(check_request(device, tensor, sharding));
  const lz_sharding *interned = lz_sharding_intern(sharding);
  if (shard_unwritten(device, tensor, interned)) return NULL;
  LZ_TRY(lz_device_begin_op(device, lz_hash64_add(LZ_SHARD, (uintptr_t)interned)));
  lz_status status = lz_tensor_validate(tensor);
  if (!status && device->recording.is_partitioned && lz_span_bytes(lz_tensor_span(tensor))) {
    lz_tensor_split(tensor, interned);
    status = lz_graph_take_error(&device->recording.graph);
  }
  lz_device_end_op(device, "mark_sharding", LZ_FORM_FUNCTIONAL);
  return status ? status : lz_run_if_eager(device, &(lz_outputs){0});
}

static lz_status find_sharding(lz_device *device, const lz_tensor *tensor, bool *out_is_known,
                               const lz_sharding **out_sharding) {
  lz_device_lock(device);
  lz_status status = lz_tensor_validate(tensor);
  *out_is_known = !status && lz_tensor_find_sharding(tensor, out_sharding);
  return lz_unlock_with(device, status);
}

// A view has no sharding of its own, so it is given that of a copy.
static lz_status compute_sharding(lz_device *device, const lz_tensor *tensor,
                                  const lz_sharding **out_sharding) {
  if (device->recording.is_capture)
    return lz_status_create(LZ_UNAVAILABLE, "a capture's tensors have no shardings yet");
  bool is_known = false;
  LZ_TRY(find_sharding(device, tensor, &is_known, out_sharding));
  if (is_known) return NULL;
  lz_storage *copy = NULL;
  lz_status status = lz_stage_and_cut(device, tensor, &copy);
  if (!status) status = find_sharding(device, tensor, &is_known, out_sharding);
  if (!status && !is_known) *out_sharding = copy->base.array->sharding;
  lz_storage_release(copy);
  return status;
}

lz_status lz_tensor_sharding(const lz_tensor *tensor, lz_sharding *out_sharding) {
  lz_device *device = NULL;
  const lz_sharding *found = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(compute_sharding(device, tensor, &found));
  lz_sharding whole = {tensor->rank, device->recording.is_partitioned
                                         ? lz_backend_global_count(device->recording.backend)
                                         : 1};
  for (int i = 0; i < tensor->rank; i++) whole.parts[i] = 1;
  *out_sharding = found ? *found : whole;
  return NULL;
}

lz_status lz_tensor_download_part(const lz_tensor *tensor, const lz_sharding *sharding, int global_number,
                                  void *out_data) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(check_request(device, tensor, sharding));
  int shard = lz_backend_local_device(device->recording.backend, global_number);
  if (shard < 0)
    return lz_status_create(LZ_INVALID_ARGUMENT, "device %d is not this process's", global_number);
  const lz_sharding *wanted = lz_sharding_intern(sharding), *found = NULL;
  bool is_known = false;
  LZ_TRY(find_sharding(device, tensor, &is_known, &found));
  if (lz_span_bytes(lz_tensor_span(tensor)) == 0) return NULL;
  return is_known && found == wanted ? lz_device_download_part(device, tensor, wanted, shard, out_data)
                                     : lz_device_download_copy(device, tensor, wanted, shard, out_data, NULL);
}

lz_status lz_tensor_upload_parts(const lz_tensor *tensor, const lz_sharding *sharding,
                                 const void *const *parts, int part_count) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(check_request(device, tensor, sharding));
  if (part_count != device->recording.backend->device_count) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "there are %d parts for this process's %d devices",
                            part_count, device->recording.backend->device_count);
  }
  lz_device_lock(device);
  LZ_TRY(lz_unlock_with(device, lz_tensor_validate(tensor)));
  if (lz_span_bytes(lz_tensor_span(tensor)) == 0) return NULL;

  // Unlocked, so that a loader's thread does not hold up recording.
  const int64_t start = lz_now_ns();
  const lz_sharding *interned = lz_sharding_intern(sharding);
  lz_array *array = NULL;
  LZ_TRY(lz_parts_upload(tensor, interned, parts, &array));
  lz_metric_add_time_since("TransferToDeviceTime", start);
  lz_trace_add((lz_trace_event){LZ_TRACE_UPLOAD, .start_ns = start, .number = lz_type_bytes(&array->type)});

  lz_device_lock(device);
  lz_status status = lz_tensor_validate(tensor);
  if (!status) lz_tensor_write_array(tensor, array);
  if (!status && device->recording.is_partitioned) lz_tensor_prefer_sharding(tensor, interned);
  lz_array_release(array);
  return lz_unlock_with(device, status);
}
