#include "backends/cpu/passes/layers.h"

// The transpose that the value is, perhaps under a cast, or NULL.
static const lz_node *transpose_of(lz_value x) {
  if (x->node->prim == LZ_CONVERT) x = x->node->operands[0];
  return x->node->prim == LZ_TRANSPOSE ? x->node : NULL;
}

lz_storage_order lz_storage_order_of(const lz_rewriter *rewriter, lz_value x) {
  const lz_node *transpose = transpose_of(x);
  if (!transpose) return lz_row_major_order(lz_rank(x));
  return (lz_storage_order){lz_shape_from(transpose->attrs, transpose->attr_count),
                            lz_is_sinking(rewriter, x)};
}

lz_value lz_to_storage_order(const lz_storage_order *stored, lz_value x) {
  const lz_shape inverse = lz_permutation_inverse(stored->order);
  if (x->node->prim != LZ_CONVERT || !transpose_of(x)) return lz_transpose(x, inverse);
  return lz_convert(lz_transpose(x->node->operands[0], inverse), lz_dtype_of(x));
}

lz_value lz_from_storage_order(lz_rewriter *rewriter, const lz_storage_order *stored, lz_value x) {
  return stored->is_image ? lz_channels_first(rewriter, x) : lz_transpose(x, stored->order);
}

int64_t lz_float_element(lz_dtype dtype) {
  return dtype == LZ_BF16 ? LZ_ELEMENT_BF16 : dtype == LZ_F16 ? LZ_ELEMENT_F16 : LZ_ELEMENT_WORD;
}

lz_value lz_narrowest_floats(lz_value x, int64_t *out_element) {
  const lz_node *cast = lz_under_reshapes(x)->node;
  if (cast->prim == LZ_CONVERT && lz_dtype_of(x) == LZ_F32 &&
      lz_dtype_widen(lz_dtype_of(cast->operands[0])) == LZ_F32)
    x = cast->operands[0];
  *out_element = lz_float_element(lz_dtype_of(x));
  return x;
}
