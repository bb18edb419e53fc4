// The fusions' functions against float64.
#include <math.h>

#include "backends/cpu/kernels/fusion.h"
#include "kernels_support.h"

static const float *apply(const lz_cpu *cpu, lz_fusion_op op, float *x, float *y, int64_t count) {
  struct {
    lz_fusion header;
    lz_fusion_input inputs[2];
    int64_t output_element;
    lz_instruction instruction;
  } fusion = {{count, 2, 1, 1, 3}, .output_element = LZ_ELEMENT_WORD, .instruction = {(uint8_t)op, 2, 0, 1}};
  for (int i = 0; i < 2; i++)
    fusion.inputs[i] = (lz_fusion_input){LZ_ELEMENT_WORD, i, 0, {1, 1, 1, 1, count}, {0, 0, 0, 0, 1}};
  float *results = stale_floats(count);
  CHECK(lz_fusion_run(cpu, &fusion.header, (void *[]){x, y}, (void *[]){results}));
  return results;
}

// With the magnitude at which two roundings are one ulp.
static exact to_the_ulp(double value) {
  if (!isfinite((float)value)) return (exact){(float)value};
  return (exact){value, exp2(logb(fmax(fabs(value), 0x1p-126)))};
}

static void check_ulps(const char *name, const float *actual, const exact *expected, int64_t count,
                       double ulps) {
  check_near(name, actual, expected, count, 2 * ulps);
  for (int64_t i = 0; i < count; i++) {
    CHECK_THAT(isnan(actual[i]) || !signbit(actual[i]) == !signbit(expected[i].value), "%s is %g, not %g",
               name, actual[i], expected[i].value);
  }
}

// As PyTorch's, whose exponential overflows.
static double logistic(double x) { return x < -88.72283 ? 0 : 1 / (1 + exp(-x)); }
static double inverse_root(double x) { return 1 / sqrt(x); }
static double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// Newton's method rises to it from below.
static double inverse_erf(double x) {
  const double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  double root = 0;
  for (int i = 0; i < 25; i++) root += (size - erf(root)) * exp(root * root) / M_2_SQRTPI;
  return copysign(root, x);
}

static void test_functions(const lz_cpu *cpu) {
  static const struct {
    const char *name;
    lz_fusion_op op;
    double (*function)(double);
    double ulps;
  } cases[] = {{"exp", LZ_FUSION_EXP, exp, 3},      {"expm1", LZ_FUSION_EXPM1, expm1, 3},
               {"log", LZ_FUSION_LOG, log, 3},      {"log1p", LZ_FUSION_LOG1P, log1p, 3},
               {"tanh", LZ_FUSION_TANH, tanh, 3},   {"logistic", LZ_FUSION_LOGISTIC, logistic, 3},
               {"erf", LZ_FUSION_ERF, erf, 3},      {"rsqrt", LZ_FUSION_RSQRT, inverse_root, 3},
               {"erfc", LZ_FUSION_ERFC, erfc, 3},   {"erfinv", LZ_FUSION_ERFINV, inverse_erf, 3},
               {"sin", LZ_FUSION_SIN, sin, 3},      {"cos", LZ_FUSION_COS, cos, 3},
               {"sqrt", LZ_FUSION_SQRT, sqrt, 0.5}, {"sign", LZ_FUSION_SIGN, sign},
               {"abs", LZ_FUSION_ABS, fabs},        {"floor", LZ_FUSION_FLOOR, floor},
               {"ceil", LZ_FUSION_CEIL, ceil},      {"round", LZ_FUSION_ROUND, nearbyint}};
  const int64_t count = random_int(5000, 6000);
  float *x = awkward_floats(count);
  for (int64_t i = 0; i < count; i += 10) {
    x[i] = i % 20 ? (float)random_int(-20, 20) / 2
                  : 1 - ldexpf((float)random_int(1, 64), (int)random_int(-24, -7));
  }
  exact *expected = exact_zeros(count);
  for (int i = 0; i < LZ_COUNT_OF(cases); i++) {
    for (int64_t j = 0; j < count; j++) expected[j] = to_the_ulp(cases[i].function(x[j]));
    check_ulps(cases[i].name, apply(cpu, cases[i].op, x, x, count), expected, count, cases[i].ulps);
  }
  const float *erfs = apply(cpu, LZ_FUSION_ERF, x, x, count);
  for (int64_t i = 0; i < count; i++) CHECK(!(fabsf(x[i]) > LZ_LEVEL_ERF) || fabsf(erfs[i]) == 1);
}

// Under one ulp, so a power that is a float is exact.
static void test_powers(const lz_cpu *cpu) {
  const int64_t count = random_int(20000, 21000);
  float *x = awkward_floats(count), *y = awkward_floats(count);
  exact *expected = exact_zeros(count);
  for (int64_t i = 0; i < count; i++) {
    if (one_in(4))
      x[i] = one_in(2) ? (float)random_int(-12, 12) : 1 + (float)random_int(-999, 999) * 0x1p-23F;
    if (one_in(3))
      y[i] = one_in(2) ? (float)random_int(-12, 12) : (float)random_int(-160, 140) / log2f(fabsf(x[i]));
    expected[i] = to_the_ulp(pow((double)x[i], (double)y[i]));
  }
  check_ulps("pow", apply(cpu, LZ_FUSION_POW, x, y, count), expected, count, 0.51);
}

int main(void) {
  for_each_cpu("functions", 4, test_functions);
  for_each_cpu("powers", 4, test_powers);
  return 0;
}
