#include <math.h>

#include "backends/xla/passes/cuda.h"
#include "ir/composite.h"

enum { kHeadDim = 1, kLengthDim = 2, kWidthDim = 3 };
enum { kWidthStep = 8, kMostWidth = 256 };

// The kernel overflows on a mask of -inf or of the lowest float. This hides a key as well, and fits float16.
static const double kLowestBias = -32768;
// Added to this or less in float32, scores vanish.
static const double kAbsorbingBias = -0x1p28;

// The operands as the kernel takes them.
typedef struct flash {
  lz_dtype dtype;
  lz_cudnn_attention_attrs attrs;
  lz_value q, k, v, bias;
  lz_value gain;      // What q was multiplied by.
  lz_value is_blind;  // With a bias: which queries see no key.
} flash;

// `in` has q, k, v, the scale and perhaps a bias.
static bool fits(const lz_attention_attrs *attrs, const lz_value *in, bool has_bias) {
  lz_value q = in[0], k = in[1], v = in[2];
  int64_t width = lz_dim(q, kWidthDim), queries = lz_dim(q, kLengthDim), keys = lz_dim(k, kLengthDim);
  bool bias_fits = !has_bias || (!attrs->causal && queries % 2 == 0 && keys % 2 == 0);
  return (attrs->given_dtype == LZ_BF16 || attrs->given_dtype == LZ_F16) && lz_count(q) > 0 && queries > 1 &&
         keys > 1 && width == lz_dim(v, kWidthDim) && width % kWidthStep == 0 && width <= kMostWidth &&
         bias_fits;
}

static lz_value as_operand(const flash *call, lz_value x) {
  return lz_swap_dims(lz_convert(x, call->dtype), kHeadDim, kLengthDim);
}

static lz_value zero_where(lz_value condition, lz_value x) {
  return condition ? lz_select(condition, lz_const_like(x, 0), x) : x;
}

static flash prepare(const lz_attention_attrs *attrs, const lz_value *in, bool has_bias) {
  lz_value q = in[0], k = in[1], scale = in[3];
  double usual_scale = 1 / sqrt((double)lz_dim(q, kWidthDim));
  flash call = {(lz_dtype)attrs->given_dtype, {false, has_bias, attrs->causal, usual_scale}};
  // The kernel's scale is part of the program, so the user's goes into q. The usual one leaves q as it is.
  if (!lz_is_constant(scale, usual_scale)) {
    call.gain = lz_div(scale, lz_const_like(scale, usual_scale));
    q = lz_mul(q, call.gain);
  }
  if (has_bias) {
    lz_shape shape = lz_shape_of(in[4]);
    shape.dims[kLengthDim] = lz_dim(q, kLengthDim);
    shape.dims[kWidthDim] = lz_dim(k, kLengthDim);
    lz_value bias = lz_broadcast(in[4], shape);
    lz_value peak = lz_keep_dims(lz_reduce(LZ_MAX, bias, lz_axis(kWidthDim)), shape, lz_axis(kWidthDim));
    call.is_blind = lz_eq(peak, lz_const_like(peak, -INFINITY));
    q = zero_where(lz_le(peak, lz_const_like(peak, kAbsorbingBias)), q);
    // Softmax ignores a shift, and without it a row that is low throughout would be clamped flat.
    lz_value lowest = lz_const_like(bias, kLowestBias);
    lz_value shift =
        zero_where(lz_or(call.is_blind, lz_gt(peak, lz_const_like(peak, kLowestBias / 4))), peak);
    call.bias = lz_convert(lz_max(lz_sub(bias, shift), lowest), call.dtype);
  }
  call.q = as_operand(&call, q);
  call.k = as_operand(&call, k);
  call.v = as_operand(&call, in[2]);
  return call;
}

static lz_value add_call(const flash *call, const lz_node *node, const lz_value *operands,
                         int operand_count) {
  lz_type types[3];
  for (int i = 0; i < node->result_count; i++) {
    lz_shape shape = lz_shape_of(node->results + i);
    types[i] = lz_type_make(shape.rank == 4 ? call->dtype : LZ_F32, shape);
  }
  return lz_graph_add(lz_graph_of(call->q),
                      &(lz_node_spec){LZ_CUDNN_ATTENTION, operands, operand_count, LZ_ATTRS(call->attrs),
                                      types, node->result_count});
}

static void forward(const flash *call, const lz_node *node, lz_value *out_results) {
  lz_value operands[] = {call->q, call->k, call->v, call->bias};
  lz_value output = add_call(call, node, operands, LZ_COUNT_OF(operands) - !call->bias);
  out_results[0] = zero_where(call->is_blind, lz_convert(output, LZ_F32));
  out_results[1] = output + 1;
}

// `given` has the output's gradient, the output and the log-sum-exp.
static void backward(flash *call, const lz_node *node, const lz_value *given, lz_value *out_results) {
  call->attrs.is_backward = true;
  lz_value grad = as_operand(call, zero_where(call->is_blind, given[0])), output = as_operand(call, given[1]);
  lz_value operands[] = {call->q, call->k, call->v, given[2], grad, call->bias ? call->bias : output, output};
  lz_value grads = add_call(call, node, operands, LZ_COUNT_OF(operands) - !call->bias);
  for (int i = 0; i < 3; i++) out_results[i] = lz_convert(grads + i, LZ_F32);
  if (call->gain) out_results[0] = lz_mul(out_results[0], call->gain);
}

bool lz_cuda_place_attention(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                             lz_value *out_results) {
  if (node->prim != LZ_ATTENTION && node->prim != LZ_ATTENTION_GRAD) return false;
  int first = node->prim == LZ_ATTENTION ? 0 : 3;
  bool has_bias = node->operand_count > first + 4;
  // XLA cannot see into the call to divide it.
  if (rewriter->source->assignment.is_partitioned || !fits(lz_node_attrs(node), operands + first, has_bias))
    return false;
  flash call = prepare(lz_node_attrs(node), operands + first, has_bias);
  if (node->prim == LZ_ATTENTION) {
    forward(&call, node, out_results);
  } else {
    backward(&call, node, operands, out_results);
  }
  return true;
}
