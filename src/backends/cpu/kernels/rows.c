#include "backends/cpu/kernels/rows.h"

#include <string.h>

// ---- Blocks of rows, as float32. Those of 16 bits pass through scratch memory. ----

enum { BLOCK_FLOATS = 2048, MOST_ARRAYS = 2 };

typedef struct {
  int64_t task, first_row, rows;
  const float *in[MOST_ARRAYS], *vectors[MOST_ARRAYS];
  float *out[MOST_ARRAYS];
} block;

typedef struct plan {
  lz_columns shape;
  double cycles;  // For an element.
  void (*run)(const struct plan *p, const block *b);
  const void *context;
  lz_floats in[MOST_ARRAYS], vectors[MOST_ARRAYS], out[MOST_ARRAYS];
  // From cut_rows:
  const lz_simd *simd;
  int64_t task_rows, block_rows, tasks;
} plan;

static double plan_cycles(const plan *p) {
  return (double)p->shape.rows * (p->cycles * (double)p->shape.cols + 40);
}

static void cut_rows(const lz_cpu *cpu, plan *p) {
  const int64_t threads = lz_cpu_threads_for(cpu, plan_cycles(p));
  p->simd = cpu->simd;
  p->task_rows = lz_min64(256, lz_ceil_div(p->shape.rows, threads > 1 ? 8 * threads : 1));
  p->block_rows = lz_min64(p->task_rows, lz_max64(1, BLOCK_FLOATS / p->shape.cols));
  p->tasks = lz_ceil_div(p->shape.rows, p->task_rows);
}

static bool is_staged(lz_floats array) { return array.data && array.element != LZ_ELEMENT_WORD; }

// Where `count` floats of the array are worked on, from `first` on.
static float *place_of(lz_floats array, int64_t first, int64_t count, float **scratch) {
  if (!is_staged(array)) return array.data ? (float *)array.data + first : NULL;
  *scratch += lz_round_up(count, LZ_MAX_LANES);
  return *scratch - lz_round_up(count, LZ_MAX_LANES);
}

static const float *read_floats(const plan *p, lz_floats array, int64_t first, int64_t count,
                                float **scratch) {
  float *floats = place_of(array, first, count, scratch);
  if (is_staged(array))
    p->simd->widen_halves(&(lz_cast_args){count, array.element, (uint16_t *)array.data + first, floats});
  return floats;
}

static void rows_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const int64_t cols = p->shape.cols, end = lz_min64((task + 1) * p->task_rows, p->shape.rows);
  block b = {task, task * p->task_rows};
  for (int i = 0; i < MOST_ARRAYS; i++) b.vectors[i] = read_floats(p, p->vectors[i], 0, cols, &scratch);
  for (; b.first_row < end; b.first_row += b.rows) {
    b.rows = lz_min64(p->block_rows, end - b.first_row);
    const int64_t first = b.first_row * cols, count = b.rows * cols;
    float *unused = scratch;
    for (int i = 0; i < MOST_ARRAYS; i++) {
      b.in[i] = read_floats(p, p->in[i], first, count, &unused);
      b.out[i] = place_of(p->out[i], first, count, &unused);
    }
    p->run(p, &b);
    for (int i = 0; i < MOST_ARRAYS; i++) {
      if (!is_staged(p->out[i])) continue;
      uint16_t *halves = (uint16_t *)p->out[i].data + first;
      p->simd->narrow_to_halves(&(lz_cast_args){count, p->out[i].element, b.out[i], halves});
    }
  }
}

static bool run_rows(const lz_cpu *cpu, plan *p) {
  if (!p->tasks) cut_rows(cpu, p);
  int64_t floats = 0;
  for (int i = 0; i < MOST_ARRAYS; i++) {
    floats += (is_staged(p->in[i]) + is_staged(p->out[i])) *
              lz_round_up(p->block_rows * p->shape.cols, LZ_MAX_LANES);
    floats += is_staged(p->vectors[i]) * lz_round_up(p->shape.cols, LZ_MAX_LANES);
  }
  return lz_cpu_run(cpu, &(lz_tasks){p->tasks, plan_cycles(p), floats, rows_task, p});
}

// ---- Layer normalization ----

static void normalize_block(const plan *p, const block *b) {
  const lz_row_norm *n = p->context;
  p->simd->layer_norm(&(lz_norm_rows_args){.rows = b->rows,
                                           .width = p->shape.cols,
                                           .x = b->in[0],
                                           .scale = b->vectors[0],
                                           .bias = b->vectors[1],
                                           .epsilon = n->epsilon,
                                           .out = b->out[0],
                                           .mean = n->mean + b->first_row,
                                           .inverse_std = n->inverse_std + b->first_row});
}

bool lz_rows_normalize(const lz_cpu *cpu, lz_columns shape, const lz_row_norm *norm) {
  return run_rows(cpu, &(plan){shape, 1, normalize_block, norm, .in = {norm->x},
                               .vectors = {norm->scale, norm->bias}, .out = {norm->y}});
}

// In its context, `dscale` and `dbias` have a row for each task.
static void gradient_block(const plan *p, const block *b) {
  const lz_row_norm_gradient *g = p->context;
  const int64_t cols = p->shape.cols;
  float *dscale = g->dscale + b->task * cols, *dbias = g->dbias + b->task * cols;
  if (b->first_row == b->task * p->task_rows) {
    memset(dscale, 0, lz_float_bytes(cols));
    memset(dbias, 0, lz_float_bytes(cols));
  }
  p->simd->layer_norm_gradient(&(lz_norm_rows_args){.rows = b->rows,
                                                    .width = cols,
                                                    .x = b->in[0],
                                                    .dy = b->in[1],
                                                    .scale = b->vectors[0],
                                                    .out = b->out[0],
                                                    .mean = g->mean + b->first_row,
                                                    .inverse_std = g->inverse_std + b->first_row,
                                                    .dscale = dscale,
                                                    .dbias = dbias});
}

