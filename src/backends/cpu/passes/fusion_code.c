// Writes the call for one group of elementwise nodes: its inputs as views, its instructions and their slots.
#include <string.h>

#include "backends/cpu/passes/fusion.h"
#include "backends/cpu/passes/fusion_ops.h"
#include "backends/cpu/passes/strided.h"

enum { NONE = -1, MAX_NODES = LZ_FUSION_MAX_OUTPUTS };

// Until slots are given out, a value is an input's index, or LZ_FUSION_MAX_INPUTS + an instruction's.
enum { MAX_VALUES = LZ_FUSION_MAX_INPUTS + LZ_FUSION_MAX_INSTRUCTIONS };

// Large, and never cleared: only the counted entries of each array are set.
typedef struct {
  lz_rewriter *rewriter;
  const lz_fusion_nodes *members;
  lz_fusion fusion;
  lz_fusion_input inputs[LZ_FUSION_MAX_INPUTS];
  lz_value buffers[LZ_FUSION_MAX_INPUTS];  // In the new graph.
  int buffer_count;
  lz_instruction code[LZ_FUSION_MAX_INSTRUCTIONS];
  int value_of[MAX_NODES], reads_inside[MAX_NODES];  // By member.
  int output_sources[LZ_FUSION_MAX_OUTPUTS], output_values[LZ_FUSION_MAX_OUTPUTS];
  int64_t output_elements[LZ_FUSION_MAX_OUTPUTS];
  lz_type output_types[LZ_FUSION_MAX_OUTPUTS];
} builder;

// ---- Inputs ----

// False if it takes too many dimensions.
static bool describe_shape(const lz_shape *shape, const lz_strided *view, lz_fusion_input *input) {
  int to = LZ_FUSION_RANK - 1;
  for (int dim = 0; dim < LZ_FUSION_RANK; dim++) {
    input->size[dim] = 1;
    input->stride[dim] = 0;
  }
  for (int dim = shape->rank - 1; dim >= 0; dim--) {
    if (shape->dims[dim] == 1) continue;
    if (input->size[to] != 1 && view->strides[dim] != input->size[to] * input->stride[to] && --to < 0)
      return false;
    if (input->size[to] == 1) input->stride[to] = view->strides[dim];
    input->size[to] *= shape->dims[dim];
  }
  input->offset = view->offset;
  return true;
}

static bool describe_view(lz_value x, const lz_strided *view, lz_fusion_input *input) {
  return describe_shape(&x->type->shape, view, input);
}

// The step from one part to the other is that of a dimension of size 2. Returns the array, or NULL.
static lz_value describe_joined(lz_value a, lz_value b, lz_fusion_input *input) {
  lz_strided view = lz_strided_trace(a);
  const lz_strided other = lz_strided_trace(b);
  const int last = lz_rank(a) - 1;
  if (view.base != other.base ||
      memcmp(view.strides, other.strides, (size_t)lz_rank(a) * sizeof(int64_t)) != 0)
    return NULL;
  const lz_shape shape = lz_shape_insert(lz_shape_of(a), last, 2);
  view.strides[last + 1] = view.strides[last];
  view.strides[last] = other.offset - view.offset;
  return describe_shape(&shape, &view, input) ? view.base : NULL;
}

// Shorter runs are read slowly, and longer ones are copied faster.
bool lz_fusion_joins(lz_value a, lz_value b, int dim) {
  enum { SHORTEST_RUN = 8, LONGEST_RUN = 256 };
  return dim == lz_rank(a) - 1 && lz_rank(a) < LZ_MAX_RANK && lz_dim(a, dim) >= SHORTEST_RUN &&
         lz_dim(a, dim) <= LONGEST_RUN && lz_count(a) > 0 && lz_type_equal(a->type, b->type) &&
         lz_dtype_widen(lz_dtype_of(a)) == LZ_F32 && describe_joined(a, b, &(lz_fusion_input){0});
}

