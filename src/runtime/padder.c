#include "runtime/padder.h"

#include <stdlib.h>

enum { kMostFamilies = 256 };

// How many different sets of sizes a family must show. Two are common, as with an epoch's last batch, and
// cost only two programs. But they suffice where sizes are known to go on changing.
enum { kUsualVariants = 3, kFewestVariants = 2 };

// Sizes that lead all others by so many steps have stopped changing, and get a program of their own if the
// padding is worth saving.
enum { kLeadToSettle = 500 };
static const double kWasteToSettle = 1.1;

typedef struct lz_known_family {
  lz_family seen;
  uint64_t leader;  // A variant, by Boyer and Moore's majority vote.
  int lead;
  bool has_failed;
} known_family;

void lz_padder_init(lz_padder *padder) {
  *padder = (lz_padder){0};
  lz_graph_init(&padder->source);
  lz_graph_init(&padder->padded.graph);
}

static void drop_oldest_family(lz_padder *padder) {
  known_family *family = padder->families.items[--padder->families.count];
  lz_family_release(&family->seen);
  free(family);
}

void lz_padder_forget(lz_padder *padder) {
  while (padder->families.count) drop_oldest_family(padder);
  padder->has_padded = false;
}

void lz_padder_give_up(lz_padder *padder) {
  lz_counter_add("PaddingFailure", 1);
  if (padder->families.count) padder->families.items[0]->has_failed = true;
}

// ---- The family ----

static lz_value copy_of(const lz_padder *padder, const lz_plan *plan, lz_value value) {
  return padder->copies.items[plan->values.items[value->id].number];
}

static void copy_source(lz_padder *padder, const lz_plan *plan) {
  lz_graph *source = &padder->source;
  lz_graph_reset(source);
  padder->copies.count = padder->origins.count = padder->outputs.count = 0;
  for (int i = 0; i < plan->nodes.count && !source->error; i++) {
    const lz_node *node = plan->nodes.items[i];
    lz_value *operands = lz_arena_alloc(&source->arena, (size_t)node->operand_count * sizeof(lz_value));
    for (int j = 0; j < node->operand_count; j++) operands[j] = copy_of(padder, plan, node->operands[j]);
    LZ_RESERVE(padder->copies, padder->copies.count + node->result_count);
    lz_value *results = padder->copies.items + padder->copies.count;
    padder->copies.count += node->result_count;
    if (lz_pads_only_plain_form(node)) {
      lz_expand(NULL, node, operands, results);
    } else {
      lz_value copy = lz_graph_add_copy(source, node, operands);
      copy->node->bound = node->bound;
      for (int j = 0; j < node->result_count; j++) results[j] = copy + j;
    }
    while (padder->origins.count < source->nodes.count) LZ_PUSH(padder->origins, node);
  }
  for (int i = 0; i < plan->outputs.count && !source->error; i++)
    LZ_PUSH(padder->outputs, copy_of(padder, plan, plan->outputs.items[i].value));
}

static known_family *find_family(lz_padder *padder) {
  const uint64_t skeleton = lz_skeleton_hash(&padder->source);
  int at = 0;
  while (at < padder->families.count && padder->families.items[at]->seen.skeleton != skeleton) at++;
  if (at == padder->families.count) {
    if (at == kMostFamilies) drop_oldest_family(padder);
    at = padder->families.count;
    LZ_PUSH(padder->families, lz_alloc(sizeof(known_family)))->seen.skeleton = skeleton;
  }
  known_family **families = padder->families.items, *family = families[at];
  memmove((void *)(families + 1), (void *)families, (size_t)at * sizeof(known_family *));
  return *families = family;
}

static void vote(known_family *family) {
  if (family->lead == 0) family->leader = family->seen.variant;
  family->lead += family->leader != family->seen.variant ? -1 : family->lead < 2 * kLeadToSettle;
}

// ---- The decision ----

static const lz_symbol *symbol_of(const lz_family *family, lz_value x, int dim) {
  return &family->symbols.items[lz_symbol_of_dim(family, x, dim)];
}

// As people choose a layer's, apart from the odd vocabulary.
static bool has_round_sizes(const lz_symbol *symbol) {
  const int64_t sizes[] = {symbol->earlier[0], symbol->earlier[1], symbol->value};
  int odd_count = 0;
  for (int i = 0; i < LZ_COUNT_OF(sizes); i++) odd_count += sizes[i] > 8 && sizes[i] % 8;
  return odd_count <= 1;
}

// A loop over a model's parameters or layers also brings one step with several sizes. But those are few, and
// padding them would waste memory for good. Such a step works on large arrays of round sizes, and reads no
// weights of a fixed shape.
static bool may_walk_a_model(const lz_graph *source, const lz_family *family) {
  bool is_large = false;
  for (int i = 0; i < source->nodes.count; i++) {
    lz_value x = source->nodes.items[i]->results;
    bool is_changing = false;
    for (int dim = 0; dim < lz_rank(x); dim++) {
      const lz_symbol *symbol = symbol_of(family, x, dim);
      if (symbol->varies && !has_round_sizes(symbol)) return false;
      is_changing |= symbol->varies;
    }
    if (x->node->prim == LZ_INPUT && lz_count(x) > 1 && !is_changing) return false;
    is_large |= is_changing && lz_count(x) > LZ_SMALL_ARRAY;
  }
  return is_large;
}

typedef struct padded_inputs {
  bool any, large;
} padded_inputs;

