#include "runtime/capture.h"

#include <stdlib.h>

#include "runtime/cache.h"
#include "runtime/caps.h"
#include "tensor/preferred_sharding.h"

// Preparing fewer nodes again for each new shape around them costs no more than two launches do.
enum { kLeastNodesApart = 256 };

// Where a parameter of the captured graph's program gets its value.
typedef struct source {
  enum { kInput, kSeed, kOffset, kNumber, kArray } kind;
  int input;
  lz_bits bits;
  lz_region array;  // Uploaded during the capture. A region, which as an owner keeps it from being donated.
} source;

typedef struct output {
  lz_value value;
  lz_output layout;
  int input;  // The one that it updates, or -1.
} output;

struct lz_captured_graph {
  int device, input_count;
  bool may_run_apart;
  uint64_t draw_count;
  lz_program *program;
  LZ_LIST(source) sources;  // By parameter.
  LZ_LIST(output) outputs;
  LZ_LIST(lz_check) checks;
  // Both by the id of a value of the program:
  lz_value *mapped;  // Scratch: its copy in the step.
  int *scattered;    // 1 + the input that it is an update of, if it is a scatter.
};

// ---- From a capture ----

static lz_status check_whole(const lz_tensor *tensor) {
  if (tensor->offset == 0 && !tensor->conjugated && !tensor->negated &&
      (lz_span_bytes(lz_tensor_span(tensor)) == 0 || lz_tensor_is_dense(tensor))) {
    return NULL;
  }
  return lz_status_create(LZ_INVALID_ARGUMENT, "a capture's inputs and outputs must be dense, from offset 0");
}

lz_status lz_capture_add_input(lz_capture *capture, const lz_tensor *tensor) {
  LZ_TRY(check_whole(tensor));
  lz_shape shape = lz_tensor_shape(tensor);
  lz_array *array = lz_array_create(NULL, &(lz_type){tensor->dtype, lz_shape_count(shape), shape});
  LZ_PUSH(capture->inputs, array);
  lz_tensor_write(tensor, lz_graph_input(&capture->recording->graph, array));
  return lz_graph_take_error(&capture->recording->graph);
}

