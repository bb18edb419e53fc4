#include "export/arithmetic.h"

#include <math.h>
#include <string.h>

#include "base/status.h"

// clang-format off
#define BINARY(X) X(add) X(mul) X(floordiv) X(mod) X(truediv) X(pow) X(min) X(max) X(eq) X(ne) X(lt) X(le)
// Each takes a real number, and these give an integer.
#define ROUNDING(X) X(floor) X(ceil) X(trunc) X(rint)
#define ELEMENTARY(X) \
  X(sqrt) X(exp) X(log) X(log2) X(sin) X(cos) X(tan) X(sinh) X(cosh) X(tanh) X(asin) X(acos) X(atan)
// clang-format on

#define AS_ENUMERATOR(name) k_##name,
typedef enum operation { BINARY(AS_ENUMERATOR) kRounding, kElementary } operation;

struct lz_function {
  const char *name;
  operation operation;
  double (*unary)(double);
};

#define AS_BINARY(name) {#name, k_##name},
#define AS_ROUNDING(name) {#name, kRounding, name},
#define AS_ELEMENTARY(name) {#name, kElementary, name},
static const lz_function kFunctions[] = {BINARY(AS_BINARY) ROUNDING(AS_ROUNDING) ELEMENTARY(AS_ELEMENTARY)};

const lz_function *lz_function_find(const char *name, int64_t operand_count) {
  for (const lz_function *each = kFunctions; each < kFunctions + LZ_COUNT_OF(kFunctions); each++) {
    if (strcmp(each->name, name) == 0 && operand_count == (each->unary ? 1 : 2)) return each;
  }
  return NULL;
}

static bool power(int64_t base, int64_t exponent, int64_t *out_power) {
  for (*out_power = 1; exponent; exponent /= 2) {
    if (exponent % 2 && __builtin_mul_overflow(*out_power, base, out_power)) return false;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return false;
  }
  return true;
}

static bool on_integers(operation which, int64_t a, int64_t b, int64_t *out_result) {
  if ((which == k_floordiv || which == k_mod) && (b == 0 || (a == INT64_MIN && b == -1))) return false;
  switch (which) {
    case k_add: return !__builtin_add_overflow(a, b, out_result);
    case k_mul: return !__builtin_mul_overflow(a, b, out_result);
    case k_pow: return power(a, b, out_result);
    case k_floordiv: *out_result = a / b - (a % b != 0 && (a < 0) != (b < 0)); break;
    case k_mod: *out_result = a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0); break;
    case k_min: *out_result = a < b ? a : b; break;
    default: *out_result = a > b ? a : b;
  }
  return true;
}

static double on_reals(operation which, double a, double b) {
  switch (which) {
    case k_add: return a + b;
    case k_mul: return a * b;
    case k_pow: return pow(a, b);
    case k_truediv: return b == 0 ? NAN : a / b;
    case k_min: return fmin(a, b);
    case k_max: return fmax(a, b);
    default: return NAN;
  }
}

// `order` is the sign of the operands' difference.
static bool holds(operation which, int order) {
  return which == k_eq ? order == 0 : which == k_ne ? order != 0 : which == k_lt ? order < 0 : order <= 0;
}

bool lz_function_apply(const lz_function *function, const lz_scalar operands[2], lz_scalar *out_result) {
  operation which = function->operation;
  double x = lz_scalar_to_real(operands[0]);
  if (function->unary) {
    double result = function->unary(x);
    *out_result = lz_scalar_real(result);
    if (which == kRounding) *out_result = lz_scalar_int(lz_scalar_to_int(*out_result));
    return which == kRounding ? fabs(result) < 0x1p63 : !isnan(result);
  }
  double y = lz_scalar_to_real(operands[1]);
  int64_t a = operands[0].integer, b = operands[1].integer;
  bool are_integers = operands[0].dtype != LZ_F64 && operands[1].dtype != LZ_F64;
  if (which >= k_eq) {
    int order = are_integers ? (a > b) - (a < b) : (x > y) - (x < y);
    *out_result = (lz_scalar){LZ_BOOL, .integer = holds(which, order)};
    return !isnan(x) && !isnan(y);
  }
  if (are_integers && which != k_truediv && (which != k_pow || b >= 0)) {
    *out_result = lz_scalar_int(0);
    return on_integers(which, a, b, &out_result->integer);
  }
  *out_result = lz_scalar_real(on_reals(which, x, y));
  return !isnan(out_result->real);
}
