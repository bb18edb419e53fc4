// The storage, tensor and operator functions of lazuli.h: each finds its device and takes its lock.
#include "api/tensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/capture.h"
#include "backends/cpu/backend.h"
#include "backends/xla/lower.h"
#include "base/trace.h"
#include "ops/driver.h"
#include "runtime/step.h"
#include "tensor/preferred_sharding.h"

lz_status lz_device_of(const lz_storage *storage, lz_device **out_device) {
  if (!storage) return lz_status_create(LZ_INVALID_ARGUMENT, "a tensor has no storage on the xla device");
  LZ_TRY(lz_runtime_device(storage->recording->device, out_device));
  if (storage->recording != &(*out_device)->recording) *out_device = lz_capture_device();
  return NULL;
}

static lz_status check_bytes(int64_t bytes) {
  if (bytes >= 0 && bytes <= LZ_MAX_BYTES) return NULL;
  return lz_status_create(bytes < 0 ? LZ_INVALID_ARGUMENT : LZ_OUT_OF_MEMORY,
                          "a storage cannot have %" PRId64 " bytes: the xla device supports up to 2^52",
                          bytes);
}

// An expanded tensor can outgrow its storage. The graph checks an operator's, but a copy may bypass it.
static lz_status check_elements(const lz_tensor *tensor) {
  lz_shape shape = lz_shape_from(tensor->sizes, tensor->rank);
  if (!lz_shape_is_too_large(&shape)) return NULL;
  return lz_status_create(LZ_OUT_OF_MEMORY, LZ_TOO_MANY_ELEMENTS, LZ_SHOW(shape));
}

lz_status lz_unlock_with(lz_device *device, lz_status status) {
  lz_graph *graph = &device->recording.graph;
  if (status) lz_graph_fail_with(graph, status);
  status = lz_graph_take_error(graph);
  lz_device_unlock(device);
  return status;
}

lz_status lz_storage_create(int device, int64_t bytes, lz_storage **out_storage) {
  lz_device *found = NULL;
  LZ_TRY(check_bytes(bytes));
  LZ_TRY(lz_runtime_device(device, &found));
  if (lz_capture_generator() && lz_capture_device()->recording.device == device) found = lz_capture_device();
  *out_storage = lz_storage_new(&found->recording, bytes);
  return NULL;
}

void lz_storage_retain(lz_storage *storage) { storage->references++; }

void lz_storage_release(lz_storage *storage) {
  if (!storage || lz_runtime_is_forked() || atomic_fetch_sub(&storage->references, 1) > 1) return;
  lz_device *device = NULL;
  LZ_INVARIANT(lz_device_of(storage, &device) == NULL);
  lz_device_lock(device);
  lz_storage_destroy(storage);
  lz_device_unlock(device);
}

bool lz_storage_is_poisoned(lz_storage *storage) {
  lz_device *device = NULL;
  lz_status_release(lz_device_of(storage, &device));
  if (!device) return false;
  lz_device_lock(device);
  bool is_poisoned = false;
  for (int i = 0; i < lz_storage_region_count(storage); i++)
    is_poisoned |= lz_region_is_poisoned(lz_storage_region(storage, i));
  lz_device_unlock(device);
  return is_poisoned;
}

lz_status lz_storage_clone(lz_storage *storage, lz_storage **out_storage) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(storage, &device));
  lz_device_lock(device);
  *out_storage = lz_storage_copy(storage);
  lz_device_unlock(device);
  return NULL;
}

lz_status lz_storage_resize(lz_storage *storage, int64_t bytes) {
  lz_device *device = NULL;
  LZ_TRY(check_bytes(bytes));
  LZ_TRY(lz_device_of(storage, &device));
  lz_device_lock(device);
  lz_storage_set_bytes(storage, bytes);
  return lz_unlock_with(device, NULL);
}

lz_status lz_tensor_upload(const lz_tensor *tensor, const void *data, const int64_t *data_strides) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(check_elements(tensor));
  lz_device_lock(device);
  lz_status status = lz_tensor_validate(tensor);
  if (!status) status = lz_auto_shard(tensor);
  const lz_sharding *sharding = status ? NULL : lz_tensor_upload_sharding(tensor);
  LZ_TRY(lz_unlock_with(device, status));
  if (lz_span_bytes(lz_tensor_span(tensor)) == 0) return NULL;

  // Unlocked, so that a loader's thread does not hold up recording.
  int64_t start = lz_now_ns();
  lz_array *array = NULL;
  LZ_TRY(lz_upload_for(tensor, sharding, data, data_strides, &array));
  lz_metric_add_time_since("TransferToDeviceTime", start);
  lz_trace_add((lz_trace_event){LZ_TRACE_UPLOAD, .start_ns = start, .number = lz_type_bytes(&array->type)});

  lz_device_lock(device);
  status = lz_tensor_validate(tensor);
  int node_count = device->recording.graph.nodes.count;
  if (!status) lz_tensor_write_array(tensor, array);
  bool has_recorded = device->recording.graph.nodes.count > node_count;
  lz_array_release(array);
  LZ_TRY(lz_unlock_with(device, status));
  return has_recorded ? lz_device_cut_if_full(device) : NULL;
}

lz_status lz_tensor_download(const lz_tensor *tensor, void *out_data, const int64_t *data_strides) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(tensor->storage, &device));
  LZ_TRY(check_elements(tensor));
  return lz_device_download(device, tensor, out_data, data_strides);
}

lz_status lz_stage(lz_device *device, const lz_tensor *tensor, lz_storage **out_storage) {
  lz_device_lock(device);
  lz_status status = lz_tensor_validate(tensor);
  if (!status) *out_storage = lz_tensor_stage(tensor);
  return lz_unlock_with(device, status);
}

