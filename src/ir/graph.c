#include "ir/graph.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/text.h"
#include "ir/rules.h"

// Its dimensions are 1, so that code which reads or divides by one after a failure is safe.
static const lz_type kFailedType = {LZ_F32, 1, {0, {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}}};

void lz_graph_init(lz_graph *graph) {
  *graph = (lz_graph){0};
  graph->failed_node = (lz_node){graph, LZ_SCALAR, .result_count = 1, .results = graph->failed_results};
  for (int i = 0; i < LZ_COUNT_OF(graph->failed_results); i++) {
    graph->failed_results[i] = (struct lz_result){&graph->failed_node, &kFailedType, 0};
  }
}

void lz_graph_reset(lz_graph *graph) {
  for (int i = 0; i < graph->inputs.count; i++) {
    graph->inputs.items[i]->input = NULL;
    lz_array_release(graph->inputs.items[i]);
  }
  lz_status_release(lz_graph_take_error(graph));
  lz_arena_reset(&graph->arena);
  graph->nodes.count = graph->checks.count = graph->inputs.count = graph->value_count = graph->depth = 0;
  graph->rolling_hash = 0;
  graph->draws.count = 0;
  memset((void *)graph->known_types, 0, sizeof(graph->known_types));
}

void lz_graph_release(lz_graph *graph) {
  lz_graph_reset(graph);
  lz_arena_release(&graph->arena);
  free(graph->nodes.items);
  free(graph->checks.items);
  free(graph->inputs.items);
}

lz_value lz_graph_fail_with(lz_graph *graph, lz_status status) {
  if (graph->error) {
    lz_status_release(status);
  } else {
    graph->error = status;
  }
  return graph->failed_results;
}

lz_value lz_graph_fail(lz_graph *graph, lz_code code, const char *format, ...) {
  va_list args;
  va_start(args, format);
  lz_status status = lz_status_createv(code, format, args);
  va_end(args);
  return lz_graph_fail_with(graph, status);
}

lz_status lz_graph_take_error(lz_graph *graph) {
  lz_status error = graph->error;
  graph->error = NULL;
  return error;
}

void lz_node_reject(lz_node *node, const char *condition) {
  if (node->operand_count && lz_is(node->operands[0], LZ_KIND_FLOAT8 & ~lz_prims[node->prim].kinds)) {
    lz_graph_fail(node->graph, LZ_UNIMPLEMENTED, "there is no %s in %s", lz_prims[node->prim].name,
                  lz_dtype_name(lz_dtype_of(node->operands[0])));
    return;
  }
  lz_text operands = {0};
  for (int i = 0; i < node->operand_count; i++) {
    const lz_type *type = node->operands[i]->type;
    lz_text_add(&operands, "%s %s%s", i ? "," : " of", lz_dtype_name(type->dtype), LZ_SHOW(type->shape));
  }
  lz_graph_fail(node->graph, LZ_INVALID_ARGUMENT, "invalid %s%s: needs %s", lz_prims[node->prim].name,
                operands.items ? operands.items : "", condition);
  free(operands.items);
}

static inline void *copy_to_arena(lz_graph *graph, const void *data, size_t bytes) {
  void *copy = lz_arena_alloc(&graph->arena, bytes);
  if (bytes == sizeof(int64_t)) return memcpy(copy, data, sizeof(int64_t));
  return bytes ? memcpy(copy, data, bytes) : copy;
}

static const lz_type **place_of(lz_graph *graph, const lz_type *type) {
  uint64_t hash = (uint64_t)type->count << 4 | type->dtype;
  for (int i = 0; i < type->shape.rank; i++) hash = hash * 31 + (uint64_t)type->shape.dims[i];
  return &graph->known_types[(hash * 0x9e3779b97f4a7c15U >> 32) % LZ_COUNT_OF(graph->known_types)];
}

static const lz_type *keep_types(lz_graph *graph, const lz_type *types, int count) {
  if (count != 1 || graph->error) return copy_to_arena(graph, types, (size_t)count * sizeof(lz_type));
  const lz_type **place = place_of(graph, types);
  if (!*place || !lz_type_equal(*place, types)) *place = copy_to_arena(graph, types, sizeof(lz_type));
  return *place;
}

static void check_limits(lz_graph *graph, const lz_shape *shape) {
  if (shape->rank < 0) lz_graph_fail(graph, LZ_UNIMPLEMENTED, "more than %d dimensions", LZ_MAX_RANK);
  for (int i = 0; i < shape->rank; i++) {
    if (shape->dims[i] < 0)
      lz_graph_fail(graph, LZ_INVALID_ARGUMENT, "%s has a negative size", LZ_SHOW(*shape));
  }
  if (lz_shape_is_too_large(shape))
    lz_graph_fail(graph, LZ_OUT_OF_MEMORY, LZ_TOO_MANY_ELEMENTS, LZ_SHOW(*shape));
}

static void set_results(lz_node *node, const lz_type *types, int count) {
  node->result_count = count;
  node->results = lz_arena_alloc(&node->graph->arena, (size_t)count * sizeof(struct lz_result));
  for (int i = 0; i < count; i++)
    node->results[i] = (struct lz_result){node, &types[i], node->graph->value_count + i};
}

