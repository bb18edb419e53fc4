// The evaluator's elementwise primitives.
#include <complex.h>
#include <math.h>

#include "reference_support.h"

static lz_value binary(const lz_cpu *cpu, lz_prim prim, lz_value a, lz_value b) {
  return evaluate(cpu, try_node(&(lz_node_spec){prim, (lz_value[]){a, b}, prim < LZ_ADD ? 1 : 2}));
}

static lz_value convert(const lz_cpu *cpu, lz_value x, lz_dtype dtype) {
  const int64_t attr = dtype;
  return evaluate(cpu, try_node(&(lz_node_spec){LZ_CONVERT, &x, 1, LZ_ATTRS(attr)}));
}

static lz_value scalar(lz_dtype dtype, number value) {
  lz_value x = zero_array(dtype, LZ_SCALAR_SHAPE);
  set(x, 0, value);
  return x;
}

static lz_value random_operand(lz_dtype dtype, lz_shape shape) {
  return random_array(dtype, one_in(5) ? LZ_SCALAR_SHAPE : shape, -9, 9);
}

static number element(lz_value x, int64_t i) { return lz_count(x) ? get(x, lz_rank(x) ? i : 0) : 0; }

// Where a function's result is not exact, it is that of the widest dtype, rounded.
static void check_against_widest(const lz_cpu *cpu, lz_value result, lz_value a, lz_value b) {
  const lz_dtype dtype = lz_dtype_of(a), widest = lz_is(a, LZ_KIND_COMPLEX) ? LZ_C128 : LZ_F64;
  lz_value expected = binary(cpu, result->node->prim, convert(cpu, a, widest), convert(cpu, b, widest));
  const double precision = dtype == LZ_BF16 ? 0x1p-8 : dtype == LZ_F16 ? 0x1p-10 : 1e-5;
  const double largest = dtype == LZ_F16 ? 65504 : 1e38, smallest = dtype == LZ_F16 ? 0x1p-24 : 1e-38;
  for (int64_t i = 0; i < lz_count(result); i++) {
    const number wide = get(expected, i), actual = get(result, i);
    CHECK_THAT(cabs(wide) <= largest ? cabs(actual - wide) <= precision * cabs(wide) + smallest
                                     : !(cabs(actual) < largest),
               "%s in %s: %g, not %g", lz_prims[result->node->prim].name, lz_dtype_name(dtype), creal(actual),
               creal(wide));
  }
}

static void test_unary_and_binary(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_shape shape = random_dims(0, 3, 60);
  lz_value a = random_operand(dtype, shape), b = random_operand(dtype, shape);
  for (lz_prim prim = 0; prim <= LZ_COMPLEX; prim++) {
    lz_value result = try_node(&(lz_node_spec){prim, (lz_value[]){a, b}, prim < LZ_ADD ? 1 : 2});
    if (!result) continue;
    evaluate(cpu, result);
    if (lz_is(a, LZ_KIND_INEXACT) && prim != LZ_NEXTAFTER) check_against_widest(cpu, result, a, b);
  }
}

static void test_arithmetic(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_shape shape = random_dims(0, 4, random_size());
  lz_value a = random_operand(dtype, shape), b = random_operand(dtype, shape),
           condition = random_operand(LZ_BOOL, shape);
  const lz_prim prim = one_in(2) ? LZ_ADD : LZ_MUL;
  const int64_t comparison = random_int(LZ_EQ, lz_is(a, LZ_KIND_COMPLEX) ? LZ_NE : LZ_GE);
  const lz_dtype to = random_dtype(lz_is(a, LZ_KIND_COMPLEX) ? LZ_KIND_COMPLEX : LZ_KIND_ORDERED);
  lz_value results[] = {
      binary(cpu, prim, a, b), convert(cpu, a, to),
      evaluate(cpu, try_node(&(lz_node_spec){LZ_COMPARE, LZ_OPERANDS(a, b), LZ_ATTRS(comparison)})),
      evaluate(cpu, try_node(&(lz_node_spec){LZ_SELECT, LZ_OPERANDS(condition, a, b)}))};
  const bool saturates = lz_is(a, LZ_KIND_FLOAT) && lz_dtype_is(to, LZ_KIND_UNSIGNED);
  for (int which = 0; which < LZ_COUNT_OF(results); which++) {
    lz_value expected = zero_array(lz_dtype_of(results[which]), lz_shape_of(results[which]));
    for (int64_t i = 0; i < lz_count(expected); i++) {
      const number x = element(a, i), y = element(b, i);
      const double p = creal(x), q = creal(y);
      const bool compared[] = {x == y, x != y, (p < q), p <= q, (p > q), p >= q};
      const number values[] = {prim == LZ_ADD ? x + y : x * y, saturates && p < 0 ? 0 : x,
                               compared[comparison], which == 3 && element(condition, i) != 0 ? x : y};
      set(expected, i, values[which]);
    }
    check_same(results[which], expected);
  }
}

