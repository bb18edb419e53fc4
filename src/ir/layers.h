// More composite primitives, under the conventions of ir/composite.h.
#ifndef LZ_IR_LAYERS_H_
#define LZ_IR_LAYERS_H_

#include "ir/build.h"

// Normalizes each of `groups` runs of channels, in each image of [batch, channel, ...]. Three results: the
// output, and the mean and inverse_std as [batch, groups].
lz_value lz_group_norm(lz_value x, lz_value scale, lz_value bias, lz_value epsilon, int64_t groups);
// Three results: the gradients of x, scale and bias.
lz_value lz_group_norm_grad(lz_value grad, lz_value x, lz_value scale, lz_value mean, lz_value inverse_std);

typedef struct lz_softmax_attrs {
  int64_t dim, is_log;
  int64_t is_safe;  // A row that is all -inf gives zeros. Only for the forward node, without the logarithm.
} lz_softmax_attrs;

lz_value lz_softmax(lz_value x, lz_softmax_attrs attrs);
lz_value lz_softmax_grad(lz_value grad, lz_value output, lz_softmax_attrs attrs);

// For each spatial dimension. A negative amount crops, after the other side was extended.
typedef struct lz_border_attrs {
  int64_t reflects;  // About the outermost element, which is otherwise repeated.
  int64_t low[LZ_MAX_SPATIAL], high[LZ_MAX_SPATIAL];
} lz_border_attrs;

lz_value lz_border(lz_value x, const lz_border_attrs *attrs);
lz_value lz_border_grad(lz_value grad, const lz_border_attrs *attrs);

// Numbered as in PyTorch.
enum { LZ_GRID_LINEAR, LZ_GRID_NEAREST, LZ_GRID_CUBIC };
enum { LZ_GRID_ZEROS, LZ_GRID_BORDER, LZ_GRID_REFLECTION };

typedef struct lz_grid_attrs {
  int64_t mode, padding, aligns_corners;
} lz_grid_attrs;

// Reads an image of two or three spatial dimensions at the points of `grid`, [batch, spatial..., rank]. A
// point lists its last coordinate first, with -1 and 1 at the image's ends. Cubic is for two dimensions.
lz_value lz_grid_sample(lz_value x, lz_value grid, lz_grid_attrs attrs);
// Two results: the gradients of x and grid.
lz_value lz_grid_sample_grad(lz_value grad, lz_value x, lz_value grid, lz_grid_attrs attrs);

#endif  // LZ_IR_LAYERS_H_
