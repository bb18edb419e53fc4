// The loops of matrix products in float64 and in integers, which wrap.
#include "backends/cpu/simd/vec.h"

enum { DOT_ROWS = 3 };

// An lz_vec holds the bits of any lz_number.
typedef double doubles __attribute__((vector_size(sizeof(lz_vec))));
typedef uint64_t longs __attribute__((vector_size(sizeof(lz_vec))));
typedef uint32_t ints __attribute__((vector_size(sizeof(lz_vec))));

LZ_INLINE int64_t bytes_of(lz_number number) { return number == LZ_NUMBER_32_BITS ? 4 : 8; }

LZ_INLINE lz_vec add(lz_number number, lz_vec a, lz_vec b) {
  if (number == LZ_NUMBER_DOUBLE) return (lz_vec)((doubles)a + (doubles)b);
  return number == LZ_NUMBER_64_BITS ? (lz_vec)((longs)a + (longs)b) : (lz_vec)((ints)a + (ints)b);
}

LZ_INLINE lz_vec add_product(lz_number number, lz_vec sum, lz_vec a, lz_vec b) {
  if (number == LZ_NUMBER_DOUBLE) return (lz_vec)((doubles)sum + (doubles)a * (doubles)b);
  return add(number, sum,
             number == LZ_NUMBER_64_BITS ? (lz_vec)((longs)a * (longs)b) : (lz_vec)((ints)a * (ints)b));
}

LZ_INLINE lz_vec repeat(lz_number number, const char *from) {
  uint64_t wide = 0;
  uint32_t narrow = 0;
  memcpy(number == LZ_NUMBER_32_BITS ? (void *)&narrow : &wide, from, (size_t)bytes_of(number));
  return number == LZ_NUMBER_32_BITS ? (lz_vec)((ints){0} + narrow) : (lz_vec)((longs){0} + wide);
}

LZ_INLINE lz_vec load(const char *from, int64_t bytes) {
  return bytes > 0 ? lz_vec_load_first((const float *)from, bytes >> 2) : (lz_vec){0};
}

// ---- Tiles ----

#define FOR_SUMS(i, j, count) \
  LZ_UNROLL for (int i = 0; (i) < rows; (i)++) LZ_UNROLL for (int j = 0; (j) < (count); (j)++)

enum { VECTOR = sizeof(lz_vec), TILE = 2 * VECTOR };

// `width` bytes of columns, from byte `start` on.
LZ_INLINE void multiply_tile(const lz_multiply_numbers_args *args, lz_number number, int64_t row, int rows,
                             int64_t start, int64_t width) {
  const int64_t size = bytes_of(number), a_row = args->a_row * size, a_step = args->a_step * size,
                b_step = args->b_stride * size, out_row = args->out_stride * size,
                ahead = args->b_ahead * size;
  const char *a = (const char *)args->a + row * a_row, *b = (const char *)args->b + start;
  char *out = (char *)args->out + row * out_row + start;
  lz_vec sums[LZ_TILE_ROWS][2];
  FOR_SUMS(i, v, 2) sums[i][v] = (lz_vec){0};
  for (int64_t k = args->depth; k > 0; k--, a += a_step, b += b_step) {
    const lz_vec b_row[2] = {load(b, width), load(b + VECTOR, width - VECTOR)};
    LZ_UNROLL for (int at = 0; at < TILE; at += 64) __builtin_prefetch(b + ahead + at, 0, 2);
    FOR_SUMS(i, v, 2) sums[i][v] = add_product(number, sums[i][v], repeat(number, a + i * a_row), b_row[v]);
  }
  FOR_SUMS(i, v, 2) {
    float *to = (float *)(out + i * out_row + v * VECTOR);
    lz_vec_store(to, add(number, lz_vec_load(to), sums[i][v]));
  }
}

