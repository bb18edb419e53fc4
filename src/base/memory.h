// Memory for bookkeeping. It is small, and running out of it is fatal. Tensor data never comes from here.
#ifndef LZ_BASE_MEMORY_H_
#define LZ_BASE_MEMORY_H_

#include <stddef.h>
#include <stdint.h>

// Zeroed. Pair with free().
__attribute__((returns_nonnull)) void *lz_alloc(size_t bytes);
__attribute__((returns_nonnull)) void *lz_grow(void *items, int *capacity, int needed, size_t item_bytes);

// A growing array. Zero is empty; free(list.items) ends it.
#define LZ_LIST(type) \
  struct { \
    type *items; \
    int count, capacity; \
  }

#define LZ_RESERVE(list, needed) \
  ((needed) > (list).capacity \
       ? (void)((list).items = lz_grow((list).items, &(list).capacity, (needed), sizeof(*(list).items))) \
       : (void)0)

#define LZ_PUSH(list, ...) (LZ_RESERVE(list, (list).count + 1), (list).items[(list).count++] = (__VA_ARGS__))

// Hands out memory that is freed all at once. Zero is an empty arena. One thread at a time.
typedef struct lz_arena {
  struct lz_arena_block *first, *current;
  char *next;
  size_t left;
} lz_arena;

void lz_arena_add_block(lz_arena *arena, size_t bytes);

// Aligned to 8 bytes, not zeroed, and never moved.
static inline void *lz_arena_alloc(lz_arena *arena, size_t bytes) {
  bytes = (bytes + 7) & ~(size_t)7;
  if (bytes >= arena->left) lz_arena_add_block(arena, bytes);
  void *memory = arena->next;
  arena->next += bytes;
  arena->left -= bytes;
  return memory;
}

// Of all its blocks.
int64_t lz_arena_bytes(const lz_arena *arena);
// Forgets the contents but keeps the blocks, so that filling it again does not allocate.
void lz_arena_reset(lz_arena *arena);
void lz_arena_release(lz_arena *arena);

static inline int64_t lz_min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t lz_max64(int64_t a, int64_t b) { return a > b ? a : b; }

#endif  // LZ_BASE_MEMORY_H_
