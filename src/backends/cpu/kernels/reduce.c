#include "backends/cpu/kernels/reduce.h"

#include "backends/cpu/kernels/columns.h"

// No lane adds more than 64 numbers in turn: longer rows go by chunks, and longer columns to columns.h.
enum { CHUNK = 1024, MOST_ROWS = 64, TASK_FLOATS = 16384 };

typedef struct {
  const lz_simd *simd;
  lz_reduction shape;
  const float *x;
  float *out;
  int64_t task_outer, pieces, piece_size;  // A task takes one piece of the chunks, or of the columns.
} plan;

static void rows_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t count = p->shape.count, first = task * p->task_outer;
  p->simd->reduce_rows(&(lz_reduce_args){lz_min64(p->task_outer, p->shape.outer - first), count, count,
                                         p->shape.is_max, p->x + first * count, p->out + first});
}

static void chunks_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t count = p->shape.count, row = task / p->pieces, first = task % p->pieces * p->piece_size;
  const int64_t size = lz_min64(p->piece_size, count - first), whole = size / CHUNK;
  const float *x = p->x + row * count + first;
  float *out = p->out + row * lz_ceil_div(count, CHUNK) + first / CHUNK;
  p->simd->reduce_rows(&(lz_reduce_args){whole, CHUNK, CHUNK, p->shape.is_max, x, out});
  if (size % CHUNK)
    p->simd->reduce_rows(
        &(lz_reduce_args){1, size % CHUNK, 0, p->shape.is_max, x + whole * CHUNK, out + whole});
}

static void columns_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t count = p->shape.count, inner = p->shape.inner;
  const int64_t first = task / p->pieces * p->task_outer, col = task % p->pieces * p->piece_size;
  for (int64_t i = first; i < lz_min64(first + p->task_outer, p->shape.outer); i++) {
    p->simd->reduce_columns(&(lz_reduce_args){count, lz_min64(p->piece_size, inner - col), inner,
                                              p->shape.is_max, p->x + i * count * inner + col,
                                              p->out + i * inner + col});
  }
}

static bool run_plan(const lz_cpu *cpu, plan *p, void (*task)(void *, int64_t, float *)) {
  const lz_reduction *r = &p->shape;
  const double cycles = (double)r->outer * (0.3 * (double)(r->count * r->inner) + 10);
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(r->outer, p->task_outer) * p->pieces, cycles, 0, task, p});
}

bool lz_reduction_run(const lz_cpu *cpu, const lz_reduction *reduction, const float *x, float *out) {
  lz_reduction r = *reduction;
  if (r.inner > 1 && r.count > MOST_ROWS && !r.is_max)
    return lz_columns_sum(cpu, (lz_columns){r.count, r.inner}, r.outer, x, out);
  if (r.inner > 1) {
    const int64_t cols = lz_even_block(r.inner, lz_max64(TASK_FLOATS / r.count, 64), 64);
    plan p = {cpu->simd, r, x, out, lz_ceil_div(TASK_FLOATS, r.count * cols), lz_ceil_div(r.inner, cols),
              cols};
    return run_plan(cpu, &p, columns_task);
  }
  float *held = NULL;
  bool done = true;
  for (; done && r.count > CHUNK; r.count = lz_ceil_div(r.count, CHUNK)) {
    float *parts = lz_scratch_acquire(r.outer * lz_ceil_div(r.count, CHUNK));
    plan p = {cpu->simd, r, x, parts, 1, lz_ceil_div(r.count, TASK_FLOATS), TASK_FLOATS};
    done = parts && run_plan(cpu, &p, chunks_task);
    lz_scratch_release(held);
    x = held = parts;
  }
  done =
      done && run_plan(cpu, &(plan){cpu->simd, r, x, out, lz_ceil_div(TASK_FLOATS, r.count), 1}, rows_task);
  lz_scratch_release(held);
  return done;
}
