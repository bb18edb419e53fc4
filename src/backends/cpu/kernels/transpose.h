// Swaps the last two dimensions of [batch, rows, cols], which takes images to channels-last and back.
#ifndef LZ_BACKENDS_CPU_KERNELS_TRANSPOSE_H_
#define LZ_BACKENDS_CPU_KERNELS_TRANSPOSE_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t batch, rows, cols;
} lz_matrices;

bool lz_matrices_transpose(const lz_cpu *cpu, lz_matrices shape, const float *x, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_TRANSPOSE_H_