static lz_status find_source(const lz_capture *capture, const lz_node *parameter, source *out_source) {
  const struct lz_draws *draws = &capture->recording->graph.draws;
  if (parameter->prim == LZ_SCALAR) {
    *out_source = (source){kNumber, .bits = parameter->bound.bits};
    if (draws->count && parameter == draws->seed->node) out_source->kind = kSeed;
    if (draws->count && parameter == draws->offset->node) out_source->kind = kOffset;
    return NULL;
  }
  lz_array *array = parameter->bound.array;
  for (int i = 0; i < capture->inputs.count; i++) {
    *out_source = (source){kInput, i};
    if (capture->inputs.items[i] == array) return NULL;
  }
  if (array->shard_count == 0)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a capture read a tensor of an earlier capture");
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

static lz_value copy_in_program(const lz_captured_graph *captured, const lz_plan *plan, lz_value wanted) {
  return captured->program->outputs.items[lz_plan_output_of(plan, wanted)].value;
}

// The outputs and checks come in as values of the capture's graph, and leave as values of the program.
static lz_status extract_program(const lz_capture *capture, lz_captured_graph *captured, lz_plan *plan) {
  lz_plan_begin(plan, &capture->recording->graph, LZ_FULL_PRECISION);
  for (int i = 0; i < captured->outputs.count; i++) lz_plan_want(plan, captured->outputs.items[i].value);
  for (int i = 0; i < captured->checks.count; i++) lz_plan_want(plan, captured->checks.items[i].failed);
  lz_plan_finish(plan, /*may_donate=*/false);
  captured->program = lz_plan_to_program(plan);
  for (int i = 0; i < captured->outputs.count; i++)
    captured->outputs.items[i].value = copy_in_program(captured, plan, captured->outputs.items[i].value);
  for (int i = 0; i < captured->checks.count; i++)
    captured->checks.items[i].failed = copy_in_program(captured, plan, captured->checks.items[i].failed);
  for (int i = 0; i < plan->parameters.count; i++) {
    source found = {0};
    LZ_TRY(find_source(capture, plan->parameters.items[i], &found));
    LZ_PUSH(captured->sources, found);
  }
  captured->mapped = lz_alloc((size_t)captured->program->graph.value_count * sizeof(lz_value));
  captured->scattered = lz_alloc((size_t)captured->program->graph.value_count * sizeof(int));
  return NULL;
}

lz_status lz_capture_check_draws(const lz_capture *capture) {
  if (capture->generator.offset == capture->recording->graph.draws.count) return NULL;
  return lz_status_create(LZ_UNIMPLEMENTED,
                          "a capture's random numbers must be drawn on the device, in one run");
}

lz_status lz_capture_to_graph(const lz_capture *capture, const lz_tensor *outputs, int count,
                              lz_captured_graph **out_captured) {
  lz_graph *graph = &capture->recording->graph;
  if (!lz_recording_fits_a_step(capture->recording))
    return lz_status_create(LZ_UNIMPLEMENTED, "a capture must fit in one step");
  LZ_TRY(lz_capture_check_draws(capture));
  for (int i = 0; i < count; i++) LZ_TRY(check_whole(&outputs[i]));

  lz_captured_graph *captured = lz_alloc(sizeof(lz_captured_graph));
  *captured = (lz_captured_graph){capture->recording->device, capture->inputs.count,
                                  .draw_count = graph->draws.count};
  for (int i = 0; i < count; i++)
    LZ_PUSH(captured->outputs, (output){lz_tensor_read(&outputs[i]), layout_of(&outputs[i]), -1});
  for (int i = 0; i < graph->checks.count; i++) LZ_PUSH(captured->checks, graph->checks.items[i]);
  lz_plan plan = {0};
  lz_status status = lz_graph_take_error(graph);
  if (!status) status = extract_program(capture, captured, &plan);
  lz_plan_release(&plan);
  if (status) lz_captured_graph_destroy(captured);
  *out_captured = status ? NULL : captured;
  return status;
}

void lz_capture_clear(lz_capture *capture) {
  lz_recording *recording = capture->recording;
  for (int i = 0; i < recording->storages.count; i++) {
    lz_storage *storage = recording->storages.items[i];
    for (int j = 0; j < lz_storage_region_count(storage); j++) lz_region_clear(lz_storage_region(storage, j));
  }
  lz_recording_reset(recording);
  while (capture->inputs.count) lz_array_release(capture->inputs.items[--capture->inputs.count]);
  capture->generator = (lz_generator){0};
}

lz_status lz_captured_graph_set_update(lz_captured_graph *captured, int index, int input) {
  if (index < 0 || index >= captured->outputs.count || input < 0 || input >= captured->input_count)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a captured graph has no output %d or no input %d", index,
                            input);
  output *update = &captured->outputs.items[index];
  update->input = input;
  int *scattered = &captured->scattered[update->value->id];
  if (update->value->node->prim == LZ_SCATTER && !*scattered) *scattered = input + 1;
  return NULL;
}

void lz_captured_graph_set_apart(lz_captured_graph *captured) {
  captured->may_run_apart = captured->program->graph.nodes.count >= kLeastNodesApart;
}

// ---- Into a step ----

// After other layers it is a part of something larger, such as the update that ends a step of training.
bool lz_captured_graph_runs_apart(const lz_captured_graph *captured, const lz_recording *recording) {
  const lz_graph *pending = &recording->graph;
  bool is_apart = captured->may_run_apart && 2 * pending->nodes.count <= captured->program->graph.nodes.count;
  for (int i = 0; is_apart && i < pending->nodes.count; i++)
    is_apart = pending->nodes.items[i]->prim != LZ_MATMUL &&
               !lz_node_has(pending->nodes.items[i], LZ_PRIM_COMPOSITE);
  return is_apart;
}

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

// A model's run leaves none of its tensors' records in a cache, and fetching them one by one is slow.
static void fetch_ahead(const lz_tensor *inputs, int count) {
  for (int i = 0; i < count; i++) {
    const lz_region *base = &inputs[i].storage->base;
    if (base->kind != LZ_REGION_ARRAY) continue;
    __builtin_prefetch(base->array);
    __builtin_prefetch(&base->array->type.shape.dims[2]);
    __builtin_prefetch(&base->array->input);
  }
}

