// The innermost loops of the kernels. Each is written once over `lz_vec` (vec.h) and compiled for every
// vector width; an `lz_simd` holds one width's build of them all. They run on the calling thread, allocate
// nothing and need no alignment. Offsets and strides count floats.
#ifndef LZ_BACKENDS_CPU_SIMD_SIMD_H_
#define LZ_BACKENDS_CPU_SIMD_SIMD_H_

#include <stdbool.h>
#include <stdint.h>

#include "backends/cpu/simd/attention.h"
#include "backends/cpu/simd/bytes.h"
#include "backends/cpu/simd/fusion.h"
#include "backends/cpu/simd/layers.h"
#include "backends/cpu/simd/quantized.h"

enum {
  LZ_TILE_ROWS = 6,  // Rows of a product that are held in registers at once, at every width.
  LZ_MAX_LANES = 16,
  LZ_MAX_PANEL = 64,
  LZ_LINES_AT_ONCE = 4,  // Of a matrix that is read only once.
  LZ_FETCH_PARTS = 4,
  LZ_FETCH_DEPTH = 16,  // Steps of a tile between one turn at fetching and the next.
  LZ_WINOGRAD_OUT = 4,  // F(4x4, 3x3): a 6x6 patch of the input gives 4x4 outputs.
  LZ_WINOGRAD_IN = 6,
  LZ_WINOGRAD_PLANES = LZ_WINOGRAD_IN * LZ_WINOGRAD_IN,
};

// The places in an epilogue where a result may be rounded to bfloat16, though it is stored as float32.
enum { LZ_ROUND_SUM = 1, LZ_ROUND_BIASED = 2, LZ_ROUND_SHIFTED = 4, LZ_ROUND_WITH_RESIDUAL = 8 };

// What happens to a result before it is stored: relu((result + bias) * scale + shift + residual). Each part
// is optional, and rounds as an operator of its own would.
typedef struct {
  const float *bias, *scale, *shift;  // One entry for each channel, or column.
  const float *residual;              // Laid out as the output, which it must not overlap.
  bool relu;                          // Keeps NaN.
  int rounds;                         // Only in a convolution or a GEMM.
} lz_epilogue;

// The epilogue of the part of an output that starts at `channel`, `offset` floats in.
static inline lz_epilogue lz_epilogue_at(const lz_epilogue *whole, int64_t channel, int64_t offset) {
  lz_epilogue part = *whole;
  if (part.bias) part.bias += channel;
  if (part.scale) part.scale += channel;
  if (part.shift) part.shift += channel;
  if (part.residual) part.residual += offset;
  return part;
}

// `count` runs of memory, `stride` bytes apart.
typedef struct {
  const char *start;
  int64_t bytes, stride, count;
} lz_runs;

// Memory that later calls will use, in the order in which it is fetched, and how far that has come.
typedef struct {
  lz_runs parts[LZ_FETCH_PARTS];
  int64_t part_count, lines_each_turn;
  int64_t part, done_bytes;
} lz_fetch;

// Of a weight that is read in place: WORD for float32, BF16, F16 or I8. Where a build takes pairs, WORD and
// I8 stand for two neighbours.
static inline int64_t lz_weight_bytes(lz_element element, bool takes_pairs) {
  return element == LZ_ELEMENT_WORD ? 4 : element != LZ_ELEMENT_I8 || takes_pairs ? 2 : 1;
}

// c = epilogue(a * b), or epilogue(c + a * b). `a` is read through offset tables, so it may be transposed, or
// be the overlapping windows of an image, with no copy. `b` is cut into panels of `lz_simd.panel` columns,
// and its rows are readable up to a whole vector.
typedef struct {
  int64_t rows, cols, depth;
  const float *a;  // a(i, k) = a[a_rows[i] + a_cols[k]]
  const int64_t *a_rows, *a_cols;
  const float *b;  // b(k, j) = b[j / panel * b_panel_stride + k * b_row_stride + j % panel]
  int64_t b_row_stride, b_panel_stride;
  float *c;  // c(i, j) = c[c_rows[i] + j]
  const int64_t *c_rows;
  bool accumulate;
  lz_epilogue epilogue;
  lz_fetch *fetch;  // Optional. Advances while the product is computed.
} lz_multiply_args;

// `count` contiguous lines of `length` weights, `stride` apart, that are read once and in order.
typedef struct {
  const void *data;
  lz_element element;  // As for lz_weight_bytes.
  int64_t count, length, stride;
} lz_weight_lines;

// out[i * out_stride + j] = Σ few[few_lines[i] + k] * many(j, k). Rows have room for LZ_LINES_AT_ONCE more.
typedef struct {
  lz_weight_lines many;
  int64_t few_count;
  const float *few;
  const int64_t *few_lines;
  float *out;
  int64_t out_stride;
} lz_dots_args;

