// The promises of lazuli.h.
#include <inttypes.h>
#include <stdlib.h>

#include "api/tensors.h"
#include "backends/xla/backend.h"
#include "base/limits.h"
#include "base/precision.h"
#include "ir/collective.h"
#include "runtime/exchange.h"
#include "runtime/images.h"

struct lz_promise {
  lz_device *device;
  int thread;
  lz_shape shape;     // The source's. Its array has the elements in that order, but may have another shape.
  lz_region source;   // Owns the array, so that no step overwrites it.
  bool may_fail;      // The user has not been told of any failure of the source.
  lz_failure *cause;  // That failure, once it is known.
  lz_array *result;   // NULL if there is none.
  // Host memory, for a source or a result that cannot be reached where it is.
  void *source_copy, *result_copy;
};

// ---- Making ----

// The region that has just the tensor's elements, in row-major order, or NULL.
static const lz_region *whole_region(const lz_tensor *tensor) {
  lz_storage *storage = tensor->storage;
  const lz_span span = lz_tensor_span(tensor);
  const lz_patch_range under = lz_storage_patches_under(storage, span);
  const lz_region *region = lz_storage_region(storage, under.first < under.end ? under.first + 1 : 0);
  const bool is_plain = lz_tensor_is_contiguous(tensor) && !tensor->conjugated && !tensor->negated &&
                        region->kind >= LZ_REGION_PENDING && !region->is_permuted && !region->crop;
  return is_plain && region->dtype == tensor->dtype && region->span.start == span.start &&
                 region->span.end == span.end
             ? region
             : NULL;
}

static lz_status check_pair(const lz_device *device, const lz_tensor *source, const lz_tensor *result) {
  LZ_TRY(lz_check_tensors(device, source, 1));
  LZ_TRY(lz_check_tensors(device, result, result->storage != NULL));
  const bool fits = !result->storage || (result->dtype == source->dtype && lz_tensor_is_contiguous(result) &&
                                         lz_span_bytes(lz_tensor_span(result)));
  return fits && lz_span_bytes(lz_tensor_span(source))
             ? NULL
             : lz_status_create(
                   LZ_INVALID_ARGUMENT,
                   "a promise needs a source with elements, and a contiguous result of its dtype");
}

// Copies the sources that the step would not leave as arrays of their own.
static lz_status stage_sources(lz_device *device, const lz_tensor *sources, const lz_tensor *results,
                               int count, lz_storage **out_copies) {
  lz_device_lock(device);
  lz_status status = NULL;
  for (int i = 0; !status && i < count; i++) {
    status = check_pair(device, &sources[i], &results[i]);
    if (!status) lz_tensor_read(&sources[i]);  // Joins its patches.
  }
  if (!status && !device->recording.backend->compile_is_slow)
    lz_keep_images_channels_last(&device->recording);
  for (int i = 0; !status && i < count; i++) {
    if (whole_region(&sources[i])) continue;
    out_copies[i] = lz_tensor_stage(&sources[i]);
    out_copies[i]->written_after = sources[i].storage->written_after;
  }
  return lz_unlock_with(device, status);
}

// Under the device's lock.
static lz_promise *make_promise(lz_device *device, const lz_tensor *source, const lz_region *region,
                                const lz_tensor *result) {
  const lz_array *array = region->array;
  lz_promise *promise = lz_alloc(sizeof(lz_promise));
  *promise = (lz_promise){
      .device = device,
      .thread = lz_thread_id(),
      .shape = lz_tensor_shape(source),
      .source = lz_region_share(region),
      .may_fail = array->state != LZ_ARRAY_READY || (array->failure && !array->failure->is_told)};
  if (!result->storage) return promise;
  const lz_type type = lz_type_make(lz_stored_dtype(result->dtype, result->rank), lz_tensor_shape(result));
  promise->result = lz_array_create(device->recording.backend, &type);
  lz_launcher_expect(device->launcher, promise->result);
  lz_tensor_write_array(result, promise->result);
  return promise;
}

