// Finds how a step's changing dimensions come in and go out.
#include "padding/symbols.h"

static void offer_holder(lz_symbol_use *use, const lz_array *array, int dim) {
  if (use->holder && use->holder->type.count >= array->type.count) return;
  use->holder = array;
  use->holder_dim = dim;
}

static void survey_input(lz_symbols *symbols, lz_value x) {
  const lz_array *array = x->node->bound.array;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    lz_symbol_use *use = lz_use_of_dim(symbols, x, dim);
    use->is_computed_input |= !array->is_uploaded;
    if (array->padding && lz_axes_has(array->padding->axes, dim)) offer_holder(use, array, dim);
  }
}

static bool is_a_little_longer(const lz_symbols *symbols, int longer, int shorter) {
  const lz_symbol *a = &symbols->family->symbols.items[longer], *b = &symbols->family->symbols.items[shorter];
  return !symbols->uses[longer].terms && !symbols->uses[shorter].terms && a->value >= b->value &&
         a->value - b->value <= 8 + b->value / 8 && lz_symbols_differ_by_a_constant(a, b);
}

// What comes in at one length and leaves at another must leave with the capacity that it came with, or each
// step would be a new program.
static void tie(lz_symbols *symbols, int longer, int shorter) {
  lz_symbol_use *uses = symbols->uses;
  const bool is_state = (uses[longer].is_output && uses[shorter].is_computed_input) ||
                        (uses[shorter].is_output && uses[longer].is_computed_input);
  if (!is_state || longer == shorter || !is_a_little_longer(symbols, longer, shorter)) return;
  for (int i = 0; i < symbols->dims.count; i++) {
    const int other = symbols->dims.items[i], known = uses[other].longest;
    if (is_a_little_longer(symbols, longer, other) &&
        (known < 0 || lz_symbol_value(symbols, known) < lz_symbol_value(symbols, longer)))
      uses[other].longest = longer;
  }
}

static void tie_states(lz_symbols *symbols) {
  const int *dims = symbols->dims.items;
  for (int i = 0; i < symbols->dims.count; i++) {
    for (int j = 0; j < symbols->dims.count; j++) tie(symbols, dims[i], dims[j]);
  }
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol_use *use = &symbols->uses[dims[i]];
    if (use->longest >= 0 && use->holder)
      offer_holder(&symbols->uses[use->longest], use->holder, use->holder_dim);
  }
}

void lz_symbols_survey(lz_symbols *symbols, const lz_graph *source, const lz_value *outputs,
                       int output_count) {
  for (int i = 0; i < source->nodes.count; i++) {
    const lz_node *node = source->nodes.items[i];
    if (node->prim == LZ_INPUT) survey_input(symbols, node->results);
    // Any further result has dimensions of the first, or of an operand.
    for (int dim = 0; dim < lz_rank(node->results); dim++) {
      lz_symbol_use *use = lz_use_of_dim(symbols, node->results, dim);
      if (use->varies && !use->is_dim) LZ_PUSH(symbols->dims, (int)(use - symbols->uses));
      use->is_dim = true;
    }
  }
  for (int i = 0; i < output_count; i++) {
    for (int dim = 0; dim < lz_rank(outputs[i]); dim++)
      lz_use_of_dim(symbols, outputs[i], dim)->is_output = true;
  }
  lz_symbols_find_products(symbols, source);
  tie_states(symbols);
  lz_symbols_find_costs(symbols, source, outputs, output_count);
}
