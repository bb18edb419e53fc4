#include "backends/cpu/recycle.h"

#include <stdlib.h>
#include <string.h>

#include "backends/cpu/buffer.h"

enum { MOST_SEARCHED = 8 };

// Parameters, in the order of their last reads.
typedef LZ_LIST(int) dead_inputs;

// One that is donated is already spoken for.
static bool is_spare(const lz_run *run, int parameter) {
  const lz_argument *input = &run->inputs[parameter];
  return input->is_last_use && input->buffer->capacity && !input->buffer->is_shared &&
         run->executable->slots.items[parameter].final_output < 0;
}

// The latest is the likeliest to be in a cache.
static lz_argument *take_dead(const lz_run *run, dead_inputs *dead, int64_t bytes) {
  for (int i = dead->count - 1; i >= 0 && i >= dead->count - MOST_SEARCHED; i--) {
    lz_argument *input = &run->inputs[dead->items[i]];
    const int64_t held = run->executable->slots.items[dead->items[i]].bytes;
    // The next step needs the blocks of its parts again, at the sizes that they have now.
    if ((run->is_part || input->buffer->is_of_part) && held != bytes) continue;
    if (held > bytes || held < bytes / 2 || !lz_cpu_buffer_grow(input->buffer, bytes)) continue;
    memmove(&dead->items[i], &dead->items[i + 1], (size_t)(--dead->count - i) * sizeof(int));
    return input;
  }
  return NULL;
}

static void add_dying(const lz_run *run, int index, dead_inputs *dead) {
  const lz_cpu_instruction *instruction = &run->executable->instructions.items[index];
  const int before = dead->count;
  for (int i = 0; i < instruction->operand_count && dead->count < before + MOST_SEARCHED; i++) {
    const int slot = instruction->operands[i].slot;
    bool dies = slot < run->input_count && run->executable->slots.items[slot].last_read == index &&
                is_spare(run, slot);
    for (int j = before; j < dead->count; j++) dies &= dead->items[j] != slot;
    if (dies) LZ_PUSH(*dead, slot);
  }
}

lz_argument **lz_find_recyclable(const lz_run *run) {
  bool has_spare = false;
  for (int i = 0; run->width == 1 && i < run->input_count; i++) has_spare |= is_spare(run, i);
  if (!has_spare) return NULL;
  const lz_executable *executable = run->executable;
  lz_argument **recyclable = lz_alloc((size_t)run->output_count * sizeof(lz_argument *));
  dead_inputs dead = {0};
  for (int index = 0; index < executable->instructions.count; index++) {
    const lz_cpu_instruction *instruction = &executable->instructions.items[index];
    for (int i = instruction->first_result; i < instruction->first_result + instruction->result_count; i++) {
      const lz_slot *slot = &executable->slots.items[i];
      if (slot->root == i && slot->final_output >= 0)
        recyclable[slot->final_output] = take_dead(run, &dead, slot->bytes);
    }
    add_dying(run, index, &dead);
  }
  free(dead.items);
  return recyclable;
}

void lz_recycle(lz_run *run, lz_argument *const *recyclable) {
  for (int i = 0; recyclable && i < run->output_count; i++) {
    if (!recyclable[i]) continue;
    lz_cpu_buffer_renew(recyclable[i]->buffer);
    recyclable[i]->buffer->is_of_part = run->is_part;
    recyclable[i]->is_consumed = true;
    run->outputs[i].buffer = recyclable[i]->buffer;
  }
}
