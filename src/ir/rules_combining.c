// Shape rules of reductions, products and the other primitives that combine elements.

#include "ir/rules.h"

void lz_reduce_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_reduce_attrs)));
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0];
  LZ_REQUIRE(node, lz_can_combine(attrs->combiner, x) && attrs->axes >> lz_rank(x) == 0);
  lz_node_set_type(node, lz_dtype_of(x), lz_shape_pick(lz_shape_of(x), ~(lz_axes)attrs->axes));
}

void lz_sum_halves_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(int64_t)));
  lz_value x = node->operands[0];
  LZ_REQUIRE(node, lz_dtype_of(x) == LZ_U64 && node->attrs[0] >> lz_rank(x) == 0);
  lz_node_set_type(node, LZ_U64, lz_shape_pick(lz_shape_of(x), ~(lz_axes)node->attrs[0]));
}

void lz_arg_reduce_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_reduce_attrs)));
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0];
  lz_shape reduced = lz_shape_pick(lz_shape_of(x), (lz_axes)attrs->axes);
  LZ_REQUIRE(node, attrs->combiner == LZ_MAX || attrs->combiner == LZ_MIN);
  LZ_REQUIRE(node, attrs->axes >> lz_rank(x) == 0 && reduced.rank == 1 && reduced.dims[0] > 0);
  lz_shape shape = lz_shape_pick(lz_shape_of(x), ~(lz_axes)attrs->axes);
  lz_node_set_types(node, (lz_type[]){lz_type_make(lz_dtype_of(x), shape), lz_type_make(LZ_I64, shape)}, 2);
}

void lz_reduce_window_rule(lz_node *node) {
  LZ_REQUIRE(node, node->operand_count == 1);
  lz_value x = node->operands[0];
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(int64_t) + (size_t)lz_rank(x) * sizeof(lz_slide)));
  LZ_REQUIRE(node, lz_can_combine(node->attrs[0], x));
  const lz_slide *slides = (const lz_slide *)(node->attrs + 1);
  lz_shape shape = lz_shape_of(x);
  for (int i = 0; i < shape.rank; i++) {
    LZ_REQUIRE(node, lz_slide_is_valid(slides[i]));
    shape.dims[i] = lz_slide_count(slides[i], shape.dims[i]);
  }
  lz_node_set_type(node, lz_dtype_of(x), shape);
}

void lz_sort_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(int64_t)));
  lz_value keys = node->operands[0], payload = node->operands[1];
  LZ_REQUIRE(node, node->attrs[0] >= 0 && node->attrs[0] < lz_rank(keys) &&
                       lz_has_shape(payload, lz_shape_of(keys)));
  lz_node_set_types(node, (lz_type[]){*keys->type, *payload->type}, 2);
}

static bool are_matrices_of_one_batch(lz_value a, lz_value b) {
  if (lz_rank(a) < 2 || lz_rank(a) != lz_rank(b) || lz_dtype_of(a) != lz_dtype_of(b)) return false;
  for (int i = 0; i < lz_rank(a) - 2; i++) {
    if (lz_dim(a, i) != lz_dim(b, i)) return false;
  }
  return true;
}

void lz_matmul_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, node->attr_count ? sizeof(int64_t) : 0));
  lz_value a = node->operands[0], b = node->operands[1];
  LZ_REQUIRE(node, are_matrices_of_one_batch(a, b) && lz_dim(a, -1) == lz_dim(b, -2));
  lz_shape shape = lz_shape_of(a);
  shape.dims[shape.rank - 1] = lz_dim(b, -1);
  lz_node_set_type(node, lz_dtype_of(a), shape);
}