bool lz_rows_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_row_norm_gradient *gradient) {
  lz_row_norm_gradient g = *gradient;
  plan p = {shape, 1.5, gradient_block, &g, .in = {g.x, g.dy}, .vectors = {g.scale}, .out = {g.dx}};
  cut_rows(cpu, &p);
  // More than a few rows in one sum would lose too much to rounding.
  p.task_rows = lz_min64(p.task_rows, lz_max64(16, shape.rows / 8));
  p.tasks = lz_ceil_div(shape.rows, p.task_rows);
  if (p.tasks == 1) return run_rows(cpu, &p);
  const lz_columns parts = {p.tasks, shape.cols};
  g.dscale = lz_scratch_acquire(2 * p.tasks * shape.cols);
  if (!g.dscale) return false;
  g.dbias = g.dscale + p.tasks * shape.cols;
  const bool done = run_rows(cpu, &p) && lz_columns_sum(cpu, parts, 1, g.dscale, gradient->dscale) &&
                    lz_columns_sum(cpu, parts, 1, g.dbias, gradient->dbias);
  lz_scratch_release(g.dscale);
  return done;
}

// ---- By the root mean square ----

static void rms_block(const plan *p, const block *b) {
  const lz_rms_norm *n = p->context;
  p->simd->rms_norm(&(lz_norm_rows_args){.rows = b->rows,
                                         .width = p->shape.cols,
                                         .x = b->in[0],
                                         .scale = b->vectors[0],
                                         .epsilon = n->epsilon,
                                         .out = b->out[0],
                                         .inverse_std = n->inverse_rms + b->first_row,
                                         .rounding = n->unit.element,
                                         .unit = b->out[1]});
}

bool lz_rows_divide_by_rms(const lz_cpu *cpu, lz_columns shape, const lz_rms_norm *norm) {
  return run_rows(cpu, &(plan){shape, 0.7, rms_block, norm, .in = {norm->x}, .vectors = {norm->scale},
                               .out = {norm->y, norm->unit}});
}

// ---- Softmax ----

static const double SOFTMAX_CYCLES = 1.5;

static void softmax_block(const plan *p, const block *b) {
  const lz_softmax_form *f = p->context;
  p->simd->softmax(
      &(lz_softmax_args){b->rows, f->length, 1, f->is_log, f->is_safe, b->in[0], b->in[1], b->out[0]});
}

typedef struct {
  const lz_simd *simd;
  lz_softmax_args first_matrix;
  int64_t outer, task_outer, pieces, task_cols;
} columns_plan;

static void columns_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const columns_plan *p = context;
  const int64_t first = task / p->pieces * p->task_outer, col = task % p->pieces * p->task_cols;
  for (int64_t matrix = first; matrix < lz_min64(first + p->task_outer, p->outer); matrix++) {
    lz_softmax_args part = p->first_matrix;
    const int64_t at = matrix * part.length * part.stride + col;
    part.count = lz_min64(p->task_cols, part.stride - col);
    part.x += at;
    part.out += at;
    if (part.dy) part.dy += at;
    p->simd->softmax(&part);
  }
}

bool lz_rows_softmax(const lz_cpu *cpu, const lz_softmax_form *form, lz_floats x, lz_floats dy,
                     lz_floats out) {
  enum { TASK_FLOATS = 32768 };
  const lz_softmax_form f = *form;
  if (f.inner == 1) {
    return run_rows(
        cpu, &(plan){{f.outer, f.length}, SOFTMAX_CYCLES, softmax_block, form, .in = {x, dy}, .out = {out}});
  }
  const int64_t cols = lz_even_block(f.inner, lz_max64(TASK_FLOATS / f.length, 128), LZ_MAX_LANES);
  columns_plan p = {.simd = cpu->simd,
                    .first_matrix = {0, f.length, f.inner, f.is_log, f.is_safe, x.data, dy.data, out.data},
                    .outer = f.outer,
                    .task_outer = lz_ceil_div(TASK_FLOATS, f.length * cols),
                    .pieces = lz_ceil_div(f.inner, cols),
                    .task_cols = cols};
  const double cycles = SOFTMAX_CYCLES * (double)(f.outer * f.length * lz_round_up(f.inner, LZ_MAX_LANES));
  return lz_cpu_run(cpu,
                    &(lz_tasks){lz_ceil_div(f.outer, p.task_outer) * p.pieces, cycles, 0, columns_task, &p});
}

static void cross_entropy_block(const plan *p, const block *b) {
  const lz_one_hot_args *all = p->context;
  p->simd->cross_entropy_gradient(&(lz_one_hot_args){
      b->rows, p->shape.cols, b->in[0], all->classes + b->first_row, all->values + b->first_row, b->out[0]});
}

bool lz_rows_cross_entropy_gradient(const lz_cpu *cpu, lz_columns shape, lz_floats y, const int32_t *classes,
                                    const float *values, lz_floats out) {
  const lz_one_hot_args all = {.classes = classes, .values = values};
  return run_rows(cpu, &(plan){shape, 1, cross_entropy_block, &all, .in = {y}, .out = {out}});
}
