#include "tensor/frame.h"

#include <stdlib.h>

#include "tensor/layout.h"

// How many elements lie between two steps of the dimension outside `dim`. A dimension of size 1 may have any
// stride, so it counts only if it is widened too.
static int64_t cell_around(const lz_tensor *view, int dim, lz_axes axes, int64_t total) {
  int64_t cell = total;
  for (int i = 0; i < view->rank; i++) {
    if (view->strides[i] > view->strides[dim] && (view->sizes[i] != 1 || lz_axes_has(axes, i)))
      cell = lz_min64(cell, view->strides[i]);
  }
  return cell;
}

static int64_t frame_extent(const lz_tensor *view, const lz_frame *frame) {
  int64_t extent = 1;
  for (int i = 0; i < view->rank; i++) extent += (frame->shape.dims[i] - 1) * view->strides[i];
  return extent;
}

bool lz_frame_of_view(const lz_tensor *view, int64_t storage_bytes, lz_axes axes, lz_frame *out_frame,
                      int64_t *out_offset) {
  int64_t total = storage_bytes / lz_dtype_bytes(view->dtype), offset = view->offset;
  bool is_empty = lz_span_bytes(lz_tensor_span(view)) == 0;
  *out_frame = (lz_frame){lz_tensor_shape(view), .axes = axes};
  for (int dim = 0; dim < view->rank; dim++) {
    lz_bounds *slice = &out_frame->slice[dim];
    *slice = (lz_bounds){0, view->sizes[dim], 1};
    if (!lz_axes_has(axes, dim)) continue;
    int64_t stride = view->strides[dim], cell = cell_around(view, dim, axes, total);
    if (stride == 0 || cell < stride) return false;
    int64_t start = view->offset % cell / stride;
    offset -= start * stride;
    slice->start = is_empty ? 0 : start;
    out_frame->shape.dims[dim] = cell / stride;
    if (lz_bounds_end(*slice) > cell / stride) return false;
  }
  int64_t room = total - frame_extent(view, out_frame);
  // An empty view may point past the end, and any frame serves it.
  *out_offset = is_empty && offset > room ? 0 : offset;
  return lz_shape_count(out_frame->shape) > 0 && *out_offset >= 0 && *out_offset <= room;
}

lz_shape lz_frame_slice_shape(const lz_frame *frame) {
  lz_shape shape = frame->shape;
  for (int i = 0; i < shape.rank; i++) shape.dims[i] = frame->slice[i].size;
  return shape;
}

lz_value lz_frame_mask(const lz_frame *frame, lz_graph *graph) {
  lz_value mask = NULL;
  for (int dim = 0; dim < frame->shape.rank; dim++) {
    if (!lz_axes_has(frame->axes, dim)) continue;
    lz_dtype dtype = lz_index_dtype(frame->shape.dims[dim]);
    lz_value position = lz_iota(graph, dtype, frame->shape, dim);
    lz_value start = lz_runtime_scalar(graph, dtype, lz_scalar_int(frame->slice[dim].start));
    lz_value end = lz_runtime_scalar(graph, dtype, lz_scalar_int(lz_bounds_end(frame->slice[dim])));
    lz_value has_started = lz_ge(position, start), inside = lz_and(has_started, lz_lt(position, end));
    mask = mask ? lz_and(mask, inside) : inside;
  }
  return mask;
}

lz_value lz_frame_shift(lz_value x, int dim, int64_t from, int64_t to, int64_t length) {
  lz_dtype dtype = lz_index_dtype(lz_dim(x, dim) + length);
  lz_value distance = lz_runtime_scalar(lz_graph_of(x), dtype, lz_scalar_int(from - to));
  lz_value sources = lz_add(lz_iota(lz_graph_of(x), dtype, LZ_SHAPE(length, 1), 0), distance);
  return lz_move_dim(lz_gather(x, sources, lz_axis(dim)), 0, dim);
}

lz_crop *lz_crop_create(const lz_frame *frame, int64_t bytes, lz_motion *motion, uint64_t site) {
  lz_crop *crop = lz_alloc(sizeof(lz_crop));
  *crop = (lz_crop){1, *frame, bytes, motion, site};
  motion->frame_bytes += bytes;
  return crop;
}

void lz_crop_release(lz_crop *crop) {
  if (!crop || --crop->references > 0) return;
  crop->motion->frame_bytes -= crop->bytes;
  free(crop);
}

lz_value lz_crop_apply(const lz_crop *crop, lz_value whole) {
  lz_slice_site *site = lz_motion_find(crop->motion, crop->site);
  if (site) site->wasted_count++;
  return lz_dynamic_slice(whole, crop->frame.slice);
}
