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
  const bool takes_vectors = !(fused->params.epilogue_parts.rounds & LZ_ROUND_SHIFTED);
  lz_value vector = takes_vectors ? channel_vector(other, fused->params.epilogue_parts.channels) : NULL;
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

// ---- A convolution of bfloat16 rounds in its epilogue, so that what follows can join that too ----

// A reader that is farther away, as a backward pass is, gets the narrow copy, which takes half the memory.
enum { MOST_VALUES_KEPT_WIDE = 256 };

static int last_rounding(const fused_call *fused) {
  if (fused->residual) return LZ_ROUND_WITH_RESIDUAL;
  return fused->scale || fused->shift ? LZ_ROUND_SHIFTED : fused->bias ? LZ_ROUND_BIASED : LZ_ROUND_SUM;
}

// The call that `x` is a copy of in bfloat16, if that has rounded it already.
static lz_value rounded_call(lz_value x, fused_call *out_call) {
  if (x->node->prim != LZ_CONVERT || lz_dtype_of(x) != LZ_BF16) return NULL;
  lz_value wide = x->node->operands[0];
  return open_call(wide, out_call) && out_call->params.epilogue_parts.rounds & last_rounding(out_call) ? wide
                                                                                                       : NULL;
}

// Whether nothing else reads it, or what it is a cast of.
static bool is_private(const lz_rewriter *rewriter, lz_value source) {
  for (; rewriter->uses[source->id] == 1; source = source->node->operands[0]) {
    if (source->node->prim != LZ_CONVERT) return true;
  }
  return false;
}

lz_value lz_fuse_rounding(const lz_rewriter *rewriter, const lz_node *node, const lz_value *operands) {
  if (node->prim != LZ_CONVERT && node->prim != LZ_MAX && node->prim != LZ_ADD) return NULL;
  lz_value source = node->operands[0], x = operands[0];
  const lz_dtype dtype = lz_dtype_of(node->results);
  fused_call fused;
  if (node->prim == LZ_CONVERT && dtype == LZ_F32)
    return node->results->id - source->id <= MOST_VALUES_KEPT_WIDE ? rounded_call(x, &fused) : NULL;
  if (dtype != LZ_BF16 || !is_private(rewriter, source)) return NULL;
  lz_epilogue_parts *parts = &fused.params.epilogue_parts;
  if (node->prim == LZ_MAX) {
    if (!lz_is_constant(operands[1], 0) || lz_count(x) != lz_count(node->results) ||
        !(x = rounded_call(x, &fused)))
      return NULL;
    parts->relu = true;
  } else if (node->prim == LZ_ADD) {
    if (!(x = rounded_call(x, &fused)) || parts->relu || last_rounding(&fused) != LZ_ROUND_SUM) return NULL;
    lz_value bias = channel_vector(operands[1], parts->channels);
    if (!bias || lz_count(x) != lz_count(node->results)) return NULL;
    fused.bias = lz_convert(bias, LZ_F32);
    parts->rounds |= LZ_ROUND_BIASED;
  } else {
    if (!open_call(x, &fused) || fused.call != LZ_CALL_CONV || parts->relu) return NULL;
    parts->rounds |= last_rounding(&fused);
  }
  return lz_convert(close_call(&fused, x->type), LZ_BF16);
}

// ---- Any kernel ----

bool lz_fuse_epilogue(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                      lz_value *out_results) {
  const lz_prim prim = node->prim;
  if (prim != LZ_ADD && prim != LZ_MUL && prim != LZ_MAX && prim != LZ_RESHAPE) return false;
  for (int i = 0; i < node->operand_count; i++) {
    fused_call fused;
    if (!is_private(rewriter, node->operands[i]) || !open_call(operands[i], &fused)) continue;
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
