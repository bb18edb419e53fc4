#include "runtime/cache.h"

#include <stdlib.h>

// The entry that was used longest ago makes room. XLA's executables hold machine code and mappings, so they
// are counted. The executor's are weighed too, though a few are kept whatever their size. Most shapes never
// come again, and fresh memory is most of what preparing one costs, so programs that were seen once get
// little.
enum { kMostEntries = 256, kFewestEntries = 4, kMostBytes = 32 << 20, kMostBytesSeenOnce = 2 << 20 };

struct lz_cache {
  const lz_observer *observer;
  lz_monitor monitor;
  LZ_LIST(lz_compiled *) entries;
  uint64_t dropped[4 * kMostEntries];  // Hashes of entries that made room, each at a place that it chooses.
  int64_t clock;
  atomic_int compiling;
};

lz_cache *lz_cache_create(const lz_observer *observer) {
  lz_cache *cache = lz_alloc(sizeof(lz_cache));
  cache->observer = observer;
  lz_monitor_init(&cache->monitor);
  return cache;
}

const lz_observer *lz_cache_observer(const lz_cache *cache) { return cache->observer; }

static lz_compiled *new_entry(lz_cache *cache, lz_backend *backend) {
  lz_compiled *compiled = lz_alloc(sizeof(lz_compiled));
  *compiled = (lz_compiled){.references = 1, .cache = cache, .backend = backend};
  return compiled;
}

lz_compiled *lz_cache_adopt(lz_cache *cache, lz_backend *backend, lz_prepared prepared) {
  lz_compiled *compiled = new_entry(cache, backend);
  compiled->prepared = prepared;
  compiled->is_done = true;
  return compiled;
}

void lz_compiled_release(lz_compiled *compiled) {
  if (!compiled || atomic_fetch_sub(&compiled->references, 1) > 1) return;
  compiled->backend->release_executable(compiled->backend, compiled->prepared.executable);
  compiled->cache->observer->release(compiled->explanation);
  lz_program_release(compiled->program);
  lz_status_release(compiled->error);
  free((void *)compiled->prepared.shardings);
  free(compiled);
}

static void remove_entry(lz_cache *cache, const lz_compiled *compiled) {
  for (int i = 0; i < cache->entries.count; i++) {
    if (cache->entries.items[i] != compiled) continue;
    lz_compiled_release(cache->entries.items[i]);
    cache->entries.items[i] = cache->entries.items[--cache->entries.count];
    return;
  }
}

static uint64_t *dropped_slot(lz_cache *cache, lz_hash128 hash) {
  return &cache->dropped[hash.high % LZ_COUNT_OF(cache->dropped)];
}

// NULL if those entries are within their limits.
static const lz_compiled *find_excess(const lz_cache *cache, bool only_seen_once) {
  const lz_compiled *oldest = NULL;
  int64_t bytes = 0, count = 0;
  for (int i = 0; i < cache->entries.count; i++) {
    const lz_compiled *entry = cache->entries.items[i];
    int64_t weight = entry->is_done ? entry->prepared.bytes : 0;
    if (only_seen_once && (entry->has_recurred || weight == 0)) continue;
    if (!oldest || entry->last_use < oldest->last_use) oldest = entry;
    bytes += weight;
    count++;
  }
  bool is_over = count >= kMostEntries || bytes >= (only_seen_once ? kMostBytesSeenOnce : kMostBytes);
  return is_over && count > kFewestEntries ? oldest : NULL;
}

static void make_room(lz_cache *cache) {
  for (const lz_compiled *excess;
       (excess = find_excess(cache, true)) || (excess = find_excess(cache, false));) {
    *dropped_slot(cache, excess->hash) = excess->hash.low;
    remove_entry(cache, excess);
  }
}

lz_status lz_compiled_report(const lz_compiled *compiled, lz_status status) {
  const lz_observer *observer = compiled->cache->observer;
  return status && compiled->program && observer->failed ? observer->failed(compiled->program, status)
                                                         : status;
}

static void prepare(lz_compiled *compiled) {
  int64_t start_ns = lz_now_ns();
  lz_status status = compiled->backend->prepare(compiled->backend, compiled->program, &compiled->prepared);
  compiled->error = lz_status_prefix(lz_compiled_report(compiled, status), "the step did not compile");
  bool was_on_disk = compiled->prepared.was_on_disk;
  lz_counter_add(was_on_disk ? "CachedCompile" : "UncachedCompile", 1);
  if (!was_on_disk) lz_metric_add_time_since("CompileTime", start_ns);
  if (compiled->explanation) compiled->cache->observer->prepared(compiled->explanation, was_on_disk);
  if (compiled->cache->observer->failed) return;
  lz_program_release(compiled->program);
  compiled->program = NULL;
}

