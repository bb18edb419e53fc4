// A step compiles once for each combination of the buckets that it chooses. So only a dimension that follows
// from no other gets a bucket of its own.
#include "padding/symbols.h"

#include <stdlib.h>

#include "ir/program.h"

// ---- The survey ----

static int degree_of_symbol(const lz_symbols *symbols, int symbol) {
  if (symbol < 0 || !symbols->uses[symbol].varies) return 0;
  const lz_symbol_use *use = &symbols->uses[symbol];
  int degree = !use->terms;
  for (int i = 0; i < use->term_count; i++) degree += degree_of_symbol(symbols, use->terms[i].symbol);
  return degree;
}

static int degree_along(const lz_symbols *symbols, lz_value x, int dim) {
  return degree_of_symbol(symbols, lz_symbol_of_dim(symbols->family, x, dim));
}

static int degree_of(const lz_symbols *symbols, lz_value x) {
  int degree = 0;
  for (int dim = 0; dim < lz_rank(x); dim++) degree += degree_along(symbols, x, dim);
  return (int)lz_min64(degree, LZ_MOST_DEGREE);
}

static int degree_of_work(const lz_symbols *symbols, const lz_node *node) {
  int degree = degree_of(symbols, node->results);
  if (node->prim == LZ_MATMUL) {
    degree += degree_along(symbols, node->operands[1], lz_rank(node->results) - 2);
  } else if (node->prim == LZ_ATTENTION || node->prim == LZ_ATTENTION_GRAD) {
    degree += degree_along(symbols, node->operands[node->prim == LZ_ATTENTION ? 1 : 4], 2);
  } else if (node->operand_count && node->prim != LZ_GATHER) {
    degree = (int)lz_max64(degree, degree_of(symbols, node->operands[0]));
  }
  return (int)lz_min64(degree, LZ_MOST_DEGREE);
}

// What changes must also be moved, even by a step that computes next to nothing.
static void add_boundary_cost(lz_symbols *symbols, lz_value x) {
  const int degree = degree_of(symbols, x);
  if (degree == 0) return;
  symbols->costs.bytes[degree] += (double)lz_type_bytes(x->type);
  symbols->costs.work[degree] += (double)lz_type_bytes(x->type);
}

static void survey_input(lz_symbols *symbols, lz_value x) {
  const lz_array *array = x->node->bound.array;
  add_boundary_cost(symbols, x);
  for (int dim = 0; dim < lz_rank(x); dim++) {
    lz_symbol_use *use = lz_use_of_dim(symbols, x, dim);
    use->is_computed_input |= !array->is_uploaded;
    if (!array->padding || !lz_axes_has(array->padding->axes, dim)) continue;
    if (use->holder && use->holder->type.count >= array->type.count) continue;
    use->holder = array;
    use->holder_dim = dim;
  }
}

static bool is_a_little_longer(const lz_symbols *symbols, int longer, int shorter) {
  const lz_symbol *a = &symbols->family->symbols.items[longer], *b = &symbols->family->symbols.items[shorter];
  return a->value >= b->value && a->value - b->value <= 8 + b->value / 8 &&
         lz_symbols_differ_by_a_constant(a, b);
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
    if (uses[other].terms || !is_a_little_longer(symbols, longer, other)) continue;
    if (known < 0 || lz_symbol_value(symbols, known) < lz_symbol_value(symbols, longer))
      uses[other].longest = longer;
  }
}

static void tie_states(lz_symbols *symbols) {
  for (int i = 0; i < symbols->dims.count; i++) {
    for (int j = 0; j < symbols->dims.count; j++) {
      const int longer = symbols->dims.items[i], shorter = symbols->dims.items[j];
      if (!symbols->uses[longer].terms && !symbols->uses[shorter].terms) tie(symbols, longer, shorter);
    }
  }
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol_use *use = &symbols->uses[symbols->dims.items[i]];
    if (use->longest < 0 || !use->holder) continue;
    lz_symbol_use *longest = &symbols->uses[use->longest];
    if (longest->holder && longest->holder->type.count >= use->holder->type.count) continue;
    longest->holder = use->holder;
    longest->holder_dim = use->holder_dim;
  }
}

void lz_symbols_survey(lz_symbols *symbols, const lz_graph *source, const lz_value *outputs,
                       int output_count) {
  lz_symbols_find_products(symbols, source);
  for (int i = 0; i < source->nodes.count; i++) {
    const lz_node *node = source->nodes.items[i];
    symbols->costs.work[degree_of_work(symbols, node)] += lz_node_work(node);
    if (node->prim == LZ_INPUT) survey_input(symbols, node->results);
    for (int dim = 0; dim < lz_rank(node->results); dim++) {
      lz_symbol_use *use = lz_use_of_dim(symbols, node->results, dim);
      if (use->varies && !use->is_dim) LZ_PUSH(symbols->dims, (int)(use - symbols->uses));
      use->is_dim = true;
    }
  }
  for (int i = 0; i < output_count; i++) {
    add_boundary_cost(symbols, outputs[i]);
    for (int dim = 0; dim < lz_rank(outputs[i]); dim++)
      lz_use_of_dim(symbols, outputs[i], dim)->is_output = true;
  }
  tie_states(symbols);
}

// ---- Numbers ----

lz_value lz_symbol_input(lz_symbols *symbols, int symbol, lz_dtype dtype, lz_bits bits) {
  lz_value *input = &symbols->uses[symbol].inputs[dtype];
  if (!*input || memcmp(&(*input)->node->bound.bits, &bits, sizeof(bits)) != 0)
    *input = lz_runtime_bits(symbols->graph, dtype, bits);
  return *input;
}

