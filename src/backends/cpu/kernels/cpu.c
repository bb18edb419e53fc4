// Shares a job's tasks between the calling thread and a pool.
#include "backends/cpu/kernels/cpu.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/precision.h"

// Handing work to a spinning thread, and fetching what it wrote, costs a microsecond or two.
static const double CYCLES_FOR_A_THREAD = 8e3;

// A run of neighbouring tasks, with the scratch memory of the thread that starts on them.
typedef struct {
  _Alignas(LZ_CACHE_LINE) atomic_int_fast64_t next_task;
  int64_t end_task;
  atomic_bool is_taken;
} worker;

// On the heap and counted, because a helper may start after the caller has returned. By then no task is left,
// so it touches nothing but these counters.
typedef struct {
  lz_errand errand;
  bool flushes_denormals;
  lz_tasks job;
  float *scratch;
  int64_t worker_count, worker_floats;
  atomic_int_fast64_t finished_tasks, references;
  worker workers[];
} shared_job;

static void release(shared_job *shared) {
  if (atomic_fetch_sub(&shared->references, 1) == 1) free(shared);
}

// A core gets the same part of one array after another, and so finds its inputs in its own caches. Cores that
// share no cache, as on different chiplets, would otherwise spend a fifth of a step on fetching them.
static int64_t take_worker(shared_job *shared) {
  int64_t index = lz_max64(0, sched_getcpu()) % shared->worker_count;
  while (atomic_exchange(&shared->workers[index].is_taken, true)) index = (index + 1) % shared->worker_count;
  return index;
}

// Its own worker's first, then whatever the others have left.
static void take_tasks(shared_job *shared) {
  const lz_tasks *job = &shared->job;
  const int64_t own = take_worker(shared);
  int64_t finished = 0;
  for (int64_t i = 0; i < shared->worker_count; i++) {
    worker *from = &shared->workers[(own + i) % shared->worker_count];
    if (atomic_load(&from->next_task) >= from->end_task) continue;  // Reading leaves the line shared.
    for (int64_t task; (task = atomic_fetch_add(&from->next_task, 1)) < from->end_task; finished++)
      job->run(job->context, task, shared->scratch ? shared->scratch + own * shared->worker_floats : NULL);
  }
  atomic_fetch_add(&shared->finished_tasks, finished);
}

static void help(lz_errand *errand) {
  shared_job *shared = (shared_job *)errand;
  const bool flushed = lz_thread_flush_denormals(shared->flushes_denormals);
  take_tasks(shared);
  lz_thread_flush_denormals(flushed);
  release(shared);
}

static shared_job *share(const lz_tasks *job, int64_t threads, float *scratch) {
  shared_job *shared = aligned_alloc(LZ_CACHE_LINE, sizeof *shared + (size_t)threads * sizeof(worker));
  if (!shared) return NULL;
  *shared = (shared_job){.errand = {help},
                         .flushes_denormals = lz_thread_flushes_denormals(),
                         .job = *job,
                         .scratch = scratch,
                         .worker_count = threads,
                         .references = threads};
  // Spread over the whole block, the workers lie where they did in the last job that had it.
  if (scratch) shared->worker_floats = lz_scratch_spread(scratch, threads, job->scratch_floats);
  for (int64_t i = 0; i < threads; i++)
    shared->workers[i] = (worker){i * job->tasks / threads, (i + 1) * job->tasks / threads, false};
  return shared;
}

static void run_shared(const lz_cpu *cpu, shared_job *shared) {
  cpu->share(cpu->pool, &shared->errand, shared->worker_count - 1);
  take_tasks(shared);
  // A helper that has lost its core needs this one.
  for (int spins = 1; atomic_load(&shared->finished_tasks) < shared->job.tasks; spins++)
    spins % 256 ? lz_spin_pause() : (void)sched_yield();
  release(shared);
}

int64_t lz_cpu_threads_for(const lz_cpu *cpu, double cycles) {
  const double worthwhile = cycles / CYCLES_FOR_A_THREAD;
  return worthwhile >= (double)cpu->threads ? cpu->threads : lz_max64(1, (int64_t)worthwhile);
}

bool lz_cpu_run(const lz_cpu *cpu, const lz_tasks *job) {
  const int64_t threads = lz_max64(1, lz_min64(job->tasks, lz_cpu_threads_for(cpu, job->cycles)));
  const int64_t floats = lz_round_up(job->scratch_floats, LZ_MAX_LANES);
  float *scratch = floats ? lz_scratch_acquire(threads * floats) : NULL;
  if (floats && !scratch) return false;

  shared_job *shared = threads > 1 ? share(job, threads, scratch) : NULL;
  if (shared) {
    run_shared(cpu, shared);
  } else {
    for (int64_t task = 0; task < job->tasks; task++) job->run(job->context, task, scratch);
  }
  lz_scratch_release(scratch);
  return true;
}
