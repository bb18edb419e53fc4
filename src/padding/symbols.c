// A step compiles once for each combination of the buckets that it chooses. So only a dimension that follows
// from no other gets a bucket of its own.
#include "padding/symbols.h"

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

static int64_t bucket_of(const lz_symbols *symbols, int symbol) {
  const lz_symbol *seen = &symbols->family->symbols.items[symbol];
  return lz_bucket(symbols->uses[symbol].costs, seen->value, seen->buckets);
}

// That of its holder, or 0 if it does not suit. Another step's padding is kept, unless this step can use a
// wider bucket and the change is cheap or lasts.
static int64_t held_capacity(const lz_symbols *symbols, int symbol) {
  const lz_symbol_use *use = &symbols->uses[symbol];
  if (!use->holder) return 0;
  const int64_t size = lz_symbol_value(symbols, symbol);
  const int64_t capacity = use->holder->padding->shape.dims[use->holder_dim];
  // A dimension that was divided has been rounded up, too.
  if (capacity < size || !lz_can_afford(use->costs, size + 1, capacity)) return 0;
  const bool prefers_bucket = use->longest >= 0
                                  ? bucket_of(symbols, symbol) > lz_narrow_bucket(size)
                                  : lz_array_is_small(use->holder) && lz_is_tiny(use->costs, size);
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
        lz_can_afford(symbols->uses[symbol].costs, own->value + 8, shifted))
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
  return with_capacity(symbols, symbol, capacity ? capacity : bucket_of(symbols, leader));
}

lz_extent *lz_symbol_extent(lz_symbols *symbols, int symbol, lz_extent *offered) {
  lz_symbol_use *use = &symbols->uses[symbol];
  if (!use->extent) use->extent = choose_extent(symbols, symbol, offered);
  return use->extent;
}