static void test_leaves(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_type one = {dtype, 1};
  const lz_bits bits =
      lz_scalar_to_bits(lz_scalar_int(3), lz_dtype_is(dtype, LZ_KIND_FLOAT8) ? LZ_U8 : dtype);
  check_same(evaluate(cpu, try_node(&(lz_node_spec){LZ_CONSTANT, LZ_ATTRS(bits), LZ_DECLARE(one)})),
             scalar(dtype, 3));
  if (!lz_dtype_is(dtype, LZ_KIND_REAL)) return;
  const lz_type type = lz_type_make(dtype, random_dims(1, 3, random_size()));
  const int64_t dim = random_int(0, type.shape.rank - 1);
  lz_value expected = zero_array(dtype, type.shape);
  for (int64_t i = 0; i < type.count; i++) set(expected, i, (double)index_of(&type.shape, i).dims[dim]);
  check_same(evaluate(cpu, try_node(&(lz_node_spec){LZ_IOTA, LZ_ATTRS(dim), LZ_DECLARE(type)})), expected);
}

typedef struct {
  lz_prim prim;
  double a, b, expected;
} known_value;

static void test_signed_edges(const lz_cpu *cpu, lz_dtype dtype) {
  const double bits = 8 * lz_dtype_bytes(dtype), lowest = -exp2(bits - 1);
  const known_value rows[] = {{LZ_DIV, lowest, -1, lowest},
                              {LZ_REM, lowest, -1, 0},
                              {LZ_DIV, -7, 2, -3},
                              {LZ_REM, -7, 2, -1},
                              {LZ_NEG, lowest, 0, lowest},
                              {LZ_ABS, lowest, 0, lowest},
                              {LZ_ABS, -3, 0, 3},
                              {LZ_SIGN, -3, 0, -1},
                              {LZ_ADD, lowest, lowest, 0},
                              {LZ_MUL, -1, -1, 1},
                              {LZ_SUB, 2, 5, -3},
                              {LZ_POW, -3, 3, -27},
                              {LZ_POW, 2, -1, 0},
                              {LZ_POW, -1, -3, -1},
                              {LZ_POW, -1, -2, 1},
                              {LZ_POW, 0, 0, 1},
                              {LZ_POW, 2, bits, 0},
                              {LZ_MAX, -1, 1, 1},
                              {LZ_MIN, -1, 1, -1},
                              {LZ_NOT, 5, 0, -6},
                              {LZ_AND, 6, 3, 2},
                              {LZ_OR, 6, 3, 7},
                              {LZ_XOR, 6, 3, 5},
                              {LZ_SHIFT_LEFT, -1, bits - 1, lowest},
                              {LZ_SHIFT_LEFT, 1, bits, 0},
                              {LZ_SHIFT_LEFT, 1, -1, 0},
                              {LZ_SHIFT_RIGHT, -1, bits - 1, 1},
                              {LZ_SHIFT_RIGHT, -1, bits, 0},
                              {LZ_SHIFT_RIGHT_SIGNED, -8, 1, -4},
                              {LZ_SHIFT_RIGHT_SIGNED, -8, bits, -1},
                              {LZ_SHIFT_RIGHT_SIGNED, 8, -1, 0}};
  for (int i = 0; i < LZ_COUNT_OF(rows); i++) {
    check_same(binary(cpu, rows[i].prim, scalar(dtype, rows[i].a), scalar(dtype, rows[i].b)),
               scalar(dtype, rows[i].expected));
  }
}

static void test_saturation(const lz_cpu *cpu, lz_dtype dtype) {
  const double ends[] = {lz_scalar_to_real(lz_dtype_lowest(dtype)),
                         lz_scalar_to_real(lz_dtype_highest(dtype))};
  for (lz_dtype from = LZ_BF16; from <= LZ_F64; from++) {
    check_same(convert(cpu, scalar(from, NAN), dtype), scalar(dtype, 0));
    check_same(convert(cpu, scalar(from, 2.75), dtype), scalar(dtype, 2));
    check_same(convert(cpu, scalar(from, -INFINITY), dtype), scalar(dtype, ends[0]));
    check_same(convert(cpu, scalar(from, ends[1] + 1), dtype), scalar(dtype, ends[1]));
  }
}

