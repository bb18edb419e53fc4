// Operators that move elements to places that the shapes alone decide.
#include <inttypes.h>

#include "ops/indices.h"
#include "ops/layer.h"
#include "ops/strides.h"

static lz_value *read_parts(lz_call *call) {
  const lz_arg *list = lz_arg_list(call, 0, LZ_ARG_LIST);
  lz_value *parts = lz_arena_alloc(&call->graph->arena, (size_t)list->count * sizeof(lz_value));
  for (int i = 0; i < list->count; i++) {
    if (list->list[i].kind != LZ_ARG_TENSOR) lz_fail(call, "tensor %d is not on the device", i);
    parts[i] = lz_read_arg(call, &list->list[i], call->dtype);
  }
  if (list->count == 0) lz_decline(call, "an empty list");
  return parts;
}

static lz_value mismatch(lz_call *call, lz_value first, lz_value other) {
  return lz_fail(call, "cannot join %s and %s", LZ_SHOW(lz_shape_of(first)), LZ_SHOW(lz_shape_of(other)));
}

// Channels-last only if every part is.
static void keep_shared_format(lz_call *call) {
  const lz_arg *list = lz_arg_at(call, 0);
  for (int i = 0; i < list->count; i++) {
    if (!lz_suggests_channels_last(&list->list[i].tensor)) return;
  }
  lz_set_result_layout(call, 0, &list->list[0]);
}

static lz_value cat(lz_call *call) {
  lz_value *parts = read_parts(call);
  if (lz_failed(call)) return NULL;
  int count = 0;
  for (int i = 0; i < lz_arg_at(call, 0)->count; i++) {
    if (lz_rank(parts[i]) == 0) return lz_fail(call, "tensor %d has no dimension to join along", i);
    // A tensor of shape [0] may be joined to anything.
    if (lz_rank(parts[i]) > 1 || lz_count(parts[i]) > 0) parts[count++] = parts[i];
  }
  if (count == 0) return parts[0];
  int dim = lz_arg_dim(call, 1, lz_rank(parts[0]));
  lz_shape others = lz_shape_collapse(lz_shape_of(parts[0]), lz_axis(dim));
  for (int i = 1; i < count; i++) {
    lz_shape shape = lz_shape_collapse(lz_shape_of(parts[i]), lz_axis(dim));
    if (!lz_shape_equal(&shape, &others)) return mismatch(call, parts[0], parts[i]);
  }
  keep_shared_format(call);
  return lz_concat(parts, count, dim);
}

static lz_value stack(lz_call *call) {
  lz_value *parts = read_parts(call);
  if (lz_failed(call)) return NULL;
  lz_value first = parts[0];
  int count = lz_arg_at(call, 0)->count, dim = lz_arg_dim(call, 1, lz_rank(first) + 1);
  for (int i = 0; i < count; i++) {
    if (!lz_type_equal(parts[i]->type, first->type)) return mismatch(call, first, parts[i]);
    parts[i] = lz_unsqueeze(parts[i], dim);
  }
  return lz_concat(parts, count, dim);
}

static lz_value flip(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  return lz_arg_at(call, 1)->count == 0 ? x : lz_reverse(x, lz_arg_axes(call, 1, lz_rank(x)));
}

// A slice of two copies, so that a shift that changes from step to step becomes an input.
static lz_value roll_along(lz_call *call, lz_value x, int dim, int64_t shift) {
  int64_t length = lz_dim(x, dim);
  if (length <= 1) return x;
  lz_value twice = lz_concat((lz_value[]){x, x}, 2, dim);
  lz_bounds bounds[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(x); i++)
    bounds[i] = (lz_bounds){i == dim ? (length - shift % length) % length : 0, lz_dim(x, i), 1};
  return lz_place_slides(call, x, shift) ? lz_dynamic_slice(twice, bounds) : lz_slice(twice, bounds, NULL);
}

static lz_value roll(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  const lz_arg *shifts = lz_arg_list(call, 1, LZ_ARG_INTS), *dims = lz_arg_list(call, 2, LZ_ARG_INTS);
  if (shifts->count != lz_max64(dims->count, 1)) {
    return lz_fail(call, "there are %d shifts for %d dimensions", shifts->count, dims->count);
  }
  if (dims->count == 0)
    return lz_reshape(roll_along(call, lz_flatten(x), 0, shifts->ints[0]), lz_shape_of(x));
  if (lz_rank(x) == 0) return lz_fail_index(call, "a 0-dim tensor has no dimension to roll");
  for (int i = 0; i < dims->count && lz_count(x) > 0; i++) {
    x = roll_along(call, x, lz_wrap_dim(call, dims->ints[i], lz_rank(x)), shifts->ints[i]);
  }
  lz_keep_channels_last(call, 0, 0);
  return x;
}

