#include "backends/cpu/kernels/pairs.h"

enum { TASK_PAIRS = 16384 };

typedef struct {
  lz_row_pairs shape;
  const uint16_t *x;
  uint16_t *out;
} plan;

static void pair_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t width = p->shape.width, end = lz_min64((task + 1) * TASK_PAIRS, p->shape.count * width);
  for (int64_t at = task * TASK_PAIRS, col = at % width, run; at < end; at += run, col = 0) {
    run = lz_min64(width - col, end - at);
    const uint16_t *restrict first = p->x + 2 * at - col, *restrict second = first + width;
    uint16_t *restrict to = p->out + 2 * at;
    for (int64_t i = 0; i < run; i++) {
      to[2 * i] = first[i];
      to[2 * i + 1] = second[i];
    }
  }
}

bool lz_rows_pair_up(const lz_cpu *cpu, lz_row_pairs shape, const uint16_t *x, uint16_t *out) {
  const int64_t pairs = shape.count * shape.width;
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(pairs, TASK_PAIRS), 0.5 * (double)pairs, 0, pair_task,
                                     &(plan){shape, x, out}});
}
