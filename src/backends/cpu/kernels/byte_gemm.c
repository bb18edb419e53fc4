// The instruction takes an unsigned `a`. So 128 is added to a signed one, and one more row, of 128s, gives
// what that adds to each column's sums.
#include "backends/cpu/kernels/byte_gemm.h"

#include <string.h>

enum {
  MOST_DOT_ROWS = 8,
  DOT_COLS = 32,
  MOST_TASK_ROWS = 64 * LZ_TILE_ROWS,
  BLOCK_WORDS = 128,
  // For a few rows by a row-major `b`, each of whose rows is fetched as a stream.
  STREAMED_COLS = 512,
  STREAMED_DEPTH = 32,
  PREPARED_ROWS = 16
};

typedef struct {
  const lz_simd *simd;
  const lz_byte_gemm *gemm;
  const uint8_t *a;
  const int8_t *b;
  uint32_t *out;
  int32_t *words;  // The rows of `a`, and then the 128s.
  int64_t stride;  // Of those.
  bool takes_dots;
  int64_t task_rows, task_cols, col_tasks, block_words;
} plan;

static void prepare_row(const plan *p, int64_t row) {
  const int64_t depth = p->gemm->depth;
  const bool is_extra = row == p->gemm->rows;
  const uint8_t *restrict from = p->a + (is_extra ? 0 : row * depth);
  const uint8_t kept = is_extra ? 0 : 255, flipped = p->gemm->a_is_signed ? 128 : 0;
  void *to = memset(p->words + row * p->stride, 0, lz_float_bytes(p->stride));
  if (p->simd->bytes_in_word == 4) {
    for (int64_t k = 0; k < depth; k++) ((uint8_t *)to)[k] = (from[k] & kept) ^ flipped;
  } else {
    for (int64_t k = 0; k < depth; k++) ((uint16_t *)to)[k] = (from[k] & kept) ^ flipped;
  }
}

static void prepare_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  for (int64_t row = task * PREPARED_ROWS; row < lz_min64((task + 1) * PREPARED_ROWS, p->gemm->rows + 1);
       row++)
    prepare_row(p, row);
}

static void sum_dots(const plan *p, lz_multiply_bytes_args args, const int8_t *b, int64_t cols) {
  args.rows += p->gemm->a_is_signed;
  args.depth = p->gemm->depth;
  args.b_stride = p->gemm->b_col_stride;
  for (int64_t col = 0; col < cols; col += LZ_BYTE_LINES, args.out += LZ_BYTE_LINES) {
    args.cols = lz_min64(LZ_BYTE_LINES, cols - col);
    args.b = b + col * args.b_stride;
    p->simd->dot_bytes(&args);
  }
}

static void sum_tiles(const plan *p, lz_multiply_bytes_args args, const int8_t *b, int64_t cols,
                      int32_t *panel) {
  const lz_byte_gemm *m = p->gemm;
  const int64_t block_depth = p->block_words * p->simd->bytes_in_word;
  const int32_t *extra_row = p->words + m->rows * p->stride;
  uint32_t *sums = args.out;
  args.b = panel;
  for (int64_t k = 0; k < m->depth; k += block_depth, args.a += p->block_words) {
    args.depth = lz_min64(block_depth, m->depth - k);
    for (int64_t col = 0; col < cols; col += p->simd->panel) {
      p->simd->pack_bytes(&(lz_pack_bytes_args){b + k * m->b_row_stride + col * m->b_col_stride, args.depth,
                                                lz_min64(p->simd->panel, cols - col), m->b_row_stride,
                                                m->b_col_stride, panel});
      args.out = sums + col;
      p->simd->multiply_bytes(&args);
      if (!m->a_is_signed) continue;
      p->simd->multiply_bytes(&(lz_multiply_bytes_args){.rows = 1,
                                                        .depth = args.depth,
                                                        .a = extra_row,
                                                        .b = panel,
                                                        .out = args.out + args.rows * args.out_stride});
    }
  }
}

static void multiply_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_byte_gemm *m = p->gemm;
  const int64_t row = task / p->col_tasks * p->task_rows, rows = lz_min64(p->task_rows, m->rows - row);
  const int64_t col = task % p->col_tasks * p->task_cols, cols = lz_min64(p->task_cols, m->cols - col);
  uint32_t *sums = memset(scratch, 0, lz_float_bytes((rows + 1) * p->task_cols));
  const uint32_t *excess = sums + rows * p->task_cols;
  const lz_multiply_bytes_args args = {.rows = rows,
                                       .a = p->words + row * p->stride,
                                       .a_stride = p->stride,
                                       .out = sums,
                                       .out_stride = p->task_cols};
  const int8_t *b = p->b + col * m->b_col_stride;
  if (p->takes_dots) {
    sum_dots(p, args, b, cols);
  } else {
    sum_tiles(p, args, b, cols, (int32_t *)sums + (rows + 1) * p->task_cols);
  }
  for (int64_t i = 0; i < rows; i++) {
    uint32_t *restrict out = p->out + (row + i) * m->cols + col;
    for (int64_t j = 0; j < cols; j++) out[j] = sums[i * p->task_cols + j] - excess[j];
  }
}

bool lz_byte_gemm_run(const lz_cpu *cpu, const lz_byte_gemm *gemm, const uint8_t *a, const int8_t *b,
                      uint32_t *out) {
  const lz_simd *simd = cpu->simd;
  const int64_t in_vector = simd->bytes_in_word * simd->lanes;
  const double cycles = (double)(gemm->depth * gemm->cols) * (0.3 + (double)gemm->rows / (double)in_vector);
  plan p = {simd, gemm, a, b + gemm->b_offset,
            .takes_dots = gemm->rows <= MOST_DOT_ROWS && gemm->b_row_stride == 1};
  p.out = out;
  // An odd number of vectors, so that the rows spread over the cache.
  p.stride = (lz_ceil_div(gemm->depth, in_vector) | 1) * simd->lanes;
  const int64_t threads = lz_cpu_threads_for(cpu, cycles);
  p.task_cols = p.takes_dots ? DOT_COLS : LZ_MAX_PANEL;
  p.block_words = BLOCK_WORDS;
  if (gemm->rows <= MOST_DOT_ROWS && !p.takes_dots) {
    p.task_cols = lz_min64(STREAMED_COLS, lz_round_up(lz_ceil_div(gemm->cols, 2 * threads), LZ_MAX_PANEL));
    p.block_words = STREAMED_DEPTH / simd->bytes_in_word;
  }
  p.col_tasks = lz_ceil_div(gemm->cols, p.task_cols);
  const int64_t share = gemm->rows / lz_ceil_div(4 * threads, p.col_tasks);
  p.task_rows =
      lz_even_block(gemm->rows, lz_min64(lz_max64(share, 8 * LZ_TILE_ROWS), MOST_TASK_ROWS), LZ_TILE_ROWS);

  float *words = lz_scratch_acquire((gemm->rows + 1) * p.stride);
  p.words = (int32_t *)words;
  const lz_tasks prepare = {lz_ceil_div(gemm->rows + 1, PREPARED_ROWS),
                            (double)(gemm->rows * gemm->depth) / 4, 0, prepare_task, &p};
  const lz_tasks multiply = {lz_ceil_div(gemm->rows, p.task_rows) * p.col_tasks, cycles,
                             (p.task_rows + 1) * p.task_cols + BLOCK_WORDS * simd->panel, multiply_task, &p};
  const bool done = words && lz_cpu_run(cpu, &prepare) && lz_cpu_run(cpu, &multiply);
  lz_scratch_release(words);
  return done;
}
