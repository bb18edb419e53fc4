// Functions of each lane. Each is within 3 ulp, subnormals included, and has C's results for zeros,
// infinities and NaN. The polynomials without a closed form are minimax fits over their ranges.
#ifndef LZ_BACKENDS_CPU_SIMD_FUNCTIONS_H_
#define LZ_BACKENDS_CPU_SIMD_FUNCTIONS_H_

#include <math.h>

#include "backends/cpu/simd/vec.h"

typedef uint32_t lz_uvec __attribute__((vector_size(sizeof(lz_vec))));
// Only for arithmetic: compilers compare vectors of two registers lane by lane.
typedef double lz_dvec __attribute__((vector_size(2 * sizeof(lz_vec))));

#define LZ_TO_DOUBLES(x) __builtin_convertvector(x, lz_dvec)

LZ_INLINE lz_ivec lz_vec_is_nan(lz_vec x) { return x != x; }  // NOLINT(misc-redundant-expression)
LZ_INLINE lz_vec lz_vec_abs(lz_vec x) { return (lz_vec)((lz_ivec)x & INT32_MAX); }
// These two keep a NaN on either side.
LZ_INLINE lz_vec lz_vec_max(lz_vec a, lz_vec b) { return lz_vec_select((a > b) | lz_vec_is_nan(a), a, b); }
LZ_INLINE lz_vec lz_vec_min(lz_vec a, lz_vec b) { return lz_vec_select((a < b) | lz_vec_is_nan(a), a, b); }

// These two are cheaper, and give `b` if either is NaN.
LZ_INLINE lz_vec lz_vec_larger(lz_vec a, lz_vec b) {
#if defined(LZ_VEC_AVX512)
  return (lz_vec)_mm512_max_ps((__m512)a, (__m512)b);
#elif defined(LZ_VEC_AVX2)
  return (lz_vec)_mm256_max_ps((__m256)a, (__m256)b);
#else
  return lz_vec_select(a > b, a, b);
#endif
}

LZ_INLINE lz_vec lz_vec_smaller(lz_vec a, lz_vec b) {
#if defined(LZ_VEC_AVX512)
  return (lz_vec)_mm512_min_ps((__m512)a, (__m512)b);
#elif defined(LZ_VEC_AVX2)
  return (lz_vec)_mm256_min_ps((__m256)a, (__m256)b);
#else
  return lz_vec_select(a < b, a, b);
#endif
}

LZ_INLINE lz_vec lz_vec_with_sign_of(lz_vec magnitude, lz_vec x) {
  return (lz_vec)((lz_ivec)magnitude | ((lz_ivec)x & INT32_MIN));
}

LZ_INLINE lz_vec lz_vec_sign(lz_vec x) {
  return lz_vec_select(lz_vec_abs(x) > 0.0F, lz_vec_with_sign_of(lz_vec_splat(1), x), x);
}

LZ_INLINE lz_vec lz_vec_sqrt(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  return (lz_vec)_mm512_sqrt_ps((__m512)x);
#elif defined(LZ_VEC_AVX2)
  return (lz_vec)_mm256_sqrt_ps((__m256)x);
#else
  LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) x[i] = sqrtf(x[i]);
  return x;
#endif
}

// On a tie to even. A float from 2^23 on has no bits left for a fraction.
LZ_INLINE lz_vec lz_vec_round(lz_vec x) {
  const lz_vec size = lz_vec_abs(x);
  return lz_vec_select(size < 0x1p23F, lz_vec_with_sign_of(size + 0x1p23F - 0x1p23F, x), x);
}

LZ_INLINE lz_vec lz_vec_floor(lz_vec x) {
  const lz_vec nearest = lz_vec_round(x);
  return lz_vec_select(nearest > x, nearest - 1, nearest);
}

// Highest power first.
#define LZ_POLYNOMIAL(x, ...) \
  lz_vec_horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

LZ_INLINE lz_vec lz_vec_horner(lz_vec x, const float *coefficients, int count) {
  lz_vec sum = lz_vec_splat(coefficients[0]);
  LZ_UNROLL for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
  return sum;
}