static lz_value repeat(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  lz_shape times = lz_arg_ints(call, 1), result = times;
  if (times.rank < lz_rank(x)) {
    return lz_fail(call, "%s needs at least %d repeat counts", LZ_SHOW(lz_shape_of(x)), lz_rank(x));
  }
  // Each repeated dimension gets a broadcast one before it.
  lz_shape spread = {0};
  lz_axes own = 0;
  for (int i = 0; i < times.rank; i++) {
    int64_t size = lz_dim(x, i - times.rank);
    if (times.dims[i] < 0 || __builtin_mul_overflow(times.dims[i], size, &result.dims[i])) {
      return lz_fail(call, "cannot repeat %s times", LZ_SHOW(times));
    }
    if (spread.rank + 2 > LZ_MAX_RANK) return lz_decline(call, "too many dimensions");
    if (times.dims[i] != 1) spread.dims[spread.rank++] = times.dims[i];
    if (i < times.rank - lz_rank(x)) continue;
    own |= lz_axis(spread.rank);
    spread.dims[spread.rank++] = size;
  }
  return lz_reshape(lz_broadcast_along(x, spread, own), result);
}

// The indices by which repeat_interleave selects.
static lz_value repeat_interleave(lz_call *call) {
  if (lz_arg_is_none(call, 1))
    return lz_decline(call, "without output_size, the shape depends on the values");
  lz_value repeats = lz_arg_indices(call, 0);
  if (lz_rank(repeats) != 1 || lz_count(repeats) == 0) return lz_decline(call, "repeats that are no list");
  int64_t size = lz_arg_int(call, 1);
  lz_check_at_run_time(call, lz_lt(repeats, lz_int_like(repeats, 0)), "a repeat count is negative");
  lz_check_at_run_time(call, lz_ne(lz_sum(repeats, lz_axis(0)), lz_int_like(repeats, size)),
                       "output_size is not the sum of the repeat counts");
  return lz_segment_ids(lz_sub(lz_scan(LZ_ADD, repeats, 0), repeats), size);
}

// Views the last three dimensions as `split`, reorders those, and merges them into `merged`.
static lz_value shuffle(lz_value x, lz_shape split, lz_shape order, lz_shape merged) {
  lz_shape batch = lz_shape_pick(lz_shape_of(x), lz_axes_range(0, lz_rank(x) - 3));
  x = lz_reshape(x, lz_shape_insert(split, 0, lz_shape_count(batch)));
  return lz_reshape(lz_transpose(x, order), lz_shape_join(batch, merged));
}

static lz_value cannot_shuffle(lz_call *call) {
  return lz_fail(call, "cannot shuffle %s by %" PRId64, LZ_SHOW(lz_arg_shape(call, 0)), lz_arg_int(call, 1));
}

static lz_value pixel_shuffle(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  int64_t r = lz_arg_int(call, 1), c = lz_dim(x, -3), h = lz_dim(x, -2), w = lz_dim(x, -1);
  if (lz_rank(x) < 3 || r < 1 || r > INT32_MAX || c % (r * r) != 0) return cannot_shuffle(call);
  c /= r * r;
  return shuffle(x, LZ_SHAPE(c, r, r, h, w), LZ_SHAPE(0, 1, 4, 2, 5, 3), LZ_SHAPE(c, h * r, w * r));
}

static lz_value pixel_unshuffle(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  int64_t r = lz_arg_int(call, 1), c = lz_dim(x, -3), h = lz_dim(x, -2), w = lz_dim(x, -1);
  if (lz_rank(x) < 3 || r < 1 || r > INT32_MAX || h % r != 0 || w % r != 0) return cannot_shuffle(call);
  return shuffle(x, LZ_SHAPE(c, h / r, r, w / r, r), LZ_SHAPE(0, 1, 3, 5, 2, 4),
                 LZ_SHAPE(c * r * r, h / r, w / r));
}

static lz_value channel_shuffle(lz_call *call) {
  lz_value x = lz_arg_value(call, 0);
  int64_t groups = lz_arg_int(call, 1), channels = lz_dim(x, 1);
  if (lz_rank(x) < 3 || groups < 1 || channels % groups != 0) return cannot_shuffle(call);
  lz_shape split = lz_shape_insert(lz_shape_of(x), 1, groups);
  split.dims[2] = channels / groups;
  return lz_reshape(lz_swap_dims(lz_reshape(x, split), 1, 2), lz_shape_of(x));
}

// clang-format off
LZ_OP_FAMILY(rearrange,
  {"cat", "default", cat, LZ_KIND_STORED, LZ_OP_CASTS_OUT | LZ_OP_DISJOINT_OUT},
  {"stack", "default", stack, LZ_KIND_STORED, LZ_OP_CASTS_OUT},
  {"flip", "default", flip, LZ_KIND_STORED},
  {"roll", "default", roll, LZ_KIND_STORED},
  {"repeat", "default", repeat, LZ_KIND_STORED},
  {"repeat_interleave", "Tensor", repeat_interleave, LZ_KIND_ANY},
  {"pixel_shuffle", "default", pixel_shuffle, LZ_KIND_ANY, LZ_OP_KEEPS_FORMAT},
  {"pixel_unshuffle", "default", pixel_unshuffle, LZ_KIND_ANY, LZ_OP_KEEPS_FORMAT},
  {"channel_shuffle", "default", channel_shuffle, LZ_KIND_ANY, LZ_OP_KEEPS_FORMAT})
// clang-format on
