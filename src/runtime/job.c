#include "runtime/job.h"

#include <stdlib.h>
#include <string.h>

#include "base/usage.h"
#include "tensor/transfer.h"
#include "tensor/undo.h"

lz_job *lz_job_create(lz_compiled *compiled, int device, const lz_device_assignment *assignment,
                      int input_count, int output_count) {
  size_t width = (size_t)lz_assignment_local_count(assignment);
  bool is_replicated = assignment->count && !assignment->is_partitioned;
  size_t rows = is_replicated ? width : 1, inputs = (size_t)input_count, outputs = (size_t)output_count;
  lz_job *job =
      lz_alloc(sizeof(lz_job) + width * (inputs * sizeof(lz_argument) + outputs * sizeof(lz_outcome)) +
               rows * (inputs * sizeof(lz_array *) + outputs * sizeof(lz_job_output)));
  job->compiled = compiled;
  job->device = device;
  job->is_replicated = is_replicated;
  job->run = (lz_run){.executable = compiled->prepared.executable,
                      .device = assignment->count ? 0 : device,
                      .width = (int)width,
                      .input_count = input_count,
                      .output_count = output_count,
                      .inputs = (lz_argument *)(job + 1)};
  job->run.outputs = (lz_outcome *)(job->run.inputs + width * inputs);
  job->inputs = (lz_array **)(job->run.outputs + width * outputs);
  job->outputs = (lz_job_output *)(job->inputs + rows * inputs);
  if (compiled->run_count++) lz_counter_add("CachedCompile", 1);
  return job;
}

void lz_job_set_array(lz_job *job, int input, lz_array *array) {
  job->inputs[input] = lz_array_retain(array);
  if (array->state == LZ_ARRAY_POISONED && array->failure->is_told) job->reads_known_failure = true;
}

void lz_job_set_padding(lz_job *job, int input, const lz_array_padding *padding) {
  if (!padding) return;
  if (!job->paddings) job->paddings = lz_alloc((size_t)job->run.input_count * sizeof(lz_array_padding *));
  job->paddings[input] = memcpy(lz_alloc(sizeof(*padding)), padding, sizeof(*padding));
}

void lz_job_set_number(lz_job *job, int input, lz_dtype dtype, lz_bits bits) {
  for (int shard = 0; shard < job->run.width; shard++)
    job->run.inputs[shard * job->run.input_count + input] = (lz_argument){.dtype = dtype, .bits = bits};
}

void lz_job_promise(lz_job *job, int output, const lz_type *type) {
  const lz_compiled *compiled = job->compiled;
  lz_array *array = job->outputs[output].array = lz_array_create(compiled->backend, type);
  array->device = job->device;
  if (compiled->prepared.shardings) array->sharding = compiled->prepared.shardings[output];
}

static void release_inputs(lz_job *job, bool also_borrowed) {
  for (int i = 0; i < lz_job_row_count(job) * job->run.input_count; i++) {
    if (!job->inputs[i] || (job->inputs[i]->give_back && !also_borrowed)) continue;
    lz_array_release(job->inputs[i]);
    job->inputs[i] = NULL;
  }
}

void lz_job_release(lz_job *job) {
  if (!job) return;
  release_inputs(job, /*also_borrowed=*/true);
  for (int i = 0; i < lz_job_row_count(job) * job->run.output_count; i++)
    lz_array_release(job->outputs[i].array);
  for (int i = 0; i < job->earlier_count; i++) lz_undo_release(&job->earlier[i]);
  for (int i = 0; i < job->failures.count; i++) lz_failure_release(job->failures.items[i]);
  lz_compiled_release(job->compiled);
  for (int i = 0; job->paddings && i < job->run.input_count; i++) free(job->paddings[i]);
  free((void *)job->paddings);
  free((void *)job->failures.items);
  free(job->earlier);
  free(job->checks);
  free(job);
}

// ---- Running ----

static void fail(lz_job *job, lz_status status) {
  if (job->failure) {
    lz_status_release(status);
  } else if (status) {
    status = lz_compiled_report(job->compiled, status);
    job->failure = lz_failure_create(lz_status_prefix(status, "a step failed, and was undone"), job->thread);
    LZ_PUSH(job->failures, job->failure);
  }
}

// One cause is raised once, unless the user has gone on since and must learn that this job is lost too.
static void fail_for_input(lz_job *job, const lz_array *array) {
  if (job->failure) return;
  if (array->state != LZ_ARRAY_POISONED) {
    fail(job, lz_status_create(LZ_INTERNAL, "it reads a result of an earlier step that failed"));
  } else if (job->reads_known_failure) {
    fail(job, lz_status_prefix(lz_status_copy(array->failure->status),
                               "it reads a result of an earlier step that failed"));
  } else {
    job->failure = LZ_PUSH(job->failures, lz_failure_retain(array->failure));
  }
}

