#include "runtime/device.h"

#include "base/precision.h"
#include "base/trace.h"
#include "runtime/grouping.h"
#include "tensor/preferred_sharding.h"

// How often a cut lets go of the lock to compile, and so lets other threads change the step, before it holds
// on.
enum { kMostUnlockedCompiles = 2 };

lz_status lz_device_init(lz_device *device, int index, lz_client *client, lz_cache *cache) {
  *device = (lz_device){client, cache, .recording.device = index, .numerics = LZ_LOOSEST_NUMERICS};
  pthread_mutex_init(&device->mutex, NULL);
  lz_graph_init(&device->recording.graph);
  return lz_launcher_create(client, index, &device->launcher);
}

void lz_device_partition(lz_device *device) {
  lz_device_assignment all = {lz_client_device_count(device->client), .is_partitioned = true};
  if (all.count == 1) return;
  for (int i = 0; i < all.count; i++) all.devices[i] = (uint8_t)i;
  lz_device_lock(device);
  device->plan.assignment = all;
  device->recording.is_partitioned = true;
  lz_device_unlock(device);
}

// 1 + the index of the first check that failed, or 0. NULL if there are none.
static lz_value add_verdict(lz_graph *graph) {
  if (graph->checks.count == 0) return NULL;
  lz_value verdict = lz_const_int(graph, LZ_I32, 0);
  for (int i = graph->checks.count; i > 0; i--) {
    verdict = lz_select(graph->checks.items[i - 1].failed, lz_const_int(graph, LZ_I32, i), verdict);
  }
  return verdict;
}

// Asks the plan for each pending region, or, given the job, settles each. `only` is NULL for all storages.
static void visit_pending(lz_device *device, lz_storage *only, const lz_job *job) {
  int count = only ? 1 : device->recording.storages.count;
  for (int i = 0; i < count; i++) {
    lz_storage *storage = only ? only : device->recording.storages.items[i];
    for (int j = 0; j < lz_storage_region_count(storage); j++) {
      lz_region *region = lz_storage_region(storage, j);
      if (region->kind != LZ_REGION_PENDING) continue;
      if (job) {
        lz_region_settle(region, job->outputs[lz_plan_output_of(&device->plan, region->value)]);
      } else {
        lz_plan_want(&device->plan, region->value);
        const lz_sharding *sharding = NULL;
        if (storage->preferred && j == 0 && lz_storage_preferred_sharding(storage, &sharding))
          lz_plan_pin(&device->plan, region->value, sharding);
      }
    }
  }
}

static lz_status refuse_to_split(lz_cut_cause cause) {
  return lz_status_create(
      LZ_INVALID_ARGUMENT, "%s would split a step of torch_xla.compile(full_graph=True)",
      cause == LZ_CUT_READ ? "reading a pending tensor, or passing it to an operator that runs on the host,"
                           : "a marker");
}

// Under the lock. If the step has yet to compile and `may_return_early`, changes nothing and gives its entry.
static lz_status try_cut(lz_device *device, lz_storage *only, lz_cut_cause cause, bool may_return_early,
                         int64_t start_ns, lz_compiled **out_compiling) {
  lz_plan *plan = &device->plan;
  lz_value verdict = add_verdict(&device->recording.graph);
  lz_plan_begin(plan, &device->recording.graph, device->numerics);
  if (verdict) lz_plan_want(plan, verdict);
  visit_pending(device, only, NULL);
  lz_plan_finish(plan, /*may_donate=*/!only);

  if (plan->outputs.count) {
    if (cause != LZ_CUT_CAP && lz_thread_grouping() == LZ_UNBROKEN) return refuse_to_split(cause);
    lz_compiled *compiled = NULL;
    LZ_TRY(lz_cache_get(device->cache, plan, &device->history, &compiled));
    if (!compiled->is_done && may_return_early) {
      *out_compiling = compiled;
      return NULL;
    }
    lz_status status = lz_compiled_await_uninterrupted(compiled);
    if (status) {
      lz_compiled_release(compiled);
      return status;
    }
    if (compiled->run_count++) lz_counter_add("CachedCompile", 1);
    lz_job *job = lz_job_create(plan, verdict, compiled, device->client);
    visit_pending(device, only, job);
    lz_launcher_submit(device->launcher, job);
    device->recording.graph.checks.count = 0;  // Each is judged once, also if the rest stays pending.
    device->step_count++;
    device->uncapped_step_count += cause != LZ_CUT_CAP;
  }
  if (!only) {
    lz_recording_reset(&device->recording);
    lz_history_end_step(&device->history, device->recording.device, start_ns);
    lz_caps_end_step(&device->caps, cause == LZ_CUT_CAP);
    device->numerics = LZ_LOOSEST_NUMERICS;
  }
  return NULL;
}

