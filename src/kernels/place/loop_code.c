// Writes the call for one group of elementwise nodes: its inputs as views, its instructions and their slots.
#include <stdlib.h>
#include <string.h>

#include "kernels/place/loops.h"
#include "kernels/place/strided.h"

enum { NONE = -1, MAX_NODES = LZ_LOOP_MAX_OUTPUTS };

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
#define SAME(NAME) [LZ_##NAME] = LZ_LOOP_##NAME
static const lz_loop_op on_masks[LZ_PRIM_COUNT] = {
    SAME(AND), SAME(OR), SAME(XOR), SAME(NOT), SAME(SELECT), [LZ_CONVERT] = LZ_LOOP_MASK_TO_NUMBER};
static const lz_loop_op on_floats[LZ_PRIM_COUNT] = {
    SAME(ADD),   SAME(SUB),      SAME(MUL),  SAME(DIV),   SAME(MAX), SAME(MIN),   SAME(NEG),
    SAME(ABS),   SAME(SIGN),     SAME(SQRT), SAME(RSQRT), SAME(EXP), SAME(EXPM1), SAME(LOG),
    SAME(LOG1P), SAME(LOGISTIC), SAME(TANH), SAME(ERF),   SAME(SIN), SAME(COS)};

static int operation_of(const lz_node *node) {
  static const int comparisons[] = {[LZ_EQ] = LZ_LOOP_EQ, [LZ_NE] = LZ_LOOP_NE, [LZ_LT] = LZ_LOOP_LT,
                                    [LZ_LE] = LZ_LOOP_LE, [LZ_GT] = LZ_LOOP_LT, [LZ_GE] = LZ_LOOP_LE};
  const bool reads_masks = lz_dtype_of(node->operands[0]) == LZ_BOOL;
  if (!reads_masks && node->prim == LZ_COMPARE) return comparisons[node->attrs[0]];
  if (!reads_masks && node->prim == LZ_CONVERT)
    return lz_dtype_of(node->results) == LZ_BF16 ? LZ_LOOP_ROUND_TO_BF16 : LZ_LOOP_COPY;
  const lz_loop_op op = (reads_masks ? on_masks : on_floats)[node->prim];
  return op == LZ_LOOP_COPY ? NONE : (int)op;
}

static bool swaps_operands(const lz_node *node) {
  return node->prim == LZ_COMPARE && (node->attrs[0] == LZ_GT || node->attrs[0] == LZ_GE);
}

static bool needs_rounding(const lz_node *node) {
  const lz_prim prim = node->prim;
  return lz_dtype_of(node->results) == LZ_BF16 && prim != LZ_CONVERT && prim != LZ_SELECT && prim != LZ_NEG &&
         prim != LZ_ABS && prim != LZ_MAX && prim != LZ_MIN;
}

bool lz_loop_computes(const lz_node *node) {
  return lz_node_has(node, LZ_PRIM_ELEMENTWISE) && lz_count(node->results) > 0 &&
         element_of(node->results) != NONE && element_of(node->operands[0]) != NONE &&
         operation_of(node) != NONE;
}

// ---- The loop being written ----

// Until slots are given out, a value is an input's index, or LZ_LOOP_MAX_INPUTS + an instruction's.
enum { MAX_STEPS = 3 * MAX_NODES, MAX_VALUES = LZ_LOOP_MAX_INPUTS + MAX_STEPS };

typedef struct {
  lz_rewriter *rewriter;
  const lz_loop_nodes *members;
  lz_loop loop;
  lz_loop_input inputs[LZ_LOOP_MAX_INPUTS];
  lz_value buffers[LZ_LOOP_MAX_INPUTS];  // In the new graph.
  int buffer_count;
  lz_instruction code[MAX_STEPS];
  int value_of[MAX_NODES], reads_inside[MAX_NODES];  // By member.
  int output_sources[LZ_LOOP_MAX_OUTPUTS], output_values[LZ_LOOP_MAX_OUTPUTS];
  int64_t output_elements[LZ_LOOP_MAX_OUTPUTS];
  lz_type output_types[LZ_LOOP_MAX_OUTPUTS];
} draft;

