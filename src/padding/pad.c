#include "padding/pad.h"

#include <stdlib.h>

#include "padding/rules.h"

typedef struct pass {
  lz_symbols symbols;
  lz_padded_graph *padded;
  lz_value *mapped;  // By the id of a source value.
  LZ_LIST(lz_padded) scratch;
} pass;

// Their formulas have sizes in them, which only the plain form shows as constants.
bool lz_pads_only_plain_form(const lz_node *node) {
  switch (node->prim) {
    case LZ_BATCH_NORM:
    case LZ_BATCH_NORM_GRAD:
    case LZ_GROUP_NORM:
    case LZ_GROUP_NORM_GRAD:
    case LZ_BORDER:
    case LZ_BORDER_GRAD:
    case LZ_RESAMPLE:
    case LZ_RESAMPLE_GRAD:
    case LZ_GRID_SAMPLE:
    case LZ_GRID_SAMPLE_GRAD: return true;
    default: return false;
  }
}

static lz_extent *extent_of(pass *self, lz_value x, int dim, lz_extent *offered) {
  return lz_symbol_extent(&self->symbols, lz_symbol_of_dim(self->symbols.family, x, dim), offered);
}

static bool varies(const pass *self, lz_value x) {
  for (int dim = 0; dim < lz_rank(x); dim++) {
    if (lz_use_of_dim(&self->symbols, x, dim)->varies) return true;
  }
  return false;
}

// Brings what a rule gave for the source's `x` into its symbols' extents.
static void settle(pass *self, lz_value x, lz_padded *given) {
  lz_graph *graph = self->symbols.graph;
  for (int dim = 0; dim < lz_rank(x) && !graph->error; dim++) {
    lz_extent *own = extent_of(self, x, dim, given->extents[dim]);
    if (given->extents[dim]) lz_padded_refit(given, dim, own);
    if (lz_rank(given->value) != lz_rank(x) || lz_dim(given->value, dim) != own->capacity)
      lz_graph_fail(graph, LZ_INTERNAL, "a padded %s has the wrong shape", lz_prims[x->node->prim].name);
  }
  self->mapped[x->id] = given->value;
}

// ---- Inputs and outputs ----

static const lz_array_padding *padding_of(pass *self, lz_value x) {
  if (!varies(self, x)) return NULL;
  lz_graph *graph = self->symbols.graph;
  lz_array_padding *padding = lz_arena_alloc(&graph->arena, sizeof(lz_array_padding));
  *padding = (lz_array_padding){{lz_rank(x)}};
  for (int dim = 0, at = 0; dim < lz_rank(x); dim++) {
    const lz_extent *extent = extent_of(self, x, dim, NULL);
    padding->shape.dims[dim] = extent->capacity;
    if (!lz_extent_is_fixed(extent)) padding->axes |= lz_axis(dim);
    if (at + extent->count > LZ_MAX_RANK) {
      lz_graph_fail(graph, LZ_UNIMPLEMENTED, "a tensor has too many changing dimensions");
      return NULL;
    }
    for (const lz_factor *factor = extent->factors; factor < extent->factors + extent->count;
         factor++, at++) {
      padding->sizes.dims[at] = factor->size;
      padding->capacities.dims[at] = factor->capacity;
      padding->dims[at] = (uint8_t)dim;
      if (!factor->length) padding->fixed_factors |= lz_axis(at);
    }
    padding->sizes.rank = padding->capacities.rank = at;
  }
  return padding;
}

// Otherwise it is padded anew on the host, which saves a program for each way that it may come. That is for a
// small array, for one that has no padding yet, and for one that is outgrowing its own.
static bool is_taken_as_it_is(pass *self, lz_value x) {
  const lz_array *array = x->node->bound.array;
  if (!array->padding || lz_array_is_small(array)) return false;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    const lz_symbol_use *use = lz_use_of_dim(&self->symbols, x, dim);
    if (!use->varies) continue;
    if (!lz_axes_has(array->padding->axes, dim) ||
        (use->longest >= 0 && array->padding->shape.dims[dim] < extent_of(self, x, dim, NULL)->capacity))
      return false;
  }
  return true;
}

