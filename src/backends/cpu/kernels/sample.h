// Reading images at the points of a grid, and the gradients of that.
#ifndef LZ_BACKENDS_CPU_KERNELS_SAMPLE_H_
#define LZ_BACKENDS_CPU_KERNELS_SAMPLE_H_

#include "backends/cpu/kernels/cpu.h"

// The grid is [batch, points, rank]. An array that the task does not read may be NULL.
bool lz_sampling_run(const lz_cpu *cpu, const lz_sampling *sampling, lz_sample_task task, const float *image,
                     const float *grid, const float *dy, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_SAMPLE_H_
