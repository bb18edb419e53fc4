// A copy of any array, which XLA cannot fuse with what reads it.
#ifndef LZ_BACKENDS_CPU_KERNELS_COPY_H_
#define LZ_BACKENDS_CPU_KERNELS_COPY_H_

#include "backends/cpu/kernels/cpu.h"

bool lz_bytes_copy(const lz_cpu *cpu, int64_t count, const char *x, char *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_COPY_H_
