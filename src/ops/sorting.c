// Sorting, choosing elements by rank, and searching sorted sequences. NaN is the largest value.
#include <inttypes.h>

#include "ir/composite.h"
#include "ops/formula.h"
#include "ops/indices.h"
#include "ops/reduction.h"

static lz_value sorted_order(lz_value x, int dim, bool descending) {
  return lz_order(x, (lz_order_attrs){dim, lz_dim(x, dim), descending});
}

// The results are the elements of `x` at `indices`, and those indices.
static lz_value choose(lz_call *call, lz_value x, int dim, lz_value indices, lz_shape shape) {
  lz_set_result(call, 1, lz_reshape(lz_convert(indices, LZ_I64), shape));
  return lz_reshape(lz_take_along(x, dim, indices), shape);
}

// The arguments from `first` on are the dimension and whether to descend.
static lz_value sort_from(lz_call *call, int first) {
  lz_value given = lz_arg_value(call, 0), x = lz_at_least_1d(given);
  int dim = lz_arg_dim(call, first, lz_rank(given));
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  lz_set_result_layout(call, 1, lz_arg_at(call, 0));
  return choose(call, x, dim, sorted_order(x, dim, lz_arg_bool(call, first + 1)), lz_shape_of(given));
}

static lz_value sort(lz_call *call) { return sort_from(call, 1); }
static lz_value sort_stable(lz_call *call) { return sort_from(call, 2); }

static lz_value topk(lz_call *call) {
  lz_value given = lz_arg_value(call, 0), x = lz_at_least_1d(given);
  int64_t k = lz_arg_int(call, 1);
  int dim = lz_arg_dim(call, 2, lz_rank(given));
  bool largest = lz_arg_bool(call, 3);
  if (k < 0 || k > lz_dim(x, dim)) {
    return lz_fail(call, "cannot choose %" PRId64 " of %" PRId64 " elements", k, lz_dim(x, dim));
  }
  if (lz_rank(given) == 0 && k == 0) return lz_decline(call, "no element of a 0-dim tensor");
  lz_value indices = k == 1 && largest ? lz_unsqueeze(lz_arg_reduce(LZ_MAX, x, dim) + 1, dim)
                                       : lz_order(x, (lz_order_attrs){dim, k, largest});
  return choose(call, x, dim, indices, lz_rank(given) == 0 ? LZ_SCALAR_SHAPE : lz_shape_of(indices));
}

static lz_value kthvalue(lz_call *call) {
  lz_value x = lz_at_least_1d(lz_arg_value(call, 0));
  int64_t k = lz_arg_int(call, 1);
  int dim = lz_arg_dim(call, 2, lz_rank(x));
  lz_reduction reduction = lz_arg_choice(call, 2, LZ_OUT_OF_RANGE);
  if (k < 1 || k > reduction.count) {
    return lz_fail(call, "k must be from 1 to %" PRId64 ", not %" PRId64, reduction.count, k);
  }
  return choose(call, x, dim, lz_slice_along(sorted_order(x, dim, false), dim, k - 1, 1), reduction.shape);
}

// The index of the lower median. Unless NaNs are skipped, that of the first NaN, if there is one.
static lz_value median_index(lz_value x, int dim, bool skips_nan) {
  lz_value order = sorted_order(x, dim, false), length = lz_int_like(order, lz_dim(x, dim));
  lz_value numbers =
      lz_reduce_keeping_dims(LZ_ADD, lz_convert(lz_eq(x, x), lz_dtype_of(order)), lz_axis(dim));
  lz_value candidates = lz_select(lz_eq(numbers, lz_int_like(order, 0)), length, numbers);
  lz_value rank = lz_div(lz_sub(candidates, lz_int_like(order, 1)), lz_int_like(order, 2));
  return lz_take_along(order, dim, skips_nan ? rank : lz_select(lz_lt(numbers, length), numbers, rank));
}

static lz_value middle(lz_call *call, bool skips_nan) {
  lz_value x = lz_at_least_1d(lz_arg_value(call, 0));
  if (lz_arg_is_none(call, 1)) {
    if (lz_count(x) == 0) return lz_decline(call, "an empty tensor");
    x = lz_flatten(x);
    return lz_reshape(lz_take_along(x, 0, median_index(x, 0, skips_nan)), LZ_SCALAR_SHAPE);
  }
  int dim = lz_arg_dim(call, 1, lz_rank(x));
  lz_reduction reduction = lz_arg_choice(call, 1, LZ_OUT_OF_RANGE);
  return choose(call, x, dim, median_index(x, dim, skips_nan), reduction.shape);
}

static lz_value median(lz_call *call) { return middle(call, false); }
static lz_value nanmedian(lz_call *call) { return middle(call, true); }

