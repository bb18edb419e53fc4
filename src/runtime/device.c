#include "runtime/device.h"

#include "base/debug.h"
#include "base/precision.h"
#include "base/trace.h"

#include "runtime/lockstep.h"
#include "runtime/step.h"
#include "tensor/parts.h"
#include "tensor/preferred_sharding.h"

// How often a cut lets go of the lock to compile, and so lets other threads change the step, before it holds
// on.
enum { kMostUnlockedCompiles = 2 };

// What the calling thread computes by itself, in lz_node_work. It would only wait for a read, but it cannot
// be interrupted, and holds the lock: these are some milliseconds, and some tens of microseconds.
static const double kMostWorkInRead = 5e8, kMostWorkInMarker = 1e6;

_Thread_local struct lz_thread_state lz_this_thread;

lz_status lz_device_init(lz_device *device, int index, lz_backend *backend, lz_cache *cache) {
  *device = (lz_device){.cache = cache, .recording = {index, backend}, .numerics = LZ_LOOSEST_NUMERICS};
  pthread_mutex_init(&device->mutex, NULL);
  lz_graph_init(&device->recording.graph);
  lz_padder_init(&device->padder);
  return lz_launcher_create(index, backend->is_accelerator, &device->launcher);
}

void lz_device_set_backend(lz_device *device, lz_backend *backend) {
  lz_device_lock(device);
  device->recording.backend = backend;
  lz_device_unlock(device);
}

void lz_device_partition(lz_device *device) {
  const lz_backend *backend = device->recording.backend;
  lz_device_assignment all = {.count = lz_backend_global_count(backend),
                              .is_partitioned = true,
                              .spans_processes = backend->cluster != NULL,
                              .local_partitions = backend->device_count};
  if (all.count == 1) return;
  for (int i = 0; i < all.count; i++) all.devices[i] = (uint8_t)i;
  lz_device_lock(device);
  device->plan.assignment = all;
  device->recording.is_partitioned = true;
  lz_device_unlock(device);
}

static lz_status refuse_to_split(lz_cut_cause cause) {
  return lz_status_create(
      LZ_INVALID_ARGUMENT, "%s would split a step of torch_xla.compile(full_graph=True)",
      cause == LZ_CUT_READ ? "reading a pending tensor, or passing it to an operator that runs on the host,"
                           : "a marker");
}

static int64_t output_bytes(const lz_plan *plan) {
  int64_t bytes = 0;
  for (int i = 0; i < plan->outputs.count; i++) bytes += lz_type_bytes(plan->outputs.items[i].value->type);
  return bytes;
}

// Such a cut launches a part of a step, and the host goes on with the rest.
static bool is_early(lz_cut_cause cause) {
  return cause == LZ_CUT_EARLY || cause == LZ_CUT_COLLECTIVE || cause == LZ_CUT_TURN;
}

// The device's own, or its padded form.
static const lz_plan *plan_to_run(lz_device *device, lz_cut_cause cause) {
  lz_plan *exact = &device->plan;
  const lz_backend *backend = device->recording.backend;
  if (backend->cluster) return exact;  // Padding an input anew takes all of it through the host.
  if (!backend->compile_is_slow && device->padder.policy != LZ_PADDING_ALWAYS) return exact;
  const lz_plan *padded = lz_padder_plan(&device->padder, exact, lz_cache_has(device->cache, backend, exact),
                                         cause == LZ_CUT_EAGER);
  return padded ? padded : exact;
}

// A step that waits for the other processes' consent.
typedef struct held_step {
  lz_job *job;
  lz_step_digest digest;
} held_step;

// A step that they do not agree to fails as any run does, and is known to have by the time this returns.
static lz_status launch_if_agreed(lz_device *device, held_step held) {
  lz_status veto = lz_step_digest_compare(device->recording.backend->cluster, held.digest);
  const bool is_agreed = !veto;
  lz_launcher_let_go(device->launcher, held.job, veto);
  return is_agreed ? NULL : lz_launcher_await_all(device->launcher);
}

