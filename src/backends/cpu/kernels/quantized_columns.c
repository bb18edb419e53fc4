// A quantized GEMM whose weights lie along the summed dimension. With many rows it computes the transpose, so
// that the weights need no rearranging: only x does, and the result.
#include <string.h>

#include "backends/cpu/kernels/quantized.h"

enum {
  FEW_TASK_COLS = 32,
  FEW_DEPTH = 4096,  // Summed apart, which keeps long sums accurate.
  MOST_TASK_COLS = 16 * LZ_TILE_ROWS,
  MOST_TASK_ROWS = 256,
  BLOCK_DEPTH = 256,
  BLOCK_STRIDE = BLOCK_DEPTH + LZ_MAX_LANES,
};

typedef struct {
  const lz_simd *simd;
  const lz_quantized_gemm *gemm;
  const lz_quantized_arrays *arrays;
  int64_t task_rows, task_cols, col_tasks;
  int64_t factor_floats;  // For a task's scales, and again for its zeros.
  int64_t words;          // In a row of x.
  float *panels;          // x transposed, as [panel, words, rows in the panel].
} plan;

// Widens the columns' scales and zeros into the start of the scratch.
static lz_dequantize_columns_args open_columns(const plan *p, int64_t col, float *scratch) {
  const lz_quantized_gemm *m = p->gemm;
  const int64_t cols = lz_min64(p->task_cols, m->cols - col), groups = m->depth / m->group;
  float *zeros = scratch + p->factor_floats;
  p->simd->widen_factors(&(lz_widen_factors_args){p->arrays->scales, (lz_element)m->scale_element,
                                                  col * groups, cols * groups, scratch});
  if (p->arrays->zeros) {
    p->simd->widen_factors(&(lz_widen_factors_args){p->arrays->zeros, (lz_element)m->zero_element,
                                                    col * groups, cols * groups, zeros});
  } else {
    memset(zeros, 0, lz_float_bytes(cols * groups));
  }
  return (lz_dequantize_columns_args){.work = lz_dequantizing_of(m, cols),
                                      .codes = p->arrays->codes + col * m->depth,
                                      .scales = scratch,
                                      .zeros = zeros,
                                      .depth = m->depth,
                                      .writes_pairs = m->takes_pairs != 0};
}

static void few_rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_quantized_gemm *m = p->gemm;
  lz_dequantize_columns_args args = open_columns(p, task * p->task_cols, scratch);
  lz_dequantizing *work = &args.work;
  work->out_stride = m->cols;
  for (int64_t row = 0; row < m->rows; row += LZ_QUANTIZED_FEW) {
    work->few_count = lz_min64(LZ_QUANTIZED_FEW, m->rows - row);
    work->few = p->arrays->x + row * m->depth;
    work->out = p->arrays->out + row * m->cols + task * p->task_cols;
    for (int64_t i = 0; i < work->few_count; i++)
      memset(work->out + i * m->cols, 0, lz_float_bytes(work->cols));
    for (work->first = 0; work->first < m->depth; work->first = work->end) {
      work->end = lz_min64(work->first + FEW_DEPTH, m->depth);
      p->simd->dequantize_columns(&args);
    }
  }
}

static void pack_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t panel = p->simd->panel, blocks = lz_ceil_div(p->words, BLOCK_DEPTH);
  const int64_t row = task / blocks * panel, first = task % blocks * BLOCK_DEPTH;
  int64_t steps[BLOCK_DEPTH], lines[LZ_MAX_PANEL];
  lz_fill_multiples(steps, BLOCK_DEPTH, 1);
  lz_fill_multiples(lines, LZ_MAX_PANEL, p->words);
  p->simd->pack(&(lz_pack_args){.rows = lz_min64(BLOCK_DEPTH, p->words - first),
                                .cols = lz_min64(panel, p->gemm->rows - row),
                                .from = p->arrays->x + row * p->words + first,
                                .from_rows = steps,
                                .from_cols = lines,
                                .to = p->panels + row * p->words + first * panel});
}

