// Layer normalization: each row of a row-major matrix by its own mean and variance.
#ifndef LZ_BACKENDS_CPU_KERNELS_ROWS_H_
#define LZ_BACKENDS_CPU_KERNELS_ROWS_H_

#include "backends/cpu/kernels/columns.h"

typedef struct {
  const float *x, *scale, *bias;
  float epsilon;
  float *y, *mean, *inverse_std;
} lz_row_norm;

bool lz_rows_normalize(const lz_cpu *cpu, lz_columns shape, const lz_row_norm *norm);
// Here `mean` and `inverse_std` have an entry for each row.
bool lz_rows_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_norm_gradient *gradient);

#endif  // LZ_BACKENDS_CPU_KERNELS_ROWS_H_
