#include "export/views.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "tensor/layout.h"

// In elements. Sixteen times this still fits.
static const double kMostReach = 0x1p56;

lz_view lz_view_of(const lz_tensor *tensor) {
  lz_view view = {.storage = tensor->storage,
                  .dtype = tensor->dtype,
                  .shape = lz_tensor_shape(tensor),
                  .offset = tensor->offset,
                  .conjugated = tensor->conjugated,
                  .negated = tensor->negated};
  for (int i = 0; i < tensor->rank; i++) view.strides[i] = tensor->strides[i];
  return view;
}

lz_tensor lz_view_tensor(const lz_view *view) {
  return (lz_tensor){view->storage, view->dtype,  view->shape.rank, view->shape.dims,
                     view->strides, view->offset, view->conjugated, view->negated};
}

static lz_shape list_of(const lz_arg *arg) { return lz_shape_from(arg->ints, arg->count); }
static int64_t integer_of(const lz_arg *arg) { return lz_scalar_to_int(arg->scalar); }

static lz_status check_shape(const lz_shape *shape) {
  for (int i = 0; i < shape->rank; i++) {
    if (shape->dims[i] < 0)
      return lz_status_create(LZ_INVALID_ARGUMENT, "%s has a negative size", LZ_SHOW(*shape));
  }
  if (!lz_shape_is_too_large(shape)) return NULL;
  return lz_status_create(LZ_OUT_OF_MEMORY, LZ_TOO_MANY_ELEMENTS, LZ_SHOW(*shape));
}

static lz_status check_reach(const lz_view *view) {
  LZ_TRY(check_shape(&view->shape));
  double reach = (double)view->offset;
  bool is_negative = view->offset < 0;
  for (int i = 0; i < view->shape.rank; i++) {
    reach += (double)lz_max64(view->shape.dims[i], 1) * (double)view->strides[i];
    is_negative |= view->strides[i] < 0;
  }
  if (!is_negative && reach <= kMostReach) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "a stride or an offset is negative, or too large");
}

static lz_status get_dim(const lz_arg *arg, const lz_view *view, int *out_dim) {
  int64_t dim = integer_of(arg);
  *out_dim = (int)dim;
  if (dim >= 0 && dim < view->shape.rank) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "%s has no dimension %" PRId64, LZ_SHOW(view->shape), dim);
}

// (dtype, sizes, strides)
static lz_status empty(const lz_arg *args, lz_view *view) {
  if (args[1].count != args[2].count)
    return lz_status_create(LZ_INVALID_ARGUMENT, "it needs a stride for each size");
  view->dtype = args[0].dtype;
  view->shape = list_of(&args[1]);
  memcpy(view->strides, list_of(&args[2]).dims, sizeof(view->strides));
  return NULL;
}

// Fills in the one size that may be -1.
static lz_status complete(lz_shape *shape, const lz_shape *from) {
  lz_shape asked = *shape;
  int open = 0;
  while (open < shape->rank && shape->dims[open] != -1) open++;
  if (open < shape->rank) shape->dims[open] = 1;
  LZ_TRY(check_shape(shape));
  int64_t count = lz_shape_count(*from), known = lz_shape_count(*shape);
  if (open < shape->rank && known) shape->dims[open] = count / known;
  if (lz_shape_count(*shape) == count && (open == shape->rank || known)) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "cannot reshape %s to %s", LZ_SHOW(*from), LZ_SHOW(asked));
}

// (tensor, sizes). From the inside out, each new dimension takes a part of a run of evenly spaced elements.
static lz_status reshape(const lz_arg *args, lz_view *view) {
  const lz_tensor *source = &args[0].tensor;
  lz_shape from = view->shape;
  view->shape = list_of(&args[1]);
  LZ_TRY(complete(&view->shape, &from));
  if (lz_shape_count(from) == 0 || lz_tensor_is_contiguous(source)) {
    lz_contiguous_strides(&view->shape, view->strides);
    return NULL;
  }
  int64_t left = 1, stride = 1;  // Of the run.
  for (int dim = view->shape.rank - 1, next = from.rank - 1; dim >= 0; dim--) {
    int64_t size = view->shape.dims[dim];
    for (; left % size && next >= 0; left *= from.dims[next--]) {
      if (from.dims[next] == 1) continue;
      if (left == 1) stride = source->strides[next];
      if (source->strides[next] != stride * left)
        return lz_status_create(LZ_UNIMPLEMENTED, "these strides of %s allow no such view", LZ_SHOW(from));
    }
    view->strides[dim] = stride;
    stride *= size;
    left /= size;
  }
  return NULL;
}

// (tensor, dimensions)
static lz_status permute(const lz_arg *args, lz_view *view) {
  lz_axes seen = 0;
  for (int i = 0; i < args[1].count; i++) {
    int64_t dim = args[1].ints[i];
    if (dim < 0 || dim >= view->shape.rank) break;
    seen |= lz_axis((int)dim);
    view->shape.dims[i] = args[0].tensor.sizes[dim];
    view->strides[i] = args[0].tensor.strides[dim];
  }
  if (args[1].count == view->shape.rank && seen == lz_axes_range(0, view->shape.rank)) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "%s is no permutation", LZ_SHOW(list_of(&args[1])));
}