static void add_input(pass *self, lz_value x) {
  lz_array *array = x->node->bound.array;
  const bool as_it_is = is_taken_as_it_is(self, x);
  const lz_array_padding *padding = as_it_is ? array->padding : padding_of(self, x);
  const lz_type type = lz_type_make(lz_dtype_of(x), padding ? padding->shape : lz_shape_of(x));
  lz_padded input = {lz_graph_add(
      self->symbols.graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(type), .sharding = x->node->sharding})};
  if (self->symbols.graph->error) return;
  input.value->node->bound.array = array;
  LZ_RESERVE(self->padded->input_paddings, input.value->id + 1);
  self->padded->input_paddings.items[input.value->id] = padding;
  for (int dim = 0; as_it_is && dim < lz_rank(x); dim++) {
    extent_of(self, x, dim, NULL);
    input.extents[dim] =
        lz_extent_in_array(&self->symbols, lz_symbol_of_dim(self->symbols.family, x, dim), array, dim);
  }
  settle(self, x, &input);
}

// Each is a value of its own, as it was in the source, though a rule may have had nothing to add.
static void add_outputs(pass *self, const lz_value *outputs, int count) {
  lz_graph *graph = self->symbols.graph;
  bool *is_taken = lz_alloc((size_t)graph->value_count + (size_t)count);
  for (int i = 0; i < count && !graph->error; i++) {
    lz_value x = self->mapped[outputs[i]->id];
    if (is_taken[x->id] || x->node->operand_count == 0)
      x = lz_graph_add(graph, &(lz_node_spec){LZ_RESHAPE, &x, 1, LZ_DECLARE(*x->type)});
    is_taken[x->id] = true;
    LZ_PUSH(self->padded->outputs, x);
    LZ_PUSH(self->padded->output_paddings, padding_of(self, outputs[i]));
  }
  free(is_taken);
}

// ---- Other nodes ----

static bool is_touched(const pass *self, const lz_node *node) {
  for (int i = 0; i < node->result_count; i++) {
    if (varies(self, node->results + i)) return true;
  }
  if (lz_node_has(node, LZ_PRIM_ELEMENTWISE)) return false;
  for (int i = 0; i < node->operand_count; i++) {
    if (varies(self, node->operands[i])) return true;
  }
  for (int i = 0; i < lz_attr_slot_count(node); i++) {
    if (self->symbols.uses[lz_symbol_of_attr(self->symbols.family, node, i)].varies) return true;
  }
  return false;
}

static void copy_node(pass *self, const lz_node *node, bool has_same_types) {
  lz_graph *graph = self->symbols.graph;
  lz_value *operands = lz_arena_alloc(&graph->arena, (size_t)node->operand_count * sizeof(lz_value));
  for (int i = 0; i < node->operand_count; i++) operands[i] = self->mapped[node->operands[i]->id];
  lz_value copy = (has_same_types ? lz_graph_add_copy : lz_graph_add_like)(graph, node, operands);
  if (node->prim == LZ_SCALAR) copy->node->bound = node->bound;
  for (int i = 0; i < node->result_count; i++) self->mapped[node->results[i].id] = copy + i;
}

static void at_exact_sizes(lz_padding_call *call) {
  for (int i = 0; i < call->node->operand_count; i++) lz_need_exact(call, &call->in[i], LZ_ALL_AXES);
  for (int i = 0; i < call->node->result_count; i++) lz_give_exact(call, i, LZ_ALL_AXES);
  lz_emit(call, NULL, NULL);
}

#define RULE(NAME, rule) [LZ_##NAME] = lz_##rule##_padded,
static void (*const kRules[LZ_PRIM_COUNT])(lz_padding_call *call) = {LZ_PADDING_RULES(RULE)};
#undef RULE

// Returns false if the node is refused.
static bool apply_rule(pass *self, const lz_node *node) {
  LZ_RESERVE(self->scratch, node->operand_count + node->result_count);
  lz_padded *in = self->scratch.items, *out = in + node->operand_count;
  LZ_INVARIANT(in);
  for (int i = 0; i < node->operand_count; i++) {
    lz_value x = node->operands[i];
    in[i].value = self->mapped[x->id];
    for (int dim = 0; dim < lz_rank(x); dim++) in[i].extents[dim] = extent_of(self, x, dim, NULL);
  }
  memset(out, 0, (size_t)node->result_count * sizeof(lz_padded));
  lz_padding_call call = {&self->symbols, self->symbols.graph, node, in, out};
  (kRules[node->prim] ? kRules[node->prim] : at_exact_sizes)(&call);
  for (int i = 0; i < node->result_count; i++) settle(self, node->results + i, &out[i]);
  if (call.keeps_window) self->padded->windowed = node;
  return !call.is_refused;
}

