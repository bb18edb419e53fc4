// Rows are summed in float32 by chunks, and the chunks in float64, so the error does not grow with the rows.
#include "backends/cpu/kernels/columns.h"

#include <math.h>
#include <string.h>

enum { CHUNK_ROWS = 128, TASK_FLOATS = 16384, MAX_TASKS = 64 };

// A narrow matrix is read with `fold` rows side by side, which fills the vectors.
typedef struct {
  const lz_simd *simd;
  lz_columns shape;
  int64_t fold, width, count;  // `width` and `count` are the floats in a folded row, and in the matrix.
  int64_t task_floats, tasks;
} tiling;

static tiling tile_matrix(const lz_cpu *cpu, lz_columns shape) {
  tiling t = {.simd = cpu->simd, .shape = shape, .fold = 1, .count = shape.rows * shape.cols};
  const int64_t lanes = cpu->simd->lanes;
  while (t.fold * shape.cols < 64 || (t.fold * shape.cols % lanes && t.fold * shape.cols < 512)) t.fold *= 2;
  t.width = t.fold * shape.cols;
  const int64_t least = lz_max64(TASK_FLOATS, 32 * t.width);
  t.task_floats = lz_round_up(lz_max64(least, t.count / MAX_TASKS), 4 * t.width);
  t.tasks = lz_ceil_div(t.count, t.task_floats);
  return t;
}

static void repeat_row(const tiling *t, const float *row, float *out_folded) {
  for (int64_t i = 0; i < t->fold; i++)
    memcpy(out_folded + i * t->shape.cols, row, lz_float_bytes(t->shape.cols));
}

typedef struct {
  tiling tiling;
  const float *x, *weight;
  const float *center;  // As for lz_column_sums_args, but not folded.
  bool moments;         // Take each task's own center, near its mean.
  double *parts;        // [matrix, task] of: sums, products, centers.
} summation;

static double *part_of(const summation *s, int64_t task) {
  return s->parts + task * 3 * s->tiling.shape.cols;
}

static void add_folded(const tiling *t, const float *folded, double *restrict totals) {
  for (int64_t i = 0; i < t->fold; i++, folded += t->shape.cols) {
    for (int64_t c = 0; c < t->shape.cols; c++) totals[c] += folded[c];
  }
}

// The mean of the first chunk. It is near enough to that of the task, whose deviations then cancel little.
static void guess_center(const tiling *t, lz_column_sums_args chunk, double *totals, float *out_folded) {
  const int64_t cols = t->shape.cols, rows = chunk.count / cols;
  t->simd->column_sums(&chunk);
  add_folded(t, chunk.sum, totals);
  for (int64_t c = 0; c < cols; c++) {
    const float mean = (float)(totals[c] / (double)rows);
    totals[c] = chunk.sum[c] = isfinite(mean) ? mean : 0;
  }
  repeat_row(t, chunk.sum, out_folded);
}

static void sum_task(void *context, int64_t task, float *scratch) {
  const summation *s = context;
  const tiling *t = &s->tiling;
  const int64_t cols = t->shape.cols, matrix = task / t->tasks * t->count,
                chunk_floats = CHUNK_ROWS * t->width;
  const int64_t first = matrix + task % t->tasks * t->task_floats,
                end = lz_min64(first + t->task_floats, matrix + t->count);
  double *part = memset(part_of(s, task), 0, (size_t)cols * 3 * sizeof(double));
  float *center = scratch + 2 * t->width;
  lz_column_sums_args chunk = {lz_min64(chunk_floats, end - first), t->width, s->x + first, .sum = scratch,
                               .product = scratch + t->width};
  if (s->moments) guess_center(t, chunk, part + 2 * cols, center);
  if (s->center) repeat_row(t, s->center, center);
  if (s->moments || s->center) chunk.center = center;
  for (int64_t at = first; at < end; at += chunk_floats) {
    chunk.count = lz_min64(chunk_floats, end - at);
    chunk.x = s->x + at;
    chunk.weight = s->weight ? s->weight + at : NULL;
    t->simd->column_sums(&chunk);
    add_folded(t, chunk.sum, part);
    if (chunk.center) add_folded(t, chunk.product, part + cols);
  }
}

// The caller releases `parts`, also after a failure.
static bool sum_parts(const lz_cpu *cpu, summation *s, int64_t batch) {
  const tiling *t = &s->tiling;
  s->parts = (double *)lz_scratch_acquire(batch * t->tasks * 3 * t->shape.cols * 2);
  return s->parts && lz_cpu_run(cpu, &(lz_tasks){batch * t->tasks, 0.4 * (double)(batch * t->count),
                                                 3 * t->width, sum_task, s});
}

// Adds the sums and products of a matrix's other tasks to those of its first.
static const double *add_parts(const summation *s, int64_t matrix) {
  double *restrict totals = part_of(s, matrix * s->tiling.tasks);
  for (int64_t task = 1; task < s->tiling.tasks; task++) {
    const double *restrict part = part_of(s, matrix * s->tiling.tasks + task);
    for (int64_t c = 0; c < 2 * s->tiling.shape.cols; c++) totals[c] += part[c];
  }
  return totals;
}

bool lz_columns_sum(const lz_cpu *cpu, lz_columns shape, int64_t batch, const float *x, float *out_sums) {
  summation s = {tile_matrix(cpu, shape), .x = x};
  const bool done = sum_parts(cpu, &s, batch);
  for (int64_t matrix = 0; done && matrix < batch; matrix++) {
    const double *totals = add_parts(&s, matrix);
    for (int64_t c = 0; c < shape.cols; c++) out_sums[matrix * shape.cols + c] = (float)totals[c];
  }
  lz_scratch_release((float *)s.parts);
  return done;
}

