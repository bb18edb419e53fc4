// Poisson and binomial draws. A small mean inverts the distribution function term by term, and a large one
// takes Hörmann's transformed rejection. Both work in float64, because their terms cancel.
#include <math.h>

#include "ops/formula.h"
#include "ops/stream.h"

// Below kLargeMean, a count exceeds kTerms once in 10^13 draws. From it on, 7 candidates in 10 or more are
// accepted, so all of them fail once in 10^6 at worst, and the mode stands in.
enum { kLargeMean = 10, kTerms = 40, kTries = 12 };

// The ratio of the probabilities of k and k - 1 is (rate - (k - 1) * decay) / k.
static lz_value invert(lz_call *call, lz_value chance_of_zero, lz_value rate, lz_value decay) {
  lz_value left = lz_draw_uniform(call, LZ_F64, lz_shape_of(rate));
  lz_value chance = chance_of_zero, count = lz_const_like(rate, 0);
  for (int k = 1; k <= kTerms; k++) {
    left = lz_sub(left, chance);
    count = lz_add(count, lz_convert(lz_above(left, 0), LZ_F64));
    lz_value factor = decay ? lz_at_least(lz_sub(rate, lz_times(decay, k - 1)), 0) : rate;
    chance = lz_mul(chance, lz_times(factor, 1.0 / k));
  }
  return count;
}

// A candidate is floor((2 a / (1/2 - |u|) + b) u + center), for a uniform u from -1/2 to 1/2.
typedef struct hat {
  lz_value a, b, center;
  lz_value height;  // The factor by which its density exceeds the distribution's.
} hat;

typedef struct candidates {
  lz_value counts, log_threshold;  // One is accepted if its log-probability reaches the threshold.
} candidates;

static candidates propose(lz_call *call, hat h) {
  lz_shape tries = lz_shape_insert(lz_shape_of(h.center), 0, kTries);
  lz_value u = lz_plus(lz_convert(lz_draw_open_uniform(call, LZ_F32, tries), LZ_F64), -0.5);
  lz_value margin = lz_plus(lz_neg(lz_abs(u)), 0.5), tail = lz_div(h.a, margin);
  lz_value slope = lz_add(lz_div(tail, margin), h.b), v = lz_draw_open_uniform(call, LZ_F32, tries);
  return (candidates){lz_floor(lz_add(lz_mul(lz_add(lz_times(tail, 2), h.b), u), h.center)),
                      lz_convert(lz_log(lz_mul(v, lz_convert(lz_div(h.height, slope), LZ_F32))), LZ_F64)};
}

static lz_value first_accepted(candidates c, lz_value log_chance, lz_value mode) {
  lz_value is_accepted = lz_and(lz_above(c.counts, -1), lz_le(c.log_threshold, log_chance));
  lz_value marked = lz_replace_where(lz_not(is_accepted), -1, c.counts), chosen = mode;
  for (int i = 0; i < kTries; i++) {
    lz_value count = lz_reshape(lz_slice_along(marked, 0, i, 1), lz_shape_of(mode));
    chosen = lz_select(lz_below(count, 0), chosen, count);
  }
  return chosen;
}

static lz_value line(lz_value x, double slope, double intercept) {
  return lz_plus(lz_times(x, slope), intercept);
}

// Stirling's series, at a fraction of lgamma's cost. It is off by 3e-4 at 0, and by 3e-7 or less from 2 on.
static lz_value log_factorial(lz_value k) {
  lz_value n = lz_plus(k, 1), inverse = lz_reciprocal(n), square = lz_square(inverse);
  lz_value rest = lz_mul(inverse, lz_plus(lz_mul(square, line(square, 1.0 / 1260, -1.0 / 360)), 1.0 / 12));
  return lz_plus(lz_add(lz_sub(lz_mul(lz_plus(k, 0.5), lz_log(n)), n), rest), log(2 * M_PI) / 2);
}

static lz_value poisson(lz_call *call) {
  lz_value rate = lz_arg_as(call, 0, LZ_F64);
  lz_check_values_at_run_time(call, lz_or(lz_below(rate, 0), lz_is_nan(rate)),
                              "every rate must be at least 0");
  lz_value b = line(lz_sqrt(rate), 2.53, 0.931);
  lz_value height = line(lz_reciprocal(lz_plus(b, -3.4)), 1.1328, 1.1239);
  candidates c = propose(call, (hat){line(b, 0.02483, -0.059), b, lz_plus(rate, 0.43), height});
  lz_value log_chance = lz_sub(lz_sub(lz_mul(c.counts, lz_log(rate)), rate), log_factorial(c.counts));
  lz_value small = invert(call, lz_exp(lz_neg(rate)), rate, NULL);
  lz_value large = first_accepted(c, log_chance, lz_floor(rate));
  return lz_narrow(call, lz_select(lz_below(rate, kLargeMean), small, large));
}

// The log-probability of k successes in n trials, without the terms that lack k.
static lz_value binomial_weight(lz_value k, lz_value n, lz_value odds) {
  return lz_sub(lz_mul(k, lz_log(odds)), lz_add(log_factorial(k), log_factorial(lz_sub(n, k))));
}

// For a `p` of at most 1/2.
static lz_value draw_successes(lz_call *call, lz_value n, lz_value p) {
  lz_value mean = lz_mul(n, p), odds = lz_div(p, lz_one_minus(p));
  lz_value deviation = lz_sqrt(lz_mul(mean, lz_one_minus(p))), b = line(deviation, 2.53, 1.15);
  lz_value a = lz_add(line(b, 0.0248, -0.0873), lz_times(p, 0.01)), mode = lz_floor(lz_add(mean, p));
  lz_value height = lz_mul(line(lz_reciprocal(b), 5.1, 2.83), deviation);
  candidates c = propose(call, (hat){a, b, lz_plus(mean, 0.5), height});
  lz_value against_mode = lz_sub(binomial_weight(c.counts, n, odds), binomial_weight(mode, n, odds));
  lz_value large = first_accepted(c, lz_replace_where(lz_gt(c.counts, n), -INFINITY, against_mode), mode);
  lz_value small = invert(call, lz_exp(lz_mul(n, lz_log1p(lz_neg(p)))), lz_mul(n, odds), odds);
  return lz_select(lz_below(mean, kLargeMean), lz_min(small, n), large);
}

// As on the CPU, a negative count is 0 and a probability is clamped.
static lz_value binomial(lz_call *call) {
  lz_require_same_dtype(call, LZ_FIRST_TWO);
  lz_shape shape = lz_arg_shape(call, 0);
  lz_value n = lz_at_least(lz_arg_as(call, 0, LZ_F64), 0);
  lz_value p = lz_broadcast(lz_at_most(lz_at_least(lz_arg_as(call, 1, LZ_F64), 0), 1), shape);
  lz_value rarer = draw_successes(call, n, lz_min(p, lz_one_minus(p)));
  return lz_narrow(call, lz_select(lz_above(p, 0.5), lz_sub(n, rarer), rarer));
}

LZ_OP_FAMILY(counts,  //
             {"poisson", "default", poisson, LZ_KIND_FLOAT}, {"binomial", "default", binomial, LZ_KIND_FLOAT})
