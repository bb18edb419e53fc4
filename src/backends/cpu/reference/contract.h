// Matrix products whose rows, columns and depth are each any nest of strided loops. Floats and complex
// numbers are multiplied and summed in float64, and integers wrap.
#ifndef LZ_BACKENDS_CPU_REFERENCE_CONTRACT_H_
#define LZ_BACKENDS_CPU_REFERENCE_CONTRACT_H_

#include "backends/cpu/reference/nest.h"

// out[batch, row, col] = the sum over depth of a[batch, row, depth] * b[batch, depth, col]
typedef struct {
  lz_nest batch, depth;  // `from` is in `a`, and `to` in `b`.
  lz_nest rows, cols;    // `from` is in the operand that has them, and `to` in `out`.
  int64_t out_batch_stride;
  const void *a, *b;
  void *out;
  bool subtracts;   // From what `out` holds, which then is float64 or complex128 and has adjacent columns.
  bool conjugates;  // `b` is conjugated.
} lz_contraction;

// With no loops yet, and neither flag.
void lz_contraction_init(lz_contraction *c, lz_dtype dtype, const void *a, const void *b, void *out);
// False if there was no memory for its scratch.
bool lz_contract(const lz_cpu *cpu, const lz_contraction *c);
// What that does with a matrix and a few vectors that are best read where they lie.
bool lz_contraction_is_narrow(const lz_cpu *cpu, const lz_contraction *c);
bool lz_contract_narrow(const lz_cpu *cpu, const lz_contraction *c);

// What a dtype is multiplied as, and whether it is that already.
static inline lz_number lz_number_of(lz_dtype dtype) {
  if (!lz_dtype_is(dtype, LZ_KIND_INTEGER)) return LZ_NUMBER_DOUBLE;
  return lz_dtype_bytes(dtype) == 8 ? LZ_NUMBER_64_BITS : LZ_NUMBER_32_BITS;
}
static inline bool lz_is_number(lz_dtype dtype) {
  return dtype == LZ_F64 || (lz_dtype_is(dtype, LZ_KIND_INTEGER) && lz_dtype_bytes(dtype) >= 4);
}
static inline int64_t lz_numbers_in_tile(const lz_simd *simd, lz_dtype dtype) {
  return lz_number_of(dtype) == LZ_NUMBER_32_BITS ? 2 * simd->lanes : simd->lanes;
}

#endif  // LZ_BACKENDS_CPU_REFERENCE_CONTRACT_H_
