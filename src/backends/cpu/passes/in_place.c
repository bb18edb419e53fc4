// Lets a fusion write over an input that nothing needs afterwards: a donated weight that it updates, or a
// temporary that only it reads. XLA would otherwise copy the first, and fetch fresh memory for the second.
// XLA adds a copy wherever it cannot see that this is safe, so a wrong choice here costs only time.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/passes/passes.h"

enum { MOST_EARLIER_READERS = LZ_CALL_MAX_OPERANDS - LZ_FUSION_MAX_INPUTS };

// By the id of a source value that is no reshape.
typedef struct {
  int reader_count;
  const lz_node *readers[MOST_EARLIER_READERS + 1];  // The first of them.
  bool is_output;
  lz_value donor;  // The parameter whose buffer it takes.
} usage;

static lz_value without_reshape(lz_value x) { return x->node->prim == LZ_RESHAPE ? x->node->operands[0] : x; }

static usage *find_usage(const lz_program *program) {
  usage *usages = lz_alloc((size_t)program->graph.value_count * sizeof(usage));
  for (int i = 0; i < program->graph.nodes.count; i++) {
    const lz_node *node = program->graph.nodes.items[i];
    for (int j = 0; node->prim != LZ_RESHAPE && j < node->operand_count; j++) {
      usage *use = &usages[without_reshape(node->operands[j])->id];
      if (use->reader_count < LZ_COUNT_OF(use->readers)) use->readers[use->reader_count] = node;
      use->reader_count++;
    }
  }
  for (int i = 0; i < program->outputs.count; i++) {
    const lz_program_output *output = &program->outputs.items[i];
    usage *use = &usages[without_reshape(output->value)->id];
    use->is_output = true;
    if (output->donor >= 0) use->donor = program->parameters.items[output->donor];
  }
  return usages;
}

// Whether the fusion reads the operand only in order, and no later than it writes the result.
static bool can_overwrite(const lz_node *node, int operand, int result) {
  const lz_fusion *fusion = lz_placed_params(node);
  lz_value x = node->operands[operand];
  if (lz_dtype_of(x) != lz_dtype_of(node->results + result) || lz_count(x) != fusion->count) return false;
  int slot = -1;
  for (int i = 0; i < fusion->input_count; i++) {
    const lz_fusion_input *input = &lz_fusion_inputs(fusion)[i];
    if (input->buffer != operand) continue;
    if (input->size[LZ_FUSION_RANK - 1] != fusion->count || input->stride[LZ_FUSION_RANK - 1] != 1)
      return false;
    slot = i;
  }
  bool is_written = false;
  for (int i = 0; i < fusion->instruction_count; i++) {
    const lz_instruction *step = &lz_fusion_instructions(fusion)[i];
    if (is_written && (step->a == slot || step->b == slot || step->c == slot)) return false;
    is_written |= step->target == fusion->input_count + result;
  }
  return true;
}

// Whether the fusion is its last reader, and reads it through one operand.
static bool is_last_reader(const lz_node *node, const usage *use) {
  const int count = use->reader_count;
  return !use->is_output && count <= LZ_COUNT_OF(use->readers) && use->readers[count - 1] == node &&
         (count == 1 || use->readers[count - 2] != node);
}

static bool is_worth_taking(const usage *usages, lz_value x, lz_value result) {
  if (usages[result->id].donor) return x == usages[result->id].donor;
  return x->node->prim == LZ_KERNEL && usages[x->id].reader_count == 1 && !usages[result->id].is_output;
}

typedef struct {
  lz_value operands[LZ_CALL_MAX_OPERANDS];
  int operand_count;
  lz_type types[LZ_CALL_MAX_RESULTS];
  uint64_t taken;  // A bit for each operand.
} call_draft;

// XLA orders the fusion after the other readers only if it depends on them, so it takes their results unread.
static void wait_for_readers(const lz_rewriter *rewriter, const usage *use, call_draft *call) {
  for (int i = 0; i < use->reader_count - 1 && call->operand_count < LZ_CALL_MAX_OPERANDS; i++) {
    const lz_node *reader = use->readers[i];
    if (reader->prim == LZ_KERNEL)
      call->operands[call->operand_count++] = rewriter->mapped[reader->results->id];
  }
}

static bool reuse_buffers(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                          lz_value *out_results) {
  if (lz_placed_call(node) != LZ_CALL_FUSION) return false;
  const usage *usages = rewriter->context;
  call_draft call = {.operand_count = node->operand_count};
  memcpy((void *)call.operands, (const void *)operands, (size_t)node->operand_count * sizeof(lz_value));
  for (int i = 0; i < node->result_count; i++) call.types[i] = *node->results[i].type;
  const size_t attr_bytes = (size_t)node->attr_count * sizeof(int64_t);
  lz_kernel_header *header = memcpy(lz_alloc(attr_bytes), node->attrs, attr_bytes);
  for (int result = 0; result < node->result_count && result < LZ_COUNT_OF(header->overwrites); result++) {
    for (int i = 0; i < node->operand_count && !header->overwrites[result]; i++) {
      lz_value x = without_reshape(node->operands[i]);
      if ((call.taken >> i & 1) || !is_worth_taking(usages, x, node->results + result) ||
          !is_last_reader(node, &usages[x->id]) || !can_overwrite(node, i, result)) {
        continue;
      }
      call.taken |= (uint64_t)1 << i;
      header->overwrites[result] = (uint8_t)(i + 1);
      // XLA would copy an operand that is reshaped, so the result is instead.
      call.operands[i] = rewriter->mapped[x->id];
      call.types[result] = *x->type;
      wait_for_readers(rewriter, &usages[x->id], &call);
    }
  }
  lz_value results =
      lz_graph_add(rewriter->graph, &(lz_node_spec){LZ_KERNEL, call.operands, call.operand_count, header,
                                                    attr_bytes, call.types, node->result_count});
  for (int i = 0; !rewriter->graph->error && i < node->result_count; i++)
    out_results[i] = lz_reshape(results + i, lz_shape_of(node->results + i));
  free(header);
  return true;
}

lz_status lz_place_in_place(const lz_program *source, lz_program **out_program) {
  usage *usages = find_usage(source);
  lz_status status = lz_program_rewrite(source, reuse_buffers, usages, out_program);
  free(usages);
  return status;
}
