#include "runtime/plan.h"

#include <stdlib.h>

static lz_plan_value *info(const lz_plan *plan, lz_value value) { return &plan->values.items[value->id]; }

void lz_plan_begin(lz_plan *plan, const lz_graph *graph, lz_numerics numerics) {
  plan->graph = graph;
  plan->numerics = numerics;
  plan->sizing = LZ_SIZING_EXACT;
  plan->obstacle = NULL;
  plan->nodes.count = plan->parameters.count = plan->outputs.count = plan->pins.count = plan->donated.count =
      0;
  LZ_RESERVE(plan->values, graph->value_count);
  for (int i = 0; i < graph->value_count; i++)
    plan->values.items[i] = (lz_plan_value){.number = -1, .parameter = -1};
}

void lz_plan_want(lz_plan *plan, lz_value value) {
  info(plan, value)->is_wanted = true;
  info(plan, value->node->results)->is_needed = true;
}

void lz_plan_pin(lz_plan *plan, lz_value value, const lz_sharding *sharding) {
  LZ_PUSH(plan->pins, (lz_program_output){value, -1, true, sharding});
}

// A node's need is kept in its first result.
static bool is_needed(const lz_plan *plan, const lz_node *node) {
  return info(plan, node->results)->is_needed;
}

static void mark_needed(lz_plan *plan) {
  for (int i = plan->graph->nodes.count - 1; i >= 0; i--) {
    const lz_node *node = plan->graph->nodes.items[i];
    if (!is_needed(plan, node)) continue;
    for (int j = 0; j < node->operand_count; j++)
      info(plan, node->operands[j]->node->results)->is_needed = true;
  }
}

// Whether a number comes from the host or is already on the device makes no difference to the program.
static uint64_t hashed_prim(const lz_node *node) {
  return lz_node_has(node, LZ_PRIM_PARAMETER) ? LZ_INPUT : node->prim;
}

static void hash_shape(lz_hash128 *hash, const lz_shape *shape) {
  lz_hash128_add(hash, (uint64_t)shape->rank);
  for (int i = 0; i < shape->rank; i++) lz_hash128_add(hash, (uint64_t)shape->dims[i]);
}

static void hash_node(const lz_plan *plan, const lz_node *node, bool with_sizes, lz_hash128 *hash) {
  lz_hash128_add(hash, hashed_prim(node) | (uint64_t)(with_sizes && node->sharding) << 8 |
                           (uint64_t)node->result_count << 9 | (uint64_t)node->attr_count << 24 |
                           (uint64_t)node->operand_count << 40);
  for (int i = 0; i < node->operand_count; i++)
    lz_hash128_add(hash, (uint64_t)info(plan, node->operands[i])->number);
  if (with_sizes || !lz_node_has(node, LZ_PRIM_BOUNDS)) {
    for (int i = 0; i < node->attr_count; i++) lz_hash128_add(hash, (uint64_t)node->attrs[i]);
  }
  // Any other type follows from the operands and attributes.
  for (int i = 0; lz_node_has(node, LZ_PRIM_DECLARED) && i < node->result_count; i++) {
    lz_hash128_add(hash, node->results[i].type->dtype);
    if (with_sizes) hash_shape(hash, &node->results[i].type->shape);
  }
  if (with_sizes && node->sharding) lz_hash128_add(hash, (uintptr_t)node->sharding);
}

// A lone number gains nothing from donation, and would compile again once it had moved to the device.
static bool is_donatable(const lz_node *node) {
  return node->prim == LZ_INPUT && node->bound.array->owners == 0 && !node->bound.array->give_back &&
         lz_count(node->results) > 1;
}

// A backend must copy a donor that is still needed when its aliased output is written. So an output takes
// only the input that it is an update of, element for element, as a weight's is after an optimizer's step.
static int inherited_parameter(const lz_plan *plan, const lz_node *node) {
  bool updates_first = node->prim == LZ_SLICE_UPDATE || node->prim == LZ_SCATTER ||
                       node->prim == LZ_RESHAPE || node->prim == LZ_SHARD;
  int candidates = lz_node_has(node, LZ_PRIM_ELEMENTWISE) ? node->operand_count : updates_first;
  for (int i = 0; i < candidates; i++) {
    int parameter = info(plan, node->operands[i])->parameter;
    if (parameter >= 0) return parameter;
  }
  return -1;
}

static void append(lz_plan *plan, const lz_node *node, bool may_donate, int *value_count) {
  lz_plan_value *first = info(plan, node->results);
  if (first->number >= 0) return;
  first->parameter = inherited_parameter(plan, node);
  if (lz_node_has(node, LZ_PRIM_PARAMETER)) {
    if (may_donate && is_donatable(node)) first->parameter = plan->parameters.count;
    LZ_PUSH(plan->parameters, node);
    LZ_PUSH(plan->donated, false);
  }
  LZ_PUSH(plan->nodes, node);
  hash_node(plan, node, true, &plan->hash);
  for (int i = 0; i < node->result_count; i++) {
    first[i].number = (*value_count)++;
    if (!first[i].is_wanted) continue;
    first[i].output = plan->outputs.count;
    LZ_PUSH(plan->outputs, (lz_program_output){node->results + i, -1});
  }
}

