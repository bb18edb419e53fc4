// What the two Winograd drivers share: images cut into patches, and the layout of their transformed planes.
//
// The method's error follows the largest values of a patch, and the direct method's those of a window. So the
// drivers leave to the direct method whatever would show the difference:
//
// - The whole call, for masks and whole numbers, whose direct sums are exact; for denormals alone; and for
//   filters that are masked, pruned or block-diagonal.
// - The images with a result that is not finite, or with a patch whose pixels differ greatly in size, as at
//   a hole or the edge of a blank region.
// - In a filter's gradient, the filters with taps far smaller than the transformed sums that they come from,
//   or the whole call if those are many or a result is not finite.
//
// On other data the two differ in the last bits, and those bits depend on pixels up to three away.
#ifndef LZ_BACKENDS_CPU_KERNELS_WINOGRAD_H_
#define LZ_BACKENDS_CPU_KERNELS_WINOGRAD_H_

#include "backends/cpu/kernels/fetch.h"

// Whether any of `parts` consecutive runs of floats, not all zero, are small multiples of one power of two,
// as masks and whole numbers are. The direct method may sum their GEMMs exactly.
bool lz_has_coarse_weights(const void *values, lz_element element, int64_t parts, int64_t part_count);
static inline bool lz_has_coarse_part(const float *values, int64_t parts, int64_t part_count) {
  return lz_has_coarse_weights(values, LZ_ELEMENT_WORD, parts, part_count);
}

// Images under a grid of patches, 4 pixels apart, whose first corner lies at (-top_padding, -left_padding).
typedef struct {
  int64_t height, width, channels;
  int64_t top_padding, left_padding;
  int64_t patches_down, patches_across;
} lz_patch_grid;

static inline int64_t lz_patch_grid_image_floats(const lz_patch_grid *grid) {
  return grid->height * grid->width * grid->channels;
}

// 36 matrices with a row for each patch, or for each input channel.
typedef struct {
  float *data;
  int64_t row_stride, plane_stride;
} lz_planes;

// A transform touches the same spot of every plane. An odd number of cache lines between them uses every set.
static inline lz_planes lz_planes_layout(int64_t rows, int64_t row_stride) {
  return (lz_planes){NULL, row_stride, lz_round_up(rows * row_stride, 32) + 16};
}

static inline int64_t lz_planes_floats(const lz_planes *planes) {
  return LZ_WINOGRAD_PLANES * planes->plane_stride;
}

// Describes `channels` channels of one patch, with row `row` of the planes. Returns the offset of the first
// of those channels in the patch's image.
static inline int64_t lz_patch_grid_locate(const lz_patch_grid *grid, int64_t patch, int64_t channel,
                                           int64_t channels, const lz_planes *planes, int64_t row,
                                           lz_winograd_patch_args *out_args) {
  const int64_t patch_row = patch / grid->patches_across;
  *out_args = (lz_winograd_patch_args){
      .height = grid->height,
      .width = grid->width,
      .pixel_stride = grid->channels,
      .channels = channels,
      .top = patch_row % grid->patches_down * LZ_WINOGRAD_OUT - grid->top_padding,
      .left = patch % grid->patches_across * LZ_WINOGRAD_OUT - grid->left_padding,
      .planes = planes->data + row * planes->row_stride,
      .plane_stride = planes->plane_stride,
  };
  return patch_row / grid->patches_down * lz_patch_grid_image_floats(grid) + channel;
}

// Transforms some channels of patches [first, first + count) into the rows of `planes`.
static inline void lz_patch_grid_transform(const lz_patch_grid *grid,
                                           void (*transform)(const lz_winograd_patch_args *),
                                           const float *images, int64_t first, int64_t count, int64_t channel,
                                           int64_t channels, const lz_planes *planes) {
  for (int64_t i = 0; i < count; i++) {
    lz_winograd_patch_args args;
    const int64_t offset = lz_patch_grid_locate(grid, first + i, channel, channels, planes, i, &args);
    args.source = images + offset;
    transform(&args);
  }
}

// The image rows under patches [first, first + count), of which each has `side`.
static inline lz_runs lz_patch_grid_rows(const lz_patch_grid *grid, const float *images, int64_t first,
                                         int64_t count, int64_t side) {
  int64_t ends[2];
  for (int i = 0; i < 2; i++) {
    const int64_t patch = first + i * (count - 1), patch_row = patch / grid->patches_across;
    const int64_t row = patch_row % grid->patches_down * LZ_WINOGRAD_OUT - grid->top_padding + i * side;
    ends[i] = patch_row / grid->patches_down * grid->height + lz_max64(0, lz_min64(row, grid->height));
  }
  const int64_t row_floats = grid->width * grid->channels;
  return lz_runs_of_floats(images + ends[0] * row_floats, count > 0 ? (ends[1] - ends[0]) * row_floats : 0);
}

// Runs `gemm`, which describes the first plane, on all 36. It fetches `later` meanwhile.
void lz_planes_multiply(const lz_simd *simd, lz_multiply_args gemm, const lz_planes *a, const lz_planes *b,
                        const lz_planes *c, const lz_runs later[2]);

#endif  // LZ_BACKENDS_CPU_KERNELS_WINOGRAD_H_
