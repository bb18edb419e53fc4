#include "backends/cpu/kernels/random.h"

enum { TASK_WORDS = 16384 };

typedef struct {
  const lz_simd *simd;
  lz_philox_args whole;
} plan;

static void random_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  lz_philox_args part = p->whole;
  part.first = task * TASK_WORDS;
  part.end = lz_min64(part.first + TASK_WORDS, part.end);
  p->simd->philox(&part);
}

bool lz_random_words(const lz_cpu *cpu, int64_t count, const uint64_t *state, uint32_t *out) {
  plan p = {cpu->simd, {state[0], state[1], state[2], 0, count, out}};
  return lz_cpu_run(cpu,
                    &(lz_tasks){lz_ceil_div(count, TASK_WORDS), 2.0 * (double)count, 0, random_task, &p});
}
