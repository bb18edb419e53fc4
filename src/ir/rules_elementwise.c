// Shape rules of the leaves and the elementwise primitives.
#include "ir/rules.h"

void lz_leaf_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 0, node->prim == LZ_CONSTANT ? sizeof(lz_bits) : 0));
  LZ_REQUIRE(node, node->prim == LZ_INPUT || lz_rank(node->results) == 0);
}

void lz_iota_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 0, sizeof(int64_t)) && lz_is(node->results, LZ_KIND_REAL));
  LZ_REQUIRE(node, node->attrs[0] >= 0 && node->attrs[0] < lz_rank(node->results));
}

static void set_elementwise_result(lz_node *node, lz_dtype dtype) {
  const lz_type *full = node->operands[0]->type;
  for (int i = 1; i < node->operand_count; i++) {
    const lz_type *type = node->operands[i]->type;
    if (full->shape.rank == 0) full = type;
    LZ_REQUIRE(node, type == full || type->shape.rank == 0 || lz_shape_equal(&type->shape, &full->shape));
  }
  if (full->dtype == dtype) {
    lz_node_share_type(node, full);
  } else {
    lz_node_set_type(node, dtype, full->shape);
  }
}

void lz_unary_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0));
  lz_node_share_type(node, node->operands[0]->type);
}

void lz_to_real_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0) && !lz_is(node->operands[0], LZ_KIND_UNSIGNED));
  set_elementwise_result(node, lz_dtype_real(lz_dtype_of(node->operands[0])));
}

void lz_binary_rule(lz_node *node) {
  bool is_fusible = (node->prim == LZ_MUL || node->prim == LZ_DIV) && node->attr_count;
  LZ_REQUIRE(node, lz_node_takes(node, 2, is_fusible ? sizeof(int64_t) : 0) && lz_node_has_one_dtype(node));
  set_elementwise_result(node, lz_dtype_of(node->operands[0]));
}

void lz_to_complex_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, 0) && lz_node_has_one_dtype(node));
  lz_dtype part = lz_dtype_of(node->operands[0]);
  LZ_REQUIRE(node, part == LZ_F32 || part == LZ_F64);
  set_elementwise_result(node, lz_dtype_complex(part));
}

void lz_compare_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(int64_t)) && lz_node_has_one_dtype(node));
  int64_t last = lz_is(node->operands[0], LZ_KIND_COMPLEX) ? LZ_NE : LZ_GE;
  LZ_REQUIRE(node, node->attrs[0] >= LZ_EQ && node->attrs[0] <= last);
  set_elementwise_result(node, LZ_BOOL);
}

void lz_select_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 3, 0));
  LZ_REQUIRE(node, lz_dtype_of(node->operands[1]) == lz_dtype_of(node->operands[2]));
  set_elementwise_result(node, lz_dtype_of(node->operands[1]));
}

void lz_convert_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(int64_t)) && node->attrs[0] >= 0 &&
                       node->attrs[0] < LZ_DTYPE_COUNT);
  lz_dtype dtype = (lz_dtype)node->attrs[0];
  LZ_REQUIRE(node, lz_dtype_is(dtype, LZ_KIND_ANY));
  LZ_REQUIRE(node, lz_is(node->operands[0], LZ_KIND_COMPLEX) == lz_dtype_is(dtype, LZ_KIND_COMPLEX));
  set_elementwise_result(node, dtype);
}
