// What the rules of the placing passes share. Each rule has the contract of an lz_rewrite_rule.
#ifndef LZ_BACKENDS_CPU_PASSES_PASSES_H_
#define LZ_BACKENDS_CPU_PASSES_PASSES_H_

#include "backends/cpu/kernels/calls.h"
#include "ir/composite.h"
#include "ir/program.h"

// Makes a program with the same parameters and outputs that calls the tuned kernels wherever they apply, and
// has no composite node left.
LZ_MUST_USE lz_status lz_place_kernels(const lz_program *source, lz_program **out_program);

// ---- Calls ----

// Both take the operands and the result types from `spec`, and return the first result.
lz_value lz_place_call_in(lz_graph *graph, lz_kernel_call call, const void *params, const lz_node_spec *spec);
static inline lz_value lz_place_call(lz_kernel_call call, const void *params, const lz_node_spec *spec) {
  return lz_place_call_in(lz_graph_of(spec->operands[0]), call, params, spec);
}
// The call that a node makes, or LZ_CALL_COUNT.
static inline lz_kernel_call lz_placed_call(const lz_node *node) {
  return node->prim == LZ_KERNEL ? (lz_kernel_call)node->attrs[0] : LZ_CALL_COUNT;
}
static inline const void *lz_placed_params(const lz_node *node) { return node->attrs + 1; }

// Whether its result is its first operand with some elements changed, which is best done in place.
static inline bool lz_updates_part(const lz_node *node) {
  return node->prim == LZ_SLICE_UPDATE || node->prim == LZ_SCATTER || lz_placed_call(node) == LZ_CALL_SCATTER;
}

// Whether the node is a reduction that alone reads a cast to a wider type, which then is never stored.
static inline bool lz_reduces_a_cast(const lz_node *node, const int *uses) {
  if (node->prim != LZ_REDUCE || !uses[node->results->id]) return false;
  const lz_node *cast = node->operands[0]->node;
  return cast->prim == LZ_CONVERT && uses[cast->results->id] == 1 &&
         lz_dtype_bytes(lz_dtype_of(cast->operands[0])) < lz_dtype_bytes(lz_dtype_of(cast->results));
}

// For the initializer of that spec: float32 results of these shapes.
#define LZ_FLOATS(shape) lz_type_make(LZ_F32, shape)
#define LZ_RESULTS(...) \
  .types = (lz_type[]){__VA_ARGS__}, .type_count = (int)(sizeof((lz_type[]){__VA_ARGS__}) / sizeof(lz_type))

// bfloat16 as pairs (compute/pairs.h) of the elements that lie `distance` apart.
lz_value lz_place_pairs(lz_value x, int64_t distance);

// One for each of LZ_MAX_SPATIAL dimensions.
void lz_conv_slides(const lz_conv_attrs *attrs, lz_value filters, lz_slide *out_slides);

// ---- Channels-last (layout.c) ----

// By the id of a value in the graph being built: whether it is the channels-last form of an image.
typedef LZ_LIST(bool) lz_image_marks;

// [batch, channel, spatial...] as [batch, spatial..., channel], which is free for a result of the next.
lz_value lz_channels_last(lz_value x);
// The reverse, as a transpose that lz_sink_layout moves past whatever it can.
lz_value lz_channels_first(lz_rewriter *rewriter, lz_value x);
// Whether `x` is such a transpose.
bool lz_is_sinking(const lz_rewriter *rewriter, lz_value x);
lz_shape lz_channels_last_shape(lz_shape shape);

bool lz_rewrite_idiom(const lz_node *node, const lz_value *operands, lz_value *out_results);
LZ_MUST_USE lz_status lz_simplify_for_kernels(const lz_program *source, lz_program **out_program);

// ---- Choosing kernels, with an lz_image_marks as the context ----

bool lz_place_image_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                           lz_value *out_results);
bool lz_place_attention(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                        lz_value *out_results);
bool lz_place_volume_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results);
// NULL if the kernel cannot take it.
lz_value lz_place_gemm(const lz_node *node, lz_value a, lz_value b);
bool lz_place_matrix_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results);
bool lz_place_row_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                         lz_value *out_results);
bool lz_place_indexing_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                              lz_value *out_results);
bool lz_place_quantized_kernel(const lz_node *node, const lz_value *operands, lz_value *out_results);
bool lz_sink_layout(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                    lz_value *out_results);

// ---- Refining them, given the layouts and the uses. The context says which parameters are donated. ----

// NULL if the node is no cast, bias or ReLU of a convolution in bfloat16.
lz_value lz_fuse_rounding(const lz_rewriter *rewriter, const lz_node *node, const lz_value *operands);
bool lz_fuse_epilogue(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                      lz_value *out_results);
bool lz_place_memory_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results);

// ---- The last passes ----

LZ_MUST_USE lz_status lz_place_fusions(const lz_program *source, lz_program **out_program);
// Gives no program if there is no chain.
LZ_MUST_USE lz_status lz_place_chains(const lz_program *source, lz_program **out_program);

#endif  // LZ_BACKENDS_CPU_PASSES_PASSES_H_
