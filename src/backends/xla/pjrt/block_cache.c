#include "backends/xla/pjrt/block_cache.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#include "backends/xla/pjrt/imports.h"
#include "base/memory.h"

enum { kAlignment = 64, kSmallestBytes = 32 << 10, kRunsKept = 16, kMostBlocks = 4096 };

typedef struct block {
  void *memory;
  size_t bytes;
  int64_t freed_at_run;
} block;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static LZ_LIST(block) idle;
static int64_t run;

static void *remove_block(int index) {
  void *memory = idle.items[index].memory;
  idle.items[index] = idle.items[--idle.count];
  return memory;
}

static void free_older_than(int64_t oldest_run) {
  for (int i = idle.count - 1; i >= 0; i--) {
    if (idle.items[i].freed_at_run < oldest_run) free(remove_block(i));
  }
}

// The smallest block of at least `least` bytes and at most `most`, or NULL.
static void *take(size_t least, size_t most) {
  int best = -1;
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < idle.count; i++) {
    size_t bytes = idle.items[i].bytes;
    if (bytes >= least && bytes <= most && (best < 0 || bytes < idle.items[best].bytes)) best = i;
  }
  void *memory = best < 0 ? NULL : remove_block(best);
  pthread_mutex_unlock(&mutex);
  return memory;
}

static int cached_memalign(void **out_memory, size_t alignment, size_t bytes) {
  if (bytes < kSmallestBytes || alignment > kAlignment) return posix_memalign(out_memory, alignment, bytes);
  *out_memory = take(bytes, bytes + bytes / 2);
  if (*out_memory) return 0;
  // The new block can stand in for a slightly smaller one, so growing shapes do not pile blocks up.
  free(take(bytes - bytes / 3, bytes));
  if (posix_memalign(out_memory, kAlignment, bytes) == 0) return 0;
  pthread_mutex_lock(&mutex);
  free_older_than(INT64_MAX);
  pthread_mutex_unlock(&mutex);
  return posix_memalign(out_memory, kAlignment, bytes);
}

static void cached_free(void *memory) {
  size_t bytes = (uintptr_t)memory % kAlignment == 0 ? malloc_usable_size(memory) : 0;
  if (bytes >= kSmallestBytes) {
    pthread_mutex_lock(&mutex);
    if (idle.count < kMostBlocks) {
      LZ_PUSH(idle, (block){memory, bytes, run});
      memory = NULL;
    }
    pthread_mutex_unlock(&mutex);
  }
  free(memory);
}

void lz_block_cache_install(void *library) {
  if (lz_redirect_import(library, "posix_memalign", (void *)cached_memalign)) {
    lz_redirect_import(library, "free", (void *)cached_free);
  }
}

void lz_block_cache_age(void) {
  pthread_mutex_lock(&mutex);
  free_older_than(++run - kRunsKept);
  pthread_mutex_unlock(&mutex);
}
