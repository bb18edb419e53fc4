#include "backends/cpu/passes/strided.h"

enum { MAX_CHAIN = 8 };

lz_strided lz_strided_whole(lz_value x) {
  lz_strided view = {x};
  int64_t stride = 1;
  for (int dim = lz_rank(x) - 1; dim >= 0; dim--) {
    view.strides[dim] = stride;
    stride *= lz_dim(x, dim);
  }
  return view;
}

bool lz_only_rearranges(const lz_node *node) {
  const lz_prim prim = node->prim;
  return prim == LZ_TRANSPOSE || prim == LZ_RESHAPE || prim == LZ_BROADCAST ||
         (prim == LZ_SLICE && node->operand_count == 1);
}

// From the inside out, each new dimension takes its size from a run of evenly spaced elements, which grows by
// old dimensions as needed. False if one of those does not continue the run.
static bool reshape_strides(lz_value from, const int64_t *from_strides, lz_value to, int64_t *out_strides) {
  int64_t run = 1, stride = 1;
  int next = lz_rank(from) - 1;
  for (int dim = lz_rank(to) - 1; dim >= 0; dim--) {
    for (; run % lz_dim(to, dim) != 0; next--) {
      if (lz_dim(from, next) == 1) continue;
      if (run == 1) stride = from_strides[next];
      if (from_strides[next] != run * stride) return false;
      run *= lz_dim(from, next);
    }
    out_strides[dim] = stride;
    stride *= lz_dim(to, dim);
    run /= lz_dim(to, dim);
  }
  return true;
}

lz_strided lz_strided_follow(const lz_strided *from, lz_value x) {
  const lz_node *node = x->node;
  lz_value operand = node->operands[0];
  lz_strided to = {from->base, from->offset};
  if (node->prim == LZ_RESHAPE)
    return reshape_strides(operand, from->strides, x, to.strides) ? to : lz_strided_whole(x);
  for (int dim = 0; dim < lz_rank(operand); dim++) {
    if (node->prim == LZ_TRANSPOSE) {
      to.strides[dim] = from->strides[node->attrs[dim]];
    } else if (node->prim == LZ_BROADCAST) {
      to.strides[node->attrs[dim]] = lz_dim(operand, dim) == 1 ? 0 : from->strides[dim];
    } else {
      const lz_bounds *bounds = (const lz_bounds *)lz_node_attrs(node) + dim;
      to.offset += bounds->start * from->strides[dim];
      to.strides[dim] = bounds->step * from->strides[dim];
    }
  }
  return to;
}

lz_value lz_before_widening(lz_value x) {
  const bool widens = x->node->prim == LZ_CONVERT && lz_dtype_of(x) == LZ_F32 &&
                      lz_dtype_widen(lz_dtype_of(x->node->operands[0])) == LZ_F32;
  return widens ? x->node->operands[0] : x;
}

static lz_strided trace(lz_value x, int casts, bool only_widening) {
  lz_value chain[MAX_CHAIN];
  int length = 0;
  for (; length < MAX_CHAIN; x = x->node->operands[0]) {
    if (lz_only_rearranges(x->node)) {
      chain[length++] = x;
    } else if (x->node->prim != LZ_CONVERT || casts-- == 0 || (only_widening && lz_before_widening(x) == x)) {
      break;
    }
  }
  lz_strided view = lz_strided_whole(x);
  while (length > 0) view = lz_strided_follow(&view, chain[--length]);
  return view;
}

lz_strided lz_strided_trace(lz_value x) { return trace(x, 0, false); }

lz_strided lz_strided_trace_past_cast(lz_value x) { return trace(x, 1, false); }

lz_strided lz_strided_trace_widened(lz_value x) { return trace(x, 1, true); }