// All before any input is written.
static void bind_parameters(const lz_captured_graph *captured, const lz_tensor *inputs,
                            const lz_generator *generator, lz_graph *graph) {
  for (int i = 0; i < captured->sources.count && !graph->error; i++) {
    lz_value parameter = captured->program->parameters.items[i];
    captured->mapped[parameter->id] =
        bind(&captured->sources.items[i], parameter->type, inputs, generator, graph);
  }
  for (int i = 0; i < captured->outputs.count; i++) {
    const output *update = &captured->outputs.items[i];
    if (update->input < 0) continue;
    const lz_tensor *target = &inputs[update->input];
    lz_type type = lz_type_make(target->dtype, lz_tensor_shape(target));
    if (!lz_type_equal(&type, update->value->type) || lz_tensor_is_expanded(target))
      lz_graph_fail(graph, LZ_INVALID_ARGUMENT, "input %d of a replay cannot hold its update", update->input);
  }
}

// Adds those from `first` on whose values come before `end_id`, and returns the next.
static int add_checks(const lz_captured_graph *captured, int first, int end_id, lz_graph *graph) {
  for (; first < captured->checks.count && captured->checks.items[first].failed->id < end_id; first++) {
    lz_check check = captured->checks.items[first];
    check.failed = captured->mapped[check.failed->id];
    lz_graph_add_check(graph, check);
  }
  return first;
}

static void write_back(const lz_tensor *target, lz_value value) {
  lz_tensor_write(target, lz_tensor_copy_sharding(target, value));
}

static void copy_nodes(const lz_captured_graph *captured, const lz_tensor *inputs, lz_recording *recording) {
  const lz_graph *from = &captured->program->graph;
  lz_graph *graph = &recording->graph;
  lz_value *mapped = captured->mapped;
  const bool needs_history = lz_cache_explains(recording->backend);
  LZ_LIST(lz_value) operands = {0};
  int next_check = 0;
  for (int i = 0; i < from->nodes.count && !graph->error; i++) {
    const lz_node *node = from->nodes.items[i];
    if (lz_node_has(node, LZ_PRIM_PARAMETER)) continue;
    operands.count = 0;
    for (int j = 0; j < node->operand_count; j++) LZ_PUSH(operands, mapped[node->operands[j]->id]);
    lz_value copy = (needs_history ? lz_graph_add_like : lz_graph_add_copy)(graph, node, operands.items);
    const int id = node->results->id;
    // A write after a check is another scatter (tensor/undo.h). Readers get that one, or neither could be
    // made in place.
    if (captured->scattered[id]) {
      next_check = add_checks(captured, next_check, id, graph);
      write_back(&inputs[captured->scattered[id] - 1], copy);
      copy = lz_tensor_read(&inputs[captured->scattered[id] - 1]);
    }
    for (int j = 0; j < node->result_count && !graph->error; j++) mapped[id + j] = copy + j;
  }
  if (!graph->error) add_checks(captured, next_check, from->value_count, graph);
  free(operands.items);
}

lz_status lz_captured_graph_record(const lz_captured_graph *captured, const lz_tensor *inputs, int count,
                                   lz_generator *generator, lz_recording *recording,
                                   lz_outputs *out_outputs) {
  lz_graph *graph = &recording->graph;
  if (count != captured->input_count || !generator) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "this replay needs a generator and %d inputs, and has %d",
                            captured->input_count, count);
  }
  fetch_ahead(inputs, count);
  bind_parameters(captured, inputs, generator, graph);
  copy_nodes(captured, inputs, recording);
  LZ_TRY(lz_graph_take_error(graph));
  generator->offset += captured->draw_count;
  for (int i = 0; i < captured->outputs.count; i++) {
    const output *made = &captured->outputs.items[i];
    lz_value value = captured->mapped[made->value->id];
    LZ_PUSH(*out_outputs, made->layout);
    if (made->input < 0) {
      const lz_output *layout = &made->layout;
      lz_storage *storage = out_outputs->items[i].storage = lz_storage_new(recording, layout->bytes);
      lz_tensor_write(&(lz_tensor){storage, layout->dtype, layout->rank, layout->sizes, layout->strides},
                      value);
    } else if (captured->scattered[made->value->id] != made->input + 1) {
      write_back(&inputs[made->input], value);
    }
  }
  return NULL;
}

int lz_captured_graph_device(const lz_captured_graph *captured) { return captured->device; }

void lz_captured_graph_destroy(lz_captured_graph *captured) {
  for (int i = 0; i < captured->sources.count; i++) lz_region_clear(&captured->sources.items[i].array);
  lz_program_release(captured->program);
  free(captured->sources.items);
  free(captured->outputs.items);
  free(captured->checks.items);
  free(captured->mapped);
  free(captured->scattered);
  free(captured);
}
