// How a job's tasks and scratch memory are shared between threads.
#include <stdatomic.h>

#include "kernels_support.h"

typedef struct {
  int64_t floats;
  atomic_int *runs;
  atomic_bool is_disturbed;
} tally;

static void count_task(void *context, int64_t task, float *scratch) {
  tally *t = context;
  volatile float *own = scratch;
  for (int64_t i = 0; i < t->floats; i++) own[i] = (float)task;
  for (int64_t i = 0; i < t->floats; i++) {
    if (own[i] != (float)task) t->is_disturbed = true;
  }
  t->runs[task]++;
}

// The scratch is left from earlier jobs, so it may be much larger than this one needs.
static void test_each_task_runs_once_with_its_own_scratch(const lz_cpu *cpu) {
  const int64_t tasks = random_int(1, one_in(2) ? 5 : 60);
  tally t = {one_in(4) ? 0 : random_int(1, one_in(4) ? 90000 : 300), test_alloc(tasks, sizeof(atomic_int))};
  for (int64_t task = 0; task < tasks; task++) t.runs[task] = 0;
  CHECK(lz_cpu_run(cpu, &(lz_tasks){tasks, 1e9, t.floats, count_task, &t}));
  CHECK(!t.is_disturbed);
  for (int64_t task = 0; task < tasks; task++) CHECK(t.runs[task] == 1);
}

static void put_off(void *out_errand, lz_errand *errand, int64_t count) {
  (void)count;
  *(lz_errand **)out_errand = errand;
}

static void test_the_caller_takes_over_from_absent_helpers(const lz_cpu *cpu) {
  const int64_t threads = random_int(2, 70);
  tally t = {0, test_alloc(threads, sizeof(atomic_int))};
  lz_errand *errand = NULL;
  CHECK(lz_cpu_run(&(lz_cpu){cpu->simd, threads, put_off, (void *)&errand},
                   &(lz_tasks){threads, 1e9, 0, count_task, &t}));
  for (int64_t late = 1; late < threads; late++) errand->run(errand);
  for (int64_t task = 0; task < threads; task++) CHECK(t.runs[task] == 1);
}

int main(void) {
  for_each_cpu("each task once", 24, test_each_task_runs_once_with_its_own_scratch);
  for_each_cpu("absent helpers", 8, test_the_caller_takes_over_from_absent_helpers);
  return 0;
}
