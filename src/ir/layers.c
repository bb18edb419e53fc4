// The builders and shape rules of ir/layers.h.
#include "ir/layers.h"

#include "ir/rules.h"

// ---- Group normalization ----

lz_value lz_group_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon, int64_t groups) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_GROUP_NORM, LZ_OPERANDS(x, scale, bias, epsilon), LZ_ATTRS(groups)});
}

lz_value lz_group_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_GROUP_NORM_GRAD, LZ_OPERANDS(grad, x, scale, mean, inverse_std)});
}

static bool has_groups(lz_value x, lz_value scale, int64_t groups) {
  return lz_rank(x) >= 2 && groups > 0 && lz_dim(x, 1) % groups == 0 &&
         lz_has_shape(scale, LZ_SHAPE(lz_dim(x, 1)));
}

void lz_group_norm_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 4, sizeof(int64_t)) && lz_node_has_one_dtype(node));
  lz_value x = node->operands[0], scale = node->operands[1];
  LZ_REQUIRE(node, has_groups(x, scale, node->attrs[0]) && lz_rank(node->operands[3]) == 0);
  LZ_REQUIRE(node, lz_has_shape(node->operands[2], lz_shape_of(scale)));
  lz_type statistics = lz_type_make(lz_dtype_of(x), LZ_SHAPE(lz_dim(x, 0), node->attrs[0]));
  lz_node_set_types(node, (lz_type[]){*x->type, statistics, statistics}, 3);
}

void lz_group_norm_grad_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 5, 0) && lz_node_has_one_dtype(node));
  lz_value x = node->operands[1], scale = node->operands[2], mean = node->operands[3];
  lz_shape statistics = LZ_SHAPE(lz_dim(x, 0), lz_dim(mean, 1));
  LZ_REQUIRE(node, has_groups(x, scale, lz_dim(mean, 1)) && lz_has_shape(node->operands[0], lz_shape_of(x)));
  LZ_REQUIRE(node, lz_has_shape(mean, statistics) && lz_has_shape(node->operands[4], statistics));
  lz_node_set_types(node, (lz_type[]){*x->type, *scale->type, *scale->type}, 3);
}

// ---- Softmax ----

lz_value lz_softmax(lz_value x, lz_softmax_attrs attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_SOFTMAX, &x, 1, LZ_ATTRS(attrs)});
}

lz_value lz_softmax_grad(lz_value grad, lz_value output, lz_softmax_attrs attrs) {
  return lz_graph_add(lz_graph_of(grad),
                      &(lz_node_spec){LZ_SOFTMAX_GRAD, LZ_OPERANDS(grad, output), LZ_ATTRS(attrs)});
}

static void set_softmax_result(lz_node *node, int operand_count) {
  LZ_REQUIRE(node, lz_node_takes(node, operand_count, sizeof(lz_softmax_attrs)));
  const lz_softmax_attrs *attrs = lz_node_attrs(node);
  const lz_type *type = node->operands[0]->type;
  LZ_REQUIRE(node, attrs->dim >= 0 && attrs->dim < type->shape.rank && !(attrs->is_log && attrs->is_safe));
  LZ_REQUIRE(node, lz_type_equal(type, node->operands[operand_count - 1]->type));
  lz_node_share_type(node, type);
}

void lz_softmax_rule(lz_node *node) { set_softmax_result(node, 1); }
void lz_softmax_grad_rule(lz_node *node) { set_softmax_result(node, 2); }

// ---- Borders ----

lz_value lz_border(lz_value x, const lz_border_attrs *attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_BORDER, &x, 1, LZ_ATTRS(*attrs)});
}

lz_value lz_border_grad(lz_value grad, const lz_border_attrs *attrs) {
  return lz_graph_add(lz_graph_of(grad), &(lz_node_spec){LZ_BORDER_GRAD, &grad, 1, LZ_ATTRS(*attrs)});
}

static void set_border_result(lz_node *node, bool is_gradient) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_border_attrs)));
  const lz_border_attrs *attrs = lz_node_attrs(node);
  lz_shape shape = lz_shape_of(node->operands[0]);
  LZ_REQUIRE(node, shape.rank > 2 && shape.rank <= 2 + LZ_MAX_SPATIAL);
  for (int i = 0; i < shape.rank - 2; i++) {
    const int64_t low = attrs->low[i], high = attrs->high[i], given = shape.dims[2 + i];
    const int64_t length = is_gradient ? given - low - high : given;
    LZ_REQUIRE(node, length > 0 && length + low + high > 0);
    LZ_REQUIRE(node, !attrs->reflects || lz_max64(low, high) < length);
    shape.dims[2 + i] = is_gradient ? length : length + low + high;
  }
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_border_rule(lz_node *node) { set_border_result(node, false); }
void lz_border_grad_rule(lz_node *node) { set_border_result(node, true); }

// ---- Sampling on a grid ----

lz_value lz_grid_sample(lz_value x, lz_value grid, lz_grid_attrs attrs) {
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){LZ_GRID_SAMPLE, LZ_OPERANDS(x, grid), LZ_ATTRS(attrs)});
}

lz_value lz_grid_sample_grad(lz_value grad, lz_value x, lz_value grid, lz_grid_attrs attrs) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_GRID_SAMPLE_GRAD, LZ_OPERANDS(grad, x, grid), LZ_ATTRS(attrs)});
}

// For an image and a grid that are the operands from `first` on.
static bool sampled_shape(const lz_node *node, int first, lz_shape *out_shape) {
  if (!lz_node_takes(node, first + 2, sizeof(lz_grid_attrs)) || !lz_node_has_one_dtype(node)) return false;
  lz_value x = node->operands[first], grid = node->operands[first + 1];
  const int rank = lz_rank(x) - 2;
  const lz_grid_attrs *attrs = lz_node_attrs(node);
  *out_shape = lz_shape_of(x);
  for (int i = 0; i < rank; i++) out_shape->dims[2 + i] = lz_dim(grid, 1 + i);
  return (rank == 2 || (rank == 3 && attrs->mode != LZ_GRID_CUBIC)) && lz_rank(grid) == lz_rank(x) &&
         lz_dim(grid, 0) == lz_dim(x, 0) && lz_dim(grid, -1) == rank;
}

void lz_grid_sample_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, sampled_shape(node, 0, &shape));
  lz_node_set_type(node, lz_dtype_of(node->operands[0]), shape);
}

void lz_grid_sample_grad_rule(lz_node *node) {
  lz_shape shape;
  LZ_REQUIRE(node, sampled_shape(node, 1, &shape) && lz_has_shape(node->operands[0], shape));
  lz_node_set_types(node, (lz_type[]){*node->operands[1]->type, *node->operands[2]->type}, 2);
}
