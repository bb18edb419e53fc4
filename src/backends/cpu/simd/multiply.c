// The matrix product under every convolution, matmul and attention.
//
// A tile of 6 rows by one panel stays in registers: 12 accumulators of 16 registers, or 24 of 32. The tile's
// rows of `a` stay in the first cache while the panels of `b` stream past from the second.
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/weights.h"

typedef lz_vec tile[LZ_TILE_ROWS][LZ_PANEL_VECTORS];

#define FOR_TILE(i, v) \
  LZ_UNROLL for (int i = 0; (i) < rows; (i)++) LZ_UNROLL for (int v = 0; (v) < vectors; (v)++)

// Only `last` lanes of each row's last vector are real.
LZ_INLINE void store_tile(const lz_multiply_args *args, tile sums, int64_t row, int64_t col, int rows,
                          int vectors, int64_t last) {
#define COUNT(v) ((v) == vectors - 1 ? last : LZ_LANES)
#define LOAD(row_start, v) lz_vec_load_first((row_start) + (v)*LZ_LANES, COUNT(v))
  const lz_epilogue *epilogue = &args->epilogue;
  float *c = args->c;
  int64_t at[LZ_TILE_ROWS];
  LZ_UNROLL for (int i = 0; i < rows; i++) at[i] = args->c_rows[row + i] + col;
  if (args->accumulate) FOR_TILE(i, v) sums[i][v] += LOAD(c + at[i], v);
  if (epilogue->bias) FOR_TILE(i, v) sums[i][v] += LOAD(epilogue->bias + col, v);
  if (epilogue->scale)
    FOR_TILE(i, v) sums[i][v] = lz_vec_rounded(sums[i][v] * LOAD(epilogue->scale + col, v));
  if (epilogue->shift) FOR_TILE(i, v) sums[i][v] += LOAD(epilogue->shift + col, v);
  if (epilogue->residual) FOR_TILE(i, v) sums[i][v] += LOAD(epilogue->residual + at[i], v);
  if (epilogue->relu) FOR_TILE(i, v) sums[i][v] = lz_vec_relu(sums[i][v]);
  FOR_TILE(i, v) lz_vec_store_first(c + at[i] + v * LZ_LANES, sums[i][v], COUNT(v));
}

LZ_INLINE void fetch_some(lz_fetch *fetch) {
  enum { LINE_BYTES = 64 };
  lz_runs *runs = &fetch->parts[fetch->part];
  int64_t done = fetch->done_bytes;
  for (int64_t lines = fetch->lines_each_turn; lines > 0; lines--) {
    __builtin_prefetch(runs->start + done, 0, 2);
    done += LINE_BYTES;
    if (done < runs->bytes) continue;
    done = 0;
    runs->start += runs->stride;
    if (--runs->count > 0) continue;
    if (++fetch->part == fetch->part_count) break;
    runs++;
  }
  fetch->done_bytes = done;
}

