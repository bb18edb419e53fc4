// A GEMM of 8-bit integers, whose sums have 32 bits and wrap.
#ifndef LZ_BACKENDS_CPU_KERNELS_BYTE_GEMM_H_
#define LZ_BACKENDS_CPU_KERNELS_BYTE_GEMM_H_

#include "backends/cpu/kernels/cpu.h"

// a [rows, depth], which is row-major, by signed b [depth, cols], one of whose strides is 1.
typedef struct {
  int64_t rows, depth, cols, a_is_signed;
  int64_t b_offset, b_row_stride, b_col_stride;
} lz_byte_gemm;

bool lz_byte_gemm_run(const lz_cpu *cpu, const lz_byte_gemm *gemm, const uint8_t *a, const int8_t *b,
                      uint32_t *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_BYTE_GEMM_H_
