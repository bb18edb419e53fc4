// Looking up rows of a table, one by one or in bags.
#include <math.h>

#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/reduction.h"

static lz_value require_table(lz_call *call, lz_value table) {
  if (lz_rank(table) == 2) return table;
  return lz_fail(call, "the weight must have 2 dimensions, but is %s", LZ_SHOW(lz_shape_of(table)));
}

static lz_value embedding(lz_call *call) {
  lz_value table = require_table(call, lz_arg_value(call, 0));
  return lz_take(table, 0, lz_check_indices(call, lz_arg_indices(call, 1), lz_dim(table, 0)));
}

// Replaces the indices that equal the padding index with one that a scatter drops.
static lz_value drop_padding(lz_call *call, lz_value targets, lz_value indices, int padding_index) {
  if (lz_arg_int(call, padding_index) < 0) return targets;
  lz_value is_padding = lz_eq(indices, lz_arg_as(call, padding_index, lz_dtype_of(indices)));
  return lz_replace_where(is_padding, -1, targets);
}

// Row r is the sum of the `rows` whose index is r.
static lz_value sum_rows(lz_value rows, lz_value indices, int64_t count) {
  lz_value zeros = lz_zeros(lz_graph_of(rows), lz_dtype_of(rows), LZ_SHAPE(count, lz_dim(rows, -1)));
  return lz_put(LZ_ADD, zeros, 0, indices, rows);
}

// How often each of `count` indices occurs, as a column.
static lz_value frequencies(lz_value indices, int64_t count) {
  return sum_rows(lz_broadcast(lz_int_like(indices, 1), LZ_SHAPE(lz_count(indices), 1)), indices, count);
}

static lz_value divide_by_counts(lz_value rows, lz_value counts) {
  return lz_div(rows, lz_convert(lz_at_least(counts, 1), lz_dtype_of(rows)));
}

static lz_value embedding_backward(lz_call *call) {
  lz_value grad = lz_arg_wide(call, 0), indices = lz_flatten(lz_arg_indices(call, 1));
  int64_t row_count = lz_arg_int(call, 2);
  lz_value rows = lz_reshape(grad, LZ_SHAPE(lz_count(indices), lz_dim(grad, -1)));
  lz_value sums = sum_rows(rows, drop_padding(call, indices, indices, 3), row_count);
  return lz_arg_bool(call, 4) ? divide_by_counts(sums, frequencies(indices, row_count)) : sums;
}

// Scales the rows that are looked up, so that no norm exceeds max_norm. Repeated indices write equal rows.
static lz_value embedding_renorm(lz_call *call) {
  lz_value table = require_table(call, lz_arg_value(call, 0));
  lz_value indices = lz_wrap_indices(call, lz_flatten(lz_arg_indices(call, 1)), lz_dim(table, 0));
  lz_value limit = lz_arg_wide(call, 2), rows = lz_convert(lz_take(table, 0, indices), lz_dtype_of(limit));
  rows = lz_limit_norm(rows, lz_axis(1), lz_arg_real(call, 3), limit);
  return lz_put(LZ_REPLACE, table, 0, indices, lz_narrow(call, rows));
}

// ---- Bags. The results after the first are for the backward pass: each index's bag, each bag's size, and
// for the maximum, the row that each element came from. ----

enum { kSum, kMean, kMax };

static lz_value weigh(lz_call *call, lz_value rows, int weights_index) {
  if (lz_arg_is_none(call, weights_index)) return rows;
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(weights_index));
  return lz_mul(rows, lz_reshape(lz_arg_wide(call, weights_index), LZ_SHAPE(lz_dim(rows, 0), 1)));
}

// As on the CPU, a bag's first row stands until a later one is greater, so a later NaN is ignored.
static lz_value bag_maximum(lz_call *call, lz_value rows, lz_value indices, lz_value bags,
                            int64_t bag_count) {
  lz_shape shape = LZ_SHAPE(bag_count, lz_dim(rows, 1));
  lz_value positions = lz_positions(rows, 0), none = lz_int_like(positions, lz_count(indices));
  lz_value nobody = lz_broadcast(none, shape), lowest = lz_const_like(rows, -INFINITY);
  lz_value is_first = lz_eq(positions, lz_take(lz_put(LZ_MIN, nobody, 0, bags, positions), 0, bags));
  lz_value keys = lz_select(lz_is_nan(rows), lz_select(is_first, lz_neg(lowest), lowest), rows);
  lz_value is_best =
      lz_eq(keys, lz_take(lz_put(LZ_MAX, lz_broadcast(lowest, shape), 0, bags, keys), 0, bags));
  lz_value winners = lz_put(LZ_MIN, nobody, 0, bags, lz_select(is_best, positions, none));
  lz_value is_empty = lz_eq(winners, none);
  lz_set_result(call, 3, lz_replace_where(is_empty, 0, lz_take(indices, 0, winners)));
  return lz_replace_where(is_empty, 0, lz_take_along(rows, 0, winners));
}

