// Scaled dot-product attention, on [batch, heads, length, width]. The adapter routes PyTorch's public
// function to the CPU's fused operator, whose derivative keeps the backward pass whole too.
#include <math.h>

#include "ir/composite.h"
#include "ops/layer.h"

typedef struct attention_args {
  lz_value q, k, v, scale, bias;
  lz_attention_attrs attrs;
} attention_args;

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

static lz_value mask_arg(lz_call *call, int index, lz_shape scores) {
  lz_value mask = lz_arg_wide(call, index);
  lz_shape shape = lz_shape_of(mask), joint = shape;
  if (!lz_dtype_is(lz_arg_dtype(lz_arg_at(call, index)), LZ_KIND_FLOAT)) {
    return lz_fail(call, "the mask must be of a floating type");
  }
  if (!lz_shape_broadcast(&joint, scores.dims, scores.rank) || !lz_shape_equal(&joint, &scores)) {
    return lz_fail(call, "mask %s does not broadcast to scores %s", LZ_SHOW(shape), LZ_SHOW(scores));
  }
  while (shape.rank < scores.rank) shape = lz_shape_insert(shape, 0, 1);
  return lz_reshape(mask, shape);
}

// Query, key and value start at argument `first`; dropout_p, is_causal, attn_mask and scale at `options`.
static attention_args args_at(lz_call *call, int first, int options) {
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 1) | LZ_ARG(first + 2));
  lz_shape q = lz_arg_shape(call, first), k = lz_arg_shape(call, first + 1),
           v = lz_arg_shape(call, first + 2);
  if (!shapes_fit(q, k, v)) {
    lz_fail(call, "query %s, key %s and value %s do not fit together", LZ_SHOW(q), LZ_SHOW(k), LZ_SHOW(v));
  }
  if (!lz_arg_equals(call, options, 0)) lz_fail(call, "the fused operator has no dropout");
  if (lz_failed(call)) return (attention_args){0};
  attention_args args = {.q = lz_arg_wide(call, first),
                         .k = repeat_heads(lz_arg_wide(call, first + 1), q.dims[1]),
                         .v = repeat_heads(lz_arg_wide(call, first + 2), q.dims[1]),
                         .attrs = {lz_arg_bool(call, options + 1), lz_arg_dtype(lz_arg_at(call, first))}};
  if (!lz_arg_is_none(call, options + 2)) {
    args.bias = mask_arg(call, options + 2, LZ_SHAPE(q.dims[0], q.dims[1], q.dims[2], k.dims[2]));
    if (lz_arg_dtype(lz_arg_at(call, options + 2)) != args.attrs.given_dtype)
      args.attrs.given_dtype = lz_dtype_of(args.q);
  }
  args.scale = lz_arg_is_none(call, options + 3) ? lz_const_like(args.q, 1 / sqrt((double)q.dims[3]))
                                                 : lz_arg_wide(call, options + 3);
  return args;
}

static lz_value attention(lz_call *call) {
  attention_args args = args_at(call, 0, 3);
  if (lz_failed(call)) return NULL;
  lz_value output = lz_attention(args.q, args.k, args.v, args.scale, args.bias, args.attrs);
  lz_set_result(call, 1, output + 1);
  lz_set_result_layout(call, 0, lz_arg_at(call, 0));
  lz_set_result_order(call, 1, LZ_SHAPE(0, 2, 1));
  return output;
}

static lz_value attention_backward(lz_call *call) {
  attention_args args = args_at(call, 1, 6);
  if (lz_failed(call)) return NULL;
  lz_value grads = lz_attention_grad(lz_arg_wide(call, 0), lz_arg_wide(call, 4), lz_arg_wide(call, 5), args.q,
                                     args.k, args.v, args.scale, args.bias, args.attrs);
  for (int i = 1; i < 3; i++) {
    lz_set_result(call, i, lz_narrow(call, sum_repeated_heads(grads + i, lz_arg_shape(call, 1 + i).dims[1])));
  }
  for (int i = 0; i < 3; i++) lz_set_result_layout(call, i, lz_arg_at(call, 1 + i));
  return grads;
}

LZ_OP_FAMILY(attention,  //
             {"_scaled_dot_product_flash_attention_for_cpu", "default", attention, LZ_KIND_FLOAT},
             {"_scaled_dot_product_flash_attention_for_cpu_backward", "default", attention_backward,
              LZ_KIND_FLOAT})
