#include "padding/buckets.h"

// What no step would notice: some microseconds on an accelerator.
static const double kFreeWork = 1 << 22;
// A compile takes longer than padding a small size by this much in ten thousand steps.
static const double kSmallWork = 2e10;
static const double kFreeBytes = 1 << 28;

// A capacity that is in use may cost more, so that a step near the limit does not go back and forth.
static const double kLeeway = 4;

enum { kSmallSize = 32, kFirstWideBucket = 256, kBucketCount = 64 };

// If each changing size grew by `ratio`.
static double scaled(const double *costs, double ratio) {
  double total = 0;
  for (int degree = LZ_MOST_DEGREE; degree >= 0; degree--) total = total * ratio + costs[degree];
  return total;
}

// Whether costs grow by no more than half from length `from` to `to`. They are those of `size`.
static bool is_cheap(const lz_costs *costs, int64_t size, int64_t from, int64_t to, double leeway) {
  const double low = (double)from / (double)size, high = (double)to / (double)size;
  return scaled(costs->work, high) <=
             1.5 * scaled(costs->work, low) + leeway * (to <= kSmallSize ? kSmallWork : kFreeWork) &&
         scaled(costs->bytes, high) <= 1.5 * scaled(costs->bytes, low) + kFreeBytes;
}

bool lz_can_afford(const lz_costs *costs, int64_t size, int64_t capacity) {
  return 2 * capacity <= 3 * size || is_cheap(costs, size, size, capacity, kLeeway);
}

static int64_t first_from(int64_t bucket, int64_t factor, int64_t size) {
  while (bucket < size) bucket *= factor;
  return bucket;
}

int64_t lz_narrow_bucket(int64_t size) {
  const int64_t power = first_from(1, 2, size);
  return 4 * size <= 3 * power ? power / 4 * 3 : power;
}

bool lz_is_tiny(const lz_costs *costs, int64_t size) {
  return scaled(costs->work, (double)first_from(kFirstWideBucket, 4, size) / (double)size) <= kFreeWork;
}

// Each series is a part of the next. A wider one is taken only if it suits all the sizes of this narrow
// bucket, since otherwise it would save no compile.
static int64_t new_bucket(const lz_costs *costs, int64_t size) {
  const int64_t power = first_from(1, 2, size), narrow = lz_narrow_bucket(size);
  const int64_t shortest = (narrow == power ? power * 3 / 4 : power / 2) + 1;
  const int64_t wider[] = {first_from(kFirstWideBucket, 4, size), first_from(2 * kSmallSize, 2, size),
                           first_from(kSmallSize, 2, size)};
  for (unsigned i = 0; i < sizeof(wider) / sizeof(*wider); i++) {
    if (is_cheap(costs, size, shortest, wider[i], 1)) return wider[i];
  }
  return narrow;
}

// The narrow buckets, from 2 up.
static int64_t bucket_at(int index) { return (int64_t)(2 + index % 2) << index / 2; }

int64_t lz_bucket(const lz_costs *costs, int64_t size, lz_bucket_set used) {
  for (int i = 0; i < kBucketCount; i++) {
    if (used >> i & 1 && bucket_at(i) >= size && lz_can_afford(costs, size, bucket_at(i)))
      return bucket_at(i);
  }
  return new_bucket(costs, size);
}

void lz_bucket_set_add(lz_bucket_set *set, int64_t capacity) {
  for (int i = 0; i < kBucketCount; i++) *set |= (lz_bucket_set)(bucket_at(i) == capacity) << i;
}
