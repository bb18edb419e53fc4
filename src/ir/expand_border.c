// Padding with a mirror image or the edge, one dimension at a time.
#include "ir/expand.h"
#include "ir/layers.h"

// The `width` elements that go before `x`, or after it.
static lz_value border(lz_value x, int dim, int64_t width, bool after, bool reflects) {
  int64_t last = lz_dim(x, dim) - 1;
  if (reflects) return lz_reverse(lz_slice_along(x, dim, after ? last - width : 1, width), lz_axis(dim));
  lz_shape shape = lz_shape_of(x);
  shape.dims[dim] = width;
  return lz_broadcast(lz_slice_along(x, dim, after ? last : 0, 1), shape);
}

void lz_expand_border(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_border_attrs *attrs = lz_node_attrs(node);
  lz_value x = operands[0];
  for (int dim = 2; dim < lz_rank(x); dim++) {
    int64_t low = attrs->low[dim - 2], high = attrs->high[dim - 2];
    lz_value parts[3];
    int count = 0;
    if (low > 0) parts[count++] = border(x, dim, low, false, attrs->reflects);
    parts[count++] = x;
    if (high > 0) parts[count++] = border(x, dim, high, true, attrs->reflects);
    x = lz_slice_along(lz_concat(parts, count, dim), dim, lz_max64(-low, 0), lz_dim(node->results, dim));
  }
  *out_results = x;
}

static lz_value with_zeros(lz_value x, int dim, int64_t low, int64_t high) {
  lz_padding padding[LZ_MAX_RANK] = {0};
  padding[dim] = (lz_padding){low, high};
  return lz_pad(x, lz_const_like(x, 0), padding);
}

// The gradient of `border`, for an `x` with `length` elements along `dim`.
static lz_value border_grad(lz_value grad, int dim, int64_t length, bool after, bool reflects) {
  const lz_axes axis = lz_axis(dim);
  grad = reflects ? lz_reverse(grad, axis) : lz_keep_dims(lz_sum(grad, axis), lz_shape_of(grad), axis);
  int64_t near = reflects ? 1 : 0, far = length - lz_dim(grad, dim) - near;
  return with_zeros(grad, dim, after ? far : near, after ? near : far);
}

void lz_expand_border_grad(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_border_attrs *attrs = lz_node_attrs(node);
  lz_value grad = operands[0];
  for (int dim = 2; dim < lz_rank(grad); dim++) {
    int64_t low = attrs->low[dim - 2], high = attrs->high[dim - 2];
    int64_t length = lz_dim(node->results, dim), start = lz_max64(low, 0);
    lz_value whole = with_zeros(grad, dim, start - low, lz_max64(-high, 0));
    grad = lz_slice_along(whole, dim, start, length);
    for (int after = 0; after < 2; after++) {
      if ((after ? high : low) <= 0) continue;
      lz_value part = lz_slice_along(whole, dim, after ? start + length : 0, after ? high : low);
      grad = lz_add(grad, border_grad(part, dim, length, after, attrs->reflects));
    }
  }
  *out_results = grad;
}