lz_value lz_symbol_number(lz_symbols *symbols, int symbol) {
  const int64_t value = lz_symbol_value(symbols, symbol);
  if (value >= INT32_MAX / 2)
    return lz_graph_fail(symbols->graph, LZ_UNIMPLEMENTED, "a changing size or offset is 2^30 or more");
  if (!symbols->uses[symbol].varies) return lz_const_int(symbols->graph, LZ_I32, value);
  return lz_symbol_input(symbols, symbol, LZ_I32, lz_scalar_to_bits(lz_scalar_int(value), LZ_I32));
}

// ---- Extents ----

static lz_extent *with_capacity(lz_symbols *symbols, int symbol, int64_t capacity) {
  return lz_extent_create(lz_symbol_value(symbols, symbol), capacity, lz_symbol_number(symbols, symbol));
}

lz_extent *lz_extent_in_array(lz_symbols *symbols, int symbol, const lz_array *array, int dim) {
  const lz_array_padding *padding = array->padding;
  if (!lz_axes_has(padding->axes, dim)) return lz_extent_fixed(symbols->graph, padding->shape.dims[dim]);
  lz_extent *parts[LZ_MAX_RANK];
  int count = 0;
  for (int i = 0; i < padding->sizes.rank; i++) {
    if (padding->dims[i] != dim) continue;
    const int64_t size = padding->sizes.dims[i];
    const bool varies = symbols->uses[symbol].varies;
    lz_value length = (varies ? lz_runtime_scalar : lz_constant)(symbols->graph, LZ_I32, lz_scalar_int(size));
    parts[count++] = lz_axes_has(padding->fixed_factors, i)
                         ? lz_extent_fixed(symbols->graph, size)
                         : lz_extent_create(size, padding->capacities.dims[i], length);
  }
  return count == 1 ? with_capacity(symbols, symbol, padding->shape.dims[dim])
                    : lz_extent_join(symbols->graph, parts, count);
}

static lz_extent *extent_of_product(lz_symbols *symbols, const lz_symbol_use *use) {
  lz_extent *parts[LZ_MAX_RANK];
  for (int i = 0; i < use->term_count; i++) {
    const lz_term term = use->terms[i];
    parts[i] = term.symbol < 0 ? lz_extent_fixed(symbols->graph, term.size)
                               : lz_symbol_extent(symbols, term.symbol, NULL);
  }
  return lz_extent_join(symbols->graph, parts, use->term_count);
}

// That of its holder, or 0 if it does not suit. Another step's padding is worth keeping unless it is cheap to
// undo and this step can use a wider bucket.
static int64_t held_capacity(const lz_symbols *symbols, int symbol) {
  const lz_symbol_use *use = &symbols->uses[symbol];
  if (!use->holder) return 0;
  const int64_t size = lz_symbol_value(symbols, symbol),
                capacity = use->holder->padding->shape.dims[use->holder_dim];
  // A dimension that was divided has been rounded up, too.
  if (capacity < size || !lz_can_afford(&symbols->costs, size + 1, capacity)) return 0;
  const bool prefers_bucket = lz_array_is_small(use->holder) && lz_has_wide_bucket(&symbols->costs, size);
  return prefers_bucket ? 0 : capacity;
}

// What follows from a symbol that has its extent, or 0.
static int64_t related_capacity(const lz_symbols *symbols, int symbol) {
  const lz_symbol *own = &symbols->family->symbols.items[symbol];
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol *other = &symbols->family->symbols.items[symbols->dims.items[i]];
    const lz_extent *known = symbols->uses[symbols->dims.items[i]].extent;
    if (!known) continue;
    if (lz_symbols_are_proportional(own, other))
      return (known->capacity * own->value + other->value - 1) / other->value;
    const int64_t shifted = known->capacity + own->value - other->value;
    if (!symbols->uses[symbol].is_output && lz_symbols_differ_by_a_constant(own, other) &&
        lz_can_afford(&symbols->costs, own->value + 8, shifted))
      return shifted;
  }
  return 0;
}

static lz_extent *choose_extent(lz_symbols *symbols, int symbol, lz_extent *offered) {
  const lz_symbol_use *use = &symbols->uses[symbol];
  if (!use->varies) return lz_extent_fixed(symbols->graph, lz_symbol_value(symbols, symbol));
  if (use->terms) return extent_of_product(symbols, use);
  const int64_t size = lz_symbol_value(symbols, symbol);
  if (symbols->pads_all) return with_capacity(symbols, symbol, size + 1 + size % 2);
  const int leader = use->longest < 0 ? symbol : use->longest;
  int64_t capacity = held_capacity(symbols, leader);
  if (use->longest < 0) {
    if (capacity) return lz_extent_in_array(symbols, symbol, use->holder, use->holder_dim);
    capacity =
        offered && !lz_extent_is_fixed(offered) ? offered->capacity : related_capacity(symbols, symbol);
  }
  return with_capacity(symbols, symbol,
                       capacity ? capacity : lz_bucket(&symbols->costs, lz_symbol_value(symbols, leader)));
}

lz_extent *lz_symbol_extent(lz_symbols *symbols, int symbol, lz_extent *offered) {
  lz_symbol_use *use = &symbols->uses[symbol];
  if (!use->extent) use->extent = choose_extent(symbols, symbol, offered);
  return use->extent;
}
