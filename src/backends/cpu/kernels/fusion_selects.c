// Once a select's condition is known, it is a copy. A copy to an output goes too, if the instruction that
// computed the value can write it there itself.
#include <string.h>

#include "backends/cpu/kernels/fusion.h"

static bool has_known_condition(const lz_fusion *fusion, const lz_instruction *step) {
  if (step->op != LZ_FUSION_SELECT || step->a >= fusion->input_count) return false;
  const lz_fusion_input *condition = &lz_fusion_inputs(fusion)[step->a];
  return condition->element == LZ_ELEMENT_BOOL && condition->buffer >= 0 &&
         lz_fusion_reads_one_number(fusion, condition);
}

// Inputs of other elements are read before the first instruction runs.
static bool lies_at(const lz_fusion *fusion, void *const *buffers, int slot, const void *memory) {
  if (slot >= fusion->input_count) return false;
  const lz_fusion_input *input = &lz_fusion_inputs(fusion)[slot];
  return input->element == LZ_ELEMENT_WORD && input->buffer >= 0 &&
         (const float *)buffers[input->buffer] + input->offset == memory;
}

// The instruction whose result `copy` reads; or NULL if one after it still needs what `output` holds.
static lz_instruction *find_source(const lz_fusion *fusion, void *const *buffers, const void *output,
                                   lz_instruction *copy) {
  for (lz_instruction *step = copy; step-- > lz_fusion_instructions(fusion);) {
    if (step->target == copy->a) return step;
    if (lies_at(fusion, buffers, step->a, output) || lies_at(fusion, buffers, step->b, output) ||
        lies_at(fusion, buffers, step->c, output)) {
      break;
    }
  }
  return NULL;
}

static void retarget(lz_instruction *source, const lz_instruction *end, uint8_t to) {
  const uint8_t from = source->target;
  source->target = to;
  for (lz_instruction *step = source + 1; step < end; step++) {
    if (step->a == from) step->a = to;
    if (step->b == from) step->b = to;
    if (step->c == from) step->c = to;
    if (step->target == from) return;
  }
}

const lz_fusion *lz_fusion_resolve_selects(const lz_fusion *fusion, void *const *buffers,
                                           void *const *outputs, lz_fusion_storage *storage) {
  int64_t at = 0;
  while (at < fusion->instruction_count && !has_known_condition(fusion, lz_fusion_instructions(fusion) + at))
    at++;
  if (at == fusion->instruction_count) return fusion;

  lz_fusion *resolved = memcpy(storage, fusion, (size_t)lz_fusion_bytes(fusion));
  lz_instruction *code = (lz_instruction *)lz_fusion_instructions(resolved);
  const int64_t first_temporary = fusion->input_count + fusion->output_count;
  for (; at < resolved->instruction_count; at++) {
    lz_instruction *step = &code[at], *end = code + resolved->instruction_count;
    if (!has_known_condition(resolved, step)) continue;
    const lz_fusion_input *condition = &lz_fusion_inputs(fusion)[step->a];
    const uint8_t chosen =
        ((const uint8_t *)buffers[condition->buffer])[condition->offset] ? step->b : step->c;
    *step = (lz_instruction){LZ_FUSION_COPY, step->target, chosen, chosen, chosen};
    if (step->target >= first_temporary || chosen < first_temporary) continue;
    lz_instruction *source =
        find_source(resolved, buffers, outputs[step->target - fusion->input_count], step);
    if (!source) continue;
    retarget(source, end, step->target);
    memmove(step, step + 1, (size_t)(end - step - 1) * sizeof *step);
    resolved->instruction_count--;
    at--;
  }
  return resolved;
}