void lz_general_conv_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_general_conv_attrs)) && lz_node_has_one_dtype(node));
  const lz_general_conv_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0], weight = node->operands[1];
  lz_shape shape = lz_shape_of(x);
  int64_t features = attrs->feature_groups, batches = attrs->batch_groups;
  LZ_REQUIRE(node, shape.rank >= 3 && shape.rank <= 2 + LZ_MAX_SPATIAL && lz_rank(weight) == shape.rank);
  LZ_REQUIRE(node, features >= 1 && batches >= 1 && (features == 1 || batches == 1));
  LZ_REQUIRE(node, lz_dim(x, 1) == lz_dim(weight, 1) * features && lz_dim(x, 0) % batches == 0);
  LZ_REQUIRE(node, lz_dim(weight, 0) % (features * batches) == 0);
  shape.dims[0] /= batches;
  shape.dims[1] = lz_dim(weight, 0);
  for (int i = 2; i < shape.rank; i++) {
    lz_slide slide = attrs->slides[i - 2];
    int64_t spread = attrs->input_dilation[i - 2], length = shape.dims[i];
    if (slide.pad_high < 0 && spread == 1 && length > -slide.pad_high) {
      length += slide.pad_high;
      slide.pad_high = 0;
    }
    LZ_REQUIRE(node, lz_slide_is_valid(slide) && slide.size == lz_dim(weight, i) && spread >= 1);
    shape.dims[i] = lz_slide_count(slide, length ? (length - 1) * spread + 1 : 0);
  }
  lz_node_set_type(node, lz_dtype_of(x), shape);
}

void lz_random_bits_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0) && lz_dtype_of(node->operands[0]) == LZ_U64);
  LZ_REQUIRE(node, lz_has_shape(node->operands[0], LZ_SHAPE(3)));
  LZ_REQUIRE(node, lz_dtype_of(node->results) == LZ_U32 || lz_dtype_of(node->results) == LZ_U64);
}

void lz_fft_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, sizeof(lz_fft_attrs)));
  const lz_fft_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0];
  LZ_REQUIRE(node, attrs->rank >= 1 && attrs->rank <= lz_min64(3, lz_rank(x)) && lz_count(x) > 0);
  LZ_REQUIRE(node, attrs->kind >= LZ_FFT_FORWARD && attrs->kind <= LZ_FFT_TO_REAL);
  lz_value signal = attrs->kind == LZ_FFT_TO_REAL ? node->results : x;
  lz_value spectrum = attrs->kind == LZ_FFT_TO_REAL ? x : node->results;
  lz_type expected = *spectrum->type;
  LZ_REQUIRE(node, lz_is(spectrum, LZ_KIND_COMPLEX) && lz_count(signal) > 0 && expected.shape.rank > 0);
  if (attrs->kind == LZ_FFT_FROM_REAL || attrs->kind == LZ_FFT_TO_REAL) {
    LZ_REQUIRE(node, lz_dim(spectrum, -1) == lz_dim(signal, -1) / 2 + 1);
    expected.dtype = lz_dtype_real(expected.dtype);
    expected.shape.dims[expected.shape.rank - 1] = lz_dim(signal, -1);
  }
  LZ_REQUIRE(node, lz_type_equal(signal->type, &expected));
}

void lz_cholesky_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 1, 0));
  lz_value a = node->operands[0];
  LZ_REQUIRE(node, lz_rank(a) >= 2 && lz_dim(a, -1) == lz_dim(a, -2));
  lz_node_share_type(node, a->type);
}

void lz_triangular_solve_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 2, sizeof(lz_solve_attrs)));
  const lz_solve_attrs *attrs = lz_node_attrs(node);
  lz_value a = node->operands[0], b = node->operands[1];
  LZ_REQUIRE(node, are_matrices_of_one_batch(a, b) && lz_dim(a, -1) == lz_dim(a, -2));
  LZ_REQUIRE(node, lz_dim(a, -1) == lz_dim(b, attrs->left ? -2 : -1));
  lz_node_share_type(node, b->type);
}

void lz_kernel_rule(lz_node *node) { LZ_REQUIRE(node, node->attr_count > 0); }

void lz_cudnn_attention_rule(lz_node *node) {
  LZ_REQUIRE(node, (size_t)node->attr_count * sizeof(int64_t) == sizeof(lz_cudnn_attention_attrs));
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
  LZ_REQUIRE(node,
             node->operand_count == (attrs->is_backward ? 6 : 3) + attrs->has_bias + 2 * attrs->has_lengths);
  LZ_REQUIRE(node, node->result_count == (attrs->is_backward ? 3 : 2));
  for (int i = 0; i < 3; i++) LZ_REQUIRE(node, lz_rank(node->operands[i]) == 4);
}
