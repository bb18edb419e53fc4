#include "tensor/region.h"

#include "base/precision.h"
#include "tensor/view.h"

static lz_array *own(lz_array *array) {
  array->owners++;
  return lz_array_retain(array);
}

lz_region lz_region_of_array(lz_span span, lz_dtype dtype, lz_array *array) {
  return (lz_region){span, LZ_REGION_ARRAY, dtype, .array = own(array)};
}

lz_region lz_region_of_value(lz_span span, lz_value value, const lz_shape *order) {
  lz_region region = {span, LZ_REGION_PENDING, lz_dtype_of(value)};
  lz_dtype stored = lz_stored_dtype(region.dtype, lz_rank(value));
  const lz_node *source = value->node->prim == LZ_BROADCAST ? value->node->operands[0]->node : value->node;
  if (source->prim == LZ_SCALAR || source->prim == LZ_CONSTANT) {
    region.kind = LZ_REGION_FILLED;
    region.is_constant = source->prim == LZ_CONSTANT;
    region.bits = region.is_constant ? *(const lz_bits *)lz_node_attrs(source) : source->bound.bits;
    if (stored != region.dtype) {
      lz_bits rounded = {0};
      lz_convert_floats(region.dtype, &region.bits, 1, stored, &rounded);
      lz_convert_floats(stored, &rounded, 1, region.dtype, &region.bits);
    }
    return region;
  }
  region.value = value = lz_convert(value, stored);
  for (int i = 0; order && i < order->rank; i++) {
    region.order[i] = (uint8_t)order->dims[i];
    region.is_permuted |= order->dims[i] != i;
  }
  // A copy of something that exists shares its array, until either is written.
  if (value->node->prim == LZ_INPUT) lz_region_settle(&region, value->node->bound.array);
  return region;
}

void lz_region_settle(lz_region *region, lz_array *array) {
  region->kind = LZ_REGION_ARRAY;
  region->array = own(array);
}

lz_region lz_region_share(const lz_region *region) {
  if (region->kind == LZ_REGION_ARRAY) own(region->array);
  if (region->crop) region->crop->references++;
  return *region;
}

void lz_region_clear(lz_region *region) {
  if (region->kind == LZ_REGION_ARRAY) {
    region->array->owners--;
    lz_array_release(region->array);
  }
  lz_crop_release(region->crop);
  region->crop = NULL;
  region->kind = LZ_REGION_UNWRITTEN;
}

lz_shape lz_region_order(const lz_region *region) {
  lz_shape order = {lz_region_type(region)->shape.rank};
  for (int i = 0; i < order.rank; i++) order.dims[i] = region->is_permuted ? region->order[i] : i;
  return order;
}

lz_shape lz_region_shape(const lz_region *region) {
  return region->crop ? lz_frame_slice_shape(&region->crop->frame) : lz_region_type(region)->shape;
}

static lz_value filled_value(const lz_region *region, lz_graph *graph) {
  if (!region->is_constant) return lz_runtime_bits(graph, region->dtype, region->bits);
  lz_type type = {region->dtype, 1};
  return lz_graph_add(graph, &(lz_node_spec){LZ_CONSTANT, LZ_ATTRS(region->bits), LZ_DECLARE(type)});
}

lz_value lz_region_uncropped(const lz_region *region, lz_graph *graph) {
  if (region->kind == LZ_REGION_PENDING) return lz_convert(region->value, region->dtype);
  // Refused here, so that it poisons nothing else in the step.
  if (region->array->state == LZ_ARRAY_POISONED)
    return lz_graph_fail_with(graph, lz_array_tell(region->array));
  return lz_convert(lz_graph_input(graph, region->array), region->dtype);
}

static lz_value held_value(const lz_region *region, lz_graph *graph) {
  lz_value value = lz_region_uncropped(region, graph);
  return region->crop ? lz_crop_apply(region->crop, value) : value;
}

lz_value lz_region_contents(const lz_region *region, lz_graph *graph, lz_dtype dtype) {
  int64_t bytes = lz_span_bytes(region->span);
  if (region->kind == LZ_REGION_UNWRITTEN)
    return lz_zeros(graph, dtype, LZ_SHAPE(bytes / lz_dtype_bytes(dtype)));
  if (region->kind == LZ_REGION_FILLED) {
    return lz_bitcast(
        lz_broadcast(filled_value(region, graph), LZ_SHAPE(bytes / lz_dtype_bytes(region->dtype))), dtype);
  }
  lz_value value = held_value(region, graph);
  return lz_bitcast(region->is_permuted ? lz_transpose(value, lz_region_order(region)) : value, dtype);
}

