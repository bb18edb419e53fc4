// The loops of exp, tanh, erf and the logistic function. They compute in float64, where the first is off by
// at most one unit in the last place, and the next two by three.
#ifndef LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_
#define LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_

#include "backends/cpu/reference/loops.h"

// ERF is exactly 1 beyond this.
#define LZ_LEVEL_DOUBLE_ERF 6.0

// X(dtype, type, index, formula in `a`). Only exponential.c expands the formula.
#define LZ_EXPONENTIALS(X, N, T) \
  X(N, T, EXP, inline_exp(a)) \
  X(N, T, LOGISTIC, 1 / (1 + (T)inline_exp(-a))) \
  X(N, T, TANH, inline_tanh(a)) \
  X(N, T, ERF, inline_erf(a))

#define LZ_DECLARE_LOOP(NAME, type, index, ...) lz_loop lz_loop_##index##_##NAME;
LZ_EXPONENTIALS(LZ_DECLARE_LOOP, F32, )
LZ_EXPONENTIALS(LZ_DECLARE_LOOP, F64, )
#undef LZ_DECLARE_LOOP

#endif  // LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_
