// Rewrites what loops record, turn by turn, into forms that suit the kernels.
#include <stdlib.h>

#include "backends/cpu/passes/passes.h"

enum { MOST_JOINED_DEPTH = 1024, MOST_JOINED_PARTS = 64, MOST_SKIPPED_UPDATES = 16 };

// ---- A slice of something that was just joined or updated in place, as one of a cell's gates is ----

// The part of a concatenation that is exactly the slice, or NULL.
static lz_value part_at(const lz_bounds *bounds, const lz_node *concat) {
  const int along = (int)concat->attrs[0];
  for (int dim = 0; dim < lz_rank(concat->results); dim++) {
    if (bounds[dim].step != 1 || (dim != along && bounds[dim].size != lz_dim(concat->results, dim)))
      return NULL;
  }
  int64_t start = 0;
  for (int i = 0; i < concat->operand_count && start <= bounds[along].start; i++) {
    lz_value part = concat->operands[i];
    if (start == bounds[along].start && lz_dim(part, along) == bounds[along].size) return part;
    start += lz_dim(part, along);
  }
  return NULL;
}

static lz_value read_past_updates(const lz_bounds *bounds, lz_value x) {
  for (int i = 0; i < MOST_SKIPPED_UPDATES && lz_node_is_fixed(x->node, LZ_SLICE_UPDATE); i++) {
    const lz_bounds *updated = lz_node_attrs(x->node);
    if (lz_bounds_equal(bounds, updated, lz_rank(x))) return x->node->operands[1];
    if (!lz_bounds_are_apart(bounds, updated, lz_rank(x))) break;
    x = x->node->operands[0];
  }
  lz_value part = x->node->prim == LZ_CONCAT ? part_at(bounds, x->node) : NULL;
  return part ? part : lz_slice(x, bounds, NULL);
}

// ---- A row of an input that is permuted or stored narrower. It is cut out first, or else reading each row
// in a step of its own would rearrange the whole array each time. ----

enum { MOST_PASSED_NODES = 3 };

typedef struct {
  lz_bounds bounds[LZ_MAX_RANK];
  lz_value starts[LZ_MAX_RANK];  // All NULL for a fixed slice.
} cut;

// The same elements of the node's operand. False if they are no slice of it.
static bool cut_operand(const lz_node *node, cut *part) {
  lz_value x = node->results, operand = node->operands[0];
  const cut given = *part;
  if (node->prim == LZ_CONVERT) return true;
  if (node->prim == LZ_TRANSPOSE) {
    for (int dim = 0; dim < lz_rank(x); dim++) {
      part->bounds[node->attrs[dim]] = given.bounds[dim];
      part->starts[node->attrs[dim]] = given.starts[dim];
    }
    return true;
  }
  if (node->prim != LZ_RESHAPE || lz_rank(x) < 2 || lz_rank(operand) == 0 ||
      lz_dim(x, 0) != lz_dim(operand, 0))
    return false;
  for (int dim = 1; dim < lz_rank(x); dim++) {
    if (given.bounds[dim].size != lz_dim(x, dim)) return false;
  }
  for (int dim = 1; dim < lz_rank(operand); dim++) {
    part->bounds[dim] = (lz_bounds){0, lz_dim(operand, dim), 1};
    part->starts[dim] = given.starts[1];  // Clamped to 0.
  }
  return true;
}

static lz_value cut_first(const lz_node *slice, const lz_value *operands) {
  const lz_node *passed[MOST_PASSED_NODES];
  int count = 0;
  lz_value x = operands[0];
  bool has_work = false;
  for (; count < MOST_PASSED_NODES && x->node->operand_count == 1; x = x->node->operands[0]) {
    passed[count++] = x->node;
    has_work |= x->node->prim != LZ_RESHAPE;
  }
  if (!has_work || x->node->prim != LZ_INPUT || 2 * lz_count(slice->results) >= lz_count(x)) return NULL;
  cut part = {0};
  lz_shape shapes[MOST_PASSED_NODES];
  for (int dim = 0; dim < lz_rank(slice->results); dim++) {
    part.bounds[dim] = ((const lz_bounds *)lz_node_attrs(slice))[dim];
    part.starts[dim] = slice->operand_count > 1 ? operands[1 + dim] : NULL;
  }
  for (int i = 0; i < count; i++) {
    shapes[i] = lz_shape_of(passed[i]->results);
    for (int dim = 0; dim < shapes[i].rank; dim++) shapes[i].dims[dim] = part.bounds[dim].size;
    if (!cut_operand(passed[i], &part)) return NULL;
  }
  x = lz_slice(x, part.bounds, part.starts[0] ? part.starts : NULL);
  while (count--)
    x = passed[count]->prim == LZ_RESHAPE ? lz_reshape(x, shapes[count])
                                          : lz_graph_add_like(lz_graph_of(x), passed[count], &x);
  return x;
}

// ---- A sum of shallow GEMMs, as the gradient of a shared weight is: a b + c d = [a c] [b; d] ----
//
// The kernel still sums each part by itself, and adds the parts in the user's order.

static lz_value swapped(lz_value matrix) { return lz_swap_dims(matrix, 0, 1); }

