// Runs the passes that turn a program into its tuned form.
#include "backends/cpu/passes/passes.h"

#include <stdlib.h>
#include <string.h>

// The longest parameters are a chain's.
enum { MOST_PARAM_WORDS = sizeof(lz_chain) / sizeof(int64_t) };
_Static_assert(sizeof(lz_chain) >= sizeof(lz_fusion_storage), "a fusion's are no longer");

lz_value lz_place_call_in(lz_graph *graph, lz_kernel_call call, const void *params,
                          const lz_node_spec *spec) {
  int64_t attrs[1 + MOST_PARAM_WORDS];
  const size_t param_bytes = lz_kernel_call_param_bytes(call, params);
  LZ_INVARIANT(param_bytes < sizeof(attrs));
  attrs[0] = call;
  memcpy(attrs + 1, params, param_bytes);
  return lz_graph_add(graph, &(lz_node_spec){LZ_KERNEL, spec->operands, spec->operand_count, attrs,
                                             sizeof(int64_t) + param_bytes, spec->types, spec->type_count});
}

lz_value lz_place_pairs(lz_value x, int64_t distance) {
  if (distance == 1) return x;
  const lz_row_pairs shape = {lz_count(x) / distance / 2, distance};
  return lz_place_call(LZ_CALL_PAIR_UP, &shape, &(lz_node_spec){LZ_OPERANDS(x), LZ_DECLARE(*x->type)});
}

// Kernels compute in float32, which also serves the 16-bit floats, and take nothing empty.
static bool kernels_take(const lz_node *node) {
  if (node->operand_count == 0 || lz_dtype_widen(lz_dtype_of(node->operands[0])) != LZ_F32) return false;
  for (int i = 0; i < node->operand_count; i++) {
    if (lz_count(node->operands[i]) == 0) return false;
  }
  return lz_count(node->results) > 0;
}

static bool choose_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                          lz_value *out_results) {
  if (node->prim == LZ_RANDOM_BITS && lz_count(node->results) > 0) {
    const int64_t words = lz_type_bytes(node->results->type) / (int64_t)sizeof(uint32_t);
    *out_results = lz_place_call(LZ_CALL_RANDOM, &words,
                                 &(lz_node_spec){LZ_OPERANDS(operands[0]), LZ_DECLARE(*node->results->type)});
    return true;
  }
  if (lz_place_quantized_kernel(node, operands, out_results)) return true;
  if (kernels_take(node) && (lz_place_image_kernel(rewriter, node, operands, out_results) ||
                             lz_place_attention(rewriter, node, operands, out_results) ||
                             lz_place_row_kernel(rewriter, node, operands, out_results) ||
                             lz_place_volume_kernel(rewriter, node, operands, out_results) ||
                             lz_place_matrix_kernel(rewriter, node, operands, out_results))) {
    return true;
  }
  return lz_place_indexing_kernel(rewriter, node, operands, out_results) ||
         lz_expand(rewriter, node, operands, out_results) ||
         lz_sink_layout(rewriter, node, operands, out_results);
}

static bool refine(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                   lz_value *out_results) {
  if ((*out_results = lz_fuse_rounding(rewriter, node, operands))) return true;
  if (!kernels_take(node) || lz_dtype_of(node->results) != LZ_F32) return false;
  return lz_fuse_epilogue(rewriter, node, operands, out_results) ||
         lz_place_memory_kernel(rewriter, node, operands, out_results);
}

static lz_status choose_kernels(const lz_program *source, lz_program **out_program) {
  lz_image_marks marks = {0};
  lz_status status = lz_program_rewrite(source, choose_kernel, &marks, out_program);
  free(marks.items);
  return status;
}

static lz_status refine_kernels(const lz_program *source, lz_program **out_program) {
  bool *is_donated = lz_alloc((size_t)source->parameters.count);
  for (int i = 0; i < source->outputs.count; i++) {
    if (source->outputs.items[i].donor >= 0) is_donated[source->outputs.items[i].donor] = true;
  }
  lz_status status = lz_program_rewrite(source, refine, is_donated, out_program);
  free(is_donated);
  return status;
}

lz_status lz_place_kernels(const lz_program *source, lz_program **out_program) {
  static lz_status (*const passes[])(const lz_program *, lz_program **) = {
      lz_simplify_for_kernels, choose_kernels, refine_kernels, lz_place_fusions};
  lz_program *latest = NULL;
  for (int i = 0; i < LZ_COUNT_OF(passes); i++) {
    lz_program *before = latest;
    lz_status status = passes[i](before ? before : source, &latest);
    lz_program_release(before);
    if (status) return status;
  }

  lz_status status = lz_place_chains(latest, out_program);
  if (status || *out_program) {
    lz_program_release(latest);
  } else {
    *out_program = latest;
  }
  return status;
}