// A binary search of each row of `sequence` for that row of `values`. It probes as the CPU's does, so the two
// agree even on a sequence that holds NaN or is not sorted.
static lz_value bisect(lz_value sequence, lz_value values, bool right) {
  lz_graph *graph = lz_graph_of(values);
  int64_t length = lz_dim(sequence, 1);
  lz_value low = lz_zeros(graph, lz_index_dtype(2 * length), lz_shape_of(values));
  lz_value high = lz_int_like(low, length), one = lz_int_like(low, 1);
  for (int64_t left = length; left > 0; left /= 2) {
    lz_value probe = lz_shift_right(lz_add(low, high), one);
    lz_value is_past = lz_compare(right ? LZ_GT : LZ_GE, lz_take_along(sequence, 1, probe), values);
    low = lz_select(is_past, low, lz_min(lz_add(probe, one), high));
    high = lz_select(is_past, probe, high);
  }
  return low;
}

static lz_value search(lz_call *call, lz_value sequence, lz_value values, bool right) {
  int last = lz_rank(sequence) - 1;
  if (last < 0) return lz_fail(call, "the sorted sequence needs a dimension");
  lz_shape rows = lz_shape_pick(lz_shape_of(sequence), ~lz_axis(last));
  lz_shape value_rows = lz_shape_pick(lz_shape_of(values), ~lz_axis(last));
  if (last > 0 && (lz_rank(values) != last + 1 || !lz_shape_equal(&rows, &value_rows))) {
    return lz_fail(call, "cannot search %s for %s: only the last dimensions may differ",
                   LZ_SHOW(lz_shape_of(sequence)), LZ_SHOW(lz_shape_of(values)));
  }
  int64_t row_count = lz_shape_count(rows), per_row = last > 0 ? lz_dim(values, last) : lz_count(values);
  lz_value found = bisect(lz_reshape(sequence, LZ_SHAPE(row_count, lz_dim(sequence, last))),
                          lz_reshape(values, LZ_SHAPE(row_count, per_row)), right);
  return lz_reshape(lz_convert(found, lz_arg_bool(call, 2) ? LZ_I32 : LZ_I64), lz_shape_of(values));
}

static lz_value searchsorted(lz_call *call) {
  bool right = lz_arg_bool(call, 3) || lz_arg_is(call, 4, "right");
  if (!lz_arg_is_none(call, 4) && !lz_arg_is(call, 4, right ? "right" : "left")) {
    return lz_fail(call, "side must be \"left\" or \"right\", and agree with `right`");
  }
  lz_value sequence = lz_arg_promoted(call, 0);
  if (!lz_arg_is_none(call, 5)) {
    lz_value sorter = lz_arg_value(call, 5);
    lz_type expected = lz_type_make(LZ_I64, lz_shape_of(sequence));
    if (!lz_type_equal(sorter->type, &expected) || lz_rank(sorter) == 0) {
      return lz_fail(call, "the sorter must be int64, with the sequence's shape %s", LZ_SHOW(expected.shape));
    }
    sequence =
        lz_take_along(sequence, lz_rank(sorter) - 1, lz_check_indices(call, sorter, lz_dim(sorter, -1)));
  }
  return search(call, sequence, lz_arg_promoted(call, 1), right);
}

static lz_value bucketize(lz_call *call) {
  lz_value boundaries = lz_arg_promoted(call, 1);
  if (lz_rank(boundaries) != 1) {
    return lz_fail(call, "the boundaries must be a vector, but are %s", LZ_SHOW(lz_shape_of(boundaries)));
  }
  return search(call, boundaries, lz_arg_promoted(call, 0), lz_arg_bool(call, 3));
}

// Above this many pairs, the host's sort is quicker than comparing each pair.
enum { kMostPairs = 1 << 24 };

static lz_value isin(lz_call *call) {
  lz_value x = lz_arg_promoted(call, 0), set = lz_flatten(lz_arg_promoted(call, 1));
  if (lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 0)), LZ_KIND_BOOL) ||
      lz_dtype_is(lz_arg_dtype(lz_arg_at(call, 1)), LZ_KIND_BOOL)) {
    return lz_decline(call, "bools");
  }
  if (lz_count(set) > 16 && lz_count(x) > kMostPairs / lz_count(set)) return lz_decline(call, "a large set");
  lz_value found = lz_reduce(LZ_OR, lz_eq(lz_unsqueeze(x, lz_rank(x)), set), lz_axis(lz_rank(x)));
  return lz_arg_bool(call, 3) ? lz_not(found) : found;
}

// clang-format off
LZ_OP_FAMILY(sorting,
  {"sort", "default", sort, LZ_KIND_ORDERED},
  {"sort", "stable", sort_stable, LZ_KIND_ORDERED},
  {"topk", "default", topk, LZ_KIND_REAL},
  {"kthvalue", "default", kthvalue, LZ_KIND_REAL, LZ_OP_DISJOINT_OUT},
  {"median", "default dim", median, LZ_KIND_REAL},
  {"nanmedian", "default dim", nanmedian, LZ_KIND_REAL},
  {"searchsorted", "Tensor Scalar", searchsorted, LZ_KIND_REAL, .promotes = LZ_FIRST_TWO},
  {"bucketize", "Tensor Scalar", bucketize, LZ_KIND_REAL, .promotes = LZ_FIRST_TWO},
  {"isin", "Tensor_Tensor Tensor_Scalar Scalar_Tensor", isin, LZ_KIND_REAL, .promotes = LZ_FIRST_TWO})
// clang-format on
