// How far to pad. A bucket is at most half as large again as its size, or as much larger as the step can
// afford: fewer buckets are fewer compiles.
#ifndef LZ_PADDING_BUCKETS_H_
#define LZ_PADDING_BUCKETS_H_

#include <stdbool.h>
#include <stdint.h>

enum { LZ_MOST_DEGREE = 16 };

// A step's costs, by the power of one changing size to which each is proportional.
typedef struct lz_costs {
  double work[LZ_MOST_DEGREE + 1];   // In lz_node_work.
  double bytes[LZ_MOST_DEGREE + 1];  // Of its inputs and outputs.
} lz_costs;

// Whether to keep to a capacity that it has or is given.
bool lz_can_afford(const lz_costs *costs, int64_t size, int64_t capacity);
// In the series with the most buckets.
int64_t lz_narrow_bucket(int64_t size);
// Whether the step is nothing even in the series with the fewest buckets.
bool lz_is_tiny(const lz_costs *costs, int64_t size);

// Zero is empty.
typedef uint64_t lz_bucket_set;

// Does nothing for a capacity that is no bucket.
void lz_bucket_set_add(lz_bucket_set *set, int64_t capacity);
// The narrowest of those used before, if any suits. So a size keeps its bucket when longer ones come, and the
// step that reads the result keeps its program.
int64_t lz_bucket(const lz_costs *costs, int64_t size, lz_bucket_set used);

#endif  // LZ_PADDING_BUCKETS_H_
