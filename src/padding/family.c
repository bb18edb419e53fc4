#include "padding/family.h"

#include <stdlib.h>

#include "base/hash.h"

// A number that stays the same while others change this often is allowed one other value, as the size of an
// epoch's last batch is. Otherwise every program so far would be compiled again.
enum { kSettlingChanges = 4 };

uint64_t lz_skeleton_hash(const lz_graph *graph) {
  uint64_t hash = 0;
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    const lz_prim prim = lz_node_has(node, LZ_PRIM_PARAMETER) ? LZ_INPUT : node->prim;
    hash = lz_hash64_add(hash, prim | (uint64_t)node->attr_count << 8 | (uint64_t)node->operand_count << 32);
    for (int j = 0; j < node->operand_count; j++) hash = lz_hash64_add(hash, (uint64_t)node->operands[j]->id);
    for (int j = lz_attr_slot_count(node); j < node->attr_count; j++)
      hash = lz_hash64_add(hash, (uint64_t)node->attrs[j]);
    for (lz_value x = node->results; x < node->results + node->result_count; x++)
      hash = lz_hash64_add(hash, (uint64_t)lz_rank(x) << 8 | lz_dtype_of(x));
  }
  return hash;
}

// A slot that disagrees with its symbol gets a new one with the same past, and so do those that agree with
// it.
static int split_off(lz_family *family, lz_hash_set *splits, int from, int64_t value) {
  const uint64_t key = lz_hash64_add(lz_hash64_add(0, (uint64_t)from), (uint64_t)value);
  const int known = (int)(intptr_t)lz_hash_set_value(splits, key);  // Symbol 0 is no split.
  if (known) return known;
  lz_symbol symbol = family->symbols.items[from];
  symbol.value = value;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the set holds only pointers.
  lz_hash_set_put(splits, key, (const void *)(intptr_t)family->symbols.count);
  LZ_PUSH(family->symbols, symbol);
  return family->symbols.count - 1;
}

static inline void see(lz_family *family, lz_hash_set *splits, int slot, int64_t value) {
  if (slot == family->slots.count) LZ_PUSH(family->slots, 0);
  int *index = &family->slots.items[slot];
  lz_symbol *symbol = &family->symbols.items[*index];
  if (symbol->seen_in != family->visits) {
    symbol->seen_in = family->visits;
    symbol->value = value;
  }
  if (symbol->value != value) *index = split_off(family, splits, *index, value);
}

static void see_all(lz_family *family, const lz_graph *graph) {
  lz_hash_set splits = {0};
  int slot = 0;
  LZ_RESERVE(family->first_slots, graph->value_count);
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    for (int j = 0; j < lz_attr_slot_count(node); j++) see(family, &splits, slot++, node->attrs[j]);
    for (lz_value x = node->results; x < node->results + node->result_count; x++) {
      family->first_slots.items[x->id] = slot;
      for (int dim = 0; dim < lz_rank(x); dim++) see(family, &splits, slot++, x->type->shape.dims[dim]);
    }
  }
  lz_hash_set_release(&splits);
}

// Over the slots, since a split adds a symbol without changing what an earlier step was.
static bool add_variant(lz_family *family) {
  uint64_t variant = 0;
  for (int i = 0; i < family->slots.count; i++)
    variant = lz_hash64_add(variant, (uint64_t)family->symbols.items[family->slots.items[i]].value);
  family->changes += family->visits > 1 && variant != family->variant;
  family->variant = variant;
  for (int i = 0; i < family->variant_count; i++) {
    if (family->variants[i] == variant) return false;
  }
  if (family->variant_count == LZ_MOST_VARIANTS) return false;
  family->variants[family->variant_count++] = variant;
  return true;
}

static void judge(const lz_family *family, lz_symbol *symbol) {
  if (family->visits == 1) symbol->usual = symbol->exception = symbol->value;
  if (symbol->value == symbol->usual || symbol->value == symbol->exception) return;
  symbol->varies |= symbol->exception != symbol->usual || family->changes <= kSettlingChanges;
  symbol->exception = symbol->value;
}

void lz_family_visit(lz_family *family, const lz_graph *graph) {
  if (family->visits++ == 0) LZ_PUSH(family->symbols, (lz_symbol){0});
  see_all(family, graph);
  const bool is_new = add_variant(family);
  const uint64_t weight = lz_hash64_add(0, (uint64_t)family->visits);
  for (lz_symbol *symbol = family->symbols.items; symbol < family->symbols.items + family->symbols.count;
       symbol++) {
    judge(family, symbol);
    symbol->sum += (uint64_t)symbol->value * weight;
    symbol->weights += weight;
    for (int i = family->variant_count - 1; is_new && i < LZ_COUNT_OF(symbol->earlier); i++)
      symbol->earlier[i] = symbol->value;
  }
}

void lz_family_release(lz_family *family) {
  free(family->slots.items);
  free(family->symbols.items);
  free(family->first_slots.items);
}

bool lz_symbols_differ_by_a_constant(const lz_symbol *a, const lz_symbol *b) {
  return a->sum - b->sum == ((uint64_t)a->value - (uint64_t)b->value) * a->weights;
}

bool lz_symbols_are_proportional(const lz_symbol *a, const lz_symbol *b) {
  return a->sum * (uint64_t)b->value == b->sum * (uint64_t)a->value;
}
