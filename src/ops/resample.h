// Changing the length of one dimension, with each new element a weighted sum of a few old ones, its *taps*.
// Interpolation and adaptive averages do this to one spatial dimension after another.
#ifndef LZ_OPS_RESAMPLE_H_
#define LZ_OPS_RESAMPLE_H_

#include "ops/call.h"

// Each field is [new length, taps].
typedef struct lz_filter {
  lz_value indices;  // In range, where used.
  lz_value weights;  // NULL for one tap that is simply taken.
  lz_value used;     // NULL for all. A weight of 0 would not do, because it lets NaN and infinity through.
} lz_filter;

lz_value lz_resample(lz_value x, int dim, lz_filter filter);
// `length` is the old one.
lz_value lz_resample_grad(lz_value grad, int dim, lz_filter filter, int64_t length);

// Cheaper, for a whole ratio of lengths. Each is the other's gradient.
lz_value lz_repeat_each(lz_value x, int dim, int64_t times);
lz_value lz_sum_runs(lz_value x, int dim, int64_t run);

#endif  // LZ_OPS_RESAMPLE_H_
