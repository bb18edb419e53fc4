// Places GEMMs, so that they read transposed, sliced and narrow weights where they lie.
#include "backends/cpu/passes/fusion_ops.h"
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"

// With no more rows than this, a GEMM takes less time than pairing up the rows of its weights would.
enum { MOST_ROWS_UNPAIRED = 32 };
enum { MOST_SWAPPED_COLS = 8, LEAST_SWAPPED_ROWS = 64 };

static lz_matrix_layout matrix_layout(lz_shape shape, const int64_t *strides) {
  const int row_dim = shape.rank - 2;
  lz_matrix_layout layout = {lz_nest_of(1, 0), lz_nest_of(shape.dims[row_dim], strides[row_dim]),
                             lz_nest_of(shape.dims[row_dim + 1], strides[row_dim + 1])};
  for (int dim = 0; dim < row_dim; dim++) {
    layout.batch.size[dim] = shape.dims[dim];
    layout.batch.stride[dim] = strides[dim];
  }
  return layout;
}

static lz_matrix_layout row_major_layout(lz_shape shape) {
  int64_t strides[LZ_MAX_RANK] = {0}, stride = 1;
  for (int dim = shape.rank - 1; dim >= 0; stride *= shape.dims[dim--]) strides[dim] = stride;
  return matrix_layout(shape, strides);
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

// The view of a value in the array that it was widened from, if it was, and a GEMM can read that.
static lz_strided trace_weights(lz_value x) {
  const lz_strided wide = lz_strided_trace(x);
  if (wide.base->node->prim != LZ_CONVERT) return wide;
  lz_value narrow = wide.base->node->operands[0];
  const lz_dtype dtype = lz_dtype_of(narrow);
  if (dtype != LZ_I8 && (lz_dtype_of(x) != LZ_F32 || (dtype != LZ_BF16 && dtype != LZ_F16))) return wide;
  return lz_strided_trace_past_cast(x);
}

static bool take_pairs(lz_value a, lz_value b, lz_strided *a_view, lz_strided *b_view) {
  const int rank = lz_rank(a);
  lz_strided a_pairs = *a_view, b_pairs = *b_view;
  const bool reads_in_place = b_view->strides[rank - 2] == 1;
  const bool gains =
      reads_in_place || (lz_dtype_of(b_view->base) == LZ_BF16 && lz_dim(a, -2) > MOST_ROWS_UNPAIRED);
  if (lz_dtype_of(a) != LZ_BF16 || !lz_simd_for_pairs() || !gains || !view_pairs(a, rank - 1, &a_pairs) ||
      !view_pairs(b, rank - 2, &b_pairs)) {
    return false;
  }
  a_pairs.base = lz_place_pairs(a_pairs.base, a_pairs.strides[rank - 1]);
  b_pairs.base = lz_place_pairs(b_pairs.base, b_pairs.strides[rank - 2]);
  *a_view = a_pairs;
  *b_view = b_pairs;
  return true;
}

static lz_value call_gemm(lz_value a, lz_value b, int64_t part_depth) {
  const int rank = lz_rank(a);
  lz_shape shape = lz_shape_of(a);
  shape.dims[rank - 1] = lz_dim(b, -1);
  lz_strided a_view = lz_strided_trace(a), b_view = trace_weights(b);
  const bool has_lines = b_view.strides[rank - 2] == 1 || b_view.strides[rank - 1] == 1;
  if (!has_lines) b_view = lz_strided_trace(b);
  const bool takes_pairs = take_pairs(a, b, &a_view, &b_view);
  if (!has_lines && !takes_pairs) b_view.base = lz_convert(b_view.base, LZ_F32);
  lz_gemm_params params = {.epilogue_parts = {lz_dim(b, -1)},
                           .a_offset = a_view.offset,
                           .b_offset = b_view.offset,
                           .a = matrix_layout(lz_shape_of(a), a_view.strides),
                           .b = matrix_layout(lz_shape_of(b), b_view.strides),
                           .c = row_major_layout(shape),
                           .takes_pairs = takes_pairs,
                           .part_depth = part_depth,
                           .b_element = lz_element_of(lz_dtype_of(b_view.base))};
  if (takes_pairs) {
    params.a.cols.size[LZ_NEST_RANK - 1] = params.b.rows.size[LZ_NEST_RANK - 1] = lz_dim(a, -1) / 2;
    if (params.b_element == LZ_ELEMENT_BF16) params.b_element = LZ_ELEMENT_WORD;
  } else {
    a_view.base = lz_convert(a_view.base, LZ_F32);
  }
  return lz_place_call(LZ_CALL_GEMM, &params,
                       &(lz_node_spec){LZ_OPERANDS(a_view.base, b_view.base), LZ_RESULTS(LZ_FLOATS(shape))});
}

static lz_value transposed(lz_value x) { return lz_swap_dims(x, lz_rank(x) - 2, lz_rank(x) - 1); }

lz_value lz_place_gemm(const lz_node *node, lz_value a, lz_value b) {
  lz_value c = node->results;
  if (lz_rank(c) > 2 + LZ_NEST_RANK) return NULL;
  const int64_t part_depth = node->attr_count ? node->attrs[0] : 0;
  // Only `b` may be narrow, so in a matrix times a few vectors the two change places.
  const bool swaps = lz_dim(b, -1) <= MOST_SWAPPED_COLS && lz_dim(a, -2) >= LEAST_SWAPPED_ROWS &&
                     lz_dtype_of(trace_weights(a).base) != LZ_F32;
  lz_value sums =
      swaps ? transposed(call_gemm(transposed(b), transposed(a), part_depth)) : call_gemm(a, b, part_depth);
  return lz_convert(sums, lz_dtype_of(c));
}
