// Eager mode, and the blocks in which a thread keeps its operators in one step.
#include "runtime/device.h"

static atomic_bool is_eager;

bool lz_runtime_set_eager(bool is_on) { return atomic_exchange(&is_eager, is_on); }

bool lz_thread_is_eager(void) { return is_eager && lz_this_thread.grouping == LZ_UNGROUPED; }

lz_grouping lz_thread_grouping(void) { return lz_this_thread.grouping; }

void lz_thread_set_grouping(lz_grouping grouping) { lz_this_thread.grouping = grouping; }

uint64_t lz_thread_swap_digest(uint64_t digest) {
  uint64_t before = lz_this_thread.digest;
  lz_this_thread.digest = digest;
  return before;
}