// out[i * out_stride + j] = Σ few[i * many.count + k] * many(k, j).
typedef struct {
  lz_weight_lines many;
  int64_t few_count;
  const float *few;
  float *out;
  int64_t out_stride;
} lz_weigh_rows_args;

typedef enum { LZ_NUMBER_DOUBLE, LZ_NUMBER_64_BITS, LZ_NUMBER_32_BITS } lz_number;

// out[i * out_stride + j] += Σ a[i * a_row + k * a_step] * b(k, j), with strides that count numbers. To
// `multiply_numbers`, the rows of `b` are `b_stride` apart, and those of `out` have room for whole pairs of
// vectors. To `dot_numbers` its columns are, `a_step` is 1, and `out` has room for whole LZ_LINES_AT_ONCE.
typedef struct {
  lz_number number;
  int64_t rows, cols, depth;
  const void *a, *b;
  int64_t a_row, a_step, b_stride;
  int64_t b_ahead;  // What lies so far past each element is fetched.
  void *out;
  int64_t out_stride;
} lz_multiply_numbers_args;

// Words [first, end) of a random stream, whose n-th four come from the counter plus n. 64 divides `first`.
typedef struct {
  uint64_t key, counter_low, counter_high;
  int64_t first, end;
  uint32_t *out;
} lz_philox_args;

// Copies from(k, j) = from[from_rows[k] + from_cols[j]] into panels, laid out as `b` above with a row stride
// of `panel` and a panel stride of `rows * panel`. Rows are filled with zeros up to a whole vector.
typedef struct {
  int64_t rows, cols;
  const void *from;
  const int64_t *from_rows, *from_cols;
  float *to;
  lz_element element;  // Of `from`, as for lz_weight_bytes.
} lz_pack_args;

// to[j * to_stride + i] = from[i * from_stride + j]
typedef struct {
  int64_t rows, cols;
  const float *from;
  int64_t from_stride;
  float *to;
  int64_t to_stride;
} lz_transpose_args;

// One square patch of a channels-last image, and its 36 transformed values for each channel. What lies
// outside the image reads as zero and is not written. Planes hold whole vectors, with zeros after the last
// channel.
typedef struct {
  const float *source;  // The image's first pixel, for the transforms that read it,
  float *target;        // and for the one that writes it.
  int64_t height, width, pixel_stride, channels;
  int64_t top, left;
  float *planes;
  int64_t plane_stride;
  lz_epilogue epilogue;  // Of `target`.
} lz_winograd_patch_args;

// `rows` by `cols` filters, as taps[(row * 9 + tap) * row_stride + col] and, transformed, as
// planes[plane * plane_stride + row * row_stride + col]. Rows hold whole vectors.
typedef struct {
  int64_t rows, cols, row_stride;
  float *taps, *planes;
  int64_t plane_stride;
  bool flip;  // Turns each filter by half a turn before transforming it.
  // From planes to taps: doubted[row * row_stride + col] is set, at the start of each vector, if one of its
  // filters has taps so much smaller than its planes that their rounding shows.
  bool *doubted;
} lz_winograd_filter_args;

// Adds a square of 4x4 pixels of dy to the gradients of one input channel's 3x3 filters, by the direct
// method: taps[tap * tap_stride + col] += Σ x(top + i - top_padding + tap / 3, ...) * dy(top + i, ...)[col].
typedef struct {
  const float *x, *dy;  // The images' first pixels, at that channel and at column 0. dy is finite.
  int64_t x_height, x_width, x_stride, dy_height, dy_width, dy_stride;
  int64_t top, left, top_padding, left_padding;
  int64_t cols, vector_count;
  const int64_t *vectors;  // The first column of each that is wanted.
  float *taps;
  int64_t tap_stride;
} lz_patch_taps_args;

// Sums down the columns of `count` floats in rows of `width`; the last row may be short. With d = x - center
// and g = `weight` (laid out as x) or else d: sum = Σ g and product = Σ g d. Without `center`, sum = Σ x
// alone.
typedef struct {
  int64_t count, width;
  const float *x, *center, *weight;
  float *sum, *product;
} lz_column_sums_args;

// out = relu((x - center) * scale + shift + other * other_scale), over rows as above. `x`, `other` and `out`
// are whole arrays, the rest one row. `other` and `other_scale` are optional.
typedef struct {
  int64_t count, width;
  const float *x, *center, *scale, *shift, *other, *other_scale;
  bool relu;
  float *out;
} lz_column_affine_args;

// Combines each row of x(i, j) = x[i * row_stride + j], or each column, into one entry of `out`.
typedef struct {
  int64_t rows, cols, row_stride;
  bool is_max;  // Else the sum.
  const float *x;
  float *out;
} lz_reduce_args;

