// Places the kernels that work on rows and matrices: GEMMs and sorting.
#include "backends/cpu/passes/passes.h"

// With `dim` last.
static lz_value first_positions(lz_value x, lz_order_attrs attrs, bool nan_first) {
  const int64_t cols = lz_dim(x, (int)attrs.dim);
  const lz_ordering params = {lz_count(x) / cols, cols, attrs.count, attrs.descending, nan_first};
  lz_value rows = lz_convert(lz_move_dim(x, (int)attrs.dim, lz_rank(x) - 1), LZ_F32);
  lz_shape shape = lz_shape_of(rows);
  shape.dims[shape.rank - 1] = attrs.count;
  return lz_place_call(LZ_CALL_ORDER, &params,
                       &(lz_node_spec){LZ_OPERANDS(rows), LZ_RESULTS(lz_type_make(LZ_I32, shape))});
}

static bool place_order(const lz_node *node, lz_value x, lz_value *out_results) {
  const lz_order_attrs *attrs = lz_node_attrs(node);
  if (lz_count(x) > INT32_MAX - 1) return false;
  *out_results = lz_move_dim(first_positions(x, *attrs, attrs->descending), lz_rank(x) - 1, (int)attrs->dim);
  return true;
}

static bool place_arg_reduce(const lz_node *node, lz_value x, lz_value *out_results) {
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  if (lz_count(x) > INT32_MAX - 1) return false;
  const lz_order_attrs first = {__builtin_ctzll((uint64_t)attrs->axes), 1, attrs->combiner == LZ_MAX};
  out_results[0] = lz_reduce((lz_prim)attrs->combiner, x, (lz_axes)attrs->axes);
  out_results[1] =
      lz_convert(lz_reshape(first_positions(x, first, true), lz_shape_of(node->results)), LZ_I64);
  return true;
}

bool lz_place_matrix_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results) {
  (void)rewriter;
  switch (node->prim) {
    case LZ_MATMUL: return (*out_results = lz_place_gemm(node, operands[0], operands[1])) != NULL;
    case LZ_ORDER: return place_order(node, operands[0], out_results);
    case LZ_ARG_REDUCE: return place_arg_reduce(node, operands[0], out_results);
    default: return false;
  }
}
