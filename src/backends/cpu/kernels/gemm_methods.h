// The methods that gemm.c chooses among. They take axes that have been merged.
#ifndef LZ_BACKENDS_CPU_KERNELS_GEMM_METHODS_H_
#define LZ_BACKENDS_CPU_KERNELS_GEMM_METHODS_H_

#include "backends/cpu/kernels/gemm.h"

// Merges the dimensions of each axis that continue one another.
lz_matrix_layout lz_layout_merged(const lz_matrix_layout *layout);

typedef struct {
  int64_t first, count;
} lz_positions;

// Where a part of a matrix of elements of `bytes` lies, if its rows or its columns are contiguous.
lz_runs lz_layout_runs(const void *matrix, int64_t bytes, const lz_matrix_layout *layout, lz_positions rows,
                       lz_positions cols);

// How many neighbouring positions are neighbours in memory.
static inline int64_t lz_nest_run(const lz_nest *axis) { return axis->stride[2] == 1 ? axis->size[2] : 1; }
static inline bool lz_nest_is_contiguous(const lz_nest *axis) {
  return lz_nest_run(axis) == lz_nest_size(axis);
}
static inline bool lz_nest_is_even(const lz_nest *axis) { return axis->size[2] == lz_nest_size(axis); }

static inline int64_t lz_gemm_b_bytes(const lz_simd *simd, const lz_gemm *gemm) {
  return lz_weight_bytes(gemm->b_element, simd->takes_pairs);
}
static inline const char *lz_gemm_b_at(const lz_simd *simd, const lz_gemm *gemm, int64_t offset) {
  return (const char *)gemm->b + offset * lz_gemm_b_bytes(simd, gemm);
}

// With few rows or columns, and a summed dimension that is contiguous.
bool lz_gemm_suits_dots(const lz_simd *simd, const lz_gemm *gemm);
bool lz_gemm_run_as_dots(const lz_cpu *cpu, const lz_gemm *gemm);

// With few rows, and a `b` whose rows are contiguous.
bool lz_gemm_suits_rows(const lz_gemm *gemm);
bool lz_gemm_run_as_rows(const lz_cpu *cpu, const lz_gemm *gemm);

// Where planning would cost as much as multiplying.
bool lz_gemm_is_small(const lz_simd *simd, const lz_gemm *gemm);
bool lz_gemm_run_small(const lz_cpu *cpu, const lz_gemm *gemm);

// The second pass of a GEMM that could not be stored in place: sums the parts, and lays them out as `c`. They
// are [batch, part, rows, cols], or [batch, part, cols, rows] if `swapped`.
bool lz_gemm_gather(const lz_cpu *cpu, const lz_gemm *gemm, const float *parts, int64_t part_count,
                    bool swapped);

// Applies the epilogue to some sums of one row, and stores them at `offsets`, or side by side if that is
// NULL.
void lz_gemm_store_row(const lz_epilogue *epilogue, const int64_t *offsets, int64_t count,
                       float *restrict sums, float *to);

#endif  // LZ_BACKENDS_CPU_KERNELS_GEMM_METHODS_H_
