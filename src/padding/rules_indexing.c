// Padded forms of gathers and scatters. Their coordinates are positions, which must become places.
#include "padding/rules.h"

typedef lz_value column_map(const lz_extent *extent, lz_value positions);

static lz_value length_like(const lz_extent *extent, lz_value positions) {
  return lz_convert(lz_extent_length(extent), lz_dtype_of(positions));
}

static lz_value nearest_place(const lz_extent *extent, lz_value positions) {
  lz_value last = lz_sub(length_like(extent, positions), lz_const_like(positions, 1));
  return lz_extent_place_of(extent, lz_max(lz_min(positions, last), lz_const_like(positions, 0)));
}

// Without gaps, what is out of range lands in the padding or is dropped.
static lz_value place_or_nowhere(const lz_extent *extent, lz_value positions) {
  if (lz_extent_is_packed(extent)) return positions;
  lz_value is_inside =
      lz_and(lz_ge(positions, lz_const_like(positions, 0)), lz_lt(positions, length_like(extent, positions)));
  return lz_select(is_inside, lz_extent_place_of(extent, positions), lz_const_like(positions, -1));
}

static void translate_coordinates(lz_padding_call *call, column_map *translate) {
  lz_padded *coordinates = &call->in[1];
  const int last = lz_rank(coordinates->value) - 1;
  const lz_shape dims = lz_axes_list((lz_axes)((const lz_index_attrs *)lz_node_attrs(call->node))->axes);
  lz_need_exact(call, coordinates, lz_axis(last));
  if (lz_dtype_of(coordinates->value) != LZ_I32) coordinates->value = lz_convert(coordinates->value, LZ_I64);
  lz_value columns[LZ_MAX_RANK];
  bool is_changed = false;
  for (int i = 0; i < dims.rank; i++) {
    const lz_extent *extent = call->in->extents[dims.dims[i]];
    lz_value column = lz_slice_along(coordinates->value, last, i, 1);
    columns[i] = lz_extent_is_fixed(extent) ? column : translate(extent, column);
    is_changed |= columns[i] != column;
  }
  if (is_changed) coordinates->value = lz_concat(columns, dims.rank, last);
}

void lz_gather_padded(lz_padding_call *call) {
  translate_coordinates(call, nearest_place);
  lz_emit(call, NULL, NULL);
}

void lz_scatter_padded(lz_padding_call *call) {
  translate_coordinates(call, place_or_nowhere);
  lz_padded_fill(&call->in[1], LZ_ALL_AXES, lz_scalar_int(-1));
  lz_emit(call, NULL, NULL);
}