static bool add_node(pass *self, const lz_node *node) {
  if (node->prim == LZ_INPUT) {
    add_input(self, node->results);
    return true;
  }
  const bool is_untouched = !is_touched(self, node);
  if (!is_untouched && !lz_node_has(node, LZ_PRIM_ELEMENTWISE) && node->prim != LZ_TRANSPOSE &&
      node->prim != LZ_SHARD)
    return apply_rule(self, node);
  copy_node(self, node, is_untouched);
  return true;
}

// An empty one has nothing to read, and one of size 1 is another kind of step, as decoding is after a prompt.
static void keep_short_dims_exact(pass *self, const lz_graph *source) {
  for (int i = 0; i < source->nodes.count; i++) {
    lz_value x = source->nodes.items[i]->results;
    for (int dim = 0; dim < lz_rank(x); dim++) {
      if (lz_dim(x, dim) <= 1) lz_use_of_dim(&self->symbols, x, dim)->varies = false;
    }
  }
}

static bool has_chosen_in_group(const lz_symbols *symbols, const lz_symbol_use *use) {
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol_use *other = &symbols->uses[symbols->dims.items[i]];
    if (other->costs == use->costs && other->extent) return true;
  }
  return false;
}

// A batch's own sizes get the buckets, and the rest of their groups follows from them.
static void choose_for_first_inputs(pass *self, const lz_graph *source) {
  for (int i = 0; i < source->nodes.count; i++) {
    lz_value x = source->nodes.items[i]->results;
    for (int dim = 0; x->node->prim == LZ_INPUT && dim < lz_rank(x); dim++) {
      const lz_symbol_use *use = lz_use_of_dim(&self->symbols, x, dim);
      if (use->varies && !has_chosen_in_group(&self->symbols, use)) extent_of(self, x, dim, NULL);
    }
  }
}

void lz_pad_graph(const lz_graph *source, const lz_value *outputs, int output_count, lz_family *family,
                  lz_pad_mode mode, lz_padded_graph *out_padded) {
  lz_graph *graph = &out_padded->graph;
  lz_graph_reset(graph);
  out_padded->outputs.count = out_padded->output_paddings.count = 0;
  out_padded->refused = out_padded->windowed = NULL;
  pass self = {{graph, family, lz_alloc((size_t)family->symbols.count * sizeof(lz_symbol_use))},
               out_padded,
               lz_alloc((size_t)source->value_count * sizeof(lz_value))};
  self.symbols.pads_all = mode == LZ_PAD_ALL;
  for (int i = 0; i < family->symbols.count; i++) {
    const lz_symbol *symbol = &family->symbols.items[i];
    self.symbols.uses[i].varies = mode == LZ_PAD_ALL ? symbol->value > 1 && symbol->value < INT32_MAX / 2
                                                     : mode == LZ_PAD_CHANGING && symbol->varies;
    self.symbols.uses[i].longest = -1;
  }
  keep_short_dims_exact(&self, source);
  lz_symbols_survey(&self.symbols, source, outputs, output_count);
  out_padded->free_size_count = self.symbols.group_count;
  choose_for_first_inputs(&self, source);
  const lz_node *node = source->nodes.items[0];
  for (int i = 0; i < source->nodes.count && !graph->error; i++) {
    node = source->nodes.items[i];
    if (add_node(&self, node) || out_padded->refused) continue;
    out_padded->refused = node;
    if (mode != LZ_PAD_ALL) break;
  }
  if (!graph->error && (!out_padded->refused || mode == LZ_PAD_ALL))
    add_outputs(&self, outputs, output_count);
  if (graph->error) out_padded->refused = node;
  for (int i = 0; i < self.symbols.dims.count && !out_padded->refused; i++) {
    const int symbol = self.symbols.dims.items[i];
    const lz_extent *extent = self.symbols.uses[symbol].extent;
    if (extent) lz_bucket_set_add(&family->symbols.items[symbol].buckets, extent->capacity);
  }
  free(self.symbols.uses);
  free(self.symbols.dims.items);
  free(self.mapped);
  free(self.scratch.items);
}
