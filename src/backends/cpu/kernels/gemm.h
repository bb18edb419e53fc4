// A batch of matrix GEMMs whose operands are read where they lie.
//
// Each axis of a matrix may be up to three nested dimensions with strides of their own. That describes a
// transposed or sliced matrix, and also the windows of an image: a convolution is the GEMM of a matrix
// with rows (image, y, x) and columns (channel, tap y, tap x) by its filters.
#ifndef LZ_BACKENDS_CPU_KERNELS_GEMM_H_
#define LZ_BACKENDS_CPU_KERNELS_GEMM_H_

#include "backends/cpu/kernels/cpu.h"

enum { LZ_NEST_RANK = 3, LZ_MAX_PART_DEPTH = 384 };

// Outermost first; unused dimensions have size 1. Strides count floats, and may be zero or negative.
typedef struct {
  int64_t size[LZ_NEST_RANK], stride[LZ_NEST_RANK];
} lz_nest;

static inline lz_nest lz_nest_of(int64_t size, int64_t stride) {
  return (lz_nest){{1, 1, size}, {0, 0, stride}};
}
static inline int64_t lz_nest_size(const lz_nest *axis) {
  return axis->size[0] * axis->size[1] * axis->size[2];
}

// The offsets of positions [first, first + count).
void lz_nest_offsets(const lz_nest *axis, int64_t first, int64_t count, int64_t *out_offsets);
int64_t lz_nest_offset(const lz_nest *axis, int64_t position);

typedef struct {
  lz_nest batch, rows, cols;
} lz_matrix_layout;

// c = epilogue(a * b). The inner size may be zero.
typedef struct {
  const float *a;
  const void *b;
  float *c;
  lz_matrix_layout a_layout, b_layout, c_layout;
  lz_epilogue epilogue;
  int64_t epilogue_batch_stride;  // How far its vectors move from one GEMM to the next.
  // If set, divides the inner size, which is not zero. Each run of so many terms is summed by itself, and the
  // runs are added in order, so the result rounds as a sum of that many GEMMs.
  int64_t part_depth;
  lz_element b_element;  // As for lz_weight_bytes. The strides of `b` count those.
} lz_gemm;

bool lz_gemm_run(const lz_cpu *cpu, const lz_gemm *gemm);

#endif  // LZ_BACKENDS_CPU_KERNELS_GEMM_H_
