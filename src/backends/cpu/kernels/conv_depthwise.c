// Depthwise convolution: one filter for each channel, so there is no matrix GEMM to speak of.
#include <string.h>

#include "backends/cpu/kernels/conv_methods.h"

typedef struct {
  const lz_conv_pass *pass;
  lz_window_row_args row;
  int64_t source_height, height;
} row_plan;

static double pass_cycles(const lz_cpu *cpu, const lz_convolution *conv) {
  const lz_sweep *w = &conv->sweep;
  return 1.5 * (double)(w->batch * lz_sweep_out_pixels(w) * lz_sweep_taps(w) *
                        lz_ceil_div(conv->groups, cpu->simd->lanes));
}

static void row_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const row_plan *r = context;
  lz_window_row_args row = r->row;
  const int64_t offset = task * row.width * row.channels;
  row.source = r->pass->source + task / r->height * r->source_height * row.source_width * row.channels;
  row.row = task % r->height;
  row.out = r->pass->target + offset;
  row.epilogue = lz_epilogue_at(r->pass->epilogue, 0, offset);
  r->pass->cpu->simd->depthwise_row(&row);
}

bool lz_conv_depthwise(const lz_conv_pass *pass) {
  const lz_sweep *w = &pass->conv->sweep;
  const int64_t channels = pass->conv->groups, taps = lz_sweep_taps(w);
  const bool backward = pass->backward;
  float *filter = lz_scratch_acquire(taps * channels);
  row_plan r = {.pass = pass,
                .row = {.source_width = backward ? w->across.out : w->across.in,
                        .channels = channels,
                        .width = backward ? w->across.in : w->across.out,
                        .filter = filter},
                .source_height = backward ? w->down.out : w->down.in,
                .height = backward ? w->down.in : w->down.out};
  float *reach = lz_sweep_reach(w, backward, &r.row.down, &r.row.across);
  bool done = filter && reach;
  if (done) {
    pass->cpu->simd->transpose(&(lz_transpose_args){channels, taps, pass->filters, taps, filter, channels});
    done = lz_cpu_run(pass->cpu,
                      &(lz_tasks){w->batch * r.height, pass_cycles(pass->cpu, pass->conv), 0, row_task, &r});
  }
  lz_scratch_release(reach);
  lz_scratch_release(filter);
  return done;
}

typedef struct {
  const lz_conv_filter_pass *pass;
  int64_t task_rows;
  float *parts;  // [task, taps, channels]
} filter_sums;

// Adds what one row of dy and one row of x give to one row of taps.
static void add_tap_row(const lz_conv_filter_pass *pass, const float *x, const float *dy, float *sums) {
  const lz_sweep_axis *across = &pass->conv->sweep.across;
  const int64_t channels = pass->conv->groups;
  for (int64_t tap = 0; tap < across->taps; tap++) {
    const int64_t shift = tap * across->dilation - across->padding;
    const int64_t first = lz_ceil_div(lz_max64(0, -shift), across->stride);
    const int64_t end = lz_min64(across->out, lz_ceil_div(lz_max64(0, across->in - shift), across->stride));
    if (first >= end) continue;
    pass->cpu->simd->channel_dot(&(lz_channel_dot_args){
        end - first, channels, x + (first * across->stride + shift) * channels, dy + first * channels,
        across->stride * channels, channels, sums + tap * channels});
  }
}

static void filter_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const filter_sums *f = context;
  const lz_sweep *w = &f->pass->conv->sweep;
  const int64_t channels = f->pass->conv->groups, floats = lz_sweep_taps(w) * channels;
  const int64_t end = lz_min64((task + 1) * f->task_rows, w->batch * w->down.out);
  float *sums = memset(f->parts + task * floats, 0, lz_float_bytes(floats));
  for (int64_t row = task * f->task_rows; row < end; row++) {
    for (int64_t tap = 0; tap < w->down.taps; tap++) {
      const int64_t y = row % w->down.out * w->down.stride - w->down.padding + tap * w->down.dilation;
      if (y < 0 || y >= w->down.in) continue;
      add_tap_row(f->pass, f->pass->x + (row / w->down.out * w->down.in + y) * w->across.in * channels,
                  f->pass->dy + row * w->across.out * channels, sums + tap * w->across.taps * channels);
    }
  }
}

bool lz_conv_depthwise_filter_gradient(const lz_conv_filter_pass *pass) {
  const lz_cpu *cpu = pass->cpu;
  const lz_sweep *w = &pass->conv->sweep;
  const int64_t channels = pass->conv->groups, taps = lz_sweep_taps(w), floats = taps * channels;
  const int64_t rows = w->batch * w->down.out, task_rows = lz_ceil_div(rows, 8 * cpu->threads);
  const int64_t tasks = lz_ceil_div(rows, task_rows);
  filter_sums f = {pass, task_rows, lz_scratch_acquire((tasks + 1) * floats)};
  const bool done =
      f.parts && lz_cpu_run(cpu, &(lz_tasks){tasks, pass_cycles(cpu, pass->conv), 0, filter_task, &f});
  if (done) {
    float *total = f.parts + tasks * floats;
    cpu->simd->column_sums(
        &(lz_column_sums_args){.count = tasks * floats, .width = floats, .x = f.parts, .sum = total});
    cpu->simd->transpose(&(lz_transpose_args){taps, channels, total, channels, pass->dfilters, taps});
  }
  lz_scratch_release(f.parts);
  return done;
}
