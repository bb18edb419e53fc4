// A run first gets all of its memory, and only then overwrites a donated input. If there is not enough, or an
// input is missing, it *salvages* instead: it overwrites no input, allocates each result by itself, and skips
// whatever depends on something that it does not have.
#include "backends/cpu/executor.h"

#include <stdlib.h>

#include "backends/cpu/bounds.h"
#include "backends/cpu/buffer.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/fft.h"
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/recycle.h"
#include "backends/cpu/reference/evaluate.h"
#include "backends/cpu/thread_pool.h"

typedef struct {
  const lz_executable *executable;
  const lz_slot *slots;
  lz_run *run;
  lz_cpu cpu;
  lz_xla_starter start_xla;
  char **addresses;      // By replica and slot. NULL is missing.
  lz_operand *operands;  // For the instruction in hand.
  int last_built_on;     // The latest instruction to have made an output that a skipped one reads.
  lz_argument **recyclable;
  bool has_bounded_keys;  // The instruction in hand is attention, and they are known to be.
} execution;

// For the slots that have no bytes.
static _Alignas(LZ_CACHE_LINE) char nothing[1];

static char **addresses_of(const execution *e, int replica) {
  return e->addresses + (ptrdiff_t)replica * e->executable->slots.count;
}

// ---- Instructions ----

static bool run_collective(const execution *e, const lz_cpu_instruction *instruction) {
  const void *operands[LZ_MAX_DEVICES] = {0};
  void *results[LZ_MAX_DEVICES];
  for (int i = 0; i < e->run->width; i++) {
    if (instruction->operand_count)
      operands[i] = addresses_of(e, i)[instruction->operands->slot] + instruction->operands->offset;
    results[i] = addresses_of(e, i)[instruction->first_result];
  }
  return lz_evaluate_collective(&e->cpu, instruction->node, e->run->width, operands, results);
}

static bool run_kernel(const execution *e, const lz_cpu_instruction *instruction, char *const *addresses) {
  lz_call_buffers buffers;
  for (int i = 0; i < instruction->operand_count; i++) buffers.operands[i] = (void *)e->operands[i].data;
  for (int i = 0; i < instruction->result_count; i++)
    buffers.results[i] = addresses[instruction->first_result + i];
  buffers.operands[instruction->operand_count] = buffers.results[instruction->result_count] = NULL;
  const void *params = lz_placed_params(instruction->node);
  lz_heads heads;
  if (e->has_bounded_keys) {
    heads = *(const lz_heads *)params;
    heads.is_bounded = true;
    params = &heads;
  }
  return lz_kernel_call_run(lz_placed_call(instruction->node), &e->cpu, params, &buffers);
}

static lz_status run_instruction(const execution *e, const lz_cpu_instruction *instruction, int replica) {
  char *const *addresses = addresses_of(e, replica);
  for (int i = 0; i < instruction->operand_count; i++) {
    const lz_slot_view *view = &instruction->operands[i];
    e->operands[i] = (lz_operand){addresses[view->slot] + view->offset, view->strides};
  }
  void *const *results = (void *const *)&addresses[instruction->first_result];
  const lz_node *node = instruction->node;
  bool is_done = true;
  switch (instruction->action) {
    case LZ_DO_KERNEL: is_done = run_kernel(e, instruction, addresses); break;
    case LZ_DO_EVALUATE: is_done = lz_evaluate(&e->cpu, node, e->operands, results); break;
    case LZ_DO_COPY:
      is_done = e->operands->data == *results ||
                lz_evaluate_copy(&e->cpu, instruction->type, *e->operands, *results);
      break;
    case LZ_DO_CONVERTING_REDUCE:
      is_done = lz_evaluate_converting(&e->cpu, node, instruction->type->dtype, *e->operands, *results);
      break;
    case LZ_DO_FFT: return lz_cpu_fft(e->start_xla, node, e->operands->data, *results);
    case LZ_DO_COLLECTIVE: is_done = replica > 0 || run_collective(e, instruction); break;
  }
  return is_done ? NULL : lz_status_create(LZ_OUT_OF_MEMORY, "Out of memory for a kernel's scratch");
}

static void skip(execution *e, const lz_cpu_instruction *instruction, int failed_at) {
  for (int i = 0; i < instruction->operand_count; i++) {
    const int slot = instruction->operands[i].slot;
    const lz_slot *read = &e->slots[slot];
    if (read->output >= 0 && read->made < failed_at && e->addresses[slot] && read->made > e->last_built_on)
      e->last_built_on = read->made;
  }
}

