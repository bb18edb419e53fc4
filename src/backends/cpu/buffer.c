#include "backends/cpu/buffer.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backends/cpu/kernels/cpu.h"
#include "base/host.h"
#include "base/limits.h"

enum {
  SMALLEST_BLOCK = 128 << 10,
  HUGE_PAGE = 2 << 20,
  MOST_KEPT_BLOCKS = 1024,
  MOST_KEPT_BYTES = 256 << 20
};
enum { BLOCK_UNIT = 64 << 10 };  // A multiple of any system's page.
enum { UNCHECKED_BYTES = 64 << 20 };

// How long a block is kept that nothing uses, and an arena of which runs use less than a quarter.
static const int64_t IDLE_NS = 2000000000, OVERSIZED_NS = 20000000000;

static struct {
  pthread_mutex_t mutex;
  lz_buffer *blocks[MOST_KEPT_BLOCKS];  // The oldest first.
  int count;
  size_t bytes;  // Of those that are capped.
  _Atomic int64_t all_bytes;
  size_t unchecked_bytes;  // Mapped since the headroom was last asked for.
  size_t part_bytes;       // Of those that parts of a step have passed on.
  size_t slack, slack_used;
  bool has_reaper;
} kept = {PTHREAD_MUTEX_INITIALIZER};

// ---- Blocks ----

// Huge pages fault and miss the TLB far less, but only an aligned range can have them.
static char *map_aligned(size_t bytes) {
  const size_t slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
  char *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  const size_t before = slack ? -(uintptr_t)start % HUGE_PAGE : 0;
  if (before) munmap(start, before);
  if (slack) munmap(start + before + bytes, slack - before);
  return start + before;
}

static void unmap_block(lz_buffer *block) {
  if (block) munmap(block->data, block->capacity);
  free(block);
}

