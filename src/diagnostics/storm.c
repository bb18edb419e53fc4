#include "diagnostics/storm.h"

#include "base/names.h"

// After this many steps without one of its compiles, a storm is over.
enum { kCalmSteps = 100 };

typedef struct suspect {
  uint64_t key;
  int compiles;
  int64_t last_run_count;
  bool is_known;  // A warning has covered it.
} suspect;

static suspect suspects[64];

uint64_t lz_storm_family(const lz_outline *outline) {
  uint64_t hash = 0;
  for (int i = 0; i < LZ_OUTLINE_BINS; i++) {
    if (outline->op_counts[i]) hash = lz_hash64_add(hash, (uint64_t)i);
  }
  return hash;
}

static suspect *find_or_replace(uint64_t key) {
  suspect *oldest = suspects;
  for (int i = 0; i < LZ_COUNT_OF(suspects); i++) {
    if (suspects[i].key == key) return &suspects[i];
    if (suspects[i].last_run_count < oldest->last_run_count) oldest = &suspects[i];
  }
  *oldest = (suspect){key};
  return oldest;
}

static bool is_recent(const suspect *entry, int64_t run_count) {
  return run_count - entry->last_run_count <= kCalmSteps;
}

bool lz_storm_add(uint64_t family, const char *line, int64_t run_count) {
  suspect *found = find_or_replace(lz_hash64_add(family, lz_name_hash(line)));
  found->compiles = is_recent(found, run_count) ? found->compiles + 1 : 1;
  found->last_run_count = run_count;
  if (found->is_known || found->compiles < LZ_STORM_COMPILES) return false;
  // One cause shows at several lines when reads split its steps.
  bool is_news = true;
  for (int i = 0; i < LZ_COUNT_OF(suspects); i++)
    is_news = is_news && !(suspects[i].is_known && is_recent(&suspects[i], run_count));
  found->is_known = true;
  return is_news;
}
