// A GEMM with a few rows, whose `b` lies row by row. It is bound by reading that, so each task weighs a run
// of whole rows, and the tasks' sums are added afterwards.
#include <string.h>

#include "backends/cpu/kernels/gemm_methods.h"

enum {
  MOST_ROWS = 8,
  LEAST_COLS = 128,
  LEAST_DEPTH = 64,
  MOST_TASK_SUMS = 4096,  // They stay in the first cache.
};

typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  int64_t rows, depth, cols;
  int64_t task_depth, task_cols, parts, col_tasks;
  float *sums;  // [batch, part, rows, cols]
} plan;

bool lz_gemm_suits_rows(const lz_gemm *gemm) {
  const lz_matrix_layout *b = &gemm->b_layout;
  return !gemm->part_depth && lz_nest_size(&gemm->a_layout.rows) <= MOST_ROWS &&
         lz_nest_is_contiguous(&b->cols) && lz_nest_is_even(&b->rows) && b->cols.size[2] >= LEAST_COLS &&
         b->rows.size[2] >= LEAST_DEPTH;
}

static void rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_gemm *m = p->gemm;
  const int64_t part = task / p->col_tasks, batch = part / p->parts, col = task % p->col_tasks * p->task_cols;
  const int64_t first = part % p->parts * p->task_depth, depth = lz_min64(p->task_depth, p->depth - first);
  // Summed in a thread's own memory: beside another's, their prefetchers would fight over it.
  float *sums = scratch, *few = scratch + p->rows * p->task_cols;
  int64_t a_cols[LZ_MAX_PART_DEPTH];
  lz_nest_offsets(&m->a_layout.cols, first, depth, a_cols);
  for (int64_t i = 0; i < p->rows; i++) {
    const float *a = m->a + lz_nest_offset(&m->a_layout.batch, batch) + lz_nest_offset(&m->a_layout.rows, i);
    for (int64_t k = 0; k < depth; k++) few[i * depth + k] = a[a_cols[k]];
  }
  const int64_t stride = m->b_layout.rows.stride[2];
  const void *b = lz_gemm_b_at(p->simd, m, lz_nest_offset(&m->b_layout.batch, batch) + first * stride + col);
  const int64_t cols = lz_min64(p->task_cols, p->cols - col);
  p->simd->weigh_rows(
      &(lz_weigh_rows_args){{b, m->b_element, depth, cols, stride}, p->rows, few, sums, p->task_cols});
  for (int64_t i = 0; i < p->rows; i++)
    memcpy(p->sums + (part * p->rows + i) * p->cols + col, sums + i * p->task_cols, lz_float_bytes(cols));
}

bool lz_gemm_run_as_rows(const lz_cpu *cpu, const lz_gemm *gemm) {
  const lz_matrix_layout *a = &gemm->a_layout;
  plan p = {cpu->simd, gemm, lz_nest_size(&a->rows), lz_nest_size(&a->cols), gemm->b_layout.cols.size[2]};
  const int64_t batch = lz_nest_size(&a->batch);
  const double cycles = (double)(batch * p.depth * p.cols) *
                        ((double)lz_gemm_b_bytes(p.simd, gemm) / 8 + (double)p.rows / (double)p.simd->lanes);
  const int64_t threads = lz_cpu_threads_for(cpu, cycles);
  const int64_t least_parts = lz_ceil_div(p.depth, LZ_MAX_PART_DEPTH),
                thread_parts = lz_ceil_div(threads, batch);
  p.task_depth =
      lz_max64(LEAST_DEPTH,
               lz_round_up(lz_ceil_div(p.depth, lz_round_up(least_parts, thread_parts)), LZ_LINES_AT_ONCE));
  p.parts = lz_ceil_div(p.depth, p.task_depth);
  const int64_t thread_cols = lz_max64(LEAST_COLS, p.cols / lz_ceil_div(thread_parts, p.parts));
  p.task_cols = lz_even_block(p.cols, lz_min64(thread_cols, MOST_TASK_SUMS / p.rows), p.simd->panel);
  p.col_tasks = lz_ceil_div(p.cols, p.task_cols);
  p.sums = lz_scratch_acquire(batch * p.parts * p.rows * p.cols);
  const bool done = p.sums &&
                    lz_cpu_run(cpu, &(lz_tasks){batch * p.parts * p.col_tasks, cycles,
                                                p.rows * (p.task_cols + p.task_depth), rows_task, &p}) &&
                    lz_gemm_gather(cpu, gemm, p.sums, p.parts, /*swapped=*/false);
  lz_scratch_release(p.sums);
  return done;
}
