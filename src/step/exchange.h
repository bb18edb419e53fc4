// Runs a collective as a program of its own, outside any step. Thread-safe.
#ifndef LZ_STEP_EXCHANGE_H_
#define LZ_STEP_EXCHANGE_H_

#include "step/cache.h"

static inline int lz_team_local_count(const lz_team *team) { return team->spans_processes ? 1 : team->count; }

// Takes a ready array from each of the team's devices in this process, all of one type, and gives a ready one
// for each. Blocks, so hold no lock.
LZ_MUST_USE lz_status lz_exchange(lz_cache *cache, const lz_collective *collective, const lz_team *team,
                                  lz_array *const *inputs, lz_array **out_arrays);

#endif  // LZ_STEP_EXCHANGE_H_
