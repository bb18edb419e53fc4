// Transposes of float32 in which a few long runs are woven into one, element by element, or one is unravelled
// into them: as for the colours of an image, or a pixel shuffle.
#ifndef LZ_BACKENDS_CPU_KERNELS_INTERLEAVE_H_
#define LZ_BACKENDS_CPU_KERNELS_INTERLEAVE_H_

#include "backends/cpu/kernels/cpu.h"

enum { LZ_MOST_STRANDS = 4, LZ_WEAVE_RANK = 4 };

// The woven array is row-major [size..., length, strands]. In the other, those dimensions have the strides
// `stride`, 1 and `strand_stride`.
typedef struct {
  int64_t size[LZ_WEAVE_RANK], stride[LZ_WEAVE_RANK];
  int64_t length, strands, strand_stride;
  int64_t unravels;  // The operand is the woven one.
} lz_interleaving;

bool lz_interleaving_run(const lz_cpu *cpu, const lz_interleaving *interleaving, const float *x, float *out);

#endif  // LZ_BACKENDS_CPU_KERNELS_INTERLEAVE_H_