// False if it takes too many dimensions.
static bool describe_view(lz_value x, const lz_strided *view, lz_loop_input *input) {
  int to = LZ_LOOP_RANK - 1;
  for (int dim = 0; dim < LZ_LOOP_RANK; dim++) {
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

bool lz_loop_copies(const lz_node *node) {
  lz_value x = node->results;
  if (node->prim != LZ_TRANSPOSE || lz_count(x) == 0 || !lz_is(x, LZ_KIND_FLOAT) || element_of(x) == NONE)
    return false;
  const lz_strided view = lz_strided_trace(x);
  return view.base != x && describe_view(x, &view, &(lz_loop_input){0});
}

static uint32_t constant_bits(lz_value x) {
  const uint64_t word = ((const lz_bits *)lz_node_attrs(x->node))->words[0];
  if (lz_dtype_of(x) == LZ_BOOL) return word ? UINT32_MAX : 0;
  return (uint32_t)(lz_dtype_of(x) == LZ_BF16 ? word << 16 : word);
}

static int buffer_for(draft *d, lz_value base) {
  lz_value buffer = d->rewriter->mapped[base->id];
  for (int i = 0; i < d->buffer_count; i++) {
    if (d->buffers[i] == buffer) return i;
  }
  d->buffers[d->buffer_count] = buffer;
  return d->buffer_count++;
}

static int input_for(draft *d, lz_value x) {
  lz_loop_input input = {element_of(x)};
  lz_strided view = lz_strided_trace(x);
  if (!describe_view(x, &view, &input)) {
    view = lz_strided_whole(x);
    describe_view(x, &view, &input);
  }
  if (lz_count(x) == 1) input.size[LZ_LOOP_RANK - 1] = d->loop.count;
  if (view.base->node->prim == LZ_CONSTANT) {
    input = (lz_loop_input){input.element, NONE, constant_bits(view.base)};
  } else {
    input.buffer = buffer_for(d, view.base);
  }
  for (int i = 0; i < d->loop.input_count; i++) {
    if (memcmp(&d->inputs[i], &input, sizeof input) == 0) return i;
  }
  d->inputs[d->loop.input_count] = input;
  return (int)d->loop.input_count++;
}

static int read_operand(draft *d, lz_value x) {
  for (int i = 0; i < d->members->count; i++) {
    if (d->members->nodes[i] != x->node) continue;
    d->reads_inside[i]++;
    return d->value_of[i];
  }
  return input_for(d, x);
}

static int add_instruction(draft *d, int op, int a, int b, int c) {
  d->code[d->loop.instruction_count] = (lz_instruction){(uint8_t)op, 0, (uint8_t)a, (uint8_t)b, (uint8_t)c};
  return LZ_LOOP_MAX_INPUTS + (int)d->loop.instruction_count++;
}

static int write_node(draft *d, const lz_node *node) {
  if (node->prim == LZ_TRANSPOSE) return input_for(d, node->results);
  const int a = read_operand(d, node->operands[0]);
  const int b = node->operand_count > 1 ? read_operand(d, node->operands[1]) : a;
  const int c = node->operand_count > 2 ? read_operand(d, node->operands[2]) : a;
  if (node->prim == LZ_RESHAPE || operation_of(node) == LZ_LOOP_COPY) return a;
  const bool swaps = swaps_operands(node);
  const int result = add_instruction(d, operation_of(node), swaps ? b : a, swaps ? a : b, c);
  return needs_rounding(node) ? add_instruction(d, LZ_LOOP_ROUND_TO_BF16, result, result, result) : result;
}

// A reshape shares its operand's.
static int find_output(const draft *d, int member) {
  for (int i = 0; i < d->loop.output_count; i++) {
    if (d->output_sources[i] == d->value_of[member] &&
        d->output_elements[i] == element_of(d->members->nodes[member]->results))
      return i;
  }
  return NONE;
}

// A transpose or a widened bfloat16 is the same value as an input or another output, so it is copied.
static void add_output(draft *d, int member) {
  lz_value x = d->members->nodes[member]->results;
  const int value = d->value_of[member], output = (int)d->loop.output_count++;
  bool is_taken = value < LZ_LOOP_MAX_INPUTS;
  for (int i = 0; i < output; i++) is_taken |= d->output_sources[i] == value;
  d->output_sources[output] = value;
  d->output_values[output] = is_taken ? add_instruction(d, LZ_LOOP_COPY, value, value, value) : value;
  d->output_elements[output] = element_of(x);
  d->output_types[output] = *x->type;
}

// A temporary's slot is free again for the instruction that reads it last.
static void give_slots(draft *d) {
  int slot_of[MAX_VALUES], last_read[MAX_VALUES] = {0}, busy_until[LZ_LOOP_MAX_SLOTS] = {0};
  const int first_temporary = (int)(d->loop.input_count + d->loop.output_count);
  for (int i = 0; i < MAX_VALUES; i++) slot_of[i] = i < LZ_LOOP_MAX_INPUTS ? i : NONE;
  for (int i = 0; i < d->loop.output_count; i++) slot_of[d->output_values[i]] = (int)d->loop.input_count + i;
  for (int i = 0; i < d->loop.instruction_count; i++)
    last_read[d->code[i].a] = last_read[d->code[i].b] = last_read[d->code[i].c] = i;
  d->loop.slot_count = first_temporary;
  for (int i = 0; i < d->loop.instruction_count; i++) {
    int *slot = &slot_of[LZ_LOOP_MAX_INPUTS + i];
    if (*slot == NONE) {
      for (*slot = first_temporary; busy_until[*slot] > i;) ++*slot;
      busy_until[*slot] = last_read[LZ_LOOP_MAX_INPUTS + i];
      d->loop.slot_count = lz_max64(d->loop.slot_count, *slot + 1);
    }
    lz_instruction *step = &d->code[i];
    *step = (lz_instruction){step->op, (uint8_t)*slot, (uint8_t)slot_of[step->a], (uint8_t)slot_of[step->b],
                             (uint8_t)slot_of[step->c]};
  }
}

static lz_value add_call(const draft *d) {
  lz_loop *loop = lz_alloc(sizeof(lz_loop) + sizeof d->inputs + sizeof d->output_elements + sizeof d->code);
  *loop = d->loop;
  memcpy((void *)lz_loop_inputs(loop), d->inputs, (size_t)loop->input_count * sizeof *d->inputs);
  memcpy((void *)lz_loop_output_elements(loop), d->output_elements,
         (size_t)loop->output_count * sizeof(int64_t));
  memcpy((void *)lz_loop_instructions(loop), d->code, (size_t)loop->instruction_count * sizeof *d->code);
  lz_value results = lz_place_call(LZ_CALL_LOOP, loop,
                                   &(lz_node_spec){.operands = d->buffers,
                                                   .operand_count = d->buffer_count,
                                                   .types = d->output_types,
                                                   .type_count = (int)loop->output_count});
  free(loop);
  return results;
}

void lz_place_loop(lz_rewriter *rewriter, const lz_loop_nodes *members) {
  draft *d = lz_alloc(sizeof(draft));
  d->rewriter = rewriter;
  d->members = members;
  d->loop.count = lz_count(members->nodes[0]->results);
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
