#ifndef LZ_BACKENDS_CPU_KERNELS_FUSION_H_
#define LZ_BACKENDS_CPU_KERNELS_FUSION_H_

#include "backends/cpu/kernels/cpu.h"

// Unlike other kernels, a fusion may write over an input: see lz_fusion_args.
bool lz_fusion_run(const lz_cpu *cpu, const lz_fusion *fusion, void *const *buffers, void *const *outputs);
// Whether it reads the operand only in order, and no later than it writes the result.
bool lz_fusion_overwrites(const lz_fusion *fusion, int operand, int result);

// The fusion without those SELECTs whose condition is one bool of `buffers`, as when an update waits on a
// run-time check. It is the same one if there are none, and else lies in `storage`.
const lz_fusion *lz_fusion_resolve_selects(const lz_fusion *fusion, void *const *buffers,
                                           void *const *outputs, lz_fusion_storage *storage);

#endif  // LZ_BACKENDS_CPU_KERNELS_FUSION_H_
