// A quantized GEMM whose weights lie across the summed dimension, or in tiles that are turned that way. A
// task takes one block of columns.
#include <string.h>

#include "backends/cpu/kernels/quantized.h"

enum {
  BLOCK_DEPTH = 256,    // Whole tiles.
  STREAMED_DEPTH = 32,  // Of bytes, whose rows are far apart and each fetched as a stream.
  STREAMED_COLS = 256,
  MOST_TASK_ROWS = 64 * LZ_TILE_ROWS,
  BYTES_AHEAD = 2048,
  CODES_IN_WORD = 8,
};

typedef struct {
  const lz_simd *simd;
  const lz_quantized_gemm *gemm;
  const lz_quantized_arrays *arrays;
  bool has_few_rows;
  int64_t task_rows, task_cols, col_tasks, block_depth;
  int64_t stride;  // Of a task's floats: its columns, in whole strips.
} plan;

static lz_dequantize_rows_args open_block(const plan *p, int64_t col) {
  const lz_quantized_gemm *m = p->gemm;
  const int64_t cols = lz_min64(p->task_cols, m->cols - col);
  const bool is_narrower = m->layout == LZ_CODES_HALVES && cols < m->width;
  lz_dequantize_rows_args args = {.work = lz_dequantizing_of(m, cols),
                                  .layout = is_narrower ? LZ_CODES_NEIGHBOURS : (lz_code_layout)m->layout,
                                  .tile_runs = m->width,
                                  .scales = p->arrays->scales,
                                  .zeros = p->arrays->zeros,
                                  .scale_element = (lz_element)m->scale_element,
                                  .zero_element = (lz_element)m->zero_element,
                                  .first_col = col,
                                  .all_cols = m->cols};
  args.work.out_stride = p->stride;
  return args;
}

// A tile has `run` words of each of 8 columns.
static void transpose_tiles(const plan *p, lz_dequantize_rows_args *args, float *spare) {
  const int64_t run = 4 * p->gemm->width, line = p->gemm->depth / CODES_IN_WORD;
  const int64_t words = (args->work.end - args->work.first) / CODES_IN_WORD, cols = args->work.cols;
  int64_t steps[BLOCK_DEPTH / CODES_IN_WORD], lines[LZ_MAX_PANEL];
  lz_fill_multiples(steps, run, 1);
  for (int64_t j = 0; j < cols; j++) lines[j] = (j & -8) * line + (j & 7) * run;
  const float *from = (const float *)p->arrays->codes + args->first_col * line + args->work.first;
  if (cols < p->task_cols) memset(spare, 0, lz_float_bytes(words * p->task_cols));
  for (int64_t word = 0; word < words; word += run) {
    p->simd->pack(&(lz_pack_args){.rows = run,
                                  .cols = cols,
                                  .from = from + 8 * word,
                                  .from_rows = steps,
                                  .from_cols = lines,
                                  .to = spare + word * p->task_cols});
  }
  args->codes = (const uint8_t *)spare;
  args->row_bytes = (int64_t)lz_float_bytes(p->task_cols);
}

// Points at the codes of the rows that `args` asks for, or at a copy in `spare` whose rows are whole strips.
static void find_codes(const plan *p, lz_dequantize_rows_args *args, float *spare) {
  const lz_quantized_gemm *m = p->gemm;
  const lz_dequantizing *work = &args->work;
  if (m->layout == LZ_CODES_TILES) {
    transpose_tiles(p, args, spare);
    return;
  }
  const bool is_bytes = m->layout == LZ_CODES_BY_ROW;
  const int64_t row_bytes = is_bytes ? m->cols : work->cols / 2;
  const uint8_t *codes = p->arrays->codes + work->first * row_bytes +
                         (is_bytes ? args->first_col : args->first_col * m->depth / 2);
  args->codes = codes;
  args->row_bytes = row_bytes;
  args->bytes_ahead = is_bytes ? STREAMED_DEPTH * row_bytes : BYTES_AHEAD;
  if (work->cols % (2 * p->simd->lanes) == 0) return;
  uint8_t *copy = memset(spare, 0, (size_t)((work->end - work->first) * p->stride));
  for (int64_t k = 0; k < work->end - work->first; k++)
    memcpy(copy + k * p->stride, codes + k * row_bytes, (size_t)(is_bytes ? work->cols : row_bytes));
  args->codes = copy;
  args->row_bytes = p->stride;
  args->bytes_ahead = 0;
}

