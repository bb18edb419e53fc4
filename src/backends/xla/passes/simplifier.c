// The simplifier, which all of XLA's backends share, takes an unpadded window of 2 over an input that is
// dilated by 2 for a batch dimension in disguise, and may then abort. One more element of padding avoids
// that.
#include "backends/xla/passes/guards.h"
#include "ir/build.h"

bool lz_guard_simplifier(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                         lz_value *out_results) {
  (void)rewriter;
  if (node->prim != LZ_GENERAL_CONV) return false;
  lz_general_conv_attrs attrs = *(const lz_general_conv_attrs *)lz_node_attrs(node);
  lz_bounds kept[2 + LZ_MAX_SPATIAL];
  bool is_padded = false;
  for (int i = 0; i < lz_rank(node->results); i++) kept[i] = (lz_bounds){0, lz_dim(node->results, i), 1};
  for (int i = 0; i < lz_rank(node->results) - 2; i++) {
    lz_slide *slide = &attrs.slides[i];
    bool looks_batched = slide->size == 2 && attrs.input_dilation[i] == 2 && slide->stride == 1 &&
                         slide->dilation == 1 && slide->pad_low == 0 && slide->pad_high == 0;
    slide->pad_high += looks_batched;
    is_padded |= looks_batched;
  }
  if (is_padded) *out_results = lz_slice(lz_general_conv(operands[0], operands[1], &attrs), kept, NULL);
  return is_padded;
}
