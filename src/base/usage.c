#include "base/usage.h"

#include <stdatomic.h>

#include "base/memory.h"

static struct usage {
  _Atomic int64_t created, freed;  // Of storages, ever.
  _Atomic int64_t created_before, freed_before;
  _Atomic int64_t buffers, peak, peak_reserved;
} usages[LZ_MAX_DEVICES];

static int64_t raise_to(_Atomic int64_t *peak, int64_t bytes) {
  int64_t known = *peak;
  while (known < bytes && !atomic_compare_exchange_weak(peak, &known, bytes)) continue;
  return lz_max64(known, bytes);
}

void lz_usage_add_storage(int device, int64_t bytes) {
  atomic_fetch_add_explicit(bytes < 0 ? &usages[device].freed : &usages[device].created,
                            bytes < 0 ? -bytes : bytes, memory_order_relaxed);
}

void lz_usage_add_buffers(int device, int64_t bytes) {
  raise_to(&usages[device].peak, atomic_fetch_add(&usages[device].buffers, bytes) + bytes);
}

void lz_usage_note_run(int device, int64_t scratch, int64_t kept) {
  struct usage *usage = &usages[device];
  raise_to(&usage->peak, usage->buffers + scratch);
  raise_to(&usage->peak_reserved, usage->buffers + kept);
}

lz_memory_stats lz_usage_read(int device, int64_t kept, int64_t pool) {
  struct usage *usage = &usages[device];
  const int64_t freed = usage->freed, created = usage->created, allocated = created - freed;
  const int64_t held = lz_max64(allocated, usage->buffers), reserved = lz_max64(held + kept, pool);
  const int64_t peak = raise_to(&usage->peak, held);
  return (lz_memory_stats){.allocated = allocated,
                           .peak_allocated = peak,
                           .total_allocated = created - usage->created_before,
                           .total_freed = freed - usage->freed_before,
                           .reserved = reserved,
                           .peak_reserved = raise_to(&usage->peak_reserved, lz_max64(reserved, peak))};
}

void lz_usage_reset_peaks(int device) {
  const int64_t buffers = usages[device].buffers;
  usages[device].peak = buffers;
  usages[device].peak_reserved = buffers;
}

void lz_usage_reset_totals(int device) {
  usages[device].created_before = usages[device].created;
  usages[device].freed_before = usages[device].freed;
}