// For a slot that no instruction makes.
static char *given_address(const execution *e, const lz_slot *slot, int replica) {
  if (slot->parameter < 0) return slot->constant ? (char *)slot->constant : nothing;
  lz_argument *input = &e->run->inputs[replica * e->run->input_count + slot->parameter];
  if (input->is_missing) return NULL;
  return input->buffer ? input->buffer->data : (char *)&input->bits;
}

// ---- By the plan ----

static void release_outputs(const lz_run *run) {
  for (int i = 0; i < run->width * run->output_count; i++) {
    lz_cpu_buffer_release(run->outputs[i].buffer);
    run->outputs[i].buffer = NULL;
  }
}

static bool allocate(const execution *e, char *arena, int replica) {
  char **addresses = addresses_of(e, replica);
  for (int i = 0; i < e->executable->slots.count; i++) {
    const lz_slot *slot = &e->slots[i];
    if (slot->root != i) {
      addresses[i] = addresses[slot->root];
    } else if (slot->final_output >= 0 && e->recyclable && e->recyclable[slot->final_output]) {
      addresses[i] = e->recyclable[slot->final_output]->buffer->data;
    } else if (slot->final_output >= 0 && slot->parameter < 0) {
      lz_buffer *buffer = lz_cpu_buffer_create(slot->bytes);
      e->run->outputs[replica * e->run->output_count + slot->final_output].buffer = buffer;
      if (buffer) buffer->is_of_part = e->run->is_part;
      addresses[i] = buffer ? buffer->data : NULL;
    } else {
      addresses[i] = lz_slot_is_temporary(slot) ? arena + slot->offset : given_address(e, slot, replica);
    }
    if (!addresses[i]) return false;
  }
  return true;
}

// Gives each donated input that has been overwritten to its output, and keeps the outputs that are finished.
// Replicas donate nothing.
static void hand_over(execution *e, int end) {
  const lz_executable *executable = e->executable;
  lz_run *run = e->run;
  for (int i = run->input_count; i < executable->slots.count; i++) {
    const int parameter = e->slots[i].overwrites;
    if (parameter < 0 || parameter >= run->input_count || e->slots[i].made >= end) continue;
    run->inputs[parameter].is_consumed = true;
    run->outputs[e->slots[parameter].final_output] =
        (lz_outcome){run->inputs[parameter].buffer, .is_committed = true};
  }
  if (end == executable->instructions.count) return;
  for (int i = end; i < executable->instructions.count; i++) skip(e, &executable->instructions.items[i], end);
  for (int i = 0; i < run->output_count; i++) {
    const int made = e->slots[executable->output_slots[i]].made;
    run->outputs[i].is_committed |= made <= e->last_built_on;
    if (made < end) continue;
    lz_cpu_buffer_release(run->outputs[i].buffer);
    run->outputs[i].buffer = NULL;
  }
  if (run->width > 1) release_outputs(run);
}

// Replicas take each instruction in turn, so a collective finds all of its operands.
static lz_status follow_plan(execution *e) {
  const lz_executable *executable = e->executable;
  lz_status status = NULL;
  int done = 0;
  for (; done < executable->instructions.count; done++) {
    const lz_cpu_instruction *instruction = &executable->instructions.items[done];
    for (int replica = 0; replica < e->run->width && !status; replica++) {
      e->has_bounded_keys = e->run->width == 1 &&
                            lz_track_bounds(&e->cpu, executable, instruction, e->run->inputs, e->addresses);
      status = run_instruction(e, instruction, replica);
    }
    if (status) break;
  }
  lz_recycle(e->run, e->recyclable);
  hand_over(e, done);
  return status;
}

// ---- Salvaging ----

static lz_status allocate_results(const execution *e, const lz_cpu_instruction *instruction,
                                  lz_buffer **buffers) {
  for (int i = instruction->first_result; i < instruction->first_result + instruction->result_count; i++) {
    const int overwritten = e->slots[i].overwrites;
    if (overwritten >= e->run->input_count) {
      buffers[i] = buffers[overwritten];
      buffers[overwritten] = NULL;
    } else {
      buffers[i] = lz_cpu_buffer_create(e->slots[i].bytes);
    }
    if (!buffers[i]) return lz_out_of_memory(e->slots[i].bytes);
    e->addresses[i] = buffers[i]->data;
  }
  return NULL;
}

