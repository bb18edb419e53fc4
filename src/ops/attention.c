// Scaled dot-product attention, on [batch, heads, length, width]. The adapter routes PyTorch's public
// function to the CPU's fused operator, whose derivative keeps the backward pass whole too. For dropout on a
// GPU it uses the memory-efficient one, whose derivative is also given the draw's seed and offset.
#include <math.h>

#include "ir/composite.h"
#include "ops/layer.h"
#include "ops/stream.h"

typedef struct attention_args {
  lz_attention_operands in;
  lz_attention_attrs attrs;
} attention_args;

// Where an operator has its arguments. The key and the value follow the query.
typedef struct signature {
  int query, mask, dropout, is_causal, scale;
  int output;  // Of a backward operator. The log-sum-exp follows it.
} signature;

// [batch, heads, ...] as [batch, groups, heads / groups, ...].
static lz_shape split_heads(lz_shape shape, int64_t groups) {
  shape.dims[1] /= groups;
  return lz_shape_insert(shape, 1, groups);
}

// In grouped-query attention, neighboring query heads share a key and a value head.
static lz_value repeat_heads(lz_value x, int64_t heads) {
  lz_shape shape = lz_shape_of(x);
  if (shape.dims[1] == heads) return x;
  shape.dims[1] = heads;
  return lz_reshape(
      lz_broadcast_along(x, split_heads(shape, lz_dim(x, 1)), lz_axes_range(0, 5) & ~lz_axis(2)), shape);
}

static lz_value sum_repeated_heads(lz_value x, int64_t heads) {
  if (lz_dim(x, 1) == heads) return x;
  return lz_sum(lz_reshape(x, split_heads(lz_shape_of(x), heads)), lz_axis(2));
}

static bool shapes_fit(lz_shape q, lz_shape k, lz_shape v) {
  if (q.rank != 4 || k.rank != 4 || v.rank != 4 || k.dims[1] == 0 || v.dims[1] == 0) return false;
  return q.dims[0] == k.dims[0] && q.dims[0] == v.dims[0] && q.dims[1] % k.dims[1] == 0 &&
         q.dims[1] % v.dims[1] == 0 && q.dims[3] == k.dims[3] && k.dims[2] == v.dims[2];
}

static bool is_filled_with(lz_value x, double value) {
  if (x->node->prim == LZ_BROADCAST) x = x->node->operands[0];
  lz_bits bits = lz_scalar_to_bits(lz_scalar_real(value), lz_dtype_of(x));
  return x->node->prim == LZ_SCALAR ? memcmp(&x->node->bound.bits, &bits, sizeof(bits)) == 0
                                    : lz_is_constant(x, value);
}

// A boolean mask arrives as a choice between 0 and -inf. With those two as constants, a backend can tell what
// it is, and layers that share the mask share the work on it.
static lz_value with_constant_choices(lz_value mask, lz_dtype wide) {
  lz_value choice = mask->node->prim == LZ_RESHAPE ? mask->node->operands[0] : mask;
  const lz_value *options = choice->node->operands;
  if (choice->node->prim != LZ_SELECT || !is_filled_with(options[1], 0) ||
      !is_filled_with(options[2], -INFINITY) || lz_count(options[0]) != lz_count(mask)) {
    return lz_convert(mask, wide);
  }
  lz_value zero = lz_constant(lz_graph_of(mask), wide, lz_scalar_real(0));
  return lz_select(options[0], zero, lz_const_like(zero, -INFINITY));
}

static lz_value mask_arg(lz_call *call, int index, lz_shape scores) {
  lz_value mask = lz_arg_value(call, index);
  lz_shape shape = lz_shape_of(mask), joint = shape;
  if (!lz_dtype_is(lz_arg_dtype(lz_arg_at(call, index)), LZ_KIND_FLOAT)) {
    return lz_fail(call, "the mask must be of a floating type");
  }
  if (!lz_shape_broadcast(&joint, scores.dims, scores.rank) || !lz_shape_equal(&joint, &scores)) {
    return lz_fail(call, "mask %s does not broadcast to scores %s", LZ_SHOW(shape), LZ_SHOW(scores));
  }
  while (shape.rank < scores.rank) shape = lz_shape_insert(shape, 0, 1);
  return lz_reshape(with_constant_choices(mask, lz_wide_dtype(call)), shape);
}

