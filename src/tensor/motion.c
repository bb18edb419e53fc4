#include "tensor/motion.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"

// A full table starts afresh, after which each moving slice compiles once more.
enum { kFirstCapacity = 64, kMostCapacity = 1 << 16 };

uint64_t lz_motion_kind(uint64_t seed, const lz_tensor *tensor, int64_t storage_bytes) {
  uint64_t kind = lz_hash64_add(lz_hash64_add(seed, (uint64_t)storage_bytes), tensor->dtype);
  for (int i = 0; i < tensor->rank; i++) kind = lz_hash64_add(kind, (uint64_t)tensor->strides[i]);
  return kind;
}

// The key's site, or the free slot where it belongs.
static lz_slice_site *slot_for(const lz_motion *motion, uint64_t key) {
  uint64_t mask = (uint64_t)motion->capacity - 1, at = key >> 32 & mask;
  while (motion->sites[at].key && motion->sites[at].key != key) at = (at + 1) & mask;
  return &motion->sites[at];
}

static void make_room(lz_motion *motion) {
  if (2 * (motion->count + 2) <= motion->capacity) return;
  lz_slice_site *old = motion->sites;
  int kept = motion->capacity < kMostCapacity ? motion->capacity : 0;
  motion->capacity = kept ? 2 * kept : kFirstCapacity;
  motion->sites = lz_alloc((size_t)motion->capacity * sizeof(lz_slice_site));
  if (!kept) motion->count = 0;
  for (int i = 0; i < kept; i++) {
    if (old[i].key) *slot_for(motion, old[i].key) = old[i];
  }
  free(old);
}

static lz_slice_site *find_or_add(lz_motion *motion, uint64_t kind, int ordinal) {
  uint64_t key = lz_hash64_add(kind, (uint64_t)ordinal) | 1;
  lz_slice_site *site = slot_for(motion, key);
  if (site->key) return site;
  site->key = key;
  site->ordinal = ordinal;
  motion->count++;
  return site;
}

lz_slice_site *lz_motion_visit(lz_motion *motion, uint64_t kind) {
  make_room(motion);
  kind = lz_hash64_add(kind, (uintptr_t)motion->caller);
  lz_slice_site *first = find_or_add(motion, kind, 0);
  if (first->step != motion->step) first->visit_count = 0;
  first->step = motion->step;
  return find_or_add(motion, kind, first->visit_count++);
}

lz_slice_site *lz_motion_find(const lz_motion *motion, uint64_t key) {
  lz_slice_site *site = motion->capacity ? slot_for(motion, key) : NULL;
  return site && site->key ? site : NULL;
}

void lz_motion_forget(lz_motion *motion) {
  free(motion->sites);
  motion->sites = NULL;
  motion->count = motion->capacity = 0;
}

bool lz_slice_site_slides(lz_slice_site *site, int64_t offset) {
  if (site->variants == 0) site->first_offset = offset;
  if (site->variants < 2) site->variants = offset == site->first_offset ? 1 : 2;
  return site->variants == 2;
}

lz_axes lz_slice_site_resizes(lz_slice_site *site, const lz_shape *sizes) {
  if (site->variants == 0) {
    site->first_sizes = *sizes;
    site->variants = 1;
  }
  uint64_t hash = 0;
  lz_axes changed = 0;
  for (int i = 0; i < sizes->rank; i++) {
    hash = lz_hash64_add(hash, (uint64_t)sizes->dims[i]);
    if (sizes->dims[i] != site->first_sizes.dims[i]) changed |= lz_axis(i);
  }
  site->resized |= changed;
  site->largest_count = lz_max64(site->largest_count, lz_shape_count(*sizes));
  if (changed && site->variants == 1) site->second_sizes_hash = hash;
  if (changed && site->variants < 3) site->variants = hash == site->second_sizes_hash ? 2 : 3;
  return site->variants == 3 ? site->resized : 0;
}
