#include "step/recipe.h"

#include <stdlib.h>

#include "step/caps.h"
#include "step/plan.h"

// Where a parameter of the recipe's program gets its value.
typedef struct source {
  enum { kInput, kSeed, kOffset, kNumber, kArray } kind;
  int input;
  lz_bits bits;
  lz_region array;  // Uploaded during the draft. A region, which as an owner keeps it from being donated.
} source;

typedef struct output {
  lz_value value;
  lz_output layout;
} output;

struct lz_recipe {
  int device, input_count;
  uint64_t draw_count;
  lz_program *program;
  LZ_LIST(source) sources;  // By parameter.
  LZ_LIST(output) outputs;
  LZ_LIST(lz_check) checks;
  lz_value *mapped;  // Scratch: by the id of a value of the program, its copy in the step.
};

// ---- From a draft ----

static lz_status check_whole(const lz_tensor *tensor) {
  if (tensor->offset == 0 && !tensor->conjugated && !tensor->negated &&
      (lz_span_bytes(lz_tensor_span(tensor)) == 0 || lz_tensor_is_dense(tensor))) {
    return NULL;
  }
  return lz_status_create(LZ_INVALID_ARGUMENT, "a draft's inputs and outputs must be dense, from offset 0");
}

lz_status lz_draft_add_input(lz_draft *draft, lz_client *client, const lz_tensor *tensor) {
  LZ_TRY(check_whole(tensor));
  lz_shape shape = lz_tensor_shape(tensor);
  lz_array *array = lz_array_create(client, &(lz_type){tensor->dtype, lz_shape_count(shape), shape}, 0);
  LZ_PUSH(draft->inputs, array);
  lz_tensor_write(tensor, lz_graph_input(&draft->recording->graph, array));
  return lz_graph_take_error(&draft->recording->graph);
}

static lz_status find_source(const lz_draft *draft, const lz_node *parameter, source *out_source) {
  const struct lz_draws *draws = &draft->recording->graph.draws;
  if (parameter->prim == LZ_SCALAR) {
    *out_source = (source){kNumber, .bits = parameter->bound.bits};
    if (draws->count && parameter == draws->seed->node) out_source->kind = kSeed;
    if (draws->count && parameter == draws->offset->node) out_source->kind = kOffset;
    return NULL;
  }
  lz_array *array = parameter->bound.array;
  for (int i = 0; i < draft->inputs.count; i++) {
    *out_source = (source){kInput, i};
    if (draft->inputs.items[i] == array) return NULL;
  }
  if (array->shard_count == 0)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a draft read a tensor of an earlier draft");
  *out_source = (source){kArray, .array = lz_region_of_array((lz_span){0}, array->type.dtype, array)};
  return NULL;
}

static lz_output layout_of(const lz_tensor *tensor) {
  lz_output layout = {NULL, tensor->dtype, tensor->rank, lz_span_bytes(lz_tensor_span(tensor))};
  for (int i = 0; i < tensor->rank; i++) {
    layout.sizes[i] = tensor->sizes[i];
    layout.strides[i] = tensor->strides[i];
  }
  return layout;
}

static lz_value copy_in_program(const lz_recipe *recipe, const lz_plan *plan, lz_value wanted) {
  return recipe->program->outputs.items[lz_plan_output_of(plan, wanted)].value;
}

// The outputs and checks come in as values of the draft's graph, and leave as values of the program.
static lz_status extract_program(const lz_draft *draft, lz_recipe *recipe, lz_plan *plan) {
  lz_plan_begin(plan, &draft->recording->graph, LZ_FULL_PRECISION);
  for (int i = 0; i < recipe->outputs.count; i++) lz_plan_want(plan, recipe->outputs.items[i].value);
  for (int i = 0; i < recipe->checks.count; i++) lz_plan_want(plan, recipe->checks.items[i].failed);
  lz_plan_finish(plan, /*may_donate=*/false);
  LZ_TRY(lz_plan_to_program(plan, &recipe->program));
  for (int i = 0; i < recipe->outputs.count; i++)
    recipe->outputs.items[i].value = copy_in_program(recipe, plan, recipe->outputs.items[i].value);
  for (int i = 0; i < recipe->checks.count; i++)
    recipe->checks.items[i].failed = copy_in_program(recipe, plan, recipe->checks.items[i].failed);
  for (int i = 0; i < plan->parameters.count; i++) {
    source found = {0};
    LZ_TRY(find_source(draft, plan->parameters.items[i], &found));
    LZ_PUSH(recipe->sources, found);
  }
  recipe->mapped = lz_alloc((size_t)recipe->program->graph.value_count * sizeof(lz_value));
  return NULL;
}

lz_status lz_draft_check_draws(const lz_draft *draft) {
  if (draft->generator.offset == draft->recording->graph.draws.count) return NULL;
  return lz_status_create(LZ_UNIMPLEMENTED,
                          "a draft's random numbers must be drawn on the device, in one run");
}