// Row i of `out` = Σ weights[k] * row sources[k] of `x`, over starts[i] <= k < starts[i + 1].
typedef struct {
  int64_t first, end, cols;
  const float *x;
  const int32_t *starts, *sources;
  const float *weights;
  float *out;
} lz_blend_args;

// Which positions of one axis meet: result position i takes `count[i]` pairs, from i * `stride` on, of a
// source position and the filter tap that joins them.
typedef struct {
  int64_t stride;
  int32_t *count, *position, *tap;
} lz_reach;

// One row of the result of a window operation that keeps channels apart.
typedef struct {
  const float *source;  // The image's first pixel.
  int64_t source_width, channels;
  lz_reach down, across;
  int64_t row, width;
  float *out;            // The row's first pixel.
  int32_t *indices;      // Maximum: laid out as `out`; optional.
  const float *filter;   // Depthwise: [taps down, taps across, channels].
  lz_epilogue epilogue;  // Depthwise and overlap.
} lz_window_row_args;

// sum[c] += Σ a[i * a_stride + c] * b[i * b_stride + c], over i < count.
typedef struct {
  int64_t count, channels;
  const float *a, *b;
  int64_t a_stride, b_stride;
  float *sum;
} lz_channel_dot_args;

// X(result, name, argument type)
#define LZ_SIMD_ROUTINES(X) \
  X(void, multiply, lz_multiply_args) \
  X(void, multiply_numbers, lz_multiply_numbers_args) \
  X(void, dot_numbers, lz_multiply_numbers_args) \
  X(void, multiply_bytes, lz_multiply_bytes_args) \
  X(void, dot_bytes, lz_multiply_bytes_args) \
  X(void, pack_bytes, lz_pack_bytes_args) \
  X(void, dequantize_columns, lz_dequantize_columns_args) \
  X(void, dequantize_rows, lz_dequantize_rows_args) \
  X(void, widen_factors, lz_widen_factors_args) \
  X(void, fusion, lz_fusion_args) \
  X(void, dots, lz_dots_args) \
  X(void, weigh_rows, lz_weigh_rows_args) \
  X(void, philox, lz_philox_args) \
  X(void, pack, lz_pack_args) \
  X(void, pack_scattered, lz_pack_args) /* what `pack` does with any other layout of float32 */ \
  X(void, transpose, lz_transpose_args) \
  X(void, winograd_input, lz_winograd_patch_args)            /* 6x6 pixels to planes */ \
  X(void, winograd_output_gradient, lz_winograd_patch_args)  /* 4x4 pixels to planes */ \
  X(bool, winograd_output, lz_winograd_patch_args)           /* planes to 4x4 pixels; finite and even? */ \
  X(int64_t, winograd_filter, lz_winograd_filter_args)       /* taps to planes; counts zeros */ \
  X(bool, winograd_filter_gradient, lz_winograd_filter_args) /* planes to taps; all finite? */ \
  X(void, patch_taps, lz_patch_taps_args) \
  LZ_LAYER_ROUTINES(X) \
  X(void, column_sums, lz_column_sums_args) \
  X(void, column_affine, lz_column_affine_args) \
  X(void, reduce_rows, lz_reduce_args) \
  X(void, reduce_columns, lz_reduce_args) \
  X(void, blend_rows, lz_blend_args) \
  X(void, max_row, lz_window_row_args) \
  X(void, depthwise_row, lz_window_row_args) \
  X(void, overlap_row, lz_window_row_args) /* each source pixel is [taps, channels] */ \
  X(void, channel_dot, lz_channel_dot_args) \
  X(bool, widen_stored, lz_stored_rows_args) /* all bounded? */ \
  X(void, narrow_to_stored, lz_stored_rows_args) \
  X(void, key_scores, lz_key_scores_args) \
  X(void, softmax_block, lz_softmax_block_args) \
  X(void, softmax_block_gradient, lz_softmax_block_args)

typedef struct {
  const char *name;
  int64_t lanes;      // Floats in a vector.
  int64_t panel;      // Columns of a product that are held in registers at once.
  bool takes_pairs;   // Of bfloat16, as the operands of `multiply`.
  int bytes_in_word;  // As in simd/bytes.h.
#define LZ_SIMD_FIELD(result, name, args) result (*name)(const args *);
  LZ_SIMD_ROUTINES(LZ_SIMD_FIELD)
#undef LZ_SIMD_FIELD
} lz_simd;

// The builds that this processor can run, widest first; NULL after the last.
const lz_simd *lz_simd_supported(int index);
// The build that takes pairs, or NULL if this processor has no instruction for them.
const lz_simd *lz_simd_for_pairs(void);
// The build that multiplies bytes fastest.
const lz_simd *lz_simd_for_bytes(void);

#endif  // LZ_BACKENDS_CPU_SIMD_SIMD_H_
