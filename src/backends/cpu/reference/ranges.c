#include "backends/cpu/reference/ranges.h"

// More than one, so that a thread that starts late holds up the others less.
enum { RANGES_FOR_A_THREAD = 8 };

typedef struct {
  const lz_ranges *job;
  int64_t size;
} plan;

static void run_range(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  p->job->run(p->job->context, task * p->size, lz_min64((task + 1) * p->size, p->job->count), scratch);
}

bool lz_run_ranges(const lz_cpu *cpu, const lz_ranges *job) {
  if (job->count == 0) return true;
  const double cycles = job->cycles * (double)job->count;
  const int64_t threads = job->count > 1 ? lz_cpu_threads_for(cpu, cycles) : 1;
  if (threads == 1 && job->scratch_bytes == 0) {
    job->run(job->context, 0, job->count, NULL);
    return true;
  }
  plan p = {job, threads > 1 ? lz_ceil_div(job->count, threads * RANGES_FOR_A_THREAD) : job->count};
  return lz_cpu_run(cpu, &(lz_tasks){.tasks = lz_ceil_div(job->count, p.size),
                                     .cycles = cycles,
                                     .scratch_floats = lz_ceil_div(job->scratch_bytes, sizeof(float)),
                                     .run = run_range,
                                     .context = &p});
}
