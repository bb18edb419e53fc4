// The loops over complex numbers.
#include "backends/cpu/reference/complex_math.h"
#include "backends/cpu/reference/loops.h"

static _Complex double direction(_Complex double z) {
  const double size = cabs(z);
  return size == 0 ? 0 : LZ_COMPLEX_OF(double, creal(z) / size, cimag(z) / size);
}

// e^x cos y - 1 = (e^x - 1) cos y - 2 sin²(y / 2), in which nothing cancels near 0.
static _Complex double exp_minus_one(_Complex double z) {
  const double x = creal(z), y = cimag(z), sine = sin(y / 2);
  return LZ_COMPLEX_OF(double, expm1(x) * cos(y) - 2 * sine * sine, exp(x) * sin(y));
}

// |1 + z|² = 1 + x (2 + x) + y².
static _Complex double log_one_plus(_Complex double z) {
  const double x = creal(z), y = cimag(z);
  if (!(fabs(x) < 0.5 && fabs(y) < 0.5)) return clog(LZ_COMPLEX_OF(double, 1 + x, y));
  return LZ_COMPLEX_OF(double, log1p(x * (2 + x) + y * y) / 2, atan2(y, 1 + x));
}

// `f` is the suffix of the C library's functions for the type.
#define COMPLEX_LOOPS(X, N, T, f) \
  X(N, _Complex T, NEG, _Complex T, -a) \
  X(N, _Complex T, SIGN, _Complex T, direction(a)) \
  X(N, _Complex T, SQRT, _Complex T, csqrt##f(a)) \
  X(N, _Complex T, RSQRT, _Complex T, lz_divide_##N(1, csqrt##f(a))) \
  X(N, _Complex T, EXP, _Complex T, cexp##f(a)) \
  X(N, _Complex T, EXPM1, _Complex T, exp_minus_one(a)) \
  X(N, _Complex T, LOG, _Complex T, clog##f(a)) \
  X(N, _Complex T, LOG1P, _Complex T, log_one_plus(a)) \
  X(N, _Complex T, LOGISTIC, _Complex T, lz_divide_##N(1, 1 + cexp##f(-a))) \
  X(N, _Complex T, TANH, _Complex T, ctanh##f(a)) \
  X(N, _Complex T, SIN, _Complex T, csin##f(a)) \
  X(N, _Complex T, COS, _Complex T, ccos##f(a)) \
  X(N, _Complex T, TAN, _Complex T, ctan##f(a)) \
  X(N, _Complex T, ASIN, _Complex T, casin##f(a)) \
  X(N, _Complex T, ACOS, _Complex T, cacos##f(a)) \
  X(N, _Complex T, ATAN, _Complex T, catan##f(a)) \
  X(N, _Complex T, SINH, _Complex T, csinh##f(a)) \
  X(N, _Complex T, COSH, _Complex T, ccosh##f(a)) \
  X(N, _Complex T, ASINH, _Complex T, casinh##f(a)) \
  X(N, _Complex T, ACOSH, _Complex T, cacosh##f(a)) \
  X(N, _Complex T, ATANH, _Complex T, catanh##f(a)) \
  X(N, _Complex T, ABS, T, cabs##f(a)) \
  X(N, _Complex T, REAL, T, creal##f(a)) \
  X(N, _Complex T, IMAG, T, cimag##f(a)) \
  X(N, _Complex T, ADD, _Complex T, a + b) \
  X(N, _Complex T, SUB, _Complex T, a - b) \
  X(N, _Complex T, MUL, _Complex T, lz_multiply_##N(a, b)) \
  X(N, _Complex T, DIV, _Complex T, lz_divide_##N(a, b)) \
  X(N, _Complex T, POW, _Complex T, b == 0 ? 1 : cpow##f(a, b)) \
  X(N, _Complex T, LOOP_EQ, uint8_t, a == b) \
  X(N, _Complex T, LOOP_NE, uint8_t, a != b)

COMPLEX_LOOPS(LZ_DEFINE_LOOP, C64, float, f)
COMPLEX_LOOPS(LZ_DEFINE_LOOP, C128, double, )
lz_loop_table lz_loops_C64 = {COMPLEX_LOOPS(LZ_LIST_LOOP, C64, , )};
lz_loop_table lz_loops_C128 = {COMPLEX_LOOPS(LZ_LIST_LOOP, C128, , )};
