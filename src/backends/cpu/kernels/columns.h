// Statistics down the columns of a row-major matrix. With a row for each pixel of channels-last images, these
// are batch normalization and the gradient of a bias.
#ifndef LZ_BACKENDS_CPU_KERNELS_COLUMNS_H_
#define LZ_BACKENDS_CPU_KERNELS_COLUMNS_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t rows, cols;
} lz_columns;

// Of each of `batch` matrices.
bool lz_columns_sum(const lz_cpu *cpu, lz_columns shape, int64_t batch, const float *x, float *out_sums);

// The variance is the biased one. It is summed from deviations, so a large mean does not spoil it.
bool lz_columns_moments(const lz_cpu *cpu, lz_columns shape, const float *x, float *out_mean,
                        float *out_variance);

// y = epilogue(x - mean). The epilogue must have a scale and a shift, and no bias.
bool lz_columns_normalize(const lz_cpu *cpu, lz_columns shape, const float *x, const float *mean,
                          const lz_epilogue *epilogue, float *out_y);

// Σ weight and Σ weight * (x - center), with a center for each column.
bool lz_columns_products(const lz_cpu *cpu, lz_columns shape, const float *x, const float *center,
                         const float *weight, float *out_sums, float *out_products);
// Ignores `count` and `width`.
bool lz_columns_map(const lz_cpu *cpu, lz_columns shape, lz_column_affine_args whole);

// The gradients of y = (x - mean) * inverse_std * scale + bias, where the statistics are those of x.
typedef struct {
  const float *dy, *x, *scale, *mean, *inverse_std;
  float *dx, *dscale, *dbias;
} lz_norm_gradient;

bool lz_columns_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_norm_gradient *gradient);

#endif  // LZ_BACKENDS_CPU_KERNELS_COLUMNS_H_
