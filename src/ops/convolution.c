// Convolutions, plain and transposed. A transposed one is the input gradient of a plain one.
#include <inttypes.h>

#include "ir/composite.h"
#include "ops/layer.h"

typedef struct geometry {
  lz_conv_attrs attrs;
  bool transposed;
  lz_shape output;
} geometry;

static bool channels_fit(lz_call *call, const geometry *conv, lz_shape x, lz_shape weight) {
  int64_t groups = conv->attrs.groups;
  if (groups < 1 || weight.dims[0] < groups || weight.dims[0] % groups != 0) {
    lz_fail(call, "cannot split weight %s into %" PRId64 " groups", LZ_SHOW(weight), groups);
    return false;
  }
  int64_t expected = conv->transposed ? weight.dims[0] : weight.dims[1] * groups;
  if (x.dims[1] != expected) {
    lz_fail(call, "weight %s with groups=%" PRId64 " takes %" PRId64 " channels, but input %s has %" PRId64,
            LZ_SHOW(weight), groups, expected, LZ_SHOW(x), x.dims[1]);
  }
  return !lz_failed(call);
}

// Arguments `input` and `input + 1` are the input and the weight. After one more come stride, padding,
// dilation, transposed, output_padding and groups.
static geometry geometry_of(lz_call *call, int input) {
  lz_shape x = lz_arg_shape(call, input), weight = lz_arg_shape(call, input + 1);
  geometry conv = {{lz_arg_int(call, input + 8)}, lz_arg_bool(call, input + 6), x};
  int rank = weight.rank - 2;
  if (rank < 1 || rank > LZ_MAX_SPATIAL || x.rank != weight.rank) {
    lz_fail(call, "input %s and weight %s need the same 3, 4 or 5 dimensions", LZ_SHOW(x), LZ_SHOW(weight));
    return conv;
  }
  lz_shape stride = lz_arg_spatial(call, input + 3, rank, 1, "stride");
  lz_shape padding = lz_arg_spatial(call, input + 4, rank, 0, "padding");
  lz_shape dilation = lz_arg_spatial(call, input + 5, rank, 1, "dilation");
  lz_shape extra =
      conv.transposed ? lz_arg_spatial(call, input + 7, rank, 0, "output_padding") : (lz_shape){0};
  if (!channels_fit(call, &conv, x, weight)) return conv;
  if (lz_shape_count(weight) == 0 || lz_shape_count(lz_shape_collapse(x, lz_axis(0))) == 0) {
    lz_decline(call, "an empty weight or image");
  }
  conv.output.dims[1] = conv.transposed ? weight.dims[1] * conv.attrs.groups : weight.dims[0];
  for (int i = 0; i < rank; i++) {
    conv.attrs.stride[i] = stride.dims[i];
    conv.attrs.padding[i] = padding.dims[i];
    conv.attrs.dilation[i] = dilation.dims[i];
    int64_t kernel = weight.dims[2 + i], length = x.dims[2 + i];
    int64_t span = (length - 1) * stride.dims[i] + (kernel - 1) * dilation.dims[i] + 1;
    lz_slide slide = {kernel, stride.dims[i], dilation.dims[i], padding.dims[i], padding.dims[i]};
    conv.output.dims[2 + i] =
        conv.transposed ? span - 2 * padding.dims[i] + extra.dims[i] : lz_slide_count(slide, length);
    if (extra.dims[i] >= stride.dims[i] && extra.dims[i] >= dilation.dims[i]) {
      lz_fail(call, "output_padding %s must be less than stride %s or dilation %s", LZ_SHOW(extra),
              LZ_SHOW(stride), LZ_SHOW(dilation));
    } else if (conv.transposed && conv.output.dims[2 + i] == 0) {
      lz_decline(call, "an empty output");
    } else if (conv.output.dims[2 + i] < 1) {
      lz_fail(call, "input %s is too small for weight %s with padding %s and dilation %s", LZ_SHOW(x),
              LZ_SHOW(weight), LZ_SHOW(padding), LZ_SHOW(dilation));
    }
  }
  lz_require_same_dtype(call, LZ_ARG(input) | LZ_ARG(input + 1));
  return conv;
}

// Results are channels-last if the input or the weight is.
static void set_layout(lz_call *call, int result, int input) {
  if (!lz_keep_channels_last(call, result, input)) lz_keep_channels_last(call, result, input + 1);
}

static lz_value convolution(lz_call *call) {
  geometry conv = geometry_of(call, 0);
  if (lz_failed(call)) return NULL;
  lz_value x = lz_arg_value(call, 0), weight = lz_arg_value(call, 1);
  lz_value y = conv.transposed ? lz_conv_grad_input(x, weight, conv.output, &conv.attrs)
                               : lz_conv(x, weight, &conv.attrs);
  set_layout(call, 0, 0);
  if (lz_arg_is_none(call, 2)) return y;
  lz_require_shape(call, 2, LZ_SHAPE(conv.output.dims[1]), "a bias");
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(2));
  return lz_add(y, lz_per_channel(lz_arg_value(call, 2), y));
}

static lz_value input_grad(lz_call *call, const geometry *conv, lz_value grad) {
  lz_value weight = lz_arg_value(call, 2);
  lz_shape shape = lz_arg_shape(call, 1);
  if (!conv->transposed) return lz_conv_grad_input(grad, weight, shape, &conv->attrs);
  lz_value result = lz_conv(grad, weight, &conv->attrs);
  // An output padding of a stride or more makes room for windows that no input element stands for.
  for (int i = 2; i < shape.rank; i++) {
    if (lz_dim(result, i) > shape.dims[i]) result = lz_slice_along(result, i, 0, shape.dims[i]);
  }
  return result;
}

static lz_value weight_grad(lz_call *call, const geometry *conv, lz_value grad) {
  lz_value x = lz_arg_value(call, 1);
  lz_shape shape = lz_arg_shape(call, 2);
  return conv->transposed ? lz_conv_grad_weight(grad, x, shape, &conv->attrs)
                          : lz_conv_grad_weight(x, grad, shape, &conv->attrs);
}

static lz_value convolution_backward(lz_call *call) {
  enum { kMask = 10 };
  geometry conv = geometry_of(call, 1);
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  if (!lz_require_shape(call, 0, conv.output, "a gradient")) return NULL;
  lz_value grad = lz_arg_value(call, 0);
  lz_value x_grad = lz_wants_result(call, kMask, 0) ? input_grad(call, &conv, grad) : NULL;
  lz_set_result(call, 1, lz_wants_result(call, kMask, 1) ? weight_grad(call, &conv, grad) : NULL);
  lz_set_result(
      call, 2,
      lz_wants_result(call, kMask, 2) ? lz_narrow(call, lz_sum_per_channel(lz_arg_wide(call, 0))) : NULL);
  set_layout(call, 0, 1);
  set_layout(call, 1, 1);
  return x_grad;
}

LZ_OP_FAMILY(convolution,  //
             {"convolution", "default", convolution, LZ_KIND_FLOAT},
             {"convolution_backward", "default", convolution_backward, LZ_KIND_FLOAT})
