// Eager mode, and the blocks in which a thread keeps its operators in one step.
#include "api/runtime.h"
#include "base/settings.h"

enum { kUnsettled = -1 };
static const char kEagerSetting[] = "XLA_USE_EAGER_DEBUG_MODE";
static atomic_int eagerness = kUnsettled;

static bool is_eager(int state) { return state == kUnsettled ? lz_setting_is_on(kEagerSetting) : state; }

lz_status lz_eager_read_environment(void) {
  bool is_on = false;
  LZ_TRY(lz_setting_flag(kEagerSetting, false, &is_on));
  atomic_compare_exchange_strong(&eagerness, &(int){kUnsettled}, is_on);
  return NULL;
}

bool lz_runtime_set_eager(bool is_on) { return is_eager(atomic_exchange(&eagerness, is_on)); }

bool lz_thread_is_eager(void) { return is_eager(eagerness) && lz_this_thread.grouping == LZ_UNGROUPED; }

lz_grouping lz_thread_grouping(void) { return lz_this_thread.grouping; }

void lz_thread_set_grouping(lz_grouping grouping) { lz_this_thread.grouping = grouping; }

uint64_t lz_thread_swap_digest(uint64_t digest) {
  uint64_t before = lz_this_thread.digest;
  lz_this_thread.digest = digest;
  return before;
}
