// Products of bfloat16, on processors that multiply and add two of them in each lane at once.
//
// Two neighbours along the summed dimension are held as one 32-bit *pair*. Products and convolutions then run
// as they do for float32, with that dimension halved, on the build that lz_simd_for_pairs gives. Their
// results are float32.
#ifndef LZ_BACKENDS_CPU_KERNELS_PAIRS_H_
#define LZ_BACKENDS_CPU_KERNELS_PAIRS_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t count, width;
} lz_row_pairs;

// From [count, 2, width] to [count, width, 2].
bool lz_rows_pair_up(const lz_cpu *cpu, lz_row_pairs shape, const uint16_t *x, uint16_t *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_PAIRS_H_
