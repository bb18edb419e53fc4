// Resampling the middle dimension of [outer, length, inner] by a table of taps, as lz_resample_taps does.
#ifndef LZ_BACKENDS_CPU_KERNELS_RESAMPLE_H_
#define LZ_BACKENDS_CPU_KERNELS_RESAMPLE_H_

#include "backends/cpu/kernels/cpu.h"

// The tables are [new_length, taps], with fewer than 2^31 entries.
typedef struct {
  int64_t outer, old_length, new_length, inner, taps;
  int64_t backward;  // From a gradient of the new length to one of the old.
} lz_resampling;

// A tap whose index is out of range is left out.
bool lz_resampling_run(const lz_cpu *cpu, const lz_resampling *resampling, const float *x,
                       const int32_t *indices, const float *weights, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_RESAMPLE_H_
