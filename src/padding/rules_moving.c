// Padded forms of the leaves, and of what only moves elements.
#include "padding/rules.h"

void lz_constant_padded(lz_padding_call *call) {
  const lz_node *node = call->node;
  call->out->value = lz_symbol_input(call->symbols, lz_symbol_of_word(call, node->attrs),
                                     lz_dtype_of(node->results), *(const lz_bits *)lz_node_attrs(node));
}

void lz_iota_padded(lz_padding_call *call) {
  const int dim = (int)call->node->attrs[0];
  const lz_shape shape = lz_result_shape(call);
  lz_extent *extent = lz_result_extent(call, dim);
  if (lz_extent_is_packed(extent)) {
    lz_emit(call, NULL, &shape);
    return;
  }
  lz_value positions = lz_convert(lz_extent_positions(extent), lz_dtype_of(call->node->results));
  call->out->value = lz_broadcast_along(positions, shape, lz_axis(dim));
}

static void list_result_extents(lz_padding_call *call, lz_extent **out_extents) {
  for (int dim = 0; dim < lz_rank(call->node->results); dim++) out_extents[dim] = lz_result_extent(call, dim);
}

// `x` with `count` dimensions from `first` as one.
static lz_value merged(lz_value x, int first, int count) {
  const lz_axes axes = lz_axes_range(first, first + count);
  const int64_t size = lz_shape_count(lz_shape_pick(lz_shape_of(x), axes));
  return lz_reshape(x, lz_shape_insert(lz_shape_pick(lz_shape_of(x), ~axes), first, size));
}

// A longer draw begins with the shorter one, so each element takes the bits at its own position.
void lz_random_bits_padded(lz_padding_call *call) {
  lz_need_exact(call, call->in, LZ_ALL_AXES);
  lz_extent *extents[LZ_MAX_RANK];
  list_result_extents(call, extents);
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, NULL, &shape);
  int count = shape.rank;
  while (count && lz_extent_is_fixed(extents[count - 1])) count--;
  lz_extent *rows = lz_extent_join(call->graph, extents, count);
  if (lz_extent_is_packed(rows)) return;
  lz_padded bits = {merged(call->out->value, 0, count), {lz_extent_packed(rows, rows->capacity)}};
  lz_padded_refit(&bits, 0, rows);
  call->out->value = lz_reshape(bits.value, shape);
}

// The parts of a wide element have the last dimension.
void lz_bitcast_padded(lz_padding_call *call) {
  const lz_axes shared =
      lz_axes_range(0, (int)lz_min64(lz_rank(call->in->value), lz_rank(call->node->results)));
  lz_need_exact(call, call->in, ~shared);
  lz_give_exact(call, 0, ~shared);
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, NULL, &shape);
}

void lz_reshape_padded(lz_padding_call *call) {
  lz_padded *x = call->in;
  lz_extent *extents[LZ_MAX_RANK];
  list_result_extents(call, extents);
  int first = 0, end = lz_rank(x->value), result_end = lz_rank(call->node->results);
  while (first < end && first < result_end && x->extents[first] == extents[first]) first++;
  for (; first < end && first < result_end && x->extents[end - 1] == extents[result_end - 1]; end--)
    result_end--;
  lz_extent *from = lz_extent_join(call->graph, x->extents + first, end - first);
  lz_extent *to = lz_extent_join(call->graph, extents + first, result_end - first);
  if (!lz_extent_matches(from, to)) {
    x->value = merged(x->value, first, end - first);
    x->extents[first] = from;
    lz_padded_refit(x, first, to);
  }
  call->out->value = lz_reshape(x->value, lz_result_shape(call));
}

void lz_broadcast_padded(lz_padding_call *call) {
  lz_padded *x = call->in;
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    lz_extent *own = lz_result_extent(call, (int)call->node->attrs[dim]);
    const bool repeats = x->extents[dim] != own && x->extents[dim]->size == 1;
    lz_padded_refit(x, dim, repeats ? lz_extent_fixed(call->graph, 1) : own);
  }
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, NULL, &shape);
}

