// cuDNN's flash attention, as XLA's own custom call. Its options are XLA's CudnnfMHABackendConfig, in JSON.
#include <stdlib.h>

#include "backends/xla/stablehlo/writer.h"

enum { kMostOperands = 9, kMostResults = 4 };

// One of the products that the kernel fuses. Batch and heads come first in both factors.
typedef struct product {
  const char *name;
  int left_inner, right_inner;
} product;

static const product kForward[] = {{"bmm1", 3, 3}, {"bmm2", 3, 2}};
static const product kBackward[] = {{"bmm1_grad_gemm1", 2, 2},
                                    {"bmm1_grad_gemm2", 3, 2},
                                    {"bmm2_grad_gemm1", 2, 2},
                                    {"bmm2_grad_gemm2", 3, 3}};

static const char *const kMaskTypes[2][2] = {{"NO_MASK", "CAUSAL"}, {"PADDING", "PADDING_CAUSAL"}};

// Quotes are apostrophes here, and are escaped as it is written.
static lz_text options_of(const lz_node *node, bool is_deterministic) {
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
  lz_value q = node->operands[0], k = node->operands[1];
  lz_text json = {0};
  lz_text_add(&json, "{'cudnn_fmha_backend_config': {'is_flash_attention': true, 'max_seg_per_batch': 1, ");
  lz_text_add(&json,
              "'algorithm': {'math_type': 'TENSOR_OP_MATH', 'is_cudnn_frontend': true, 'workspace_size': 0, "
              "'tuning_knobs': {'17': 1, '24': 0}}, ");
  // As a whole number, since a decimal point would follow the locale.
  lz_text_add(&json, "'fmha_scale': %.0fe-17, 'mask_type': '%s', ", attrs->scale * 1e17,
              kMaskTypes[attrs->has_lengths][attrs->causal]);
  // XLA sets this itself, but only on the first of equal calls, and then finds no graph for the others.
  if (attrs->is_backward && is_deterministic) lz_text_add(&json, "'force_deterministic': true, ");
  const product *products = attrs->is_backward ? kBackward : kForward;
  for (int i = 0; i < (attrs->is_backward ? LZ_COUNT_OF(kBackward) : LZ_COUNT_OF(kForward)); i++) {
    lz_text_add(&json,
                "'%s_dot_dimension_numbers': {'lhs_contracting_dimensions': [%d], "
                "'rhs_contracting_dimensions': [%d], 'lhs_batch_dimensions': [0, 1], "
                "'rhs_batch_dimensions': [0, 1]}, ",
                products[i].name, products[i].left_inner, products[i].right_inner);
  }
  lz_text_add(
      &json,
      "'intermediate_tensor_shape': {'element_type': '%s', 'dimensions': %s, "
      "'is_dynamic_dimension': [false, false, false, false], 'layout': {'minor_to_major': [3, 2, 1, 0]}}}}",
      lz_dtype_of(q) == LZ_F16 ? "F16" : "BF16",
      LZ_SHOW(LZ_SHAPE(lz_dim(q, 0), lz_dim(q, 1), lz_dim(q, 2), lz_dim(k, 2))));
  return json;
}

// Each letter of `like` says whether that value lies in memory as q, k or v does. Any other is row-major.
static void write_layouts(lz_writer *writer, const lz_node *node, const char *name, const lz_ssa *values,
                          int count, const char *like) {
  static const char *const kRowMajor[] = {[1] = "[0]", [3] = "[2, 1, 0]", [4] = "[3, 2, 1, 0]"};
  static const char kOperands[] = "qkv";
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
  LZ_WRITE(writer, ", %s = [", name);
  for (int i = 0; i < count; i++) {
    const char *operand = strchr(kOperands, like[i]);
    int rank = values[i].type.shape.rank;
    LZ_WRITE(writer, "%sdense<%s> : tensor<%dxindex>", i ? ", " : "",
             operand && attrs->interleaves_heads[operand - kOperands] ? "[3, 1, 2, 0]" : kRowMajor[rank],
             rank);
  }
  LZ_WRITE(writer, "]");
}

void lz_write_cudnn_attention(lz_writer *writer, const lz_node *node) {
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
  lz_ssa operands[kMostOperands], results[kMostResults];
  for (int i = 0; i < node->operand_count; i++) operands[i] = lz_ssa_of(node->operands[i]);
  for (int i = 0; i < node->result_count; i++) results[i] = lz_ssa_of(node->results + i);
  results[node->result_count] = lz_ssa_new(writer, LZ_U8, LZ_SHAPE(0));  // A workspace, which XLA sizes.
  lz_hlo_op op = {lz_prims[node->prim].hlo_name, operands, node->operand_count, results,
                  node->result_count + 1};
  lz_write_begin(writer, &op);
  LZ_WRITE(writer,
           " {call_target_name = \"__cudnn$fmha%sSoftmax%s\", api_version = 2 : i32, backend_config = \"",
           attrs->has_bias ? "ScaleBias" : "", attrs->is_backward ? "Backward" : "");
  lz_text json = options_of(node, writer->numerics.is_deterministic);
  for (int i = 0; i < json.count; i++) LZ_WRITE(writer, json.items[i] == '\'' ? "\\22" : "%c", json.items[i]);
  free(json.items);
  LZ_WRITE(writer, "\"");
  static const char *const kOperandsLike[2][2] = {{"qkv--", "qkv---"}, {"qkv-qq--", "qkv-q-q--"}};
  write_layouts(writer, node, "operand_layouts", operands, op.operand_count,
                kOperandsLike[attrs->is_backward][attrs->has_bias]);
  write_layouts(writer, node, "result_layouts", results, op.result_count,
                attrs->is_backward ? "qkv-" : "q--");
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}
