// Complex products and quotients as PyTorch's: without C's attempts to recover infinities from NaNs.
#ifndef LZ_BACKENDS_CPU_REFERENCE_COMPLEX_MATH_H_
#define LZ_BACKENDS_CPU_REFERENCE_COMPLEX_MATH_H_

#include <complex.h>
#include <math.h>

// glibc defines CMPLX only for GCC.
#define LZ_COMPLEX_OF(T, real, imaginary) __builtin_complex((T)(real), (T)(imaginary))

// The quotient is Smith's, which squares nothing and so overflows late.
#define LZ_DEFINE_COMPLEX_MATH(N, T, f) \
  static inline _Complex T lz_multiply_##N(_Complex T a, _Complex T b) { \
    return LZ_COMPLEX_OF(T, creal##f(a) * creal##f(b) - cimag##f(a) * cimag##f(b), \
                         creal##f(a) * cimag##f(b) + cimag##f(a) * creal##f(b)); \
  } \
  static inline _Complex T lz_divide_##N(_Complex T a, _Complex T b) { \
    const T p = creal##f(a), q = cimag##f(a), r = creal##f(b), s = cimag##f(b); \
    if (r == 0 && s == 0) return LZ_COMPLEX_OF(T, p / fabs##f(r), q / fabs##f(s)); \
    if (fabs##f(r) >= fabs##f(s)) { \
      const T ratio = s / r, size = r + s * ratio; \
      return LZ_COMPLEX_OF(T, (p + q * ratio) / size, (q - p * ratio) / size); \
    } \
    const T ratio = r / s, size = s + r * ratio; \
    return LZ_COMPLEX_OF(T, (p * ratio + q) / size, (q * ratio - p) / size); \
  }

LZ_DEFINE_COMPLEX_MATH(C64, float, f)
LZ_DEFINE_COMPLEX_MATH(C128, double, )

#endif  // LZ_BACKENDS_CPU_REFERENCE_COMPLEX_MATH_H_
