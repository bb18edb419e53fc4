#include "runtime/grouping.h"

#include <stdatomic.h>

#include "base/hash.h"

static atomic_bool is_eager;
static _Thread_local lz_grouping thread_grouping;
static _Thread_local uint64_t thread_digest;

bool lz_runtime_set_eager(bool is_on) { return atomic_exchange(&is_eager, is_on); }

bool lz_thread_is_eager(void) { return is_eager && thread_grouping == LZ_UNGROUPED; }

lz_grouping lz_thread_grouping(void) { return thread_grouping; }

void lz_thread_set_grouping(lz_grouping grouping) { thread_grouping = grouping; }

void lz_thread_add_op(uint64_t signature) { thread_digest = lz_hash64_add(thread_digest, signature); }

uint64_t lz_thread_swap_digest(uint64_t digest) {
  uint64_t before = thread_digest;
  thread_digest = digest;
  return before;
}
