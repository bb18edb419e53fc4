// Arithmetic with a formula's own constants.
#ifndef LZ_IR_ARITHMETIC_H_
#define LZ_IR_ARITHMETIC_H_

#include "ir/build.h"

static inline lz_value lz_plus(lz_value x, double c) { return lz_add(x, lz_const_like(x, c)); }
static inline lz_value lz_times(lz_value x, double c) { return lz_mul(x, lz_const_like(x, c)); }
static inline lz_value lz_one_minus(lz_value x) { return lz_sub(lz_const_like(x, 1), x); }
static inline lz_value lz_reciprocal(lz_value x) { return lz_div(lz_const_like(x, 1), x); }
static inline lz_value lz_square(lz_value x) { return lz_mul(x, x); }
static inline lz_value lz_at_least(lz_value x, double c) { return lz_max(x, lz_const_like(x, c)); }
static inline lz_value lz_at_most(lz_value x, double c) { return lz_min(x, lz_const_like(x, c)); }
static inline lz_value lz_equals(lz_value x, double c) { return lz_eq(x, lz_const_like(x, c)); }
static inline lz_value lz_below(lz_value x, double c) { return lz_lt(x, lz_const_like(x, c)); }
static inline lz_value lz_above(lz_value x, double c) { return lz_gt(x, lz_const_like(x, c)); }
// `c` where the condition holds, and elsewhere `x`.
static inline lz_value lz_replace_where(lz_value condition, double c, lz_value x) {
  return lz_select(condition, lz_const_like(x, c), x);
}

// Keys' cubic convolution kernel, for a distance from 0 to 2. `a` is its slope at 1.
static inline lz_value lz_cubic_kernel(lz_value distance, double a) {
  lz_value near = lz_plus(lz_mul(lz_plus(lz_times(distance, a + 2), -(a + 3)), lz_square(distance)), 1);
  lz_value far = lz_mul(lz_plus(lz_mul(lz_plus(distance, -5), distance), 8), distance);
  return lz_select(lz_below(distance, 1), near, lz_times(lz_plus(far, -4), a));
}

#endif  // LZ_IR_ARITHMETIC_H_
