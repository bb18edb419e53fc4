// The executor by itself: its memory plans on random graphs, the verifier of those, and its threads.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backends/cpu/backend.h"
#include "backends/cpu/buffer.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/thread_pool.h"
#include "check.h"
#include "ir/build.h"
#include "kernels_support.h"

enum { INPUTS = 3, MOST_VALUES = 40, OUTPUTS = 4 };

// Every value is a square matrix of small whole numbers, so that any order of summing gives the same bits.
static lz_value random_node(const lz_value *values, int count) {
  lz_value a = values[random_int(0, count - 1)], b = values[random_int(0, count - 1)];
  const int64_t side = lz_dim(a, 0), rows = random_int(1, side);
  const lz_bounds part[] = {{random_int(0, side - rows), rows, 1}, {0, side, 1}};
  lz_value three = lz_const_like(a, 3);
  switch (random_int(0, 8)) {
    case 0: return lz_rem(lz_add(a, b), three);
    case 1: return lz_min(lz_abs(lz_sub(a, b)), three);
    case 2: return lz_swap_dims(a, 0, 1);
    case 3: return lz_min(lz_abs(lz_matmul(a, b)), three);
    case 4: return lz_slice_update(a, lz_slice_along(b, 0, random_int(0, side - rows), rows), part, NULL);
    case 5: return lz_max(a, lz_reduce(LZ_MIN, b, lz_axis(0)));
    case 6: return lz_select(lz_lt(a, b), b, lz_reverse(a, lz_axis(1)));
    case 7: {
      lz_value places = lz_convert(lz_slice_along(b, 1, 0, 1), LZ_I32);
      return lz_scatter(LZ_MAX, a, places, lz_axis(0), b);
    }
    default: return lz_reshape(lz_min(lz_flatten(a), lz_flatten(b)), lz_shape_of(a));
  }
}

// Any output may name any input as its donor, however unwise that is.
static lz_program *random_program(const lz_type *type) {
  lz_program *program = lz_program_create();
  lz_value values[MOST_VALUES];
  const int count = (int)random_int(INPUTS + 1, MOST_VALUES);
  for (int i = 0; i < INPUTS; i++)
    values[i] = LZ_PUSH(program->parameters,
                        lz_graph_add(&program->graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(*type)}));
  for (int i = INPUTS; i < count; i++) values[i] = random_node(values, i);
  for (int i = 0; i < OUTPUTS; i++)
    LZ_PUSH(program->outputs,
            (lz_program_output){values[random_int(count / 2, count - 1)], i < INPUTS && !one_in(4) ? i : -1});
  CHECK_OK(lz_graph_take_error(&program->graph));
  return program;
}

// With a missing input, which nothing reads, the executor gives each value memory of its own.
static void run(lz_backend *backend, const lz_program *program, const float *data, bool ignores_plan,
                float *out_results) {
  const lz_type *type = program->parameters.items[0]->type;
  lz_argument inputs[INPUTS + 1] = {[INPUTS] = {.is_missing = ignores_plan}};
  lz_outcome outputs[OUTPUTS] = {0};
  for (int i = 0; i < INPUTS; i++)
    CHECK_OK(backend->buffers->upload(backend, 0, type, data + i * type->count, &inputs[i].buffer));
  lz_prepared prepared;
  CHECK_OK(backend->prepare(backend, program, &prepared));
  lz_status status =
      backend->launch(backend, &(lz_run){prepared.executable, 0, 1, INPUTS + 1, OUTPUTS, inputs, outputs});
  CHECK((status != NULL) == ignores_plan);
  lz_status_release(status);
  for (int i = 0; i < OUTPUTS; i++) {
    CHECK_OK(backend->buffers->download(backend, outputs[i].buffer, type, out_results + i * type->count));
    backend->buffers->release(backend, outputs[i].buffer);
  }
  for (int i = 0; i < INPUTS; i++) {
    if (inputs[i].is_consumed) {
      CHECK(!ignores_plan && program->outputs.items[i].donor == i);
      continue;
    }
    CHECK(memcmp(inputs[i].buffer->data, data + i * type->count, (size_t)lz_type_bytes(type)) == 0);
    backend->buffers->release(backend, inputs[i].buffer);
  }
  backend->release_executable(backend, prepared.executable);
}

static lz_backend *tuned, *plain;

