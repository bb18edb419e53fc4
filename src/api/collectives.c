// The collectives among the devices of one process. Each holds one device's lock at a time, and none while it
// waits.
#include "api/tensors.h"
#include "base/precision.h"
#include "ir/collective.h"
#include "runtime/exchange.h"

typedef struct members {
  lz_device_assignment assignment;
  lz_backend *backend;
  lz_device *devices[LZ_MAX_DEVICES];
} members;

static lz_type type_of(const lz_tensor *tensor) {
  return lz_type_make(tensor->dtype, lz_tensor_shape(tensor));
}

static lz_status find_members(const lz_tensor *tensors, int count, members *out_members) {
  if (count < 1) return lz_status_create(LZ_INVALID_ARGUMENT, "needs at least one tensor");
  bool is_taken[LZ_MAX_DEVICES] = {0};
  for (int i = 0; i < count; i++) {
    lz_device *device = NULL;
    LZ_TRY(lz_device_of(tensors[i].storage, &device));
    if (device->recording.is_capture)
      return lz_status_create(LZ_UNAVAILABLE, "a capture's tensors have no values to send");
    lz_device_lock(device);
    LZ_TRY(lz_unlock_with(device, lz_tensor_validate(&tensors[i])));
    int index = device->recording.device;
    if (is_taken[index])
      return lz_status_create(LZ_INVALID_ARGUMENT, "two of the tensors are on xla:%d", index);
    is_taken[index] = true;
    lz_type first = type_of(tensors), type = type_of(&tensors[i]);
    if (!lz_type_equal(&first, &type)) {
      return lz_status_create(LZ_INVALID_ARGUMENT, "the tensors differ: %s%s on xla:%d, but %s%s on xla:%d",
                              lz_dtype_name(first.dtype), LZ_SHOW(first.shape),
                              out_members->assignment.devices[0], lz_dtype_name(type.dtype),
                              LZ_SHOW(type.shape), index);
    }
    out_members->devices[i] = device;
    out_members->assignment.devices[i] = (uint8_t)index;
  }
  out_members->backend = out_members->devices[0]->recording.backend;
  out_members->assignment.count = count;
  return NULL;
}

static void add_output(lz_device *device, lz_type type, lz_outputs *outputs) {
  int64_t bytes = lz_type_bytes(&type);
  lz_output output = {lz_storage_new(&device->recording, bytes), type.dtype, type.shape.rank, bytes};
  for (int i = 0; i < type.shape.rank; i++) output.sizes[i] = type.shape.dims[i];
  lz_contiguous_strides(&type.shape, output.strides);
  LZ_PUSH(*outputs, output);
}

// One device has nobody to wait for, so its step goes on.
static lz_status record_alone(const lz_collective *collective, lz_device *device, const lz_tensor *tensor,
                              lz_outputs *outputs) {
  lz_tensor result = lz_output_tensor(outputs->items);
  LZ_TRY(lz_device_begin_op(device, collective->kind));
  lz_status status = lz_tensor_validate(tensor);
  if (!status) {
    lz_tensor_write(&result, lz_collective_build(collective, 1, lz_tensor_read(tensor)));
    status = lz_graph_take_error(&device->recording.graph);
  }
  lz_device_end_op(device, lz_collective_name(collective), LZ_FORM_FUNCTIONAL);
  return status ? status : lz_run_if_eager(device, outputs);
}

// All steps are queued before any is waited for. They must finish first: XLA gives up on a device that is
// late.
static lz_status compute_inputs(const members *all, const lz_tensor *tensors, lz_storage **out_staged,
                                lz_array **out_arrays) {
  for (int i = 0; i < all->assignment.count; i++) {
    LZ_TRY(lz_stage(all->devices[i], &tensors[i], &out_staged[i]));
    LZ_TRY(lz_device_cut_for_collective(all->devices[i]));
  }
  for (int i = 0; i < all->assignment.count; i++) {
    LZ_TRY(lz_device_wait(all->devices[i]->recording.device));
    out_arrays[i] = out_staged[i]->base.array;
    LZ_TRY(lz_array_tell(out_arrays[i]));
  }
  return NULL;
}

static lz_status run_together(const lz_collective *collective, const members *all, const lz_tensor *tensors,
                              const lz_outputs *outputs) {
  lz_storage *staged[LZ_MAX_DEVICES] = {0};
  lz_array *inputs[LZ_MAX_DEVICES], *results[LZ_MAX_DEVICES] = {0};
  lz_status status = compute_inputs(all, tensors, staged, inputs);
  if (!status) {
    const lz_exchange_types types = {
        lz_tensor_shape(tensors), lz_type_make(lz_stored_dtype(tensors->dtype, tensors->rank),
                                               lz_shape_from(outputs->items->sizes, outputs->items->rank))};
    status = lz_exchange(all->devices[0]->cache, all->backend, collective, &all->assignment, &types, inputs,
                         results);
  }
  for (int i = 0; i < all->assignment.count; i++) {
    lz_storage_release(staged[i]);
    if (!results[i]) continue;
    lz_tensor result = lz_output_tensor(&outputs->items[i]);
    lz_device_lock(all->devices[i]);
    lz_tensor_write_array(&result, results[i]);
    lz_array_release(results[i]);
    lz_device_unlock(all->devices[i]);
  }
  return status;
}

static lz_status run_collective(const lz_collective *collective, const members *all, const lz_tensor *tensors,
                                lz_outputs *outputs) {
  int count = all->assignment.count;
  lz_type type = type_of(tensors);
  lz_shape shape;
  LZ_TRY(lz_collective_check(collective, count, &type, &shape));
  for (int i = 0; i < all->assignment.count; i++)
    add_output(all->devices[i], lz_type_make(type.dtype, shape), outputs);
  // Storages that nothing writes read as zeros.
  if (type.count == 0 || (collective->kind == LZ_COLLECTIVE_PERMUTE && collective->position_count == 0))
    return NULL;
  return count == 1 ? record_alone(collective, all->devices[0], tensors, outputs)
                    : run_together(collective, all, tensors, outputs);
}

lz_status lz_collective_run(const lz_collective *collective, const lz_tensor *tensors, int count,
                            lz_outputs *out_outputs) {
  out_outputs->count = 0;
  members all = {0};
  lz_status status = find_members(tensors, count, &all);
  if (!status) status = run_collective(collective, &all, tensors, out_outputs);
  while (status && out_outputs->count) lz_storage_release(out_outputs->items[--out_outputs->count].storage);
  return lz_status_prefix(status, lz_collective_name(collective));
}