LZ_INLINE void multiply_tile(const lz_multiply_args *args, const float *b, int64_t row, int64_t col, int rows,
                             int vectors) {
  const float *a[LZ_TILE_ROWS];
  LZ_UNROLL for (int i = 0; i < rows; i++) {
    a[i] = args->a + args->a_rows[row + i];
    // The output is seldom in cache, and the sum takes long enough to fetch it.
    const int64_t at = args->c_rows[row + i] + col;
    LZ_UNROLL for (int j = 0; j < vectors * LZ_LANES; j += 16) {
      __builtin_prefetch(args->c + at + j);
      if (args->epilogue.residual) __builtin_prefetch(args->epilogue.residual + at + j);
    }
  }

  tile sums;
  FOR_TILE(i, v) sums[i][v] = (lz_vec){0};
  const int64_t b_row_stride = args->b_row_stride;
  const int64_t *end = args->a_cols + args->depth;
  for (const int64_t *k = args->a_cols; k != end;) {
    const int64_t *turn_end = end;
    if (args->fetch && args->fetch->part < args->fetch->part_count) {
      fetch_some(args->fetch);
      if (end - k > LZ_FETCH_DEPTH) turn_end = k + LZ_FETCH_DEPTH;
    }
#pragma GCC unroll 2
    for (; k != turn_end; k++, b += b_row_stride) {
      lz_vec b_row[LZ_PANEL_VECTORS];
      LZ_UNROLL for (int v = 0; v < vectors; v++) b_row[v] = lz_vec_load(b + v * LZ_LANES);
      FOR_TILE(i, v) sums[i][v] = lz_vec_add_product(sums[i][v], lz_vec_repeat(a[i] + *k), b_row[v]);
    }
  }

  const int64_t last = args->cols - col - (vectors - 1) * LZ_LANES;
  if (last >= LZ_LANES) {
    store_tile(args, sums, row, col, rows, vectors, LZ_LANES);
  } else {
    store_tile(args, sums, row, col, rows, vectors, last);
  }
}

typedef void tile_routine(const lz_multiply_args *args, const float *b, int64_t row, int64_t col);

#define FOR_HEIGHTS(X, vectors) \
  X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if LZ_PANEL_VECTORS == 2
#define FOR_SIZES(X) FOR_HEIGHTS(X, 1) FOR_HEIGHTS(X, 2)
#else
#define FOR_SIZES(X) FOR_HEIGHTS(X, 1) FOR_HEIGHTS(X, 2) FOR_HEIGHTS(X, 3) FOR_HEIGHTS(X, 4)
#endif

#define DEFINE_TILE(rows, vectors) \
  static void tile_##rows##x##vectors(const lz_multiply_args *args, const float *b, int64_t row, \
                                      int64_t col) { \
    multiply_tile(args, b, row, col, rows, vectors); \
  }
FOR_SIZES(DEFINE_TILE)

#define NAME_TILE(rows, vectors) [(rows)-1][(vectors)-1] = tile_##rows##x##vectors,
static tile_routine *const tile_routines[LZ_TILE_ROWS][LZ_PANEL_VECTORS] = {FOR_SIZES(NAME_TILE)};

// Rounding would double the code of every tile, so it follows while the rows are in the first cache.
static void finish_rows(const lz_multiply_args *given, int64_t first, int64_t end) {
  const lz_multiply_args args = *given;  // A copy cannot alias the stores.
  for (int64_t row = first; row < end; row++) {
    for (int64_t col = 0, at = args.c_rows[row]; col < args.cols; col += LZ_LANES, at += LZ_LANES) {
      const int64_t count = args.cols - col;
      lz_vec_store_first(args.c + at,
                         lz_vec_finish(lz_vec_load_first(args.c + at, count), &args.epilogue, col, at, count),
                         count);
    }
  }
}

void LZ_SIMD(multiply)(const lz_multiply_args *given) {
  const lz_multiply_args *args = given;
  lz_multiply_args bare;
  if (given->epilogue.rounds) {
    bare = *given;
    bare.epilogue = (lz_epilogue){0};
    args = &bare;
  }
  for (int64_t row = 0, rows; row < args->rows; row += rows) {
    // A tile of under 4 rows waits on the latency of its own sums, so the last two tiles share what is left.
    const int64_t left = args->rows - row;
    rows = left <= LZ_TILE_ROWS ? left : left < LZ_TILE_ROWS + 4 ? (left + 1) / 2 : LZ_TILE_ROWS;
    const float *b = args->b;
    for (int64_t col = 0; col < args->cols; col += LZ_PANEL, b += args->b_panel_stride) {
      const int64_t cols = args->cols - col < LZ_PANEL ? args->cols - col : LZ_PANEL;
      tile_routines[rows - 1][(cols - 1) / LZ_LANES](args, b, row, col);
    }
    if (args != given) finish_rows(given, row, row + rows);
  }
}