// e^x = 2^n * (1 + fraction), for |x| < 128.
typedef struct {
  lz_ivec n;
  lz_vec fraction;
  lz_vec whole;  // n as a float.
} lz_vec_power;

LZ_INLINE lz_vec_power lz_vec_split_exp(lz_vec x) {
  // Adding 1.5 * 2^23 rounds x / ln 2 to an integer, and leaves it in the low bits.
  const lz_vec magic = lz_vec_splat(12582912.0F), shifted = x * 1.44269504F + magic, n = shifted - magic;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const lz_vec r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const lz_vec tail = LZ_POLYNOMIAL(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F);
  return (lz_vec_power){(lz_ivec)((lz_uvec)shifted - (lz_uvec)magic), tail * r * r + r, n};
}

// For n from -126 to 127.
LZ_INLINE lz_vec lz_vec_two_to(lz_ivec n) { return (lz_vec)(((lz_uvec)n + 127) << 23); }

// Keeps NaN.
LZ_INLINE lz_vec lz_vec_clamp(lz_vec x, float low, float high) {
  return lz_vec_larger(lz_vec_splat(low), lz_vec_smaller(lz_vec_splat(high), x));
}

// In two factors, so that a result can overflow or underflow.
LZ_INLINE lz_vec lz_vec_scale(lz_vec x, lz_ivec n) {
  return x * lz_vec_two_to(n >> 1) * lz_vec_two_to(n - (n >> 1));
}

#if defined(LZ_VEC_AVX512)
// e^x for x up to 89, and zero below `least`. One instruction scales, and ignores the lanes that vanish.
LZ_INLINE lz_vec lz_vec_exp_from(lz_vec x, float least) {
  const lz_vec_power e = lz_vec_split_exp(x);
  const __mmask16 stays = _mm512_cmp_ps_mask((__m512)x, _mm512_set1_ps(least), _CMP_NLT_UQ);
  return (lz_vec)_mm512_maskz_scalef_ps(stays, (__m512)(e.fraction + 1), (__m512)e.whole);
}
#endif

// Cheaper, for x up to 88. Results too small to be normal are zero.
LZ_INLINE lz_vec lz_vec_bounded_exp(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  return lz_vec_exp_from(x, -87);
#else
  const lz_vec_power e = lz_vec_split_exp(lz_vec_larger(lz_vec_splat(-87), x));
  return lz_vec_select(x < -87.0F, (lz_vec){0}, (e.fraction + 1) * lz_vec_two_to(e.n));
#endif
}

// Masked scores are common, and reaching their zero by underflow is slow on Intel's processors.
LZ_INLINE lz_vec lz_vec_exp(lz_vec x) {
#if defined(LZ_VEC_AVX512)
  return lz_vec_exp_from(lz_vec_smaller(lz_vec_splat(89), x), -104);
#else
  const lz_vec_power e = lz_vec_split_exp(lz_vec_clamp(x, -104, 89));
  return lz_vec_scale(lz_vec_select(x < -104.0F, (lz_vec){0}, e.fraction + 1), e.n);
#endif
}

LZ_INLINE lz_vec lz_vec_expm1(lz_vec x) {
  const lz_vec_power e = lz_vec_split_exp(lz_vec_clamp(x, -20, 89));
  const lz_vec unit = lz_vec_two_to(e.n), near = e.fraction * unit + (unit - 1);
  return lz_vec_select(x == 0, x, lz_vec_select(x > 20.0F, lz_vec_scale(e.fraction + 1, e.n), near));
}

// x = 2^exponent * (1 + fraction), with the second factor between sqrt(1/2) and sqrt(2), for a finite x > 0.
typedef struct {
  lz_vec exponent, fraction;
} lz_vec_factors;

LZ_INLINE lz_vec_factors lz_vec_split_log(lz_vec x) {
  const lz_ivec is_tiny = x < 0x1p-126F;
  const lz_uvec bits = (lz_uvec)lz_vec_select(is_tiny, x * 0x1p24F, x);
  const lz_ivec n = (lz_ivec)(bits - (lz_uvec)lz_vec_splat((float)M_SQRT1_2)) >> 23;
  return (lz_vec_factors){__builtin_convertvector(n - (is_tiny & 24), lz_vec),
                          (lz_vec)(bits - ((lz_uvec)n << 23)) - 1};
}

