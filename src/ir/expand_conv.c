// Convolution and its gradients as StableHLO convolutions. None has negative padding, with which XLA's CPU
// backend has crashed and given wrong values.
#include "ir/expand.h"

static int64_t at_least_zero(int64_t value) { return value > 0 ? value : 0; }

// Whether the result is empty, or sums nothing.
static bool is_trivial(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_type *type = node->results[0].type;
  if (type->count > 0 && lz_count(operands[0]) > 0 && lz_count(operands[1]) > 0) return false;
  out_results[0] = lz_zeros(lz_graph_of(operands[0]), type->dtype, type->shape);
  return true;
}

void lz_expand_conv(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  if (is_trivial(node, operands, out_results)) return;
  const lz_conv_attrs *conv = lz_node_attrs(node);
  lz_value x = operands[0], weight = operands[1];
  lz_general_conv_attrs general = {.feature_groups = conv->groups, .batch_groups = 1};
  for (int i = 0; i < lz_rank(x) - 2; i++) {
    general.input_dilation[i] = 1;
    general.slides[i] = (lz_slide){lz_dim(weight, 2 + i), conv->stride[i], conv->dilation[i],
                                   conv->padding[i], conv->padding[i]};
  }
  out_results[0] = lz_general_conv(x, weight, &general);
}

// [out, in / groups, ...] to [in, out / groups, ...].
static lz_value swap_channels(lz_value weight, int64_t groups) {
  if (groups == 1) return lz_swap_dims(weight, 0, 1);
  lz_shape swapped = lz_shape_of(weight), grouped = lz_shape_insert(swapped, 0, groups);
  grouped.dims[1] /= groups;
  swapped.dims[0] = groups * grouped.dims[2];
  swapped.dims[1] = grouped.dims[1];
  return lz_reshape(lz_swap_dims(lz_reshape(weight, grouped), 1, 2), swapped);
}

// The mirrored weights slide over the gradient, whose elements are spread out by the stride.
void lz_expand_conv_grad_input(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  if (is_trivial(node, operands, out_results)) return;
  const lz_conv_attrs *conv = lz_node_attrs(node);
  lz_value grad = operands[0], weight = operands[1];
  lz_shape shape = node->results[0].type->shape;
  lz_general_conv_attrs general = {.feature_groups = conv->groups, .batch_groups = 1};
  lz_bounds kept[2 + LZ_MAX_SPATIAL] = {{0, shape.dims[0], 1}, {0, shape.dims[1], 1}};
  bool crops = false;
  for (int i = 0; i < shape.rank - 2; i++) {
    int64_t size = lz_dim(weight, 2 + i), length = shape.dims[2 + i];
    int64_t low = (size - 1) * conv->dilation[i] - conv->padding[i];
    int64_t high = length + conv->padding[i] - ((lz_dim(grad, 2 + i) - 1) * conv->stride[i] + 1);
    general.input_dilation[i] = conv->stride[i];
    general.slides[i] = (lz_slide){size, 1, conv->dilation[i], at_least_zero(low), at_least_zero(high)};
    kept[2 + i] = (lz_bounds){at_least_zero(-low), length, 1};
    crops |= low < 0 || high < 0;
  }
  lz_value mirrored = lz_reverse(swap_channels(weight, conv->groups), lz_axes_range(2, shape.rank));
  lz_value result = lz_general_conv(grad, mirrored, &general);
  out_results[0] = crops ? lz_slice(result, kept, NULL) : result;
}

// The gradient slides over the input, with the batch as the channels, and stride and dilation exchanged.
void lz_expand_conv_grad_weight(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  if (is_trivial(node, operands, out_results)) return;
  const lz_conv_attrs *conv = lz_node_attrs(node);
  lz_value x = operands[0], grad = operands[1];
  lz_shape shape = node->results[0].type->shape;
  lz_general_conv_attrs general = {.feature_groups = 1, .batch_groups = conv->groups};
  for (int i = 0; i < shape.rank - 2; i++) {
    int64_t size = lz_dim(grad, 2 + i), low = conv->padding[i];
    int64_t reach = (size - 1) * conv->stride[i] + (shape.dims[2 + i] - 1) * conv->dilation[i] + 1;
    int64_t read = reach - low;  // How far into the input the forward pass went.
    if (read <= 0) {
      out_results[0] = lz_zeros(lz_graph_of(x), lz_dtype_of(x), shape);
      return;
    }
    if (read < lz_dim(x, 2 + i)) x = lz_slice_along(x, 2 + i, 0, read);
    general.input_dilation[i] = 1;
    general.slides[i] = (lz_slide){size, conv->dilation[i], conv->stride[i], low, read - lz_dim(x, 2 + i)};
  }
  lz_value swapped = lz_general_conv(lz_swap_dims(x, 0, 1), lz_swap_dims(grad, 0, 1), &general);
  out_results[0] = lz_swap_dims(swapped, 0, 1);
}
