#include "runtime/exchange.h"

#include "ir/build.h"
#include "ir/collective.h"
#include "runtime/job.h"
#include "tensor/transfer.h"

// Two collectives that started in a different order on two devices would wait for each other forever.
static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;

static lz_status find_program(lz_cache *cache, lz_backend *backend, const lz_collective *collective,
                              const lz_device_assignment *assignment, const lz_exchange_types *types,
                              const lz_type *given, lz_compiled **out_compiled) {
  lz_graph graph;
  lz_graph_init(&graph);
  lz_value input = lz_graph_add(&graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(*given)});
  lz_value result = lz_collective_build(collective, assignment->count, lz_reshape(input, types->operand));
  result = lz_convert(lz_reshape(result, types->result.shape), types->result.dtype);
  lz_status status = lz_graph_take_error(&graph);
  if (!status) {
    lz_plan plan = {.assignment = *assignment};
    lz_plan_begin(&plan, &graph, LZ_FULL_PRECISION);
    lz_plan_want(&plan, result);
    lz_plan_finish(&plan, /*may_donate=*/false);
    lz_recorded_call call = {lz_collective_name(collective), LZ_FORM_FUNCTIONAL, graph.value_count};
    status = lz_cache_get(cache, backend, &plan, &(lz_history){.calls = {&call, 1}}, out_compiled);
    lz_plan_release(&plan);
  }
  lz_graph_release(&graph);
  return status;
}

// Takes over `compiled`.
static lz_status run(lz_compiled *compiled, const lz_device_assignment *assignment, lz_array *const *inputs,
                     const lz_type *result, lz_array **out_arrays) {
  int count = lz_assignment_local_count(assignment);
  lz_job *job =
      lz_job_create(compiled, assignment->spans_processes ? 0 : assignment->devices[0], assignment, 1, 1);
  lz_status status = NULL;
  for (int i = 0; i < count; i++) {
    lz_array *exact = NULL, *input = NULL;
    int device = assignment->spans_processes ? 0 : assignment->devices[i];
    if (!status) status = lz_array_repad(inputs[i], device, NULL, /*keeps_copy=*/false, &exact);
    if (!status) status = lz_array_for(exact, compiled->backend, device, &input);
    if (!status) lz_job_set_array(job, i, input);
    lz_array_release(exact);
    lz_job_promise(job, i, result);
    job->outputs[i].array->device = device;
  }
  pthread_mutex_lock(&running);
  if (!status) status = lz_job_run(job);
  pthread_mutex_unlock(&running);
  for (int i = 0; !status && i < count; i++) out_arrays[i] = lz_array_retain(job->outputs[i].array);
  lz_job_release(job);
  return status;
}

lz_status lz_exchange(lz_cache *cache, lz_backend *backend, const lz_collective *collective,
                      const lz_device_assignment *assignment, const lz_exchange_types *types,
                      lz_array *const *inputs, lz_array **out_arrays) {
  lz_compiled *compiled = NULL;
  lz_status status = find_program(cache, backend, collective, assignment, types, &inputs[0]->type, &compiled);
  if (compiled) status = lz_compiled_await(compiled);
  lz_cache_observer(cache)->cut(LZ_CUT_COLLECTIVE);
  if (compiled && !status) return run(compiled, assignment, inputs, &types->result, out_arrays);
  lz_compiled_release(compiled);
  return status;
}