bool lz_fusion_copies(const lz_node *node) {
  lz_value x = node->results;
  if (node->prim != LZ_TRANSPOSE || lz_count(x) == 0 || lz_dtype_widen(lz_dtype_of(x)) != LZ_F32)
    return false;
  const lz_strided view = lz_strided_trace(x);
  return view.base != x && describe_view(x, &view, &(lz_fusion_input){0});
}

// Makes a view of an IOTA count its values instead of its elements. False if they do not step evenly, as when
// its rows are joined. An element's place has three digits, of which the second is its value, and none may
// carry into the next.
static bool view_values(lz_value x, lz_strided *view) {
  const int axis = (int)view->base->node->attrs[0];
  const int64_t length = lz_dim(view->base, axis);
  int64_t inner = 1;
  for (int dim = axis + 1; dim < lz_rank(view->base); dim++) inner *= lz_dim(view->base, dim);
  int64_t last_place = view->offset % inner, last_value = view->offset / inner % length;
  view->offset = last_value;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    last_place += (lz_dim(x, dim) - 1) * (view->strides[dim] % inner);
    view->strides[dim] = view->strides[dim] / inner % length;
    last_value += (lz_dim(x, dim) - 1) * view->strides[dim];
  }
  return last_place < inner && last_value < length && length < INT32_MAX;
}

// False if the IOTA has to be in memory.
static bool describe_positions(lz_value x, lz_strided view, lz_fusion_input *input) {
  const lz_dtype dtype = lz_dtype_of(x);
  if (dtype != LZ_I32 && dtype != LZ_U32 && dtype != LZ_I64 && dtype != LZ_F32) return false;
  const bool as_float = dtype == LZ_F32 || input->element == LZ_ELEMENT_I64_AS_FLOAT;
  lz_fusion_input positions = {as_float ? LZ_ELEMENT_POSITION_AS_FLOAT : LZ_ELEMENT_POSITION, NONE};
  if (!view_values(x, &view) || !describe_view(x, &view, &positions)) return false;
  *input = positions;
  return true;
}

static int buffer_for(builder *d, lz_value base) {
  lz_value buffer = d->rewriter->mapped[base->id];
  for (int i = 0; i < d->buffer_count; i++) {
    if (d->buffers[i] == buffer) return i;
  }
  d->buffers[d->buffer_count] = buffer;
  return d->buffer_count++;
}

static int add_input(builder *d, const lz_fusion_input *input) {
  for (int i = 0; i < d->fusion.input_count; i++) {
    if (d->inputs[i].buffer == input->buffer && memcmp(&d->inputs[i], input, sizeof *input) == 0) return i;
  }
  d->inputs[d->fusion.input_count] = *input;
  return (int)d->fusion.input_count++;
}

// A 16-bit float that is in memory anyway is widened as it is read.
static lz_strided view_for(const builder *d, lz_value x, lz_fusion_input *input) {
  const lz_strided narrow = lz_strided_trace_widened(x);
  if (lz_dtype_of(narrow.base) == lz_dtype_of(x)) return narrow;
  const lz_node *source = lz_strided_trace(d->rewriter->mapped[narrow.base->id]).base->node;
  if ((source->prim != LZ_KERNEL && source->prim != LZ_INPUT) ||
      !describe_view(x, &narrow, &(lz_fusion_input){0}))
    return lz_strided_trace(x);
  input->element = lz_fusion_element(narrow.base);
  return narrow;
}

static int input_for(builder *d, lz_value x, lz_element element) {
  lz_fusion_input input = {element, NONE};
  lz_strided view = view_for(d, x, &input);
  const lz_node *source = view.base->node;
  if (source->prim == LZ_CONSTANT) {
    input.offset = source->attrs[0];
  } else {
    if (source->prim != LZ_IOTA || !describe_positions(x, view, &input)) {
      if (!describe_view(x, &view, &input)) {
        view = lz_strided_whole(x);
        describe_view(x, &view, &input);
      }
      input.buffer = buffer_for(d, view.base);
    }
    if (lz_count(x) == 1) input.size[LZ_FUSION_RANK - 1] = d->fusion.count;
  }
  return add_input(d, &input);
}