static int part_count(lz_value x) {
  return x->node->prim == LZ_CONCAT && x->node->attrs[0] == 0 ? x->node->operand_count : 1;
}

static lz_value stack_rows(lz_value top, lz_value bottom) {
  lz_value parts[MOST_JOINED_PARTS] = {top};
  const int count = part_count(top);
  for (int i = 0; count > 1 && i < count; i++) parts[i] = top->node->operands[i];
  parts[count] = bottom;
  return lz_concat(parts, count + 1, 0);
}

// The GEMM that a source value has become, perhaps under a transpose, if nothing else reads it.
static lz_value private_gemm(const lz_rewriter *rewriter, lz_value source) {
  lz_value x = rewriter->mapped[source->id];
  if (rewriter->uses[source->id] != 1) return NULL;
  if (source->node->prim == LZ_TRANSPOSE && rewriter->uses[source->node->operands[0]->id] != 1) return NULL;
  if (x->node->prim == LZ_TRANSPOSE) x = x->node->operands[0];
  return x->node->prim == LZ_MATMUL ? x : NULL;
}

static lz_value join_gemms(const lz_rewriter *rewriter, const lz_node *node, const lz_value *operands) {
  lz_value first = private_gemm(rewriter, node->operands[0]),
           next = private_gemm(rewriter, node->operands[1]);
  if (!first || !next || (first == operands[0]) != (next == operands[1])) return NULL;
  lz_value a = swapped(first->node->operands[0]), b = first->node->operands[1];
  lz_value c = swapped(next->node->operands[0]), d = next->node->operands[1];
  const int64_t part_depth = lz_dim(d, 0);
  const bool is_one_more_part =
      next->node->attr_count == 0 && part_depth > 0 && part_depth <= LZ_MAX_PART_DEPTH &&
      part_depth == (first->node->attr_count ? first->node->attrs[0] : lz_dim(b, 0));
  const bool copies_less = 2 * (lz_count(c) + lz_count(d)) <= lz_count(next);
  if (!is_one_more_part || !copies_less || lz_dim(b, 0) + lz_dim(d, 0) > MOST_JOINED_DEPTH ||
      lz_max64(part_count(a), part_count(b)) >= MOST_JOINED_PARTS) {
    return NULL;
  }
  lz_value left = swapped(stack_rows(a, c)), right = stack_rows(b, d);
  lz_value sum = lz_graph_add(rewriter->graph,
                              &(lz_node_spec){LZ_MATMUL, LZ_OPERANDS(left, right), LZ_ATTRS(part_depth)});
  return first == operands[0] ? sum : swapped(sum);
}

// The GEMM that ends a longer sum can then add the rest as it stores, and only the total is transposed.
static lz_value add_under_transposes(const lz_rewriter *rewriter, const lz_node *node,
                                     const lz_value *operands) {
  const bool are_transposed =
      operands[0]->node->prim == LZ_TRANSPOSE && operands[1]->node->prim == LZ_TRANSPOSE;
  if (!are_transposed || rewriter->uses[node->operands[0]->id] != 1 ||
      !private_gemm(rewriter, node->operands[1]))
    return NULL;
  return swapped(lz_add(swapped(operands[0]), swapped(operands[1])));
}

// ---- A concatenation that is then permuted, as the gradients of q, k and v are. If its rows stay whole, the
// parts are permuted instead, and copied only once. ----

static lz_value transposed(const lz_rewriter *rewriter, const lz_node *node, lz_value x) {
  enum { MOST_PARTS = 8, SHORTEST_ROW = 16 };
  const lz_shape order = lz_shape_from(node->attrs, node->attr_count);
  const lz_node *concat = x->node;
  const int last = lz_rank(x) - 1;
  if (concat->prim != LZ_CONCAT || node->operands[0]->node->prim != LZ_CONCAT ||
      rewriter->uses[node->operands[0]->id] != 1 || concat->operand_count > MOST_PARTS ||
      concat->attrs[0] == last || order.dims[last] != last || lz_dim(x, last) < SHORTEST_ROW)
    return lz_transpose(x, order);
  lz_value parts[MOST_PARTS];
  for (int i = 0; i < concat->operand_count; i++) parts[i] = lz_transpose(concat->operands[i], order);
  return lz_concat(parts, concat->operand_count, (int)lz_permutation_inverse(order).dims[concat->attrs[0]]);
}

static bool simplify(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                     lz_value *out_results) {
  lz_value result = node->results;
  if (node->prim == LZ_TRANSPOSE) {
    *out_results = transposed(rewriter, node, operands[0]);
  } else if (node->prim == LZ_SLICE) {
    *out_results = cut_first(node, operands);
    if (!*out_results && node->operand_count == 1)
      *out_results = read_past_updates(lz_node_attrs(node), operands[0]);
  } else if (node->prim == LZ_ADD && lz_rank(result) == 2 && lz_dtype_of(result) == LZ_F32) {
    *out_results = join_gemms(rewriter, node, operands);
    if (!*out_results) *out_results = add_under_transposes(rewriter, node, operands);
  }
  return *out_results != NULL || lz_rewrite_idiom(node, operands, out_results);
}

lz_status lz_simplify_for_kernels(const lz_program *source, lz_program **out_program) {
  return lz_program_rewrite(source, simplify, NULL, out_program);
}
