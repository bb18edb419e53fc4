#include "backends/cpu/kernels/rows.h"

#include <string.h>

typedef struct {
  const lz_simd *simd;
  lz_columns shape;
  int64_t task_rows, tasks;
  const lz_row_norm *norm;
  const lz_norm_gradient *gradient;
  float *parts;  // [task] of dscale, then [task] of dbias.
} plan;

static plan plan_rows(const lz_cpu *cpu, lz_columns shape) {
  const int64_t task_rows =
      lz_min64(256, lz_ceil_div(shape.rows, 8 * lz_cpu_threads_for(cpu, (double)(shape.rows * shape.cols))));
  return (plan){cpu->simd, shape, task_rows, lz_ceil_div(shape.rows, task_rows)};
}

static double plan_cycles(const plan *p) { return (double)(p->shape.rows * (p->shape.cols + 60)); }

static void forward_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_row_norm *n = p->norm;
  const int64_t width = p->shape.cols, end = lz_min64((task + 1) * p->task_rows, p->shape.rows);
  for (int64_t row = task * p->task_rows; row < end; row++) {
    p->simd->norm_row(&(lz_norm_row_args){width, n->x + row * width, n->scale, n->y + row * width,
                                          .bias = n->bias, .epsilon = n->epsilon, .out_mean = n->mean + row,
                                          .out_inverse_std = n->inverse_std + row});
  }
}

bool lz_rows_normalize(const lz_cpu *cpu, lz_columns shape, const lz_row_norm *norm) {
  plan p = plan_rows(cpu, shape);
  p.norm = norm;
  return lz_cpu_run(cpu, &(lz_tasks){p.tasks, plan_cycles(&p), 0, forward_task, &p});
}

static void backward_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_norm_gradient *g = p->gradient;
  const int64_t width = p->shape.cols, end = lz_min64((task + 1) * p->task_rows, p->shape.rows);
  float *dscale = memset(p->parts + task * width, 0, lz_float_bytes(width));
  float *dbias = memset(p->parts + (p->tasks + task) * width, 0, lz_float_bytes(width));
  for (int64_t row = task * p->task_rows; row < end; row++) {
    p->simd->norm_row_gradient(&(lz_norm_row_args){
        width, g->x + row * width, g->scale, g->dx + row * width, .dy = g->dy + row * width,
        .mean = g->mean[row], .inverse_std = g->inverse_std[row], .dscale = dscale, .dbias = dbias});
  }
}

bool lz_rows_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_norm_gradient *gradient) {
  plan p = plan_rows(cpu, shape);
  const lz_columns parts = {p.tasks, shape.cols};
  p.gradient = gradient;
  p.parts = lz_scratch_acquire(2 * p.tasks * shape.cols);
  const bool done = p.parts &&
                    lz_cpu_run(cpu, &(lz_tasks){p.tasks, 1.5 * plan_cycles(&p), 0, backward_task, &p}) &&
                    lz_columns_sum(cpu, parts, 1, p.parts, gradient->dscale) &&
                    lz_columns_sum(cpu, parts, 1, p.parts + p.tasks * shape.cols, gradient->dbias);
  lz_scratch_release(p.parts);
  return done;
}
