#ifndef LZ_BACKENDS_CPU_KERNELS_RANDOM_H_
#define LZ_BACKENDS_CPU_KERNELS_RANDOM_H_

#include "backends/cpu/kernels/cpu.h"

// The words that XLA's Philox gives for a state of three: the key, and the counter's low and high halves.
bool lz_random_words(const lz_cpu *cpu, int64_t count, const uint64_t *state, uint32_t *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_RANDOM_H_
