#include "padding/rules.h"

void lz_emit(lz_padding_call *call, const void *attrs, const lz_shape *shape) {
  const lz_node *node = call->node;
  lz_value *operands = lz_arena_alloc(&call->graph->arena, (size_t)node->operand_count * sizeof(lz_value));
  for (int i = 0; i < node->operand_count; i++) operands[i] = call->in[i].value;
  lz_type type;
  if (shape) type = lz_type_make(lz_dtype_of(node->results), *shape);
  lz_value first = lz_graph_add(
      call->graph, &(lz_node_spec){node->prim, operands, node->operand_count, attrs ? attrs : node->attrs,
                                   (size_t)node->attr_count * sizeof(int64_t),
                                   shape ? &type : node->results->type, node->result_count, node->sharding});
  for (int i = 0; i < node->result_count; i++) call->out[i].value = first + i;
}

lz_extent *lz_give_extent(lz_padding_call *call, int dim, int64_t capacity) {
  const int symbol = lz_symbol_of_dim(call->symbols->family, call->node->results, dim);
  const int64_t size = lz_symbol_value(call->symbols, symbol);
  lz_extent *extent = capacity == size && !call->symbols->uses[symbol].varies
                          ? lz_extent_fixed(call->graph, size)
                          : lz_extent_create(size, capacity, lz_symbol_number(call->symbols, symbol));
  for (int i = 0; i < call->node->result_count; i++) call->out[i].extents[dim] = extent;
  return extent;
}

lz_extent *lz_give_packed_extent(lz_padding_call *call, int dim) {
  lz_extent *own = lz_result_extent(call, dim);
  return lz_extent_is_packed(own) ? own : lz_give_extent(call, dim, own->capacity);
}

lz_shape lz_result_shape(lz_padding_call *call) {
  lz_shape shape = {lz_rank(call->node->results)};
  for (int dim = 0; dim < shape.rank; dim++)
    shape.dims[dim] =
        (call->out->extents[dim] ? call->out->extents[dim] : lz_result_extent(call, dim))->capacity;
  return shape;
}

void lz_need_exact(lz_padding_call *call, lz_padded *x, lz_axes axes) {
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    if (!lz_axes_has(axes, dim) || lz_extent_is_fixed(x->extents[dim])) continue;
    call->is_refused = true;
    lz_padded_refit(x, dim, lz_extent_fixed(call->graph, x->extents[dim]->size));
  }
}

void lz_give_exact(lz_padding_call *call, int result, lz_axes axes) {
  lz_value x = call->node->results + result;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    if (!lz_axes_has(axes, dim) || !lz_use_of_dim(call->symbols, x, dim)->varies) continue;
    call->is_refused = true;
    call->out[result].extents[dim] = lz_extent_fixed(call->graph, lz_dim(x, dim));
  }
}
