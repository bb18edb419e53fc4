// A model as its StableHLO program. A run is no part of a step: it ends the step, and runs by itself.
#include <stdlib.h>
#include <string.h>

#include "api/models.h"
#include "api/tensors.h"
#include "backends/xla/backend.h"
#include "base/metrics.h"
#include "export/verify.h"

// ---- Loading ----

static lz_status check_tpu_program(const lz_manifest *manifest, const lz_export_files *files) {
  if (manifest->tpu_refusal)
    return lz_status_create(LZ_UNIMPLEMENTED, "the export cannot run on a TPU: %s", manifest->tpu_refusal);
  if (!manifest->tpu_program.file || files->tpu_program.data) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "the export lacks its program for a TPU, %s",
                          manifest->tpu_program.file);
}

static lz_status compile(lz_model *model, const lz_export_files *files, lz_backend *backend) {
  bool is_tpu = lz_client_is_tpu(lz_xla_client(backend)), has_form = model->manifest.tpu_program.file != NULL;
  if (is_tpu) LZ_TRY(check_tpu_program(&model->manifest, files));
  lz_bytes program = is_tpu && has_form ? files->tpu_program : files->program;
  int64_t start_ns = lz_now_ns();
  char *text = memcpy(lz_alloc(program.size + 1), program.data, program.size);
  lz_prepared prepared = {0};
  lz_status status = lz_xla_prepare_text(backend, text, model->signature.arguments.count, &prepared);
  model->compiled = lz_cache_adopt(model->device->cache, backend, prepared);
  free(text);
  if (!status) lz_metric_add_time_since("CompileTime", start_ns);
  return lz_status_prefix(status,
                          is_tpu && !has_form
                              ? "the export did not compile, and has no form for a TPU until it is made again"
                              : "the export did not compile");
}

lz_status lz_model_load_program(lz_model *model, const lz_export_files *files) {
  const lz_manifest_tensors *weights = &model->manifest.weights;
  lz_backend *backend = NULL;
  LZ_TRY(lz_runtime_xla(&backend));
  model->signature = lz_manifest_signature(&model->manifest);
  LZ_TRY(compile(model, files, backend));
  model->weights = lz_alloc((size_t)weights->count * sizeof(lz_array *));
  for (int i = 0; i < weights->count; i++) {
    LZ_TRY(lz_array_upload(backend, model->device->recording.device, &weights->items[i].type,
                           weights->items[i].data, &model->weights[i]));
  }
  return NULL;
}

// ---- Running ----

typedef struct run {
  lz_model *model;
  const lz_tensor *inputs;
  lz_generator stream;  // Where its draws start.
  lz_storage **staged;  // By input, unless that has no elements.
  lz_job *job;
} run;

static lz_status compute_inputs(run *self, lz_generator *generator) {
  const lz_manifest *manifest = &self->model->manifest;
  lz_device *device = self->model->device;
  lz_device_lock(device);
  lz_status status = lz_check_tensors(device, self->inputs, manifest->inputs.count);
  for (int i = 0; i < manifest->inputs.count && !status; i++) {
    if (manifest->inputs.items[i].type.count) self->staged[i] = lz_tensor_stage(&self->inputs[i]);
  }
  if (!status && manifest->draw_count) {
    self->stream = *generator;
    generator->offset += manifest->draw_count;
  }
  LZ_TRY(lz_unlock_with(device, status));
  LZ_TRY(lz_device_cut(device));
  return lz_device_wait(device->recording.device);
}

static lz_status set_input(run *self, int input, int place) {
  const lz_model *model = self->model;
  if (self->staged[input]) {
    LZ_TRY(lz_array_tell(self->staged[input]->base.array));
    lz_job_set_array(self->job, place, self->staged[input]->base.array);
    return NULL;
  }
  lz_array *empty = NULL;
  LZ_TRY(lz_array_upload(model->compiled->backend, self->job->device,
                         &model->signature.arguments.items[place], "", &empty));
  lz_job_set_array(self->job, place, empty);
  lz_array_release(empty);
  return NULL;
}

