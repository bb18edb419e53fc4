#include "runtime/history.h"

#include "base/trace.h"

// Forgetting costs only one more round of questions for each kind of step.
enum { kMostKnown = 1 << 19 };
// A loop whose unused results vary seems new at each step. It gets one question a step, not one an operator.
enum { kMostFalseAlarms = 3 };

bool lz_history_add(lz_history *history, const lz_graph *graph, const char *op, lz_form form) {
  int count = history->calls.count;
  if (graph->value_count == (count ? history->calls.items[count - 1].value_end : 0)) return false;
  if (count == 0) history->started_ns = lz_now_ns();
  LZ_PUSH(history->calls, (lz_recorded_call){op, form, graph->value_count, graph->rolling_hash});
  if (lz_hash_set_has(&history->known, graph->rolling_hash)) return false;
  lz_hash_set_add(&history->known, graph->rolling_hash);
  return history->new_call_count++ == 0 || history->false_alarms < kMostFalseAlarms;
}

void lz_history_end_step(lz_history *history, int device, int64_t stopped_ns) {
  if (history->calls.count) {
    lz_trace_add((lz_trace_event){LZ_TRACE_RECORD, device, .start_ns = history->started_ns,
                                  lz_max64(stopped_ns, history->started_ns), history->calls.count});
  }
  if (history->known.count > kMostKnown) lz_hash_set_release(&history->known);
  if (history->new_call_count && history->false_alarms < kMostFalseAlarms) history->false_alarms++;
  history->calls.count = history->new_call_count = 0;
}