static lz_status make_promises(lz_device *device, const lz_tensor *sources, lz_storage *const *copies,
                               const lz_tensor *results, int count, lz_promise **out_promises) {
  lz_device_lock(device);
  for (int i = 0; i < count; i++) {
    const lz_region *region = copies[i] ? &copies[i]->base : whole_region(&sources[i]);
    if (!region || region->kind != LZ_REGION_ARRAY) {
      return lz_unlock_with(device, lz_status_create(LZ_INVALID_ARGUMENT,
                                                     "another thread wrote to a tensor that was being sent"));
    }
    out_promises[i] = make_promise(device, &sources[i], region, &results[i]);
  }
  return lz_unlock_with(device, NULL);
}

lz_status lz_promises_create(const lz_tensor *sources, const lz_tensor *results, int count,
                             lz_promise **out_promises) {
  lz_device *device = NULL;
  LZ_TRY(lz_device_of(count > 0 ? sources->storage : NULL, &device));
  if (device->recording.is_capture)
    return lz_status_create(LZ_UNAVAILABLE, "a capture's tensors have no values to send");
  for (int i = 0; i < count; i++) out_promises[i] = NULL;
  lz_storage **copies = lz_alloc((size_t)count * sizeof(lz_storage *));
  lz_status status = stage_sources(device, sources, results, count, copies);
  if (!status) status = lz_device_cut_for_collective(device);
  if (!status) status = make_promises(device, sources, copies, results, count, out_promises);
  for (int i = 0; i < count; i++) {
    lz_storage_release(copies[i]);
    if (!status || !out_promises[i]) continue;
    lz_promise_break(out_promises[i], lz_status_message(status));
    out_promises[i] = NULL;
  }
  free((void *)copies);
  return status;
}

lz_status lz_promise_poll(lz_promise *promise, bool *out_is_computed) {
  const lz_array *array = promise->source.array;
  *out_is_computed = lz_launcher_poll(promise->device->launcher, array);
  if (!*out_is_computed || !promise->may_fail || !array->failure) return NULL;
  promise->cause = array->failure;
  return lz_status_copy(array->failure->status);
}

// ---- Through the host ----

static lz_status allocate_copy(const lz_promise *promise, const lz_array *array, void **out_copy) {
  const int64_t bytes = array->type.count * lz_dtype_bytes(promise->source.dtype);
  *out_copy = malloc((size_t)bytes);
  return *out_copy ? NULL : lz_out_of_memory(bytes);
}

static lz_status open_source(lz_promise *promise, const void **out_source) {
  lz_region *region = &promise->source;
  const lz_array *array = region->array;
  const bool is_plain =
      array->type.dtype == region->dtype && !array->sharding && lz_array_is_padded_so(array, NULL);
  *out_source = is_plain ? array->backend->buffers->host_data(array->backend, array->shards[0]) : NULL;
  if (*out_source) return NULL;
  LZ_TRY(allocate_copy(promise, array, &promise->source_copy));
  *out_source = promise->source_copy;
  const int64_t stride = 1;
  const lz_tensor flat = {NULL,    region->dtype,
                          1,       &array->type.count,
                          &stride, region->span.start / lz_dtype_bytes(region->dtype)};
  return lz_snapshot_copy(&(lz_snapshot){region, 1}, &flat, promise->source_copy, &stride);
}

// Gives the result the source's buffer, if nothing else can reach that. Returns where it is, or NULL.
static void *take_over_source(lz_promise *promise) {
  lz_array *source = promise->source.array, *result = promise->result;
  const bool is_spare = source->references == 1 && !source->give_back && source->backend == result->backend &&
                        source->type.count == result->type.count;
  void *data = is_spare ? source->backend->buffers->overwrite(source->backend, source->shards[0]) : NULL;
  if (!data) return NULL;
  result->shards[0] = source->shards[0];
  source->shards[0] = NULL;
  lz_array_recount(source);
  return data;
}

