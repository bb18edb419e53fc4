// The input gradient for few channels or tiny images. A GEMM gives each pixel of dy its whole window, with
// taps and channels side by side in the lanes; then each pixel of dx sums the windows that cover it. That is
// done for a few images at a time, so that the windows stay cached.
#include <stdatomic.h>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/gemm.h"

enum { CHUNK_PIXELS = 192 };  // Enough rows to pay for packing the filters.

typedef struct {
  const lz_conv_pass *pass;
  lz_cpu chunk_cpu;  // What one chunk runs on.
  lz_reach down, across;
  int64_t chunk_images, image_floats;
  atomic_bool failed;
} plan;

typedef struct {
  const plan *plan;
  const float *windows;  // [images, out height, out width, taps down, taps across, in channels]
  int64_t first_image;
} chunk;

static void sum_row_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const chunk *c = context;
  const lz_conv_pass *pass = c->plan->pass;
  const lz_sweep *w = &pass->conv->sweep;
  const int64_t channels = pass->conv->in_channels;
  const int64_t offset = (c->first_image * w->down.in + task) * w->across.in * channels;
  pass->cpu->simd->overlap_row(&(lz_window_row_args){
      .source = c->windows + task / w->down.in * c->plan->image_floats,
      .source_width = w->across.out,
      .channels = channels,
      .down = c->plan->down,
      .across = c->plan->across,
      .row = task % w->down.in,
      .width = w->across.in,
      .out = pass->target + offset,
      .epilogue = lz_epilogue_at(pass->epilogue, 0, offset),
  });
}

static void chunk_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  const lz_convolution *conv = p->pass->conv;
  const lz_sweep *w = &conv->sweep;
  const int64_t groups = conv->groups, in = conv->in_channels / groups, out = conv->out_channels / groups;
  chunk c = {p, scratch, task * p->chunk_images};
  const int64_t images = lz_min64(p->chunk_images, w->batch - c.first_image);
  const int64_t taps = lz_sweep_taps(w), pixels = images * lz_sweep_out_pixels(w);
  const lz_gemm gemm = {
      .a = p->pass->source + c.first_image * lz_sweep_out_pixels(w) * conv->out_channels,
      .a_layout = {lz_nest_of(groups, out), lz_nest_of(pixels, conv->out_channels), lz_nest_of(out, 1)},
      .b = p->pass->filters,
      .b_layout = {lz_nest_of(groups, out * in * taps), lz_nest_of(out, in * taps), lz_nest_of(taps * in, 1)},
      .c = scratch,
      .c_layout = {lz_nest_of(groups, in),
                   lz_nest_of(pixels, taps * conv->in_channels),
                   {{1, taps, in}, {0, conv->in_channels, 1}}},
  };
  const lz_tasks sum = {images * w->down.in, (double)(images * p->image_floats), 0, sum_row_task, &c};
  if (!lz_gemm_run(&p->chunk_cpu, &gemm) || !lz_cpu_run(&p->chunk_cpu, &sum)) atomic_store(&p->failed, true);
}

bool lz_conv_scatter_backward(const lz_conv_pass *pass) {
  const lz_convolution *conv = pass->conv;
  const lz_sweep *w = &conv->sweep;
  plan p = {.pass = pass,
            .chunk_images = lz_even_block(w->batch, lz_ceil_div(CHUNK_PIXELS, lz_sweep_out_pixels(w)), 1),
            .image_floats = lz_sweep_out_pixels(w) * lz_sweep_taps(w) * conv->in_channels};
  const int64_t chunks = lz_ceil_div(w->batch, p.chunk_images);
  const double cycles =
      (double)(w->batch * p.image_floats) * (1 + (double)conv->out_channels / (double)(16 * conv->groups));

  // The threads share either the chunks or the work of each.
  const lz_cpu alone = {pass->cpu->simd, 1};
  const bool share_chunks = chunks >= 2 * pass->cpu->threads;
  p.chunk_cpu = share_chunks ? alone : *pass->cpu;
  const lz_tasks job = {chunks, cycles, p.chunk_images * p.image_floats, chunk_task, &p};
  float *reach = lz_sweep_reach(w, true, &p.down, &p.across);
  const bool done = reach && lz_cpu_run(share_chunks ? pass->cpu : &alone, &job) && !atomic_load(&p.failed);
  lz_scratch_release(reach);
  return done;
}