lz_status lz_stage_and_cut(lz_device *device, const lz_tensor *tensor, lz_storage **out_storage) {
  LZ_TRY(lz_stage(device, tensor, out_storage));
  return lz_device_cut(device);
}

static lz_status check_tensor(const lz_device *device, const lz_tensor *tensor) {
  if (!tensor->storage)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a tensor has no storage on the xla device");
  if (tensor->storage->recording != &device->recording) {
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "Expected all tensors to be on the same device, but found xla:%d and xla:%d",
                            device->recording.device, tensor->storage->recording->device);
  }
  return lz_tensor_validate(tensor);
}

lz_status lz_check_tensors(const lz_device *device, const lz_tensor *tensors, int count) {
  for (int i = 0; i < count; i++) LZ_TRY(check_tensor(device, &tensors[i]));
  return NULL;
}

static lz_status to_program(lz_device *device, const lz_tensor *tensors, int count,
                            lz_program **out_program) {
  LZ_TRY(lz_check_tensors(device, tensors, count));
  lz_value *values = lz_alloc((size_t)count * sizeof(lz_value));
  for (int i = 0; i < count; i++) values[i] = lz_tensor_read(&tensors[i]);
  lz_status status = lz_graph_take_error(&device->recording.graph);
  if (!status) {
    lz_plan_begin(&device->plan, &device->recording.graph, device->numerics);
    for (int i = 0; i < count; i++) lz_plan_want(&device->plan, values[i]);
    lz_plan_finish(&device->plan, /*may_donate=*/false);
    *out_program = lz_plan_to_program(&device->plan);
  }
  free(values);
  return status;
}

lz_status lz_tensors_print(const lz_tensor *tensors, int count, lz_target target, char **out_text) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(count > 0 ? tensors[0].storage : NULL, &device));
  lz_program *program = NULL;
  lz_device_lock(device);
  LZ_TRY(lz_unlock_with(device, to_program(device, tensors, count, &program)));
  lz_lowering lowering = {target, lz_runtime_compute_capability()};
  lz_status status = target == LZ_TARGET_TUNED_CPU ? lz_cpu_print(program, out_text)
                                                   : lz_program_lower(program, lowering, out_text);
  lz_program_release(program);
  return status;
}

lz_status lz_device_print(int device, char **out_text) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  lz_device_lock(found);
  lz_step_preview(&found->plan, &found->recording, found->numerics);
  lz_program *program = lz_plan_to_program(&found->plan);
  lz_device_unlock(found);
  lz_status status = NULL;
  if (program->outputs.count) {
    status = lz_program_lower(program, (lz_lowering){LZ_TARGET_PORTABLE}, out_text);
  } else {
    *out_text = strdup("func.func @main() {\n  func.return\n}\n");
  }
  lz_program_release(program);
  return status;
}

void lz_string_release(char *text) { free(text); }

// Entry `index` of a list, or any other argument itself.
static const lz_arg *entry_of(const lz_arg *arg, int index) {
  return arg->kind == LZ_ARG_LIST ? &arg->list[index] : arg;
}
static int entry_count(const lz_arg *arg) { return arg->kind == LZ_ARG_LIST ? arg->count : 1; }

static const lz_storage *first_storage(const lz_request *request) {
  for (int i = 0; i < request->arg_count; i++) {
    for (int j = 0; j < entry_count(&request->args[i]); j++) {
      const lz_arg *entry = entry_of(&request->args[i], j);
      if (entry->kind == LZ_ARG_TENSOR) return entry->tensor.storage;
    }
  }
  return NULL;
}

static lz_status check_tensors(const lz_device *device, const lz_request *request) {
  for (int i = 0; i < request->arg_count; i++) {
    for (int j = 0; j < entry_count(&request->args[i]); j++) {
      const lz_arg *entry = entry_of(&request->args[i], j);
      if (entry->kind == LZ_ARG_TENSOR) LZ_TRY(check_tensor(device, &entry->tensor));
    }
  }
  return NULL;
}

lz_status lz_run_if_eager(lz_device *device, lz_outputs *outputs) {
  lz_status status =
      lz_thread_is_eager() && !device->recording.is_capture ? lz_device_cut_eagerly(device) : NULL;
  if (!status) return NULL;
  while (outputs->count) lz_storage_release(outputs->items[--outputs->count].storage);
  if (lz_status_code(status) != LZ_UNIMPLEMENTED) return status;
  // That code would say that nothing was recorded.
  lz_status internal = lz_status_create(LZ_INTERNAL, "%s", lz_status_message(status));
  lz_status_release(status);
  return internal;
}

lz_status lz_op_call(const lz_op *op, const lz_request *request, lz_outputs *out_outputs) {
  out_outputs->count = 0;
  if (!op) return lz_status_create(LZ_UNIMPLEMENTED, "no such operator");
  lz_device *device = NULL;
  LZ_TRY(lz_status_prefix(lz_device_of(first_storage(request), &device), lz_op_name(op)));
  LZ_TRY(lz_device_begin_op(device, lz_request_signature(op, request)));
  lz_status status = lz_status_prefix(check_tensors(device, request), lz_op_name(op));
  if (!status) status = lz_op_record(op, request, &device->recording, out_outputs);
  lz_device_end_op(device, lz_op_name(op), request->form);
  return status ? status : lz_run_if_eager(device, out_outputs);
}

lz_tensor lz_output_tensor(const lz_output *output) {
  return (lz_tensor){output->storage, output->dtype, output->rank, output->sizes, output->strides};
}

void lz_outputs_release(lz_outputs *outputs) {
  free(outputs->items);
  *outputs = (lz_outputs){0};
}
