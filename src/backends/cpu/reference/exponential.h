// exp and tanh in float64, without calls or branches, so that loops over them are vectorized. They are off by
// at most one and three units in the last place.
#ifndef LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_
#define LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_

#include <math.h>
#include <stdint.h>
#include <string.h>

// A sum with this has no bits for a fraction, and keeps its whole part in its lowest ones.
#define LZ_ROUNDER 0x1.8p52

static inline double lz_nearest_whole(double x) { return (x + LZ_ROUNDER) - LZ_ROUNDER; }

static inline double lz_power_of_two(double whole) {
  double power = whole + (LZ_ROUNDER + 1023);
  uint64_t bits = 0;
  memcpy(&bits, &power, sizeof bits);
  bits <<= 52;
  memcpy(&power, &bits, sizeof power);
  return power;
}

// e^x / 2^k - 1, for the k that brings it nearest to 0. The first part of ln 2 is short, so its product is
// exact. The Taylor series is summed in pairs, which do not wait for each other.
static inline double lz_reduced_expm1(double x, double k) {
  const double r = (x - k * 0x1.62e42feep-1) - k * 0x1.a39ef35793c76p-33, r2 = r * r, r4 = r2 * r2;
  const double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
  const double middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
  const double high =
      (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800));
  return r + r2 * (low + r4 * (middle + r4 * high));
}

static inline double lz_inline_exp(double x) {
  x = x < -750 ? -750 : x;
  x = x > 710 ? 710 : x;
  // In two factors, because 2^k itself may be out of range.
  const double k = lz_nearest_whole(x * M_LOG2E), half = lz_nearest_whole(k / 2);
  return (1 + lz_reduced_expm1(x, k)) * lz_power_of_two(half) * lz_power_of_two(k - half);
}

static inline double lz_inline_tanh(double x) {
  const double twice = fabs(x) > 20 ? 40 : 2 * fabs(x), k = lz_nearest_whole(twice * M_LOG2E);
  const double scale = lz_power_of_two(k), excess = scale * lz_reduced_expm1(twice, k) + (scale - 1);
  return copysign(excess / (excess + 2), x);
}

#endif  // LZ_BACKENDS_CPU_REFERENCE_EXPONENTIAL_H_
