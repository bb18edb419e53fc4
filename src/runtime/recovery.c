// Decides what becomes of each output of a job that has failed, in whole or at a check.
#include <stdlib.h>
#include <string.h>

#include "runtime/job.h"
#include "tensor/transfer.h"

// XLA promises every output as it launches, so only a launch that fails can say which are finished.
static bool is_finished(const lz_job *job, int output) {
  return !job->failure || (!job->is_launched && job->run.outputs[output].buffer);
}

// By the number of each check: the failure that its thread has met up to there. NULL if there is none at all.
static lz_failure **find_failed_checks(lz_job *job) {
  const lz_array *array = job->outputs[job->flags_output].array;
  const lz_type type = lz_array_buffer_type(array);
  uint8_t *flags = lz_alloc((size_t)type.count);
  lz_failure *unknown = is_finished(job, job->flags_output) ? NULL : job->failure;
  lz_status status =
      unknown ? NULL : array->backend->buffers->download(array->backend, array->shards[0], &type, flags);
  if (status) unknown = LZ_PUSH(job->failures, lz_failure_create(status, job->thread));
  lz_failure **met = NULL;
  if (unknown || memchr(flags, 1, (size_t)job->check_count))
    met = lz_alloc(((size_t)job->check_count + 1) * sizeof(lz_failure *));
  for (int i = 0; met && i < job->check_count; i++) {
    const lz_check *check = &job->checks[i];
    met[i + 1] = unknown ? unknown : met[check->previous] ? met[check->previous] : met[check->cause];
    if (met[i + 1] || !flags[i] || check->cause) continue;
    status = lz_status_create(check->code, "%s", check->message);
    if (check->op) status = lz_status_prefix(status, check->op);
    met[i + 1] = LZ_PUSH(job->failures, lz_failure_create(status, check->thread));
  }
  free(flags);
  return met;
}

// The earlier array, if it is just what the output needs and nothing else can reach it. Taking that needs no
// memory, which may be what the step ran out of.
static lz_array *find_spare(const lz_job_output *output) {
  const lz_region *place = &output->place;
  int top = output->earlier->count - 1;
  while (top > 0 && !lz_span_overlaps(output->earlier->items[top].span, place->span)) top--;
  const lz_region *old = &output->earlier->items[top];
  if (old->kind != LZ_REGION_ARRAY || !lz_span_contains(old->span, place->span) ||
      !lz_span_contains(place->span, old->span) || old->dtype != place->dtype) {
    return NULL;
  }
  lz_array *array = old->array;
  lz_shape order = lz_region_order(old), wanted = lz_region_order(place);
  bool fits = lz_shape_equal(&order, &wanted) && lz_type_equal(&array->type, &output->array->type) &&
              array->sharding == output->array->sharding &&
              lz_array_is_padded_so(array, output->array->padding) &&
              array->backend->buffers == output->array->backend->buffers;
  bool is_spare =
      array->references == 1 && array->state == LZ_ARRAY_READY && array->shards[0] && !array->give_back;
  return fits && is_spare ? array : NULL;
}

// False if the earlier value is lost.
static bool restore(const lz_job *job, const lz_job_output *output) {
  lz_array *source = find_spare(output);
  if (source) {
    lz_array_retain(source);
  } else {
    lz_status_release(lz_upload_like(&output->place, job->device, output->earlier, &source));
    if (!source) return false;
  }
  lz_backend *backend = output->array->backend;
  for (int i = 0; i < output->array->shard_count; i++) {
    backend->buffers->release(backend, output->array->shards[i]);
    output->array->shards[i] = source->shards[i];
    source->shards[i] = NULL;
  }
  lz_array_recount(source);
  lz_array_recount(output->array);
  lz_array_release(source);
  return true;
}

void lz_job_settle(lz_job *job) {
  lz_failure **met = job->check_count ? find_failed_checks(job) : NULL;
  for (int i = 0; (met || job->failure) && i < lz_job_row_count(job) * job->run.output_count; i++) {
    lz_job_output *output = &job->outputs[i];
    lz_failure *stillborn = met ? met[output->born_after] : NULL,
               *failure = met ? met[output->written_after] : NULL;
    bool is_undone = job->failure && output->earlier && !job->run.outputs[i].is_committed;
    if (is_undone || !is_finished(job, i)) {
      failure = job->failure;
      output->is_poisoned = !output->earlier || !restore(job, output);
    } else if (stillborn) {
      failure = stillborn;
      output->is_poisoned = true;
    }
    output->array->failure = lz_failure_retain(failure);
  }
  free((void *)met);
}
