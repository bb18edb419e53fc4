#include "base/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"

enum { kBlockBytes = 32 << 10, kSmallBytes = 1024 };

struct lz_arena_block {
  struct lz_arena_block *next;
  size_t bytes;
  char data[];
};

// Each new shape builds and drops several graphs, whose blocks would otherwise be faulted in again and again.
enum { kMostSpareBlocks = 512 };
static struct {
  pthread_mutex_t mutex;
  struct lz_arena_block *first;
  int count;
} spare = {PTHREAD_MUTEX_INITIALIZER};

void *lz_alloc(size_t bytes) {
  // glibc's calloc passes over the thread's cache of small blocks.
  const bool is_small = bytes <= kSmallBytes;
  void *memory = is_small ? malloc(bytes ? bytes : 1) : calloc(1, bytes);
  LZ_INVARIANT(memory != NULL);
  if (is_small) explicit_bzero(memory, bytes);  // With memset, the compiler would make a calloc of it again.
  return memory;
}

void *lz_grow(void *items, int *capacity, int needed, size_t item_bytes) {
  *capacity = (int)lz_max64(needed, 2 * (int64_t)*capacity);
  void *grown = realloc(items, (size_t)*capacity * item_bytes);
  LZ_INVARIANT(grown != NULL);
  return grown;
}

static struct lz_arena_block *new_block(size_t bytes) {
  pthread_mutex_lock(&spare.mutex);
  struct lz_arena_block *block = bytes <= kBlockBytes ? spare.first : NULL;
  if (block) spare.first = block->next;
  spare.count -= block != NULL;
  pthread_mutex_unlock(&spare.mutex);
  if (block) return block;
  size_t size = bytes > kBlockBytes ? bytes : kBlockBytes;
  block = malloc(sizeof(*block) + size);
  LZ_INVARIANT(block != NULL);
  block->bytes = size;
  return block;
}

void lz_arena_add_block(lz_arena *arena, size_t bytes) {
  struct lz_arena_block **link = arena->current ? &arena->current->next : &arena->first;
  if (!*link || (*link)->bytes < bytes) {
    struct lz_arena_block *block = new_block(bytes);
    block->next = *link;
    *link = block;
  }
  arena->current = *link;
  arena->next = arena->current->data;
  arena->left = arena->current->bytes;
}

int64_t lz_arena_bytes(const lz_arena *arena) {
  size_t bytes = 0;
  for (const struct lz_arena_block *block = arena->first; block; block = block->next) bytes += block->bytes;
  return (int64_t)bytes;
}

void lz_arena_reset(lz_arena *arena) { *arena = (lz_arena){.first = arena->first}; }

void lz_arena_release(lz_arena *arena) {
  pthread_mutex_lock(&spare.mutex);
  while (arena->first) {
    struct lz_arena_block *block = arena->first;
    arena->first = block->next;
    if (block->bytes == kBlockBytes && spare.count < kMostSpareBlocks) {
      block->next = spare.first;
      spare.first = block;
      spare.count++;
    } else {
      free(block);
    }
  }
  pthread_mutex_unlock(&spare.mutex);
  lz_arena_reset(arena);
}