static padded_inputs find_padded_inputs(const lz_plan *plan) {
  padded_inputs found = {0};
  for (int i = 0; i < plan->parameters.count; i++) {
    const lz_node *node = plan->parameters.items[i];
    if (node->prim != LZ_INPUT || !node->bound.array->padding) continue;
    found.any = true;
    found.large |= !lz_array_is_small(node->bound.array);
  }
  return found;
}

// Whether an output is as much longer than `input` as it was in the family's first step, which gave that
// input.
static bool continues(const lz_padder *padder, const lz_family *family, const lz_symbol *input) {
  for (int i = 0; i < padder->outputs.count; i++) {
    for (int dim = 0; dim < lz_rank(padder->outputs.items[i]); dim++) {
      const lz_symbol *output = symbol_of(family, padder->outputs.items[i], dim);
      if (output->earlier[0] == input->value && lz_symbols_differ_by_a_constant(output, input)) return true;
    }
  }
  return false;
}

static bool has_growing_state(const lz_padder *padder, const lz_family *family) {
  for (int i = 0; i < padder->source.nodes.count; i++) {
    lz_value x = padder->source.nodes.items[i]->results;
    for (int dim = 0; x->node->prim == LZ_INPUT && dim < lz_rank(x); dim++) {
      if (symbol_of(family, x, dim)->varies && continues(padder, family, symbol_of(family, x, dim)))
        return true;
    }
  }
  return false;
}

static bool has_changed_enough(const lz_padder *padder, const lz_family *family, padded_inputs inputs,
                               bool is_one_operator) {
  const int count = family->variant_count;
  if (count < kFewestVariants) return false;
  if (count == LZ_MOST_VARIANTS || inputs.any) return true;
  if (is_one_operator || may_walk_a_model(&padder->source, family)) return false;
  return count >= kUsualVariants || padder->has_padded || has_growing_state(padder, family);
}

// ---- The plan ----

static const lz_node *origin_of(const lz_padder *padder, const lz_node *copy) {
  int at = 0;
  while (padder->source.nodes.items[at] != copy) at++;
  return padder->origins.items[at];
}

// False if it cannot be made.
static bool make_plan(lz_padder *padder, lz_plan *exact, lz_family *family, lz_pad_mode mode) {
  lz_padded_graph *padded = &padder->padded;
  lz_pad_graph(&padder->source, padder->outputs.items, padder->outputs.count, family, mode, padded);
  if (padded->refused && (mode != LZ_PAD_ALL || padded->graph.error)) {
    exact->obstacle = origin_of(padder, padded->refused);
    if (padded->graph.error) lz_counter_add("PaddingFailure", 1);
    return false;
  }
  if (mode == LZ_PAD_CHANGING)
    exact->obstacle = padded->windowed ? origin_of(padder, padded->windowed) : NULL;
  lz_plan *plan = &padder->plan;
  plan->assignment = exact->assignment;
  lz_plan_begin(plan, &padded->graph, exact->numerics);
  for (int i = 0; i < padded->outputs.count; i++) {
    lz_plan_want(plan, padded->outputs.items[i]);
    if (exact->outputs.items[i].is_pinned)
      lz_plan_pin(plan, padded->outputs.items[i], exact->outputs.items[i].sharding);
  }
  lz_plan_finish(plan, exact->may_donate);
  plan->exact = exact;
  plan->padded = padded;
  return true;
}

static bool has_settled(const known_family *family, const lz_plan *exact, const lz_plan *padded) {
  return family->lead >= kLeadToSettle && family->leader == family->seen.variant &&
         lz_plan_work(padded) >= kWasteToSettle * lz_plan_work(exact);
}

static lz_sizing choose_sizing(lz_padder *padder, lz_plan *exact, known_family *family, padded_inputs inputs,
                               bool is_one_operator) {
  const bool pads_all = padder->policy == LZ_PADDING_ALWAYS;
  if (!pads_all && !has_changed_enough(padder, &family->seen, inputs, is_one_operator))
    return family->seen.variant_count == 1 ? LZ_SIZING_FIRST : LZ_SIZING_WATCHED;
  if (!make_plan(padder, exact, &family->seen, pads_all ? LZ_PAD_ALL : LZ_PAD_CHANGING))
    return LZ_SIZING_REFUSED;
  padder->has_padded = !pads_all;
  return has_settled(family, exact, &padder->plan) ? LZ_SIZING_EXACT : LZ_SIZING_PADDED;
}

const lz_plan *lz_padder_plan(lz_padder *padder, lz_plan *exact, bool is_compiled, bool is_one_operator) {
  const padded_inputs inputs = find_padded_inputs(exact);
  if (padder->policy == LZ_PADDING_ALWAYS) {
    lz_padder_forget(padder);
  } else if (padder->policy == LZ_PADDING_NEVER || (is_compiled && !inputs.any)) {
    return NULL;
  }
  copy_source(padder, exact);
  if (padder->source.error) return NULL;
  known_family *family = find_family(padder);
  lz_family_visit(&family->seen, &padder->source);
  vote(family);
  if (family->has_failed) return NULL;
  exact->sizing = choose_sizing(padder, exact, family, inputs, is_one_operator);
  const bool has_plan = exact->sizing == LZ_SIZING_PADDED ||
                        (inputs.large && make_plan(padder, exact, &family->seen, LZ_PAD_NOTHING));
  return has_plan ? &padder->plan : NULL;
}