// With s = f / (2 + f): log(1 + f) = 2 atanh(s) = f - s * (f - 2 (s²/3 + s⁴/5 + ...)).
LZ_INLINE lz_vec lz_vec_log(lz_vec x) {
  const lz_vec_factors factors = lz_vec_split_log(x);
  const lz_vec exponent = factors.exponent, f = factors.fraction, s = f / (2 + f), square = s * s;
  const lz_vec series = LZ_POLYNOMIAL(square, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3) * square;
  const lz_vec result = exponent * 0.693359375F + (f - (s * (f - series) + exponent * 2.12194440e-4F));
  const lz_vec special = lz_vec_select(x == 0, lz_vec_splat(-INFINITY), lz_vec_splat(NAN));
  return lz_vec_select(x > 0.0F, lz_vec_select(x == INFINITY, x, result), special);
}

// The second term puts back what rounding 1 + x lost.
LZ_INLINE lz_vec lz_vec_log1p(lz_vec x) {
  const lz_vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
  const lz_vec result = lz_vec_log(sum) + lz_vec_select(lz_vec_is_nan(lost), (lz_vec){0}, lost);
  return lz_vec_select(sum == 1, x, result);
}

LZ_INLINE lz_vec lz_vec_tanh(lz_vec x) {
  const lz_vec size = lz_vec_abs(x), square = x * x;
  const lz_vec series =
      LZ_POLYNOMIAL(square, -0.00571703678F, 0.0206505787F, -0.0537434965F, 0.133314908F, -0.333332837F);
  const lz_vec_power e = lz_vec_split_exp(lz_vec_smaller(lz_vec_splat(20), 2 * size));
  const lz_vec far = 1 - 2 / ((e.fraction + 1) * lz_vec_two_to(e.n) + 1);
  return lz_vec_with_sign_of(lz_vec_select(size < 0.625F, series * square * size + size, far), x);
}

// Both ways give exactly 1 beyond LZ_LEVEL_ERF.
#if defined(LZ_VEC_AVX512)
// A polynomial about the nearest of 16 points, whose coefficients are each one permutation away.
LZ_INLINE lz_vec lz_vec_erf(lz_vec x) {
  static const float coefficients[6][LZ_LANES] = {
      {0.11606925F, 0.0761994123F, -0.000766908692F, -0.0589252524F, -0.0657818913F, -0.037042208F,
       -0.0051571792F, 0.0109058507F, 0.0124378148F, 0.00807426684F, 0.00383189856F, 0.00143125479F,
       0.000434511981F, 0.000109167166F, 2.29506859e-05F, 0},
      {-0.00126426492F, 0.131874099F, 0.18228142F, 0.137000874F, 0.0483020693F, -0.0221949015F,
       -0.0488478243F, -0.0428094566F, -0.02627418F, -0.0123580666F, -0.00497905491F, -0.00157858559F,
       -0.000473274966F, 0.000195779488F, 0.000234896448F, 0},
      {-0.375984639F, -0.301047772F, -0.123560429F, 0.053805761F, 0.152986988F, 0.162942186F, 0.12102738F,
       0.0701111183F, 0.0330379121F, 0.012929772F, 0.00425329199F, 0.00118495431F, 0.000281030603F,
       5.69466356e-05F, 9.88597185e-06F, 0},
      {-5.60866874e-06F, -0.279297501F, -0.452041239F, -0.476501286F, -0.387712538F, -0.256823152F,
       -0.141824692F, -0.0661275089F, -0.0262269564F, -0.0088950051F, -0.00258174492F, -0.000645242224F,
       -0.000137661656F, -3.2293603e-05F, -9.81541689e-06F, 0},
      {1.12837923F, 1.05150831F, 0.850914001F, 0.597962379F, 0.364902914F, 0.193373084F, 0.088987723F,
       0.0355614461F, 0.0123408195F, 0.00371898105F, 0.000973238493F, 0.000221171998F, 4.36472255e-05F,
       7.479955e-06F, 1.11315956e-06F, 0},
      {0, 0.292823225F, 0.547528446F, 0.740236998F, 0.867058277F, 0.939653337F, 0.975797713F, 0.99145031F,
       0.997345984F, 0.999277413F, 0.999827683F, 0.999964058F, 0.999993443F, 0.999998987F, 0.999999881F, 1},
  };
  const float spacing = 17.0F / 64;
  const lz_vec size = lz_vec_smaller(lz_vec_splat(4), lz_vec_abs(x)),
               shifted = size * (1 / spacing) + 0x1.8p23F;
  const lz_vec offset = size - (shifted - 0x1.8p23F) * spacing;
  lz_vec sum = {0};
  LZ_UNROLL for (int i = 0; i < 6; i++) {
    const lz_vec term = (lz_vec)_mm512_permutexvar_ps((__m512i)shifted, _mm512_loadu_ps(coefficients[i]));
    sum = i ? sum * offset + term : term;
  }
  return lz_vec_with_sign_of(sum, x);
}
#else
// From 1 on, the polynomial is the logarithm of erfc.
LZ_INLINE lz_vec lz_vec_erf(lz_vec x) {
  const lz_vec magnitude = lz_vec_abs(x),
               size = lz_vec_select(magnitude > LZ_LEVEL_ERF, lz_vec_splat(4), magnitude);
  const lz_vec near = LZ_POLYNOMIAL(size * size, 7.8891193e-05F, -0.000802084105F, 0.00518953521F,
                                    -0.0268544443F, 0.112836003F, -0.37612626F, 0.128379166F);
  const lz_vec_power e =
      lz_vec_split_exp(LZ_POLYNOMIAL(size, -2.16868502e-05F, 0.000441336364F, -0.00420456193F, 0.0252082571F,
                                     -0.108418576F, -0.633219898F, -1.12957847F, 0.000188040227F));
  const lz_vec far = 1 - (e.fraction + 1) * lz_vec_two_to(e.n);
  return lz_vec_with_sign_of(lz_vec_select(size < 1.0F, near * size + size, far), x);
}
#endif

