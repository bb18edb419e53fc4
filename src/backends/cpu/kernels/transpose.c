#include "backends/cpu/kernels/transpose.h"

// A task takes a block of about SIDE by SIDE, or as many floats of a narrow matrix. It writes STRIP rows at a
// time, few enough to stay cached whatever their stride.
enum { SIDE = 128, TASK_FLOATS = SIDE * SIDE, STRIP = 8 };

typedef struct {
  const lz_simd *simd;
  lz_matrices shape;
  int64_t task_rows, task_cols, row_tasks, col_tasks;
  const float *x;
  float *out;
} plan;

static void transpose_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t rows = p->shape.rows, cols = p->shape.cols,
                matrix = task / p->col_tasks / p->row_tasks * rows * cols;
  const int64_t row = task / p->col_tasks % p->row_tasks * p->task_rows,
                first = task % p->col_tasks * p->task_cols;
  const int64_t end = lz_min64(first + p->task_cols, cols), step = rows < STRIP ? SIDE : STRIP;
  for (int64_t col = first; col < end; col += step) {
    p->simd->transpose(&(lz_transpose_args){lz_min64(p->task_rows, rows - row), lz_min64(step, end - col),
                                            p->x + matrix + row * cols + col, cols,
                                            p->out + matrix + col * rows + row, rows});
  }
}

bool lz_matrices_transpose(const lz_cpu *cpu, lz_matrices shape, const float *x, float *out) {
  plan p = {.simd = cpu->simd, .shape = shape, .x = x, .out = out};
  p.task_rows = lz_even_block(shape.rows, lz_max64(SIDE, TASK_FLOATS / shape.cols), 16);
  p.task_cols = lz_even_block(shape.cols, lz_max64(SIDE, TASK_FLOATS / p.task_rows), 16);
  p.row_tasks = lz_ceil_div(shape.rows, p.task_rows);
  p.col_tasks = lz_ceil_div(shape.cols, p.task_cols);
  const double cycles = (double)(shape.batch * shape.rows * shape.cols);
  return lz_cpu_run(cpu, &(lz_tasks){shape.batch * p.row_tasks * p.col_tasks, cycles, 0, transpose_task, &p});
}
