#include "backends/cpu/bounds.h"

#include "backends/cpu/buffer.h"
#include "backends/cpu/kernels/attention_parts.h"
#include "backends/cpu/passes/fusion_ops.h"
#include "backends/cpu/passes/passes.h"

// The input in whose memory a slot lies, or NULL.
static lz_buffer *input_under(const lz_slot *slots, int slot, const lz_argument *inputs) {
  const int parameter = slots[slots[slot].root].parameter;
  lz_buffer *buffer = parameter < 0 ? NULL : inputs[parameter].buffer;
  return buffer && !buffer->is_shared ? buffer : NULL;
}

static bool is_bounded(const lz_cpu *cpu, void *data, int64_t bytes, lz_dtype dtype) {
  const int64_t count = bytes / lz_dtype_bytes(dtype);
  return lz_widen_stored(cpu->simd, (lz_stored_rows){data, lz_element_of(dtype), .end = count}, 1, count,
                         NULL);
}

// The operand whose elements an instruction puts among those of its first, in place; or -1.
static int update_of(const lz_cpu_instruction *instruction, const lz_slot *slots) {
  const lz_node *node = instruction->node;
  if (!node || slots[instruction->first_result].overwrites != instruction->operands->slot) return -1;
  if (node->prim == LZ_SLICE_UPDATE) return 1;
  return node->prim == LZ_SCATTER && ((const lz_index_attrs *)lz_node_attrs(node))->combiner == LZ_REPLACE
             ? 2
             : -1;
}

// An update that is a view is judged by all of its slot.
static bool keeps_bounds(const lz_cpu *cpu, const lz_cpu_instruction *instruction, const lz_slot *slots,
                         char *const *addresses, lz_dtype dtype) {
  const int update = instruction->operand_count ? update_of(instruction, slots) : -1;
  if (update < 0 || lz_dtype_of(instruction->node->results) != dtype) return false;
  const int slot = instruction->operands[update].slot;
  return slots[slot].bytes < slots[instruction->first_result].bytes &&
         slots[slot].bytes % lz_dtype_bytes(dtype) == 0 &&
         is_bounded(cpu, addresses[slot], slots[slot].bytes, dtype);
}

// It is read for the answer only if attention would read at least half of it.
static bool has_bounded_operand(const lz_cpu *cpu, const lz_cpu_instruction *instruction, int operand,
                                int64_t elements_read, const lz_slot *slots, const lz_argument *inputs) {
  const int slot = instruction->operands[operand].slot;
  const lz_dtype dtype = lz_dtype_of(instruction->node->operands[operand]);
  lz_buffer *buffer = input_under(slots, slot, inputs);
  if (!buffer || slots[slot].bytes % lz_dtype_bytes(dtype)) return false;
  if (buffer->bounded_as != dtype || buffer->bounds == LZ_BOUNDS_UNKNOWN) {
    if (slots[slot].bytes > 2 * elements_read * lz_dtype_bytes(dtype)) return false;
    buffer->bounded_as = dtype;
    buffer->bounds =
        is_bounded(cpu, buffer->data, slots[slot].bytes, dtype) ? LZ_BOUNDED : LZ_MAYBE_UNBOUNDED;
  }
  return buffer->bounds == LZ_BOUNDED;
}

bool lz_track_bounds(const lz_cpu *cpu, const lz_executable *executable,
                     const lz_cpu_instruction *instruction, const lz_argument *inputs,
                     char *const *addresses) {
  const lz_slot *slots = executable->slots.items;
  for (int i = instruction->first_result; i < instruction->first_result + instruction->result_count; i++) {
    lz_buffer *written = slots[i].overwrites < 0 ? NULL : input_under(slots, i, inputs);
    if (written && written->bounds != LZ_BOUNDS_UNKNOWN &&
        !keeps_bounds(cpu, instruction, slots, addresses, written->bounded_as))
      written->bounds = LZ_BOUNDS_UNKNOWN;
  }
  if (instruction->action != LZ_DO_KERNEL || lz_placed_call(instruction->node) != LZ_CALL_ATTENTION)
    return false;
  enum { KEYS = 1, VALUES = 2, BIAS = 4 };
  const lz_heads *h = lz_placed_params(instruction->node);
  const int64_t rows = h->batch * h->heads / h->group * h->keys;
  return instruction->operand_count > BIAS && h->queries <= LZ_FEW_QUERIES &&
         has_bounded_operand(cpu, instruction, KEYS, rows * h->width, slots, inputs) &&
         has_bounded_operand(cpu, instruction, VALUES, rows * h->value_width, slots, inputs);
}