static lz_status create_job(run *self) {
  const lz_model *model = self->model;
  const lz_manifest *manifest = &model->manifest;
  const lz_signature *signature = &model->signature;
  model->compiled->references++;
  lz_job *job = self->job =
      lz_job_create(model->compiled, model->device->recording.device, &(lz_device_assignment){0},
                    signature->arguments.count, signature->results.count);
  for (int i = 0; i < signature->results.count; i++) lz_job_promise(job, i, &signature->results.items[i]);
  int place = 0;
  for (; place < manifest->weights.count; place++) lz_job_set_array(job, place, model->weights[place]);
  for (int i = 0; i < manifest->inputs.count; i++) LZ_TRY(set_input(self, i, place++));
  if (manifest->draw_count) {
    lz_job_set_number(job, place, LZ_U64, (lz_bits){{self->stream.seed}});
    lz_job_set_number(job, place + 1, LZ_U64, (lz_bits){{self->stream.offset}});
  }
  job->flags_output = signature->results.count - 1;
  job->check_count = manifest->checks.count;
  job->checks = lz_alloc((size_t)job->check_count * sizeof(lz_check));
  for (int i = 0; i < job->check_count; i++) {
    const lz_manifest_check *check = &manifest->checks.items[i];
    job->checks[i] = (lz_check){.message = check->message, .code = check->code, .previous = i};
  }
  return NULL;
}

// Under the device's lock.
static void write_result(const run *self, int place, const lz_tensor *tensor) {
  lz_array *array = self->job->outputs[place].array;
  if (array->type.count && lz_tensor_is_contiguous(tensor) && !tensor->conjugated && !tensor->negated) {
    lz_tensor_write_array(tensor, array);
  } else if (array->type.count) {
    lz_tensor_write(tensor, lz_graph_input(&self->model->device->recording.graph, array));
  }
}

static lz_status publish(run *self, lz_outputs *outputs) {
  lz_model *model = self->model;
  const lz_manifest *manifest = &model->manifest;
  lz_device_lock(model->device);
  // Another thread may have shrunk a storage meanwhile.
  lz_status status = lz_check_tensors(model->device, self->inputs, manifest->inputs.count);
  if (status) return lz_unlock_with(model->device, status);
  int place = 0;
  for (; place < manifest->outputs.count; place++) {
    const lz_port *port = lz_model_output(model, place);
    lz_output output = {lz_storage_new(&model->device->recording, port->bytes), port->dtype, port->rank,
                        port->bytes};
    memcpy(output.sizes, port->sizes, sizeof(output.sizes));
    memcpy(output.strides, port->strides, sizeof(output.strides));
    LZ_PUSH(*outputs, output);
    lz_tensor tensor = lz_output_tensor(&output);
    write_result(self, place, &tensor);
  }
  for (int i = 0; i < manifest->weights.count; i++) {
    if (!manifest->weights.items[i].port.is_updated) continue;
    lz_array_release(model->weights[i]);
    model->weights[i] = lz_array_retain(self->job->outputs[place++].array);
  }
  for (int i = 0; i < manifest->inputs.count; i++) {
    if (manifest->inputs.items[i].port.is_updated) write_result(self, place++, &self->inputs[i]);
  }
  return lz_unlock_with(model->device, NULL);
}

lz_status lz_model_run_program(lz_model *model, const lz_tensor *inputs, lz_generator *generator,
                               lz_outputs *out_outputs) {
  int count = model->manifest.inputs.count;
  run self = {model, inputs, .staged = lz_alloc((size_t)count * sizeof(lz_storage *))};
  lz_status status = compute_inputs(&self, generator);
  pthread_mutex_lock(&model->mutex);
  if (!status) status = create_job(&self);
  if (!status) status = lz_job_run(self.job);
  if (!status) status = publish(&self, out_outputs);
  pthread_mutex_unlock(&model->mutex);
  lz_job_release(self.job);
  for (int i = 0; i < count; i++) lz_storage_release(self.staged[i]);
  free((void *)self.staged);
  return status;
}