static void test_a_plan_changes_no_value(const lz_cpu *unused) {
  (void)unused;
  const int64_t side = one_in(40) ? 200 : random_int(2, 20);
  const lz_type type = lz_type_make(LZ_F32, LZ_SHAPE(side, side));
  lz_program *program = random_program(&type);
  LZ_PUSH(program->parameters, lz_runtime_scalar(&program->graph, LZ_F32, lz_scalar_int(0)));
  float *data = test_alloc(INPUTS * type.count, sizeof(float)), *results[3];
  for (int64_t i = 0; i < INPUTS * type.count; i++) data[i] = (float)random_int(0, 3);
  for (int i = 0; i < 3; i++) {
    results[i] = test_alloc(OUTPUTS * type.count, sizeof(float));
    run(i == 2 ? tuned : plain, program, data, /*ignores_plan=*/i == 0, results[i]);
    for (int64_t at = 0; at < OUTPUTS * type.count; at++) CHECK(results[i][at] == results[0][at]);
  }
  lz_program_release(program);
}

static void test_the_verifier_refuses_a_wrong_plan(void) {
  lz_program *program = lz_program_create();
  const lz_type type = lz_type_make(LZ_F64, LZ_SHAPE(4, 4));
  lz_value x = LZ_PUSH(program->parameters,
                       lz_graph_add(&program->graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(type)}));
  lz_value square = lz_matmul(x, x), cube = lz_matmul(square, x);
  LZ_PUSH(program->outputs, (lz_program_output){lz_matmul(square, cube), -1});
  lz_prepared prepared;
  CHECK_OK(plain->prepare(plain, program, &prepared));
  lz_slot *slots = prepared.executable->slots.items;
  const lz_slot planned = slots[2];
  slots[2].offset = slots[1].offset + 64;
  CHECK_FAILS(lz_verify_memory_plan(prepared.executable), LZ_INTERNAL, "memory plan");
  slots[2] = planned;
  slots[2].root = 0;
  CHECK_FAILS(lz_verify_memory_plan(prepared.executable), LZ_INTERNAL, "not donated");
  plain->release_executable(plain, prepared.executable);
  lz_program_release(program);
}

static void count_task(void *counts, int64_t task, float *scratch) {
  (void)scratch;
  ((int *)counts)[task]++;
}

// Some jobs find the workers spinning, and some asleep.
static void *use_the_pool(void *unused) {
  enum { TASKS = 16, JOBS = 300 };
  int counts[TASKS] = {0};
  const lz_cpu cpu = lz_thread_pool_cpu();
  for (int job = 0; job < JOBS; job++) {
    if (job % 20 == 0) usleep(1500);
    lz_thread_pool_enter();
    CHECK(lz_cpu_run(&cpu, &(lz_tasks){TASKS, 1e9, 0, count_task, counts}));
    lz_thread_pool_leave();
  }
  for (int task = 0; task < TASKS; task++) CHECK(counts[task] == JOBS);
  return unused;
}

static void test_threads_share_the_pool(void) {
  pthread_t threads[3];
  for (int i = 0; i < LZ_COUNT_OF(threads); i++)
    CHECK(pthread_create(&threads[i], NULL, use_the_pool, NULL) == 0);
  for (int i = 0; i < LZ_COUNT_OF(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void test_a_forked_child_works_alone(void) {
  const pid_t child = fork();
  if (child == 0) {
    use_the_pool(NULL);
    _exit(lz_thread_pool_cpu().threads != 1);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void test_a_block_is_reused_and_too_large_a_one_refused(void) {
  lz_buffer *first = lz_cpu_buffer_create(3 << 20);
  const char *data = first->data;
  lz_cpu_buffer_release(first);
  lz_buffer *second = lz_cpu_buffer_create((3 << 20) - 1000);
  CHECK(second->data == data && lz_cpu_buffer_create(INT64_C(1) << 45) == NULL);
  lz_cpu_buffer_release(second);
}

int main(void) {
  tuned = lz_cpu_backend_create(1, /*is_tuned=*/true, NULL);
  plain = lz_cpu_backend_create(1, /*is_tuned=*/false, NULL);
  for_each_cpu("random graphs", 100, test_a_plan_changes_no_value);
  test_the_verifier_refuses_a_wrong_plan();
  test_threads_share_the_pool();
  test_a_forked_child_works_alone();
  test_a_block_is_reused_and_too_large_a_one_refused();
  return 0;
}
