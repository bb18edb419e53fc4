// Checks a memory plan without trusting how it was made: a wrong one would corrupt values in silence.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/executable.h"

// A part of the arena, and the root that wrote it last.
typedef struct {
  int64_t start, end;
  int root;
} extent;

typedef struct {
  const lz_executable *executable;
  const lz_slot *slots;
  int *holders;             // By root: the slot whose value its memory has now, or -1.
  LZ_LIST(extent) extents;  // In order.
} replay;

static bool is_intact(const replay *r, int slot) {
  return r->slots[slot].bytes == 0 || r->holders[r->slots[slot].root] == slot;
}

// Whatever it overlaps is lost.
static void write_extent(replay *r, extent written) {
  int first = 0;
  for (int limit = r->extents.count; first < limit;) {
    const int middle = (first + limit) / 2;
    if (r->extents.items[middle].end <= written.start) {
      first = middle + 1;
    } else {
      limit = middle;
    }
  }
  LZ_RESERVE(r->extents, r->extents.count + 1);
  extent *extents = r->extents.items;
  int end = first;
  for (; end < r->extents.count && extents[end].start < written.end; end++)
    r->holders[extents[end].root] = -1;
  if (end != first + 1)
    memmove(&extents[first + 1], &extents[end], (size_t)(r->extents.count - end) * sizeof(extent));
  r->extents.count += first + 1 - end;
  extents[first] = written;
}

static const char *write_result(replay *r, int slot) {
  const int root = r->slots[slot].root;
  const lz_slot *first = &r->slots[root];
  if (first->constant || first->bytes != r->slots[slot].bytes) return "a result does not fit its memory";
  if (first->parameter >= 0 &&
      (first->final_output < 0 ||
       r->executable->program->outputs.items[first->final_output].donor != first->parameter))
    return "an input is overwritten, but not donated";
  if (lz_slot_is_temporary(first)) {
    if (first->offset < 0 || first->offset + first->bytes > r->executable->arena_bytes)
      return "a result is outside the arena";
    write_extent(r, (extent){first->offset, first->offset + first->bytes, root});
  }
  r->holders[root] = slot;
  return NULL;
}

static const char *run_instruction(replay *r, const lz_cpu_instruction *instruction) {
  for (int i = 0; i < instruction->operand_count; i++) {
    if (!is_intact(r, instruction->operands[i].slot)) return "an operand has been overwritten";
  }
  for (int i = 0; i < instruction->result_count; i++) {
    const char *fault = write_result(r, instruction->first_result + i);
    if (fault) return fault;
  }
  for (int i = 0; i < instruction->result_count; i++) {
    if (!is_intact(r, instruction->first_result + i)) return "two results overlap";
  }
  for (int i = 0; i < instruction->operand_count; i++) {
    const int slot = instruction->operands[i].slot,
              result = r->holders[r->slots[slot].root] - instruction->first_result;
    if (!is_intact(r, slot) && (result < 0 || !lz_can_overwrite(r->executable, instruction, i, result)))
      return "a result overlaps an operand";
  }
  return NULL;
}

lz_status lz_verify_memory_plan(const lz_executable *executable) {
  if (executable->arena_bytes > LZ_MAX_BYTES) return NULL;  // Nobody can follow it.
  replay r = {executable, executable->slots.items, lz_alloc((size_t)executable->slots.count * sizeof(int))};
  for (int i = 0; i < executable->slots.count; i++) r.holders[i] = r.slots[i].made < 0 ? i : -1;
  const char *fault = NULL;
  for (int i = 0; i < executable->instructions.count && !fault; i++)
    fault = run_instruction(&r, &executable->instructions.items[i]);
  for (int i = 0; i < executable->program->outputs.count && !fault; i++) {
    const int slot = executable->output_slots[i];
    if (!is_intact(&r, slot) || r.slots[r.slots[slot].root].final_output != i)
      fault = "an output is not in its buffer";
  }
  free(r.holders);
  free(r.extents.items);
  return fault ? lz_status_create(LZ_INTERNAL, "invalid memory plan: %s", fault) : NULL;
}