static void test_float_edges(const lz_cpu *cpu, lz_dtype dtype) {
  const double tiny = dtype == LZ_F16    ? 0x1p-24
                      : dtype == LZ_BF16 ? 0x1p-133
                      : dtype == LZ_F32  ? 0x1p-149
                                         : 0x1p-1074;
  const known_value rows[] = {{LZ_MAX, NAN, 1, NAN},
                              {LZ_MAX, 1, NAN, NAN},
                              {LZ_MIN, NAN, 1, NAN},
                              {LZ_MIN, 1, NAN, NAN},
                              {LZ_SIGN, NAN, 0, NAN},
                              {LZ_SIGN, -tiny, 0, -1},
                              {LZ_ROUND, 2.5, 0, 2},
                              {LZ_FLOOR, -0.5, 0, -1},
                              {LZ_CEIL, 0.5, 0, 1},
                              {LZ_REM, -7, 2, -1},
                              {LZ_ADD, tiny, tiny, 2 * tiny},
                              {LZ_NEXTAFTER, 0, -1, -tiny},
                              {LZ_NEXTAFTER, -tiny, 1, 0},
                              {LZ_NEXTAFTER, tiny, 1, 2 * tiny},
                              {LZ_NEXTAFTER, 1, NAN, NAN},
                              {LZ_LOGISTIC, -1e4, 0, 0},
                              {LZ_ERFINV, -1, 0, -INFINITY},
                              {LZ_ERFINV, 2, 0, NAN},
                              {LZ_DIGAMMA, -2, 0, NAN},
                              {LZ_DIGAMMA, 0, 0, -INFINITY},
                              {LZ_DIGAMMA, INFINITY, 0, INFINITY},
                              {LZ_LGAMMA, -1, 0, INFINITY},
                              {LZ_ZETA, 1, 2, INFINITY},
                              {LZ_ZETA, 0.5, 2, NAN},
                              {LZ_ZETA, 2, -1, INFINITY},
                              {LZ_ZETA, 2.5, -0.5, NAN},
                              {LZ_ZETA, 2, NAN, NAN}};
  for (int i = 0; i < LZ_COUNT_OF(rows); i++) {
    check_same(binary(cpu, rows[i].prim, scalar(dtype, rows[i].a), scalar(dtype, rows[i].b)),
               scalar(dtype, rows[i].expected));
  }
}

static void check_value(const lz_cpu *cpu, lz_dtype dtype, lz_prim prim, number a, number b,
                        number expected) {
  const number actual = get(binary(cpu, prim, scalar(dtype, a), scalar(dtype, b)), 0);
  CHECK_THAT(cabs(actual - expected) <= 4e-15 * cabs(expected), "%s(%g, %g) is %.17g, not %.17g",
             lz_prims[prim].name, creal(a), creal(b), creal(actual), creal(expected));
}

static void test_special_functions(const lz_cpu *cpu, lz_dtype dtype) {
  if (dtype != LZ_F64) return;
  const double euler = 0.57721566490153286, apery = 1.2020569031595943, half = -euler - 2 * M_LN2;
  const known_value rows[] = {{LZ_DIGAMMA, 1, 0, -euler},
                              {LZ_DIGAMMA, 0.5, 0, half},
                              {LZ_DIGAMMA, -0.75, 0, half - M_LN2 - M_PI / 2 + 4.0 / 3},
                              {LZ_LGAMMA, 0.5, 0, log(M_PI) / 2},
                              {LZ_ZETA, 2, 1, M_PI * M_PI / 6},
                              {LZ_ZETA, 3, 0.5, 7 * apery},
                              {LZ_ZETA, 3, -1.5, 7 * apery - 8 - 8.0 / 27},
                              {LZ_ZETA, 2, 1e8, 1e-8 + 0.5e-16},
                              {LZ_ZETA, 60, 2, exp2(-60) + pow(3, -60)},
                              {LZ_ERFINV, 1e-300, 0, 1e-300 / M_2_SQRTPI},
                              {LZ_ERFINV, 1 - 0x1p-53, 0, 5.8635847487551676}};
  for (int i = 0; i < LZ_COUNT_OF(rows); i++)
    check_value(cpu, dtype, rows[i].prim, rows[i].a, rows[i].b, rows[i].expected);
  for (int i = -96; i <= 96; i++) check_value(cpu, dtype, LZ_ERFINV, erf(i / 64.0), 0, i / 64.0);
  const number small = 1e-20 + 3e-20 * I, huge = 3e300 + 4e300 * I;
  check_value(cpu, LZ_C128, LZ_EXPM1, small, 0, small);
  check_value(cpu, LZ_C128, LZ_LOG1P, small, 0, small);
  check_value(cpu, LZ_C128, LZ_LOG1P, 0.25 - 0.25 * I, 0, clog(1.25 - 0.25 * I));
  check_value(cpu, LZ_C128, LZ_DIV, huge, conj(huge), -0.28 + 0.96 * I);
  check_value(cpu, LZ_C128, LZ_SIGN, huge, 0, 0.6 + 0.8 * I);
  check_value(cpu, LZ_C128, LZ_POW, 0, 0, 1);
}

