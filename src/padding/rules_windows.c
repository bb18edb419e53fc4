// Padded forms of convolution and pooling. A window that passes an image's true end must find there what it
// would have found beyond the image.
#include "ir/composite.h"
#include "padding/rules.h"

enum { kChannelDim = 1, kFirstSpatialDim = 2 };

static const lz_axes kSpatial = ~(lz_axes)3;

static void resize(lz_padded *x, int dim, int64_t capacity) {
  lz_padded_refit(x, dim, lz_extent_packed(x->extents[dim], capacity));
}

// The capacity of a gradient's result, which is the forward node's input.
static int64_t input_capacity(lz_padding_call *call, int dim, lz_slide slide) {
  const lz_extent *output = call->in->extents[dim];
  const lz_symbol_use *use = lz_use_of_dim(call->symbols, call->node->results, dim);
  if (use->extent || !use->varies || lz_extent_is_fixed(output)) return lz_result_extent(call, dim)->capacity;
  const int64_t strides = (lz_dim(call->node->results, dim) + slide.stride - 1) / slide.stride;
  return (strides + output->capacity - output->size) * slide.stride;
}

// Gives a gradient a place for each window of an input of that extent.
static void fit_to_input(lz_padded *grad, int dim, lz_slide slide, const lz_extent *input) {
  if (!lz_extent_is_fixed(input) || !lz_extent_is_fixed(grad->extents[dim]))
    resize(grad, dim, lz_slide_count(slide, input->capacity));
}

// ---- Convolution. Its channels and its kernel stay exact. ----

static lz_slide conv_slide(const lz_padding_call *call, lz_value weight, int dim) {
  const lz_conv_attrs *attrs = lz_node_attrs(call->node);
  const int i = dim - kFirstSpatialDim;
  return (lz_slide){lz_dim(weight, dim), attrs->stride[i], attrs->dilation[i], attrs->padding[i],
                    attrs->padding[i]};
}

static void need_exact_weight(lz_padding_call *call) {
  lz_need_exact(call, &call->in[0], lz_axis(kChannelDim));
  lz_need_exact(call, &call->in[1], LZ_ALL_AXES);
  lz_give_exact(call, 0, lz_axis(kChannelDim));
}

void lz_conv_padded(lz_padding_call *call) {
  lz_padded *x = call->in;
  need_exact_weight(call);
  lz_padded_pack(x, kSpatial);
  lz_padded_fill(x, kSpatial, LZ_ZERO);
  lz_emit(call, NULL, NULL);
  for (int dim = kFirstSpatialDim; dim < lz_rank(call->out->value); dim++)
    lz_give_extent(call, dim, lz_dim(call->out->value, dim));
}

void lz_conv_grad_input_padded(lz_padding_call *call) {
  lz_padded *grad = call->in;
  need_exact_weight(call);
  for (int dim = kFirstSpatialDim; dim < lz_rank(grad->value); dim++) {
    const lz_slide slide = conv_slide(call, call->node->operands[1], dim);
    fit_to_input(grad, dim, slide, lz_give_extent(call, dim, input_capacity(call, dim, slide)));
  }
  lz_padded_fill(grad, kSpatial, LZ_ZERO);
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, NULL, &shape);
}

// With a stride, the true windows may stop short of an image's end. What lies beyond them counts as padding,
// since a later window would multiply an infinity there by its zero.
static void drop_unread(lz_padded *x, int dim, lz_slide slide, const lz_extent *windows) {
  const lz_extent *own = x->extents[dim];
  if (slide.stride == 1 || lz_extent_is_fixed(own)) return;
  lz_value count = lz_extent_length(windows);
  const int64_t first_end = (slide.size - 1) * slide.dilation + 1 - slide.pad_low;
  lz_value end = lz_add(lz_mul(count, lz_const_like(count, (double)slide.stride)),
                        lz_const_like(count, (double)(first_end - slide.stride)));
  x->extents[dim] = lz_extent_create(own->size, own->capacity, lz_min(end, lz_extent_length(own)));
}

void lz_conv_grad_weight_padded(lz_padding_call *call) {
  lz_padded *x = call->in, *grad = call->in + 1;
  lz_give_exact(call, 0, LZ_ALL_AXES);
  lz_padded_pack(x, kSpatial);
  for (int dim = kFirstSpatialDim; dim < lz_rank(x->value); dim++) {
    const lz_slide slide = conv_slide(call, call->node->results, dim);
    fit_to_input(grad, dim, slide, x->extents[dim]);
    drop_unread(x, dim, slide, grad->extents[dim]);
  }
  for (int i = 0; i < 2; i++) {
    lz_need_exact(call, &call->in[i], lz_axis(kChannelDim));
    lz_padded_fill(&call->in[i], LZ_ALL_AXES, LZ_ZERO);
  }
  lz_emit(call, NULL, NULL);
}

