// Folds a bias, a per-channel scale, a residual or a ReLU into the kernel whose result only it reads. The
// call is made again in the place of its user, with a longer epilogue, and the shorter call is left unused.
#include <string.h>

#include "backends/cpu/passes/passes.h"

typedef struct {
  lz_kernel_call call;
  union {
    lz_epilogue_parts epilogue_parts;
    lz_conv_params conv;
    lz_gemm_params gemm;
    lz_normalize_params normalize;
  } params;
  lz_value own[2], bias, scale, shift, residual;
} fused_call;

static bool open_call(lz_value result, fused_call *out_call) {
  const lz_node *node = result->node;
  const lz_kernel_call call = lz_placed_call(node);
  if (call == LZ_CALL_COUNT || !lz_kernel_calls[call].fuses) return false;
  *out_call = (fused_call){call, .own = {node->operands[0], node->operands[1]}};
  memcpy(&out_call->params, lz_placed_params(node), lz_kernel_calls[call].param_bytes);
  const lz_value *next = node->operands + 2;
  if (out_call->params.epilogue_parts.bias) out_call->bias = *next++;
  if (out_call->params.epilogue_parts.scale) out_call->scale = *next++;
  if (out_call->params.epilogue_parts.shift) out_call->shift = *next++;
  if (out_call->params.epilogue_parts.residual) out_call->residual = *next;
  return true;
}

static lz_value close_call(fused_call *fused, const lz_type *type) {
  lz_epilogue_parts *epilogue_parts = &fused->params.epilogue_parts;
  epilogue_parts->bias = fused->bias != NULL;
  epilogue_parts->scale = fused->scale != NULL;
  epilogue_parts->shift = fused->shift != NULL;
  epilogue_parts->residual = fused->residual != NULL;
  lz_value operands[6] = {fused->own[0], fused->own[1]};
  int count = 2;
  if (fused->bias) operands[count++] = fused->bias;
  if (fused->scale) operands[count++] = fused->scale;
  if (fused->shift) operands[count++] = fused->shift;
  if (fused->residual) operands[count++] = fused->residual;
  return lz_place_call(fused->call, &fused->params,
                       &(lz_node_spec){.operands = operands, .operand_count = count, LZ_DECLARE(*type)});
}

// The vector that `x` repeats for every pixel, or NULL.
static lz_value channel_vector(lz_value x, int64_t channels) {
  const lz_node *node = x->node;
  if (node->prim != LZ_BROADCAST || node->attr_count == 0 ||
      node->attrs[node->attr_count - 1] != lz_rank(x) - 1)
    return NULL;
  lz_value few = node->operands[0];
  return lz_count(few) == channels && lz_dim(few, -1) == channels && lz_dim(x, -1) == channels
             ? lz_flatten(few)
             : NULL;
}

// The epilogue's order is fixed, and an operation joins only at its end: to merge two vectors would regroup
// the user's arithmetic.
static bool absorb(fused_call *fused, lz_prim prim, lz_value other, bool accumulates) {
  if (fused->params.epilogue_parts.relu) return false;
  if (prim == LZ_MAX) {
    fused->params.epilogue_parts.relu = lz_is_constant(other, 0);
    return fused->params.epilogue_parts.relu;
  }
  if (fused->residual || lz_rank(other) == 0) return false;
  lz_value vector = channel_vector(other, fused->params.epilogue_parts.channels);
  if (vector && prim == LZ_ADD && !fused->shift) {
    *(fused->bias || fused->scale ? &fused->shift : &fused->bias) = vector;
  } else if (vector && prim == LZ_MUL && !fused->scale && !fused->shift) {
    fused->scale = vector;
  } else if (prim == LZ_ADD && other->node->prim != LZ_BROADCAST && !accumulates) {
    fused->residual = other;
  } else {
    return false;
  }
  return true;
}

// A fusion can add to it in place, as a gradient is accumulated, where a kernel would need a second buffer.
static bool is_donated(const lz_rewriter *rewriter, lz_value x) {
  if (x->node->prim == LZ_RESHAPE || x->node->prim == LZ_TRANSPOSE) x = x->node->operands[0];
  // A rewritten program starts with its parameters.
  return x->node->prim == LZ_INPUT && ((const bool *)rewriter->context)[x->id];
}

bool lz_fuse_epilogue(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                      lz_value *out_results) {
  const lz_prim prim = node->prim;
  if (prim != LZ_ADD && prim != LZ_MUL && prim != LZ_MAX && prim != LZ_RESHAPE) return false;
  for (int i = 0; i < node->operand_count; i++) {
    fused_call fused;
    if (rewriter->uses[node->operands[i]->id] != 1 || !open_call(operands[i], &fused)) continue;
    if (lz_count(operands[i]) != lz_count(node->results)) continue;
    // A kernel does not look at its result's shape, so a reshape need not part it from its users.
    if (prim != LZ_RESHAPE &&
        !absorb(&fused, prim, operands[1 - i], is_donated(rewriter, node->operands[1 - i])))
      continue;
    *out_results = close_call(&fused, node->results->type);
    return true;
  }
  return false;
}
