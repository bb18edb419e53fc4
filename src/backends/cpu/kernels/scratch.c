// Scratch blocks, kept between kernels. There are never more than were once in use together, and each grows
// to the largest request that it has served.
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "backends/cpu/kernels/cpu.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

enum { HUGE_PAGE = 2 << 20 };

typedef struct block {
  struct block *next;
  size_t capacity;  // In bytes.
  _Alignas(LZ_CACHE_LINE) float data[];
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *idle;  // Smallest first.

// The smallest idle block that is large enough, or else the largest.
static block *take_idle(size_t bytes) {
  pthread_mutex_lock(&lock);
  block **link = &idle;
  while (*link && (*link)->capacity < bytes && (*link)->next) link = &(*link)->next;
  block *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&lock);
  return found;
}

static block *create_block(size_t bytes) {
  // Huge pages spare the TLB, and spread a packed matrix evenly over the cache's sets.
  const size_t alignment = bytes >= HUGE_PAGE / 8 ? HUGE_PAGE : LZ_CACHE_LINE;
  const size_t size = (sizeof(block) + bytes + alignment - 1) / alignment * alignment;
  block *created = aligned_alloc(alignment, size);
  if (!created) return NULL;
#ifdef MADV_HUGEPAGE
  if (alignment == HUGE_PAGE) (void)madvise(created, size, MADV_HUGEPAGE);
#endif
  created->capacity = size - sizeof(block);
  return created;
}

float *lz_scratch_acquire(int64_t floats) {
  if (floats < 0 || floats > INT64_MAX / 8) return NULL;
  const size_t bytes = lz_float_bytes(floats);
  block *found = take_idle(bytes);
  if (!found || found->capacity < bytes) {
    free(found);
    found = create_block(bytes);
    if (!found) return NULL;
  }
  ASAN_POISON_MEMORY_REGION(found->data, found->capacity);
  ASAN_UNPOISON_MEMORY_REGION(found->data, bytes);
  return found->data;
}

static block *block_of(float *scratch) { return (block *)((char *)scratch - offsetof(block, data)); }

int64_t lz_scratch_spread(float *scratch, int64_t parts, int64_t floats) {
  const size_t capacity = block_of(scratch)->capacity;
  const int64_t distance = (int64_t)(capacity / sizeof(float)) / parts / LZ_MAX_LANES * LZ_MAX_LANES;
  ASAN_POISON_MEMORY_REGION(scratch, capacity);
  for (int64_t i = 0; i < parts; i++)
    ASAN_UNPOISON_MEMORY_REGION(scratch + i * distance, lz_float_bytes(lz_round_up(floats, LZ_MAX_LANES)));
  return distance;
}

void lz_scratch_trim(void) {
  for (block *unused; (unused = take_idle(0));) free(unused);
}

void lz_scratch_release(float *scratch) {
  if (!scratch) return;
  block *released = block_of(scratch);
  pthread_mutex_lock(&lock);
  block **link = &idle;
  while (*link && (*link)->capacity < released->capacity) link = &(*link)->next;
  released->next = *link;
  *link = released;
  pthread_mutex_unlock(&lock);
}