// ---- Pooling ----

static bool spans(lz_slide slide, int64_t length) {
  return slide.size == length && slide.dilation == 1 && slide.pad_low == 0 && slide.pad_high == 0;
}

// Fits a slide to a dimension of `input`, which is padded to `capacity`. Returns the capacity that it needs.
static int64_t fit_slide(lz_padding_call *call, lz_value input, int dim, int64_t capacity,
                         lz_pool_attrs *attrs) {
  const lz_slide *given = &((const lz_pool_attrs *)lz_node_attrs(call->node))->slides[dim - kFirstSpatialDim];
  lz_slide *slide = &attrs->slides[dim - kFirstSpatialDim];
  if (lz_word_varies(call, &given->size) && spans(*given, lz_dim(input, dim))) {  // Global pooling.
    slide->size = slide->stride = capacity;
    return capacity;
  }
  call->keeps_window |= lz_word_varies(call, &given->size) || lz_word_varies(call, &given->stride) ||
                        lz_word_varies(call, &given->dilation) || lz_word_varies(call, &given->pad_low);
  if (!lz_use_of_dim(call->symbols, input, dim)->varies ||
      (given->pad_high == given->pad_low && !lz_word_varies(call, &given->pad_high)))
    return capacity;
  // Ceiling mode's overhang depends on the size, so the input gets room for any.
  slide->pad_high = given->pad_low;
  return capacity + lz_max64(given->stride - 1, given->pad_high - given->pad_low);
}

// A maximum's position counts the true elements of its plane.
static lz_value translate(lz_value x, lz_extent *const *extents,
                          lz_value (*map)(const lz_extent *, lz_value)) {
  const lz_extent *plane =
      lz_extent_join(lz_graph_of(x), extents + kFirstSpatialDim, lz_rank(x) - kFirstSpatialDim);
  return lz_extent_is_packed(plane) ? x : lz_convert(map(plane, lz_convert(x, LZ_I32)), LZ_I64);
}

void lz_pool_padded(lz_padding_call *call) {
  lz_pool_attrs attrs = *(const lz_pool_attrs *)lz_node_attrs(call->node);
  lz_padded *x = call->in;
  const bool is_max = call->node->prim == LZ_MAX_POOL;
  for (int dim = kFirstSpatialDim; dim < lz_rank(x->value); dim++)
    resize(x, dim, fit_slide(call, call->node->operands[0], dim, x->extents[dim]->capacity, &attrs));
  lz_padded_fill(x, kSpatial, lz_identity_of(is_max ? LZ_MAX : LZ_ADD, lz_dtype_of(x->value)));
  lz_emit(call, &attrs, NULL);
  if (call->graph->error) return;
  for (int dim = kFirstSpatialDim; dim < lz_rank(x->value); dim++)
    lz_give_extent(call, dim, lz_dim(call->out->value, dim));
  if (is_max) call->out[1].value = translate(call->out[1].value, x->extents, lz_extent_position_of);
}

void lz_pool_grad_padded(lz_padding_call *call) {
  lz_pool_attrs attrs = *(const lz_pool_attrs *)lz_node_attrs(call->node);
  for (int dim = kFirstSpatialDim; dim < lz_rank(call->node->results); dim++) {
    const lz_slide *slide = &attrs.slides[dim - kFirstSpatialDim];
    const int64_t capacity = input_capacity(call, dim, *slide);
    const lz_extent *input =
        lz_give_extent(call, dim, fit_slide(call, call->node->results, dim, capacity, &attrs));
    for (int i = 0; i < call->node->operand_count; i++) fit_to_input(&call->in[i], dim, *slide, input);
  }
  lz_padded_fill(call->in, kSpatial, LZ_ZERO);
  if (call->node->prim == LZ_MAX_POOL_GRAD && !call->graph->error) {
    lz_padded *positions = &call->in[1];
    positions->value = translate(positions->value, call->out->extents, lz_extent_place_of);
    lz_padded_fill(positions, LZ_ALL_AXES, LZ_ZERO);
  }
  const lz_shape shape = lz_result_shape(call);
  lz_emit(call, &attrs, &shape);
}
