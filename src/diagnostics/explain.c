#include "diagnostics/explain.h"

#include <stdlib.h>

#include "base/debug.h"
#include "base/host.h"
#include "base/names.h"
#include "base/sites.h"
#include "base/trace.h"
#include "diagnostics/change.h"
#include "diagnostics/storm.h"

struct lz_explanation {
  atomic_int references;  // Its program's, and its thread's until it is told.
  lz_explanation *next_untold;
  int number, nearest_number;  // Programs count from 1; 0 is none.
  int call_count;
  uint64_t family;
  lz_change change;
  int64_t start_ns;
  _Atomic int64_t end_ns;
  atomic_bool was_on_disk;
  _Atomic int64_t last_run;

  // Until it is released:
  lz_outline outline;
  const char *_Atomic work;  // Interned; estimated at the first run that is traced.
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // For the next, and for storms.
static LZ_LIST(lz_explanation *) live;
static atomic_int program_count;
static _Atomic int64_t run_count;
static _Thread_local lz_explanation *untold;

// Of equally near programs, the one that ran last.
static const lz_explanation *find_nearest(const lz_outline *outline) {
  const lz_explanation *nearest = NULL;
  int64_t best = 0;
  for (int i = 0; i < live.count; i++) {
    const lz_explanation *other = live.items[i];
    int64_t nearness = lz_outline_nearness(outline, &other->outline);
    if (nearness > best || (nearest && nearness == best && other->last_run > nearest->last_run)) {
      nearest = other;
      best = nearness;
    }
  }
  return nearest;
}

static lz_explanation *explain(const lz_plan *plan, lz_history *history, bool compile_is_slow) {
  lz_explanation *self = lz_alloc(sizeof(lz_explanation));
  self->references = 1 + compile_is_slow;
  self->start_ns = lz_now_ns();
  self->last_run = run_count;
  lz_outline_init(&self->outline, plan, history);
  self->call_count = self->outline.calls.count;
  self->family = lz_storm_family(&self->outline);
  history->false_alarms = history->new_call_count = 0;
  self->number = ++program_count;
  if (!compile_is_slow) return self;

  pthread_mutex_lock(&mutex);
  const lz_explanation *nearest = find_nearest(&self->outline);
  self->nearest_number = nearest ? nearest->number : 0;
  self->change = lz_outline_compare(&self->outline, nearest ? &nearest->outline : NULL);
  lz_change_add_sizing(&self->change, &self->outline, plan);
  LZ_PUSH(live, self);
  pthread_mutex_unlock(&mutex);

  lz_explanation **last = &untold;
  while (*last) last = &(*last)->next_untold;
  *last = self;
  return self;
}

static void drop_reference(lz_explanation *self) {
  if (atomic_fetch_sub(&self->references, 1) > 1) return;
  free(self->change.what.items);
  free(self);
}

static void release(lz_explanation *explanation) {
  if (!explanation) return;
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < live.count; i++) {
    if (live.items[i] == explanation) live.items[i] = live.items[--live.count];
  }
  pthread_mutex_unlock(&mutex);
  lz_outline_release(&explanation->outline);
  drop_reference(explanation);
}

static void prepared(lz_explanation *explanation, bool was_on_disk) {
  explanation->was_on_disk = was_on_disk;
  explanation->end_ns = lz_now_ns();
}

static void ran(lz_explanation *explanation, int device, int64_t start_ns) {
  explanation->last_run = ++run_count;
  if (!lz_trace_is_on()) return;
  int64_t end_ns = lz_now_ns();
  if (!explanation->work) {
    lz_text work = {0};
    lz_outline_estimate_work(&explanation->outline, &work);
    explanation->work = lz_name_intern(work.items);
    free(work.items);
  }
  lz_trace_add((lz_trace_event){LZ_TRACE_EXECUTE, device, .detail = explanation->work, start_ns, end_ns,
                                explanation->number});
}

// ---- Telling ----