static void many_rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_quantized_gemm *m = p->gemm;
  const int64_t col = task % p->col_tasks * p->task_cols, row = task / p->col_tasks * p->task_rows;
  const int64_t rows = lz_min64(p->task_rows, m->rows - row), panel = p->simd->panel;
  const int64_t per_word = m->takes_pairs ? 2 : 1, block_words = lz_even_block(p->words, BLOCK_DEPTH, 32);
  lz_dequantize_columns_args args = open_columns(p, col, scratch);
  float *weights = scratch + 2 * p->factor_floats, *sums = weights + p->task_cols * BLOCK_STRIDE;
  args.work.out = weights;
  args.work.out_stride = BLOCK_STRIDE;
  int64_t weight_rows[MOST_TASK_COLS], steps[BLOCK_DEPTH], sum_rows[MOST_TASK_COLS];
  lz_fill_multiples(weight_rows, MOST_TASK_COLS, BLOCK_STRIDE);
  lz_fill_multiples(steps, BLOCK_DEPTH, 1);
  lz_fill_multiples(sum_rows, MOST_TASK_COLS, p->task_rows);
  for (int64_t k = 0; k < p->words; k += block_words) {
    const int64_t words = lz_min64(block_words, p->words - k);
    args.work.first = k * per_word;
    args.work.end = (k + words) * per_word;
    p->simd->dequantize_columns(&args);
    p->simd->multiply(&(lz_multiply_args){.rows = args.work.cols,
                                          .cols = rows,
                                          .depth = words,
                                          .a = weights,
                                          .a_rows = weight_rows,
                                          .a_cols = steps,
                                          .b = p->panels + row * p->words + k * panel,
                                          .b_row_stride = panel,
                                          .b_panel_stride = p->words * panel,
                                          .c = sums,
                                          .c_rows = sum_rows,
                                          .accumulate = k > 0});
  }
  p->simd->transpose(&(lz_transpose_args){args.work.cols, rows, sums, p->task_rows,
                                          p->arrays->out + row * m->cols + col, m->cols});
}

static void cut_columns(plan *p, int64_t most, int64_t step) {
  p->task_cols = lz_even_block(p->gemm->cols, most, step);
  p->col_tasks = lz_ceil_div(p->gemm->cols, p->task_cols);
  p->factor_floats = lz_round_up(p->task_cols * (p->gemm->depth / p->gemm->group), LZ_MAX_LANES);
}

bool lz_quantized_gemm_by_columns(const lz_cpu *cpu, const lz_quantized_gemm *gemm,
                                  const lz_quantized_arrays *arrays) {
  const lz_simd *simd = cpu->simd;
  const double cycles = lz_quantized_gemm_cycles(simd, gemm);
  plan p = {simd, gemm, arrays, .words = gemm->takes_pairs ? gemm->depth / 2 : gemm->depth};
  if (gemm->rows <= simd->lanes && gemm->group % simd->lanes == 0 && !gemm->takes_pairs) {
    cut_columns(&p, FEW_TASK_COLS, LZ_QUANTIZED_LINES);
    return lz_cpu_run(cpu, &(lz_tasks){p.col_tasks, cycles, 2 * p.factor_floats, few_rows_task, &p});
  }

  p.task_rows = lz_even_block(gemm->rows, MOST_TASK_ROWS, simd->panel);
  const int64_t row_tasks = lz_ceil_div(gemm->rows, p.task_rows),
                panels = lz_ceil_div(gemm->rows, simd->panel);
  const int64_t share = gemm->cols * row_tasks / (4 * lz_cpu_threads_for(cpu, cycles));
  cut_columns(&p, lz_min64(MOST_TASK_COLS, lz_max64(share, 4 * LZ_TILE_ROWS)), 4 * LZ_TILE_ROWS);
  p.panels = lz_scratch_acquire(panels * simd->panel * p.words);
  const lz_tasks pack = {panels * lz_ceil_div(p.words, BLOCK_DEPTH), (double)(gemm->rows * p.words), 0,
                         pack_task, &p};
  const lz_tasks multiply = {row_tasks * p.col_tasks, cycles,
                             2 * p.factor_floats + p.task_cols * (BLOCK_STRIDE + p.task_rows), many_rows_task,
                             &p};
  const bool done = p.panels && lz_cpu_run(cpu, &pack) && lz_cpu_run(cpu, &multiply);
  lz_scratch_release(p.panels);
  return done;
}
