// Learns from reshapes which changing dimensions are products of others.
#include "padding/symbols.h"

// One side of a reshape, from the term at `next` on.
typedef struct side {
  lz_term terms[LZ_MAX_RANK];
  int count, next;
} side;

// Returns whether any dimension varies.
static bool list_terms(const lz_symbols *symbols, lz_value x, side *out_side) {
  bool varies = false;
  out_side->count = out_side->next = 0;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    lz_term *next = &out_side->terms[out_side->count];
    if (lz_use_of_dim(symbols, x, dim)->varies) {
      *next = (lz_term){lz_symbol_of_dim(symbols->family, x, dim), lz_dim(x, dim)};
      out_side->count++;
      varies = true;
    } else if (out_side->count && next[-1].symbol < 0) {
      next[-1].size *= lz_dim(x, dim);
    } else if (lz_dim(x, dim) != 1) {
      *next = (lz_term){-1, lz_dim(x, dim)};
      out_side->count++;
    }
  }
  return varies;
}

// Takes terms, the last perhaps in part, whose product is `size`. Returns how many, or 0 if there are none.
static int take(side *from, int64_t size, lz_term *out_terms) {
  int count = 0;
  while (from->next < from->count && (size > 1 || count == 0)) {
    lz_term *next = &from->terms[from->next];
    if (next->symbol < 0 && next->size > size && next->size % size == 0) {
      next->size /= size;
      out_terms[count++] = (lz_term){-1, size};
      return count;
    }
    if (size % next->size) return 0;
    size /= next->size;
    out_terms[count++] = from->terms[from->next++];
  }
  return size == 1 ? count : 0;
}

// Each changing term must be smaller than the product, so that no symbol comes to depend on itself.
static void define(lz_symbols *symbols, lz_term product, const lz_term *terms, int count) {
  if (product.symbol < 0 || symbols->uses[product.symbol].terms) return;
  bool varies = false;
  for (int i = 0; i < count; i++) {
    if (terms[i].symbol >= 0 && terms[i].size == product.size) return;
    varies |= terms[i].symbol >= 0;
  }
  if (!varies) return;
  const size_t bytes = (size_t)count * sizeof(lz_term);
  symbols->uses[product.symbol].terms = memcpy(lz_arena_alloc(&symbols->graph->arena, bytes), terms, bytes);
  symbols->uses[product.symbol].term_count = count;
}

static void match(lz_symbols *symbols, side *a, side *b) {
  while (a->next < a->count && b->next < b->count) {
    const lz_term first = a->terms[a->next], second = b->terms[b->next];
    // A changing term is made of the other side's. Of two fixed ones, the smaller is taken from the larger.
    const bool a_leads = first.symbol >= 0 ? second.symbol < 0 || first.size >= second.size
                                           : second.symbol < 0 && first.size <= second.size;
    const lz_term product = a_leads ? a->terms[a->next++] : b->terms[b->next++];
    lz_term terms[LZ_MAX_RANK];
    const int count = take(a_leads ? b : a, product.size, terms);
    if (count == 0) return;
    define(symbols, product, terms, count);
  }
}

void lz_symbols_find_products(lz_symbols *symbols, const lz_graph *source) {
  for (int i = 0; i < source->nodes.count; i++) {
    const lz_node *node = source->nodes.items[i];
    side from, to;
    if (node->prim == LZ_RESHAPE && lz_count(node->results) > 0 && list_terms(symbols, node->results, &to) &&
        list_terms(symbols, node->operands[0], &from))
      match(symbols, &from, &to);
  }
}