// Consumes `donor`, which may be NULL, and whose pages then need not be faulted in again.
static lz_buffer *map_block(size_t capacity, bool is_arena, lz_buffer *donor) {
  char *data = map_aligned(capacity);
  if (data && donor &&
      mremap(donor->data, donor->capacity, capacity, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED) {
    munmap(data, capacity);
    data = NULL;
  }
  if (!data) {
    unmap_block(donor);
    return NULL;
  }
  if (capacity >= HUGE_PAGE) (void)madvise(data, capacity, MADV_HUGEPAGE);
  lz_buffer *block = donor ? donor : lz_alloc(sizeof(lz_buffer));
  *block = (lz_buffer){.data = data, .capacity = capacity, .is_arena = is_arena};
  return block;
}

// ---- Those that are kept. All under the mutex. ----

// A step's own temporaries are needed again by the next, however large they are.
static bool is_capped(const lz_buffer *block) { return !block->is_arena && !block->is_of_part; }

static lz_buffer *take(int index) {
  lz_buffer *block = kept.blocks[index];
  memmove((void *)&kept.blocks[index], (void *)&kept.blocks[index + 1],
          (size_t)(--kept.count - index) * sizeof(lz_buffer *));
  kept.all_bytes -= (int64_t)block->capacity;
  if (is_capped(block)) kept.bytes -= block->capacity;
  if (block->is_of_part) kept.part_bytes -= block->capacity;
  return block;
}

// The nearest in size that is larger by at most a half, or any larger arena; or, if it `may_be_smaller`, the
// largest that is. Of equal ones the latest, whose memory is the likeliest to be in a cache.
static lz_buffer *take_nearest(size_t bytes, bool is_arena, bool may_be_smaller) {
  int best = -1;
  size_t best_distance = is_arena || may_be_smaller ? SIZE_MAX : bytes / 2;
  for (int i = kept.count - 1; i >= 0 && best_distance; i--) {
    const lz_buffer *block = kept.blocks[i];
    if (block->is_arena != is_arena || (block->capacity < bytes) != may_be_smaller) continue;
    const size_t distance = may_be_smaller ? bytes - block->capacity : block->capacity - bytes;
    if (distance >= best_distance) continue;
    best = i;
    best_distance = distance;
  }
  return best < 0 ? NULL : take(best);
}

// Frees the oldest of that kind.
static void displace(size_t bytes, bool is_arena) {
  size_t freed = 0;
  for (int i = 0; i < kept.count && freed < bytes;) {
    if (kept.blocks[i]->is_arena == is_arena) {
      freed += kept.blocks[i]->capacity;
      unmap_block(take(i));
    } else {
      i++;
    }
  }
}

static void drop_older_than(int64_t time_ns) {
  for (int i = kept.count - 1; i >= 0; i--) {
    if (kept.blocks[i]->released_ns < time_ns) unmap_block(take(i));
  }
}

// Lives only while there is something to free.
static void *reap(void *unused) {
  for (bool goes_on = true; goes_on;) {
    sleep(1);
    pthread_mutex_lock(&kept.mutex);
    drop_older_than(lz_now_ns() - IDLE_NS);
    goes_on = kept.has_reaper = kept.count > 0;
    if (!goes_on) kept.slack = kept.slack_used = 0;
    pthread_mutex_unlock(&kept.mutex);
  }
  lz_scratch_trim();
  return unused;
}

static void keep(lz_buffer *block) {
  if (kept.count == MOST_KEPT_BLOCKS) unmap_block(take(0));
  kept.blocks[kept.count++] = block;
  kept.all_bytes += (int64_t)block->capacity;
  if (is_capped(block)) kept.bytes += block->capacity;
  if (block->is_of_part) kept.part_bytes += block->capacity;
  if (kept.part_bytes / 2 > kept.slack) kept.slack = kept.part_bytes / 2;
  for (int i = 0; kept.bytes > MOST_KEPT_BYTES;) {
    if (is_capped(kept.blocks[i])) {
      unmap_block(take(i));
    } else {
      i++;
    }
  }
  if (kept.has_reaper) return;
  lz_status refusal = lz_thread_start("lazuli-reaper", LZ_SHALLOW_STACK, reap, NULL);
  kept.has_reaper = !refusal;
  lz_status_release(refusal);
}

// The system would promise more than it has, and end the process when that is touched.
static bool has_room(size_t bytes) {
  kept.unchecked_bytes += bytes;
  if (kept.unchecked_bytes < UNCHECKED_BYTES) return true;
  if ((int64_t)bytes > lz_memory_headroom()) return false;
  kept.unchecked_bytes = 0;
  return true;
}

// A new block displaces as much of what is kept. But the parts of a step need other sizes in turn, and would
// displace each other's for ever, so they get some slack.
static lz_buffer *grow(size_t capacity, bool is_arena) {
  if (!is_arena && kept.slack_used + capacity <= kept.slack && has_room(capacity)) {
    kept.slack_used += capacity;
    return map_block(capacity, is_arena, NULL);
  }
  lz_buffer *donor = take_nearest(capacity, is_arena, /*may_be_smaller=*/true);
  const size_t added = capacity - (donor ? donor->capacity : 0);
  displace(added, is_arena);
  if (has_room(added)) return map_block(capacity, is_arena, donor);
  unmap_block(donor);
  return NULL;
}

// ---- Buffers ----

int64_t lz_cpu_memory_kept(void) { return kept.all_bytes; }

void lz_cpu_memory_trim(void) {
  pthread_mutex_lock(&kept.mutex);
  drop_older_than(INT64_MAX);
  pthread_mutex_unlock(&kept.mutex);
  lz_scratch_trim();
}

static lz_buffer *try_create(size_t bytes, bool is_arena) {
  if (bytes < SMALLEST_BLOCK) {
    lz_buffer *buffer = malloc(sizeof(lz_buffer) + LZ_CACHE_LINE + bytes);
    if (buffer) *buffer = (lz_buffer){(char *)(buffer + 1) + -(uintptr_t)(buffer + 1) % LZ_CACHE_LINE};
    return buffer;
  }
  // An arena's last huge page would otherwise be split as it grows.
  const size_t unit = is_arena && bytes > HUGE_PAGE ? HUGE_PAGE : BLOCK_UNIT,
               capacity = (bytes + unit - 1) / unit * unit;
  pthread_mutex_lock(&kept.mutex);
  lz_buffer *block = take_nearest(capacity, is_arena, /*may_be_smaller=*/false);
  if (!block) block = grow(capacity, is_arena);
  pthread_mutex_unlock(&kept.mutex);
  if (block) lz_cpu_buffer_renew(block);
  if (block && bytes >= block->capacity / 4) block->needed_ns = 0;
  return block;
}

static lz_buffer *create(int64_t bytes, bool is_arena) {
  lz_buffer *buffer = try_create((size_t)bytes, is_arena);
  if (buffer) return buffer;
  lz_cpu_memory_trim();
  return try_create((size_t)bytes, is_arena);
}

lz_buffer *lz_cpu_buffer_create(int64_t bytes) { return create(bytes, /*is_arena=*/false); }

lz_buffer *lz_cpu_arena_create(int64_t bytes) { return create(bytes, /*is_arena=*/true); }

bool lz_cpu_buffer_grow(lz_buffer *block, int64_t bytes) {
  if ((size_t)bytes <= block->capacity) return true;
  // What has grown once will again.
  const size_t capacity = (size_t)lz_round_up(bytes + bytes / 16, BLOCK_UNIT);
  pthread_mutex_lock(&kept.mutex);
  char *data = has_room(capacity - block->capacity) ? map_aligned(capacity) : NULL;
  pthread_mutex_unlock(&kept.mutex);
  if (!data) return false;
  if (mremap(block->data, block->capacity, capacity, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED) {
    munmap(data, capacity);
    return false;
  }
  if (capacity >= HUGE_PAGE) (void)madvise(data, capacity, MADV_HUGEPAGE);
  block->data = data;
  block->capacity = capacity;
  return true;
}

void lz_cpu_buffer_renew(lz_buffer *buffer) {
  buffer->is_shared = buffer->is_of_part = false;
  buffer->bounds = LZ_BOUNDS_UNKNOWN;
}

void lz_cpu_buffer_release(lz_buffer *buffer) {
  if (!buffer || !buffer->capacity) {
    free(buffer);
    return;
  }
  buffer->released_ns = lz_now_ns();
  if (!buffer->needed_ns) buffer->needed_ns = buffer->released_ns;
  if (buffer->released_ns - buffer->needed_ns > OVERSIZED_NS) {
    unmap_block(buffer);
    return;
  }
  pthread_mutex_lock(&kept.mutex);
  keep(buffer);
  pthread_mutex_unlock(&kept.mutex);
}

// ---- The backend's view of them ----

static lz_status allocate(lz_backend *self, const lz_type *type, lz_buffer **out_buffer) {
  (void)self;
  *out_buffer = lz_cpu_buffer_create(lz_type_bytes(type));
  return *out_buffer ? NULL : lz_out_of_memory(lz_type_bytes(type));
}

static void *overwrite(lz_backend *self, lz_buffer *buffer) {
  (void)self;
  if (buffer->is_shared) return NULL;
  lz_cpu_buffer_renew(buffer);
  return buffer->data;
}

static lz_status upload(lz_backend *self, int device, const lz_type *type, const void *data,
                        lz_buffer **out_buffer) {
  (void)device;
  lz_status status = allocate(self, type, out_buffer);
  if (*out_buffer && type->count) memcpy((*out_buffer)->data, data, (size_t)lz_type_bytes(type));
  return status;
}

static lz_status view(lz_backend *self, int device, const lz_type *type, const void *address,
                      lz_buffer **out_buffer) {
  (void)self, (void)device, (void)type;
  *out_buffer = lz_alloc(sizeof(lz_buffer));
  (*out_buffer)->data = (char *)address;
  (*out_buffer)->is_shared = true;
  return NULL;
}

static const void *host_data(lz_backend *self, lz_buffer *buffer) {
  (void)self;
  return buffer->data;
}

static lz_status address(lz_backend *self, lz_buffer *buffer, const void **out_address) {
  buffer->is_shared = true;
  *out_address = host_data(self, buffer);
  return NULL;
}

static lz_status download(lz_backend *self, lz_buffer *buffer, const lz_type *type, void *out_data) {
  memcpy(out_data, host_data(self, buffer), (size_t)lz_type_bytes(type));
  return NULL;
}

static void release(lz_backend *self, lz_buffer *buffer) {
  (void)self;
  lz_cpu_buffer_release(buffer);
}

const lz_buffer_functions lz_cpu_buffers = {.upload = upload,
                                            .view = view,
                                            .address = address,
                                            .host_data = host_data,
                                            .download = download,
                                            .allocate = allocate,
                                            .overwrite = overwrite,
                                            .kept_bytes = lz_cpu_memory_kept,
                                            .release = release};