bool lz_columns_products(const lz_cpu *cpu, lz_columns shape, const float *x, const float *center,
                         const float *weight, float *out_sums, float *out_products) {
  summation s = {tile_matrix(cpu, shape), .x = x, .weight = weight, .center = center};
  const bool done = sum_parts(cpu, &s, 1);
  const double *totals = done ? add_parts(&s, 0) : NULL;
  for (int64_t c = 0; done && c < shape.cols; c++) {
    out_sums[c] = (float)totals[c];
    out_products[c] = (float)totals[shape.cols + c];
  }
  lz_scratch_release((float *)s.parts);
  return done;
}

bool lz_columns_moments(const lz_cpu *cpu, lz_columns shape, const float *x, float *out_mean,
                        float *out_variance) {
  summation s = {tile_matrix(cpu, shape), .x = x, .moments = true};
  const bool done = sum_parts(cpu, &s, 1);
  const int64_t cols = shape.cols, task_rows = s.tiling.task_floats / cols;
  if (done) {
    // Moves every task's sums to the first task's center.
    double *restrict first = part_of(&s, 0);
    for (int64_t task = 1; task < s.tiling.tasks; task++) {
      const double *restrict part = part_of(&s, task),
                             rows = (double)lz_min64(task_rows, shape.rows - task * task_rows);
      for (int64_t c = 0; c < cols; c++) {
        const double gap = part[2 * cols + c] - first[2 * cols + c];
        first[c] += part[c] + rows * gap;
        first[cols + c] += part[cols + c] + gap * (2 * part[c] + rows * gap);
      }
    }
    for (int64_t c = 0; c < cols; c++) {
      const double offset = first[c] / (double)shape.rows,
                   variance = first[cols + c] / (double)shape.rows - offset * offset;
      out_mean[c] = (float)(first[2 * cols + c] + offset);
      out_variance[c] = variance < 0 ? 0 : (float)variance;
    }
  }
  lz_scratch_release((float *)s.parts);
  return done;
}

typedef struct {
  tiling tiling;
  lz_column_affine_args whole;
} mapping;

static void map_task(void *context, int64_t task, float *scratch) {
  const mapping *m = context;
  const tiling *t = &m->tiling;
  const int64_t first = task * t->task_floats;
  lz_column_affine_args part = m->whole;
  const float **rows[] = {&part.center, &part.scale, &part.shift, &part.other_scale};
  for (int i = 0; i < 4; i++, scratch += t->width) {
    if (!*rows[i]) continue;
    repeat_row(t, *rows[i], scratch);
    *rows[i] = scratch;
  }
  part.count = lz_min64(t->task_floats, t->count - first);
  part.width = t->width;
  part.x += first;
  part.out += first;
  if (part.other) part.other += first;
  t->simd->column_affine(&part);
}

bool lz_columns_map(const lz_cpu *cpu, lz_columns shape, lz_column_affine_args whole) {
  mapping m = {tile_matrix(cpu, shape), whole};
  return lz_cpu_run(
      cpu, &(lz_tasks){m.tiling.tasks, 0.6 * (double)m.tiling.count, 4 * m.tiling.width, map_task, &m});
}

bool lz_columns_normalize(const lz_cpu *cpu, lz_columns shape, const float *x, const float *mean,
                          const lz_epilogue *epilogue, float *out_y) {
  return lz_columns_map(cpu, shape,
                        (lz_column_affine_args){.x = x,
                                                .center = mean,
                                                .scale = epilogue->scale,
                                                .shift = epilogue->shift,
                                                .other = epilogue->residual,
                                                .relu = epilogue->relu,
                                                .out = out_y});
}

// With d = x - mean: dx = (dy - mean(dy) - d * mean(dy d) * inverse_std²) * inverse_std * scale.
bool lz_columns_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_norm_gradient *gradient) {
  const lz_norm_gradient *g = gradient;
  const int64_t cols = shape.cols;
  summation s = {tile_matrix(cpu, shape), .x = g->x, .weight = g->dy, .center = g->mean};
  float *factors = lz_scratch_acquire(3 * cols);
  bool done = factors && sum_parts(cpu, &s, 1);
  if (done) {
    const double *totals = add_parts(&s, 0);
    float *of_d = factors, *of_one = factors + cols, *of_dy = factors + 2 * cols;
    for (int64_t c = 0; c < cols; c++) {
      const double inverse_std = g->inverse_std[c], gain = inverse_std * g->scale[c],
                   dscale = totals[cols + c] * inverse_std;
      g->dbias[c] = (float)totals[c];
      g->dscale[c] = (float)dscale;
      of_d[c] = (float)(-gain * dscale * inverse_std / (double)shape.rows);
      of_one[c] = (float)(-gain * totals[c] / (double)shape.rows);
      of_dy[c] = (float)gain;
    }
    done = lz_columns_map(cpu, shape,
                          (lz_column_affine_args){.x = g->x,
                                                  .center = g->mean,
                                                  .scale = of_d,
                                                  .shift = of_one,
                                                  .other = g->dy,
                                                  .other_scale = of_dy,
                                                  .out = g->dx});
  }
  lz_scratch_release((float *)s.parts);
  lz_scratch_release(factors);
  return done;
}