void lz_reverse_padded(lz_padding_call *call) {
  lz_padded *x = call->in;
  lz_axes axes = (lz_axes)call->node->attrs[0];
  for (int dim = 0; dim < lz_rank(x->value); dim++) {
    lz_extent *extent = x->extents[dim];
    if (!lz_axes_has(axes, dim) || lz_extent_is_fixed(extent)) continue;
    lz_value last = lz_sub(lz_extent_length(extent), lz_const_int(call->graph, LZ_I32, 1));
    lz_padded_take(x, dim, lz_sub(last, lz_extent_positions(extent)), extent);
    axes &= ~lz_axis(dim);
  }
  call->out->value = lz_reverse(x->value, axes);
}

// ---- Concatenation ----

static lz_value concat_all(lz_padding_call *call, int first, int dim) {
  const int count = call->node->operand_count - first;
  lz_value *parts = lz_arena_alloc(&call->graph->arena, (size_t)count * sizeof(lz_value));
  for (int i = 0; i < count; i++) parts[i] = call->in[first + i].value;
  return lz_concat(parts, count, dim);
}

// As a cache grows: the rest is written into the padding of the first, which can be done in place.
static lz_value append(lz_padding_call *call, int dim) {
  lz_padded *x = call->in;
  lz_value rest = concat_all(call, 1, dim), starts[LZ_MAX_RANK];
  lz_padded_refit(x, dim, lz_extent_packed(x->extents[dim], lz_give_packed_extent(call, dim)->capacity));
  lz_bounds bounds[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(x->value); i++) {
    bounds[i] = (lz_bounds){0, lz_dim(rest, i), 1};
    starts[i] = i == dim ? lz_extent_length(x->extents[dim]) : lz_const_int(call->graph, LZ_I32, 0);
  }
  return lz_slice_update(x->value, rest, bounds, starts);
}

// Each position skips the padding of the parts before its own.
static lz_value join_and_take(lz_padding_call *call, int dim) {
  lz_extent *extent = lz_result_extent(call, dim);
  lz_value positions = lz_extent_positions(extent), places = positions;
  lz_value zero = lz_const_int(call->graph, LZ_I32, 0), end = zero;
  for (int i = 0; i < call->node->operand_count - 1; i++) {
    const lz_extent *part = call->in[i].extents[dim];
    lz_value length = lz_extent_length(part);
    end = lz_add(end, length);
    if (lz_extent_is_fixed(part)) continue;
    lz_value gap = lz_sub(lz_const_int(call->graph, LZ_I32, part->capacity), length);
    places = lz_add(places, lz_select(lz_ge(positions, end), gap, zero));
  }
  lz_padded all = {concat_all(call, 0, dim)};
  all.extents[dim] = lz_extent_fixed(call->graph, lz_dim(all.value, dim));
  lz_padded_take(&all, dim, places, extent);
  return all.value;
}

void lz_concat_padded(lz_padding_call *call) {
  const int dim = (int)call->node->attrs[0], last = call->node->operand_count - 1;
  int first_changing = last, last_changing = 0;
  for (int i = last; i >= 0; i--) {
    lz_padded_pack(&call->in[i], lz_axis(dim));
    if (lz_extent_is_fixed(call->in[i].extents[dim])) continue;
    first_changing = i;
    last_changing = (int)lz_max64(last_changing, i);
  }
  if (first_changing == last) {
    lz_result_extent(call, dim);
    call->out->value = concat_all(call, 0, dim);
    lz_give_extent(call, dim, lz_dim(call->out->value, dim));
  } else {
    call->out->value = last_changing == 0 ? append(call, dim) : join_and_take(call, dim);
  }
}

void lz_barrier_padded(lz_padding_call *call) {
  const int count = call->node->operand_count;
  lz_value *operands = lz_arena_alloc(&call->graph->arena, (size_t)count * sizeof(lz_value));
  for (int i = 0; i < count; i++) operands[i] = call->in[i].value;
  lz_value results = lz_barrier(operands, count);
  for (int i = 0; i < count; i++) {
    call->out[i] = call->in[i];
    if (!call->graph->error) call->out[i].value = results + i;
  }
}
