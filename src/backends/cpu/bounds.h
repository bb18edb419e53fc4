// Attention may leave out the keys that a mask hides only if they are bounded (LZ_BOUND), and to check that
// is to read them. So a buffer remembers the answer for as long as it is only updated in part, and a static
// cache costs what its visible keys do.
#ifndef LZ_BACKENDS_CPU_BOUNDS_H_
#define LZ_BACKENDS_CPU_BOUNDS_H_

#include "backends/cpu/executable.h"

// Call before each instruction of a run that follows its memory plan, with the addresses of its slots.
// Replicas overwrite no input, and need not. Returns whether it is attention whose keys and values are all
// bounded.
bool lz_track_bounds(const lz_cpu *cpu, const lz_executable *executable,
                     const lz_cpu_instruction *instruction, const lz_argument *inputs,
                     char *const *addresses);

#endif  // LZ_BACKENDS_CPU_BOUNDS_H_