static void drop(const execution *e, lz_buffer **buffers, int slot) {
  lz_cpu_buffer_release(buffers[slot]);
  buffers[slot] = NULL;
  e->addresses[slot] = NULL;
}

static lz_status salvage_instruction(execution *e, int index, lz_buffer **buffers) {
  const lz_cpu_instruction *instruction = &e->executable->instructions.items[index];
  bool is_possible = true;
  for (int i = 0; i < instruction->operand_count; i++)
    is_possible &= e->addresses[instruction->operands[i].slot] != NULL;
  lz_status status = is_possible ? allocate_results(e, instruction, buffers) : NULL;
  if (is_possible && !status) status = run_instruction(e, instruction, 0);
  if (!is_possible || status) skip(e, instruction, index);
  for (int i = instruction->first_result; i < instruction->first_result + instruction->result_count; i++) {
    if (!is_possible || status || e->slots[i].last_read == index) drop(e, buffers, i);
  }
  for (int i = 0; i < instruction->operand_count; i++) {
    if (e->slots[instruction->operands[i].slot].last_read == index)
      drop(e, buffers, instruction->operands[i].slot);
  }
  return status;
}

static lz_status salvage(execution *e) {
  const lz_executable *executable = e->executable;
  lz_buffer **buffers = lz_alloc((size_t)executable->slots.count * sizeof(lz_buffer *));
  lz_status first = NULL;
  for (int i = 0; i < executable->slots.count; i++) {
    const lz_slot *slot = &e->slots[i];
    e->addresses[i] = slot->made < 0 ? given_address(e, slot, 0) : NULL;
    if (slot->made < 0 && slot->output >= 0) buffers[i] = lz_cpu_buffer_create(0);
    if (slot->made < 0 && !e->addresses[i] && !first)
      first = lz_status_create(LZ_INTERNAL, "an input is missing");
  }
  for (int i = 0; i < executable->instructions.count; i++) {
    lz_status status = salvage_instruction(e, i, buffers);
    if (first) {
      lz_status_release(status);
    } else {
      first = status;
    }
  }
  for (int i = 0; i < e->run->output_count; i++) {
    const int slot = executable->output_slots[i];
    e->run->outputs[i] = (lz_outcome){buffers[slot], e->slots[slot].made <= e->last_built_on};
  }
  free((void *)buffers);
  return first;
}

// ---- A run ----

static lz_status execute(execution *e) {
  const lz_run *run = e->run;
  const int64_t each = e->executable->arena_bytes;
  lz_buffer *arena = each <= LZ_MAX_BYTES ? lz_cpu_arena_create(each * run->width) : NULL;
  bool has_all = arena != NULL;
  e->recyclable = has_all ? lz_find_recyclable(run) : NULL;
  for (int i = 0; has_all && i < run->width; i++) has_all = allocate(e, arena->data + i * each, i);
  lz_status status = has_all ? follow_plan(e) : NULL;
  free((void *)e->recyclable);
  lz_cpu_buffer_release(arena);
  if (has_all) return status;
  release_outputs(run);
  return run->width == 1 ? salvage(e) : lz_out_of_memory(each * run->width);
}

lz_status lz_execute(lz_run *run, lz_xla_starter start_xla) {
  const lz_executable *executable = run->executable;
  const size_t operand_bytes = (size_t)executable->most_operands * sizeof(lz_operand);
  char *memory =
      lz_alloc(operand_bytes + (size_t)run->width * (size_t)executable->slots.count * sizeof(char *));
  execution e = {.executable = executable,
                 .slots = executable->slots.items,
                 .run = run,
                 .cpu = lz_thread_pool_cpu(),
                 .start_xla = start_xla,
                 .addresses = (char **)(memory + operand_bytes),
                 .operands = (lz_operand *)memory,
                 .last_built_on = -1};
  const bool flushed = lz_thread_flush_denormals(executable->program->numerics.flushes_denormals);
  lz_thread_pool_enter();
  lz_status status = execute(&e);
  lz_thread_pool_leave();
  lz_thread_flush_denormals(flushed);
  if (status) lz_cpu_memory_trim();
  free(memory);
  return status;
}
