// The padded form of attention is attention, in which the bias also hides the padded keys.
#include <math.h>

#include "ir/composite.h"
#include "padding/rules.h"

enum { kLengthDim = 2, kWidthDim = 3, kKeyDim = 3 };

// So large that a padded query gives no key any weight, yet safe in each dtype.
static const double kUnreachedLogSumExp = 0x1p15;

static lz_value along(lz_extent *extent, int dim) {
  lz_shape shape = LZ_SHAPE(1, 1, 1, 1);
  shape.dims[dim] = extent->capacity;
  return lz_reshape(lz_extent_is_true(extent), shape);
}

static lz_value hide_padding(lz_value bias, lz_extent *queries, lz_extent *keys, lz_value like) {
  lz_value is_seen = lz_extent_is_fixed(keys) ? NULL : along(keys, kKeyDim);
  if (bias && lz_dim(bias, kLengthDim) > 1 && !lz_extent_is_fixed(queries))
    is_seen = is_seen ? lz_and(is_seen, along(queries, kLengthDim)) : along(queries, kLengthDim);
  if (!is_seen) return bias;
  lz_value allowed = bias ? lz_boolean_mask_of(bias) : NULL;
  if (allowed) is_seen = lz_and(is_seen, allowed);
  return lz_select(is_seen, bias && !allowed ? bias : lz_const_like(like, 0), lz_const_like(like, -INFINITY));
}

void lz_attention_padded(lz_padding_call *call) {
  enum { kMostOperands = 11, kLogSumExp = 2 };
  const lz_node *node = call->node;
  const lz_attention_attrs attrs = *(const lz_attention_attrs *)lz_node_attrs(node);
  const int first = node->prim == LZ_ATTENTION_GRAD ? 3 : 0;
  const lz_padded *q = &call->in[first], *k = q + 1;
  const bool is_square = q->extents[kLengthDim] == k->extents[kLengthDim];
  lz_value operands[kMostOperands];
  for (int i = 0; i < node->operand_count; i++) {
    lz_padded *x = &call->in[i];
    const bool is_bias = i == first + 4 && lz_rank(x->value) == 4;
    // The causal mask compares places.
    if (attrs.causal) lz_padded_pack(x, lz_axis(kLengthDim) | (is_bias ? lz_axis(kKeyDim) : 0));
    if (i < first + 3) {
      lz_padded_fill(x, lz_axis(kLengthDim) | lz_axis(kWidthDim),
                     first && i == kLogSumExp ? lz_scalar_real(kUnreachedLogSumExp) : LZ_ZERO);
    }
    if (is_bias) {
      const lz_padded *scores[] = {q, q, q, k};
      for (int dim = 0; dim < 4; dim++) {
        lz_extent *full = scores[dim]->extents[lz_min64(dim, kLengthDim)];
        lz_padded_refit(x, dim, x->extents[dim]->size == 1 ? lz_extent_fixed(call->graph, 1) : full);
      }
    }
    operands[i] = x->value;
  }
  lz_attention_operands in = lz_attention_operands_of(node, operands);
  // There every padded key comes after every true query.
  if (in.bias || !attrs.causal || !is_square)
    in.bias = hide_padding(in.bias, q->extents[kLengthDim], k->extents[kLengthDim], in.q);
  lz_value results = lz_attention_node(&in, attrs);
  for (int i = 0; i < node->result_count; i++) {
    call->out[i].value = results + i;
    call->out[i].extents[kLengthDim] = (first && i ? k : q)->extents[kLengthDim];
  }
}
