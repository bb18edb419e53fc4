// Shape rules. Private to this folder.
//
// A rule looks at a node whose operands, attributes and declared results are in place. It gives the node its
// results if they are not declared, or fails the graph.
#ifndef LZ_IR_RULES_H_
#define LZ_IR_RULES_H_

#include "ir/graph.h"

#define LZ_DECLARE_RULE(NAME, name, hlo_name, rule, ...) void lz_##rule##_rule(lz_node *node);
LZ_PRIMS(LZ_DECLARE_RULE)
#undef LZ_DECLARE_RULE

// Copies the types.
void lz_node_set_types(lz_node *node, const lz_type *types, int count);
// One result, whose type is an operand's.
void lz_node_share_type(lz_node *node, const lz_type *type);

static inline void lz_node_set_type(lz_node *node, lz_dtype dtype, lz_shape shape) {
  lz_type type = lz_type_make(dtype, shape);
  lz_node_set_types(node, &type, 1);
}

// Fails the graph with the primitive's name, its operands' types and the unmet condition.
void lz_node_reject(lz_node *node, const char *condition);

#define LZ_REQUIRE(node, condition) \
  do { \
    if (!(condition)) { \
      lz_node_reject((node), #condition); \
      return; \
    } \
  } while (0)

static inline bool lz_node_takes(const lz_node *node, int operand_count, size_t attr_bytes) {
  return node->operand_count == operand_count && (size_t)node->attr_count * sizeof(int64_t) == attr_bytes;
}

static inline bool lz_node_has_one_dtype(const lz_node *node) {
  for (int i = 1; i < node->operand_count; i++) {
    if (lz_dtype_of(node->operands[i]) != lz_dtype_of(node->operands[0])) return false;
  }
  return true;
}

static inline bool lz_has_shape(lz_value x, lz_shape shape) {
  return lz_shape_equal(&x->type->shape, &shape);
}

static inline bool lz_can_combine(int64_t combiner, lz_value x) {
  bool is_combiner = combiner == LZ_ADD || combiner == LZ_MUL || combiner == LZ_MAX || combiner == LZ_MIN ||
                     combiner == LZ_AND || combiner == LZ_OR;
  return is_combiner && lz_is(x, lz_prims[combiner].kinds);
}

static inline bool lz_slide_is_valid(lz_slide slide) {
  return slide.size > 0 && slide.stride > 0 && slide.dilation > 0 && slide.pad_low >= 0 &&
         slide.pad_high >= 0;
}

#endif  // LZ_IR_RULES_H_
