// Shapes and array types, as plain values.
#ifndef LZ_BASE_SHAPE_H_
#define LZ_BASE_SHAPE_H_

#include "base/dtype.h"

// Also any other list with an entry for each dimension, such as a permutation.
typedef struct lz_shape {
  int rank;
  int64_t dims[LZ_MAX_RANK];
} lz_shape;

#define LZ_SHAPE(...) ((lz_shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#define LZ_SCALAR_SHAPE ((lz_shape){0})

// Far past any memory, and small enough that no product of sizes, strides and bytes overflows.
#define LZ_MAX_ELEMENTS (INT64_C(1) << 48)
// That many of the widest dtype. A double still counts them exactly.
#define LZ_MAX_BYTES (16 * LZ_MAX_ELEMENTS)

// A set of dimensions: bit i stands for dimension i.
typedef uint32_t lz_axes;

static inline lz_axes lz_axis(int dim) { return (lz_axes)1 << dim; }
// Dimensions first to end - 1.
static inline lz_axes lz_axes_range(int first, int end) { return lz_axis(end) - lz_axis(first); }
static inline bool lz_axes_has(lz_axes axes, int dim) { return (axes >> dim) & 1; }
lz_shape lz_axes_list(lz_axes axes);

// A shape that outgrows LZ_MAX_RANK gets a rank of -1, which the graph's builder refuses.
static inline lz_shape lz_shape_from(const int64_t *dims, int rank) {
  if (rank > LZ_MAX_RANK) return (lz_shape){.rank = -1};
  lz_shape shape = {.rank = rank};
  for (int i = 0; i < rank; i++) shape.dims[i] = dims[i];
  return shape;
}
lz_shape lz_shape_insert(lz_shape shape, int at, int64_t size);
lz_shape lz_shape_join(lz_shape first, lz_shape second);
// The dimensions in `axes`, in order.
lz_shape lz_shape_pick(lz_shape shape, lz_axes axes);
// With the dimensions in `axes` set to 1.
lz_shape lz_shape_collapse(lz_shape shape, lz_axes axes);
static inline int64_t lz_shape_count(lz_shape shape) {
  uint64_t count = 1;  // Unsigned, so that a shape that is about to be refused wraps instead of trapping.
  for (int i = 0; i < shape.rank; i++) count *= (uint64_t)shape.dims[i];
  return (int64_t)count;
}
// Counts a size of 0 as 1, since strides do.
static inline bool lz_shape_is_too_large(const lz_shape *shape) {
  double count = 1;
  for (int i = 0; i < shape->rank; i++) count *= (double)(shape->dims[i] > 1 ? shape->dims[i] : 1);
  return count > (double)LZ_MAX_ELEMENTS;
}
#define LZ_TOO_MANY_ELEMENTS "%s has too many elements: the xla device supports up to 2^48"
static inline bool lz_shape_equal(const lz_shape *a, const lz_shape *b) {
  if (a->rank != b->rank) return false;
  for (int i = 0; i < a->rank; i++) {
    if (a->dims[i] != b->dims[i]) return false;
  }
  return true;
}
// NumPy's rule. Returns false, with `shape` in any state, if the two do not broadcast.
bool lz_shape_broadcast(lz_shape *shape, const int64_t *dims, int rank);

// "[32, 64]", for messages. The text lives until the end of the full expression.
typedef struct lz_shape_text {
  char text[LZ_MAX_RANK * 22 + 8];
} lz_shape_text;
lz_shape_text lz_shape_format(lz_shape shape);
#define LZ_SHOW(shape) (lz_shape_format(shape).text)

typedef struct lz_type {
  lz_dtype dtype;
  int64_t count;  // Of elements.
  lz_shape shape;
} lz_type;

static inline lz_type lz_type_make(lz_dtype dtype, lz_shape shape) {
  return (lz_type){dtype, lz_shape_count(shape), shape};
}
static inline int64_t lz_type_bytes(const lz_type *type) { return type->count * lz_dtype_bytes(type->dtype); }
static inline bool lz_type_equal(const lz_type *a, const lz_type *b) {
  return a == b || (a->dtype == b->dtype && lz_shape_equal(&a->shape, &b->shape));
}

#endif  // LZ_BASE_SHAPE_H_