static void add_summary(lz_text *text, const lz_explanation *self) {
  if (self->nearest_number) {
    lz_text_add(text, "Unlike in program %d, ", self->nearest_number);
  } else {
    lz_text_add(text, self->number == 1 ? "The first program: " : "No earlier program is like it: ");
  }
  lz_text_add(text, "%s.", self->change.what.items);
}

static bool is_storm(const lz_explanation *self, const char *line) {
  if (self->was_on_disk || !self->change.info.is_unbounded) return false;
  pthread_mutex_lock(&mutex);
  bool is_due = lz_storm_add(self->family, line, run_count);
  pthread_mutex_unlock(&mutex);
  return is_due;
}

static void warn_of_storm(const char *line, const char *summary, const char *advice) {
  lz_text text = {0};
  lz_text_add(
      &text,
      "Steps keep compiling: %d times so far because of %s. %s %s PT_XLA_DEBUG=1 explains each compile.",
      LZ_STORM_COMPILES, lz_line_or_unknown(line), summary, advice);
  lz_host_warn(text.items);
  free(text.items);
}

const char *lz_cut_cause_name(lz_cut_cause cause) {
  static const char *const kCauses[] = {[LZ_CUT_MARKER] = "a marker or an optimizer",
                                        [LZ_CUT_READ] = "a read",
                                        [LZ_CUT_CAP] = "a cap on its size",
                                        [LZ_CUT_COLLECTIVE] = "a collective",
                                        [LZ_CUT_WAIT] = "a marker or an optimizer",
                                        [LZ_CUT_EARLY] = "an early launch",
                                        [LZ_CUT_EAGER] = "eager mode",
                                        [LZ_CUT_TURN] = "a turn of a loop"};
  return kCauses[cause];
}

static void tell(const lz_explanation *self, lz_cut_cause cause, const char *cut_line) {
  const lz_change_info *info = &self->change.info;
  const char *line = *self->change.line ? self->change.line : cut_line;
  int64_t end_ns = self->end_ns ? self->end_ns : lz_now_ns();
  lz_text summary = {0}, detail = {0};
  add_summary(&summary, self);
  lz_text_add(&detail, "%s\n%s", summary.items, info->advice);

  lz_site_add(self->was_on_disk ? LZ_SITE_LOAD : LZ_SITE_COMPILE, info->name, line, end_ns - self->start_ns,
              detail.items);
  if (lz_trace_is_on()) {
    lz_trace_add((lz_trace_event){self->was_on_disk ? LZ_TRACE_LOAD : LZ_TRACE_COMPILE, .name = info->name,
                                  line, lz_name_intern(detail.items), self->start_ns, end_ns, self->number});
  }
  if (lz_debug_is_on()) {
    lz_debug_print(
        "lazuli: %s program %d (%d operator%s, %.2f s): %s\n  what:  %s\n  where: %s\n"
        "  ended: by %s, at %s\n  to do: %s\n",
        self->was_on_disk ? "loaded"
        : self->end_ns    ? "compiled"
                          : "still compiling",
        self->number, self->call_count, self->call_count == 1 ? "" : "s",
        (double)(end_ns - self->start_ns) * 1e-9, info->name, summary.items, lz_line_or_unknown(line),
        lz_cut_cause_name(cause), lz_line_or_unknown(cut_line), info->advice);
  } else if (is_storm(self, line)) {
    warn_of_storm(line, summary.items, info->advice);
  }
  free(summary.items);
  free(detail.items);
}

static void tell_untold(lz_cut_cause cause) {
  if (!untold) return;
  // Taken first, since the host's callbacks may end steps of their own.
  lz_explanation *next = untold;
  untold = NULL;
  const char *cut_line = lz_host_user_line();
  while (next) {
    lz_explanation *self = next;
    next = self->next_untold;
    tell(self, cause, cut_line);
    drop_reference(self);
  }
}

const lz_observer lz_explainer = {
    .explain = explain, .prepared = prepared, .ran = ran, .release = release, .cut = tell_untold};
