#include "backends/cpu/kernels/scan.h"

// Each total waits for the one before it, so a task runs several rows or columns side by side.
enum { ROWS_TOGETHER = 4, COLUMNS_TOGETHER = 256 };

typedef struct {
  lz_running shape;
  const float *x;
  float *out;
} plan;

static inline void run_lines(const plan *p, int64_t first, int64_t lines, int64_t line_step,
                             bool multiplies) {
  double totals[COLUMNS_TOGETHER];
  for (int64_t line = 0; line < lines; line++) totals[line] = multiplies;
  for (int64_t i = 0; i < p->shape.count; i++) {
    const float *x = p->x + first + i * p->shape.inner;
    float *out = p->out + first + i * p->shape.inner;
    for (int64_t line = 0; line < lines; line++) {
      totals[line] = multiplies ? totals[line] * x[line * line_step] : totals[line] + x[line * line_step];
      out[line * line_step] = (float)totals[line];
    }
  }
}

static void rows_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t first = task * ROWS_TOGETHER, count = p->shape.count;
  if (first + ROWS_TOGETHER <= p->shape.outer) {
    run_lines(p, first * count, ROWS_TOGETHER, count, p->shape.multiplies);
    return;
  }
  for (int64_t row = first; row < p->shape.outer; row++) run_lines(p, row * count, 1, 0, p->shape.multiplies);
}

static void columns_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t inner = p->shape.inner, pieces = lz_ceil_div(inner, COLUMNS_TOGETHER);
  const int64_t column = task % pieces * COLUMNS_TOGETHER;
  run_lines(p, task / pieces * p->shape.count * inner + column, lz_min64(COLUMNS_TOGETHER, inner - column), 1,
            p->shape.multiplies);
}

bool lz_running_totals(const lz_cpu *cpu, const lz_running *running, const float *x, float *out) {
  const lz_running r = *running;
  const int64_t tasks =
      r.inner == 1 ? lz_ceil_div(r.outer, ROWS_TOGETHER) : r.outer * lz_ceil_div(r.inner, COLUMNS_TOGETHER);
  return lz_cpu_run(cpu, &(lz_tasks){tasks, (double)(r.outer * r.count * r.inner), 0,
                                     r.inner == 1 ? rows_task : columns_task, &(plan){r, x, out}});
}
