#include "padding/buckets.h"

// What no step would notice: some microseconds on an accelerator.
static const double kFreeWork = 1 << 22;
// A compile takes longer than padding a small size by this much in ten thousand steps.
static const double kSmallWork = 2e10;
static const double kFreeBytes = 1 << 28;

enum { kSmallSize = 32, kFirstWideBucket = 256 };

// Whether costs grow by no more than half, plus `allowance`, if each changing size grows by `ratio`.
static bool is_within(const double *costs, double ratio, double allowance) {
  double exact = 0, padded = 0;
  for (int degree = LZ_MOST_DEGREE; degree >= 0; degree--) {
    exact += costs[degree];
    padded = padded * ratio + costs[degree];
  }
  return padded <= 1.5 * exact + allowance;
}

bool lz_can_afford(const lz_costs *costs, int64_t size, int64_t capacity) {
  const double ratio = (double)capacity / (double)size;
  return 2 * capacity <= 3 * size + 1 ||
         (is_within(costs->work, ratio, capacity <= kSmallSize ? kSmallWork : kFreeWork) &&
          is_within(costs->bytes, ratio, kFreeBytes));
}

static int64_t first_from(int64_t bucket, int64_t factor, int64_t size) {
  while (bucket < size) bucket *= factor;
  return bucket;
}

bool lz_has_wide_bucket(const lz_costs *costs, int64_t size) {
  return lz_can_afford(costs, size, first_from(kFirstWideBucket, 4, size)) &&
         lz_can_afford(costs, size, 4 * size);
}

// Each series is a part of the next. A wider one is taken only if it suits all the sizes of this narrow bucket,
// since otherwise it would save no compile.
int64_t lz_bucket(const lz_costs *costs, int64_t size) {
  const int64_t power = first_from(1, 2, size), narrow = 4 * size <= 3 * power ? power / 4 * 3 : power;
  const int64_t shortest = (narrow == power ? power * 3 / 4 : power / 2) + 1;
  const int64_t wider[] = {first_from(kFirstWideBucket, 4, size), first_from(2 * kSmallSize, 2, size),
                           first_from(kSmallSize, 2, size)};
  for (unsigned i = 0; i < sizeof(wider) / sizeof(*wider); i++) {
    if (lz_can_afford(costs, shortest, wider[i])) return wider[i];
  }
  return narrow;
}
