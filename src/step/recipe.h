// A recipe is a graph, recorded once, that can be added to a step again and again with other inputs. Call
// under the lock of the device whose recording is passed.
#ifndef LZ_STEP_RECIPE_H_
#define LZ_STEP_RECIPE_H_

#include "tensor/storage.h"

// Work recorded apart from any step, on tensors that have no values.
typedef struct lz_draft {
  lz_recording *recording;
  LZ_LIST(lz_array *) inputs;  // Retained. They never get buffers.
  lz_generator generator;      // Starts at zero.
} lz_draft;

// Makes a dense tensor of the draft's recording the next input.
LZ_MUST_USE lz_status lz_draft_add_input(lz_draft *draft, lz_client *client, const lz_tensor *tensor);
// Fails if the host or another generator drew too, whose numbers would then be the same on every run.
LZ_MUST_USE lz_status lz_draft_check_draws(const lz_draft *draft);
// The outputs are dense.
LZ_MUST_USE lz_status lz_draft_to_recipe(const lz_draft *draft, const lz_tensor *outputs, int count,
                                         lz_recipe **out_recipe);
// Forgets all that was recorded. Tensors that are left read as zero.
void lz_draft_clear(lz_draft *draft);

int lz_recipe_device(const lz_recipe *recipe);
// Adds the recipe's nodes and checks to the recording. On failure there are no outputs.
LZ_MUST_USE lz_status lz_recipe_record(const lz_recipe *recipe, const lz_tensor *inputs, int count,
                                       lz_generator *generator, lz_recording *recording,
                                       lz_outputs *out_outputs);
void lz_recipe_destroy(lz_recipe *recipe);

#endif  // LZ_STEP_RECIPE_H_
