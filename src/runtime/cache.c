#include "runtime/cache.h"

#include <stdlib.h>

#include "backends/xla/compile.h"
#include "backends/xla/pjrt/identity.h"

// An executable holds machine code and mappings, so the least recently used one makes room.
enum { kMostEntries = 256 };

struct lz_cache {
  lz_compiler compiler;
  lz_monitor monitor;
  LZ_LIST(lz_compiled *) entries;
  int64_t clock;
  atomic_int compiling;
};

lz_cache *lz_cache_create(lz_client *client, lz_target target) {
  lz_cache *cache = lz_alloc(sizeof(lz_cache));
  cache->compiler = (lz_compiler){client, target, lz_client_identity(client)};
  lz_monitor_init(&cache->monitor);
  return cache;
}

void lz_compiled_release(lz_compiled *compiled) {
  if (!compiled || atomic_fetch_sub(&compiled->references, 1) > 1) return;
  lz_executable_release(compiled->cache->compiler.client, compiled->executable);
  lz_explanation_release(compiled->explanation);
  lz_program_release(compiled->program);
  lz_status_release(compiled->error);
  free(compiled->shardings);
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

static void *compile(void *context) {
  lz_compiled *compiled = context;
  lz_cache *cache = compiled->cache;
  bool was_on_disk = false;
  compiled->error = lz_compile(&cache->compiler, compiled->program, &compiled->executable, &was_on_disk);
  if (!compiled->error && compiled->program->assignment.is_partitioned) {
    int count = compiled->program->outputs.count;
    compiled->shardings = lz_alloc((size_t)count * sizeof(lz_sharding *));
    compiled->error =
        lz_executable_shardings(cache->compiler.client, compiled->executable, count, compiled->shardings);
  }
  lz_explanation_finish(compiled->explanation, was_on_disk);

  lz_monitor_lock(&cache->monitor);
  compiled->is_done = true;
  if (compiled->error) remove_entry(cache, compiled);
  lz_monitor_notify(&cache->monitor);
  lz_monitor_unlock(&cache->monitor);
  lz_compiled_release(
      compiled);  // NOLINT(clang-analyzer-unix.Malloc): this thread has a reference of its own.
  cache->compiling--;
  return NULL;
}

static lz_status add_entry(lz_cache *cache, const lz_plan *plan, lz_history *history,
                           lz_compiled **out_compiled) {
  lz_program *program = NULL;
  LZ_TRY(lz_plan_to_program(plan, &program));
  lz_compiled *compiled = lz_alloc(sizeof(lz_compiled));
  // One reference is the cache's and one the thread's.
  *compiled = (lz_compiled){2, cache, plan->hash, lz_plan_skeleton_hash(plan), program};
  compiled->explanation = lz_explanation_create(plan, program, history);
  cache->compiling++;
  lz_status status = lz_thread_start("lazuli-compile", compile, compiled);
  if (status) {
    cache->compiling--;
    compiled->references = 1;
    lz_compiled_release(compiled);
    return status;
  }
  if (cache->entries.count == kMostEntries) {
    const lz_compiled *oldest = cache->entries.items[0];
    for (int i = 1; i < cache->entries.count; i++) {
      if (cache->entries.items[i]->last_use < oldest->last_use) oldest = cache->entries.items[i];
    }
    remove_entry(cache, oldest);
  }
  *out_compiled = LZ_PUSH(cache->entries, compiled);
  return NULL;
}

lz_status lz_cache_get(lz_cache *cache, const lz_plan *plan, lz_history *history,
                       lz_compiled **out_compiled) {
  lz_monitor_lock(&cache->monitor);
  lz_compiled *found = NULL;
  for (int i = 0; i < cache->entries.count && !found; i++) {
    if (lz_hash128_equal(cache->entries.items[i]->hash, plan->hash)) found = cache->entries.items[i];
  }
  lz_status status = found ? NULL : add_entry(cache, plan, history, &found);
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

bool lz_cache_is_compiling(lz_cache *cache) { return cache->compiling > 0; }

static bool is_done(const void *compiled) { return ((const lz_compiled *)compiled)->is_done; }

lz_status lz_compiled_await(lz_compiled *compiled) {
  LZ_TRY(lz_monitor_await(&compiled->cache->monitor, is_done, compiled));
  return lz_status_copy(compiled->error);
}

lz_status lz_compiled_await_uninterrupted(lz_compiled *compiled) {
  lz_monitor *monitor = &compiled->cache->monitor;
  lz_monitor_lock(monitor);
  while (!compiled->is_done) lz_monitor_wait(monitor);
  lz_monitor_unlock(monitor);
  return lz_status_copy(compiled->error);
}
