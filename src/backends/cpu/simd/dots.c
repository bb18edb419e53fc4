// Dot products of a few vectors with many, for products that read each element of a matrix only once.
#include "backends/cpu/simd/vec.h"

LZ_INLINE void dot_with(const lz_dots_args *args, int few) {
  lz_vec sums[LZ_DOTS_FEW][LZ_DOTS_MANY];
  LZ_UNROLL for (int i = 0; i < few; i++) LZ_UNROLL for (int j = 0; j < LZ_DOTS_MANY; j++) sums[i][j] =
      (lz_vec){0};
  for (int64_t k = 0; k < args->depth; k += LZ_LANES) {
    LZ_UNROLL for (int j = 0; j < LZ_DOTS_MANY; j++) {
      const lz_vec row = lz_vec_load_first(args->many[j] + k, args->depth - k);
      __builtin_prefetch(args->many[j] + k + args->ahead, 0, 2);
      LZ_UNROLL for (int i = 0; i < few; i++) sums[i][j] +=
          row * lz_vec_load_first(args->few[i] + k, args->depth - k);
    }
  }
  LZ_UNROLL for (int i = 0; i < few; i++) LZ_UNROLL for (int j = 0; j < LZ_DOTS_MANY; j++)
      args->out[i * LZ_DOTS_MANY + j] = lz_vec_sum(sums[i][j]);
}

void LZ_SIMD(dots)(const lz_dots_args *args) {
  switch (args->few_count) {
    case 1: dot_with(args, 1); break;
    case 2: dot_with(args, 2); break;
    case 3: dot_with(args, 3); break;
    default: dot_with(args, LZ_DOTS_FEW);
  }
}
