// The diagonals of matrices, and the triangles on either side.
#include "ops/indices.h"
#include "ops/reduction.h"

// Which diagonal each element of a matrix is on: its column minus its row.
static lz_value diagonals(lz_graph *graph, int64_t rows, int64_t columns) {
  lz_shape shape = LZ_SHAPE(rows, columns);
  lz_dtype dtype = lz_index_dtype(lz_max64(rows, columns));
  return lz_sub(lz_iota(graph, dtype, shape, 1), lz_iota(graph, dtype, shape, 0));
}

static lz_value on_main_diagonal(lz_graph *graph, int64_t rows, int64_t columns) {
  lz_value offsets = diagonals(graph, rows, columns);
  return lz_eq(offsets, lz_int_like(offsets, 0));
}

static lz_value triangle(lz_call *call, lz_comparison keeps) {
  lz_value x = lz_arg_value(call, 0);
  if (lz_rank(x) < 2)
    return lz_fail(call, "needs a matrix or a batch of them, not %s", LZ_SHOW(lz_shape_of(x)));
  int64_t rows = lz_dim(x, -2), columns = lz_dim(x, -1);
  lz_value offsets = diagonals(call->graph, rows, columns);
  lz_scalar edge = lz_scalar_int(lz_min64(lz_max64(lz_arg_int(call, 1), -rows), columns));
  lz_value is_kept = lz_compare(keeps, offsets, lz_runtime_scalar(call->graph, lz_dtype_of(offsets), edge));
  return lz_select(is_kept, x, lz_const_like(x, 0));
}

static lz_value tril(lz_call *call) { return triangle(call, LZ_LE); }
static lz_value triu(lz_call *call) { return triangle(call, LZ_GE); }

static lz_value trace(lz_call *call) {
  lz_value x = lz_to_accumulate(call, lz_arg_value(call, 0));
  if (lz_rank(x) != 2) return lz_fail(call, "needs a matrix, not %s", LZ_SHOW(lz_shape_of(x)));
  lz_value is_diagonal = on_main_diagonal(call->graph, lz_dim(x, 0), lz_dim(x, 1));
  return lz_sum(lz_select(is_diagonal, x, lz_const_like(x, 0)), lz_axes_range(0, 2));
}

// PyTorch's factory allocates the result and calls the `out=` overload.
static lz_value eye(lz_call *call) {
  int64_t rows = lz_arg_int(call, 0), columns = lz_arg_is_none(call, 1) ? rows : lz_arg_int(call, 1);
  if (rows < 0 || columns < 0)
    return lz_fail(call, "%s has a negative size", LZ_SHOW(LZ_SHAPE(rows, columns)));
  if (!call->outs) return lz_fail(call, "needs an `out=` tensor");
  call->dtype = call->outs[0].tensor.dtype;
  return lz_narrow(call, on_main_diagonal(call->graph, rows, columns));
}

// clang-format off
LZ_OP_FAMILY(diagonal,
  {"tril", "default", tril, LZ_KIND_STORED},
  {"triu", "default", triu, LZ_KIND_STORED},
  {"trace", "default", trace, LZ_KIND_NUMBER},
  {"eye", "out m_out", eye, LZ_KIND_STORED})
// clang-format on
