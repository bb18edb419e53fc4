#include "runtime/job.h"

#include <stdlib.h>
#include <string.h>

#include "base/metrics.h"

lz_job *lz_job_create(const lz_plan *plan, lz_value verdict, lz_compiled *compiled, lz_client *client) {
  int width = plan->assignment.count ? plan->assignment.count : 1;
  lz_job *job = lz_alloc(sizeof(lz_job) + (size_t)width * sizeof(lz_event *));
  job->width = width;
  job->compiled = compiled;
  job->input_count = plan->parameters.count;
  job->inputs = lz_alloc((size_t)job->input_count * sizeof(lz_job_input));
  for (int i = 0; i < job->input_count; i++) {
    const lz_node *node = plan->parameters.items[i];
    job->inputs[i] = node->prim == LZ_INPUT
                         ? (lz_job_input){lz_array_retain(node->bound.array)}
                         : (lz_job_input){NULL, lz_dtype_of(node->results), node->bound.bits};
  }
  job->output_count = plan->outputs.count;
  job->outputs = lz_alloc((size_t)job->output_count * sizeof(lz_array *));
  for (int i = 0; i < job->output_count; i++) {
    job->outputs[i] =
        lz_array_create(client, plan->outputs.items[i].value->type, lz_client_device_count(client));
    if (compiled->shardings) job->outputs[i]->sharding = compiled->shardings[i];
  }
  if (verdict) {
    job->verdict_output = lz_plan_output_of(plan, verdict);
    job->check_count = plan->graph->checks.count;
    job->checks = lz_alloc((size_t)job->check_count * sizeof(lz_check));
    memcpy(job->checks, plan->graph->checks.items, (size_t)job->check_count * sizeof(lz_check));
  }
  return job;
}

void lz_job_release(lz_job *job) {
  for (int i = 0; i < job->input_count; i++) lz_array_release(job->inputs[i].array);
  for (int i = 0; i < job->output_count; i++) lz_array_release(job->outputs[i]);
  lz_compiled_release(job->compiled);
  lz_status_release(job->error);
  free(job->inputs);
  free(job->outputs);
  free(job->checks);
  free(job);
}

// A buffer that loses its slot may be an earlier input of the same launch, so the caller releases it later.
static lz_status find_scalar(lz_scalar_buffers *scalars, lz_client *client, int device,
                             const lz_job_input *input, lz_buffer **out_buffer, lz_buffer **out_evicted) {
  uint64_t hash = lz_hash64_add(lz_hash64_add(input->dtype, input->bits.words[0]), input->bits.words[1]);
  struct lz_scalar_buffer *slot = &scalars->slots[hash % LZ_COUNT_OF(scalars->slots)];
  if (!slot->buffer || slot->dtype != input->dtype ||
      memcmp(&slot->bits, &input->bits, sizeof(lz_bits)) != 0) {
    lz_buffer *buffer = NULL;
    LZ_TRY(lz_buffer_upload(client, device, &(lz_type){input->dtype, 1}, &input->bits, &buffer));
    *out_evicted = slot->buffer;
    *slot = (struct lz_scalar_buffer){input->dtype, input->bits, buffer};
  }
  *out_buffer = slot->buffer;
  return NULL;
}

static lz_status find_shard(lz_array *array, int shard, lz_buffer **out_buffer) {
  if (array->state == LZ_ARRAY_POISONED || !array->shards[0]) {
    return lz_status_create(array->error ? lz_status_code(array->error) : LZ_INTERNAL,
                            "it reads a result of an earlier step that failed");
  }
  if (!array->shards[shard])
    LZ_TRY(lz_buffer_copy_to(array->client, array->shards[0], shard, &array->shards[shard]));
  *out_buffer = array->shards[shard];
  return NULL;
}

// Each list has a row for each device.
static lz_status launch(lz_job *job, lz_client *client, lz_scalar_buffers *scalars, lz_buffer **inputs,
                        lz_buffer **evicted, lz_buffer **outputs) {
  for (int shard = 0, at = 0; shard < job->width; shard++) {
    for (int i = 0; i < job->input_count; i++, at++) {
      const lz_job_input *input = &job->inputs[i];
      LZ_TRY(input->array ? find_shard(input->array, shard, &inputs[at])
                          : find_scalar(&scalars[shard], client, job->device + shard, input, &inputs[at],
                                        &evicted[at]));
    }
  }
  lz_executable *executable = job->compiled->executable;
  LZ_TRY(job->width == 1 ? lz_executable_launch(client, executable, job->device, inputs, job->input_count,
                                                outputs, job->done)
                         : lz_executable_launch_all(client, executable, job->width, inputs, job->input_count,
                                                    outputs, job->output_count, job->done));
  for (int shard = 0; shard < job->width; shard++) {
    for (int i = 0; i < job->output_count; i++) job->outputs[i]->shards[shard] = *outputs++;
  }
  return NULL;
}

void lz_job_launch(lz_job *job, lz_client *client, int device, lz_scalar_buffers *scalars) {
  job->launched_ns = lz_now_ns();
  job->device = device;
  int input_total = job->width * job->input_count, output_total = job->width * job->output_count;
  lz_buffer **inputs = lz_alloc((2 * (size_t)input_total + (size_t)output_total) * sizeof(lz_buffer *));
  lz_buffer **evicted = inputs + input_total;
  job->error = launch(job, client, scalars, inputs, evicted, evicted + input_total);
  // XLA holds what it still needs.
  for (int i = 0; i < input_total; i++) lz_buffer_release(client, evicted[i]);
  int borrowed_count = 0;
  for (int i = 0; i < job->input_count; i++) {
    lz_array *array = job->inputs[i].array;
    if (array && array->give_back) {
      job->inputs[borrowed_count++].array = array;
    } else {
      lz_array_release(array);
    }
  }
  job->input_count = borrowed_count;
  free(inputs);
}

static lz_status read_verdict(const lz_job *job, lz_client *client) {
  const lz_array *verdict = job->outputs[job->verdict_output];
  int32_t failed = 0;
  LZ_TRY(lz_buffer_download(client, verdict->shards[0], &verdict->type, &failed));
  if (failed < 1 || failed > job->check_count) return NULL;
  const lz_check *check = &job->checks[failed - 1];
  return lz_status_create(check->code, "%s: %s", check->op, check->message);
}

lz_status lz_job_finish(lz_job *job, lz_client *client) {
  if (!job->error) job->error = lz_events_consume(client, job->done, job->width);
  job->error = lz_status_prefix(job->error, "a step failed, and its results are lost");
  lz_metric_add_time_since("ExecuteTime", job->launched_ns);
  lz_explanation_add_run(job->compiled->explanation, job->device, job->launched_ns);
  if (job->error) return lz_status_copy(job->error);
  return job->check_count ? read_verdict(job, client) : NULL;
}

void lz_job_publish(lz_job *job) {
  for (int i = 0; i < job->output_count; i++) {
    job->outputs[i]->error = lz_status_copy(job->error);
    job->outputs[i]->state = job->error ? LZ_ARRAY_POISONED : LZ_ARRAY_READY;
  }
}