// Under the lock. If the step has yet to compile and `may_return_early`, changes nothing and gives its entry.
static lz_status try_cut(lz_device *device, lz_storage *only, lz_cut_cause cause, bool may_return_early,
                         int64_t start_ns, lz_compiled **out_compiling, held_step *out_held) {
  lz_plan *plan = &device->plan;
  lz_recording *recording = &device->recording;
  lz_value flags = lz_step_plan(plan, recording, only, device->numerics);
  lz_job *job = NULL;
  // A profile names the line of each wait, and so must see it.
  const bool is_awaited = cause == LZ_CUT_READ || (cause == LZ_CUT_WAIT && !lz_trace_is_on());
  if (plan->outputs.count) {
    if (cause != LZ_CUT_CAP && !is_early(cause) && lz_this_thread.grouping == LZ_UNBROKEN)
      return refuse_to_split(cause);
    const lz_plan *chosen = plan_to_run(device, cause);
    lz_compiled *compiled = NULL;
    LZ_TRY(lz_cache_get(device->cache, recording->backend, chosen, &device->history, &compiled));
    if (!compiled->is_done && may_return_early) {
      *out_compiling = compiled;
      return NULL;
    }
    lz_status status = lz_compiled_await_uninterrupted(compiled);
    if (status) {
      lz_compiled_release(compiled);
      return status;
    }
    job = lz_step_commit(chosen, recording, only, flags, compiled);
    const lz_observer *observer = lz_cache_observer(device->cache);
    if (observer->queued) observer->queued(chosen, recording->device);
    if (plan->sizing == LZ_SIZING_PADDED) lz_counter_add("PaddedStep", 1);
    job->is_held = chosen->assignment.spans_processes;
    if (job->is_held) *out_held = (held_step){job, lz_step_digest_of(job, device->shared_step_count++)};
    job->thread = (int)lz_max64(device->thread, 0);
    job->is_early = is_early(cause);
    job->run.is_part = cause == LZ_CUT_COLLECTIVE;
    device->step_count += cause != LZ_CUT_EARLY && cause != LZ_CUT_TURN;
    device->uncapped_step_count += !job->is_early && cause != LZ_CUT_CAP;
  }
  if (!only) {
    int64_t carried_bytes = cause == LZ_CUT_CAP ? output_bytes(plan) : 0;

    lz_recording_reset(recording);
    lz_history_end_step(&device->history, recording->device, start_ns);
    lz_caps_end_step(&device->caps, cause == LZ_CUT_CAP, carried_bytes);
    if (cause == LZ_CUT_EARLY) {
      lz_overlap_end_part(&device->overlap);
    } else {
      lz_overlap_end_step(&device->overlap, cause == LZ_CUT_READ || cause == LZ_CUT_WAIT);
    }
    device->numerics = LZ_LOOSEST_NUMERICS;
    device->thread = 0;
  }
  // Last, so that the graph no longer holds the inputs.
  if (job) lz_launcher_submit(device->launcher, job, is_awaited ? kMostWorkInRead : kMostWorkInMarker);
  return NULL;
}

// Nothing is committed until the step has compiled, so a failure or an interruption loses nothing.
static lz_status compile_and_queue(lz_device *device, lz_storage *only, lz_cut_cause cause) {
  int64_t start_ns = lz_now_ns();
  LZ_TRY(lz_launcher_await_room(device->launcher, is_early(cause)));
  for (int compiles = 0;; compiles++) {
    lz_compiled *compiling = NULL;
    held_step held = {0};
    lz_device_lock(device);
    lz_status status =
        try_cut(device, only, cause, compiles < kMostUnlockedCompiles, start_ns, &compiling, &held);
    lz_device_unlock(device);
    if (held.job) return launch_if_agreed(device, held);
    if (!compiling) return status;
    status = lz_compiled_await(compiling);
    if (status && lz_status_code(status) != LZ_INTERRUPTED && compiling->is_padded) {
      lz_status_release(status);
      status = NULL;
      lz_device_lock(device);
      lz_padder_give_up(&device->padder);
      lz_device_unlock(device);
    }
    lz_compiled_release(compiling);
    if (status) return status;
  }
}

static lz_status cut(lz_device *device, lz_storage *only, lz_cut_cause cause) {
  lz_status status = compile_and_queue(device, only, cause);
  lz_cache_observer(device->cache)->cut(cause);
  return status;
}

static lz_status cut_and_report(lz_device *device, lz_cut_cause cause) {
  LZ_TRY(cut(device, NULL, cause));
  return lz_launcher_take_error(device->launcher, /*of_any_thread=*/false);
}

lz_status lz_device_cut(lz_device *device) { return cut_and_report(device, LZ_CUT_MARKER); }
lz_status lz_device_cut_eagerly(lz_device *device) { return cut_and_report(device, LZ_CUT_EAGER); }
lz_status lz_device_cut_to_wait(lz_device *device) { return cut_and_report(device, LZ_CUT_WAIT); }

lz_status lz_device_cut_for_collective(lz_device *device) { return cut(device, NULL, LZ_CUT_COLLECTIVE); }

lz_status lz_device_cut_checks(lz_device *device) {
  lz_device_lock(device);
  bool has_checks = device->recording.graph.checks.count > 0 && !device->plan.assignment.spans_processes;
  lz_device_unlock(device);
  lz_storage nothing = {.pending_index = -1, .recording = &device->recording};
  return has_checks ? cut(device, &nothing, LZ_CUT_MARKER) : NULL;
}

