#include "tensor/view.h"

#include "tensor/layout.h"

// The dimensions of a view that move through memory, outermost first.
typedef struct walk {
  lz_shape sizes;
  int64_t strides[LZ_MAX_RANK];
  int64_t offset;
  bool slides;
} walk;

// A walk as a slice: of elements `start` to `start + count` - 1 of the base, taken in `shape`.
typedef struct placement {
  int64_t start, count;
  lz_shape shape;
  lz_bounds bounds[LZ_MAX_RANK];
} placement;

static walk walk_of(const lz_tensor *view, const lz_shape *order, bool slides) {
  walk result = {.offset = view->offset, .slides = slides};
  for (int i = 0; i < view->rank; i++) {
    int64_t dim = order->dims[i];
    if (view->sizes[dim] == 1 || view->strides[dim] == 0) continue;
    result.strides[result.sizes.rank] = view->strides[dim];
    result.sizes.dims[result.sizes.rank++] = view->sizes[dim];
  }
  return result;
}

// Joins the dimensions that follow each other without a gap.
static walk merge(const walk *path) {
  walk merged = {.offset = path->offset};
  for (int i = 0; i < path->sizes.rank; i++) {
    int last = merged.sizes.rank - 1;
    if (last < 0 || merged.strides[last] != path->strides[i] * path->sizes.dims[i]) {
      last = merged.sizes.rank++;
      merged.sizes.dims[last] = 1;
    }
    merged.sizes.dims[last] *= path->sizes.dims[i];
    merged.strides[last] = path->strides[i];
  }
  return merged;
}