// (tensor, sizes), where -1 keeps a size.
static lz_status expand(const lz_arg *args, lz_view *view) {
  const lz_tensor *source = &args[0].tensor;
  view->shape = list_of(&args[1]);
  int added = view->shape.rank - source->rank;
  bool fits = added >= 0;
  for (int dim = 0; fits && dim < view->shape.rank; dim++) {
    int64_t *size = &view->shape.dims[dim], earlier = dim < added ? 1 : source->sizes[dim - added];
    if (*size == -1) *size = earlier;
    view->strides[dim] = dim < added || *size != earlier ? 0 : source->strides[dim - added];
    fits = *size == earlier || earlier == 1;
  }
  if (fits) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "cannot expand %s to %s", LZ_SHOW(lz_tensor_shape(source)),
                          LZ_SHOW(list_of(&args[1])));
}

static int64_t clamp_bound(const lz_arg *arg, int64_t size) {
  int64_t bound = integer_of(arg);
  return bound < 0 ? lz_max64(bound + size, 0) : lz_min64(bound, size);
}

// (tensor, dimension, start, end, step, the size that later calls suppose). Tracing takes a dynamic size for
// 2 or more, and so may not have seen that a bound can be past the end.
static lz_status slice(const lz_arg *args, lz_view *view) {
  int dim = 0;
  LZ_TRY(get_dim(&args[1], view, &dim));
  int64_t size = view->shape.dims[dim], start = clamp_bound(&args[2], size),
          end = clamp_bound(&args[3], size);
  int64_t step = lz_min64(integer_of(&args[4]), lz_max64(size, 1));
  if (step < 1) return lz_status_create(LZ_INVALID_ARGUMENT, "the step must be positive");
  view->offset += start * view->strides[dim];
  view->shape.dims[dim] = end > start ? (end - start + step - 1) / step : 0;
  view->strides[dim] *= step;
  if (view->shape.dims[dim] == integer_of(&args[5])) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT,
                          "the model was traced for more elements in dimension %d than %s has", dim,
                          LZ_SHOW(lz_tensor_shape(&args[0].tensor)));
}

// (tensor, dimension, index)
static lz_status select_one(const lz_arg *args, lz_view *view) {
  int dim = 0;
  LZ_TRY(get_dim(&args[1], view, &dim));
  int64_t size = view->shape.dims[dim], index = integer_of(&args[2]);
  if (index < -size || index >= size) {
    return lz_status_create(LZ_OUT_OF_RANGE, "index %" PRId64 " is out of range for dimension %d of %s",
                            index, dim, LZ_SHOW(view->shape));
  }
  view->offset += (index < 0 ? index + size : index) * view->strides[dim];
  for (view->shape.rank--; dim < view->shape.rank; dim++) {
    view->shape.dims[dim] = view->shape.dims[dim + 1];
    view->strides[dim] = view->strides[dim + 1];
  }
  return NULL;
}

// (dtype, sizes, strides) follow (tensor, the strides that it was traced with), and precede (how many bytes
// further it starts, conjugated, negated).
static lz_status as_strided(const lz_arg *args, lz_view *view) {
  bool is_as_traced = args[1].count == view->shape.rank;
  for (int i = 0; is_as_traced && i < view->shape.rank && lz_shape_count(view->shape); i++)
    is_as_traced = view->shape.dims[i] == 1 || view->strides[i] == args[1].ints[i];
  int64_t start = 0, element = lz_dtype_bytes(args[2].dtype);
  if (!is_as_traced ||
      __builtin_add_overflow(view->offset * lz_dtype_bytes(view->dtype), integer_of(&args[5]), &start) ||
      start % element) {
    return lz_status_create(LZ_UNIMPLEMENTED, "its tensor is not laid out as it was when it was traced");
  }
  view->offset = start / element;
  view->conjugated = integer_of(&args[6]) && lz_dtype_is(args[2].dtype, LZ_KIND_COMPLEX);
  view->negated = integer_of(&args[7]) && lz_dtype_is(args[2].dtype, LZ_KIND_NUMBER);
  return empty(args + 2, view);
}

static const lz_view_op kOps[] = {
    {"empty", "dii", empty},       {"view", "ti", reshape},
    {"permute", "ti", permute},    {"reshape", "ti", reshape, .may_copy = true},
    {"expand", "ti", expand},      {"slice", "tnnnnn", slice},
    {"select", "tnn", select_one}, {"as_strided", "tidiinnn", as_strided},
};

const lz_view_op *lz_view_op_find(const char *name) {
  for (int i = 0; i < LZ_COUNT_OF(kOps); i++) {
    if (strcmp(kOps[i].name, name) == 0) return &kOps[i];
  }
  return NULL;
}

lz_status lz_view_op_apply(const lz_view_op *op, const lz_arg *args, lz_view *out_view) {
  *out_view = args->kind == LZ_ARG_TENSOR ? lz_view_of(&args->tensor) : (lz_view){0};
  LZ_TRY(check_reach(out_view));
  LZ_TRY(op->change(args, out_view));
  return check_reach(out_view);
}
