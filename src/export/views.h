// The calls of an export that only work out sizes and strides, as PyTorch does without asking the core.
#ifndef LZ_EXPORT_VIEWS_H_
#define LZ_EXPORT_VIEWS_H_

#include "base/shape.h"
#include "base/status.h"

// A tensor with room for its own sizes and strides.
typedef struct lz_view {
  lz_storage *storage;
  lz_dtype dtype;
  lz_shape shape;
  int64_t strides[LZ_MAX_RANK], offset;
  bool conjugated, negated;
} lz_view;

lz_view lz_view_of(const lz_tensor *tensor);
// Valid as long as the view.
lz_tensor lz_view_tensor(const lz_view *view);

typedef struct lz_view_op {
  const char *name;
  // A letter for each argument: a `t`ensor, a `n`umber, a list of up to 16 `i`ntegers, or a `d`type.
  const char *signature;
  // Changes `view`, which starts as the first argument, or as zero if that is no tensor.
  lz_status (*change)(const lz_arg *args, lz_view *view);
  bool may_copy;  // If it is LZ_UNIMPLEMENTED, take a contiguous copy and try again.
} lz_view_op;

// NULL if there is none of that name.
const lz_view_op *lz_view_op_find(const char *name);
// The result has the first argument's storage, unretained, or none if it needs a new one. It may reach past
// the storage's end, but no product of its sizes and strides overflows.
LZ_MUST_USE lz_status lz_view_op_apply(const lz_view_op *op, const lz_arg *args, lz_view *out_view);

#endif  // LZ_EXPORT_VIEWS_H_
