// How one dimension's elements lie in its padded form.
//
// An element has a *position* among the true ones and a *place* among all. A dimension is a product of
// factors, each with its true elements first. So [batch * length] keeps the gaps of [batch, length], and
// reshaping one to the other moves nothing. Padding holds anything, NaN included, unless it was just filled.
#ifndef LZ_PADDING_EXTENT_H_
#define LZ_PADDING_EXTENT_H_

#include "ir/build.h"

typedef struct lz_factor {
  int64_t size, capacity;
  // At run time the size is `scale` times this int32. NULL if the factor is fixed, and so has no padding.
  lz_value length;
  int64_t scale;
} lz_factor;

enum { LZ_MOST_FACTORS = 8 };

// Lives in its graph's arena. Only the first factor can be a fixed one, since any other joins its neighbor.
typedef struct lz_extent {
  lz_graph *graph;
  int64_t size, capacity;
  int count;
  lz_factor factors[LZ_MOST_FACTORS];
  lz_value positions, is_true;  // Made once.
} lz_extent;

// A value of the padded graph.
typedef struct lz_padded {
  lz_value value;
  lz_extent *extents[LZ_MAX_RANK];
} lz_padded;

lz_extent *lz_extent_fixed(lz_graph *graph, int64_t size);
lz_extent *lz_extent_create(int64_t size, int64_t capacity, lz_value length);
// The same elements, with no gap between them.
lz_extent *lz_extent_packed(lz_extent *extent, int64_t capacity);
// What merging adjacent dimensions gives.
lz_extent *lz_extent_join(lz_graph *graph, lz_extent *const *parts, int count);

static inline bool lz_extent_is_packed(const lz_extent *extent) { return extent->count == 1; }
static inline bool lz_extent_is_fixed(const lz_extent *extent) {
  return extent->count == 1 && !extent->factors->length;
}
// Whether each element has the same place in both.
bool lz_extent_matches(const lz_extent *a, const lz_extent *b);

// Its size, as an int32 of rank 0.
lz_value lz_extent_length(const lz_extent *extent);
// Vectors with an entry for each place.
lz_value lz_extent_positions(lz_extent *extent);
lz_value lz_extent_is_true(lz_extent *extent);
// From each entry of a signed integer array to the other kind.
lz_value lz_extent_place_of(const lz_extent *extent, lz_value positions);
lz_value lz_extent_position_of(const lz_extent *extent, lz_value places);

// True at the places that are no padding along any of `axes`. NULL if all are.
lz_value lz_padded_mask(const lz_padded *x, lz_axes axes);
// Sets the padding along `axes`.
void lz_padded_fill(lz_padded *x, lz_axes axes, lz_scalar number);
// Makes `dim` the elements at `positions`, a vector with an entry for each place of `extent`.
void lz_padded_take(lz_padded *x, int dim, lz_value positions, lz_extent *extent);
// Moves the elements of `dim` to their places in another extent of the same size.
void lz_padded_refit(lz_padded *x, int dim, lz_extent *extent);
// Closes the gaps along `axes`.
void lz_padded_pack(lz_padded *x, lz_axes axes);

#endif  // LZ_PADDING_EXTENT_H_
