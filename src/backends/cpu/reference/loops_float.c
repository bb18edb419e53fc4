// The loops over floats.
#include <math.h>

#include "backends/cpu/reference/exponential.h"
#include "backends/cpu/reference/half.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/special.h"

#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

// `f` is the suffix of the C library's functions for the type.
#define FLOAT_LOOPS(X, N, T, f) \
  X(N, T, NEG, T, -a) \
  X(N, T, SIGN, T, (a < 0) | (a > 0) ? copysign##f(1, a) : a) \
  X(N, T, FLOOR, T, floor##f(a)) \
  X(N, T, CEIL, T, ceil##f(a)) \
  X(N, T, ROUND, T, rint##f(a)) \
  X(N, T, SQRT, T, sqrt##f(a)) \
  X(N, T, RSQRT, T, 1 / sqrt##f(a)) \
  X(N, T, EXPM1, T, expm1##f(a)) \
  X(N, T, LOG, T, log##f(a)) \
  X(N, T, LOG1P, T, log1p##f(a)) \
  X(N, T, SIN, T, sin##f(a)) \
  X(N, T, COS, T, cos##f(a)) \
  X(N, T, TAN, T, tan##f(a)) \
  X(N, T, ASIN, T, asin##f(a)) \
  X(N, T, ACOS, T, acos##f(a)) \
  X(N, T, ATAN, T, atan##f(a)) \
  X(N, T, SINH, T, sinh##f(a)) \
  X(N, T, COSH, T, cosh##f(a)) \
  X(N, T, ASINH, T, asinh##f(a)) \
  X(N, T, ACOSH, T, acosh##f(a)) \
  X(N, T, ATANH, T, atanh##f(a)) \
  X(N, T, ERFC, T, erfc##f(a)) \
  X(N, T, ERFINV, T, lz_inverse_erf(a)) \
  X(N, T, LGAMMA, T, lz_log_gamma(a)) \
  X(N, T, DIGAMMA, T, lz_psi(a)) \
  X(N, T, ABS, T, fabs##f(a)) \
  X(N, T, REAL, T, a) \
  X(N, T, IMAG, T, 0) \
  X(N, T, ADD, T, a + b) \
  X(N, T, SUB, T, a - b) \
  X(N, T, MUL, T, (a * b)) \
  X(N, T, DIV, T, a / b) \
  X(N, T, REM, T, fmod##f(a, b)) \
  X(N, T, POW, T, pow##f(a, b)) \
  X(N, T, MAX, T, LARGER(a, b)) \
  X(N, T, MIN, T, SMALLER(a, b)) \
  X(N, T, ATAN2, T, atan2##f(a, b)) \
  X(N, T, NEXTAFTER, T, nextafter##f(a, b)) \
  X(N, T, ZETA, T, lz_hurwitz_zeta(a, b)) \
  X(N, T, COMPLEX, _Complex T, __builtin_complex((T)a, (T)b)) \
  X(N, T, LOOP_EQ, uint8_t, a == b) \
  X(N, T, LOOP_NE, uint8_t, a != b) \
  X(N, T, LOOP_LT, uint8_t, a < b) \
  X(N, T, LOOP_LE, uint8_t, a <= b)

FLOAT_LOOPS(LZ_DEFINE_LOOP, F32, float, f)
FLOAT_LOOPS(LZ_DEFINE_LOOP, F64, double, )
#define LIST_EXPONENTIAL(NAME, type, index, ...) [LZ_##index] = lz_loop_##index##_##NAME,
lz_loop_table lz_loops_F32 = {FLOAT_LOOPS(LZ_LIST_LOOP, F32, , ) LZ_EXPONENTIALS(LIST_EXPONENTIAL, F32, )};
lz_loop_table lz_loops_F64 = {FLOAT_LOOPS(LZ_LIST_LOOP, F64, , ) LZ_EXPONENTIALS(LIST_EXPONENTIAL, F64, )};

// The neighbour of a 16-bit float `a` on the side of `b`. `from` and `to` are their values.
static uint16_t next_half(uint16_t a, uint16_t b, float from, float to) {
  if (isnan(from)) return a;
  if (isnan(to) || from == to) return b;
  if (from == 0) return (b & 0x8000) | 1;
  return (from < to) == (from > 0) ? a + 1 : a - 1;
}

// The combiners, and what float32 would get wrong: the size of a step, and the bits of a NaN.
#define HALF_LOOPS(X, N) \
  X(N, uint16_t, NEG, uint16_t, a ^ 0x8000) \
  X(N, uint16_t, ABS, uint16_t, a & 0x7fff) \
  X(N, uint16_t, ADD, uint16_t, lz_narrow_##N(lz_widen_##N(a) + lz_widen_##N(b))) \
  X(N, uint16_t, MUL, uint16_t, lz_narrow_##N(lz_widen_##N(a) * lz_widen_##N(b))) \
  X(N, uint16_t, MAX, uint16_t, (lz_widen_##N(a) > lz_widen_##N(b)) | !!isnan(lz_widen_##N(a)) ? a : b) \
  X(N, uint16_t, MIN, uint16_t, (lz_widen_##N(a) < lz_widen_##N(b)) | !!isnan(lz_widen_##N(a)) ? a : b) \
  X(N, uint16_t, NEXTAFTER, uint16_t, next_half(a, b, lz_widen_##N(a), lz_widen_##N(b)))

HALF_LOOPS(LZ_DEFINE_LOOP, F16)
HALF_LOOPS(LZ_DEFINE_LOOP, BF16)
lz_loop_table lz_loops_F16 = {HALF_LOOPS(LZ_LIST_LOOP, F16)};
lz_loop_table lz_loops_BF16 = {HALF_LOOPS(LZ_LIST_LOOP, BF16)};