// Models often spell out the default, or give 1 and scale the queries themselves. A GPU's kernel takes only a
// constant.
static lz_value scale_arg(lz_call *call, int index, lz_value q) {
  double usual = 1 / sqrt((double)lz_dim(q, 3));
  if (lz_arg_is_none(call, index)) return lz_const_like(q, usual);
  double given = lz_arg_real(call, index);
  bool is_usual = lz_dtype_of(q) == LZ_F32 ? (float)given == (float)usual : given == usual;
  return is_usual || given == 1 ? lz_const_like(q, given) : lz_arg_wide(call, index);
}

static attention_args args_at(lz_call *call, const signature *at) {
  int first = at->query;
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 1) | LZ_ARG(first + 2));
  lz_shape q = lz_arg_shape(call, first), k = lz_arg_shape(call, first + 1),
           v = lz_arg_shape(call, first + 2);
  if (!shapes_fit(q, k, v)) {
    lz_fail(call, "query %s, key %s and value %s do not fit together", LZ_SHOW(q), LZ_SHOW(k), LZ_SHOW(v));
  }
  if (lz_failed(call)) return (attention_args){0};
  attention_args args = {.in = {.q = lz_arg_wide(call, first),
                                .k = repeat_heads(lz_arg_wide(call, first + 1), q.dims[1]),
                                .v = repeat_heads(lz_arg_wide(call, first + 2), q.dims[1])},
                         .attrs = {lz_arg_bool(call, at->is_causal), lz_arg_dtype(lz_arg_at(call, first))}};
  if (!lz_arg_is_none(call, at->mask)) {
    args.in.bias = mask_arg(call, at->mask, LZ_SHAPE(q.dims[0], q.dims[1], q.dims[2], k.dims[2]));
    if (lz_arg_dtype(lz_arg_at(call, at->mask)) != args.attrs.given_dtype)
      args.attrs.given_dtype = lz_dtype_of(args.in.q);
  }
  args.in.scale = scale_arg(call, at->scale, args.in.q);
  return args;
}

// `draw` is NULL if there is no dropout.
static void add_dropout(lz_call *call, const signature *at, const lz_draw *draw, lz_attention_operands *in) {
  if (!draw) return;
  const lz_shape scores = LZ_SHAPE(lz_dim(in->q, 0), lz_dim(in->q, 1), lz_dim(in->q, 2), lz_dim(in->k, 2));
  in->dropout = lz_draw_dropout(draw->seed, draw->offset, lz_arg_wide(call, at->dropout), scores);
}

static lz_value forward(lz_call *call, const signature *at, const lz_draw *draw) {
  attention_args args = args_at(call, at);
  if (lz_failed(call)) return NULL;
  add_dropout(call, at, draw, &args.in);
  return lz_attention_node(&args.in, args.attrs);
}

static lz_value backward(lz_call *call, const signature *at, lz_value log_sum_exp, const lz_draw *draw) {
  attention_args args = args_at(call, at);
  if (lz_failed(call)) return NULL;
  add_dropout(call, at, draw, &args.in);
  args.in.grad = lz_arg_wide(call, 0);
  args.in.output = lz_arg_wide(call, at->output);
  args.in.log_sum_exp = log_sum_exp;
  lz_value grads = lz_attention_node(&args.in, args.attrs);
  for (int i = 1; i < 3; i++) {
    lz_set_result(call, i, lz_narrow(call, sum_repeated_heads(grads + i, lz_arg_shape(call, 1 + i).dims[1])));
  }
  return grads;
}

// ---- The CPU's operator ----

static const lz_draw *no_dropout(lz_call *call, int index) {
  if (!lz_arg_equals(call, index, 0)) lz_fail(call, "the fused operator has no dropout");
  return NULL;
}