// Nothing is committed until the step has compiled, so a failure or an interruption loses nothing.
static lz_status compile_and_queue(lz_device *device, lz_storage *only, lz_cut_cause cause) {
  int64_t start_ns = lz_now_ns();
  LZ_TRY(lz_launcher_await_room(device->launcher));
  for (int compiles = 0;; compiles++) {
    lz_compiled *compiling = NULL;
    lz_device_lock(device);
    lz_status status = try_cut(device, only, cause, compiles < kMostUnlockedCompiles, start_ns, &compiling);
    lz_device_unlock(device);
    if (!compiling) return status;
    status = lz_compiled_await(compiling);
    lz_compiled_release(compiling);
    if (status) return status;
  }
}

static lz_status cut(lz_device *device, lz_storage *only, lz_cut_cause cause) {
  lz_status status = compile_and_queue(device, only, cause);
  lz_explanations_tell(cause);
  return status;
}

lz_status lz_device_cut(lz_device *device) {
  LZ_TRY(cut(device, NULL, LZ_CUT_MARKER));
  return lz_launcher_take_error(device->launcher);
}

lz_status lz_device_cut_checks(lz_device *device) {
  lz_device_lock(device);
  bool has_checks = device->recording.graph.checks.count > 0;
  lz_device_unlock(device);
  lz_storage nothing = {.pending_index = -1, .recording = &device->recording};
  return has_checks ? cut(device, &nothing, LZ_CUT_MARKER) : NULL;
}

lz_status lz_device_begin_op(lz_device *device, uint64_t signature) {
  lz_device_lock(device);
  if (device->is_capture) return NULL;
  if (lz_caps_are_reached(&device->caps, &device->recording)) {
    lz_device_unlock(device);
    lz_counter_add("CappedStep", 1);
    LZ_TRY(cut(device, NULL, LZ_CUT_CAP));
    lz_device_lock(device);
  }
  lz_caps_add_op(&device->caps, signature);
  lz_thread_add_op(signature);
  return NULL;
}

void lz_device_end_op(lz_device *device, const char *op, lz_form form) {
  lz_numerics_tighten(&device->numerics);
  uint64_t hash = device->recording.graph.rolling_hash;
  bool wants_line =
      !device->is_capture && lz_history_add(&device->history, &device->recording.graph, op, form);
  lz_device_unlock(device);
  if (!wants_line) return;
  const char *line = lz_host_user_line();
  lz_device_lock(device);
  lz_hash_set_put(&device->history.known, hash, line);
  lz_device_unlock(device);
}

// A read settles everything, so that nothing is computed twice. But if that does not compile, the tensor may
// have no part in the fault, and gets a program of its own.
static lz_status settle_for_read(lz_device *device, lz_storage *storage) {
  lz_status status = cut(device, NULL, LZ_CUT_READ);
  if (!status || lz_status_code(status) == LZ_INTERRUPTED) return status;
  lz_status_release(status);
  return cut(device, storage, LZ_CUT_READ);
}

static lz_status take_snapshot(lz_device *device, const lz_tensor *tensor, lz_snapshot *out_snapshot) {
  for (;;) {
    lz_device_lock(device);
    lz_status status = lz_tensor_validate(tensor);
    bool taken = !status && lz_snapshot_take(tensor, out_snapshot);
    lz_device_unlock(device);
    if (status || taken) return status;
    LZ_TRY(settle_for_read(device, tensor->storage));
  }
}

lz_status lz_device_download(lz_device *device, const lz_tensor *tensor, void *out_data,
                             const int64_t *data_strides) {
  if (device->is_capture)
    return lz_status_create(LZ_UNAVAILABLE, "a capture's tensors have no values to read");
  lz_snapshot snapshot = {0};
  int64_t steps_before = device->step_count;
  LZ_TRY(take_snapshot(device, tensor, &snapshot));
  int64_t start = lz_now_ns();
  lz_status status =
      lz_launcher_await_snapshot(device->launcher, &snapshot, device->step_count != steps_before);
  int64_t arrived = lz_now_ns();
  if (!status) status = lz_launcher_take_error(device->launcher);
  if (!status && snapshot.count) status = lz_snapshot_copy(&snapshot, tensor, out_data, data_strides);
  lz_metric_add_time_since("TransferFromDeviceTime", start);
  lz_trace_add((lz_trace_event){LZ_TRACE_DOWNLOAD, .start_ns = arrived,
                                .number = lz_span_bytes(lz_tensor_span(tensor))});
  lz_device_lock(device);
  lz_snapshot_release(&snapshot);
  lz_device_unlock(device);
  return status;
}
