// Padded forms of reading and writing a slice. Padding with a value is writing one.
#include "padding/rules.h"

// Where a slice lies along one dimension.
typedef struct run {
  int64_t start, step;
  lz_value moving_start, moving_step;  // In place of those, if they change.
} run;

static lz_value number(const lz_padding_call *call, int64_t value) {
  return lz_const_int(call->graph, LZ_I32, value);
}

static lz_value input_if_changing(lz_padding_call *call, const int64_t *word) {
  return lz_word_varies(call, word) ? lz_symbol_number(call->symbols, lz_symbol_of_word(call, word)) : NULL;
}

// Of a SLICE or a SLICE_UPDATE, whose starts may be its last operands.
static run run_of(lz_padding_call *call, int dim, const lz_extent *whole, const lz_extent *part) {
  const lz_node *node = call->node;
  const lz_bounds *bounds = (const lz_bounds *)lz_node_attrs(node) + dim;
  if (lz_node_is_fixed(node, node->prim)) {
    lz_value moving_start = input_if_changing(call, &bounds->start);
    return (run){bounds->start, bounds->step, moving_start, input_if_changing(call, &bounds->step)};
  }
  lz_value start = call->in[node->operand_count - lz_rank(node->results) + dim].value;
  lz_value last = lz_convert(lz_sub(lz_extent_length(whole), lz_extent_length(part)), lz_dtype_of(start));
  return (run){0, 1, lz_convert(lz_max(lz_min(start, last), lz_const_like(start, 0)), LZ_I32)};
}

static run run_of_padding(lz_padding_call *call, const lz_padding *padding) {
  lz_value low = input_if_changing(call, &padding->low),
           interior = input_if_changing(call, &padding->interior);
  return (run){padding->low, padding->interior + 1, low, interior ? lz_add(interior, number(call, 1)) : NULL};
}

static bool moves(run at) { return at.moving_start || at.moving_step; }
static bool has_steps(run at) { return at.step > 1 || at.moving_step; }

static lz_value start_of(const lz_padding_call *call, run at) {
  return at.moving_start ? at.moving_start : number(call, at.start);
}

static lz_value step_of(const lz_padding_call *call, run at) {
  return at.moving_step ? at.moving_step : number(call, at.step);
}

static void list_whole(const lz_padding_call *call, lz_value x, lz_bounds *out_bounds, lz_value *out_starts) {
  for (int dim = 0; dim < lz_rank(x); dim++) {
    out_bounds[dim] = (lz_bounds){0, lz_dim(x, dim), 1};
    out_starts[dim] = dim ? out_starts[0] : number(call, 0);
  }
}

// ---- Reading ----

static void read_along(lz_padding_call *call, lz_padded *x, int dim, lz_extent *part) {
  lz_extent *whole = x->extents[dim];
  const run at = run_of(call, dim, whole, part);
  const bool is_plain = lz_extent_is_packed(whole) && lz_extent_is_packed(part);
  // A slice that would pass the end is moved back, so one with padding must not be made by an offset.
  if (!is_plain || (moves(at) && (has_steps(at) || !lz_extent_is_fixed(part)))) {
    lz_value distances = lz_mul(lz_extent_positions(part), step_of(call, at));
    lz_padded_take(x, dim, lz_add(distances, start_of(call, at)), part);
    return;
  }
  lz_bounds bounds[LZ_MAX_RANK];
  lz_value starts[LZ_MAX_RANK];
  list_whole(call, x->value, bounds, starts);
  const int64_t start = at.moving_start ? 0 : at.start;
  bounds[dim] = (lz_bounds){
      start, lz_min64(part->capacity, (whole->capacity - start + at.step - 1) / at.step), at.step};
  starts[dim] = at.moving_start;
  x->value = lz_slice(x->value, bounds, at.moving_start ? starts : NULL);
  x->extents[dim] = lz_extent_packed(part, bounds[dim].size);
  lz_padded_refit(x, dim, part);
}

void lz_slice_padded(lz_padding_call *call) {
  for (int dim = 0; dim < lz_rank(call->node->results) && !call->graph->error; dim++) {
    lz_extent *part = lz_result_extent(call, dim);
    if (call->in->extents[dim] != part) read_along(call, call->in, dim, part);
  }
  call->out->value = call->in->value;
}

// ---- Writing ----

