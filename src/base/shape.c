#include "base/shape.h"

#include <inttypes.h>
#include <stdio.h>

static const lz_shape kTooManyDims = {.rank = -1};

lz_shape lz_axes_list(lz_axes axes) {
  lz_shape list = {0};
  for (int i = 0; i < LZ_MAX_RANK; i++) {
    if (lz_axes_has(axes, i)) list.dims[list.rank++] = i;
  }
  return list;
}

lz_shape lz_shape_insert(lz_shape shape, int at, int64_t size) {
  if (shape.rank < 0 || shape.rank == LZ_MAX_RANK) return kTooManyDims;
  for (int i = shape.rank++; i > at; i--) shape.dims[i] = shape.dims[i - 1];
  shape.dims[at] = size;
  return shape;
}

lz_shape lz_shape_join(lz_shape first, lz_shape second) {
  if (first.rank < 0 || second.rank < 0 || first.rank + second.rank > LZ_MAX_RANK) return kTooManyDims;
  for (int i = 0; i < second.rank; i++) first.dims[first.rank++] = second.dims[i];
  return first;
}

lz_shape lz_shape_pick(lz_shape shape, lz_axes axes) {
  lz_shape picked = {0};
  for (int i = 0; i < shape.rank; i++) {
    if (lz_axes_has(axes, i)) picked.dims[picked.rank++] = shape.dims[i];
  }
  return picked;
}

lz_shape lz_shape_collapse(lz_shape shape, lz_axes axes) {
  for (int i = 0; i < shape.rank; i++) {
    if (lz_axes_has(axes, i)) shape.dims[i] = 1;
  }
  return shape;
}

bool lz_shape_broadcast(lz_shape *shape, const int64_t *dims, int rank) {
  int added = rank - shape->rank;
  if (added > 0) {
    for (int i = rank - 1; i >= 0; i--) shape->dims[i] = i < added ? 1 : shape->dims[i - added];
    shape->rank = rank;
  }
  int64_t *aligned = shape->dims + (shape->rank - rank);
  for (int i = 0; i < rank; i++) {
    if (aligned[i] == 1) aligned[i] = dims[i];
    if (aligned[i] != dims[i] && dims[i] != 1) return false;
  }
  return true;
}

lz_shape_text lz_shape_format(lz_shape shape) {
  lz_shape_text shown = {"["};
  size_t length = 1;
  for (int i = 0; i < shape.rank; i++) {
    length += (size_t)snprintf(shown.text + length, sizeof(shown.text) - length, "%s%" PRId64, i ? ", " : "",
                               shape.dims[i]);
  }
  shown.text[length] = ']';
  return shown;
}
