// The sum or the maximum along the middle dimension of [outer, count, inner]. A maximum keeps NaN.
#ifndef LZ_BACKENDS_CPU_KERNELS_REDUCE_H_
#define LZ_BACKENDS_CPU_KERNELS_REDUCE_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t outer, count, inner, is_max;
} lz_reduction;

bool lz_reduction_run(const lz_cpu *cpu, const lz_reduction *reduction, const float *x, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_REDUCE_H_
