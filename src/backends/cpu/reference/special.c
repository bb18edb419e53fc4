#include "backends/cpu/reference/special.h"

#include <math.h>

// B2, B4, ...
static const double kBernoulli[] = {1.0 / 6,       -1.0 / 30, 1.0 / 42,      -1.0 / 30,     5.0 / 66,
                                    -691.0 / 2730, 7.0 / 6,   -3617.0 / 510, 43867.0 / 798, -174611.0 / 330};
enum { TERMS = sizeof kBernoulli / sizeof *kBernoulli };

// Winitzki's approximation has three digits, and each of Halley's steps about triples them.
double lz_inverse_erf(double y) {
  const double size = fabs(y), shape = 0.147;
  if (!(size < 1)) return size == 1 ? y * INFINITY : NAN;
  const double logarithm = log((1 - size) * (1 + size)), middle = 2 / (M_PI * shape) + logarithm / 2;
  double x = size < 0.01 ? size / M_2_SQRTPI : sqrt(sqrt(middle * middle - logarithm / shape) - middle);
  for (int step = 0; step < (size < 0.99 ? 2 : 3); step++) {
    const double excess = size < 0.5 ? erf(x) - size : (1 - size) - erfc(x);
    x -= excess / (M_2_SQRTPI * exp(-x * x) + x * excess);
  }
  return copysign(x, y);
}

double lz_log_gamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);
}

double lz_psi(double x) {
  if (x == 0) return -1 / x;
  double sum = 0;
  if (x < 0) {
    // The reflection formula. Taking the whole part off first is exact, and multiplying by pi is not.
    const double fraction = x - nearbyint(x);
    if (fraction == 0 || isinf(x)) return NAN;
    sum = -M_PI / tan(M_PI * fraction);
    x = 1 - x;
  }
  while (x < 10) sum -= 1 / x++;
  double series = 0;
  for (int k = TERMS; k > 0; k--) series = (series + kBernoulli[k - 1] / (2 * k)) / (x * x);
  return sum + (log(x) - 0.5 / x - series);
}

// The sum for q > 0: its first terms, and Euler and Maclaurin's formula for the rest.
static double positive_zeta(double s, double q) {
  double sum = 0;
  for (int k = 0; k < 12; k++) {
    const double term = pow(q++, -s);
    sum += term;
    // What is left is less than the integral.
    if (term * q <= 0x1p-56 * sum * (s - 1)) return sum;
  }
  const double term = pow(q, -s);
  double factor = term * s / (2 * q), tail = pow(q, 1 - s) / (s - 1) + term / 2;
  for (int k = 1; k <= TERMS; k++) {
    tail += kBernoulli[k - 1] * factor;
    factor *= (s + 2 * k - 1) / q * (s + 2 * k) / q / ((2 * k + 1) * (2 * k + 2));
  }
  return sum + tail;
}

double lz_hurwitz_zeta(double s, double q) {
  if (s == 1) return INFINITY;
  if (s < 1) return NAN;
  if (!(q <= 0)) return positive_zeta(s, q);
  if (q == floor(q)) return INFINITY;
  if (s != floor(s)) return NAN;
  // The terms with a negative base are, but for their sign, a difference of two such sums.
  const double negative = positive_zeta(s, ceil(q) - q) - positive_zeta(s, 1 - q);
  return positive_zeta(s, q - floor(q)) + (fmod(s, 2) == 1 ? -negative : negative);
}
