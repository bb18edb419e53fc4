// A GEMM with a few rows or columns, whose operands both lie along the summed dimension. It is bound by
// reading the large one, so nothing is packed.
#include "backends/cpu/kernels/gemm.h"

enum { TASK_LINES = 16 * LZ_DOTS_MANY };

typedef struct {
  const float *data;
  const lz_nest *batch, *lines;
  int64_t count;
} side;

typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  side few, many;
  bool has_few_rows;
} plan;

static void store(const lz_gemm *m, int64_t batch, int64_t channel, int64_t at, float sum) {
  const lz_epilogue e = lz_epilogue_at(&m->epilogue, batch * m->epilogue_batch_stride + channel, at);
  if (e.bias) sum += *e.bias;
  if (e.scale) sum *= *e.scale;
  if (e.shift) sum += *e.shift;
  if (e.residual) sum += *e.residual;
  m->c[at] = e.relu && sum < 0 ? 0 : sum;
}

static void dots_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_matrix_layout *c = &p->gemm->c_layout;
  const int64_t pieces = lz_ceil_div(p->many.count, TASK_LINES), batch = task / pieces;
  const int64_t first = task % pieces * TASK_LINES, count = lz_min64(TASK_LINES, p->many.count - first);
  const int64_t c_batch = lz_nest_offset(&c->batch, batch);
  const float *many = p->many.data + lz_nest_offset(p->many.batch, batch);
  int64_t lines[TASK_LINES] = {0}, c_many[TASK_LINES] = {0}, c_few[LZ_DOTS_FEW] = {0};
  lz_nest_offsets(p->many.lines, first, count, lines);
  lz_nest_offsets(p->has_few_rows ? &c->cols : &c->rows, first, count, c_many);
  lz_nest_offsets(p->has_few_rows ? &c->rows : &c->cols, 0, p->few.count, c_few);
  float sums[LZ_DOTS_FEW * LZ_DOTS_MANY];
  lz_dots_args args = {p->few.count, lz_nest_size(&p->gemm->a_layout.cols), .out = sums,
                       .ahead = LZ_DOTS_MANY * p->many.lines->stride[LZ_NEST_RANK - 1]};
  for (int64_t i = 0; i < p->few.count; i++)
    args.few[i] = p->few.data + lz_nest_offset(p->few.batch, batch) + lz_nest_offset(p->few.lines, i);
  for (int64_t line = 0; line < count; line += LZ_DOTS_MANY) {
    for (int64_t j = 0; j < LZ_DOTS_MANY; j++) args.many[j] = many + lines[lz_min64(line + j, count - 1)];
    p->simd->dots(&args);
    for (int64_t i = 0; i < p->few.count; i++) {
      for (int64_t j = line; j < lz_min64(line + LZ_DOTS_MANY, count); j++) {
        store(p->gemm, batch, p->has_few_rows ? first + j : i, c_batch + c_few[i] + c_many[j],
              sums[i * LZ_DOTS_MANY + j - line]);
      }
    }
  }
}

bool lz_gemm_run_as_dots(const lz_cpu *cpu, const lz_gemm *gemm) {
  const lz_matrix_layout *a = &gemm->a_layout, *b = &gemm->b_layout;
  const side rows = {gemm->a, &a->batch, &a->rows, lz_nest_size(&a->rows)};
  const side cols = {gemm->b, &b->batch, &b->cols, lz_nest_size(&b->cols)};
  const bool has_few_rows = rows.count <= cols.count;
  plan p = {cpu->simd, gemm, has_few_rows ? rows : cols, has_few_rows ? cols : rows, has_few_rows};
  const int64_t batch = lz_nest_size(&a->batch);
  const double cycles = (double)(batch * p.many.count) * (20 + 0.5 * (double)lz_nest_size(&a->cols));
  return lz_cpu_run(cpu,
                    &(lz_tasks){batch * lz_ceil_div(p.many.count, TASK_LINES), cycles, 0, dots_task, &p});
}