// Moves the elements of `dim` to their places in `whole`, and returns which places those are.
static lz_value spread(lz_padding_call *call, lz_padded *x, int dim, run at, lz_extent *whole) {
  const lz_extent *part = x->extents[dim];
  lz_value distances = lz_sub(lz_extent_positions(whole), start_of(call, at)), step = step_of(call, at);
  lz_value positions = has_steps(at) ? lz_div(distances, step) : distances;
  lz_value is_inside = lz_and(lz_ge(distances, number(call, 0)), lz_lt(positions, lz_extent_length(part)));
  if (has_steps(at)) is_inside = lz_and(is_inside, lz_eq(lz_mul(positions, step), distances));
  if (moves(at) || !lz_extent_is_packed(part) || !lz_extent_is_packed(whole)) {
    lz_padded_take(x, dim, positions, whole);
    return is_inside;
  }
  lz_padding padding[LZ_MAX_RANK] = {0};
  const int64_t end = lz_bounds_end((lz_bounds){at.start, part->capacity, at.step});
  padding[dim] = (lz_padding){at.start, whole->capacity - end, at.step - 1};
  x->value = lz_pad(x->value, lz_const_like(x->value, 0), padding);
  x->extents[dim] = whole;
  return is_inside;
}

// `x` where each of the vectors in `is_inside` that is not NULL says so.
static lz_value choose(lz_value x, const lz_value *is_inside, lz_value otherwise) {
  lz_value mask = NULL;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    if (!is_inside[dim]) continue;
    lz_value along = lz_broadcast_along(is_inside[dim], lz_shape_of(x), lz_axis(dim));
    mask = mask ? lz_and(mask, along) : along;
  }
  return mask ? lz_select(mask, x, otherwise) : x;
}

void lz_pad_padded(lz_padding_call *call) {
  const lz_padding *given = lz_node_attrs(call->node);
  lz_padded *x = call->in;
  lz_value fill = call->in[1].value, is_inside[LZ_MAX_RANK] = {0};
  lz_padding plain[LZ_MAX_RANK] = {0};
  for (int dim = 0; dim < lz_rank(call->node->results) && !call->graph->error; dim++) {
    lz_extent *whole = lz_result_extent(call, dim);
    if (x->extents[dim] == whole) continue;
    const run at = run_of_padding(call, &given[dim]);
    if (lz_extent_is_fixed(whole) && lz_extent_is_fixed(x->extents[dim]) && !moves(at)) {
      plain[dim] = given[dim];
    } else {
      is_inside[dim] = spread(call, x, dim, at, whole);
    }
  }
  call->out->value = lz_pad(choose(x->value, is_inside, fill), fill, plain);
}

// The stretch of `whole` that is as long as an update with its padding, and has the update's true elements in
// it. Makes `at` count from there.
static run surrounding_run(const lz_padding_call *call, const lz_extent *whole, const lz_extent *part,
                           run *at) {
  const int64_t last = whole->capacity - part->capacity;
  const run around = {lz_min64(at->start, last), 1,
                      at->moving_start ? lz_min(at->moving_start, number(call, last)) : NULL};
  at->start -= around.start;
  if (at->moving_start) at->moving_start = lz_sub(at->moving_start, around.moving_start);
  return around;
}

// An update with padding is merged with what lies under it, so that a short write to a long buffer stays
// short.
void lz_slice_update_padded(lz_padding_call *call) {
  lz_padded *x = call->in, *update = call->in + 1;
  lz_bounds bounds[LZ_MAX_RANK];
  lz_value starts[LZ_MAX_RANK], is_inside[LZ_MAX_RANK] = {0};
  list_whole(call, x->value, bounds, starts);
  bool has_starts = false, is_partial = false;
  for (int dim = 0; dim < lz_rank(x->value) && !call->graph->error; dim++) {
    lz_extent *whole = x->extents[dim], *part = update->extents[dim];
    if (part == whole) continue;
    run at = run_of(call, dim, whole, part), written = at;
    if (!lz_extent_is_packed(whole) || has_steps(at) || part->capacity >= whole->capacity) {
      is_inside[dim] = spread(call, update, dim, at, whole);
      continue;
    }
    if (!lz_extent_is_fixed(part)) {
      written = surrounding_run(call, whole, part, &at);
      is_inside[dim] = spread(call, update, dim, at, lz_extent_fixed(call->graph, part->capacity));
    }
    bounds[dim] = (lz_bounds){written.moving_start ? 0 : written.start, part->capacity, 1};
    starts[dim] = start_of(call, written);
    has_starts |= written.moving_start != NULL;
    is_partial = true;
  }
  lz_value old = is_partial ? lz_slice(x->value, bounds, has_starts ? starts : NULL) : x->value;
  lz_value part = choose(update->value, is_inside, old);
  call->out->value = is_partial ? lz_slice_update(x->value, part, bounds, has_starts ? starts : NULL) : part;
}
