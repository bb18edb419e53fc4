// The executables of the steps seen so far, shared by a client's devices. Thread-safe.
#ifndef LZ_RUNTIME_CACHE_H_
#define LZ_RUNTIME_CACHE_H_

#include "base/host.h"
#include "diagnostics/explain.h"

typedef struct lz_cache lz_cache;

typedef struct lz_compiled {
  atomic_int references;
  lz_cache *cache;
  lz_hash128 hash;
  uint64_t skeleton_hash;
  lz_program *program;  // As recorded, for comparing later steps with.
  lz_explanation *explanation;
  int64_t last_use;
  _Atomic int64_t run_count;

  atomic_bool is_done;  // Set last. After that, the rest may be read.
  lz_status error;
  lz_executable *executable;
  const lz_sharding **shardings;  // Of a partitioned program's outputs.
} lz_compiled;

// Lasts as long as its client.
lz_cache *lz_cache_create(lz_client *client, lz_target target);

// Finds the plan's entry, or adds one and starts compiling it on another thread, so that a wait for it can be
// interrupted. The entry is the caller's to release. One that fails leaves the cache.
LZ_MUST_USE lz_status lz_cache_get(lz_cache *cache, const lz_plan *plan, lz_history *history,
                                   lz_compiled **out_compiled);
// Entries that are in use last until they are released.
void lz_cache_clear(lz_cache *cache);
bool lz_cache_is_compiling(lz_cache *cache);

// Both wait until the entry is done, and return its error. Only the second may be called under a lock.
LZ_MUST_USE lz_status lz_compiled_await(lz_compiled *compiled);
LZ_MUST_USE lz_status lz_compiled_await_uninterrupted(lz_compiled *compiled);
void lz_compiled_release(lz_compiled *compiled);

#endif  // LZ_RUNTIME_CACHE_H_