static void few_rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_quantized_gemm *m = p->gemm;
  lz_dequantize_rows_args args = open_block(p, task * p->task_cols);
  lz_dequantizing *work = &args.work;
  memset(scratch, 0, lz_float_bytes(m->rows * p->stride));
  for (work->first = 0; work->first < m->depth; work->first = work->end) {
    work->end = lz_min64(work->first + p->block_depth, m->depth);
    find_codes(p, &args, scratch + m->rows * p->stride);
    for (int64_t row = 0; row < m->rows; row += LZ_QUANTIZED_FEW) {
      work->few_count = lz_min64(LZ_QUANTIZED_FEW, m->rows - row);
      work->few = p->arrays->x + row * m->depth;
      work->out = scratch + row * p->stride;
      p->simd->dequantize_rows(&args);
    }
  }
  for (int64_t i = 0; i < m->rows; i++)
    memcpy(p->arrays->out + i * m->cols + args.first_col, scratch + i * p->stride,
           lz_float_bytes(work->cols));
}

static void many_rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_quantized_gemm *m = p->gemm;
  const int64_t row = task / p->col_tasks * p->task_rows, rows = lz_min64(p->task_rows, m->rows - row);
  lz_dequantize_rows_args args = open_block(p, task % p->col_tasks * p->task_cols);
  lz_dequantizing *work = &args.work;
  int64_t x_rows[MOST_TASK_ROWS], steps[BLOCK_DEPTH], out_rows[MOST_TASK_ROWS];
  lz_fill_multiples(x_rows, rows, m->depth);
  lz_fill_multiples(steps, BLOCK_DEPTH, 1);
  lz_fill_multiples(out_rows, rows, m->cols);
  work->out = scratch;
  for (work->first = 0; work->first < m->depth; work->first = work->end) {
    work->end = lz_min64(work->first + p->block_depth, m->depth);
    find_codes(p, &args, scratch + p->block_depth * p->stride);
    p->simd->dequantize_rows(&args);
    p->simd->multiply(&(lz_multiply_args){.rows = rows,
                                          .cols = work->cols,
                                          .depth = work->end - work->first,
                                          .a = p->arrays->x + row * m->depth + work->first,
                                          .a_rows = x_rows,
                                          .a_cols = steps,
                                          .b = scratch,
                                          .b_row_stride = p->stride,
                                          .b_panel_stride = p->simd->panel,
                                          .c = p->arrays->out + row * m->cols + args.first_col,
                                          .c_rows = out_rows,
                                          .accumulate = work->first > 0});
  }
}

bool lz_quantized_gemm_by_rows(const lz_cpu *cpu, const lz_quantized_gemm *gemm,
                               const lz_quantized_arrays *arrays) {
  const double cycles = lz_quantized_gemm_cycles(cpu->simd, gemm);
  const int64_t threads = lz_cpu_threads_for(cpu, cycles);
  plan p = {cpu->simd,
            gemm,
            arrays,
            .has_few_rows = gemm->rows <= 2 * LZ_QUANTIZED_FEW,
            .task_cols = gemm->width,
            .block_depth = BLOCK_DEPTH};
  if (gemm->layout == LZ_CODES_TILES) p.task_cols = cpu->simd->panel;
  if (gemm->layout == LZ_CODES_BY_ROW) p.task_cols = LZ_MAX_PANEL;
  if (gemm->layout == LZ_CODES_BY_ROW && p.has_few_rows) {
    p.task_cols = lz_min64(STREAMED_COLS, lz_round_up(lz_ceil_div(gemm->cols, 2 * threads), LZ_MAX_PANEL));
    p.block_depth = STREAMED_DEPTH;
  }
  p.col_tasks = lz_ceil_div(gemm->cols, p.task_cols);
  p.stride = lz_round_up(p.task_cols, 2 * cpu->simd->lanes);
  const int64_t spare = p.block_depth * p.stride / (int64_t)sizeof(float);
  if (p.has_few_rows)
    return lz_cpu_run(cpu,
                      &(lz_tasks){p.col_tasks, cycles, gemm->rows * p.stride + spare, few_rows_task, &p});

  // Each task dequantizes its block again, so rows are only cut for threads that would be idle.
  const int64_t share = lz_max64(gemm->rows / lz_ceil_div(4 * threads, p.col_tasks), 8 * LZ_TILE_ROWS);
  p.task_rows = lz_even_block(gemm->rows, lz_min64(share, MOST_TASK_ROWS), LZ_TILE_ROWS);
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(gemm->rows, p.task_rows) * p.col_tasks, cycles,
                                     p.block_depth * p.stride + spare, many_rows_task, &p});
}
