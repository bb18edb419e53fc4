// The executor's memory. Thread-safe.
//
// The C library gives large blocks back to the system, and then each page would fault again in every step. So
// they are kept for the next request, but never so many that the process is larger than it has had to be, and
// not for long.
#ifndef LZ_BACKENDS_CPU_BUFFER_H_
#define LZ_BACKENDS_CPU_BUFFER_H_

#include "base/limits.h"
#include "ir/backend.h"

typedef enum { LZ_BOUNDS_UNKNOWN, LZ_BOUNDED, LZ_MAYBE_UNBOUNDED } lz_known_bounds;

struct lz_buffer {
  char *data;  // On a cache line boundary, unless it is a view of someone else's.
  // For a block from the system:
  size_t capacity;
  bool is_arena;
  bool is_of_part;  // It is a result of a part of a step, and so most likely a temporary of the whole.
  int64_t released_ns, needed_ns;  // When it was last used, and last at least a quarter of it.

  bool is_shared;  // Another library has its address, and so may write it.
  // Of its contents, read as that dtype (bounds.h).
  lz_known_bounds bounds;
  lz_dtype bounded_as;
};

// Uninitialized, or NULL.
lz_buffer *lz_cpu_buffer_create(int64_t bytes);
// The same for a run's temporaries, which any larger block serves too.
lz_buffer *lz_cpu_arena_create(int64_t bytes);
// Makes a block from the system hold so many bytes. Its contents stay, also on failure, but may move.
bool lz_cpu_buffer_grow(lz_buffer *block, int64_t bytes);
// Forgets what was known of its contents, before it gets new ones.
void lz_cpu_buffer_renew(lz_buffer *buffer);
// Accepts NULL.
void lz_cpu_buffer_release(lz_buffer *buffer);
// The bytes of the blocks that are kept.
int64_t lz_cpu_memory_kept(void);
// Frees all that is kept, the kernels' scratch too.
void lz_cpu_memory_trim(void);

extern const lz_buffer_functions lz_cpu_buffers;

#endif  // LZ_BACKENDS_CPU_BUFFER_H_