bool lz_region_is_as_written(const lz_region *region, const lz_tensor *tensor) {
  const lz_shape *shape = &lz_region_type(region)->shape;
  if (tensor->rank != shape->rank || tensor->dtype != region->dtype) return false;
  int64_t stride = 1;
  for (int i = shape->rank - 1; i >= 0; i--) {
    int dim = region->is_permuted ? region->order[i] : i;
    int64_t size = region->crop ? region->crop->frame.slice[dim].size : shape->dims[dim];
    if (tensor->sizes[dim] != size || (size > 1 && region->span.end && tensor->strides[dim] != stride))
      return false;
    stride *= size;
  }
  return true;
}

static bool divides_into(const lz_region *region, lz_dtype dtype) {
  return region->span.start % lz_dtype_bytes(dtype) == 0 && region->span.end % lz_dtype_bytes(dtype) == 0;
}

static lz_tensor relative_to(const lz_region *region, lz_tensor tensor) {
  tensor.offset -= region->span.start / lz_dtype_bytes(tensor.dtype);
  return tensor;
}

// The same memory as bytes, with one more dimension for the bytes of an element.
typedef struct byte_view {
  lz_tensor tensor;
  lz_shape sizes;
  int64_t strides[LZ_MAX_RANK + 1];
} byte_view;

static bool view_bytes(const lz_region *region, const lz_tensor *tensor, byte_view *out_view) {
  int bytes = lz_dtype_bytes(tensor->dtype);
  out_view->sizes = lz_shape_insert(lz_tensor_shape(tensor), tensor->rank, bytes);
  for (int i = 0; i < tensor->rank; i++) out_view->strides[i] = tensor->strides[i] * bytes;
  out_view->strides[tensor->rank] = 1;
  out_view->tensor = (lz_tensor){NULL,
                                 LZ_U8,
                                 tensor->rank + 1,
                                 out_view->sizes.dims,
                                 out_view->strides,
                                 tensor->offset * bytes - region->span.start};
  return out_view->sizes.rank >= 0;
}

static lz_value fail_rank(lz_graph *graph) {
  return lz_graph_fail(graph, LZ_INVALID_ARGUMENT,
                       "a tensor of %d dimensions cannot be viewed as another dtype", LZ_MAX_RANK);
}

lz_value lz_region_read(const lz_region *region, lz_graph *graph, const lz_tensor *tensor, bool slides) {
  if (region->kind >= LZ_REGION_PENDING && lz_region_is_as_written(region, tensor))
    return held_value(region, graph);
  lz_shape shape = lz_tensor_shape(tensor);
  if (region->kind == LZ_REGION_UNWRITTEN) return lz_zeros(graph, tensor->dtype, shape);
  if (region->kind == LZ_REGION_FILLED && region->dtype == tensor->dtype) {
    return lz_broadcast(filled_value(region, graph), shape);
  }
  if (divides_into(region, tensor->dtype)) {
    lz_tensor view = relative_to(region, *tensor);
    return lz_view_read(lz_region_contents(region, graph, tensor->dtype), &view, slides);
  }
  byte_view bytes;
  if (!view_bytes(region, tensor, &bytes)) return fail_rank(graph);
  lz_value raw = lz_view_read(lz_region_contents(region, graph, LZ_U8), &bytes.tensor, slides);
  return lz_reshape(lz_bitcast(raw, tensor->dtype), shape);
}

lz_value lz_region_updated(const lz_region *region, const lz_tensor *tensor, lz_value value, bool slides) {
  lz_graph *graph = lz_graph_of(value);
  if (region->kind == LZ_REGION_UNWRITTEN ? divides_into(region, tensor->dtype)
                                          : region->dtype == tensor->dtype) {
    lz_tensor view = relative_to(region, *tensor);
    return lz_view_write(lz_region_contents(region, graph, tensor->dtype), &view, value, slides);
  }
  // Only as bytes are the untouched parts sure to survive: as bools or floats they could be normalized.
  byte_view bytes;
  if (!view_bytes(region, tensor, &bytes)) return fail_rank(graph);
  lz_value raw = lz_reshape(lz_bitcast(value, LZ_U8), bytes.sizes);
  return lz_view_write(lz_region_contents(region, graph, LZ_U8), &bytes.tensor, raw, slides);
}