// Besides those asked for: what the user has sharded, and an update of a split input, which can then be
// made in place.
static void pin_outputs(lz_plan *plan) {
  for (int i = 0; i < plan->pins.count; i++)
    plan->outputs.items[lz_plan_output_of(plan, plan->pins.items[i].value)] = plan->pins.items[i];
  for (int i = 0; i < plan->outputs.count; i++) {
    lz_program_output *output = &plan->outputs.items[i];
    int donor = info(plan, output->value)->parameter;
    const lz_node *input = donor >= 0 ? plan->parameters.items[donor] : NULL;
    if (output->value->node->prim == LZ_SHARD) {
      *output = (lz_program_output){output->value, -1, true, output->value->node->sharding};
    } else if (!output->is_pinned && input && input->sharding &&
               lz_type_equal(input->results->type, output->value->type)) {
      *output = (lz_program_output){output->value, -1, true, input->sharding};
    }
    lz_hash128_add(&plan->hash, (uintptr_t)output->sharding | output->is_pinned);
  }
}

static bool can_take(const lz_plan *plan, const lz_program_output *output, const lz_node *input) {
  return lz_type_equal(input->results->type, output->value->type) &&
         (!plan->assignment.is_partitioned || (output->is_pinned && output->sharding == input->sharding));
}

void lz_plan_finish(lz_plan *plan, bool may_donate) {
  mark_needed(plan);
  plan->may_donate = may_donate;
  plan->hash = (lz_hash128){0};
  lz_hash128_add(&plan->hash, lz_numerics_code(plan->numerics));
  if (plan->assignment.count)
    lz_hash128_add_bytes(&plan->hash, plan->assignment.devices, (size_t)plan->assignment.count);
  int value_count = 0;
  for (int i = 0; i < plan->graph->nodes.count; i++) {
    const lz_node *node = plan->graph->nodes.items[i];
    // A leaf is placed at its first use, so that an unused read of it leaves the hash alone.
    if (!is_needed(plan, node) || (node->operand_count == 0 && !info(plan, node->results)->is_wanted))
      continue;
    for (int j = 0; j < node->operand_count; j++)
      append(plan, node->operands[j]->node, may_donate, &value_count);
    append(plan, node, may_donate, &value_count);
  }
  if (plan->assignment.is_partitioned) pin_outputs(plan);
  // Of several updates of one input, the last takes it, since the others may still read it.
  for (int i = plan->outputs.count - 1; i >= 0; i--) {
    lz_program_output *output = &plan->outputs.items[i];
    int donor = info(plan, output->value)->parameter;
    if (donor >= 0 && !plan->donated.items[donor] && can_take(plan, output, plan->parameters.items[donor])) {
      plan->donated.items[donor] = true;
      output->donor = donor;
    }
    lz_hash128_add(&plan->hash, (uint64_t)info(plan, output->value)->number << 32 | (uint32_t)output->donor);
  }
}

uint64_t lz_plan_skeleton_hash(const lz_plan *plan) {
  lz_hash128 hash = {0};
  for (int i = 0; i < plan->nodes.count; i++) hash_node(plan, plan->nodes.items[i], false, &hash);
  for (int i = 0; i < plan->outputs.count; i++) {
    lz_hash128_add(&hash, (uint64_t)info(plan, plan->outputs.items[i].value)->number);
  }
  return hash.low;
}

double lz_plan_work(const lz_plan *plan) {
  double work = 0;
  for (int i = 0; i < plan->nodes.count; i++) work += lz_node_work(plan->nodes.items[i]);
  return work;
}

lz_program *lz_plan_to_program(const lz_plan *plan) {
  lz_program *program = lz_program_create();
  program->numerics = plan->numerics;
  program->assignment = plan->assignment;
  LZ_LIST(lz_value) copies = {0}, operands = {0};  // Copies are by number.
  LZ_RESERVE(copies, plan->graph->value_count + 1);
  LZ_INVARIANT(copies.items);
  for (int i = 0; i < plan->nodes.count; i++) {
    const lz_node *node = plan->nodes.items[i];
    operands.count = 0;
    for (int j = 0; j < node->operand_count; j++)
      LZ_PUSH(operands, copies.items[info(plan, node->operands[j])->number]);
    lz_value copy = lz_graph_add_copy(&program->graph, node, operands.items);
    for (int j = 0; j < node->result_count; j++) LZ_PUSH(copies, copy + j);
    if (lz_node_has(node, LZ_PRIM_PARAMETER)) LZ_PUSH(program->parameters, copy);
  }
  for (int i = 0; i < plan->outputs.count; i++) {
    lz_program_output output = plan->outputs.items[i];
    output.value = copies.items[info(plan, output.value)->number];
    LZ_PUSH(program->outputs, output);
  }
  free(copies.items);
  free(operands.items);
  return program;
}

void lz_plan_release(lz_plan *plan) {
  free(plan->values.items);
  free(plan->nodes.items);
  free(plan->parameters.items);
  free(plan->outputs.items);
  free(plan->pins.items);
  free(plan->donated.items);
}
