// The positions of the first `count` elements of each row, were it sorted. Equal elements keep their order.
#ifndef LZ_BACKENDS_CPU_KERNELS_ORDER_H_
#define LZ_BACKENDS_CPU_KERNELS_ORDER_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t rows, cols, count;  // Fewer than 2^31 columns.
  int64_t descending, nan_first;
} lz_ordering;

bool lz_rows_order(const lz_cpu *cpu, const lz_ordering *ordering, const float *x, int32_t *out_positions);

#endif  // LZ_BACKENDS_CPU_KERNELS_ORDER_H_
