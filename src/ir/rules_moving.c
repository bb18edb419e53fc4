// Shape rules of the primitives that only move elements.
#include "ir/rules.h"

static bool keeps_dtype(const lz_node *node) {
  return lz_dtype_of(node->results) == lz_dtype_of(node->operands[0]);
}

static size_t per_dim(const lz_node *node, size_t bytes) {
  return node->operand_count ? (size_t)lz_rank(node->operands[0]) * bytes : 0;
}

// Between sizes, the narrower side has one more dimension, which holds the parts of each wide element.
void lz_bitcast_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0) && lz_is(node->results, lz_prims[LZ_BITCAST].kinds));
  lz_value from = node->operands[0], to = node->results;
  int from_bytes = lz_dtype_bytes(lz_dtype_of(from)), to_bytes = lz_dtype_bytes(lz_dtype_of(to));
  lz_value wide = from_bytes > to_bytes ? from : to, narrow = from_bytes > to_bytes ? to : from;
  lz_shape expected = lz_shape_of(wide);
  if (from_bytes != to_bytes) {
    expected =
        lz_shape_insert(expected, expected.rank, lz_max64(from_bytes / to_bytes, to_bytes / from_bytes));
  }
  LZ_REQUIRE(node, lz_has_shape(narrow, expected));
}

void lz_reshape_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0) && keeps_dtype(node));
  LZ_REQUIRE(node, lz_count(node->results) == lz_count(node->operands[0]));
}

void lz_broadcast_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, per_dim(node, sizeof(int64_t))) && keeps_dtype(node));
  for (int i = 0; i < node->attr_count; i++) {
    int64_t to = node->attrs[i], size = lz_dim(node->operands[0], i);
    LZ_REQUIRE(node, to > (i ? node->attrs[i - 1] : -1) && to < lz_rank(node->results));
    LZ_REQUIRE(node, size == 1 || size == lz_dim(node->results, (int)to));
  }
}

void lz_transpose_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, per_dim(node, sizeof(int64_t))));
  lz_value x = node->operands[0];
  lz_shape shape = lz_shape_of(x);
  lz_axes seen = 0;
  for (int i = 0; i < shape.rank; i++) {
    int from = (int)node->attrs[i];
    LZ_REQUIRE(node, from >= 0 && from < shape.rank && !lz_axes_has(seen, from));
    seen |= lz_axis(from);
    shape.dims[i] = lz_dim(x, from);
  }
  lz_node_set_type(node, lz_dtype_of(x), shape);
}

void lz_reverse_rule(lz_node *node) {
  LZ_REQUIRE(node,
             lz_node_takes(node, 1, sizeof(int64_t)) && node->attrs[0] >> lz_rank(node->operands[0]) == 0);
  lz_node_share_type(node, node->operands[0]->type);
}

void lz_shard_rule(lz_node *node) { lz_reverse_rule(node); }

void lz_barrier_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, node->result_count, 0));
  for (int i = 0; i < node->operand_count; i++)
    LZ_REQUIRE(node, lz_type_equal(node->operands[i]->type, node->results[i].type));
}

void lz_row_major_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0) && lz_rank(node->operands[0]) > 0);
  lz_node_share_type(node, node->operands[0]->type);
}

void lz_concat_rule(lz_node *node) {
  LZ_REQUIRE(node, node->operand_count > 0 && node->attr_count == 1 && lz_node_has_one_dtype(node));
  lz_shape shape = lz_shape_of(node->operands[0]);
  int dim = (int)node->attrs[0];
  LZ_REQUIRE(node, dim >= 0 && dim < shape.rank);
  int64_t total = 0;
  for (int i = 0; i < node->operand_count; i++) {
    shape.dims[dim] = lz_dim(node->operands[i], dim);
    LZ_REQUIRE(node, lz_has_shape(node->operands[i], shape));
    total += shape.dims[dim];
  }
  shape.dims[dim] = total;
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_pad_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, per_dim(node, sizeof(lz_padding))) && lz_node_has_one_dtype(node));
  LZ_REQUIRE(node, lz_rank(node->operands[1]) == 0);
  const lz_padding *padding = lz_node_attrs(node);
  lz_shape shape = lz_shape_of(node->operands[0]);
  for (int i = 0; i < shape.rank; i++) {
    LZ_REQUIRE(node, padding[i].low >= 0 && padding[i].high >= 0 && padding[i].interior >= 0);
    shape.dims[i] += padding[i].low + padding[i].high + lz_max64(shape.dims[i] - 1, 0) * padding[i].interior;
  }
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

// The shape of a slice whose run-time starts, if it has them, begin at operand `first_start`.
static bool slice_shape(const lz_node *node, int first_start, lz_shape *out_shape) {
  size_t bytes = per_dim(node, sizeof(lz_bounds));
  bool moves = !lz_node_takes(node, first_start, bytes);
  if (moves && !lz_node_takes(node, first_start + (int)per_dim(node, 1), bytes)) return false;
  if (node->operand_count < first_start) return false;
  const lz_bounds *bounds = lz_node_attrs(node);
  *out_shape = lz_shape_of(node->operands[0]);
  for (int i = 0; i < out_shape->rank; i++) {
    lz_bounds b = bounds[i];
    if (b.start < 0 || b.size < 0 || b.step < 1 || lz_bounds_end(b) > out_shape->dims[i]) return false;
    if (moves) {
      lz_value start = node->operands[first_start + i];
      bool is_index = lz_rank(start) == 0 && lz_is(start, LZ_KIND_INTEGER);
      if (b.step != 1 || !is_index || lz_dtype_of(start) != lz_dtype_of(node->operands[first_start]))
        return false;
    }
    out_shape->dims[i] = b.size;
  }
  return true;
}

void lz_slice_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, slice_shape(node, 1, &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_slice_update_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, slice_shape(node, 2, &shape) && lz_has_shape(node->operands[1], shape));
  LZ_REQUIRE(node, lz_dtype_of(node->operands[1]) == lz_dtype_of(node->operands[0]));
  lz_node_share_type(node, node->operands[0]->type);
}

static bool gathered_shape(const lz_node *node, lz_shape *out_shape) {
  const lz_index_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0], coordinates = node->operands[1];
  lz_axes axes = (lz_axes)attrs->axes;
  lz_shape addressed = lz_shape_pick(lz_shape_of(x), axes), batch = lz_shape_of(coordinates);
  if (axes == 0 || axes >> lz_rank(x) || lz_shape_count(addressed) == 0) return false;
  if (!lz_is(coordinates, LZ_KIND_INTEGER) || batch.rank == 0 || lz_dim(coordinates, -1) != addressed.rank)
    return false;
  batch.rank--;
  *out_shape = lz_shape_join(batch, lz_shape_pick(lz_shape_of(x), ~axes));
  return true;
}

void lz_gather_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_index_attrs)) && gathered_shape(node, &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_scatter_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, lz_node_takes(node, 3, sizeof(lz_index_attrs)) && gathered_shape(node, &shape));
  lz_value x = node->operands[0], updates = node->operands[2];
  LZ_REQUIRE(node, lz_has_shape(updates, shape) && lz_dtype_of(updates) == lz_dtype_of(x));
  int64_t combiner = ((const lz_index_attrs *)lz_node_attrs(node))->combiner;
  LZ_REQUIRE(node, combiner == LZ_REPLACE || lz_can_combine(combiner, x));
  lz_node_share_type(node, x->type);
}
