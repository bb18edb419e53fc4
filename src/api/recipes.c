// The draft and recipe functions of lazuli.h. A draft is recorded on a device of its own, which runs nothing.
#include "api/recipes.h"

#include "api/tensors.h"
#include "base/hash.h"
#include "export/print.h"
#include "step/recipe.h"

static lz_device drafting = {.is_draft = true, .mutex = PTHREAD_MUTEX_INITIALIZER};
static lz_draft draft = {&drafting.recording};
static atomic_flag is_taken = ATOMIC_FLAG_INIT;
static _Thread_local bool is_drafting;

lz_device *lz_draft_device(void) { return &drafting; }

lz_generator *lz_draft_generator(void) { return is_drafting ? &draft.generator : NULL; }

lz_status lz_draft_begin(int device) {
  lz_device *real = NULL;
  LZ_TRY(lz_runtime_device(device, &real));
  if (atomic_flag_test_and_set(&is_taken))
    return lz_status_create(LZ_UNAVAILABLE, "another draft is being recorded");
  lz_device_lock(&drafting);
  if (!drafting.client) lz_graph_init(&drafting.recording.graph);
  drafting.client = real->client;
  drafting.recording.device = device;
  drafting.recording.is_partitioned = real->recording.is_partitioned;
  lz_device_unlock(&drafting);
  is_drafting = true;
  return NULL;
}

lz_status lz_draft_begin_export(int device) {
  LZ_TRY(lz_draft_begin(device));
  if (lz_narrows_floats()) {
    lz_draft_end();
    return lz_status_create(LZ_UNIMPLEMENTED,
                            "a model cannot be exported under XLA_USE_BF16 or XLA_DOWNCAST_BF16");
  }
  lz_device_lock(&drafting);
  lz_motion_forget(&drafting.recording.motion);
  drafting.recording.is_partitioned = false;
  lz_device_unlock(&drafting);
  return NULL;
}

void lz_draft_end(void) {
  if (!is_drafting) return;
  lz_device_lock(&drafting);
  lz_draft_clear(&draft);
  lz_device_unlock(&drafting);
  is_drafting = false;
  atomic_flag_clear(&is_taken);
}

// Takes the lock, also if it fails.
static lz_status lock_draft(const lz_tensor *tensors, int count) {
  lz_device_lock(&drafting);
  if (!is_drafting) return lz_status_create(LZ_INVALID_ARGUMENT, "this thread has begun no draft");
  return lz_check_tensors(&drafting, tensors, count);
}

lz_status lz_draft_declare_inputs(const lz_tensor *inputs, int count) {
  lz_status status = lock_draft(inputs, count);
  for (int i = 0; i < count && !status; i++) status = lz_draft_add_input(&draft, drafting.client, &inputs[i]);
  lz_device_unlock(&drafting);
  return status;
}

lz_status lz_recipe_create(const lz_tensor *outputs, int count, lz_recipe **out_recipe) {
  lz_status status = lock_draft(outputs, count);
  if (!status) status = lz_draft_to_recipe(&draft, outputs, count, out_recipe);
  lz_device_unlock(&drafting);
  return status;
}

static lz_status check_declared(const lz_tensor *inputs, int count) {
  bool are_declared = count == draft.inputs.count;
  for (int i = 0; i < count && are_declared; i++) {
    lz_type type = lz_type_make(inputs[i].dtype, lz_tensor_shape(&inputs[i]));
    are_declared = lz_type_equal(&type, &draft.inputs.items[i]->type);
  }
  return are_declared
             ? NULL
             : lz_status_create(LZ_INVALID_ARGUMENT, "an export's inputs must keep their declared shapes");
}

lz_status lz_draft_export(const lz_tensor *inputs, int input_count, const lz_tensor *outputs,
                          int output_count, lz_export_program *out_program) {
  *out_program = (lz_export_program){0};
  lz_status status = lock_draft(outputs, output_count);
  if (!status) status = lz_check_tensors(&drafting, inputs, input_count);
  if (!status) status = check_declared(inputs, input_count);
  if (!status) status = lz_draft_print(&draft, inputs, outputs, output_count, out_program);
  lz_device_unlock(&drafting);
  if (status) lz_export_program_release(out_program);
  return status;
}

lz_status lz_recipe_replay(const lz_recipe *recipe, const lz_tensor *inputs, int count,
                           lz_generator *generator, lz_outputs *out_outputs) {
  out_outputs->count = 0;
  lz_device *device = NULL;
  LZ_TRY(lz_runtime_device(lz_recipe_device(recipe), &device));
  LZ_TRY(lz_device_begin_op(device, (uintptr_t)recipe));
  lz_status status = lz_check_tensors(device, inputs, count);
  if (!status) status = lz_recipe_record(recipe, inputs, count, generator, &device->recording, out_outputs);
  lz_device_end_op(device, "a compiled graph", LZ_FORM_FUNCTIONAL);
  return status ? status : lz_run_if_eager(device, out_outputs);
}

void lz_recipe_release(lz_recipe *recipe) {
  if (!recipe || lz_runtime_is_forked()) return;
  lz_device *device = NULL;
  LZ_INVARIANT(lz_runtime_device(lz_recipe_device(recipe), &device) == NULL);
  lz_device_lock(device);
  lz_recipe_destroy(recipe);
  lz_device_unlock(device);
}

uint64_t lz_tensors_signature(const lz_tensor *tensors, int count) {
  uint64_t hash = 0;
  for (const lz_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
    hash = lz_hash64_add(hash, (uint64_t)tensor->storage->recording->device << 24 |
                                   (uint64_t)tensor->rank << 16 | tensor->dtype << 8 |
                                   (tensor->offset == 0) << 2 | tensor->conjugated << 1 | tensor->negated);
    for (int i = 0; i < tensor->rank; i++)
      hash = lz_hash64_add(lz_hash64_add(hash, (uint64_t)tensor->sizes[i]), (uint64_t)tensor->strides[i]);
  }
  return hash;
}
