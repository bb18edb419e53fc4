#include <string.h>

#include "backends/cpu/kernels/gemm_methods.h"
#include "backends/cpu/reference/half.h"

enum { GATHER_ROWS = 32, GATHER_COLS = 128 };

typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  const float *parts;
  int64_t part_count, rows, cols;
  bool swapped;
} gathering;

// Sums the parts of a block of `c` into rows of `cols` floats. `spare` has as much room as `out_sums`.
static void gather_block(const gathering *g, const float *parts, int64_t rows, int64_t cols, float *spare,
                         float *restrict out_sums) {
  for (int64_t part = 0; part < g->part_count; part++, parts += g->rows * g->cols) {
    float *to = part ? spare : out_sums;
    if (g->swapped) g->simd->transpose(&(lz_transpose_args){cols, rows, parts, g->rows, to, cols});
    for (int64_t i = 0; !g->swapped && i < rows; i++)
      memcpy(to + i * cols, parts + i * g->cols, lz_float_bytes(cols));
    for (int64_t j = 0; part && j < rows * cols; j++) out_sums[j] += spare[j];
  }
}

static void round_if(bool rounds, int64_t count, float *sums) {
  for (int64_t j = 0; rounds && j < count; j++) sums[j] = lz_widen_BF16(lz_narrow_BF16(sums[j]));
}

void lz_gemm_store_row(const lz_epilogue *epilogue, const int64_t *offsets, int64_t count,
                       float *restrict sums, float *to) {
  round_if(epilogue->rounds & LZ_ROUND_SUM, count, sums);
  for (int64_t j = 0; epilogue->bias && j < count; j++) sums[j] += epilogue->bias[j];
  round_if(epilogue->rounds & LZ_ROUND_BIASED, count, sums);
  for (int64_t j = 0; epilogue->scale && j < count; j++) sums[j] *= epilogue->scale[j];
  for (int64_t j = 0; epilogue->shift && j < count; j++) sums[j] += epilogue->shift[j];
  round_if(epilogue->rounds & LZ_ROUND_SHIFTED, count, sums);
  for (int64_t j = 0; epilogue->residual && j < count; j++)
    sums[j] += epilogue->residual[offsets ? offsets[j] : j];
  round_if(epilogue->rounds & LZ_ROUND_WITH_RESIDUAL, count, sums);
  for (int64_t j = 0; epilogue->relu && j < count; j++) sums[j] = sums[j] < 0 ? 0 : sums[j];
  if (!offsets) memcpy(to, sums, lz_float_bytes(count));
  for (int64_t j = 0; offsets && j < count; j++) to[offsets[j]] = sums[j];
}

// Whether each row of `c` is the transpose of a small matrix, as a filter is of its taps by its channels.
static bool rows_are_transposes(const lz_gemm *m) {
  const lz_nest *cols = &m->c_layout.cols;
  const lz_epilogue *e = &m->epilogue;
  return cols->size[0] == 1 && cols->stride[1] == 1 && cols->stride[2] == cols->size[1] && !e->bias &&
         !e->scale && !e->shift && !e->residual && !e->relu && !e->rounds;
}

static void transpose_task(void *context, int64_t task, float *scratch) {
  const gathering *g = context;
  const lz_matrix_layout *c = &g->gemm->c_layout;
  const int64_t batch = task / g->rows, row = task % g->rows, *size = c->cols.size;
  const float *sums = g->parts + (batch * g->part_count * g->rows + row) * g->cols;
  if (g->part_count > 1) {
    gather_block(g, sums, 1, g->cols, scratch + g->cols, scratch);
    sums = scratch;
  }
  float *to = g->gemm->c + lz_nest_offset(&c->batch, batch) + lz_nest_offset(&c->rows, row);
  g->simd->transpose(&(lz_transpose_args){size[1], size[2], sums, size[2], to, size[1]});
}

static void gather_task(void *context, int64_t task, float *scratch) {
  const gathering *g = context;
  const lz_gemm *m = g->gemm;
  const int64_t row_tasks = lz_ceil_div(g->rows, GATHER_ROWS), batch = task / row_tasks;
  const int64_t first = task % row_tasks * GATHER_ROWS, rows = lz_min64(GATHER_ROWS, g->rows - first);
  const int64_t c_offset = lz_nest_offset(&m->c_layout.batch, batch);
  const float *parts = g->parts + batch * g->part_count * g->rows * g->cols;
  const bool is_in_order = lz_nest_is_contiguous(&m->c_layout.cols);
  int64_t c_rows[GATHER_ROWS] = {0}, c_cols[GATHER_COLS] = {0};
  lz_nest_offsets(&m->c_layout.rows, first, rows, c_rows);
  for (int64_t col = 0; col < g->cols; col += GATHER_COLS) {
    const int64_t cols = lz_min64(GATHER_COLS, g->cols - col);
    if (!is_in_order) lz_nest_offsets(&m->c_layout.cols, col, cols, c_cols);
    gather_block(g, parts + (g->swapped ? col * g->rows + first : first * g->cols + col), rows, cols,
                 scratch + GATHER_ROWS * GATHER_COLS, scratch);
    for (int64_t i = 0; i < rows; i++) {
      const int64_t at = c_offset + c_rows[i] + (is_in_order ? col : 0);
      const lz_epilogue epilogue = lz_epilogue_at(&m->epilogue, batch * m->epilogue_batch_stride + col, at);
      lz_gemm_store_row(&epilogue, is_in_order ? NULL : c_cols, cols, scratch + i * cols, m->c + at);
    }
  }
}

bool lz_gemm_gather(const lz_cpu *cpu, const lz_gemm *gemm, const float *parts, int64_t part_count,
                    bool swapped) {
  const lz_matrix_layout *c = &gemm->c_layout;
  const int64_t batch = lz_nest_size(&c->batch), rows = lz_nest_size(&c->rows), cols = lz_nest_size(&c->cols);
  gathering g = {cpu->simd, gemm, parts, part_count, rows, cols, swapped};
  const double cycles = (double)(batch * part_count * rows * cols);
  if (!swapped && rows_are_transposes(gemm))
    return lz_cpu_run(cpu, &(lz_tasks){batch * rows, cycles, 2 * cols, transpose_task, &g});
  return lz_cpu_run(cpu, &(lz_tasks){batch * lz_ceil_div(rows, GATHER_ROWS), cycles,
                                     2 * GATHER_ROWS * GATHER_COLS, gather_task, &g});
}
