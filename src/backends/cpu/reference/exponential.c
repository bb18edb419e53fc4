// The formulas have no calls or branches, so that loops over them are vectorized. Unlike the rest of the
// folder, this file may fuse multiplications with additions, so its last bits depend on the processor.
#include "backends/cpu/reference/exponential.h"

#include <math.h>

#define INLINE static inline __attribute__((always_inline))

// A sum with this has no bits for a fraction, and keeps its whole part in its lowest ones.
#define ROUNDER 0x1.8p52

INLINE double nearest_whole(double x) { return (x + ROUNDER) - ROUNDER; }

INLINE double power_of_two(double whole) {
  double power = whole + (ROUNDER + 1023);
  uint64_t bits = 0;
  memcpy(&bits, &power, sizeof bits);
  bits <<= 52;
  memcpy(&power, &bits, sizeof power);
  return power;
}

// e^x / 2^k - 1, for the k that brings it nearest to 0. The first part of ln 2 is short, so its product is
// exact. The Taylor series is summed in pairs, which do not wait for each other.
INLINE double reduced_expm1(double x, double k) {
  const double r = (x - k * 0x1.62e42feep-1) - k * 0x1.a39ef35793c76p-33, r2 = r * r, r4 = r2 * r2;
  const double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
  const double middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
  const double high =
      (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800));
  return r + r2 * (low + r4 * (middle + r4 * high));
}

INLINE double inline_exp(double x) {
  x = x < -750 ? -750 : x;
  x = x > 710 ? 710 : x;
  // In two factors, because 2^k itself may be out of range.
  const double k = nearest_whole(x * M_LOG2E), half = nearest_whole(k / 2);
  return (1 + reduced_expm1(x, k)) * power_of_two(half) * power_of_two(k - half);
}

// For |x| up to 700.
INLINE double bounded_expm1(double x) {
  const double k = nearest_whole(x * M_LOG2E), scale = power_of_two(k);
  return scale * reduced_expm1(x, k) + (scale - 1);
}

INLINE double inline_tanh(double x) {
  const double excess = bounded_expm1(fabs(x) > 20 ? 40 : 2 * fabs(x));
  return copysign(excess / (excess + 2), x);
}

// erfc(x) = exp(-x (2 / sqrt(pi) + x p / q)), where p / q is a minimax fit from 0 to 6, weighted for erf.
INLINE double inline_erf(double x) {
  const double s = fabs(x) > LZ_LEVEL_DOUBLE_ERF ? LZ_LEVEL_DOUBLE_ERF : fabs(x), s2 = s * s, s4 = s2 * s2;
  const double p_low =
      (0.6366197723675818 + s * 1.1656439426110154) + s2 * (0.9983864836611211 + s * 0.5059087794621221);
  const double p_high = (0.16047177140062976 + s * 0.031045123856526746) +
                        s2 * (0.003220479168704646 + s * 0.00011788733040806014);
  const double q_low = (1 + s * 1.66955439564232) + s2 * (1.3287844892548246 + s * 0.6306610839578769);
  const double q_high = (0.18806787773925052 + s * 0.03426952235407754) +
                        s2 * (0.003351087738880363 + s * 0.00011790837349755024);
  const double exponent = s + (s * 0.12837916709551257 + s2 * (p_low + s4 * p_high) / (q_low + s4 * q_high));
  return copysign(bounded_expm1(-exponent), x);
}

#if defined(LZ_HAS_CLONES) && __GNUC__ >= 12
#define FOR_EACH_WIDTH __attribute__((target_clones("default", "arch=x86-64-v3", "arch=x86-64-v4")))
#else
#define FOR_EACH_WIDTH LZ_VECTORIZED
#endif

#define DEFINE_LOOP(NAME, type, index, formula) \
  FOR_EACH_WIDTH static void loop_##index##_##NAME(int64_t count, const void *x, void *out) { \
    for (int64_t i = 0; i < count; i++) { \
      const type a = ((const type *)x)[i]; \
      ((type *)out)[i] = (type)(formula); \
    } \
  } \
  void lz_loop_##index##_##NAME(int64_t count, const void *a, const void *b, void *out) { \
    (void)b; \
    loop_##index##_##NAME(count, a, out); \
  }
LZ_EXPONENTIALS(DEFINE_LOOP, F32, float)
LZ_EXPONENTIALS(DEFINE_LOOP, F64, double)