// The place in its array of argument or outcome `at`.
typedef struct slot {
  int index, shard;
} slot;

static slot slot_of(const lz_job *job, int at, int count) {
  return job->is_replicated || at < count ? (slot){at, 0} : (slot){at % count, at / count};
}

// What a step has computed, many steps may read, as they do an encoder's states. An upload is a batch, of
// which the user may hold a whole dataset.
static lz_status fit_padding(lz_job *job, int input) {
  lz_array *array = job->inputs[input], *fitted = NULL;
  const lz_array_padding *padding = job->paddings ? job->paddings[input] : NULL;
  if (lz_array_is_padded_so(array, padding)) return NULL;
  LZ_TRY(lz_array_repad(array, job->device, padding, /*keeps_copy=*/!array->is_uploaded, &fitted));
  job->inputs[input] = fitted;
  lz_array_release(array);
  return NULL;
}

static lz_status bind_inputs(lz_job *job) {
  lz_backend *backend = job->compiled->backend;
  for (int at = 0; at < job->run.width * job->run.input_count; at++) {
    slot from = slot_of(job, at, job->run.input_count);
    lz_array *array = job->inputs[from.index];
    if (!array) continue;
    job->run.inputs[at].is_missing = array->state == LZ_ARRAY_POISONED || !array->shards[0];
    if (job->run.inputs[at].is_missing) {
      fail_for_input(job, array);
      continue;
    }
    LZ_TRY(fit_padding(job, from.index));
    array = job->inputs[from.index];
    job->run.inputs[at].is_last_use =
        array->references == 1 && array->backend == backend && !array->give_back;
    LZ_TRY(lz_array_for(array, backend, job->device, &array));
    if (!array->shards[from.shard]) {
      LZ_TRY(backend->buffers->copy_to(backend, array->shards[0], from.shard, &array->shards[from.shard]));
      lz_array_recount(array);
    }
    job->run.inputs[at].buffer = array->shards[from.shard];
  }
  return NULL;
}

// While the inputs are still held.
static void count_memory(const lz_job *job) {
  const lz_backend *backend = job->compiled->backend;
  const int rows = lz_job_row_count(job);
  for (int i = 0; i < rows * job->run.output_count; i++) lz_array_recount(job->outputs[i].array);
  if (!job->is_launched) return;
  lz_usage_note_run(job->device, job->compiled->prepared.scratch_bytes * (job->run.width / rows),
                    backend->buffers->kept_bytes ? backend->buffers->kept_bytes() : 0);
}

void lz_job_launch(lz_job *job) {
  lz_backend *backend = job->compiled->backend;
  lz_run *run = &job->run;
  job->launched_ns = lz_now_ns();
  lz_status status = job->veto ? job->veto : bind_inputs(job);
  if (!status) status = backend->launch(backend, run);
  job->is_launched = !status;
  fail(job, status);
  for (int at = 0; at < run->width * run->input_count; at++) {
    if (!run->inputs[at].is_consumed) continue;
    slot from = slot_of(job, at, run->input_count);
    lz_array *array = job->inputs[from.index];
    if (array->backend->buffers != backend->buffers) array = array->foreign_copy;
    array->shards[from.shard] = NULL;
    lz_array_recount(array);
  }
  for (int at = 0; at < run->width * run->output_count; at++) {
    slot to = slot_of(job, at, run->output_count);
    job->outputs[to.index].array->shards[to.shard] = run->outputs[at].buffer;
  }
  count_memory(job);
  // A backend holds what it still needs of its own buffers.
  release_inputs(job, /*also_borrowed=*/false);
}

void lz_job_wait(lz_job *job) {
  const lz_compiled *compiled = job->compiled;
  if (job->is_launched) fail(job, compiled->backend->finish(compiled->backend, &job->run));
  lz_metric_add_time_since(job->is_replicated ? "CollectiveTime" : "ExecuteTime", job->launched_ns);
  if (compiled->explanation)
    lz_cache_observer(compiled->cache)->ran(compiled->explanation, job->device, job->launched_ns);
}

void lz_job_publish(lz_job *job) {
  for (int i = 0; i < lz_job_row_count(job) * job->run.output_count; i++) {
    lz_array *array = job->outputs[i].array;
    array->state = job->outputs[i].is_poisoned ? LZ_ARRAY_POISONED : LZ_ARRAY_READY;
  }
}

lz_status lz_job_run(lz_job *job) {
  lz_job_launch(job);
  lz_job_wait(job);
  lz_job_settle(job);
  lz_job_publish(job);
  return job->failures.count ? lz_failure_tell(job->failures.items[0]) : NULL;
}