// sin(x + quarters * pi / 2). Whole quarter turns are taken off in float64, with pi / 2 in two parts, the
// first so short that its product with up to 2^20 of them is exact.
LZ_INLINE lz_vec lz_vec_near_sine(lz_vec x, uint32_t quarters) {
  const lz_vec shifted = x * (float)M_2_PI + 0x1.8p23F;
  const lz_dvec turns = LZ_TO_DOUBLES(shifted - 0x1.8p23F);
  const lz_vec r = __builtin_convertvector(
      LZ_TO_DOUBLES(x) - turns * 0x1.921fb544p0 - turns * 0x1.0b4611a626331p-34, lz_vec);
  const lz_vec square = r * r;
  const lz_vec sine =
      LZ_POLYNOMIAL(square, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6) * square * r + r;
  const lz_vec cosine =
      LZ_POLYNOMIAL(square, -1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1);
  const lz_uvec quadrant = (lz_uvec)shifted + quarters;
  return (lz_vec)((lz_uvec)lz_vec_select((quadrant & 1) != 0, cosine, sine) ^ (quadrant >> 1 << 31));
}

// Lanes too far from zero for that go to the C library's `function`.
LZ_INLINE lz_vec lz_vec_mend_far(lz_vec result, lz_vec x, float (*function)(float)) {
  const lz_ivec is_far = lz_vec_abs(x) > 0x1p18F;
  if (lz_vec_sum(lz_vec_select(is_far, lz_vec_splat(1), (lz_vec){0})) == 0) return result;
  for (int i = 0; i < LZ_LANES; i++) result[i] = is_far[i] ? function(x[i]) : result[i];
  return result;
}

LZ_INLINE lz_vec lz_vec_sin(lz_vec x) {
  return lz_vec_mend_far(lz_vec_select(x == 0, x, lz_vec_near_sine(x, 0)), x, sinf);
}

LZ_INLINE lz_vec lz_vec_cos(lz_vec x) { return lz_vec_mend_far(lz_vec_near_sine(x, 1), x, cosf); }

#endif  // LZ_BACKENDS_CPU_SIMD_FUNCTIONS_H_
