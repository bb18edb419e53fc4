// GEMMs that are one block each. Nothing is planned or allocated, and a task's GEMMs share their offsets.
#include "backends/cpu/kernels/gemm_methods.h"

enum {
  MAX_SIDE = LZ_MAX_PANEL,
  MAX_STEPS = 1024,  // Of a vector each. Beyond that, choosing the better of c and its transpose pays.
  TASK_GEMMS = 64,
};

typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  int64_t batch;
} plan;

static int64_t steps_of(const lz_simd *simd, const lz_gemm *m) {
  return lz_nest_size(&m->a_layout.rows) * lz_nest_size(&m->a_layout.cols) *
         lz_ceil_div(lz_nest_size(&m->c_layout.cols), simd->lanes);
}

bool lz_gemm_is_small(const lz_simd *simd, const lz_gemm *gemm) {
  const lz_matrix_layout *a = &gemm->a_layout, *c = &gemm->c_layout;
  const int64_t longest = lz_max64(lz_max64(lz_nest_size(&a->rows), lz_nest_size(&a->cols)), c->cols.size[2]);
  return longest <= MAX_SIDE && lz_nest_is_contiguous(&c->cols) && !gemm->part_depth &&
         steps_of(simd, gemm) <= MAX_STEPS;
}

static void small_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_gemm *m = p->gemm;
  const lz_matrix_layout *a = &m->a_layout, *b = &m->b_layout, *c = &m->c_layout;
  const int64_t rows = lz_nest_size(&a->rows), depth = lz_nest_size(&a->cols), cols = c->cols.size[2];
  const int64_t first = task * TASK_GEMMS, end = lz_min64(first + TASK_GEMMS, p->batch),
                panel = p->simd->panel;
  int64_t a_rows[MAX_SIDE], a_cols[MAX_SIDE], b_rows[MAX_SIDE], b_cols[MAX_SIDE], c_rows[MAX_SIDE];
  _Alignas(LZ_CACHE_LINE) float packed[MAX_SIDE * MAX_SIDE];
  lz_nest_offsets(&a->rows, 0, rows, a_rows);
  lz_nest_offsets(&a->cols, 0, depth, a_cols);
  lz_nest_offsets(&c->rows, 0, rows, c_rows);
  const bool packs = m->b_element != LZ_ELEMENT_WORD || !lz_nest_is_contiguous(&b->cols) ||
                     (cols & (p->simd->lanes - 1)) || !lz_nest_is_even(&b->rows);
  if (packs) {
    lz_nest_offsets(&b->rows, 0, depth, b_rows);
    lz_nest_offsets(&b->cols, 0, cols, b_cols);
  }
  lz_pack_args pack = {depth, cols, NULL, b_rows, b_cols, packed, m->b_element};
  lz_multiply_args block = {.rows = rows,
                            .cols = cols,
                            .depth = depth,
                            .a_rows = a_rows,
                            .a_cols = a_cols,
                            .b_row_stride = packs ? panel : b->rows.stride[2],
                            .b_panel_stride = packs ? depth * panel : panel,
                            .c_rows = c_rows};
  for (int64_t i = first; i < end; i++) {
    const void *from = lz_gemm_b_at(p->simd, m, lz_nest_offset(&b->batch, i));
    if (packs && from != pack.from) {
      pack.from = from;
      p->simd->pack(&pack);
    }
    const int64_t c_offset = lz_nest_offset(&c->batch, i);
    block.a = m->a + lz_nest_offset(&a->batch, i);
    block.b = packs ? packed : from;
    block.c = m->c + c_offset;
    block.epilogue = lz_epilogue_at(&m->epilogue, i * m->epilogue_batch_stride, c_offset);
    p->simd->multiply(&block);
  }
}

bool lz_gemm_run_small(const lz_cpu *cpu, const lz_gemm *gemm) {
  plan p = {cpu->simd, gemm, lz_nest_size(&gemm->c_layout.batch)};
  const double cycles = (double)p.batch * (double)(100 + steps_of(cpu->simd, gemm));
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(p.batch, TASK_GEMMS), cycles, 0, small_task, &p});
}