static lz_value attention(lz_call *call) {
  static const signature kAt = {.query = 0, .dropout = 3, .is_causal = 4, .mask = 5, .scale = 6};
  lz_value output = forward(call, &kAt, no_dropout(call, kAt.dropout));
  if (lz_failed(call)) return NULL;
  lz_set_result(call, 1, output + 1);
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  lz_set_result_order(call, 1, LZ_SHAPE(0, 2, 1));
  return output;
}

static lz_value attention_backward(lz_call *call) {
  static const signature kAt = {.query = 1, .output = 4, .dropout = 6, .is_causal = 7, .mask = 8, .scale = 9};
  lz_value grads = backward(call, &kAt, lz_arg_wide(call, kAt.output + 1), no_dropout(call, kAt.dropout));
  for (int i = 0; grads && i < 3; i++) lz_set_result_layout(call, i, lz_arg_at(call, 1 + i));
  return grads;
}

// ---- The memory-efficient operator. Its results have CUDA's sizes and strides, which tracing assumes. ----

enum { kLogSumExpStep = 32 };

static bool has_dropout(lz_call *call, int index) {
  double rate = lz_arg_real(call, index);
  if (!(rate >= 0 && (float)rate < 1))
    lz_fail(call, "dropout_p must be at least 0 and below 1, but is %g", rate);
  return rate > 0;
}

static lz_value efficient_attention(lz_call *call) {
  static const signature kAt = {.query = 0, .mask = 3, .dropout = 5, .is_causal = 6, .scale = 7};
  lz_value zero = lz_const_int(call->graph, LZ_U64, 0);
  const bool drops = has_dropout(call, kAt.dropout);
  const lz_draw draw = drops ? lz_take_draw(call) : (lz_draw){zero, zero};
  lz_set_result(call, 2, lz_bitcast(draw.seed, LZ_I64));
  lz_set_result(call, 3, lz_bitcast(draw.offset, LZ_I64));
  lz_value output = forward(call, &kAt, drops ? &draw : NULL);
  if (lz_failed(call)) return NULL;
  const lz_padding padding[3] = {[2] = {.high = -lz_dim(output, 2) & (kLogSumExpStep - 1)}};
  lz_set_result(call, 1, lz_pad(output + 1, lz_const_like(output, 0), padding));
  lz_set_result_order(call, 0, LZ_SHAPE(0, 2, 1, 3));
  return output;
}

static lz_value efficient_attention_backward(lz_call *call) {
  static const signature kAt = {
      .query = 1, .mask = 4, .output = 5, .dropout = 9, .is_causal = 11, .scale = 12};
  enum { kSeed = 7, kOffset = 8, kWanted = 10, kMaskGrad = 3 };
  if (lz_wants_result(call, kWanted, kMaskGrad))
    return lz_fail(call, "the fused operator gives a mask no gradient");
  lz_draw draw = {0};
  if (has_dropout(call, kAt.dropout)) {
    draw.seed = lz_bitcast(lz_arg_as(call, kSeed, LZ_I64), LZ_U64);
    draw.offset = lz_bitcast(lz_arg_as(call, kOffset, LZ_I64), LZ_U64);
  }
  lz_set_result(call, kMaskGrad, NULL);
  for (int i = 0; i < 3; i++) lz_set_result_order(call, i, LZ_SHAPE(0, 2, 1, 3));
  lz_shape query = lz_arg_shape(call, kAt.query);
  lz_value padded = lz_arg_wide(call, kAt.output + 1);
  if (query.rank != 4 || lz_rank(padded) != 3)
    return lz_fail(call, "needs a query of 4 dimensions and a log-sum-exp of 3");
  return backward(call, &kAt, lz_slice_along(padded, 2, 0, query.dims[2]), draw.seed ? &draw : NULL);
}

// clang-format off
LZ_OP_FAMILY(attention,
  {"_scaled_dot_product_flash_attention_for_cpu", "default", attention, LZ_KIND_FLOAT},
  {"_scaled_dot_product_flash_attention_for_cpu_backward", "default", attention_backward, LZ_KIND_FLOAT},
  {"_scaled_dot_product_efficient_attention", "default", efficient_attention, LZ_KIND_FLOAT},
  {"_scaled_dot_product_efficient_attention_backward", "default", efficient_attention_backward, LZ_KIND_FLOAT})
