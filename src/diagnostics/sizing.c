// What padding adds to an explanation.
#include "diagnostics/change.h"
#include "padding/pad.h"

// Any more, and the combinations of their buckets may never come again.
enum { kMostFreeSizes = 3 };

static void add_reach(lz_text *text, const lz_plan *padded) {
  lz_text_add(text, "; the sizes that change are inputs");
  for (int i = 0; i < padded->parameters.count; i++) {
    lz_value input = padded->parameters.items[i]->results;
    if (input->node->prim != LZ_INPUT || !padded->padded->input_paddings.items[input->id]) continue;
    const lz_type *type = &input->node->bound.array->type;
    lz_text_add(text, ", with %s%s padded to %s", lz_dtype_name(type->dtype), LZ_SHOW(type->shape),
                LZ_SHOW(lz_shape_of(input)));
    return;
  }
}

static void add_obstacle(lz_change *change, const lz_outline *outline, const lz_plan *exact) {
  int index = 0;
  while (exact->nodes.items[index] != exact->obstacle) index++;
  const lz_outline_call *call = &outline->calls.items[lz_outline_call_of(outline, index)];
  if (*call->line) change->line = call->line;
  if (exact->sizing == LZ_SIZING_PADDED) {
    lz_text_add(&change->what, "; but the window of aten::%s changes too, and cannot be padded", call->op);
  } else {
    lz_text_add(
        &change->what,
        "; the step keeps its exact sizes, because aten::%s cannot be padded along a dimension that changes",
        call->op);
  }
  change->kind = LZ_CHANGE_OBSTACLE;
}

void lz_change_add_sizing(lz_change *change, const lz_outline *outline, const lz_plan *plan) {
  const lz_plan *exact = plan->exact ? plan->exact : plan;
  const bool is_of_numbers = change->kind == LZ_CHANGE_SHAPE || change->kind == LZ_CHANGE_SLICE ||
                             change->kind == LZ_CHANGE_CONSTANT;
  if (exact->sizing == LZ_SIZING_PADDED) add_reach(&change->what, plan);
  if (exact->sizing == LZ_SIZING_PADDED && is_of_numbers) change->kind = LZ_CHANGE_PADDING;
  if (exact->sizing == LZ_SIZING_REFUSED || (exact->sizing == LZ_SIZING_PADDED && exact->obstacle))
    add_obstacle(change, outline, exact);
  change->info = lz_changes[change->kind];
  if (change->kind == LZ_CHANGE_PADDING && plan->padded && plan->padded->free_size_count > kMostFreeSizes) {
    change->info.is_unbounded = true;
    change->info.advice =
        "Many sizes change apart from each other, and each combination of their paddings is a program. Stack "
        "such tensors into one batch, or give each a step of its own with torch_xla.sync().";
  } else if (is_of_numbers && exact->sizing == LZ_SIZING_WATCHED) {
    change->info.is_unbounded = false;
    change->info.advice = "Nothing: if it goes on changing, it becomes an input of the program.";
  } else if (is_of_numbers && exact->sizing == LZ_SIZING_FIRST) {
    change->info.advice =
        "Nothing, unless it keeps happening. Then the step's operators change with its sizes, as in a Python "
        "loop over a dimension: put torch_xla.sync() inside that loop, or use one operator for the whole "
        "dimension.";
  }
}
