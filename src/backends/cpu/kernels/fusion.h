#ifndef LZ_BACKENDS_CPU_KERNELS_FUSION_H_
#define LZ_BACKENDS_CPU_KERNELS_FUSION_H_

#include "backends/cpu/kernels/cpu.h"

// Unlike other kernels, a fusion may write over an input: see lz_fusion_args.
bool lz_fusion_run(const lz_cpu *cpu, const lz_fusion *fusion, void *const *buffers, void *const *outputs);

#endif  // LZ_BACKENDS_CPU_KERNELS_FUSION_H_
