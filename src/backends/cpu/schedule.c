// Turns a program's nodes into instructions.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/executable.h"
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"
#include "backends/cpu/reference/evaluate.h"

typedef struct {
  lz_slot_view view;
  int first_output;  // 1 + the first output that it is.
  bool is_folded;    // A cast that its reduction makes by itself.
} value_info;

typedef struct {
  lz_executable *executable;
  lz_arena *arena;
  value_info *values;  // By id.
  int *next_output;    // By output: 1 + the next that is the same value.
} scheduler;

static int add_slot(scheduler *s, const lz_type *type, int made) {
  LZ_PUSH(s->executable->slots,
          (lz_slot){
              .bytes = lz_type_bytes(type), .made = made, .last_read = made, .parameter = -1, .output = -1});
  return s->executable->slots.count - 1;
}

static lz_slot *slot_at(const scheduler *s, int slot) { return &s->executable->slots.items[slot]; }

// `operands` must be in the arena. Its results' slots are the next to be added.
static int add_instruction(scheduler *s, lz_cpu_instruction instruction) {
  lz_executable *executable = s->executable;
  const int index = executable->instructions.count;
  for (int i = 0; i < instruction.operand_count; i++) {
    lz_slot *read = slot_at(s, instruction.operands[i].slot);
    if (read->output < 0) read->last_read = index;
  }
  instruction.first_result = executable->slots.count;
  LZ_PUSH(executable->instructions, instruction);
  executable->most_operands = (int)lz_max64(executable->most_operands, instruction.operand_count);
  return index;
}

static lz_slot_view *new_operands(const scheduler *s, int count) {
  return lz_arena_alloc(s->arena, (size_t)count * sizeof(lz_slot_view));
}

static lz_slot_view add_copy(scheduler *s, lz_value x) {
  lz_slot_view *operand = new_operands(s, 1);
  *operand = s->values[x->id].view;
  const int made = add_instruction(
      s,
      (lz_cpu_instruction){
          .action = LZ_DO_COPY, .type = x->type, .operands = operand, .operand_count = 1, .result_count = 1});
  return (lz_slot_view){add_slot(s, x->type, made)};
}

// Later readers get the copy too.
static lz_slot_view row_major(scheduler *s, lz_value x) {
  if (s->values[x->id].view.strides) s->values[x->id].view = add_copy(s, x);
  return s->values[x->id].view;
}

// ---- Nodes that need no instruction ----

static const int64_t *keep_strides(const scheduler *s, lz_value x, const int64_t *strides) {
  bool is_row_major = true;
  int64_t expected = 1;
  for (int dim = lz_rank(x) - 1; dim >= 0; expected *= lz_dim(x, dim--))
    is_row_major &= lz_dim(x, dim) == 1 || strides[dim] == expected;
  const size_t bytes = (size_t)lz_rank(x) * sizeof(int64_t);
  return is_row_major ? NULL : memcpy(lz_arena_alloc(s->arena, bytes), strides, bytes);
}

static lz_slot_view rearranged(scheduler *s, const lz_node *node) {
  lz_value operand = node->operands[0], x = node->results;
  lz_slot_view view = s->values[operand->id].view;
  if (node->prim == LZ_RESHAPE && !view.strides) return view;
  lz_strided from = lz_strided_whole(operand);
  if (view.strides) memcpy(from.strides, view.strides, (size_t)lz_rank(operand) * sizeof(int64_t));
  const lz_strided to = lz_strided_follow(&from, x);
  if (to.base == x) return row_major(s, operand);  // A reshape that strides cannot express.
  return (lz_slot_view){view.slot, view.offset + to.offset * lz_dtype_bytes(lz_dtype_of(x)),
                        keep_strides(s, x, to.strides)};
}

static lz_slot_view reinterpreted(scheduler *s, const lz_node *node) {
  const lz_slot_view view = row_major(s, node->operands[0]);
  return view.offset % lz_dtype_bytes(lz_dtype_of(node->results)) ? add_copy(s, node->operands[0]) : view;
}

// ---- The others ----

static lz_action action_of(const lz_node *node) {
  switch (node->prim) {
    case LZ_KERNEL: return LZ_DO_KERNEL;
    case LZ_FFT: return LZ_DO_FFT;
    case LZ_REPLICA_ID:
    case LZ_ALL_REDUCE:
    case LZ_REDUCE_SCATTER:
    case LZ_ALL_GATHER:
    case LZ_ALL_TO_ALL:
    case LZ_EXCHANGE_PAIRS: return LZ_DO_COLLECTIVE;
    default: return LZ_DO_EVALUATE;
  }
}

