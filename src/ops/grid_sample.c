// Reading an image at the points of a grid.
#include "ir/layers.h"
#include "ir/planes.h"
#include "ops/layer.h"

typedef struct sampling {
  lz_value x, grid;
  lz_grid_attrs attrs;
} sampling;

// The image and the grid are arguments `first` and `first + 1`, and the options follow.
static sampling arg_sampling(lz_call *call, int first) {
  int rank = lz_spatial_rank(call);
  lz_require_same_dtype(call, LZ_ARG(first) | LZ_ARG(first + 1));
  lz_value x = lz_arg_wide(call, first), grid = lz_arg_wide(call, first + 1);
  lz_grid_attrs o = {lz_arg_int(call, first + 2), lz_arg_int(call, first + 3), lz_arg_bool(call, first + 4)};
  if (lz_rank(x) != rank + 2 || lz_rank(grid) != rank + 2 || lz_dim(grid, 0) != lz_dim(x, 0) ||
      lz_dim(grid, -1) != rank || lz_shape_count(lz_plane_shape(lz_shape_of(x))) == 0) {
    lz_fail(call, "cannot sample input %s at grid %s", LZ_SHOW(lz_shape_of(x)), LZ_SHOW(lz_shape_of(grid)));
  }
  if (o.mode < LZ_GRID_LINEAR || o.mode > LZ_GRID_CUBIC || o.padding < LZ_GRID_ZEROS ||
      o.padding > LZ_GRID_REFLECTION || (o.mode == LZ_GRID_CUBIC && rank == 3)) {
    lz_decline(call, "this mode");
  }
  return (sampling){x, grid, o};
}

static lz_value grid_sample(lz_call *call) {
  sampling s = arg_sampling(call, 0);
  return lz_grid_sample(s.x, s.grid, s.attrs);
}

static lz_value grid_sample_backward(lz_call *call) {
  sampling s = arg_sampling(call, 1);
  lz_shape output = lz_shape_of(s.x);
  for (int dim = 2; dim < output.rank; dim++) output.dims[dim] = lz_dim(s.grid, dim - 1);
  if (!lz_require_shape(call, 0, output, "a gradient")) return NULL;
  lz_value x_grad = lz_grid_sample_grad(lz_arg_wide(call, 0), s.x, s.grid, s.attrs);
  lz_set_result(call, 1, lz_narrow(call, x_grad + 1));
  return lz_wants_result(call, 6, 0) ? x_grad : NULL;
}

LZ_OP_FAMILY(grid_sample,  //
             {"grid_sampler_2d", "default", grid_sample, LZ_KIND_FLOAT},
             {"grid_sampler_3d", "default", grid_sample, LZ_KIND_FLOAT},
             {"grid_sampler_2d_backward", "default", grid_sample_backward, LZ_KIND_FLOAT},
             {"grid_sampler_3d_backward", "default", grid_sample_backward, LZ_KIND_FLOAT})
