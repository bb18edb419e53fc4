// The executables of the steps seen so far, shared by all devices. Thread-safe.
#ifndef LZ_RUNTIME_CACHE_H_
#define LZ_RUNTIME_CACHE_H_

#include "base/host.h"
#include "base/trace.h"
#include "runtime/observer.h"

typedef struct lz_cache lz_cache;

typedef struct lz_compiled {
  atomic_int references;
  lz_cache *cache;
  lz_backend *backend;
  lz_hash128 hash;
  lz_program *program;          // Until it is prepared, unless the observer is told of failures.
  lz_explanation *explanation;  // May be NULL.
  double work;                  // The sum of lz_node_work.
  int64_t last_use;
  bool has_recurred, is_padded;
  _Atomic int64_t run_count;

  atomic_bool is_done;  // Set last. After that, the rest may be read.
  lz_status error;
  lz_prepared prepared;
} lz_compiled;

// Lasts as long as the process.
lz_cache *lz_cache_create(const lz_observer *observer);
const lz_observer *lz_cache_observer(const lz_cache *cache);

// Whether a new program gets an explanation, for which its step needs a history.
static inline bool lz_cache_explains(const lz_backend *backend) {
  return backend->compile_is_slow || lz_trace_is_on();
}

bool lz_cache_has(lz_cache *cache, const lz_backend *backend, const lz_plan *plan);
// Finds the plan's entry, or adds one. A slow compile goes on in another thread, so that a wait for it can be
// interrupted. The entry is the caller's to release. One that fails leaves the cache.
LZ_MUST_USE lz_status lz_cache_get(lz_cache *cache, lz_backend *backend, const lz_plan *plan,
                                   lz_history *history, lz_compiled **out_compiled);
// An entry that takes over an executable, and that no lookup finds.
lz_compiled *lz_cache_adopt(lz_cache *cache, lz_backend *backend, lz_prepared prepared);
// Entries that are in use last until they are released.
void lz_cache_clear(lz_cache *cache);
int lz_cache_count(lz_cache *cache);
bool lz_cache_is_compiling(lz_cache *cache);

// Both wait until the entry is done, and return its error. Only the second may be called under a lock.
LZ_MUST_USE lz_status lz_compiled_await(lz_compiled *compiled);
LZ_MUST_USE lz_status lz_compiled_await_uninterrupted(lz_compiled *compiled);
// Takes over the outcome of its compile or of a run, and lets the observer add to an error.
LZ_MUST_USE lz_status lz_compiled_report(const lz_compiled *compiled, lz_status status);
void lz_compiled_release(lz_compiled *compiled);

#endif  // LZ_RUNTIME_CACHE_H_
