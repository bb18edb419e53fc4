// The arguments of the routines that read quantized weights. A weight is stored as a code, and shares a scale
// and a zero with a group of its neighbours along the summed dimension.
#ifndef LZ_BACKENDS_CPU_SIMD_QUANTIZED_H_
#define LZ_BACKENDS_CPU_SIMD_QUANTIZED_H_

#include <stdbool.h>
#include <stdint.h>

#include "backends/cpu/simd/fusion.h"

enum { LZ_QUANTIZED_FEW = 4, LZ_QUANTIZED_LINES = 4 };

// In the first two a code is a byte, and stands for (code - zero) * scale. In the rest it has four bits, and
// stands for (code - 8) * scale + zero; ir/int4.h describes them.
typedef enum {
  LZ_CODES_BY_COLUMN,  // [cols, depth], with scales and zeros [cols, groups].
  LZ_CODES_BY_ROW,     // [depth, cols], with scales and zeros [groups, cols].
  LZ_CODES_HALVES,     // These have each scale before its zero, as [groups, cols, 2].
  LZ_CODES_NEIGHBOURS,
  LZ_CODES_TILES,
} lz_code_layout;

// What is done with rows [first, end) of some columns of weights. Either they are multiplied:
//   out[i * out_stride + j] += Σ few[i * few_stride + k] * weight(k, j), for i < few_count,
// or, if `few_count` is 0, they are written to `out`, from its start.
typedef struct {
  int64_t first, end, cols, group;
  bool is_unsigned;     // Of bytes.
  lz_element rounding;  // Of the weights that bytes stand for: BF16, F16, or WORD for none.
  int64_t few_count;    // At most LZ_QUANTIZED_FEW.
  const float *few;
  int64_t few_stride;
  float *out;
  int64_t out_stride;
} lz_dequantizing;

// For LZ_CODES_BY_COLUMN. To multiply, a group must be whole vectors. Otherwise a column becomes a row of
// `out`, which has room for a vector more, and holds bfloat16 if `writes_pairs`.
typedef struct {
  lz_dequantizing work;
  const uint8_t *codes;
  const float *scales, *zeros;
  int64_t depth;
  bool writes_pairs;
} lz_dequantize_columns_args;

// For the other layouts, of which it takes one block. The rows of `codes` and of `out` reach a multiple of
// two vectors of columns. A tile's words have been transposed, so that a row has one for each column.
typedef struct {
  lz_dequantizing work;
  lz_code_layout layout;
  const uint8_t *codes;  // From row `first` on.
  int64_t row_bytes, bytes_ahead, tile_runs;
  const void *scales, *zeros;  // The zeros of bytes are optional.
  lz_element scale_element, zero_element;
  int64_t first_col, all_cols;  // Of the scales and zeros.
} lz_dequantize_rows_args;

// Elements [first, first + count) as floats. `to` has room for whole vectors.
typedef struct {
  const void *from;
  lz_element element;
  int64_t first, count;
  float *to;
} lz_widen_factors_args;

#endif  // LZ_BACKENDS_CPU_SIMD_QUANTIZED_H_
