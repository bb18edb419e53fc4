// What a step's symbols become in its padded graph: each dimension an extent, and each number an input.
// Private to this folder.
//
// Every dimension of one symbol has the same extent, so operands that must agree in shape do.
#ifndef LZ_PADDING_SYMBOLS_H_
#define LZ_PADDING_SYMBOLS_H_

#include "padding/buckets.h"
#include "padding/extent.h"
#include "padding/family.h"

// A changing symbol, or if that is -1 a fixed size.
typedef struct lz_term {
  int symbol;
  int64_t size;
} lz_term;

typedef struct lz_symbol_use {
  bool varies, is_dim, is_computed_input, is_output;
  lz_extent *extent;
  lz_value inputs[LZ_DTYPE_COUNT];
  // If a reshape shows it to be a product:
  const lz_term *terms;
  int term_count;
  // The largest padded input that has it.
  const lz_array *holder;
  int holder_dim;
  // If it is the length of something that grows or shrinks from step to step, as a cache does: the longest
  // form of that, whose extent's capacity it shares. Otherwise -1.
  int longest;
  // Symbols whose capacities may follow from each other are a group, which has one budget for padding.
  int group;  // Leads towards the group's representative.
  lz_costs *costs;
} lz_symbol_use;

typedef struct lz_symbols {
  lz_graph *graph;
  const lz_family *family;
  lz_symbol_use *uses;  // By symbol.
  LZ_LIST(int) dims;    // The changing symbols that are dimensions.
  int group_count;
  bool pads_all;  // For a test, in which every dimension must get some padding, but no more than it needs.
} lz_symbols;

// The survey's parts. Finds the products among the dimensions of `source`, a graph of the family.
void lz_symbols_find_products(lz_symbols *symbols, const lz_graph *source);
// Finds the groups, and what each costs.
void lz_symbols_find_costs(lz_symbols *symbols, const lz_graph *source, const lz_value *outputs,
                           int output_count);

// Gathers what the choice of extents depends on. `varies` must be set.
void lz_symbols_survey(lz_symbols *symbols, const lz_graph *source, const lz_value *outputs,
                       int output_count);

static inline int64_t lz_symbol_value(const lz_symbols *symbols, int symbol) {
  return symbols->family->symbols.items[symbol].value;
}

static inline lz_symbol_use *lz_use_of_dim(const lz_symbols *symbols, lz_value x, int dim) {
  return &symbols->uses[lz_symbol_of_dim(symbols->family, x, dim)];
}

// An input with these bits, which are the symbol's value or follow from it.
lz_value lz_symbol_input(lz_symbols *symbols, int symbol, lz_dtype dtype, lz_bits bits);
// Its value as an int32: an input if it varies, and else a constant.
lz_value lz_symbol_number(lz_symbols *symbols, int symbol);
// Chosen at the first call. `offered`, unless NULL, is what a node gives by itself.
lz_extent *lz_symbol_extent(lz_symbols *symbols, int symbol, lz_extent *offered);
// How a padded array holds a dimension.
lz_extent *lz_extent_in_array(lz_symbols *symbols, int symbol, const lz_array *array, int dim);

#endif  // LZ_PADDING_SYMBOLS_H_
