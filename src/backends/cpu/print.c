// An executable as text, an instruction on each line:
//
//   %4 = lazuli_fusion(%0, %3) : float32[8, 4] over %0
//
// An operand that is part of its slot, or is read through strides, is marked with a `*`.
#include <inttypes.h>

#include "backends/cpu/executable.h"
#include "backends/cpu/passes/passes.h"
#include "base/text.h"

static void add_type(lz_text *text, const lz_type *type) {
  lz_text_add(text, "%s%s", lz_dtype_name(type->dtype), LZ_SHOW(type->shape));
}

static const char *name_of(const lz_node *node) {
  if (!node) return "copy";
  return node->prim == LZ_KERNEL ? lz_kernel_calls[lz_placed_call(node)].name : lz_prims[node->prim].name;
}

static void add_instruction(lz_text *text, const lz_slot *slots, const lz_cpu_instruction *instruction) {
  for (int i = 0; i < instruction->result_count; i++)
    lz_text_add(text, "%s%%%d", i ? ", " : "", instruction->first_result + i);
  lz_text_add(text, " = %s(", name_of(instruction->node));
  for (int i = 0; i < instruction->operand_count; i++) {
    const lz_slot_view *view = &instruction->operands[i];
    lz_text_add(text, "%s", i ? ", " : "");
    if (slots[view->slot].constant) {
      lz_text_add(text, "constant");
    } else {
      lz_text_add(text, "%%%d%s", view->slot, view->strides || view->offset ? "*" : "");
    }
  }
  for (int i = 0; i < instruction->result_count; i++) {
    const int overwritten = slots[instruction->first_result + i].overwrites;
    lz_text_add(text, i ? ", " : ") : ");
    add_type(text, instruction->node ? instruction->node->results[i].type : instruction->type);
    if (overwritten >= 0) lz_text_add(text, " over %%%d", overwritten);
  }
  lz_text_add(text, "\n");
}

char *lz_executable_print(const lz_executable *executable) {
  const lz_program *program = executable->program;
  lz_text text = {0};
  for (int i = 0; i < program->parameters.count; i++) {
    lz_text_add(&text, "%%%d = input : ", i);
    add_type(&text, program->parameters.items[i]->type);
    lz_text_add(&text, "\n");
  }
  for (int i = 0; i < executable->instructions.count; i++)
    add_instruction(&text, executable->slots.items, &executable->instructions.items[i]);
  lz_text_add(&text, "return");
  for (int i = 0; i < program->outputs.count; i++)
    lz_text_add(&text, "%s %%%d", i ? "," : "", executable->output_slots[i]);
  lz_text_add(&text, "\n// %" PRId64 " bytes of temporaries\n", executable->arena_bytes);
  return text.items;
}
