#include "ops/framing.h"

#include <string.h>

#include "base/hash.h"

// A frame costs a pass over all of it. That is far cheaper than a compile unless the frame is both large and
// much larger than its slice. And a slice that is kept keeps its frame, so their memory is bounded.
enum { kSmallFrame = 1 << 24, kMostFrameRatio = 64, kMostFrameBytes = 1 << 30 };

typedef enum operand_kind {
  kOther,    // Not a tensor, or no operand.
  kPlain,    // Has nothing around it, so it can only be broadcast along the widened dimensions.
  kUniform,  // One number everywhere, or about to be overwritten: fits any frame.
  kView,     // A slice of its storage.
  kCropped,  // Was computed in a frame.
} operand_kind;

typedef struct operand {
  operand_kind kind;
  const lz_tensor *tensor;
  lz_frame frame;         // Along the call's other axes it repeats.
  int64_t offset;         // Of a view's frame.
  int64_t *usual_offset;  // The site's memory of that, if it has one.
} operand;

// Converts between counting dimensions from the first and from the last.
static int mirror(int dim, int rank) { return rank - 1 - dim; }

static lz_axes mirror_axes(lz_axes axes, int rank) {
  lz_axes mirrored = 0;
  for (int dim = 0; dim < rank; dim++) {
    if (lz_axes_has(axes, dim)) mirrored |= lz_axis(mirror(dim, rank));
  }
  return mirrored;
}

// ---- Which calls ----

static bool is_op(const lz_call *call, const char *name) { return strcmp(call->op->name, name) == 0; }

static lz_axes listed_dims(const int64_t *dims, int count, int rank) {
  lz_axes axes = 0;
  for (int i = 0; i < count; i++) {
    if (dims[i] < -rank || dims[i] >= rank) return lz_axes_range(0, rank);
    axes |= lz_axis((int)(dims[i] < 0 ? dims[i] + rank : dims[i]));
  }
  return count ? axes : lz_axes_range(0, rank);
}

// How many of the first arguments are operands, and which dimensions of the first the operator works along.
// 0 if it cannot run in a frame.
static int count_operands(const lz_call *call, lz_axes *out_busy) {
  *out_busy = 0;
  if (call->op->flags & LZ_OP_POINTWISE) return call->generator ? 0 : call->arg_count;
  if (is_op(call, "copy_") || is_op(call, "fill_") || is_op(call, "zero_") || is_op(call, "clone"))
    return call->arg_count;
  if (call->arg_count < 2 || call->args[0].kind != LZ_ARG_TENSOR) return 0;
  const lz_arg *dims = &call->args[is_op(call, "roll") ? call->arg_count - 1 : 1];
  int rank = call->args[0].tensor.rank;
  if (is_op(call, "index") && dims->kind == LZ_ARG_LIST) {
    *out_busy = lz_axes_range(0, (int)lz_min64(dims->count, rank));
  } else if (is_op(call, "index_select") && dims->kind == LZ_ARG_SCALAR) {
    *out_busy = listed_dims(&dims->scalar.integer, 1, rank);
  } else if ((is_op(call, "flip") || is_op(call, "roll")) && dims->kind == LZ_ARG_INTS) {
    *out_busy = listed_dims(dims->ints, dims->count, rank);
  }
  return *out_busy != 0;
}

static bool has_slice(const lz_call *call) {
  for (int i = 0; i < call->arg_count; i++) {
    if (call->args[i].kind != LZ_ARG_TENSOR) continue;
    const lz_tensor *tensor = &call->args[i].tensor;
    if (tensor->storage->base.crop || lz_tensor_is_slice(tensor)) return true;
  }
  return false;
}

static operand_kind kind_of(const lz_call *call, int index) {
  if (call->args[index].kind != LZ_ARG_TENSOR || call->args[index].tensor.rank == 0) return kOther;
  const lz_tensor *tensor = &call->args[index].tensor;
  if (lz_tensor_crop(tensor)) return kCropped;
  if (lz_tensor_is_slice(tensor)) return tensor->storage->base.crop ? kPlain : kView;
  bool is_overwritten = index == 0 && is_op(call, "copy_");
  bool is_filled = tensor->storage->base.kind <= LZ_REGION_FILLED && tensor->storage->patches.count == 0 &&
                   lz_storage_holds_only(tensor->storage, tensor->dtype);
  return is_overwritten || is_filled ? kUniform : kPlain;
}

