#include "runtime/step.h"

#include <stdlib.h>
#include <string.h>

#include "padding/pad.h"
#include "tensor/preferred_sharding.h"
#include "tensor/undo.h"

// Visits each pending region of the step's storages.
typedef struct walk {
  lz_storage *const *storages;
  int count, at, next;
  lz_storage *storage;
  lz_region *region;
} walk;

static walk walk_over(const lz_recording *recording, lz_storage *const *only) {
  return *only ? (walk){only, 1} : (walk){recording->storages.items, recording->storages.count};
}

static bool advance(walk *self) {
  for (; self->at < self->count; self->at++, self->next = 0) {
    self->storage = self->storages[self->at];
    while (self->next < lz_storage_region_count(self->storage)) {
      self->region = lz_storage_region(self->storage, self->next++);
      if (self->region->kind == LZ_REGION_PENDING) return true;
    }
  }
  return false;
}

// An update may be undone, so it cannot share its array with a copy that has another past.
static void separate_updates(lz_recording *recording, lz_storage *only) {
  lz_graph *graph = &recording->graph;
  bool *is_taken = lz_alloc((size_t)graph->value_count);
  for (walk each = walk_over(recording, &only); advance(&each);) {
    if (!each.storage->earlier.count) is_taken[each.region->value->id] = true;
  }
  for (walk each = walk_over(recording, &only); advance(&each);) {
    lz_value value = each.region->value;
    if (!each.storage->earlier.count) continue;
    if (is_taken[value->id])
      each.region->value =
          lz_graph_add(graph, &(lz_node_spec){LZ_RESHAPE, &value, 1, LZ_DECLARE(*value->type)});
    is_taken[value->id] = true;
  }
  free(is_taken);
}

lz_value lz_step_plan(lz_plan *plan, lz_recording *recording, lz_storage *only, lz_numerics numerics) {
  lz_value flags = lz_error_flags(&recording->graph);
  separate_updates(recording, only);
  lz_plan_begin(plan, &recording->graph, numerics);
  if (flags) lz_plan_want(plan, flags);
  if (flags) lz_plan_pin(plan, flags, NULL);  // Whole, since each process reads one device's.
  for (walk each = walk_over(recording, &only); advance(&each);) {
    lz_plan_want(plan, each.region->value);
    const lz_sharding *sharding = NULL;
    if (each.storage->preferred && each.region == &each.storage->base &&
        lz_storage_preferred_sharding(each.storage, &sharding)) {
      lz_plan_pin(plan, each.region->value, sharding);
    }
  }
  lz_plan_finish(plan, /*may_donate=*/!only);
  return flags;
}

void lz_step_preview(lz_plan *plan, const lz_recording *recording, lz_numerics numerics) {
  lz_storage *all = NULL;
  lz_plan_begin(plan, &recording->graph, numerics);
  for (walk each = walk_over(recording, &all); advance(&each);) lz_plan_want(plan, each.region->value);
  lz_plan_finish(plan, /*may_donate=*/false);
}

// For a value of the recording.
static int output_of(const lz_plan *plan, lz_value value) {
  if (!plan->exact) return lz_plan_output_of(plan, value);
  return lz_plan_output_of(plan, plan->padded->outputs.items[lz_plan_output_of(plan->exact, value)]);
}

static void describe_padding(const lz_plan *plan, lz_job *job) {
  const lz_padded_graph *padded = plan->padded;
  for (int i = 0; i < plan->parameters.count; i++) {
    const lz_node *node = plan->parameters.items[i];
    if (node->prim == LZ_INPUT) lz_job_set_padding(job, i, padded->input_paddings.items[node->results->id]);
  }
  for (int i = 0; i < plan->outputs.count; i++) {
    lz_value exact = plan->exact->outputs.items[i].value;
    lz_array_set_padding(job->outputs[output_of(plan, exact)].array, &exact->type->shape,
                         padded->output_paddings.items[i]);
  }
}

static lz_job *create_job(const lz_plan *plan, int device, lz_value flags, lz_compiled *compiled) {
  lz_job *job =
      lz_job_create(compiled, device, &plan->assignment, plan->parameters.count, plan->outputs.count);
  for (int i = 0; i < plan->parameters.count; i++) {
    const lz_node *node = plan->parameters.items[i];
    if (node->prim == LZ_INPUT) {
      lz_job_set_array(job, i, node->bound.array);
    } else {
      lz_job_set_number(job, i, lz_dtype_of(node->results), node->bound.bits);
    }
  }
  for (int i = 0; i < plan->outputs.count; i++) lz_job_promise(job, i, plan->outputs.items[i].value->type);
  if (plan->exact) describe_padding(plan, job);
  if (flags) {
    const lz_graph *recorded = lz_graph_of(flags);
    size_t bytes = (size_t)recorded->checks.count * sizeof(lz_check);
    job->flags_output = output_of(plan, flags);
    job->check_count = recorded->checks.count;
    job->checks = memcpy(lz_alloc(bytes), recorded->checks.items, bytes);
  }
  return job;
}

bool lz_step_checks_pass(const lz_plan *plan, int device, lz_compiled *compiled) {
  lz_job *job = create_job(plan, device, NULL, compiled);
  lz_status status = lz_job_run(job);
  const lz_array *flags = job->outputs->array;
  bool pass = !status && !memchr(flags->backend->buffers->host_data(flags->backend, flags->shards[0]), 1,
                                 (size_t)flags->type.count);
  lz_status_release(status);
  lz_job_release(job);
  return pass;
}

lz_job *lz_step_commit(const lz_plan *plan, lz_recording *recording, lz_storage *only, lz_value flags,
                       lz_compiled *compiled) {
  lz_job *job = create_job(plan, recording->device, flags, compiled);
  walk each = walk_over(recording, &only);
  job->earlier = lz_alloc((size_t)each.count * sizeof(lz_region_list));
  job->earlier_count = each.count;
  while (advance(&each)) {
    lz_storage *storage = each.storage;
    lz_job_output *output = &job->outputs[output_of(plan, each.region->value)];
    int born_after = lz_undo_check_number(recording, storage->born_after);
    // Of several tensors with one value, the oldest says whether it was computed in time.
    if (output->array->owners == 0 || born_after < output->born_after) {
      output->born_after = (int)lz_min64(born_after, job->check_count);
      output->written_after =
          (int)lz_min64(lz_undo_check_number(recording, storage->written_after), job->check_count);
    }
    lz_region_settle(each.region, output->array);
    if (storage->earlier.count) job->earlier[each.at] = storage->earlier;
    storage->earlier = (lz_region_list){0};
    if (job->earlier[each.at].count && !each.region->crop) {
      output->earlier = &job->earlier[each.at];
      output->place = *each.region;
    }
  }
  lz_recording_drop_checks(recording);
  return job;
}