static void add_computation(scheduler *s, const lz_node *node) {
  lz_slot_view *operands = new_operands(s, node->operand_count);
  lz_cpu_instruction instruction = {.action = action_of(node),
                                    .node = node,
                                    .operands = operands,
                                    .operand_count = node->operand_count,
                                    .result_count = node->result_count};
  const bool updates = lz_updates_part(node);
  for (int i = 0; i < node->operand_count; i++) {
    lz_value x = node->operands[i];
    if (s->values[x->id].is_folded) {
      x = x->node->operands[0];
      instruction.action = LZ_DO_CONVERTING_REDUCE;
      instruction.type = x->type;
    }
    operands[i] = s->values[x->id].view;
    if (updates && i > 0 && operands[i].slot == operands[0].slot) {
      operands[i] = add_copy(s, x);  // Or else all of the array would have to be copied.
    } else if (operands[i].strides &&
               (instruction.action == LZ_DO_EVALUATE ? !lz_evaluates_strided(node, i)
                                                     : instruction.action != LZ_DO_CONVERTING_REDUCE)) {
      operands[i] = row_major(s, x);
    }
  }
  const int made = add_instruction(s, instruction);
  for (int i = 0; i < node->result_count; i++)
    s->values[node->results[i].id].view = (lz_slot_view){add_slot(s, node->results[i].type, made)};
}

static void add_node(scheduler *s, const lz_node *node) {
  lz_value x = node->results;
  lz_slot_view *view = &s->values[x->id].view;
  if (node->result_count == 1 && lz_count(x) == 0) {
    *view = (lz_slot_view){add_slot(s, x->type, -1)};
  } else if (node->prim == LZ_CONSTANT) {
    *view = (lz_slot_view){add_slot(s, x->type, -1)};
    slot_at(s, view->slot)->constant = node->attrs;
  } else if (node->prim == LZ_SHARD) {
    *view = s->values[node->operands[0]->id].view;
  } else if (node->prim == LZ_BITCAST) {
    *view = reinterpreted(s, node);
  } else if (lz_only_rearranges(node)) {
    *view = rearranged(s, node);
  } else if (!s->values[x->id].is_folded) {
    add_computation(s, node);
  }
}

// Each output needs a whole slot of its own.
static void add_outputs(scheduler *s, lz_value x) {
  for (int output = s->values[x->id].first_output - 1; output >= 0; output = s->next_output[output] - 1) {
    lz_slot_view view = s->values[x->id].view;
    const lz_slot *slot = slot_at(s, view.slot);
    if (lz_count(x) == 0) {
      view = (lz_slot_view){add_slot(s, x->type, -1)};
    } else if (view.strides || slot->bytes != lz_type_bytes(x->type) || slot->made < 0 || slot->output >= 0) {
      view = s->values[x->id].view = add_copy(s, x);
    }
    slot_at(s, view.slot)->output = output;
    slot_at(s, view.slot)->last_read = INT_MAX;
    s->executable->output_slots[output] = view.slot;
  }
}

void lz_schedule(lz_executable *executable) {
  lz_program *program = executable->program;
  lz_graph *graph = &program->graph;
  const size_t output_bytes = (size_t)program->outputs.count * sizeof(int);
  scheduler s = {executable, &graph->arena, lz_alloc((size_t)graph->value_count * sizeof(value_info)),
                 lz_alloc(output_bytes)};
  executable->output_slots = lz_arena_alloc(s.arena, output_bytes);
  for (int i = program->outputs.count - 1; i >= 0; i--) {
    value_info *info = &s.values[program->outputs.items[i].value->id];
    s.next_output[i] = info->first_output;
    info->first_output = i + 1;
  }
  int *uses = lz_program_count_uses(program);
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    if (lz_reduces_a_cast(node, uses)) s.values[node->operands[0]->id].is_folded = true;
  }
  for (int i = 0; i < program->parameters.count; i++) {
    lz_value parameter = program->parameters.items[i];
    s.values[parameter->id].view.slot = add_slot(&s, parameter->type, -1);
    slot_at(&s, i)->parameter = i;
  }
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    if (!lz_node_is_used(node, uses)) continue;
    if (!lz_node_has(node, LZ_PRIM_PARAMETER)) add_node(&s, node);
    for (int j = 0; j < node->result_count; j++) add_outputs(&s, node->results + j);
  }
  free(uses);
  free(s.values);
  free(s.next_output);
}
