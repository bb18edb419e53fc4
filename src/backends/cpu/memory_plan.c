// Decides where each slot lies, from when it is made and last read: over an operand that dies there, in the
// buffer of an output or of a donated input, or else in one arena.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/executable.h"
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/reference/evaluate.h"

// ---- In place ----

static bool fusion_can_overwrite(const lz_node *node, int operand, int result) {
  const lz_fusion *fusion = lz_placed_params(node);
  return lz_count(node->operands[operand]) == fusion->count && lz_fusion_overwrites(fusion, operand, result);
}

bool lz_can_overwrite(const lz_executable *executable, const lz_cpu_instruction *instruction, int operand,
                      int result) {
  const lz_slot_view *view = &instruction->operands[operand];
  const lz_slot *slots = executable->slots.items;
  const lz_node *node = instruction->node;
  if (view->strides || view->offset ||
      slots[view->slot].bytes != slots[instruction->first_result + result].bytes)
    return false;
  if (instruction->action == LZ_DO_COPY) return true;
  if (lz_type_bytes(node->operands[operand]->type) != slots[view->slot].bytes) return false;
  const bool is_possible =
      instruction->action == LZ_DO_EVALUATE ? result == 0 && lz_evaluates_in_place(node, operand)
      : lz_placed_call(node) == LZ_CALL_FUSION
          ? fusion_can_overwrite(node, operand, result)
          : lz_kernel_call_overwrites(lz_placed_call(node), lz_placed_params(node), operand, result);
  for (int i = 0; is_possible && i < instruction->operand_count; i++) {
    if (i != operand && instruction->operands[i].slot == view->slot) return false;
  }
  return is_possible;
}

typedef struct {
  int donor;  // The parameter whose buffer it may take, or -1.
  bool is_overwritten;
} slot_state;

// A donated input becomes its output through any number of updates of its parts.
static void find_donors(const lz_executable *executable, slot_state *states) {
  const lz_slot *slots = executable->slots.items;
  for (int i = 0; i < executable->slots.count; i++)
    states[i].donor = slots[i].output >= 0 ? executable->program->outputs.items[slots[i].output].donor : -1;
  for (int i = executable->instructions.count - 1; i >= 0; i--) {
    const lz_cpu_instruction *instruction = &executable->instructions.items[i];
    const lz_node *node = instruction->node;
    if (!node || !lz_updates_part(node)) continue;
    const int updated = instruction->operands[0].slot;
    if (slots[updated].last_read == i && lz_can_overwrite(executable, instruction, 0, 0))
      states[updated].donor = states[instruction->first_result].donor;
  }
}

// The slot that a result is to overwrite, or -1. A donor comes first, since that saves a whole buffer.
static int choose_overwritten(const lz_executable *executable, const slot_state *states, int index,
                              int result) {
  const lz_cpu_instruction *instruction = &executable->instructions.items[index];
  const lz_slot *slots = executable->slots.items;
  const int donor = states[instruction->first_result + result].donor;
  const int64_t bytes = slots[instruction->first_result + result].bytes;
  int chosen = -1;
  for (int i = 0; i < instruction->operand_count; i++) {
    const int read = instruction->operands[i].slot;
    const lz_slot *root = &slots[slots[read].root];
    if (slots[read].last_read != index || slots[read].bytes != bytes || states[read].is_overwritten ||
        root->constant)
      continue;
    const bool is_donor = root->parameter >= 0 && root->parameter == donor;
    if ((!is_donor && (chosen >= 0 || root->parameter >= 0)) ||
        !lz_can_overwrite(executable, instruction, i, result))
      continue;
    if (is_donor) return read;
    chosen = read;
  }
  const bool is_update = instruction->node && chosen >= 0 &&
                         !lz_node_has(instruction->node, LZ_PRIM_ELEMENTWISE) &&
                         instruction->action == LZ_DO_EVALUATE;
  const bool donor_is_free = donor >= 0 && slots[donor].last_read < index && !states[donor].is_overwritten;
  return donor_is_free && !is_update ? donor : chosen;
}

static void chain_slots(lz_executable *executable) {
  lz_slot *slots = executable->slots.items;
  slot_state *states = lz_alloc((size_t)executable->slots.count * sizeof(slot_state));
  find_donors(executable, states);
  for (int i = 0; i < executable->slots.count; i++) {
    lz_slot *slot = &slots[i];
    const int result = slot->made < 0 ? 0 : i - executable->instructions.items[slot->made].first_result;
    slot->overwrites =
        slot->made < 0 || slot->bytes == 0 ? -1 : choose_overwritten(executable, states, slot->made, result);
    slot->root = slot->overwrites < 0 ? i : slots[slot->overwrites].root;
    slots[slot->root].final_output = slot->output;
    if (slot->overwrites >= 0) states[slot->overwrites].is_overwritten = true;
  }
  free(states);
}

