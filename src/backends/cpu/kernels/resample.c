// The taps are first listed by the row that they add to, so that both directions only gather.
#include "backends/cpu/kernels/resample.h"

#include <string.h>

enum { TASK_FLOATS = 16384 };

typedef struct {
  const lz_simd *simd;
  lz_blend_args first_matrix;
  int64_t source_rows, rows, all_rows, task_rows;
} plan;

static void list_taps(const lz_resampling *r, const int32_t *indices, const float *weights, int64_t rows,
                      int32_t *starts, int32_t *sources, float *listed_weights) {
  // Counts land two places on, so that filling each list moves its entry to the next list's start.
  memset(starts, 0, (size_t)(rows + 2) * sizeof *starts);
  for (int pass = 0; pass < 2; pass++) {
    for (int64_t i = 0; i < r->new_length * r->taps; i++) {
      const int32_t position = (int32_t)(i / r->taps), row = r->backward ? indices[i] : position;
      if (indices[i] < 0 || indices[i] >= r->old_length) continue;
      if (pass == 0) {
        starts[row + 2]++;
      } else {
        sources[starts[row + 1]] = r->backward ? position : indices[i];
        listed_weights[starts[row + 1]++] = weights[i];
      }
    }
    for (int64_t row = 0; pass == 0 && row < rows; row++) starts[row + 2] += starts[row + 1];
  }
}

static void blend_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t end = lz_min64((task + 1) * p->task_rows, p->all_rows);
  for (int64_t row = task * p->task_rows; row < end;) {
    const int64_t matrix = row / p->rows;
    lz_blend_args part = p->first_matrix;
    part.x += matrix * p->source_rows * part.cols;
    part.out += matrix * p->rows * part.cols;
    part.first = row % p->rows;
    part.end = lz_min64(p->rows, part.first + end - row);
    p->simd->blend_rows(&part);
    row += part.end - part.first;
  }
}

bool lz_resampling_run(const lz_cpu *cpu, const lz_resampling *resampling, const float *x,
                       const int32_t *indices, const float *weights, float *out) {
  const lz_resampling *r = resampling;
  const int64_t entries = r->new_length * r->taps, rows = r->backward ? r->old_length : r->new_length;
  float *listed_weights = lz_scratch_acquire(2 * entries + rows + 2);
  if (!listed_weights) return false;
  int32_t *sources = (int32_t *)listed_weights + entries, *starts = sources + entries;
  list_taps(r, indices, weights, rows, starts, sources, listed_weights);
  plan p = {
      cpu->simd,
      {.cols = r->inner, .x = x, .starts = starts, .sources = sources, .weights = listed_weights, .out = out},
      r->backward ? r->new_length : r->old_length,
      rows,
      r->outer * rows,
      lz_ceil_div(TASK_FLOATS, r->inner)};
  const double cycles = (double)(r->outer * entries) * (3 + 0.2 * (double)r->inner);
  const bool done =
      lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(p.all_rows, p.task_rows), cycles, 0, blend_task, &p});
  lz_scratch_release(listed_weights);
  return done;
}