static int joined_input_for(builder *d, const lz_node *concat) {
  lz_fusion_input input = {lz_fusion_element(concat->results)};
  input.buffer = buffer_for(d, describe_joined(concat->operands[0], concat->operands[1], &input));
  return add_input(d, &input);
}

// ---- Instructions ----

// The member that computes an operand is most often the one before its reader.
static int find_earlier_member(const builder *d, int reader, lz_value x) {
  int member = reader - 1;
  while (member > NONE && d->members->nodes[member] != x->node) member--;
  return member;
}

static int read_operand(builder *d, int reader, int operand) {
  const lz_node *node = d->members->nodes[reader];
  lz_value x = node->operands[operand];
  const int member = find_earlier_member(d, reader, x);
  if (member == NONE) return input_for(d, x, lz_fusion_operand_element(node, x));
  d->reads_inside[member]++;
  return d->value_of[member];
}

static int add_instruction(builder *d, int op, int a, int b, int c) {
  d->code[d->fusion.instruction_count] = (lz_instruction){(uint8_t)op, 0, (uint8_t)a, (uint8_t)b, (uint8_t)c};
  return LZ_FUSION_MAX_INPUTS + (int)d->fusion.instruction_count++;
}

static int write_member(builder *d, int member) {
  const lz_node *node = d->members->nodes[member];
  d->reads_inside[member] = 0;
  if (node->prim == LZ_TRANSPOSE) return input_for(d, node->results, lz_fusion_element(node->results));
  if (node->prim == LZ_CONCAT) return joined_input_for(d, node);
  const int a = read_operand(d, member, 0);
  if (node->prim == LZ_RESHAPE) return a;
  const int b = node->operand_count > 1 ? read_operand(d, member, 1) : a;
  const int c = node->operand_count > 2 ? read_operand(d, member, 2) : a;
  const lz_fused_node fused =
      lz_fusion_translate(node, find_earlier_member(d, member, node->operands[0]) != NONE);
  const int left = fused.swaps_operands ? b : a, right = fused.swaps_operands ? a : b;
  const int wide = fused.op == LZ_FUSION_COPY ? a : add_instruction(d, fused.op, left, right, c);
  return fused.narrowing == LZ_FUSION_COPY ? wide : add_instruction(d, fused.narrowing, wide, wide, wide);
}

// ---- Outputs and slots ----

// A reshape shares its operand's.
static int find_output(const builder *d, int member) {
  const lz_dtype dtype = lz_dtype_of(d->members->nodes[member]->results);
  for (int i = 0; i < d->fusion.output_count; i++) {
    if (d->output_sources[i] == d->value_of[member] && d->output_types[i].dtype == dtype &&
        d->output_elements[i] != LZ_ELEMENT_BLOCK_SUM)
      return i;
  }
  return NONE;
}

// A transpose or a widened number is the same value as an input or another output, so it is copied.
static int add_output(builder *d, int member) {
  lz_value x = d->members->nodes[member]->results;
  const int value = d->value_of[member], output = (int)d->fusion.output_count++;
  bool is_taken = value < LZ_FUSION_MAX_INPUTS;
  for (int i = 0; i < output; i++) is_taken |= d->output_sources[i] == value;
  d->output_sources[output] = value;
  d->output_values[output] = is_taken ? add_instruction(d, LZ_FUSION_COPY, value, value, value) : value;
  d->output_elements[output] = lz_fusion_element(x);
  d->output_types[output] = *x->type;
  if (d->members->block_sums[member]) {
    d->output_elements[output] = LZ_ELEMENT_BLOCK_SUM;
    d->output_types[output] = LZ_FLOATS(LZ_SHAPE(lz_ceil_div(lz_count(x), LZ_FUSION_BLOCK)));
  }
  return output;
}

