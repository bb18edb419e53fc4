// Builders of run-time checks.
#include "base/host.h"
#include "ir/build.h"

int lz_graph_latest_check(const lz_graph *graph) {
  int number = graph->checks.count;
  while (number && graph->checks.items[number - 1].thread != lz_thread_id()) number--;
  return number;
}

void lz_graph_add_check(lz_graph *graph, lz_check check) {
  check.thread = lz_thread_id();
  check.previous = lz_graph_latest_check(graph);
  check.any_failed =
      check.previous ? lz_or(graph->checks.items[check.previous - 1].any_failed, check.failed) : check.failed;
  if (!graph->error) LZ_PUSH(graph->checks, check);
}

lz_value lz_error_flags(lz_graph *graph) {
  int count = graph->checks.count;
  if (count == 0) return NULL;
  lz_value *flags = lz_arena_alloc(&graph->arena, (size_t)count * sizeof(lz_value));
  for (int i = 0; i < count; i++) flags[i] = lz_reshape(graph->checks.items[i].failed, LZ_SHAPE(1));
  return lz_concat(flags, count, 0);
}
