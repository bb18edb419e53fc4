// Running sums or products along the middle dimension of [outer, count, inner], kept in float64 as PyTorch's
// are.
#ifndef LZ_BACKENDS_CPU_KERNELS_SCAN_H_
#define LZ_BACKENDS_CPU_KERNELS_SCAN_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t outer, count, inner, multiplies;
} lz_running;

bool lz_running_totals(const lz_cpu *cpu, const lz_running *running, const float *x, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_SCAN_H_
