// Padded forms of what combines elements. Along each dimension that it combines, the padding is first set to
// something that changes nothing.
#include <math.h>

#include "ir/composite.h"
#include "ir/layers.h"
#include "padding/rules.h"

static void fill_with_identity(lz_padded *x, lz_axes axes, int64_t combiner) {
  lz_padded_fill(x, axes, lz_identity_of((lz_prim)combiner, lz_dtype_of(x->value)));
}

void lz_reduce_padded(lz_padding_call *call) {
  const lz_reduce_attrs *attrs = lz_node_attrs(call->node);
  fill_with_identity(call->in, (lz_axes)attrs->axes, attrs->combiner);
  lz_emit(call, NULL, NULL);
}

// The lowest index wins a tie, so the padding never does.
void lz_arg_reduce_padded(lz_padding_call *call) {
  lz_padded_pack(call->in, (lz_axes)((const lz_reduce_attrs *)lz_node_attrs(call->node))->axes);
  lz_reduce_padded(call);
}

static bool slides_so(lz_slide slide, int64_t size) {
  return slide.size == size && slide.pad_low == size - 1 && slide.stride == 1 && slide.dilation == 1 &&
         slide.pad_high == 0;
}

// The only windows that operators record. The padding comes last, so no true element sees it.
void lz_scan_padded(lz_padding_call *call) {
  lz_reduce_window_attrs attrs;
  memcpy(&attrs, call->node->attrs, (size_t)call->node->attr_count * sizeof(int64_t));
  for (int dim = 0; dim < lz_rank(call->node->results); dim++) {
    lz_slide *slide = &attrs.slides[dim];
    if (slides_so(*slide, 1)) {
      call->out->extents[dim] = call->in->extents[dim];
    } else if (slides_so(*slide, call->in->extents[dim]->size)) {
      lz_padded_pack(call->in, lz_axis(dim));
      slide->size = lz_give_extent(call, dim, call->in->extents[dim]->capacity)->capacity;
      slide->pad_low = slide->size - 1;
    } else {
      lz_need_exact(call, call->in, lz_axis(dim));
      lz_give_extent(call, dim, lz_dim(call->node->results, dim));
    }
  }
  lz_emit(call, &attrs, NULL);
}

// Both sorts are stable, so the padding stays behind the true elements that equal it.
void lz_sort_padded(lz_padding_call *call) {
  const int dim = (int)call->node->attrs[0];
  lz_padded *keys = call->in;
  for (int i = 0; i < 2; i++) lz_padded_pack(&call->in[i], lz_axis(dim));
  lz_padded_fill(
      keys, lz_axis(dim),
      lz_is(keys->value, LZ_KIND_FLOAT) ? lz_scalar_real(NAN) : lz_dtype_highest(lz_dtype_of(keys->value)));
  lz_give_extent(call, dim, keys->extents[dim]->capacity);
  lz_emit(call, NULL, NULL);
}

void lz_order_padded(lz_padding_call *call) {
  lz_order_attrs attrs = *(const lz_order_attrs *)lz_node_attrs(call->node);
  lz_padded *x = call->in;
  const int dim = (int)attrs.dim;
  const lz_dtype dtype = lz_dtype_of(x->value);
  for (int i = 0; i < lz_rank(x->value); i++) call->out->extents[i] = x->extents[i];
  lz_padded_pack(x, lz_axis(dim));
  lz_padded_fill(x, lz_axis(dim),
                 attrs.descending                    ? lz_dtype_lowest(dtype)
                 : lz_dtype_is(dtype, LZ_KIND_FLOAT) ? lz_scalar_real(NAN)
                                                     : lz_dtype_highest(dtype));
  attrs.count = lz_min64(lz_result_extent(call, dim)->capacity, x->extents[dim]->capacity);
  lz_give_extent(call, dim, attrs.count);
  lz_emit(call, &attrs, NULL);
}

// Both factors, since zero times NaN is NaN.
void lz_matmul_padded(lz_padding_call *call) {
  const int last = lz_rank(call->node->results) - 1;
  lz_padded_fill(&call->in[0], lz_axis(last), LZ_ZERO);
  lz_padded_fill(&call->in[1], lz_axis(last - 1), LZ_ZERO);
  lz_emit(call, NULL, NULL);
}

void lz_int4_matmul_padded(lz_padding_call *call) {
  for (int i = 0; i < call->node->operand_count; i++)
    lz_need_exact(call, &call->in[i], i ? LZ_ALL_AXES : lz_axis(1));
  lz_give_exact(call, 0, lz_axis(1));
  lz_emit(call, NULL, NULL);
}

// For a node whose last `count` dimensions have no padded form, and whose others are a batch.
static void need_exact_end(lz_padding_call *call, int count) {
  const lz_axes end = ~lz_axes_range(0, lz_rank(call->node->results) - count);
  for (int i = 0; i < call->node->operand_count; i++) lz_need_exact(call, &call->in[i], end);
  lz_give_exact(call, 0, end);
}

void lz_fft_padded(lz_padding_call *call) {
  need_exact_end(call, (int)((const lz_fft_attrs *)lz_node_attrs(call->node))->rank);
  // A library may transform two real signals as one complex signal.
  lz_padded_fill(call->in, LZ_ALL_AXES, LZ_ZERO);
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, NULL, &shape);
}

void lz_solve_padded(lz_padding_call *call) {
  need_exact_end(call, 2);
  lz_emit(call, NULL, NULL);
}

static lz_axes softmax_axis(const lz_padding_call *call) {
  return lz_axis((int)((const lz_softmax_attrs *)lz_node_attrs(call->node))->dim);
}

void lz_softmax_padded(lz_padding_call *call) {
  lz_padded_fill(call->in, softmax_axis(call), lz_scalar_real(-INFINITY));
  lz_emit(call, NULL, NULL);
}

void lz_softmax_grad_padded(lz_padding_call *call) {
  for (int i = 0; i < 2; i++) lz_padded_fill(&call->in[i], softmax_axis(call), LZ_ZERO);
  lz_emit(call, NULL, NULL);
}

void lz_layer_norm_padded(lz_padding_call *call) {
  for (int i = 0; i < 3; i++) lz_need_exact(call, &call->in[i], lz_axis(i == 0));
  lz_give_exact(call, 0, lz_axis(1));
  lz_emit(call, NULL, NULL);
}

void lz_layer_norm_grad_padded(lz_padding_call *call) {
  enum { kScale = 2 };
  for (int i = 0; i < call->node->operand_count; i++) {
    lz_need_exact(call, &call->in[i], lz_axis(i != kScale));
    if (i != kScale) lz_padded_fill(&call->in[i], lz_axis(0), LZ_ZERO);
  }
  for (int i = 0; i < call->node->result_count; i++) lz_give_exact(call, i, lz_axis(i == 0));
  lz_emit(call, NULL, NULL);
}
