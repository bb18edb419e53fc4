#include "runtime/exchange.h"

#include "base/metrics.h"
#include "ir/collective.h"

// Two collectives that started in a different order on two devices would wait for each other forever.
static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;

static lz_status find_program(lz_cache *cache, const lz_collective *collective,
                              const lz_device_assignment *assignment, const lz_type *type,
                              lz_compiled **out_compiled) {
  lz_graph graph;
  lz_graph_init(&graph);
  lz_value input = lz_graph_add(&graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(*type)});
  lz_value result = lz_collective_build(collective, assignment->count, input);
  lz_status status = lz_graph_take_error(&graph);
  if (!status) {
    lz_plan plan = {.assignment = *assignment};
    lz_plan_begin(&plan, &graph, LZ_FULL_PRECISION);
    lz_plan_want(&plan, result);
    lz_plan_finish(&plan, /*may_donate=*/false);
    lz_recorded_call call = {lz_collective_name(collective), LZ_FORM_FUNCTIONAL, graph.value_count};
    status = lz_cache_get(cache, &plan, &(lz_history){.calls = {&call, 1}}, out_compiled);
    lz_plan_release(&plan);
  }
  lz_graph_release(&graph);
  return status;
}

static lz_status run(lz_compiled *compiled, const lz_device_assignment *assignment, lz_array *const *inputs,
                     lz_array **out_arrays) {
  int count = lz_assignment_local_count(assignment);
  lz_client *client = inputs[0]->client;
  lz_buffer *sent[LZ_MAX_DEVICES], *received[LZ_MAX_DEVICES] = {0};
  lz_event *done[LZ_MAX_DEVICES];
  for (int i = 0; i < count; i++) sent[i] = inputs[i]->shards[0];
  if (compiled->run_count++) lz_counter_add("CachedCompile", 1);

  pthread_mutex_lock(&running);
  int64_t start_ns = lz_now_ns();
  lz_status status =
      lz_executable_launch_all(client, compiled->executable, count, sent, 1, received, 1, done);
  if (!status) status = lz_events_consume(client, done, count);
  pthread_mutex_unlock(&running);
  lz_metric_add_time_since("CollectiveTime", start_ns);
  lz_explanation_add_run(compiled->explanation, assignment->spans_processes ? 0 : assignment->devices[0],
                         start_ns);

  for (int i = 0; i < count; i++) {
    if (status) {
      lz_buffer_release(client, received[i]);
    } else {
      out_arrays[i] = lz_array_adopt(client, compiled->program->outputs.items[0].value->type, received[i]);
    }
  }
  return status;
}

lz_status lz_exchange(lz_cache *cache, const lz_collective *collective,
                      const lz_device_assignment *assignment, lz_array *const *inputs,
                      lz_array **out_arrays) {
  lz_compiled *compiled = NULL;
  lz_status status = find_program(cache, collective, assignment, &inputs[0]->type, &compiled);
  if (compiled) status = lz_compiled_await(compiled);
  lz_explanations_tell(LZ_CUT_COLLECTIVE);
  if (compiled && !status) status = run(compiled, assignment, inputs, out_arrays);
  lz_compiled_release(compiled);
  return status;
}
