// Sums and affine maps by column: the two halves of batch normalization, forward and backward.
#include "backends/cpu/simd/vec.h"

// Adds `rows` rows, of `count` columns from `col` on, to the sums.
LZ_INLINE void add_vector(const lz_column_sums_args *args, int64_t at, int rows, int64_t col, int64_t count) {
  lz_vec sum = {0}, product = {0};
  if (args->center) {
    const lz_vec center = lz_vec_load_first(args->center + col, count);
    LZ_UNROLL for (int i = 0; i < rows; i++) {
      const int64_t here = at + i * args->width + col;
      const lz_vec d = lz_vec_load_first(args->x + here, count) - center;
      const lz_vec g = args->weight ? lz_vec_load_first(args->weight + here, count) : d;
      sum += g;
      product += g * d;
    }
    lz_vec_store_first(args->product + col, lz_vec_load_first(args->product + col, count) + product, count);
  } else {
    LZ_UNROLL for (int i = 0; i < rows; i++) sum +=
        lz_vec_load_first(args->x + at + i * args->width + col, count);
  }
  lz_vec_store_first(args->sum + col, lz_vec_load_first(args->sum + col, count) + sum, count);
}

LZ_INLINE void add_rows(const lz_column_sums_args *args, int64_t at, int rows, int64_t cols) {
  int64_t col = 0;
  for (; col + LZ_LANES <= cols; col += LZ_LANES) add_vector(args, at, rows, col, LZ_LANES);
  if (col < cols) add_vector(args, at, rows, col, cols - col);
}

void LZ_SIMD(column_sums)(const lz_column_sums_args *args) {
  const lz_column_sums_args sums = *args;  // A copy cannot alias the stores.
  const int64_t count = sums.count, width = sums.width;
  memset(sums.sum, 0, (size_t)width * sizeof(float));
  if (sums.center) memset(sums.product, 0, (size_t)width * sizeof(float));
  int64_t at = 0;
  for (; at + 4 * width <= count; at += 4 * width) add_rows(&sums, at, 4, width);
  for (; at < count; at += width) add_rows(&sums, at, 1, count - at < width ? count - at : width);
}

LZ_INLINE void map_vector(const lz_column_affine_args *args, int64_t at, int64_t col, int64_t count) {
  lz_vec v = lz_vec_load_first(args->x + at, count) - lz_vec_load_first(args->center + col, count);
  v = v * lz_vec_load_first(args->scale + col, count) + lz_vec_load_first(args->shift + col, count);
  if (args->other) {
    const lz_vec other = lz_vec_load_first(args->other + at, count);
    v += args->other_scale ? other * lz_vec_load_first(args->other_scale + col, count) : other;
  }
  lz_vec_store_first(args->out + at, args->relu ? lz_vec_relu(v) : v, count);
}

void LZ_SIMD(column_affine)(const lz_column_affine_args *args) {
  const lz_column_affine_args map = *args;
  for (int64_t at = 0; at < map.count; at += map.width) {
    const int64_t cols = map.count - at < map.width ? map.count - at : map.width;
    int64_t col = 0;
    for (; col + LZ_LANES <= cols; col += LZ_LANES) map_vector(&map, at + col, col, LZ_LANES);
    if (col < cols) map_vector(&map, at + col, col, cols - col);
  }
}
