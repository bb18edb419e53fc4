// Max pooling of channels-last images. A position is y * width + x, and must fit 32 bits.
#ifndef LZ_BACKENDS_CPU_KERNELS_POOL_H_
#define LZ_BACKENDS_CPU_KERNELS_POOL_H_

#include "backends/cpu/kernels/sweep.h"

typedef struct {
  lz_sweep sweep;
  int64_t channels;
} lz_pool;

// The first of equal maxima wins, but the last NaN. `out_positions` may be NULL.
bool lz_pool_max(const lz_cpu *cpu, const lz_pool *pool, const float *x, float *out_y,
                 int32_t *out_positions);
// Positions outside the image are skipped.
bool lz_pool_max_gradient(const lz_cpu *cpu, const lz_pool *pool, const float *dy, const int32_t *positions,
                          float *out_dx);

#endif  // LZ_BACKENDS_CPU_KERNELS_POOL_H_
