// A GEMM with weights that are quantized by groups. For a few rows they are multiplied as they are read, and
// for more they are dequantized a block at a time. The activations stay as they are.
#ifndef LZ_BACKENDS_CPU_KERNELS_QUANTIZED_H_
#define LZ_BACKENDS_CPU_KERNELS_QUANTIZED_H_

#include "backends/cpu/kernels/cpu.h"

// x [rows, depth] by weights [depth, cols].
typedef struct {
  int64_t rows, depth, cols, group;
  int64_t layout;                 // An lz_code_layout.
  int64_t width;                  // As in lz_int4_attrs. Blocks in halves have 32 or 64 columns.
  int64_t is_unsigned, rounding;  // As in lz_dequantizing.
  int64_t scale_element, zero_element;
  // Then x is bfloat16. Only for LZ_CODES_BY_COLUMN that round to that, with an even depth.
  int64_t takes_pairs;
} lz_quantized_gemm;

typedef struct {
  const float *x;
  const uint8_t *codes;
  const void *scales, *zeros;  // The zeros of bytes are optional, and the others' are among their scales.
  float *out;
} lz_quantized_arrays;

bool lz_quantized_gemm_by_columns(const lz_cpu *cpu, const lz_quantized_gemm *gemm,
                                  const lz_quantized_arrays *arrays);
bool lz_quantized_gemm_by_rows(const lz_cpu *cpu, const lz_quantized_gemm *gemm,
                               const lz_quantized_arrays *arrays);

static inline bool lz_quantized_gemm_run(const lz_cpu *cpu, const lz_quantized_gemm *gemm,
                                         const lz_quantized_arrays *arrays) {
  return gemm->layout == LZ_CODES_BY_COLUMN ? lz_quantized_gemm_by_columns(cpu, gemm, arrays)
                                            : lz_quantized_gemm_by_rows(cpu, gemm, arrays);
}

// Never less than reading the weights takes.
static inline double lz_quantized_gemm_cycles(const lz_simd *simd, const lz_quantized_gemm *gemm) {
  return (double)(gemm->depth * gemm->cols) * (0.4 + (double)gemm->rows / 2 / (double)simd->lanes);
}

static inline lz_dequantizing lz_dequantizing_of(const lz_quantized_gemm *gemm, int64_t cols) {
  return (lz_dequantizing){.cols = cols,
                           .group = gemm->group,
                           .is_unsigned = gemm->is_unsigned != 0,
                           .rounding = (lz_element)gemm->rounding,
                           .few_stride = gemm->depth};
}

#endif  // LZ_BACKENDS_CPU_KERNELS_QUANTIZED_H_
