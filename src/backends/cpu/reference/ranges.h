// Shares equal items of work between threads, a range of them at a time.
#ifndef LZ_BACKENDS_CPU_REFERENCE_RANGES_H_
#define LZ_BACKENDS_CPU_REFERENCE_RANGES_H_

#include "backends/cpu/kernels/cpu.h"

typedef struct {
  int64_t count;
  double cycles;  // Roughly what one item costs.
  // What it computes must not depend on where the ranges are cut.
  void (*run)(void *context, int64_t first, int64_t end, void *scratch);
  void *context;
  int64_t scratch_bytes;  // For each thread.
} lz_ranges;

// False if there was no memory for the scratch, so always true if there is none.
bool lz_run_ranges(const lz_cpu *cpu, const lz_ranges *job);

// For work inside a range, whose neighbours already have the other threads.
static inline lz_cpu lz_cpu_alone(const lz_cpu *cpu) { return (lz_cpu){.simd = cpu->simd, .threads = 1}; }

static inline void *lz_scratch_bytes(int64_t bytes) {
  return lz_scratch_acquire(lz_ceil_div(bytes, sizeof(float)));
}

#endif  // LZ_BACKENDS_CPU_REFERENCE_RANGES_H_