// A temporary's slot is free again for the instruction that reads it last.
static void give_slots(builder *d) {
  int16_t slot_of[MAX_VALUES];
  uint8_t last_read[MAX_VALUES] = {0}, busy_until[LZ_FUSION_MAX_SLOTS] = {0};
  const int first_temporary = (int)(d->fusion.input_count + d->fusion.output_count);
  for (int i = 0; i < MAX_VALUES; i++) slot_of[i] = (int16_t)(i < LZ_FUSION_MAX_INPUTS ? i : NONE);
  for (int i = 0; i < d->fusion.output_count; i++)
    slot_of[d->output_values[i]] = (int16_t)(d->fusion.input_count + i);
  for (int i = 0; i < d->fusion.instruction_count; i++)
    last_read[d->code[i].a] = last_read[d->code[i].b] = last_read[d->code[i].c] = (uint8_t)i;
  d->fusion.slot_count = first_temporary;
  for (int i = 0; i < d->fusion.instruction_count; i++) {
    int16_t *slot = &slot_of[LZ_FUSION_MAX_INPUTS + i];
    if (*slot == NONE) {
      for (*slot = (int16_t)first_temporary; busy_until[*slot] > i;) ++*slot;
      busy_until[*slot] = last_read[LZ_FUSION_MAX_INPUTS + i];
      d->fusion.slot_count = lz_max64(d->fusion.slot_count, *slot + 1);
    }
    lz_instruction *step = &d->code[i];
    *step = (lz_instruction){step->op, (uint8_t)*slot, (uint8_t)slot_of[step->a], (uint8_t)slot_of[step->b],
                             (uint8_t)slot_of[step->c]};
  }
}

static lz_value add_call(const builder *d) {
  lz_fusion_storage params;
  const lz_fusion *fusion = memcpy(&params, &d->fusion, sizeof d->fusion);
  memcpy((void *)lz_fusion_inputs(fusion), d->inputs, (size_t)fusion->input_count * sizeof *d->inputs);
  memcpy((void *)lz_fusion_output_elements(fusion), d->output_elements,
         (size_t)fusion->output_count * sizeof(int64_t));
  memcpy((void *)lz_fusion_instructions(fusion), d->code,
         (size_t)fusion->instruction_count * sizeof *d->code);
  return lz_place_call_in(d->rewriter->graph, LZ_CALL_FUSION, fusion,
                          &(lz_node_spec){.operands = d->buffers,
                                          .operand_count = d->buffer_count,
                                          .types = d->output_types,
                                          .type_count = (int)fusion->output_count});
}

void lz_place_fusion(lz_rewriter *rewriter, const lz_fusion_nodes *members) {
  builder d;
  d.rewriter = rewriter;
  d.members = members;
  d.fusion = (lz_fusion){lz_count(members->nodes[0]->results)};
  d.buffer_count = 0;
  const int count = members->count;
  for (int i = 0; i < count; i++) d.value_of[i] = write_member(&d, i);
  int own_output[MAX_NODES] = {0};
  for (int i = 0; i < count; i++) {
    const bool is_read_outside = rewriter->uses[members->nodes[i]->results->id] > d.reads_inside[i];
    if (members->block_sums[i] || (is_read_outside && find_output(&d, i) == NONE))
      own_output[i] = add_output(&d, i);
  }
  give_slots(&d);
  lz_value results = add_call(&d);
  for (int i = 0; !rewriter->graph->error && i < count; i++) {
    lz_value x = members->nodes[i]->results;
    if (members->block_sums[i]) *members->block_sums[i] = results + own_output[i];
    // Also if only a reshape reads it, because later views look through that.
    const int output = find_output(&d, i);
    if (output != NONE) rewriter->mapped[x->id] = lz_reshape(results + output, lz_shape_of(x));
  }
}
