// A GEMM with a few rows or columns, whose operands both lie along the summed dimension. It is bound by
// reading the large one, so nothing is packed.
#include "backends/cpu/kernels/gemm_methods.h"

enum {
  MOST_FEW = 28,
  MOST_TASK_LINES = 128,
  TASK_BYTES = 32 << 10,
  ALWAYS_FEW = 4,
  LEAST_DEPTH = 64,
};

typedef struct {
  const void *data;
  const lz_nest *batch, *lines, *c_lines;
  int64_t count;
} side;

typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  side few, many;
  bool has_few_rows;
  int64_t task_lines, pieces;
  int64_t few_lines[MOST_FEW], c_few[MOST_FEW];
} plan;

static bool has_few_rows(const lz_gemm *gemm) {
  return gemm->b_element != LZ_ELEMENT_WORD ||
         lz_nest_size(&gemm->c_layout.rows) <= lz_nest_size(&gemm->c_layout.cols);
}

bool lz_gemm_suits_dots(const lz_simd *simd, const lz_gemm *gemm) {
  const lz_matrix_layout *a = &gemm->a_layout, *b = &gemm->b_layout;
  const int64_t rows = lz_nest_size(&a->rows), depth = lz_nest_size(&a->cols);
  if (gemm->part_depth || depth < LEAST_DEPTH || !lz_nest_is_contiguous(&a->cols) ||
      !lz_nest_is_contiguous(&b->rows))
    return false;
  if (!has_few_rows(gemm)) return lz_nest_size(&b->cols) <= ALWAYS_FEW && lz_nest_is_even(&a->rows);
  // Adding up the lanes of each sum must cost less than packing would, and the rows must stay in a cache.
  const int64_t most = lz_min64(MOST_FEW, lz_min64(depth / simd->lanes, lz_max64(12, (1 << 15) / depth)));
  return lz_nest_is_even(&b->cols) && rows <= lz_max64(ALWAYS_FEW, most);
}

// Stores the sums with one of the few vectors.
static void store(const plan *p, int64_t batch, int64_t few, int64_t first, int64_t count, float *sums) {
  const lz_gemm *m = p->gemm;
  const int64_t at = lz_nest_offset(&m->c_layout.batch, batch) + p->c_few[few],
                channel = batch * m->epilogue_batch_stride;
  if (p->has_few_rows && lz_nest_is_contiguous(p->many.c_lines)) {
    const lz_epilogue epilogue = lz_epilogue_at(&m->epilogue, channel + first, at + first);
    lz_gemm_store_row(&epilogue, NULL, count, sums, m->c + at + first);
    return;
  }
  for (int64_t j = 0; j < count; j++) {
    const int64_t offset = at + lz_nest_offset(p->many.c_lines, first + j);
    const lz_epilogue epilogue =
        lz_epilogue_at(&m->epilogue, channel + (p->has_few_rows ? first + j : few), offset);
    lz_gemm_store_row(&epilogue, NULL, 1, sums + j, m->c + offset);
  }
}

// They are as far away as the weights.
static void fetch_channels(const lz_epilogue *epilogue, int64_t first, int64_t count) {
  for (int64_t j = first; j < first + count; j += LZ_CACHE_LINE / (int64_t)sizeof(float)) {
    if (epilogue->bias) __builtin_prefetch(epilogue->bias + j);
    if (epilogue->scale) __builtin_prefetch(epilogue->scale + j);
  }
}

static void dots_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_gemm *m = p->gemm;
  const int64_t batch = task / p->pieces, first = task % p->pieces * p->task_lines;
  const int64_t count = lz_min64(p->task_lines, p->many.count - first), stride = p->many.lines->stride[2];
  const int64_t offset = lz_nest_offset(p->many.batch, batch) + first * stride;
  if (p->has_few_rows) fetch_channels(&m->epilogue, batch * m->epilogue_batch_stride + first, count);
  float sums[MOST_FEW * MOST_TASK_LINES];
  p->simd->dots(&(lz_dots_args){.many = {(const char *)p->many.data + offset * lz_gemm_b_bytes(p->simd, m),
                                         m->b_element, count, m->a_layout.cols.size[2], stride},
                                .few_count = p->few.count,
                                .few = (const float *)p->few.data + lz_nest_offset(p->few.batch, batch),
                                .few_lines = p->few_lines,
                                .out = sums,
                                .out_stride = p->task_lines});
  for (int64_t i = 0; i < p->few.count; i++) store(p, batch, i, first, count, sums + i * p->task_lines);
}

bool lz_gemm_run_as_dots(const lz_cpu *cpu, const lz_gemm *gemm) {
  const lz_matrix_layout *a = &gemm->a_layout, *b = &gemm->b_layout, *c = &gemm->c_layout;
  const side rows = {gemm->a, &a->batch, &a->rows, &c->rows, lz_nest_size(&a->rows)};
  const side cols = {gemm->b, &b->batch, &b->cols, &c->cols, lz_nest_size(&b->cols)};
  const bool by_rows = has_few_rows(gemm);
  plan p = {cpu->simd, gemm, by_rows ? rows : cols, by_rows ? cols : rows, by_rows};
  lz_nest_offsets(p.few.lines, 0, p.few.count, p.few_lines);
  lz_nest_offsets(p.few.c_lines, 0, p.few.count, p.c_few);

  const int64_t batch = lz_nest_size(&a->batch), depth = lz_nest_size(&a->cols);
  const int64_t line_bytes = depth * lz_gemm_b_bytes(cpu->simd, gemm),
                line_cycles = line_bytes / 8 + p.few.count * (4 + depth / cpu->simd->lanes / 2);
  const double cycles = (double)(batch * p.many.count * line_cycles);
  // Short tasks end together, but each costs a pause in the reading.
  const int64_t even_share = batch * p.many.count / (16 * lz_cpu_threads_for(cpu, cycles));
  const int64_t wanted = lz_min64(MOST_TASK_LINES, lz_max64(even_share, TASK_BYTES / line_bytes + 1));
  p.task_lines = lz_even_block(p.many.count, wanted, LZ_LINES_AT_ONCE);
  p.pieces = lz_ceil_div(p.many.count, p.task_lines);
  return lz_cpu_run(cpu, &(lz_tasks){batch * p.pieces, cycles, 0, dots_task, &p});
}
