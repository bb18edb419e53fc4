// Shifts an array along some of its dimensions, in one pass. What comes from beyond an end is wrapped around,
// mirrored or repeated: so this is both rolling and padding.
#ifndef LZ_BACKENDS_CPU_KERNELS_SHIFT_H_
#define LZ_BACKENDS_CPU_KERNELS_SHIFT_H_

#include "backends/cpu/kernels/cpu.h"

enum { LZ_SHIFT_RANK = 8 };

typedef enum { LZ_SHIFT_WRAP, LZ_SHIFT_REFLECT, LZ_SHIFT_REPEAT } lz_shift_edge;

// Place o of the result reads place o + start, which lies beyond an end by less than the length, unless the
// edge is repeated.
typedef struct {
  int64_t length, result_length, start;
} lz_shift_axis;

typedef struct {
  int64_t edge, bytes, rank;  // The bytes of an element.
  lz_shift_axis axes[LZ_SHIFT_RANK];
} lz_shifting;

bool lz_shifting_run(const lz_cpu *cpu, const lz_shifting *shifting, const void *x, void *out);
// For float32, and an edge that does not wrap.
bool lz_shifting_gradient(const lz_cpu *cpu, const lz_shifting *shifting, const float *dy, float *out_dx);

#endif  // LZ_BACKENDS_CPU_KERNELS_SHIFT_H_
