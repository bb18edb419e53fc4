// One tile of a matrix product in float64, two vectors wide.
#include "backends/cpu/simd/vec.h"

typedef double doubles __attribute__((vector_size(sizeof(lz_vec)), aligned(8), may_alias));

LZ_INLINE void multiply_rows(const lz_multiply_doubles_args *args, int rows) {
  const double *a = args->a;
  const doubles *b = args->b;
  doubles sums[LZ_DOUBLE_ROWS][2];
  LZ_UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (doubles){0};
  for (int64_t k = args->depth; k > 0; k--, a += rows, b += 2) {
    LZ_UNROLL for (int i = 0; i < rows; i++) {
      sums[i][0] += a[i] * b[0];
      sums[i][1] += a[i] * b[1];
    }
  }
  double *out = args->out;
  const int64_t stride = args->out_stride;
  LZ_UNROLL for (int i = 0; i < rows; i++) {
    ((doubles *)(out + i * stride))[0] += sums[i][0];
    ((doubles *)(out + i * stride))[1] += sums[i][1];
  }
}

void LZ_SIMD(multiply_doubles)(const lz_multiply_doubles_args *args) {
  switch (args->rows) {
    case 1: multiply_rows(args, 1); break;
    case 2: multiply_rows(args, 2); break;
    case 3: multiply_rows(args, 3); break;
    case 4: multiply_rows(args, 4); break;
    case 5: multiply_rows(args, 5); break;
    default: multiply_rows(args, LZ_DOUBLE_ROWS);
  }
}
