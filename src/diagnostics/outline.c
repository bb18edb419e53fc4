#include "diagnostics/outline.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/names.h"

static const char *aten_name(const lz_recorded_call *call) {
  bool is_foreach = call->form == LZ_FORM_FOREACH || call->form == LZ_FORM_FOREACH_IN_PLACE;
  bool is_in_place = call->form == LZ_FORM_IN_PLACE || call->form == LZ_FORM_FOREACH_IN_PLACE;
  char name[128];
  int length = snprintf(name, sizeof(name) - 1, "%s%.100s", is_foreach ? "_foreach_" : "", call->op);
  if (is_in_place && name[length - 1] != '_') snprintf(name + length, 2, "_");
  return lz_name_intern(name);
}

static void add_call(lz_outline *outline, const char *op, const char *line, int node_end) {
  LZ_PUSH(outline->calls, (lz_outline_call){op, line ? line : lz_name_intern(""), node_end});
  outline->op_counts[lz_name_hash(op) % LZ_OUTLINE_BINS]++;
}

void lz_outline_init(lz_outline *outline, const lz_plan *plan, const lz_history *history) {
  const bool is_padded = plan->exact != NULL;
  if (is_padded) plan = plan->exact;
  *outline = (lz_outline){lz_plan_to_program(plan), lz_plan_skeleton_hash(plan), is_padded};
  int node = 0;
  for (int i = 0; i < history->calls.count; i++) {
    const lz_recorded_call *call = &history->calls.items[i];
    int end = 0;
    // A plan puts a leaf just before its first user, whose call it then counts for.
    for (; node < plan->nodes.count && plan->nodes.items[node]->results->id < call->value_end; node++) {
      if (plan->nodes.items[node]->operand_count) end = node + 1;
    }
    if (end) add_call(outline, aten_name(call), lz_hash_set_value(&history->known, call->rolling_hash), end);
  }
  // An upload into a view makes nodes without a call.
  if (outline->calls.count == 0) add_call(outline, lz_name_intern("copy_"), NULL, 0);
  outline->calls.items[outline->calls.count - 1].node_end = plan->nodes.count;
}

void lz_outline_release(lz_outline *outline) {
  lz_program_release(outline->program);
  free(outline->calls.items);
}

int lz_outline_call_of(const lz_outline *outline, int node) {
  int call = 0;
  while (call < outline->calls.count - 1 && outline->calls.items[call].node_end <= node) call++;
  return call;
}

// ---- Work ----

typedef struct share {
  const char *op, *line;
  double work;
} share;

static int heavier_first(const void *a, const void *b) {
  double difference = ((const share *)b)->work - ((const share *)a)->work;
  return (difference > 0) - (difference < 0);
}

void lz_outline_estimate_work(const lz_outline *outline, lz_text *out_text) {
  enum { kMostRows = 8 };
  share *shares = lz_alloc((size_t)outline->calls.count * sizeof(share));
  int count = 0, node = 0;
  double total = 0;
  for (int i = 0; i < outline->calls.count; i++) {
    const lz_outline_call *call = &outline->calls.items[i];
    int at = 0;
    while (at < count && (shares[at].op != call->op || shares[at].line != call->line)) at++;
    if (at == count) shares[count++] = (share){call->op, call->line};
    for (; node < call->node_end; node++) {
      double work = lz_node_work(outline->program->graph.nodes.items[node]);
      shares[at].work += work;
      total += work;
    }
  }
  qsort(shares, (size_t)count, sizeof(share), heavier_first);
  lz_text_add(out_text, "%s", "");
  for (int i = 0; i < count && i < kMostRows && shares[i].work > total / 100; i++) {
    lz_text_add(out_text, "%s%d\t%s\t%s", i ? "\n" : "", (int)(100 * shares[i].work / total), shares[i].op,
                shares[i].line);
  }
  free(shares);
}