lz_status lz_promise_open(lz_promise *promise, bool may_overwrite, const void **out_source,
                          void **out_result) {
  *out_result = NULL;
  LZ_TRY(open_source(promise, out_source));
  lz_array *result = promise->result;
  if (!result) return NULL;
  const lz_buffer_functions *buffers = result->backend->buffers;
  if (!buffers->allocate || result->type.dtype != promise->source.dtype) {
    LZ_TRY(allocate_copy(promise, result, &promise->result_copy));
    *out_result = promise->result_copy;
    return NULL;
  }
  if (may_overwrite && !promise->source_copy) *out_result = take_over_source(promise);
  if (*out_result) return NULL;
  LZ_TRY(buffers->allocate(result->backend, &result->type, &result->shards[0]));
  *out_result = buffers->overwrite(result->backend, result->shards[0]);
  return NULL;
}

static lz_status upload_result(const lz_promise *promise) {
  lz_array *result = promise->result;
  void *narrowed = NULL;
  if (result->type.dtype != promise->source.dtype) {
    LZ_TRY(allocate_copy(promise, result, &narrowed));
    lz_convert_floats(promise->source.dtype, promise->result_copy, result->type.count, result->type.dtype,
                      narrowed);
  }
  lz_status status =
      result->backend->buffers->upload(result->backend, promise->device->recording.device, &result->type,
                                       narrowed ? narrowed : promise->result_copy, &result->shards[0]);
  free(narrowed);
  return status;
}

// ---- Among the devices ----

static lz_status assign_processes(const lz_client *client, const int64_t *processes, int count,
                                  lz_device_assignment *out_assignment) {
  bool is_taken[LZ_MAX_DEVICES] = {0};
  *out_assignment = (lz_device_assignment){count, .spans_processes = true};
  for (int i = 0; i < count; i++) {
    if (processes[i] < 0 || processes[i] >= lz_client_process_count(client) || is_taken[processes[i]]) {
      return lz_status_create(LZ_INVALID_ARGUMENT,
                              "process %" PRId64 " is listed twice, or is not one of the %d joined",
                              processes[i], lz_client_process_count(client));
    }
    is_taken[processes[i]] = true;
    out_assignment->devices[i] = (uint8_t)processes[i];
  }
  return is_taken[lz_client_process_index(client)]
             ? NULL
             : lz_status_create(LZ_INVALID_ARGUMENT, "this process is not listed");
}

lz_status lz_promise_join(lz_promise *promise, const lz_collective *collective, const int64_t *processes,
                          int count) {
  lz_array *result = promise->result, *made = NULL;
  lz_backend *backend = NULL;
  lz_device_assignment assignment;
  LZ_TRY(lz_runtime_xla(&backend));
  LZ_TRY(assign_processes(lz_xla_client(backend), processes, count, &assignment));
  if (!result || result->backend != backend)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a collective among processes needs a result on XLA");
  const lz_exchange_types types = {promise->shape, result->type};
  LZ_TRY(lz_status_prefix(lz_exchange(promise->device->cache, backend, collective, &assignment, &types,
                                      &promise->source.array, &made),
                          lz_collective_name(collective)));
  result->shards[0] = made->shards[0];
  made->shards[0] = NULL;
  lz_array_release(made);
  return NULL;
}

// ---- Ending ----

// Takes over the status.
static void end(lz_promise *promise, lz_status status) {
  lz_array *result = promise->result;
  if (result && status) {
    result->failure = promise->cause ? lz_failure_retain(promise->cause)
                                     : lz_failure_create(lz_status_copy(status), promise->thread);
  }
  lz_status_release(status);
  if (result) lz_launcher_deliver(promise->device->launcher, result);
  lz_device_lock(promise->device);
  lz_region_clear(&promise->source);
  lz_device_unlock(promise->device);
  free(promise->source_copy);
  free(promise->result_copy);
  free(promise);
}

lz_status lz_promise_keep(lz_promise *promise) {
  lz_status status = promise->result_copy ? upload_result(promise) : NULL;
  if (!status && promise->result && !promise->result->shards[0])
    status = lz_status_create(LZ_INVALID_ARGUMENT, "a promise was kept with no result");
  end(promise, status ? lz_status_copy(status) : NULL);
  return status;
}

void lz_promise_break(lz_promise *promise, const char *reason) {
  end(promise, lz_status_create(LZ_BROKEN, "%s", reason));
}
