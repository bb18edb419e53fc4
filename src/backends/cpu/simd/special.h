// More functions of each lane, with the promises of functions.h. An exponential magnifies the error of its
// argument, so those that end in one work in float64 and round once. A power that is a float is then exact.
#ifndef LZ_BACKENDS_CPU_SIMD_SPECIAL_H_
#define LZ_BACKENDS_CPU_SIMD_SPECIAL_H_

#include "backends/cpu/simd/functions.h"

// Highest power first.
#define LZ_WIDE_POLYNOMIAL(x, ...) \
  lz_dvec_horner(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

LZ_INLINE lz_dvec lz_dvec_horner(lz_dvec x, const double *coefficients, int count) {
  lz_dvec sum = x * coefficients[0] + coefficients[1];
  LZ_UNROLL for (int i = 2; i < count; i++) sum = sum * x + coefficients[i];
  return sum;
}

// factor * e^x, for a factor from 1/100 to 1.
LZ_INLINE lz_vec lz_dvec_scaled_exp(lz_dvec factor, lz_dvec x) {
  const lz_vec rough = __builtin_convertvector(x, lz_vec), magic = lz_vec_splat(0x1.8p23F);
  const lz_ivec vanishes = rough<-105.0F, overflows = rough> 95.0F;
  const lz_vec shifted = lz_vec_select(vanishes | overflows, (lz_vec){0}, rough) * (float)M_LOG2E + magic;
  const lz_ivec n = (lz_ivec)((lz_uvec)shifted - (lz_uvec)magic);
  const lz_dvec r = x - LZ_TO_DOUBLES(shifted - magic) * M_LN2;
  const lz_dvec series = LZ_WIDE_POLYNOMIAL(r, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120,
                                            1.0 / 24, 1.0 / 6, 0.5, 1, 1);
  const lz_dvec scale = LZ_TO_DOUBLES(lz_vec_two_to(n >> 1)) * LZ_TO_DOUBLES(lz_vec_two_to(n - (n >> 1)));
  const lz_vec result = __builtin_convertvector(factor * series * scale, lz_vec);
  return lz_vec_select(vanishes, (lz_vec){0}, lz_vec_select(overflows, lz_vec_splat(INFINITY), result));
}

// By lz_vec_log's method, for an x that is not negative.
LZ_INLINE lz_dvec lz_vec_wide_log(lz_vec x) {
  const lz_vec_factors factors = lz_vec_split_log(x);
  const lz_vec exponent =
      lz_vec_select(x == 0, lz_vec_splat(-INFINITY), lz_vec_select(x < INFINITY, factors.exponent, x));
  const lz_dvec f = LZ_TO_DOUBLES(factors.fraction), s = f / (2 + f);
  return LZ_TO_DOUBLES(exponent) * M_LN2 +
         s * LZ_WIDE_POLYNOMIAL(s * s, 2.0 / 13, 2.0 / 11, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3, 2);
}

LZ_INLINE lz_vec lz_vec_pow(lz_vec x, lz_vec y) {
  const lz_vec size = lz_vec_abs(x), one = lz_vec_splat(1), half = 0.5F * y;
  const lz_vec general = lz_dvec_scaled_exp(LZ_TO_DOUBLES(one), LZ_TO_DOUBLES(y) * lz_vec_wide_log(size));
  const lz_vec magnitude = lz_vec_select((size == 1) | (y == 0), one, general);
  const lz_ivec is_whole = lz_vec_round(y) == y, is_odd = is_whole & (lz_vec_round(half) != half);
  const lz_ivec is_complex = ~is_whole & (x < 0.0F) & (x > -INFINITY);
  return lz_vec_select(is_complex, lz_vec_splat(NAN),
                       lz_vec_with_sign_of(magnitude, (lz_vec)(is_odd & (lz_ivec)x)));
}

// For x >= 0, erfc(x) = e^(-x²) * t * P(t), with t = 2 / (2 + x). From 10.1 on it rounds to zero.
LZ_INLINE lz_vec lz_vec_erfc(lz_vec x) {
  const lz_dvec size = LZ_TO_DOUBLES(lz_vec_min(lz_vec_abs(x), lz_vec_splat(11))), t = 2 / (2 + size);
  const lz_dvec series = LZ_WIDE_POLYNOMIAL(
      t, 0.0355736965093, -0.189885365219, 0.378432562915, -0.285115329464, -0.0262294191841, 0.0381061228254,
      0.0537337795337, 0.185914816339, 0.245122833475, 0.282258026866, 0.282088278841);
  const lz_vec tail = lz_dvec_scaled_exp(t * series, -size * size);
  return lz_vec_select(x < 0.0F, 2 - tail, tail);
}

// With w = -log(1 - x²), erfinv(x) / x is nearly linear: at first in w, and then in its root.
LZ_INLINE lz_vec lz_vec_erfinv(lz_vec x) {
  const lz_vec w = -lz_vec_log((1 - x) * (1 + x));
  const lz_vec near =
      LZ_POLYNOMIAL(w, -8.80657769e-09F, 2.21401351e-07F, -1.98018415e-06F, 4.00368799e-06F, 4.44984216e-05F,
                    -0.000127349762F, -0.00233444897F, 0.0115487492F, 0.232013792F, -0.113773078F);
  const lz_vec far = LZ_POLYNOMIAL(lz_vec_sqrt(w) - 3, 0.000121847464F, -0.000323352986F, -5.74387013e-05F,
                                   0.00149973202F, -0.00360083766F, 0.00568274502F, -0.00763613824F,
                                   0.00944545772F, 1.00167489F, 2.83297682F);
  // At 1 that polynomial is infinite, as it should be.
  const lz_vec size = lz_vec_abs(x);
  return lz_vec_with_sign_of(lz_vec_select(w < 5.0F, near * size + size, far * size), x);
}

#endif  // LZ_BACKENDS_CPU_SIMD_SPECIAL_H_