LZ_INLINE void multiply(const lz_multiply_numbers_args *args, lz_number number) {
  const int64_t bytes = args->cols * bytes_of(number), rows = args->rows;
  for (int64_t start = 0; start < bytes; start += TILE) {
    int64_t row = 0;
    if (start + TILE <= bytes) {
      for (; row + LZ_TILE_ROWS <= rows; row += LZ_TILE_ROWS)
        multiply_tile(args, number, row, LZ_TILE_ROWS, start, TILE);
      for (; row + 2 <= rows; row += 2) multiply_tile(args, number, row, 2, start, TILE);
      if (row < rows) multiply_tile(args, number, row++, 1, start, TILE);
    }
    for (; row < rows; row++) multiply_tile(args, number, row, 1, start, bytes - start);
  }
}

void LZ_SIMD(multiply_numbers)(const lz_multiply_numbers_args *args) {
  switch (args->number) {
    case LZ_NUMBER_DOUBLE: multiply(args, LZ_NUMBER_DOUBLE); break;
    case LZ_NUMBER_64_BITS: multiply(args, LZ_NUMBER_64_BITS); break;
    default: multiply(args, LZ_NUMBER_32_BITS);
  }
}

// ---- Dot products ----

static void add_lanes(lz_number number, const lz_vec *sums, void *total) {
  if (number == LZ_NUMBER_DOUBLE) {
    double sum = 0;
    for (int i = 0; i < LZ_LANES / 2; i++) sum += ((doubles)*sums)[i];
    *(double *)total += sum;
  } else if (number == LZ_NUMBER_64_BITS) {
    for (int i = 0; i < LZ_LANES / 2; i++) *(uint64_t *)total += ((longs)*sums)[i];
  } else {
    for (int i = 0; i < LZ_LANES; i++) *(uint32_t *)total += ((ints)*sums)[i];
  }
}

// Columns past the last repeat it.
LZ_INLINE void dot_tile(const lz_multiply_numbers_args *args, lz_number number, int64_t row, int rows,
                        int64_t col) {
  const int64_t size = bytes_of(number), bytes = args->depth * size, a_row = args->a_row * size;
  const int64_t ahead = args->b_ahead * size;
  const char *a = (const char *)args->a + row * a_row, *b[LZ_LINES_AT_ONCE];
  LZ_UNROLL for (int j = 0; j < LZ_LINES_AT_ONCE; j++) b[j] =
      (const char *)args->b + (col + j < args->cols ? col + j : args->cols - 1) * args->b_stride * size;
  lz_vec sums[DOT_ROWS][LZ_LINES_AT_ONCE];
  FOR_SUMS(i, j, LZ_LINES_AT_ONCE) sums[i][j] = (lz_vec){0};
  for (int64_t at = 0; at < bytes; at += VECTOR) {
    LZ_UNROLL for (int j = 0; j < LZ_LINES_AT_ONCE; j++) {
      const lz_vec line = load(b[j] + at, bytes - at);
      __builtin_prefetch(b[j] + at + ahead, 0, 2);
      LZ_UNROLL for (int i = 0; i < rows; i++) sums[i][j] =
          add_product(number, sums[i][j], load(a + i * a_row + at, bytes - at), line);
    }
  }
  FOR_SUMS(i, j, LZ_LINES_AT_ONCE) {
    const lz_vec lanes = sums[i][j];
    add_lanes(number, &lanes, (char *)args->out + ((row + i) * args->out_stride + col + j) * size);
  }
}

LZ_INLINE void dot(const lz_multiply_numbers_args *args, lz_number number) {
  for (int64_t col = 0; col < args->cols; col += LZ_LINES_AT_ONCE) {
    int64_t row = 0;
    for (; row + DOT_ROWS <= args->rows; row += DOT_ROWS) dot_tile(args, number, row, DOT_ROWS, col);
    for (; row < args->rows; row++) dot_tile(args, number, row, 1, col);
  }
}

void LZ_SIMD(dot_numbers)(const lz_multiply_numbers_args *args) {
  switch (args->number) {
    case LZ_NUMBER_DOUBLE: dot(args, LZ_NUMBER_DOUBLE); break;
    case LZ_NUMBER_64_BITS: dot(args, LZ_NUMBER_64_BITS); break;
    default: dot(args, LZ_NUMBER_32_BITS);
  }
}
