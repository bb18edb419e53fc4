// The models of lazuli.h. One runs either as its StableHLO program, or by recording its calls as a step.
#include "api/models.h"

#include <stdlib.h>

#include "api/capture.h"
#include "api/tensors.h"
#include "export/folder.h"
#include "export/verify.h"

// ---- Loading ----

lz_status lz_export_read(const char *folder, lz_export_files *out_files) {
  *out_files = (lz_export_files){0};
  lz_manifest manifest = {0};
  lz_status status = lz_folder_read(folder, out_files, &manifest);
  lz_manifest_release(&manifest);
  if (status) lz_export_files_release(out_files);
  return status;
}

void lz_export_files_release(lz_export_files *files) {
  if (files) lz_folder_release(files);
}

static lz_status check_runtime(void) {
  if (lz_runtime_is_spmd()) return lz_status_create(LZ_UNIMPLEMENTED, "an export cannot run under SPMD");
  if (!lz_narrows_floats()) return NULL;
  return lz_status_create(LZ_UNIMPLEMENTED, "an export cannot run under XLA_USE_BF16 or XLA_DOWNCAST_BF16");
}

static lz_status load_calls(lz_model *model, const lz_export_files *files, int device) {
  const lz_manifest *manifest = &model->manifest;
  if (!files->calls.data)
    return lz_status_create(LZ_INVALID_ARGUMENT, "the export is dynamic, but lacks %s", manifest->calls.file);
  LZ_TRY(lz_replay_init(&model->replay, files->calls, manifest));
  model->arguments = lz_alloc((size_t)(manifest->weights.count + manifest->inputs.count) * sizeof(lz_tensor));
  for (int i = 0; i < manifest->weights.count; i++) {
    const lz_port *port = &manifest->weights.items[i].port;
    lz_tensor *weight = &model->arguments[i];
    *weight = (lz_tensor){NULL, port->dtype, port->rank, port->sizes, port->strides};
    LZ_TRY(lz_storage_create(device, port->bytes, &weight->storage));
    LZ_TRY(lz_tensor_upload(weight, manifest->weights.items[i].data, port->strides));
  }
  return NULL;
}

// For verified files.
static lz_status prepare(lz_model *model, const lz_export_files *files, int device) {
  lz_manifest_tensors *weights = &model->manifest.weights;
  if (weights->count && !model->manifest.weights_file)
    return lz_status_create(LZ_INVALID_ARGUMENT, "the export was made without its weights, and cannot run");
  LZ_TRY(lz_runtime_device(device, &model->device));
  LZ_TRY(check_runtime());
  bool has_calls = model->manifest.calls.file && files->calls.data;
  if (model->manifest.is_dynamic || (has_calls && !model->device->recording.backend->compile_is_slow))
    return load_calls(model, files, device);
  return lz_model_load_program(model, files);
}

static lz_model *new_model(void) {
  lz_model *model = lz_alloc(sizeof(lz_model));
  pthread_mutex_init(&model->mutex, NULL);
  return model;
}

static lz_status hand_over(lz_model *model, lz_status status, lz_model **out_model) {
  if (status) lz_model_release(model);
  *out_model = status ? NULL : model;
  return status;
}

lz_status lz_model_load(const char *folder, int device, lz_model **out_model) {
  lz_model *model = new_model();
  lz_export_files files = {0};
  lz_status status = lz_folder_read(folder, &files, &model->manifest);
  if (!status) status = prepare(model, &files, device);
  lz_export_files_release(&files);
  return hand_over(model, status, out_model);
}

lz_status lz_model_create(const lz_export_files *files, int device, lz_model **out_model) {
  lz_model *model = new_model();
  lz_status status = lz_manifest_parse(files->manifest, &model->manifest);
  if (!status) status = lz_export_verify(files, &model->manifest);
  if (!status) status = prepare(model, files, device);
  return hand_over(model, status, out_model);
}

void lz_model_release(lz_model *model) {
  if (!model) return;
  if (model->device && !lz_runtime_is_forked()) {
    for (int i = 0; model->weights && i < model->manifest.weights.count; i++)
      lz_array_release(model->weights[i]);
    lz_compiled_release(model->compiled);
  }
  for (int i = 0; model->arguments && i < model->manifest.weights.count; i++)
    lz_storage_release(model->arguments[i].storage);
  free(model->arguments);
  lz_replay_release(&model->replay);
  pthread_mutex_destroy(&model->mutex);
  free(model->weights);
  lz_signature_release(&model->signature);
  lz_manifest_release(&model->manifest);
  free(model);
}

static const lz_port *port_at(const lz_manifest_tensors *tensors, int index) {
  return index >= 0 && index < tensors->count ? &tensors->items[index].port : NULL;
}

const lz_port *lz_model_input(const lz_model *model, int index) {
  return port_at(&model->manifest.inputs, index);
}

const lz_port *lz_model_output(const lz_model *model, int index) {
  return port_at(&model->manifest.outputs, index);
}

// ---- Running ----

// The program was traced as if each input had its own memory.
static bool can_update(const lz_tensor *inputs, int count, int index) {
  for (int i = 0; i < count; i++) {
    if (i != index && inputs[i].storage == inputs[index].storage &&
        lz_span_overlaps(lz_tensor_span(&inputs[i]), lz_tensor_span(&inputs[index]))) {
      return false;
    }
  }
  return lz_tensor_is_disjoint(&inputs[index]);
}

static lz_status check_valid(lz_device *device, const lz_tensor *tensors, int count) {
  lz_device_lock(device);
  return lz_unlock_with(device, lz_check_tensors(device, tensors, count));
}