// The rest of an iteration must not go on from a batch that is refused, so a cut inside one waits for its
// checks.
static lz_status cut_inside_iteration(lz_device *device, lz_cut_cause cause, bool has_checks) {
  LZ_TRY(cut(device, NULL, cause));
  if (!has_checks) return NULL;
  LZ_TRY(lz_launcher_await_all(device->launcher));
  return lz_launcher_take_error(device->launcher, /*of_any_thread=*/false);
}

static lz_status cut_at_cap(lz_device *device, bool has_checks) {
  lz_counter_add("CappedStep", 1);
  return cut_inside_iteration(device, LZ_CUT_CAP, has_checks);
}

lz_status lz_device_cut_turn(lz_device *device) {
  if (!device->recording.backend->compile_is_slow) return NULL;
  lz_device_lock(device);
  const bool has_checks = lz_graph_latest_check(&device->recording.graph) > 0;
  lz_device_unlock(device);
  return cut_inside_iteration(device, LZ_CUT_TURN, has_checks);
}

lz_status lz_device_cut_if_full(lz_device *device) {
  const lz_recording *recording = &device->recording;
  if (recording->is_capture || recording->backend->compile_is_slow) return NULL;
  lz_device_lock(device);
  bool is_full = !lz_recording_fits_a_step(recording),
       has_checks = is_full && lz_graph_latest_check(&recording->graph);
  lz_device_unlock(device);
  return is_full ? cut_at_cap(device, has_checks) : NULL;
}

bool lz_device_may_launch_early(const lz_device *device) {
  return !device->recording.backend->compile_is_slow && lz_this_thread.grouping == LZ_UNGROUPED;
}

lz_status lz_device_launch_early(lz_device *device) {
  lz_counter_add("EarlyLaunch", 1);
  return cut(device, NULL, LZ_CUT_EARLY);
}

typedef enum trial { kPassed, kNotPassed, kInputsArePromised } trial;

// Under the lock. What follows a failed check must be undone, and so must stay in its step. Most checks look
// only at a few indices, so they can be tried by themselves, and forgotten if they pass.
static trial try_checks(lz_device *device) {
  lz_recording *recording = &device->recording;
  lz_plan *plan = &device->plan;
  if (device->thread != lz_thread_id()) return kNotPassed;
  lz_storage nothing = {.pending_index = -1, .recording = recording};
  if (!lz_step_plan(plan, recording, &nothing, device->numerics)) return kPassed;
  for (int i = 0; i < plan->nodes.count; i++) {
    if (plan->nodes.items[i]->prim == LZ_MATMUL) return kNotPassed;  // It would run a layer twice.
  }
  if (lz_plan_work(plan) > kMostWorkInMarker) return kNotPassed;
  for (int i = 0; i < plan->parameters.count; i++) {
    const lz_node *node = plan->parameters.items[i];
    lz_array_state state = node->prim == LZ_INPUT ? node->bound.array->state : LZ_ARRAY_READY;
    if (state != LZ_ARRAY_READY) return state == LZ_ARRAY_PROMISED ? kInputsArePromised : kNotPassed;
  }
  lz_compiled *compiled = NULL;
  lz_status_release(lz_cache_get(device->cache, recording->backend, plan, &device->history, &compiled));
  if (!compiled || !lz_step_checks_pass(plan, recording->device, compiled)) return kNotPassed;
  lz_recording_drop_checks(recording);
  return kPassed;
}

bool lz_device_pass_checks(lz_device *device, int64_t checks_before) {
  const lz_recording *recording = &device->recording;
  lz_device_lock(device);
  bool has_passed = recording->checks_before == checks_before &&
                    (recording->graph.checks.count == 0 ||
                     (!recording->backend->compile_is_slow && try_checks(device) == kPassed));
  lz_device_unlock(device);
  return has_passed;
}

// Starts under the lock, and ends there unless it fails.
static lz_status launch_part(lz_device *device) {
  trial result = try_checks(device);
  if (result == kInputsArePromised) {
    lz_device_unlock(device);
    LZ_TRY(lz_launcher_await_all(device->launcher));
    lz_device_lock(device);
    result = try_checks(device);
  }
  device->overlap.has_given_up = result != kPassed;
  if (result != kPassed) return NULL;
  lz_device_unlock(device);
  LZ_TRY(lz_device_launch_early(device));
  lz_device_lock(device);
  return NULL;
}