// The dimensions to widen: those of the cropped operands, and those in which the views keep changing.
static void choose_axes(lz_framing *framing, operand *operands, int count, const lz_shape *shape) {
  uint64_t kind = 0;
  for (int i = 0; i < count; i++) {
    const lz_tensor *tensor = operands[i].tensor;
    if (operands[i].kind == kView) kind = lz_motion_kind(kind + 1, tensor, tensor->storage->base.span.end);
    if (operands[i].kind != kCropped) continue;
    framing->axes |= mirror_axes(lz_tensor_crop(tensor)->frame.axes, tensor->rank);
    framing->site = lz_tensor_crop(tensor)->site;
  }
  if (!kind) return;
  lz_slice_site *site =
      lz_motion_visit(&framing->recording->motion, lz_hash64_add(kind, (uint64_t)shape->rank));
  lz_axes resized = lz_slice_site_resizes(site, shape);
  // Frames gain nothing if the slice is mostly needed at its own size in the end.
  if (!resized || site->wasted_count > site->framed_count / 2 + 1) return;
  for (int i = 0; i < count && i < LZ_COUNT_OF(site->frame_offsets); i++) {
    if (site->framed_count == 0) site->frame_offsets[i] = -1;
    operands[i].usual_offset = &site->frame_offsets[i];
  }
  site->framed_count++;
  framing->axes |= mirror_axes(resized, shape->rank);
  if (!framing->site) framing->site = site->key;
}

// ---- The frame ----

// Of the call's axes, those along which the operand has elements of its own.
static lz_axes own_axes(const lz_framing *framing, const operand *self, const lz_shape *shape) {
  const lz_tensor *tensor = self->tensor;
  lz_axes axes = self->kind == kUniform ? 0 : mirror_axes(framing->axes, tensor->rank);
  for (int dim = 0; dim < tensor->rank; dim++) {
    bool is_broadcast = tensor->sizes[dim] != shape->dims[dim + shape->rank - tensor->rank];
    if (is_broadcast || tensor->strides[dim] == 0 || (self->kind == kPlain && tensor->sizes[dim] == 1))
      axes &= ~lz_axis(dim);
  }
  return axes;
}

// An empty slice at the far edge has the offset of one in the next frame. Any frame serves it, so it takes
// the usual one, which would otherwise seem to move.
static bool find_frame_of_view(operand *self, lz_axes axes) {
  lz_tensor view = *self->tensor;
  bool has_usual = self->usual_offset && *self->usual_offset >= 0;
  if (has_usual && lz_span_bytes(lz_tensor_span(&view)) == 0) view.offset = *self->usual_offset;
  if (!lz_frame_of_view(&view, view.storage->base.span.end, axes, &self->frame, &self->offset)) return false;
  if (self->usual_offset) *self->usual_offset = self->offset;
  return true;
}

static bool find_frame(operand *self, lz_axes axes) {
  const lz_tensor *tensor = self->tensor;
  if (self->kind == kView) return axes && find_frame_of_view(self, axes);
  if (self->kind != kCropped) return axes == 0;
  self->frame = lz_tensor_crop(tensor)->frame;
  bool is_broadcast = self->frame.axes & ~axes;
  self->frame.axes = axes;
  return !is_broadcast;
}

// Along each axis the first operand to have a frame gives the call's.
static bool agree_on_frame(lz_framing *framing, operand *operands, int count, const lz_shape *shape) {
  lz_axes found = 0;
  for (operand *self = operands; self < operands + count; self++) {
    if (self->kind == kOther) continue;
    lz_axes axes = own_axes(framing, self, shape);
    if (self->kind == kView && !axes) self->kind = kPlain;
    if (!find_frame(self, axes)) return false;
    for (int dim = 0; dim < self->tensor->rank; dim++) {
      int axis = mirror(dim, self->tensor->rank);
      if (!lz_axes_has(axes, dim) || lz_axes_has(found, axis)) continue;
      found |= lz_axis(axis);
      framing->lengths[axis] = self->frame.shape.dims[dim];
      framing->slice[axis] = self->frame.slice[dim];
    }
  }
  return found == framing->axes;
}