// These three are not the C library's. The errors are in units of the last place.
static void test_own_functions(const lz_cpu *cpu, lz_dtype dtype) {
  if (dtype != LZ_F64) return;
  const double edges[] = {0, -0.0, NAN, INFINITY, -INFINITY, 709.78, 709.79, -745.1, -745.2, 1e-310, -1e300};
  lz_value x = zero_array(dtype, LZ_SHAPE(20000));
  for (int i = 0; i < lz_count(x); i++) {
    const double drawn = ldexp((double)random_int(-INT32_MAX, INT32_MAX) / 3, (int)random_int(-36, -19));
    ((double *)data_of(x))[i] = i < LZ_COUNT_OF(edges) ? edges[i] : drawn;
  }
  const struct {
    lz_prim prim;
    long double (*exact)(long double);
    double units;
  } rows[] = {{LZ_EXP, expl, 1}, {LZ_TANH, tanhl, 3}, {LZ_ERF, erfl, 3}};
  for (int row = 0; row < LZ_COUNT_OF(rows); row++) {
    const double *results = data_of(binary(cpu, rows[row].prim, x, x));
    for (int i = 0; i < lz_count(x); i++) {
      const double given = creal(get(x, i)), expected = (double)rows[row].exact(given);
      const double unit = fabs(expected - nextafter(expected, 0)), actual = results[i];
      CHECK_THAT(isfinite(expected) ? fabs(actual - expected) <= rows[row].units * fmax(unit, 0x1p-1074) &&
                                          !signbit(actual) == !signbit(expected)
                                    : actual == expected || (isnan(actual) && isnan(expected)),
                 "at %.17g: %.17g, not %.17g", given, actual, expected);
    }
  }
}

// Every 16-bit float, and the float32 at and beside the middle between it and the next.
static void test_half_conversions(const lz_cpu *cpu, lz_dtype dtype) {
  if (lz_dtype_bytes(dtype) != 2 || cpu->simd != lz_simd_supported(0)) return;
  enum { COUNT = 1 << 16 };
  lz_value all = zero_array(dtype, LZ_SHAPE(COUNT)), wide = zero_array(LZ_F32, LZ_SHAPE(COUNT));
  lz_value middles = zero_array(LZ_F32, LZ_SHAPE(COUNT, 3)), rounded = zero_array(dtype, LZ_SHAPE(COUNT, 3));
  for (int i = 0; i < COUNT; i++) ((uint16_t *)data_of(all))[i] = (uint16_t)i;
  for (int i = 0; i < COUNT; i++) {
    const double x = creal(get(all, i)), next = creal(get(all, (i + 1) % COUNT));
    const float middle = (float)(isinf(next) && i ? x + (x - creal(get(all, i - 1))) / 2 : (x + next) / 2);
    const float near[] = {nextafterf(middle, 0), middle, nextafterf(middle, 2 * middle)};
    set(wide, i, x);
    for (int j = 0; j < 3; j++) {
      set(middles, 3 * i + j, near[j]);
      set(rounded, 3 * i + j, near[j]);
    }
  }
  check_same(convert(cpu, all, LZ_F32), wide);
  check_same(convert(cpu, wide, dtype), all);
  check_same(convert(cpu, middles, dtype), rounded);
}

void test_elementwise(void) {
  for_each_dtype("unary and binary", LZ_KIND_ANY, 2, test_unary_and_binary);
  for_each_dtype("arithmetic", LZ_KIND_ANY, 4, test_arithmetic);
  for_each_dtype("leaves", LZ_KIND_STORED, 4, test_leaves);
  for_each_dtype("signed edges", LZ_KIND_SIGNED, 1, test_signed_edges);
  for_each_dtype("saturation", LZ_KIND_INTEGER, 1, test_saturation);
  for_each_dtype("float edges", LZ_KIND_FLOAT, 1, test_float_edges);
  for_each_dtype("special functions", LZ_KIND_FLOAT, 1, test_special_functions);
  for_each_dtype("exp and tanh", LZ_KIND_FLOAT, 1, test_own_functions);
  for_each_dtype("half conversions", LZ_KIND_FLOAT, 1, test_half_conversions);
}