lz_status lz_device_begin_op(lz_device *device, uint64_t signature) {
  const char *line =
      device->cache && lz_cache_observer(device->cache)->wants_lines ? lz_host_user_line() : NULL;
  lz_device_lock(device);
  lz_recording *recording = &device->recording;
  if (recording->is_capture) return NULL;
  // A step runs in one floating-point mode.
  bool flushes_denormals = !recording->backend->compile_is_slow && lz_thread_flushes_denormals();
  if ((device->thread && flushes_denormals != device->numerics.flushes_denormals) ||
      lz_caps_are_reached(&device->caps, recording)) {
    bool has_checks = lz_graph_latest_check(&recording->graph) > 0;
    lz_device_unlock(device);
    LZ_TRY(cut_at_cap(device, has_checks));
    lz_device_lock(device);
  } else if (lz_device_may_launch_early(device) && lz_overlap_is_due(&device->overlap, recording)) {
    LZ_TRY(launch_part(device));
  }
  recording->graph.line = line;
  lz_overlap_add_op(&device->overlap, recording, signature);
  device->numerics.flushes_denormals = flushes_denormals;
  device->thread = !device->thread || device->thread == lz_thread_id() ? lz_thread_id() : -1;
  lz_caps_add_op(&device->caps, signature);
  lz_this_thread.digest = lz_hash64_add(lz_this_thread.digest, signature);
  return NULL;
}

void lz_device_end_op(lz_device *device, const char *op, lz_form form) {
  device->recording.graph.line = NULL;
  lz_numerics_tighten(&device->numerics);
  uint64_t hash = device->recording.graph.rolling_hash;
  bool wants_line = !device->recording.is_capture && lz_cache_explains(device->recording.backend) &&
                    lz_history_add(&device->history, &device->recording.graph, op, form);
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

static void release_snapshot(lz_device *device, lz_snapshot *snapshot) {
  lz_device_lock(device);
  lz_snapshot_release(snapshot);
  lz_device_unlock(device);
}

// Of the whole tensor if `shard` is negative.
static lz_status download(lz_device *device, const lz_tensor *tensor, const lz_sharding *sharding, int shard,
                          void *out_data, const int64_t *data_strides) {
  if (device->recording.is_capture)
    return lz_status_create(LZ_UNAVAILABLE, "a capture's tensors have no values to read");
  lz_snapshot snapshot = {0};
  int64_t steps_before = device->step_count;
  LZ_TRY(take_snapshot(device, tensor, &snapshot));
  if (shard < 0 && lz_snapshot_is_spread(&snapshot)) {
    release_snapshot(device, &snapshot);
    return lz_device_download_copy(device, tensor, NULL, shard, out_data, data_strides);
  }
  // A small step has already run on this thread, and asking for the user's line would take as long again.
  bool is_watched = lz_cache_explains(device->recording.backend) || lz_debug_is_on();
  int64_t start = lz_now_ns();
  lz_status status = lz_launcher_await_snapshot(device->launcher, &snapshot,
                                                is_watched && device->step_count != steps_before);
  int64_t arrived = lz_now_ns();
  if (!status) status = lz_launcher_take_error(device->launcher, /*of_any_thread=*/false);
  if (!status && snapshot.count) {
    status = shard < 0 ? lz_snapshot_copy(&snapshot, tensor, out_data, data_strides)
                       : lz_part_download(&snapshot, tensor, sharding, shard, out_data);
  }
  lz_metric_add_time_since("TransferFromDeviceTime", start);
  lz_trace_add((lz_trace_event){LZ_TRACE_DOWNLOAD, .start_ns = arrived,
                                .number = lz_span_bytes(lz_tensor_span(tensor))});
  release_snapshot(device, &snapshot);
  return status;
}

lz_status lz_device_download(lz_device *device, const lz_tensor *tensor, void *out_data,
                             const int64_t *data_strides) {
  return download(device, tensor, NULL, -1, out_data, data_strides);
}

lz_status lz_device_download_part(lz_device *device, const lz_tensor *tensor, const lz_sharding *sharding,
                                  int shard, void *out_data) {
  return download(device, tensor, sharding, shard, out_data, NULL);
}

lz_status lz_device_download_copy(lz_device *device, const lz_tensor *tensor, const lz_sharding *sharding,
                                  int shard, void *out_data, const int64_t *data_strides) {
  int64_t strides[LZ_MAX_RANK];
  lz_device_lock(device);
  const lz_tensor copy = lz_tensor_stage_split(tensor, sharding, strides);
  lz_status status = lz_graph_take_error(&device->recording.graph);
  lz_device_unlock(device);
  if (!status) status = download(device, &copy, sharding, shard, out_data, data_strides);
  lz_device_lock(device);
  lz_storage_destroy(copy.storage);
  lz_device_unlock(device);
  return status;
}
