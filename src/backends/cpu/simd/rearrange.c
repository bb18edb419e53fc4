// Copies that change a matrix's layout. They work in squares of 8, or of 4 at the narrowest width: wider
// squares would need more shuffles for each float, and fit fewer shapes.
#include "backends/cpu/simd/vec.h"

#if LZ_LANES >= 8
#define SIDE 8
#else
#define SIDE 4
#endif

typedef float line __attribute__((vector_size(SIDE * sizeof(float)), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(4), may_alias));

// Transposes four lines within each group of four lanes, which is as far as cheap shuffles reach.
LZ_INLINE void store_transposed(const line in[4], float *to, int64_t to_stride) {
#if SIDE == 8
#define SHUFFLE(x, y, a, b, c, d) \
  __builtin_shufflevector(x, y, a, b, (c) + 8, (d) + 8, (a) + 4, (b) + 4, (c) + 12, (d) + 12)
#else
#define SHUFFLE(x, y, a, b, c, d) __builtin_shufflevector(x, y, a, b, (c) + 4, (d) + 4)
#endif
  const line low01 = SHUFFLE(in[0], in[1], 0, 1, 0, 1), high01 = SHUFFLE(in[0], in[1], 2, 3, 2, 3);
  const line low23 = SHUFFLE(in[2], in[3], 0, 1, 0, 1), high23 = SHUFFLE(in[2], in[3], 2, 3, 2, 3);
  *(line *)to = SHUFFLE(low01, low23, 0, 2, 0, 2);
  *(line *)(to + to_stride) = SHUFFLE(low01, low23, 1, 3, 1, 3);
  *(line *)(to + 2 * to_stride) = SHUFFLE(high01, high23, 0, 2, 0, 2);
  *(line *)(to + 3 * to_stride) = SHUFFLE(high01, high23, 1, 3, 1, 3);
}

// to[j * to_stride + i] = from[offsets[i] + j], for i < SIDE and j < 4.
LZ_INLINE void transpose_four(const float *from, const int64_t *offsets, float *to, int64_t to_stride) {
  line in[4];
  LZ_UNROLL for (int i = 0; i < 4; i++) {
#if SIDE == 8
    const quad low = *(const quad *)(from + offsets[i]), high = *(const quad *)(from + offsets[i + 4]);
    in[i] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
#else
    in[i] = *(const quad *)(from + offsets[i]);
#endif
  }
  store_transposed(in, to, to_stride);
}

LZ_INLINE void gather_line(const float *from, const int64_t *offsets, float *to) {
  LZ_UNROLL for (int i = 0; i < SIDE; i++) to[i] = from[offsets[i]];
}

void LZ_SIMD(transpose)(const lz_transpose_args *args) {
  const int64_t rows = args->rows, cols = args->cols, from_stride = args->from_stride,
                to_stride = args->to_stride;
  int64_t offsets[SIDE], i = 0;
  LZ_UNROLL for (int lane = 0; lane < SIDE; lane++) offsets[lane] = lane * from_stride;
  for (; i + SIDE <= rows; i += SIDE) {
    const float *from = args->from + i * from_stride;
    float *to = args->to + i;
    int64_t j = 0;
    for (; j + 4 <= cols; j += 4) transpose_four(from + j, offsets, to + j * to_stride, to_stride);
    for (; j < cols; j++) gather_line(from + j, offsets, to + j * to_stride);
  }
  for (; i < rows; i++) {
    const float *from = args->from + i * from_stride;
    float *to = args->to + i;
    for (int64_t j = 0; j < cols; j++) to[j * to_stride] = from[j];
  }
}

LZ_INLINE bool consecutive(const int64_t *offsets, int64_t count) {
  for (int64_t i = 1; i < count; i++) {
    if (offsets[i] != offsets[0] + i) return false;
  }
  return true;
}

// Packs rows [first, end) of the SIDE columns that start at `col`.
LZ_INLINE void pack_strip(const lz_pack_args *args, int64_t first, int64_t end, int64_t col) {
  const int64_t *rows = args->from_rows, *cols = args->from_cols + col, count = args->cols - col;
  const float *from = args->from;
  float *to = args->to + col / LZ_PANEL * args->rows * LZ_PANEL + col % LZ_PANEL;
  if (count < SIDE) {
    for (int64_t k = first; k < end; k++) {
      *(line *)(to + k * LZ_PANEL) = (line){0};
      LZ_UNROLL for (int j = 0; j < SIDE - 1; j++) {
        if (j < count) to[k * LZ_PANEL + j] = from[rows[k] + cols[j]];
      }
    }
  } else if (consecutive(cols, SIDE)) {
    from += cols[0];
    for (int64_t k = first; k < end; k++) *(line *)(to + k * LZ_PANEL) = *(const line *)(from + rows[k]);
  } else {
    int64_t offsets[SIDE], k = first;
    memcpy(offsets, cols, sizeof offsets);
    while (k < end) {
      if (k + 4 <= end && consecutive(rows + k, 4)) {
        transpose_four(from + rows[k], offsets, to + k * LZ_PANEL, LZ_PANEL);
        k += 4;
      } else {
        gather_line(from + rows[k], offsets, to + k * LZ_PANEL);
        k++;
      }
    }
  }
}

LZ_INLINE void prefetch(const lz_pack_args *args, int64_t row, int64_t end_row, int64_t row_step, int64_t col,
                        int64_t end_col) {
  for (; col < end_col && col < args->cols; col++) {
    const float *from = (const float *)args->from + args->from_cols[col];
    for (int64_t k = row; k < end_row && k < args->rows; k += row_step)
      __builtin_prefetch(from + args->from_rows[k], 0, 2);
  }
}

void LZ_SIMD(pack_scattered)(const lz_pack_args *args) {
  // Follow the source's order in memory: down whole columns if they are contiguous, else across a few rows.
  const bool by_columns = args->rows >= 16 && consecutive(args->from_rows, 16);
  const int64_t step = by_columns ? args->rows : 16;
  const int64_t cols = (args->cols + LZ_LANES - 1) / LZ_LANES * LZ_LANES;
  for (int64_t first = 0; first < args->rows; first += step) {
    const int64_t end = first + step < args->rows ? first + step : args->rows;
    for (int64_t col = 0; col < cols; col += SIDE) {
      // The pieces are too short for the processor to see them coming, and weights are seldom in cache.
      if (by_columns) {
        prefetch(args, 0, args->rows, 16, col + SIDE, col + 2 * SIDE);
      } else if (col % 16 == 0) {
        prefetch(args, end, end + step, 1, col, col + 1);
      }
      pack_strip(args, first, end, col);
    }
  }
}