static lz_value embedding_bag(lz_call *call) {
  lz_value table = require_table(call, lz_arg_value(call, 0));
  lz_value indices = lz_arg_indices(call, 1), offsets = lz_arg_indices(call, 2);
  int64_t mode = lz_arg_int(call, 4), bag_count = lz_count(offsets) - lz_arg_bool(call, 7);
  if (lz_rank(indices) != 1 || lz_rank(offsets) != 1 || bag_count < 0)
    return lz_decline(call, "these shapes");
  if (mode != kSum && !lz_arg_is_none(call, 6)) return lz_fail(call, "only sums take per_sample_weights");
  lz_dtype dtype = lz_dtype_of(indices) == lz_dtype_of(offsets) ? lz_dtype_of(indices) : LZ_I64;
  indices = lz_check_indices(call, lz_convert(indices, dtype), lz_dim(table, 0));
  offsets = lz_convert(offsets, dtype);
  if (lz_count(offsets) > 0) {
    lz_value end = lz_int_like(offsets, lz_count(indices)), zero = lz_int_like(offsets, 0);
    lz_value is_misplaced = lz_or(lz_gt(offsets, lz_pad_along(offsets, end, 0, -1, 1)),
                                  lz_ne(lz_slice_along(offsets, 0, 0, 1), zero));
    lz_check_at_run_time(call, is_misplaced, "offsets must rise from 0 to at most the number of indices");
  }
  lz_value all_bags = lz_segment_ids(offsets, lz_count(indices)),
           bags = drop_padding(call, all_bags, indices, 8);
  lz_value sizes = frequencies(bags, bag_count);
  lz_set_result(call, 1, all_bags);
  lz_set_result(call, 2, lz_flatten(sizes));
  lz_value rows = weigh(call, lz_convert(lz_take(table, 0, indices), lz_wide_dtype(call)), 6);
  if (mode == kMax && lz_count(indices) > 0) return bag_maximum(call, rows, indices, bags, bag_count);
  lz_set_result(call, 3,
                lz_zeros(call->graph, dtype,
                         mode == kMax ? LZ_SHAPE(bag_count, lz_dim(rows, 1)) : LZ_SHAPE(bag_count)));
  lz_value sums = sum_rows(rows, bags, bag_count);
  return mode == kMean ? divide_by_counts(sums, sizes) : sums;
}

// Each index's row of its bag's gradient. An index beyond the last offset is in no bag, and gets zeros.
static lz_value spread_to_indices(lz_call *call, lz_value grad, lz_value indices, int bags_index) {
  lz_value bags = lz_arg_indices(call, bags_index);
  if (lz_rank(grad) != 2 || lz_count(bags) != lz_count(indices))
    return lz_decline(call, "no bag for each index");
  return lz_take(lz_pad_along(grad, lz_const_like(grad, 0), 0, 0, 1), 0, bags);
}

static lz_value embedding_bag_backward(lz_call *call) {
  if (lz_arg_bool(call, 7) || lz_arg_bool(call, 9)) return lz_decline(call, "scale_grad_by_freq or sparse");
  lz_value grad = lz_arg_wide(call, 0), indices = lz_arg_indices(call, 1);
  lz_value sizes = lz_unsqueeze(lz_flatten(lz_arg_indices(call, 4)), 1);
  int64_t row_count = lz_arg_int(call, 6), mode = lz_arg_int(call, 8);
  if (mode == kMax) {
    lz_value zeros = lz_zeros(call->graph, lz_dtype_of(grad), LZ_SHAPE(row_count, lz_dim(grad, 1)));
    lz_value rows = lz_arg_indices(call, 5);
    rows = lz_replace_where(lz_equals(sizes, 0), -1, rows);
    return lz_put_along(LZ_ADD, zeros, 0, rows, grad);
  }
  lz_value rows = spread_to_indices(call, mode == kMean ? divide_by_counts(grad, sizes) : grad, indices, 3);
  return sum_rows(weigh(call, rows, 10), drop_padding(call, indices, indices, 11), row_count);
}

static lz_value per_sample_weights_backward(lz_call *call) {
  if (lz_arg_int(call, 5) != kSum) return lz_fail(call, "only sums take per_sample_weights");
  lz_value indices = lz_arg_indices(call, 2),
           grad = spread_to_indices(call, lz_arg_wide(call, 0), indices, 4);
  lz_value rows =
      lz_convert(lz_take(require_table(call, lz_arg_value(call, 1)), 0, indices), lz_dtype_of(grad));
  lz_value is_padding = lz_below(drop_padding(call, indices, indices, 6), 0);
  return lz_replace_where(is_padding, 0, lz_sum(lz_mul(grad, rows), lz_axis(1)));
}

// clang-format off
LZ_OP_FAMILY(embedding,
  {"embedding", "default", embedding, LZ_KIND_STORED},
  {"embedding_dense_backward", "default", embedding_backward, LZ_KIND_INEXACT},
  {"embedding_renorm", "default", embedding_renorm, LZ_KIND_FLOAT},
  {"_embedding_bag", "default", embedding_bag, LZ_KIND_FLOAT},
  {"_embedding_bag_forward_only", "default", embedding_bag, LZ_KIND_FLOAT},
  {"_embedding_bag_backward", "default", embedding_bag_backward, LZ_KIND_FLOAT},
  {"_embedding_bag_per_sample_weights_backward", "default", per_sample_weights_backward, LZ_KIND_FLOAT})
// clang-format on
