// The routines of simd.h that normalize rows, and that read and write by index.
#ifndef LZ_BACKENDS_CPU_SIMD_LAYERS_H_
#define LZ_BACKENDS_CPU_SIMD_LAYERS_H_

#include <stdbool.h>
#include <stdint.h>

#include "backends/cpu/simd/fusion.h"

// Between float32 and an `element` of 16 bits.
typedef struct {
  int64_t count;
  lz_element element;
  const void *from;
  void *to;
} lz_cast_args;

// Adjacent rows, each with its own statistics. An optional array that is NULL is left out.
typedef struct {
  int64_t rows, width;
  const float *x, *scale, *bias;
  float epsilon;
  float *out;  // y, or dx.
  float *mean, *inverse_std;
  // By the root mean square only: x * inverse_std is rounded to this, and kept in `unit`, before it is
  // scaled.
  lz_element rounding;
  float *unit;
  // Backward only. The rows' shares are added to `dscale` and `dbias`.
  const float *dy;
  float *dscale, *dbias;
} lz_norm_rows_args;

// As lz_column_sums_args and lz_column_affine_args, with one center for all and the rest for each row.
typedef struct {
  int64_t rows, width;
  const float *x, *other;
  float center;
  float *sum, *product;                      // Σ other, and Σ other * (x - center).
  const float *scale, *shift, *other_scale;  // out = (x - center) * scale + shift + other * other_scale
  float *out;
} lz_plane_args;

// `count` adjacent rows of `length`; or if `stride` is over 1, `count` adjacent columns with that distance
// between their elements. `out` may be an operand.
typedef struct {
  int64_t count, length, stride;
  bool is_log, is_safe;
  const float *x, *dy;  // With a gradient, `x` is the forward result.
  float *out;
} lz_softmax_args;

// The gradient of log-softmax for a `dy` that has values[i] at classes[i] of row i, and zeros elsewhere.
typedef struct {
  int64_t rows, length;
  const float *y;  // May be `out`.
  const int32_t *classes;
  const float *values;
  float *out;
} lz_one_hot_args;

// From row sources[i] of `from` to row targets[i] of `to`, in order.
typedef struct {
  int64_t count, width;
  const int64_t *sources, *targets;
  const float *from;
  float *to;
} lz_rows_args;

// Whether any is outside [0, size), for a positive size that their type holds.
typedef struct {
  int64_t count, bytes, size;
  const void *indices;
} lz_range_args;

typedef struct {
  int64_t rank, sizes[3];   // Of an image.
  int64_t taps;             // Along each dimension: 1, 2 or 4 for nearest, linear or cubic.
  int64_t clips, reflects;  // What becomes of a point outside; with neither it reads zeros.
  int64_t aligns_corners;
  int64_t batch, channels, points;
  int64_t is_channels_last;  // Images and samples alike.
} lz_sampling;

typedef enum { LZ_SAMPLE_VALUES, LZ_SAMPLE_IMAGE_GRADIENT, LZ_SAMPLE_GRID_GRADIENT } lz_sample_task;

// Some points and channels of one image. The image's gradient is added to `out`.
typedef struct {
  const lz_sampling *sampling;
  lz_sample_task task;
  int64_t first_point, end_point, first_channel, end_channel;
  const float *image, *grid, *dy;
  float *out;
} lz_sample_args;

#define LZ_LAYER_ROUTINES(X) \
  X(void, widen_halves, lz_cast_args) \
  X(void, narrow_to_halves, lz_cast_args) \
  X(void, layer_norm, lz_norm_rows_args) /* without `out`, only the statistics */ \
  X(void, layer_norm_gradient, lz_norm_rows_args) \
  X(void, rms_norm, lz_norm_rows_args) \
  X(void, plane_sums, lz_plane_args) \
  X(void, plane_affine, lz_plane_args) \
  X(void, softmax, lz_softmax_args) \
  X(void, cross_entropy_gradient, lz_one_hot_args) \
  X(void, add_rows, lz_rows_args) \
  X(void, take_rows, lz_rows_args) /* to rows 0, 1, ... */ \
  X(bool, any_outside, lz_range_args) \
  X(void, sample, lz_sample_args)

#endif  // LZ_BACKENDS_CPU_SIMD_LAYERS_H_
