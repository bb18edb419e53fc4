#include "ir/planes.h"

// 64-bit integers are slow on accelerators.
lz_dtype lz_position_dtype(lz_shape plane) { return lz_shape_count(plane) < INT32_MAX ? LZ_I32 : LZ_I64; }

lz_value lz_bid(lz_value element, lz_value maximum, lz_value position) {
  lz_dtype dtype = lz_dtype_of(position);
  lz_value loser = lz_constant(lz_graph_of(position), dtype, lz_dtype_highest(dtype));
  return lz_select(lz_is_nan(element), lz_not(position), lz_select(lz_eq(element, maximum), position, loser));
}

lz_value lz_position_of_bid(lz_value least) { return lz_convert(lz_max(least, lz_not(least)), LZ_I64); }

void lz_max_with_positions(lz_value elements, lz_value positions, lz_axes axes, lz_value *out_maxima,
                           lz_value *out_positions) {
  *out_maxima = lz_reduce(LZ_MAX, elements, axes);
  lz_value bids = lz_bid(elements, lz_keep_dims(*out_maxima, lz_shape_of(elements), axes), positions);
  *out_positions = lz_position_of_bid(lz_reduce(LZ_MIN, bids, axes));
}

void lz_max_of_windows(lz_value x, const lz_value *taps, lz_value *out_maxima, lz_value *out_positions) {
  lz_graph *graph = lz_graph_of(x);
  lz_shape plane = lz_plane_shape(lz_shape_of(x)), grid = {2 * plane.rank};  // [windows..., taps...]
  for (int i = 0; i < plane.rank; i++) {
    grid.dims[i] = lz_dim(taps[i], 0);
    grid.dims[plane.rank + i] = lz_dim(taps[i], 1);
  }
  lz_dtype dtype = lz_position_dtype(plane);
  lz_value positions = lz_const_int(graph, dtype, 0);
  for (int i = 0; i < plane.rank; i++) {
    lz_value along =
        lz_broadcast_along(lz_convert(taps[i], dtype), grid, lz_axis(i) | lz_axis(plane.rank + i));
    positions = lz_add(lz_mul(positions, lz_const_int(graph, dtype, plane.dims[i])), along);
  }
  lz_value coordinates = lz_reshape(positions, lz_shape_insert(grid, grid.rank, 1));
  lz_value elements = lz_gather(lz_flatten_planes(x), coordinates, lz_axis(2));  // [grid..., batch, channel]
  positions = lz_broadcast_along(positions, lz_shape_of(elements), lz_axes_range(0, grid.rank));
  lz_max_with_positions(elements, positions, lz_axes_range(plane.rank, grid.rank), out_maxima, out_positions);
  lz_shape order = {plane.rank + 2, {plane.rank, plane.rank + 1, 0, 1, 2}};
  *out_maxima = lz_transpose(*out_maxima, order);
  *out_positions = lz_transpose(*out_positions, order);
}

lz_value lz_scatter_to_planes(lz_prim combiner, lz_value values, lz_value positions, lz_shape shape) {
  lz_graph *graph = lz_graph_of(values);
  if (lz_count(values) == 0 || lz_shape_count(shape) == 0) return lz_zeros(graph, lz_dtype_of(values), shape);
  int64_t planes = shape.dims[0] * shape.dims[1];
  lz_shape rows = LZ_SHAPE(planes, lz_count(values) / planes), column = lz_shape_insert(rows, 2, 1);
  lz_value coordinates[] = {lz_iota(graph, lz_dtype_of(positions), column, 0), lz_reshape(positions, column)};
  lz_value zeros = lz_zeros(graph, lz_dtype_of(values), LZ_SHAPE(planes, lz_shape_count(shape) / planes));
  lz_value flat = lz_scatter(combiner, zeros, lz_concat(coordinates, 2, 2), lz_axes_range(0, 2),
                             lz_reshape(values, rows));
  return lz_reshape(flat, shape);
}