// Finds the bounds, if each dimension of the walk runs along one dimension of the placement's shape.
static bool fit(const walk *path, placement *place) {
  int64_t stride = place->count, rest = path->offset - place->start;
  int next = 0;
  for (int dim = 0; dim < place->shape.rank; dim++) {
    stride /= place->shape.dims[dim];
    lz_bounds bounds = {rest / stride, 1, 1};
    rest %= stride;
    if (next < path->sizes.rank && place->shape.dims[dim] > 1 && path->strides[next] >= stride) {
      if (path->strides[next] % stride) return false;
      bounds.size = path->sizes.dims[next];
      bounds.step = path->strides[next++] / stride;
    }
    if (lz_bounds_end(bounds) > place->shape.dims[dim]) return false;
    place->bounds[dim] = bounds;
  }
  return next == path->sizes.rank;
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
  while (b) {
    int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Cuts a run of the base into the shape that the walk's own strides suggest.
static bool fit_run(const walk *path, int64_t start, int64_t count, placement *out_place) {
  *out_place = (placement){start, count};
  lz_shape *shape = &out_place->shape;
  int64_t cell = count;
  for (int i = 0; i < path->sizes.rank; i++) {
    int64_t inner = i == path->sizes.rank - 1 ? 1 : greatest_common_divisor(cell, path->strides[i]);
    shape->dims[shape->rank++] = cell / inner;
    cell = inner;
  }
  return fit(path, out_place);
}

// A run of elements as dimensions like the base's last ones.
static walk split_like(const walk *run, lz_value base) {
  walk split = {.offset = run->offset};
  int64_t left = run->sizes.dims[0];
  for (int dim = lz_rank(base) - 1; dim >= 0 && left > 1; dim--) {
    int64_t size = left % lz_dim(base, dim) ? left : lz_dim(base, dim);
    if (size > 1) split.sizes = lz_shape_insert(split.sizes, 0, size);
    left /= size;
  }
  lz_contiguous_strides(&split.sizes, split.strides);
  return split;
}

static bool place_walk(const walk *path, lz_value base, placement *out_place) {
  int64_t total = lz_count(base);
  *out_place = (placement){0, total, lz_shape_of(base)};
  if (fit(path, out_place)) return true;
  walk merged = merge(path);
  // A slice of a transpose can be read where it lies, but one of its flattened form cannot.
  if (base->node->prim == LZ_TRANSPOSE && merged.sizes.rank == 1 && merged.strides[0] == 1) {
    walk split = split_like(&merged, base);
    if (fit(&split, out_place)) return true;
  }
  if (fit_run(&merged, 0, total, out_place)) return true;
  // The base may not divide into rows of the outermost stride, while the part under the view does.
  int64_t count = merged.sizes.dims[0] * merged.strides[0];
  return count <= total && fit_run(&merged, lz_min64(path->offset, total - count), count, out_place);
}

static bool is_whole(const walk *path, lz_value base) {
  walk merged = merge(path);
  return lz_shape_count(path->sizes) == lz_count(base) && merged.sizes.rank <= 1 &&
         (merged.sizes.rank == 0 || merged.strides[0] == 1);
}

static lz_value read_slice(const walk *path, lz_value x, const lz_bounds *bounds) {
  return path->slides ? lz_dynamic_slice(x, bounds) : lz_slice(x, bounds, NULL);
}

static lz_value write_slice(const walk *path, lz_value x, lz_value update, const lz_bounds *bounds) {
  return path->slides ? lz_dynamic_slice_update(x, update, bounds) : lz_slice_update(x, update, bounds, NULL);
}

static lz_value placed_run(const walk *path, lz_value base, const placement *place) {
  if (place->count < lz_count(base))
    base = read_slice(path, lz_flatten(base), &(lz_bounds){place->start, place->count, 1});
  return lz_reshape(base, place->shape);
}

// Each element's position in the flattened base, as coordinates for a gather or a scatter.
static lz_value positions(lz_graph *graph, const walk *path) {
  lz_value position =
      (path->slides ? lz_runtime_scalar : lz_constant)(graph, LZ_I64, lz_scalar_int(path->offset));
  for (int i = 0; i < path->sizes.rank; i++) {
    lz_value stride = lz_const_int(graph, LZ_I64, path->strides[i]);
    position = lz_add(position, lz_mul(lz_iota(graph, LZ_I64, path->sizes, i), stride));
  }
  return lz_reshape(position, LZ_SHAPE(lz_count(position), 1));
}

static lz_value read_walk(lz_value base, const walk *path) {
  if (is_whole(path, base)) return base;
  placement place;
  if (place_walk(path, base, &place)) return read_slice(path, placed_run(path, base, &place), place.bounds);
  return lz_gather(lz_flatten(base), positions(lz_graph_of(base), path), lz_axis(0));
}

static lz_value write_walk(lz_value base, const walk *path, lz_value value) {
  if (is_whole(path, base)) return value;
  placement place;
  if (!place_walk(path, base, &place)) {
    return lz_scatter(LZ_REPLACE, lz_flatten(base), positions(lz_graph_of(base), path), lz_axis(0),
                      lz_flatten(value));
  }
  lz_shape shape = place.shape;
  for (int i = 0; i < shape.rank; i++) shape.dims[i] = place.bounds[i].size;
  value = lz_reshape(value, shape);
  lz_value run = write_slice(path, placed_run(path, base, &place), value, place.bounds);
  if (place.count == lz_count(base)) return run;
  run = lz_flatten(run);
  return write_slice(path, lz_flatten(base), run, &(lz_bounds){place.start, place.count, 1});
}

lz_value lz_view_read(lz_value base, const lz_tensor *view, bool slides) {
  lz_shape order = lz_tensor_order(view), in_memory = order;
  for (int i = 0; i < view->rank; i++)
    in_memory.dims[i] = view->strides[order.dims[i]] ? view->sizes[order.dims[i]] : 1;
  walk path = walk_of(view, &order, slides);
  lz_value elements = lz_reshape(read_walk(base, &path), in_memory);
  return lz_broadcast(lz_transpose(elements, lz_permutation_inverse(order)), lz_tensor_shape(view));
}

lz_value lz_view_write(lz_value base, const lz_tensor *view, lz_value value, bool slides) {
  // Where the view repeats an element, the last value written is the one that stays.
  for (int i = 0; i < view->rank; i++) {
    if (view->strides[i] == 0) value = lz_slice_along(value, i, view->sizes[i] - 1, 1);
  }
  lz_shape order = lz_tensor_order(view);
  walk path = walk_of(view, &order, slides);
  return lz_reshape(write_walk(base, &path, lz_transpose(value, order)), lz_shape_of(base));
}