// ---- The arena ----

typedef struct {
  int64_t start, end;
} gap;

typedef struct {
  LZ_LIST(gap) gaps;  // In order, and never adjacent.
  int64_t size;
} heap;

// A small value that lives long would split a large gap, so the two sizes have separate parts of the arena.
enum { SMALL_BYTES = 16 << 10, MOST_GAPS_SEARCHED = 256 };

static int64_t padded(const lz_slot *slot) { return lz_round_up(slot->bytes, LZ_CACHE_LINE); }

static void remove_gap(heap *from, int index) {
  gap *gaps = from->gaps.items;
  memmove(&gaps[index], &gaps[index + 1], (size_t)(--from->gaps.count - index) * sizeof(gap));
}

// The tightest gap, or else the end.
static int64_t allocate(heap *from, int64_t bytes) {
  gap *gaps = from->gaps.items;
  const int last = from->gaps.count - 1;
  int best = -1;
  for (int i = last; i >= 0 && i > last - MOST_GAPS_SEARCHED; i--) {
    const int64_t room = gaps[i].end - gaps[i].start;
    if (room >= bytes && (best < 0 || room <= gaps[best].end - gaps[best].start)) best = i;
  }
  if (best < 0 && last >= 0 && gaps[last].end == from->size) {
    best = last;
    from->size = gaps[last].end = gaps[last].start + bytes;
  }
  if (best < 0) return (from->size += bytes) - bytes;
  const int64_t start = gaps[best].start;
  gaps[best].start += bytes;
  if (gaps[best].start == gaps[best].end) remove_gap(from, best);
  return start;
}

static void give_back(heap *to, gap freed) {
  int at = 0;
  for (int limit = to->gaps.count; at < limit;) {
    const int middle = (at + limit) / 2;
    if (to->gaps.items[middle].end < freed.start) {
      at = middle + 1;
    } else {
      limit = middle;
    }
  }
  LZ_RESERVE(to->gaps, to->gaps.count + 1);
  gap *gaps = to->gaps.items;
  if (at == to->gaps.count || gaps[at].start > freed.end) {
    memmove(&gaps[at + 1], &gaps[at], (size_t)(to->gaps.count++ - at) * sizeof(gap));
    gaps[at] = freed;
    return;
  }
  gaps[at] = (gap){lz_min64(gaps[at].start, freed.start), lz_max64(gaps[at].end, freed.end)};
  if (at + 1 < to->gaps.count && gaps[at + 1].start == gaps[at].end) {
    gaps[at].end = gaps[at + 1].end;
    remove_gap(to, at + 1);
  }
}

static void place_temporaries(lz_executable *executable) {
  lz_slot *slots = executable->slots.items;
  int *ends = lz_alloc((size_t)executable->slots.count * sizeof(int));  // By root. -1 once it is freed.
  for (int i = 0; i < executable->slots.count; i++) ends[slots[i].root] = slots[i].last_read;
  heap heaps[2] = {0};
  for (int index = 0; index < executable->instructions.count; index++) {
    const lz_cpu_instruction *instruction = &executable->instructions.items[index];
    for (int i = instruction->first_result; i < instruction->first_result + instruction->result_count; i++) {
      if (slots[i].root == i && lz_slot_is_temporary(&slots[i]))
        slots[i].offset = allocate(&heaps[slots[i].bytes > SMALL_BYTES], padded(&slots[i]));
    }
    for (int i = 0; i < instruction->operand_count + instruction->result_count; i++) {
      const int result = instruction->first_result + i - instruction->operand_count;
      const int root = slots[i < instruction->operand_count ? instruction->operands[i].slot : result].root;
      if (ends[root] != index || !lz_slot_is_temporary(&slots[root])) continue;
      give_back(&heaps[slots[root].bytes > SMALL_BYTES],
                (gap){slots[root].offset, slots[root].offset + padded(&slots[root])});
      ends[root] = -1;
    }
    // No machine has this much, and sums of sizes must not overflow.
    if (heaps[1].size > LZ_MAX_BYTES) break;
  }
  for (int i = 0; i < executable->slots.count; i++)
    slots[i].offset += slots[i].bytes > SMALL_BYTES ? heaps[0].size : 0;
  executable->arena_bytes = heaps[0].size + heaps[1].size;
  for (int i = 0; i < 2; i++) free(heaps[i].gaps.items);
  free(ends);
}

void lz_plan_memory(lz_executable *executable) {
  chain_slots(executable);
  place_temporaries(executable);
}
