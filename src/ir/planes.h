// Addressing [batch, channel, spatial...] by *position*: an index into the flattened spatial dimensions.
#ifndef LZ_IR_PLANES_H_
#define LZ_IR_PLANES_H_

#include "ir/build.h"

static inline lz_shape lz_plane_shape(lz_shape shape) {
  return lz_shape_pick(shape, lz_axes_range(2, LZ_MAX_RANK));
}

// [batch, channel, position]
static inline lz_value lz_flatten_planes(lz_value x) {
  return lz_reshape(x, LZ_SHAPE(lz_dim(x, 0), lz_dim(x, 1), lz_shape_count(lz_plane_shape(lz_shape_of(x)))));
}

// The narrowest of LZ_I32 and LZ_I64 that holds the plane's positions.
lz_dtype lz_position_dtype(lz_shape plane);

// The least bid among a window's elements is that of its last NaN, or else of its first maximum.
lz_value lz_bid(lz_value element, lz_value maximum, lz_value position);
lz_value lz_position_of_bid(lz_value least);

// Reduces `axes` of `elements` to the maxima, and to the int64 entries of `positions`, which has the same
// shape, at which they lie. They are chosen as by lz_max_pool.
void lz_max_with_positions(lz_value elements, lz_value positions, lz_axes axes, lz_value *out_maxima,
                           lz_value *out_positions);

// The same for windows of `x`. For each spatial dimension, `taps` holds the coordinates of the windows'
// elements as [windows, taps]. They must be in range, and may repeat.
void lz_max_of_windows(lz_value x, const lz_value *taps, lz_value *out_maxima, lz_value *out_positions);

// Zeros of `shape`, with each of `values` combined into its own plane at its entry of `positions`. Positions
// out of range are dropped.
lz_value lz_scatter_to_planes(lz_prim combiner, lz_value values, lz_value positions, lz_shape shape);

#endif  // LZ_IR_PLANES_H_