// The call's frame, for a tensor of `shape` along the other dimensions.
static lz_frame frame_around(const lz_framing *framing, lz_shape shape) {
  lz_frame frame = {shape, .axes = mirror_axes(framing->axes, shape.rank)};
  for (int dim = 0; dim < shape.rank; dim++) {
    int axis = mirror(dim, shape.rank);
    bool is_widened = lz_axes_has(frame.axes, dim);
    frame.slice[dim] = is_widened ? framing->slice[axis] : (lz_bounds){0, shape.dims[dim], 1};
    if (is_widened) frame.shape.dims[dim] = framing->lengths[axis];
  }
  return frame;
}

static bool is_affordable(const lz_framing *framing, const lz_shape *shape) {
  lz_frame frame = frame_around(framing, *shape);
  double count = 1;
  for (int i = 0; i < shape->rank; i++) count *= (double)frame.shape.dims[i];
  const lz_slice_site *site = lz_motion_find(&framing->recording->motion, framing->site);
  int64_t largest = lz_max64(lz_shape_count(*shape), site ? site->largest_count : 0);
  return (count <= kSmallFrame || count <= (double)largest * kMostFrameRatio) &&
         (framing->writes_view || framing->recording->motion.frame_bytes < kMostFrameBytes);
}

static lz_tensor widened(const lz_tensor *view, const lz_frame *frame, int64_t offset) {
  lz_tensor whole = *view;
  whole.sizes = frame->shape.dims;
  whole.offset = offset;
  return whole;
}

// A view is written under a mask. Any other target must be all of its storage, which becomes cropped.
static bool can_write(lz_framing *framing, const operand *target, const lz_shape *shape) {
  if (target->kind == kOther) return false;
  const lz_tensor *tensor = target->tensor;
  lz_shape own = lz_tensor_shape(tensor);
  if (!lz_shape_equal(&own, shape)) return false;
  if (target->kind != kView) {
    bool is_all = lz_span_bytes(lz_tensor_span(tensor)) == tensor->storage->base.span.end &&
                  (lz_shape_count(own) == 0 || lz_tensor_is_dense(tensor));
    return target->kind != kPlain && is_all && !tensor->conjugated && !tensor->negated;
  }
  framing->writes_view = true;
  framing->target_frame = target->frame;
  framing->target_offset = target->offset;
  lz_tensor whole = widened(tensor, &target->frame, target->offset);
  // What lies around the slice is rewritten too, which could change bytes of another dtype.
  return target->frame.axes == mirror_axes(framing->axes, tensor->rank) && lz_tensor_is_disjoint(&whole) &&
         lz_storage_holds_only(tensor->storage, tensor->dtype);
}

// ---- Stand-in arguments ----

static lz_value read_frame(const lz_framing *framing, const operand *self, bool is_overwritten) {
  const lz_tensor *tensor = self->tensor;
  if (self->kind == kCropped) return lz_tensor_read_uncropped(tensor);
  lz_frame frame = self->kind == kView ? self->frame : (lz_frame){lz_tensor_shape(tensor)};
  frame.shape = lz_shape_collapse(frame.shape, mirror_axes(framing->axes, tensor->rank) & ~frame.axes);
  lz_tensor whole = widened(tensor, &frame, self->kind == kView ? self->offset : tensor->offset);
  // Only an empty operand can lack the one element that it repeats, and then no value of it counts.
  bool is_missing = lz_tensor_span(&whole).end > tensor->storage->base.span.end;
  if (is_missing || is_overwritten) return lz_zeros(&framing->recording->graph, tensor->dtype, frame.shape);
  return lz_tensor_read(&whole);
}

