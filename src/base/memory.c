#include "base/memory.h"

#include <stdlib.h>

#include "base/status.h"

enum { kBlockBytes = 32 << 10 };

struct lz_arena_block {
  struct lz_arena_block *next;
  size_t bytes;
  char data[];
};

void *lz_alloc(size_t bytes) {
  void *memory = calloc(1, bytes ? bytes : 1);
  LZ_INVARIANT(memory != NULL);
  return memory;
}

void *lz_grow(void *items, int *capacity, int needed, size_t item_bytes) {
  *capacity = (int)lz_max64(needed, 2 * (int64_t)*capacity);
  void *grown = realloc(items, (size_t)*capacity * item_bytes);
  LZ_INVARIANT(grown != NULL);
  return grown;
}

void lz_arena_add_block(lz_arena *arena, size_t bytes) {
  struct lz_arena_block **link = arena->current ? &arena->current->next : &arena->first;
  if (!*link || (*link)->bytes < bytes) {
    size_t size = bytes > kBlockBytes ? bytes : kBlockBytes;
    struct lz_arena_block *block = malloc(sizeof(*block) + size);
    LZ_INVARIANT(block != NULL);
    block->bytes = size;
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
  while (arena->first) {
    struct lz_arena_block *block = arena->first;
    arena->first = block->next;
    free(block);
  }
  lz_arena_reset(arena);
}