lz_status lz_draft_to_recipe(const lz_draft *draft, const lz_tensor *outputs, int count,
                             lz_recipe **out_recipe) {
  lz_graph *graph = &draft->recording->graph;
  if (!lz_recording_fits_a_step(draft->recording))
    return lz_status_create(LZ_UNIMPLEMENTED, "a draft must fit in one step");
  LZ_TRY(lz_draft_check_draws(draft));
  for (int i = 0; i < count; i++) LZ_TRY(check_whole(&outputs[i]));

  lz_recipe *recipe = lz_alloc(sizeof(lz_recipe));
  *recipe = (lz_recipe){draft->recording->device, draft->inputs.count, graph->draws.count};
  for (int i = 0; i < count; i++)
    LZ_PUSH(recipe->outputs, (output){lz_tensor_read(&outputs[i]), layout_of(&outputs[i])});
  for (int i = 0; i < graph->checks.count; i++) LZ_PUSH(recipe->checks, graph->checks.items[i]);
  lz_plan plan = {0};
  lz_status status = lz_graph_take_error(graph);
  if (!status) status = extract_program(draft, recipe, &plan);
  lz_plan_release(&plan);
  if (status) lz_recipe_destroy(recipe);
  *out_recipe = status ? NULL : recipe;
  return status;
}

void lz_draft_clear(lz_draft *draft) {
  lz_recording *recording = draft->recording;
  for (int i = 0; i < recording->storages.count; i++) {
    lz_storage *storage = recording->storages.items[i];
    for (int j = 0; j < lz_storage_region_count(storage); j++) lz_region_clear(lz_storage_region(storage, j));
  }
  lz_recording_reset(recording);
  while (draft->inputs.count) lz_array_release(draft->inputs.items[--draft->inputs.count]);
  draft->generator = (lz_generator){0};
}

// ---- Into a step ----

static lz_value bind(const source *from, const lz_type *type, const lz_tensor *inputs,
                     const lz_generator *generator, lz_graph *graph) {
  switch (from->kind) {
    case kSeed: return lz_runtime_bits(graph, LZ_U64, (lz_bits){{generator->seed}});
    case kOffset: return lz_runtime_bits(graph, LZ_U64, (lz_bits){{generator->offset}});
    case kNumber: return lz_runtime_bits(graph, type->dtype, from->bits);
    case kArray: return lz_graph_input(graph, from->array.array);
    case kInput: break;
  }
  lz_value value = lz_tensor_read(&inputs[from->input]);
  if (lz_type_equal(value->type, type)) return value;
  return lz_graph_fail(graph, LZ_INVALID_ARGUMENT, "input %d of a replay must be %s%s, but is %s%s",
                       from->input, lz_dtype_name(type->dtype), LZ_SHOW(type->shape),
                       lz_dtype_name(lz_dtype_of(value)), LZ_SHOW(lz_shape_of(value)));
}

static void copy_nodes(const lz_recipe *recipe, const lz_tensor *inputs, const lz_generator *generator,
                       lz_graph *graph) {
  const lz_graph *from = &recipe->program->graph;
  LZ_LIST(lz_value) operands = {0};
  for (int i = 0, parameter = 0; i < from->nodes.count && !graph->error; i++) {
    const lz_node *node = from->nodes.items[i];
    operands.count = 0;
    for (int j = 0; j < node->operand_count; j++) LZ_PUSH(operands, recipe->mapped[node->operands[j]->id]);
    lz_value copy = lz_node_has(node, LZ_PRIM_PARAMETER) ? bind(&recipe->sources.items[parameter++],
                                                                node->results->type, inputs, generator, graph)
                                                         : lz_graph_add_like(graph, node, operands.items);
    for (int j = 0; j < node->result_count && !graph->error; j++)
      recipe->mapped[node->results[j].id] = copy + j;
  }
  free(operands.items);
}

lz_status lz_recipe_record(const lz_recipe *recipe, const lz_tensor *inputs, int count,
                           lz_generator *generator, lz_recording *recording, lz_outputs *out_outputs) {
  lz_graph *graph = &recording->graph;
  if (count != recipe->input_count || !generator) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "this replay needs a generator and %d inputs, and has %d",
                            recipe->input_count, count);
  }
  copy_nodes(recipe, inputs, generator, graph);
  LZ_TRY(lz_graph_take_error(graph));
  generator->offset += recipe->draw_count;
  for (int i = 0; i < recipe->checks.count; i++) {
    lz_check check = recipe->checks.items[i];
    check.failed = recipe->mapped[check.failed->id];
    LZ_PUSH(graph->checks, check);
  }
  for (int i = 0; i < recipe->outputs.count; i++) {
    const lz_output *layout = &recipe->outputs.items[i].layout;
    lz_storage *storage = lz_storage_new(recording, layout->bytes);
    lz_tensor_write(&(lz_tensor){storage, layout->dtype, layout->rank, layout->sizes, layout->strides},
                    recipe->mapped[recipe->outputs.items[i].value->id]);
    LZ_PUSH(*out_outputs, *layout);
    out_outputs->items[i].storage = storage;
  }
  return NULL;
}

int lz_recipe_device(const lz_recipe *recipe) { return recipe->device; }

void lz_recipe_destroy(lz_recipe *recipe) {
  for (int i = 0; i < recipe->sources.count; i++) lz_region_clear(&recipe->sources.items[i].array);
  lz_program_release(recipe->program);
  free(recipe->sources.items);
  free(recipe->outputs.items);
  free(recipe->checks.items);
  free(recipe->mapped);
  free(recipe);
}
