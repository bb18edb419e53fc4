// Writes the call for one group of elementwise nodes: its inputs as views, its instructions and their slots.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/passes/fusion.h"
#include "backends/cpu/passes/strided.h"

enum { NONE = -1, MAX_NODES = LZ_FUSION_MAX_OUTPUTS };

// ---- Operations ----

static int element_of(lz_value x) {
  switch (lz_dtype_of(x)) {
    case LZ_F32: return LZ_ELEMENT_F32;
    case LZ_BF16: return LZ_ELEMENT_BF16;
    case LZ_BOOL: return LZ_ELEMENT_BOOL;
    default: return NONE;
  }
}

// A copy, which is 0, stands for a primitive that has no operation.
#define SAME(NAME) [LZ_##NAME] = LZ_FUSION_##NAME
static const lz_fusion_op on_masks[LZ_PRIM_COUNT] = {
    SAME(AND), SAME(OR), SAME(XOR), SAME(NOT), SAME(SELECT), [LZ_CONVERT] = LZ_FUSION_MASK_TO_NUMBER};
static const lz_fusion_op on_floats[LZ_PRIM_COUNT] = {
    SAME(ADD),   SAME(SUB),      SAME(MUL),  SAME(DIV),   SAME(MAX), SAME(MIN),   SAME(NEG),
    SAME(ABS),   SAME(SIGN),     SAME(SQRT), SAME(RSQRT), SAME(EXP), SAME(EXPM1), SAME(LOG),
    SAME(LOG1P), SAME(LOGISTIC), SAME(TANH), SAME(ERF),   SAME(SIN), SAME(COS)};

static int operation_of(const lz_node *node) {
  static const int comparisons[] = {[LZ_EQ] = LZ_FUSION_EQ, [LZ_NE] = LZ_FUSION_NE, [LZ_LT] = LZ_FUSION_LT,
                                    [LZ_LE] = LZ_FUSION_LE, [LZ_GT] = LZ_FUSION_LT, [LZ_GE] = LZ_FUSION_LE};
  const bool reads_masks = lz_dtype_of(node->operands[0]) == LZ_BOOL;
  if (!reads_masks && node->prim == LZ_COMPARE) return comparisons[node->attrs[0]];
  if (!reads_masks && node->prim == LZ_CONVERT)
    return lz_dtype_of(node->results) == LZ_BF16 ? LZ_FUSION_ROUND_TO_BF16 : LZ_FUSION_COPY;
  const lz_fusion_op op = (reads_masks ? on_masks : on_floats)[node->prim];
  return op == LZ_FUSION_COPY ? NONE : (int)op;
}

static bool swaps_operands(const lz_node *node) {
  return node->prim == LZ_COMPARE && (node->attrs[0] == LZ_GT || node->attrs[0] == LZ_GE);
}

static bool needs_rounding(const lz_node *node) {
  const lz_prim prim = node->prim;
  return lz_dtype_of(node->results) == LZ_BF16 && prim != LZ_CONVERT && prim != LZ_SELECT && prim != LZ_NEG &&
         prim != LZ_ABS && prim != LZ_MAX && prim != LZ_MIN;
}

bool lz_fusion_computes(const lz_node *node) {
  return lz_node_has(node, LZ_PRIM_ELEMENTWISE) && lz_count(node->results) > 0 &&
         element_of(node->results) != NONE && element_of(node->operands[0]) != NONE &&
         operation_of(node) != NONE;
}

// ---- The fusion being written ----

// Until slots are given out, a value is an input's index, or LZ_FUSION_MAX_INPUTS + an instruction's.
enum { MAX_STEPS = 3 * MAX_NODES, MAX_VALUES = LZ_FUSION_MAX_INPUTS + MAX_STEPS };

typedef struct {
  lz_rewriter *rewriter;
  const lz_fusion_nodes *members;
  lz_fusion fusion;
  lz_fusion_input inputs[LZ_FUSION_MAX_INPUTS];
  lz_value buffers[LZ_FUSION_MAX_INPUTS];  // In the new graph.
  int buffer_count;
  lz_instruction code[MAX_STEPS];
  int value_of[MAX_NODES], reads_inside[MAX_NODES];  // By member.
  int output_sources[LZ_FUSION_MAX_OUTPUTS], output_values[LZ_FUSION_MAX_OUTPUTS];
  int64_t output_elements[LZ_FUSION_MAX_OUTPUTS];
  lz_type output_types[LZ_FUSION_MAX_OUTPUTS];
} builder;