// Shifts along every axis or none, so that starts which agree by chance along one make no new program.
static lz_value align(lz_value x, const lz_frame *from, const lz_frame *to) {
  bool is_aligned = true;
  for (int dim = 0; dim < to->shape.rank; dim++) {
    is_aligned &= !lz_axes_has(from->axes, dim) || (from->shape.dims[dim] == to->shape.dims[dim] &&
                                                    from->slice[dim].start == to->slice[dim].start);
  }
  for (int dim = 0; dim < to->shape.rank && !is_aligned; dim++) {
    if (lz_axes_has(from->axes, dim))
      x = lz_frame_shift(x, dim, from->slice[dim].start, to->slice[dim].start, to->shape.dims[dim]);
  }
  return lz_broadcast(x, to->shape);
}

static void stand_in(lz_framing *framing, const lz_call *call, const operand *operands, int index) {
  const operand *self = &operands[index];
  for (int i = 0; i < index; i++) {
    if (operands[i].kind == kOther || !lz_tensor_is_same_view(operands[i].tensor, self->tensor)) continue;
    framing->args[index] = framing->args[i];
    return;
  }
  lz_frame frame = frame_around(framing, lz_tensor_shape(self->tensor));
  lz_value value = align(read_frame(framing, self, index == 0 && is_op(call, "copy_")), &self->frame, &frame);
  if (lz_failed(call)) return;
  lz_shape order = lz_tensor_order(self->tensor);
  framing->sizes[index] = frame.shape;
  lz_dense_strides(&frame.shape, &order, framing->strides[index]);
  framing->args[index].tensor =
      (lz_tensor){lz_storage_new(framing->recording, lz_type_bytes(value->type)), self->tensor->dtype,
                  frame.shape.rank, framing->sizes[index].dims, framing->strides[index]};
  framing->owned_args |= LZ_ARG(index);
  lz_tensor_write(&framing->args[index].tensor, value);
}

bool lz_framing_begin(lz_framing *framing, const lz_call *call, lz_recording *recording) {
  if (call->arg_count > kMostFramedArgs || !has_slice(call)) return false;
  lz_axes busy;
  int count = count_operands(call, &busy);
  operand operands[kMostFramedArgs];
  lz_shape shape = {0};
  for (int i = 0; i < count; i++) {
    const lz_tensor *tensor = operands[i].tensor = &call->args[i].tensor;
    operands[i].kind = kind_of(call, i);
    operands[i].frame.axes = 0;
    operands[i].usual_offset = NULL;
    if (operands[i].kind != kOther && !lz_shape_broadcast(&shape, tensor->sizes, tensor->rank)) return false;
  }
  framing->recording = recording;
  framing->axes = 0;
  framing->site = framing->owned_args = 0;
  framing->writes_view = false;
  choose_axes(framing, operands, count, &shape);
  if (count == 0 || !framing->axes || (framing->axes & mirror_axes(busy, shape.rank)) ||
      !agree_on_frame(framing, operands, count, &shape) ||
      (call->form == LZ_FORM_IN_PLACE && !can_write(framing, operands, &shape)) ||
      !is_affordable(framing, &shape)) {
    return false;
  }
  memcpy(framing->args, call->args, (size_t)call->arg_count * sizeof(lz_arg));
  for (int i = 0; i < count; i++) {
    if (operands[i].kind != kOther) stand_in(framing, call, operands, i);
  }
  return true;
}

void lz_framing_end(lz_framing *framing, const lz_call *call) {
  for (int i = 0; i < call->arg_count; i++) {
    if (framing->owned_args & LZ_ARG(i)) lz_storage_destroy(framing->args[i].tensor.storage);
  }
}

lz_shape lz_framing_result_shape(const lz_framing *framing, lz_value result) {
  lz_frame frame = frame_around(framing, lz_shape_of(result));
  return lz_frame_slice_shape(&frame);
}

void lz_framing_write(const lz_framing *framing, const lz_tensor *target, lz_value result) {
  if (!framing->writes_view) {
    lz_frame frame = frame_around(framing, lz_shape_of(result));
    lz_tensor_write_cropped(target, result, &frame, framing->site);
    return;
  }
  lz_tensor whole = widened(target, &framing->target_frame, framing->target_offset);
  lz_value mask = lz_frame_mask(&framing->target_frame, lz_graph_of(result));
  lz_tensor_write(&whole, lz_select(mask, result, lz_tensor_read(&whole)));
}
