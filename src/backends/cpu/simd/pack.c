// Packs a matrix whose rows or columns are contiguous, as a weight's are, and widens it on the way.
#include "backends/cpu/simd/weights.h"

enum { BYTES_AHEAD = 2048, LINE_BYTES = 64 };

#define FOR_LANES(i) LZ_UNROLL for (int i = 0; (i) < LZ_LANES; (i)++)

static bool are_consecutive(const int64_t *offsets, int64_t count) {
  int64_t differences = 0;
  for (int64_t i = 1; i < count; i++) differences |= offsets[i] - offsets[0] - i;
  return differences == 0;
}

static bool panels_are_contiguous(const lz_pack_args *args) {
  for (int64_t col = 0; col < args->cols; col += LZ_PANEL) {
    const int64_t left = args->cols - col;
    if (!are_consecutive(args->from_cols + col, left < LZ_PANEL ? left : LZ_PANEL)) return false;
  }
  return true;
}

LZ_INLINE float *column_of(const lz_pack_args *args, int64_t col) {
  return args->to + col / LZ_PANEL * args->rows * LZ_PANEL + col % LZ_PANEL;
}

// Row by row, since rows that are a power of two apart would push one another out of the cache.
LZ_INLINE void pack_rows(const lz_pack_args *given, lz_element element) {
  const lz_pack_args args = *given;  // A copy cannot alias the stores.
  const int64_t bytes = lz_weight_bytes(element, LZ_TAKES_PAIRS),
                rows_ahead = 1 + BYTES_AHEAD / (args.cols * bytes);
  for (int64_t k = 0; k < args.rows; k++) {
    const int64_t ahead =
        (args.from_rows[k + rows_ahead < args.rows ? k + rows_ahead : k] - args.from_rows[k]) * bytes;
    const char *row = lz_weight_at(args.from, element, args.from_rows[k]);
    float *to = args.to + k * LZ_PANEL;
    int64_t col = 0;
    for (; col + LZ_PANEL <= args.cols; col += LZ_PANEL, to += args.rows * LZ_PANEL) {
      const char *from = row + args.from_cols[col] * bytes;
      LZ_UNROLL for (int j = 0; j < LZ_PANEL * bytes; j += LINE_BYTES) __builtin_prefetch(from + ahead + j);
      LZ_UNROLL for (int j = 0; j < LZ_PANEL; j += LZ_LANES)
          lz_vec_store(to + j, lz_weights_load(from + j * bytes, element));
    }
    for (; col < args.cols; col += LZ_LANES, to += LZ_LANES) {
      const char *from = row + args.from_cols[col] * bytes;
      const int64_t left = args.cols - col;
      __builtin_prefetch(from + ahead);
      lz_vec_store(
          to, left >= LZ_LANES ? lz_weights_load(from, element) : lz_weights_load_first(from, element, left));
    }
  }
}

#define EXCHANGE(v, size) \
  FOR_LANES(i) { \
    if (i & (size)) continue; \
    const lz_vec even = LZ_EVEN_BLOCKS((v)[i], (v)[i | (size)], size); \
    (v)[i | (size)] = LZ_ODD_BLOCKS((v)[i], (v)[i | (size)], size); \
    (v)[i] = even; \
  }

LZ_INLINE void transpose_square(lz_vec v[LZ_LANES]) {
  EXCHANGE(v, 1)
  EXCHANGE(v, 2)
#if LZ_LANES > 4
  EXCHANGE(v, 4)
#endif
#if LZ_LANES > 8
  EXCHANGE(v, 8)
#endif
}

// A square at the matrix's edge.
static void pack_corner(const lz_pack_args *args, int64_t k, int64_t col) {
  const lz_element element = args->element;
  const int64_t rows = args->rows - k < LZ_LANES ? args->rows - k : LZ_LANES;
  lz_vec v[LZ_LANES] = {{0}};
  for (int64_t j = 0; j < LZ_LANES && col + j < args->cols; j++) {
    const char *from = lz_weight_at(args->from, element, args->from_rows[k] + args->from_cols[col + j]);
    v[j] = lz_weights_load_first(from, element, rows);
  }
  transpose_square(v);
  float *to = column_of(args, col) + k * LZ_PANEL;
  for (int64_t i = 0; i < rows; i++) lz_vec_store(to + i * LZ_PANEL, v[i]);
}

LZ_INLINE void pack_columns(const lz_pack_args *args, lz_element element) {
  const int64_t rows = args->rows;
  const char *first = lz_weight_at(args->from, element, args->from_rows[0]);
  for (int64_t col = 0; col < args->cols; col += LZ_LANES) {
    const int64_t *cols = args->from_cols + col, left = args->cols - col;
    // The columns are too short for the processor to see the next ones coming.
    const int64_t ahead = left > LZ_LANES ? cols[LZ_LANES] - cols[0] : 0;
    float *to = column_of(args, col);
    int64_t k = 0;
    for (; left >= LZ_LANES && k + LZ_LANES <= rows; k += LZ_LANES) {
      lz_vec v[LZ_LANES];
      FOR_LANES(j) {
        const char *from = lz_weight_at(first, element, cols[j] + k);
        v[j] = lz_weights_load(from, element);
        __builtin_prefetch(lz_weight_at(from, element, ahead), 0, 2);
      }
      transpose_square(v);
      FOR_LANES(i) lz_vec_store(to + (k + i) * LZ_PANEL, v[i]);
    }
    for (; k < rows; k += LZ_LANES) pack_corner(args, k, col);
  }
}

static void pack_one_by_one(const lz_pack_args *args) {
  for (int64_t k = 0; k < args->rows; k++) {
    for (int64_t col = 0; col < args->cols; col++) {
      float *to = column_of(args, col) + k * LZ_PANEL;
      const char *from = lz_weight_at(args->from, args->element, args->from_rows[k] + args->from_cols[col]);
      const lz_vec v = lz_weights_load_first(from, args->element, 1);
      memcpy(to, &v, col % LZ_LANES ? sizeof(float) : sizeof v);
    }
  }
}

void LZ_SIMD(pack)(const lz_pack_args *args) {
#define PACK_ROWS(NAME) \
  if (args->element == LZ_ELEMENT_##NAME) pack_rows(args, LZ_ELEMENT_##NAME);
#define PACK_COLUMNS(NAME) \
  if (args->element == LZ_ELEMENT_##NAME) pack_columns(args, LZ_ELEMENT_##NAME);
  if (args->rows == 0) return;
  const bool is_narrow = args->element != LZ_ELEMENT_WORD;
  if ((is_narrow || args->cols >= LZ_LANES) && panels_are_contiguous(args)) {
    LZ_WEIGHT_ELEMENTS(PACK_ROWS)
  } else if ((is_narrow || (args->rows >= LZ_LANES && args->cols >= LZ_LANES)) &&
             are_consecutive(args->from_rows, args->rows)) {
    LZ_WEIGHT_ELEMENTS(PACK_COLUMNS)
  } else if (is_narrow) {
    pack_one_by_one(args);
  } else {
    LZ_SIMD(pack_scattered)(args);
  }
}