// False if it takes too many dimensions.
static bool describe_view(lz_value x, const lz_strided *view, lz_fusion_input *input) {
  int to = LZ_FUSION_RANK - 1;
  for (int dim = 0; dim < LZ_FUSION_RANK; dim++) {
    input->size[dim] = 1;
    input->stride[dim] = 0;
  }
  for (int dim = lz_rank(x) - 1; dim >= 0; dim--) {
    if (lz_dim(x, dim) == 1) continue;
    if (input->size[to] != 1 && view->strides[dim] != input->size[to] * input->stride[to] && --to < 0)
      return false;
    if (input->size[to] == 1) input->stride[to] = view->strides[dim];
    input->size[to] *= lz_dim(x, dim);
  }
  input->offset = view->offset;
  return true;
}

bool lz_fusion_copies(const lz_node *node) {
  lz_value x = node->results;
  if (node->prim != LZ_TRANSPOSE || lz_count(x) == 0 || !lz_is(x, LZ_KIND_FLOAT) || element_of(x) == NONE)
    return false;
  const lz_strided view = lz_strided_trace(x);
  return view.base != x && describe_view(x, &view, &(lz_fusion_input){0});
}

static uint32_t constant_bits(lz_value x) {
  const uint64_t word = ((const lz_bits *)lz_node_attrs(x->node))->words[0];
  if (lz_dtype_of(x) == LZ_BOOL) return word ? UINT32_MAX : 0;
  return (uint32_t)(lz_dtype_of(x) == LZ_BF16 ? word << 16 : word);
}

static int buffer_for(builder *d, lz_value base) {
  lz_value buffer = d->rewriter->mapped[base->id];
  for (int i = 0; i < d->buffer_count; i++) {
    if (d->buffers[i] == buffer) return i;
  }
  d->buffers[d->buffer_count] = buffer;
  return d->buffer_count++;
}

static int input_for(builder *d, lz_value x) {
  lz_fusion_input input = {element_of(x)};
  lz_strided view = lz_strided_trace(x);
  if (!describe_view(x, &view, &input)) {
    view = lz_strided_whole(x);
    describe_view(x, &view, &input);
  }
  if (lz_count(x) == 1) input.size[LZ_FUSION_RANK - 1] = d->fusion.count;
  if (view.base->node->prim == LZ_CONSTANT) {
    input = (lz_fusion_input){input.element, NONE, constant_bits(view.base)};
  } else {
    input.buffer = buffer_for(d, view.base);
  }
  for (int i = 0; i < d->fusion.input_count; i++) {
    if (memcmp(&d->inputs[i], &input, sizeof input) == 0) return i;
  }
  d->inputs[d->fusion.input_count] = input;
  return (int)d->fusion.input_count++;
}

static int read_operand(builder *d, lz_value x) {
  for (int i = 0; i < d->members->count; i++) {
    if (d->members->nodes[i] != x->node) continue;
    d->reads_inside[i]++;
    return d->value_of[i];
  }
  return input_for(d, x);
}

static int add_instruction(builder *d, int op, int a, int b, int c) {
  d->code[d->fusion.instruction_count] = (lz_instruction){(uint8_t)op, 0, (uint8_t)a, (uint8_t)b, (uint8_t)c};
  return LZ_FUSION_MAX_INPUTS + (int)d->fusion.instruction_count++;
}

static int write_node(builder *d, const lz_node *node) {
  if (node->prim == LZ_TRANSPOSE) return input_for(d, node->results);
  const int a = read_operand(d, node->operands[0]);
  const int b = node->operand_count > 1 ? read_operand(d, node->operands[1]) : a;
  const int c = node->operand_count > 2 ? read_operand(d, node->operands[2]) : a;
  if (node->prim == LZ_RESHAPE || operation_of(node) == LZ_FUSION_COPY) return a;
  const bool swaps = swaps_operands(node);
  const int result = add_instruction(d, operation_of(node), swaps ? b : a, swaps ? a : b, c);
  return needs_rounding(node) ? add_instruction(d, LZ_FUSION_ROUND_TO_BF16, result, result, result) : result;
}

// A reshape shares its operand's.
static int find_output(const builder *d, int member) {
  for (int i = 0; i < d->fusion.output_count; i++) {
    if (d->output_sources[i] == d->value_of[member] &&
        d->output_elements[i] == element_of(d->members->nodes[member]->results))
      return i;
  }
  return NONE;
}

