// A program as the executor runs it: a list of instructions, and the memory that each reads and writes.
//
// A *slot* is the memory of one value, written once. Nodes that only rearrange elements get none, and no
// instruction: their readers follow strides. The planner then lets slots share memory.
#ifndef LZ_BACKENDS_CPU_EXECUTABLE_H_
#define LZ_BACKENDS_CPU_EXECUTABLE_H_

#include <limits.h>

#include "backends/cpu/kernels/cpu.h"
#include "ir/program.h"

typedef struct {
  int64_t bytes;
  int made, last_read;    // Instructions. -1 is before the first, and an output is read at INT_MAX.
  int parameter, output;  // Which it is, or -1.
  const void *constant;   // Or NULL.

  // From the planner:
  int overwrites;    // The slot whose memory it takes over, or -1.
  int root;          // The first of such a chain, which says where all of it lies:
  int final_output;  // In that output's buffer, which is the parameter's if it is one; or if -1,
  int64_t offset;    // in the arena.
} lz_slot;

typedef struct {
  int slot;
  int64_t offset;          // In bytes.
  const int64_t *strides;  // As in lz_operand.
} lz_slot_view;

typedef enum {
  LZ_DO_KERNEL,
  LZ_DO_EVALUATE,
  LZ_DO_COPY,               // Makes its operand a row-major value of `type`.
  LZ_DO_CONVERTING_REDUCE,  // Its operand has `type`, and is that of the node's operand.
  LZ_DO_FFT,
  LZ_DO_COLLECTIVE,
} lz_action;

typedef struct {
  lz_action action;
  const lz_node *node;  // NULL for a copy.
  const lz_type *type;
  const lz_slot_view *operands;
  int operand_count;
  int first_result, result_count;  // Slots.
} lz_cpu_instruction;

struct lz_executable {
  lz_program *program;  // After the passes. Its graph's arena also holds the operands and their strides.
  LZ_LIST(lz_cpu_instruction) instructions;
  LZ_LIST(lz_slot) slots;  // The parameters come first.
  int *output_slots;
  int most_operands;
  int64_t arena_bytes;
};

static inline bool lz_slot_is_temporary(const lz_slot *root) {
  return root->parameter < 0 && root->final_output < 0 && !root->constant && root->bytes > 0;
}

// Makes the instructions and the slots, in the program's own order. That keeps a loop's temporaries
// short-lived.
void lz_schedule(lz_executable *executable);
void lz_plan_memory(lz_executable *executable);
// Whether an instruction may write that result over that operand, were it dead.
bool lz_can_overwrite(const lz_executable *executable, const lz_cpu_instruction *instruction, int operand,
                      int result);
// Replays the plan, and checks that every instruction finds its operands intact.
LZ_MUST_USE lz_status lz_verify_memory_plan(const lz_executable *executable);
// Release the text with free().
char *lz_executable_print(const lz_executable *executable);

#endif  // LZ_BACKENDS_CPU_EXECUTABLE_H_
