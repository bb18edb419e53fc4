// Places the kernels that work on rows and matrices: GEMMs and sorting.
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"

static lz_value floats(lz_value x) { return lz_convert(x, LZ_F32); }

static void set_results(const lz_node *node, lz_value first, lz_value *out_results) {
  for (int i = 0; i < node->result_count; i++)
    out_results[i] = lz_convert(first + i, lz_dtype_of(node->results + i));
}

static lz_matrix_layout matrix_layout(lz_value x, const lz_strided *view) {
  const int row_dim = lz_rank(x) - 2;
  lz_matrix_layout layout = {lz_nest_of(1, 0), lz_nest_of(lz_dim(x, -2), view->strides[row_dim]),
                             lz_nest_of(lz_dim(x, -1), view->strides[row_dim + 1])};
  for (int dim = 0; dim < row_dim; dim++) {
    layout.batch.size[dim] = lz_dim(x, dim);
    layout.batch.stride[dim] = view->strides[dim];
  }
  return layout;
}

// Makes the view count pairs along `summed`. False if the other dimensions would part them.
static bool view_pairs(lz_value x, int summed, lz_strided *view) {
  const int64_t distance = view->strides[summed], both = 2 * distance;
  if (distance == 0 || lz_dim(x, summed) % 2 || lz_count(view->base) % both) return false;
  int64_t last_in_row = view->offset % both;
  view->offset = view->offset / both * distance + last_in_row;
  for (int dim = 0; dim < lz_rank(x); dim++) {
    if (dim == summed) continue;
    if (view->strides[dim] % both == 0) {
      view->strides[dim] /= 2;
    } else {
      last_in_row += (lz_dim(x, dim) - 1) * view->strides[dim];
    }
  }
  return last_in_row < distance;
}

static bool take_pairs(lz_value a, lz_value b, lz_strided *a_view, lz_strided *b_view) {
  const int rank = lz_rank(a);
  lz_strided a_pairs = *a_view, b_pairs = *b_view;
  if (lz_dtype_of(a) != LZ_BF16 || !lz_simd_for_pairs() || !view_pairs(a, rank - 1, &a_pairs) ||
      !view_pairs(b, rank - 2, &b_pairs)) {
    return false;
  }
  a_pairs.base = lz_place_pairs(a_pairs.base, a_pairs.strides[rank - 1]);
  b_pairs.base = lz_place_pairs(b_pairs.base, b_pairs.strides[rank - 2]);
  *a_view = a_pairs;
  *b_view = b_pairs;
  return true;
}

static bool place_gemm(const lz_node *node, lz_value a, lz_value b, lz_value *out_results) {
  lz_value c = node->results;
  const int64_t cols = lz_dim(c, -1);
  const int64_t part_depth = node->attr_count ? node->attrs[0] : 0;
  if (lz_rank(c) > 2 + LZ_NEST_RANK) return false;
  lz_strided a_view = lz_strided_trace(a), b_view = lz_strided_trace(b), c_view = lz_strided_whole(c);
  const bool takes_pairs = take_pairs(a, b, &a_view, &b_view);
  lz_gemm_params params = {{cols},
                           a_view.offset,
                           b_view.offset,
                           matrix_layout(a, &a_view),
                           matrix_layout(b, &b_view),
                           matrix_layout(c, &c_view),
                           takes_pairs,
                           part_depth};
  if (takes_pairs) {
    params.a.cols.size[LZ_NEST_RANK - 1] = params.b.rows.size[LZ_NEST_RANK - 1] = lz_dim(a, -1) / 2;
  } else {
    a_view.base = floats(a_view.base);
    b_view.base = floats(b_view.base);
  }
  const lz_node_spec spec = {LZ_OPERANDS(a_view.base, b_view.base), LZ_RESULTS(LZ_FLOATS(lz_shape_of(c)))};
  set_results(node, lz_place_call(LZ_CALL_GEMM, &params, &spec), out_results);
  return true;
}

// With `dim` last.
static lz_value first_positions(lz_value x, lz_order_attrs attrs, bool nan_first) {
  const int64_t cols = lz_dim(x, (int)attrs.dim);
  const lz_ordering params = {lz_count(x) / cols, cols, attrs.count, attrs.descending, nan_first};
  lz_value rows = floats(lz_move_dim(x, (int)attrs.dim, lz_rank(x) - 1));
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
    case LZ_MATMUL: return place_gemm(node, operands[0], operands[1], out_results);
    case LZ_ORDER: return place_order(node, operands[0], out_results);
    case LZ_ARG_REDUCE: return place_arg_reduce(node, operands[0], out_results);
    default: return false;
  }
}