// A transpose or a widened bfloat16 is the same value as an input or another output, so it is copied.
static void add_output(builder *d, int member) {
  lz_value x = d->members->nodes[member]->results;
  const int value = d->value_of[member], output = (int)d->fusion.output_count++;
  bool is_taken = value < LZ_FUSION_MAX_INPUTS;
  for (int i = 0; i < output; i++) is_taken |= d->output_sources[i] == value;
  d->output_sources[output] = value;
  d->output_values[output] = is_taken ? add_instruction(d, LZ_FUSION_COPY, value, value, value) : value;
  d->output_elements[output] = element_of(x);
  d->output_types[output] = *x->type;
}

// A temporary's slot is free again for the instruction that reads it last.
static void give_slots(builder *d) {
  int slot_of[MAX_VALUES], last_read[MAX_VALUES] = {0}, busy_until[LZ_FUSION_MAX_SLOTS] = {0};
  const int first_temporary = (int)(d->fusion.input_count + d->fusion.output_count);
  for (int i = 0; i < MAX_VALUES; i++) slot_of[i] = i < LZ_FUSION_MAX_INPUTS ? i : NONE;
  for (int i = 0; i < d->fusion.output_count; i++)
    slot_of[d->output_values[i]] = (int)d->fusion.input_count + i;
  for (int i = 0; i < d->fusion.instruction_count; i++)
    last_read[d->code[i].a] = last_read[d->code[i].b] = last_read[d->code[i].c] = i;
  d->fusion.slot_count = first_temporary;
  for (int i = 0; i < d->fusion.instruction_count; i++) {
    int *slot = &slot_of[LZ_FUSION_MAX_INPUTS + i];
    if (*slot == NONE) {
      for (*slot = first_temporary; busy_until[*slot] > i;) ++*slot;
      busy_until[*slot] = last_read[LZ_FUSION_MAX_INPUTS + i];
      d->fusion.slot_count = lz_max64(d->fusion.slot_count, *slot + 1);
    }
    lz_instruction *step = &d->code[i];
    *step = (lz_instruction){step->op, (uint8_t)*slot, (uint8_t)slot_of[step->a], (uint8_t)slot_of[step->b],
                             (uint8_t)slot_of[step->c]};
  }
}

static lz_value add_call(const builder *d) {
  lz_fusion *fusion =
      lz_alloc(sizeof(lz_fusion) + sizeof d->inputs + sizeof d->output_elements + sizeof d->code);
  *fusion = d->fusion;
  memcpy((void *)lz_fusion_inputs(fusion), d->inputs, (size_t)fusion->input_count * sizeof *d->inputs);
  memcpy((void *)lz_fusion_output_elements(fusion), d->output_elements,
         (size_t)fusion->output_count * sizeof(int64_t));
  memcpy((void *)lz_fusion_instructions(fusion), d->code,
         (size_t)fusion->instruction_count * sizeof *d->code);
  lz_value results = lz_place_call(LZ_CALL_FUSION, fusion,
                                   &(lz_node_spec){.operands = d->buffers,
                                                   .operand_count = d->buffer_count,
                                                   .types = d->output_types,
                                                   .type_count = (int)fusion->output_count});
  free(fusion);
  return results;
}

void lz_place_fusion(lz_rewriter *rewriter, const lz_fusion_nodes *members) {
  builder *d = lz_alloc(sizeof(builder));
  d->rewriter = rewriter;
  d->members = members;
  d->fusion.count = lz_count(members->nodes[0]->results);
  for (int i = 0; i < members->count; i++) d->value_of[i] = write_node(d, members->nodes[i]);
  for (int i = 0; i < members->count; i++) {
    if (rewriter->uses[members->nodes[i]->results->id] > d->reads_inside[i] && find_output(d, i) == NONE)
      add_output(d, i);
  }
  give_slots(d);
  // What has only constants to read is left for XLA to fold.
  lz_value results = d->buffer_count ? add_call(d) : NULL;
  for (int i = 0; results && !rewriter->graph->error && i < members->count; i++) {
    lz_value x = members->nodes[i]->results;
    const int output = find_output(d, i);
    if (output != NONE) rewriter->mapped[x->id] = lz_reshape(results + output, lz_shape_of(x));
  }
  free(d);
}