static lz_status check_inputs(const lz_manifest *manifest, lz_device *device, const lz_tensor *inputs,
                              int count) {
  if (count != manifest->inputs.count) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "the export takes %d inputs, but was given %d",
                            manifest->inputs.count, count);
  }
  LZ_TRY(check_valid(device, inputs, count));
  for (int i = 0; i < count; i++) {
    const lz_manifest_tensor *wanted = &manifest->inputs.items[i];
    LZ_TRY(lz_port_check(&wanted->port, "input", i, &inputs[i]));
    if (wanted->port.is_updated && !can_update(inputs, count, i)) {
      return lz_status_create(
          LZ_INVALID_ARGUMENT,
          "input %d (%s) is written to, so it must overlap neither itself nor another input", i,
          wanted->port.name);
    }
  }
  return NULL;
}

static lz_status finish_step(lz_device *device) {
  LZ_TRY(lz_device_cut_to_wait(device));
  return lz_device_wait(device->recording.device);
}

// The arguments that a run updates, each with a storage that keeps what it held before.
typedef LZ_LIST(struct backup {
  const lz_tensor *argument;
  lz_storage *earlier;
}) backups;

static lz_status back_up(const lz_model *model, backups *kept) {
  for (int i = 0; i < model->manifest.weights.count + model->manifest.inputs.count; i++) {
    if (!lz_manifest_argument(&model->manifest, i)->is_updated) continue;
    struct backup backup = {&model->arguments[i]};
    LZ_TRY(lz_storage_clone(backup.argument->storage, &backup.earlier));
    LZ_PUSH(*kept, backup);
  }
  return NULL;
}

static void end_backups(const lz_model *model, backups *kept, bool restores) {
  for (; kept->count; kept->count--) {
    struct backup backup = kept->items[kept->count - 1];
    lz_tensor earlier = *backup.argument;
    earlier.storage = backup.earlier;
    if (restores) lz_status_release(lz_replay_copy(&model->replay, backup.argument, earlier));
    lz_storage_release(backup.earlier);
  }
}

static lz_status run_step(lz_model *model, lz_generator *generator, lz_outputs *outputs) {
  lz_device *device = model->device;
  lz_device_lock(device);
  int64_t checks_before = device->recording.checks_before;
  lz_device_unlock(device);
  backups kept = {0};
  lz_status status = back_up(model, &kept);
  if (!status)
    status = lz_replay_record(&model->replay, device->recording.device, model->arguments, generator, outputs);
  // Only without its backup can a cache be updated in place.
  if (!status && kept.count && lz_device_pass_checks(device, checks_before))
    end_backups(model, &kept, /*restores=*/false);
  // Also after a failure, or the checks that were recorded would fail a later step.
  lz_status ended = finish_step(device);
  end_backups(model, &kept, /*restores=*/status || ended);
  free(kept.items);
  if (status) lz_status_release(ended);
  return status ? status : ended;
}

// The device's earlier work is done first, so that an error that the run returns is its own.
static lz_status run_calls(lz_model *model, const lz_tensor *inputs, lz_generator *generator,
                           lz_outputs *outputs) {
  LZ_TRY(finish_step(model->device));
  pthread_mutex_lock(&model->mutex);
  for (int i = 0; i < model->manifest.inputs.count; i++)
    model->arguments[model->manifest.weights.count + i] = inputs[i];
  lz_grouping grouping = lz_thread_grouping();
  lz_thread_set_grouping(LZ_GROUPED);
  lz_status status = run_step(model, generator, outputs);
  lz_thread_set_grouping(grouping);
  pthread_mutex_unlock(&model->mutex);
  return status;
}

lz_status lz_model_run(lz_model *model, const lz_tensor *inputs, int count, lz_generator *generator,
                       lz_outputs *out_outputs) {
  out_outputs->count = 0;
  lz_device *device = NULL;
  LZ_TRY(lz_runtime_device(model->device->recording.device, &device));  // Fails in a forked child.
  LZ_TRY(check_runtime());
  if (model->manifest.draw_count && !generator)
    return lz_status_create(LZ_INVALID_ARGUMENT, "the export draws random numbers, so it needs a generator");
  LZ_TRY(check_inputs(&model->manifest, device, inputs, count));
  lz_status status = model->compiled ? lz_model_run_program(model, inputs, generator, out_outputs)
                                     : run_calls(model, inputs, generator, out_outputs);
  while (status && out_outputs->count) lz_storage_release(out_outputs->items[--out_outputs->count].storage);
  return status;
}

// ---- In a capture ----

static lz_status check_arguments(const lz_manifest *manifest, const lz_tensor *arguments, int count) {
  int weight_count = manifest->weights.count;
  if (!lz_capture_generator() || !manifest->calls.file || count < weight_count)
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "this needs a capture, an export with calls, and its weights");
  LZ_TRY(check_valid(lz_capture_device(), arguments, weight_count));
  for (int i = 0; i < weight_count; i++)
    LZ_TRY(lz_port_check(&manifest->weights.items[i].port, "weight", i, &arguments[i]));
  return check_inputs(manifest, lz_capture_device(), arguments + weight_count, count - weight_count);
}

lz_status lz_capture_record_calls(const lz_export_files *files, int device, const lz_tensor *arguments,
                                  int count, lz_outputs *out_outputs) {
  out_outputs->count = 0;
  lz_manifest manifest = {0};
  lz_replay replay = {0};
  lz_status status = lz_manifest_parse(files->manifest, &manifest);
  if (!status) status = check_arguments(&manifest, arguments, count);
  if (!status) status = lz_replay_init(&replay, files->calls, &manifest);
  if (!status) status = lz_replay_record(&replay, device, arguments, lz_capture_generator(), out_outputs);
  lz_replay_release(&replay);
  lz_manifest_release(&manifest);
  return status;
}