static void *compile(void *context) {
  lz_compiled *compiled = context;
  lz_cache *cache = compiled->cache;
  prepare(compiled);
  lz_monitor_lock(&cache->monitor);
  compiled->is_done = true;
  if (compiled->error) remove_entry(cache, compiled);
  lz_monitor_notify(&cache->monitor);
  lz_monitor_unlock(&cache->monitor);
  // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): this thread has a reference of its own.
  lz_compiled_release(compiled);
  cache->compiling--;
  return NULL;
}

static lz_status start_compiling(lz_compiled *compiled) {
  if (!compiled->backend->compile_is_slow) {
    prepare(compiled);
    compiled->is_done = true;
    return lz_status_copy(compiled->error);
  }
  compiled->references++;
  compiled->cache->compiling++;
  lz_status status = lz_thread_start("lazuli-compile", LZ_STACK_FOR_XLA, compile, compiled);
  if (status) {
    compiled->cache->compiling--;
    compiled->references--;
  }
  return status;
}

static lz_status add_entry(lz_cache *cache, lz_backend *backend, const lz_plan *plan, lz_history *history,
                           lz_compiled **out_compiled) {
  make_room(cache);
  lz_compiled *compiled = new_entry(cache, backend);
  compiled->hash = plan->hash;
  compiled->is_padded = plan->exact != NULL;
  compiled->has_recurred = *dropped_slot(cache, plan->hash) == plan->hash.low;
  compiled->program = lz_plan_to_program(plan);
  compiled->work = lz_plan_work(plan);
  if (lz_cache_explains(backend))
    compiled->explanation = cache->observer->explain(plan, history, backend->compile_is_slow);
  lz_status status = start_compiling(compiled);
  if (status) lz_compiled_release(compiled);
  *out_compiled = status ? NULL : LZ_PUSH(cache->entries, compiled);
  return status;
}

static lz_compiled *find_entry(const lz_cache *cache, const lz_backend *backend, const lz_plan *plan) {
  for (int i = 0; i < cache->entries.count; i++) {
    lz_compiled *entry = cache->entries.items[i];
    if (lz_hash128_equal(entry->hash, plan->hash) && entry->backend == backend) return entry;
  }
  return NULL;
}

bool lz_cache_has(lz_cache *cache, const lz_backend *backend, const lz_plan *plan) {
  lz_monitor_lock(&cache->monitor);
  const bool is_found = find_entry(cache, backend, plan) != NULL;
  lz_monitor_unlock(&cache->monitor);
  return is_found;
}

lz_status lz_cache_get(lz_cache *cache, lz_backend *backend, const lz_plan *plan, lz_history *history,
                       lz_compiled **out_compiled) {
  lz_monitor_lock(&cache->monitor);
  lz_compiled *found = find_entry(cache, backend, plan);
  if (found && !found->explanation && lz_cache_explains(backend)) {
    remove_entry(cache, found);
    found = NULL;
  }
  if (found) found->has_recurred = true;
  lz_status status = found ? NULL : add_entry(cache, backend, plan, history, &found);
  if (found) {
    found->references++;
    found->last_use = cache->clock++;
  }
  lz_monitor_unlock(&cache->monitor);
  *out_compiled = found;
  return status;
}

void lz_cache_clear(lz_cache *cache) {
  lz_monitor_lock(&cache->monitor);
  while (cache->entries.count) lz_compiled_release(cache->entries.items[--cache->entries.count]);
  lz_monitor_unlock(&cache->monitor);
}

int lz_cache_count(lz_cache *cache) {
  lz_monitor_lock(&cache->monitor);
  const int count = cache->entries.count;
  lz_monitor_unlock(&cache->monitor);
  return count;
}

bool lz_cache_is_compiling(lz_cache *cache) { return cache->compiling > 0; }

static bool is_done(const void *compiled) { return ((const lz_compiled *)compiled)->is_done; }

lz_status lz_compiled_await(lz_compiled *compiled) {
  LZ_TRY(lz_monitor_await(&compiled->cache->monitor, is_done, compiled));
  return lz_status_copy(compiled->error);
}

lz_status lz_compiled_await_uninterrupted(lz_compiled *compiled) {
  if (compiled->is_done) return lz_status_copy(compiled->error);
  lz_monitor *monitor = &compiled->cache->monitor;
  lz_monitor_lock(monitor);
  while (!compiled->is_done) lz_monitor_wait(monitor);
  lz_monitor_unlock(monitor);
  return lz_status_copy(compiled->error);
}
