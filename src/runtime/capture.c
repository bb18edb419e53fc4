#include "runtime/capture.h"

#include <stdlib.h>

#include "runtime/caps.h"
#include "runtime/plan.h"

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
} output;

struct lz_captured_graph {
  int device, input_count;
  uint64_t draw_count;
  lz_program *program;
  LZ_LIST(source) sources;  // By parameter.
  LZ_LIST(output) outputs;
  LZ_LIST(lz_check) checks;
  lz_value *mapped;  // Scratch: by the id of a value of the program, its copy in the step.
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
  *captured = (lz_captured_graph){capture->recording->device, capture->inputs.count, graph->draws.count};
  for (int i = 0; i < count; i++)
    LZ_PUSH(captured->outputs, (output){lz_tensor_read(&outputs[i]), layout_of(&outputs[i])});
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

static void copy_nodes(const lz_captured_graph *captured, const lz_tensor *inputs,
                       const lz_generator *generator, lz_graph *graph) {
  const lz_graph *from = &captured->program->graph;
  LZ_LIST(lz_value) operands = {0};
  for (int i = 0, parameter = 0; i < from->nodes.count && !graph->error; i++) {
    const lz_node *node = from->nodes.items[i];
    operands.count = 0;
    for (int j = 0; j < node->operand_count; j++) LZ_PUSH(operands, captured->mapped[node->operands[j]->id]);
    lz_value copy = lz_node_has(node, LZ_PRIM_PARAMETER) ? bind(&captured->sources.items[parameter++],
                                                                node->results->type, inputs, generator, graph)
                                                         : lz_graph_add_like(graph, node, operands.items);
    for (int j = 0; j < node->result_count && !graph->error; j++)
      captured->mapped[node->results[j].id] = copy + j;
  }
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
  copy_nodes(captured, inputs, generator, graph);
  LZ_TRY(lz_graph_take_error(graph));
  generator->offset += captured->draw_count;
  for (int i = 0; i < captured->checks.count; i++) {
    lz_check check = captured->checks.items[i];
    check.failed = captured->mapped[check.failed->id];
    lz_graph_add_check(graph, check);
  }
  for (int i = 0; i < captured->outputs.count; i++) {
    const lz_output *layout = &captured->outputs.items[i].layout;
    lz_storage *storage = lz_storage_new(recording, layout->bytes);
    lz_tensor_write(&(lz_tensor){storage, layout->dtype, layout->rank, layout->sizes, layout->strides},
                    captured->mapped[captured->outputs.items[i].value->id]);
    LZ_PUSH(*out_outputs, *layout);
    out_outputs->items[i].storage = storage;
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
  free(captured);
}
