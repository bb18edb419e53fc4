#include "backends/cpu/kernels/pool.h"

#include <string.h>

enum { TASK_ROWS = 16 };

typedef struct {
  const lz_simd *simd;
  const lz_sweep *sweep;
  lz_window_row_args first_row;
} maximum;

static void max_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const maximum *m = context;
  const int64_t height = m->sweep->down.out, end = lz_min64((task + 1) * TASK_ROWS, m->sweep->batch * height);
  for (int64_t i = task * TASK_ROWS; i < end; i++) {
    lz_window_row_args row = m->first_row;
    row.source += i / height * lz_sweep_in_pixels(m->sweep) * row.channels;
    row.row = i % height;
    row.out += i * row.width * row.channels;
    if (row.indices) row.indices += i * row.width * row.channels;
    m->simd->max_row(&row);
  }
}

bool lz_pool_max(const lz_cpu *cpu, const lz_pool *pool, const float *x, float *out_y,
                 int32_t *out_positions) {
  const lz_sweep *w = &pool->sweep;
  maximum m = {cpu->simd,
               w,
               {.source = x,
                .source_width = w->across.in,
                .channels = pool->channels,
                .width = w->across.out,
                .out = out_y,
                .indices = out_positions}};
  const int64_t vectors = w->batch * lz_sweep_out_pixels(w) * lz_ceil_div(pool->channels, cpu->simd->lanes);
  const lz_tasks job = {lz_ceil_div(w->batch * w->down.out, TASK_ROWS),
                        (double)(vectors * (10 + 3 * lz_sweep_taps(w))), 0, max_task, &m};
  float *reach = lz_sweep_reach(w, false, &m.first_row.down, &m.first_row.across);
  const bool done = reach && lz_cpu_run(cpu, &job);
  lz_scratch_release(reach);
  return done;
}

typedef struct {
  const lz_pool *pool;
  const float *dy;
  const int32_t *positions;
  float *dx;
} routing;

// Windows may overlap, so a task takes a whole image.
static void route_task(void *context, int64_t image, float *scratch) {
  (void)scratch;
  const routing *r = context;
  const int64_t channels = r->pool->channels, in_pixels = lz_sweep_in_pixels(&r->pool->sweep);
  const int64_t out_floats = lz_sweep_out_pixels(&r->pool->sweep) * channels;
  float *restrict dx = memset(r->dx + image * in_pixels * channels, 0, lz_float_bytes(in_pixels * channels));
  for (int64_t at = image * out_floats; at < (image + 1) * out_floats; at += channels) {
    for (int64_t c = 0; c < channels; c++) {
      const int64_t position = r->positions[at + c];
      if (position >= 0 && position < in_pixels) dx[position * channels + c] += r->dy[at + c];
    }
  }
}

bool lz_pool_max_gradient(const lz_cpu *cpu, const lz_pool *pool, const float *dy, const int32_t *positions,
                          float *out_dx) {
  const lz_sweep *w = &pool->sweep;
  const double cycles = 4.0 * (double)(w->batch * lz_sweep_out_pixels(w) * pool->channels);
  return lz_cpu_run(cpu,
                    &(lz_tasks){w->batch, cycles, 0, route_task, &(routing){pool, dy, positions, out_dx}});
}
