// The arguments of the routines that multiply 8-bit integers, and sum in 32 bits. They work on words, each of
// which holds neighbours along the summed dimension: four bytes where the processor has an instruction for
// those, and else two 16-bit integers. `a` is unsigned, and `b` signed.
#ifndef LZ_BACKENDS_CPU_SIMD_BYTES_H_
#define LZ_BACKENDS_CPU_SIMD_BYTES_H_

#include <stdint.h>

enum { LZ_BYTE_LINES = 4 };

// Packs b(k, j) = from[k * row_stride + j * col_stride] as one panel of words, filled up with zeros. One of
// the strides is 1.
typedef struct {
  const int8_t *from;
  int64_t depth, cols, row_stride, col_stride;
  int32_t *to;
} lz_pack_bytes_args;

// out[i * out_stride + j] += Σ a(i, k) * b(k, j), where the rows of `a` are words, with zeros up to a whole
// vector. To `multiply_bytes`, `b` is a packed panel. To `dot_bytes` it is LZ_BYTE_LINES or fewer columns of
// bytes, `b_stride` apart.
typedef struct {
  int64_t rows, cols, depth;
  const int32_t *a;
  const void *b;
  int64_t a_stride, b_stride;
  uint32_t *out;  // Its rows have room for a panel, or for LZ_BYTE_LINES.
  int64_t out_stride;
} lz_multiply_bytes_args;

#endif  // LZ_BACKENDS_CPU_SIMD_BYTES_H_