void lz_node_set_types(lz_node *node, const lz_type *types, int count) {
  for (int i = 0; i < count; i++) check_limits(node->graph, &types[i].shape);
  set_results(node, keep_types(node->graph, types, count), count);
}

void lz_node_share_type(lz_node *node, const lz_type *type) { set_results(node, type, 1); }

// What was computed from what, and how large. Cheaper and weaker than a step's own hash.
static uint64_t roll_hash(uint64_t hash, const lz_node *node) {
  const lz_type *type = node->results->type;
  lz_prim prim = lz_node_has(node, LZ_PRIM_PARAMETER) ? LZ_INPUT : node->prim;
  uint64_t word = (uint64_t)type->count << 16 | (uint64_t)type->dtype << 8 | prim;
  for (int i = 0; i < node->operand_count; i++) word = word * 8191 + (uint64_t)node->operands[i]->id;
  for (int i = 0; i < node->attr_count; i++) word = word * 8191 + (uint64_t)node->attrs[i];
  return lz_hash64_add(hash, word);
}

static void check_node(lz_node *node) {
  const lz_prim_info *info = &lz_prims[node->prim];
  LZ_REQUIRE(node, node->operand_count == 0 || lz_is(node->operands[0], info->kinds));
  LZ_REQUIRE(node, !(info->flags & LZ_PRIM_DECLARED) || node->result_count > 0);
  info->rule(node);
}

lz_value lz_graph_add(lz_graph *graph, const lz_node_spec *spec) {
  if (graph->error) return graph->failed_results;
  int depth = 0;
  for (int i = 0; i < spec->operand_count; i++) {
    const lz_node *source = spec->operands[i]->node;
    if (source->graph != graph) return lz_graph_fail(graph, LZ_INTERNAL, "an operand is from another graph");
    if (source->depth > depth) depth = source->depth;
  }
  lz_node *node =
      lz_arena_alloc(&graph->arena, sizeof(lz_node) + (size_t)spec->operand_count * sizeof(lz_value));
  lz_value *operands = (lz_value *)(node + 1);
  for (int i = 0; i < spec->operand_count; i++) operands[i] = spec->operands[i];
  *node = (lz_node){
      .graph = graph,
      .prim = spec->prim,
      .operand_count = spec->operand_count,
      .attr_count = (int)(spec->attr_bytes / sizeof(int64_t)),
      .depth = depth + 1,
      .operands = operands,
      .attrs = copy_to_arena(graph, spec->attrs, spec->attr_bytes),
      .sharding = spec->sharding,
      .line = graph->line,
  };
  if (lz_node_has(node, LZ_PRIM_DECLARED)) lz_node_set_types(node, spec->types, spec->type_count);
  if (!graph->error) check_node(node);
  if (graph->error) return graph->failed_results;

  LZ_PUSH(graph->nodes, node);
  graph->value_count += node->result_count;
  if (node->depth > graph->depth) graph->depth = node->depth;
  graph->rolling_hash = roll_hash(graph->rolling_hash, node);
  return node->results;
}

lz_value lz_graph_add_like(lz_graph *graph, const lz_node *node, const lz_value *operands) {
  // Declared types lie side by side.
  return lz_graph_add(graph, &(lz_node_spec){node->prim, operands, node->operand_count, node->attrs,
                                             (size_t)node->attr_count * sizeof(int64_t), node->results->type,
                                             node->result_count, node->sharding});
}

lz_value lz_graph_add_copy(lz_graph *graph, const lz_node *node, const lz_value *operands) {
  size_t operand_bytes = (size_t)node->operand_count * sizeof(lz_value), count = (size_t)node->result_count;
  lz_node *copy =
      lz_arena_alloc(&graph->arena, sizeof(lz_node) + operand_bytes + count * sizeof(struct lz_result));
  lz_value *own_operands = (lz_value *)(copy + 1);
  *copy = *node;
  copy->graph = graph;
  copy->operands = own_operands;
  copy->results = (struct lz_result *)(own_operands + node->operand_count);
  copy->attrs = copy_to_arena(graph, node->attrs, (size_t)node->attr_count * sizeof(int64_t));
  copy->bound.array = NULL;
  const lz_type *types = NULL;
  for (int i = 0; i < node->operand_count; i++) {
    own_operands[i] = operands[i];
    if (count == 1 && node->operands[i]->type == node->results->type) types = operands[i]->type;
  }
  if (!types) types = keep_types(graph, node->results->type, node->result_count);
  for (size_t i = 0; i < count; i++)
    copy->results[i] = (struct lz_result){copy, &types[i], graph->value_count++};
  LZ_PUSH(graph->nodes, copy);
  return copy->results;
}

lz_value lz_graph_input(lz_graph *graph, lz_array *array) {
  if (array->input) return array->input;
  lz_value input =
      lz_graph_add(graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(array->type), .sharding = array->sharding});
  if (graph->error) return input;
  input->node->bound.array = LZ_PUSH(graph->inputs, lz_array_retain(array));
  array->input = input;
  return input;
}
