// Convolution as a matrix GEMM that reads the windows in place, from a copy of the images if they need
// padding.
#include <string.h>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/gemm.h"

// Positions [first, end) are wanted, of an axis that has [0, size).
typedef struct {
  int64_t size, first, end;
} extent;

typedef struct {
  const float *source;
  int64_t channels;
  extent down, across;
  float *copy;          // NULL if the source serves.
  const float *origin;  // Pixel (0, 0) of the first image.
  int64_t image_stride, row_stride, pixel_stride;
} padded_images;

enum { PAD_ROWS = 16 };

static void pad_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const padded_images *p = context;
  const int64_t row_tasks = lz_ceil_div(p->down.end - p->down.first, PAD_ROWS), image = task / row_tasks;
  const int64_t first = p->down.first + task % row_tasks * PAD_ROWS, width = p->across.size;
  for (int64_t y = first; y < lz_min64(first + PAD_ROWS, p->down.end); y++) {
    float *to = p->copy + image * p->image_stride + (y - p->down.first) * p->row_stride;
    if (y < 0 || y >= p->down.size) {
      memset(to, 0, lz_float_bytes(p->row_stride));
      continue;
    }
    const float *from = p->source + (image * p->down.size + y) * width * p->channels;
    memset(to, 0, lz_float_bytes(-p->across.first * p->pixel_stride));
    to -= p->across.first * p->pixel_stride;
    if (p->pixel_stride == p->channels) {
      memcpy(to, from, lz_float_bytes(width * p->channels));
    } else {
      for (int64_t x = 0; x < width; x++)
        memcpy(to + x * p->pixel_stride, from + x * p->channels, lz_float_bytes(p->channels));
    }
    memset(to + width * p->pixel_stride, 0, lz_float_bytes((p->across.end - width) * p->pixel_stride));
  }
}

static extent covering(int64_t size, int64_t first, int64_t end) {
  return (extent){size, lz_min64(first, 0), lz_max64(end, size)};
}

// Makes the extents readable. The caller releases `copy`, also after a failure.
static bool pad_images(const lz_cpu *cpu, int64_t batch, padded_images *p) {
  const int64_t height = p->down.end - p->down.first, width = p->across.end - p->across.first;
  const bool copied = height > p->down.size || width > p->across.size;
  // An odd number of cache lines for each pixel keeps the pixels of a window in different sets of the cache.
  p->pixel_stride = copied && p->channels % 128 == 0 ? p->channels + 16 : p->channels;
  p->row_stride = width * p->pixel_stride;
  p->image_stride = height * p->row_stride;
  p->origin = p->source;
  if (!copied) return true;
  p->copy = lz_scratch_acquire(batch * p->image_stride);
  if (!p->copy) return false;
  p->origin = p->copy - p->down.first * p->row_stride - p->across.first * p->pixel_stride;
  return lz_cpu_run(cpu, &(lz_tasks){batch * lz_ceil_div(height, PAD_ROWS),
                                     0.5 * (double)(batch * p->image_stride), 0, pad_task, p});
}

static extent under_windows(const lz_sweep_axis *axis) {
  const int64_t span = (axis->out - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
  return covering(axis->in, -axis->padding, span - axis->padding);
}

static padded_images input_images(const lz_convolution *conv, const float *x) {
  return (padded_images){.source = x,
                         .channels = conv->in_channels,
                         .down = under_windows(&conv->sweep.down),
                         .across = under_windows(&conv->sweep.across)};
}

static const float *first_window(const lz_sweep *w, const padded_images *x) {
  return x->origin - w->down.padding * x->row_stride - w->across.padding * x->pixel_stride;
}

static lz_nest window_origins(const lz_sweep *w, const padded_images *x) {
  return (lz_nest){{w->batch, w->down.out, w->across.out},
                   {x->image_stride, w->down.stride * x->row_stride, w->across.stride * x->pixel_stride}};
}

bool lz_conv_direct_forward(const lz_conv_pass *pass) {
  const lz_convolution *conv = pass->conv;
  const lz_sweep *w = &conv->sweep;
  const int64_t groups = conv->groups, in = conv->in_channels / groups, out = conv->out_channels / groups;
  const int64_t depth = in * lz_sweep_taps(w);
  padded_images x = input_images(conv, pass->source);
  bool done = pad_images(pass->cpu, w->batch, &x);
  if (done) {
    const lz_nest window = {{in, w->down.taps, w->across.taps},
                            {1, w->down.dilation * x.row_stride, w->across.dilation * x.pixel_stride}};
    const lz_gemm gemm = {
        .a = first_window(w, &x),
        .a_layout = {lz_nest_of(groups, in), window_origins(w, &x), window},
        .b = pass->filters,
        .b_layout = {lz_nest_of(groups, out * depth), lz_nest_of(depth, 1), lz_nest_of(out, depth)},
        .c = pass->target,
        .c_layout = {lz_nest_of(groups, out),
                     lz_nest_of(w->batch * lz_sweep_out_pixels(w), conv->out_channels), lz_nest_of(out, 1)},
        .epilogue = *pass->epilogue,
        .epilogue_batch_stride = out,
        .b_element = conv->filter_element,
    };
    done = lz_gemm_run(pass->cpu, &gemm);
  }
  lz_scratch_release(x.copy);
  return done;
}

bool lz_conv_direct_filter_gradient(const lz_conv_filter_pass *pass) {
  const lz_convolution *conv = pass->conv;
  const lz_sweep *w = &conv->sweep;
  const int64_t groups = conv->groups, in = conv->in_channels / groups, out = conv->out_channels / groups;
  const int64_t taps = lz_sweep_taps(w);
  padded_images x = input_images(conv, pass->x);
  bool done = pad_images(pass->cpu, w->batch, &x);
  if (done) {
    // Channels go innermost, where they are contiguous in x; the filters' order is restored on the way out.
    const lz_nest window = {{w->down.taps, w->across.taps, in},
                            {w->down.dilation * x.row_stride, w->across.dilation * x.pixel_stride, 1}};
    const lz_gemm gemm = {
        .a = pass->dy,
        .a_layout = {lz_nest_of(groups, out), lz_nest_of(out, 1),
                     lz_nest_of(w->batch * lz_sweep_out_pixels(w), conv->out_channels)},
        .b = first_window(w, &x),
        .b_layout = {lz_nest_of(groups, in), window_origins(w, &x), window},
        .c = pass->dfilters,
        .c_layout = {lz_nest_of(groups, out * in * taps),
                     lz_nest_of(out, in * taps),
                     {{1, taps, in}, {0, 1, taps}}},
    };
    done = lz_gemm_run(pass->cpu, &gemm);
  }
  lz_scratch_release(x.copy);
  return done;
}

// Input positions that are equal modulo the stride meet the same taps, so each such class is a convolution of
// dy with no stride. Its i-th position takes tap `first_tap + j * tap_step` from output `i + first_out - j *
// out_step`.
typedef struct {
  int64_t first, positions;
  int64_t taps, first_tap, tap_step, first_out, out_step;
} phase;

static phase phase_of(const lz_sweep_axis *axis, int64_t first) {
  phase p = {.first = first, .positions = lz_ceil_div(axis->in - first, axis->stride)};
  for (int64_t tap = 0; tap < axis->taps; tap++) {
    const int64_t scaled_out = first + axis->padding - tap * axis->dilation;
    if (scaled_out % axis->stride != 0) continue;
    if (p.taps == 0) {
      p.first_tap = tap;
      p.first_out = scaled_out / axis->stride;
    } else if (p.taps == 1) {
      p.tap_step = tap - p.first_tap;
      p.out_step = p.first_out - scaled_out / axis->stride;
    }
    p.taps++;
  }
  return p;
}

static int64_t phase_count(const lz_sweep_axis *axis) { return lz_min64(axis->stride, axis->in); }

static extent under_phases(const lz_sweep_axis *axis) {
  int64_t first = 0, end = 0;
  for (int64_t i = 0; i < phase_count(axis); i++) {
    const phase p = phase_of(axis, i);
    if (p.taps == 0) continue;
    first = lz_min64(first, p.first_out - (p.taps - 1) * p.out_step);
    end = lz_max64(end, p.first_out + p.positions);
  }
  return covering(axis->out, first, end);
}

static bool run_phase(const lz_conv_pass *pass, const padded_images *dy, phase down, phase across) {
  const lz_convolution *conv = pass->conv;
  const lz_sweep *w = &conv->sweep;
  const int64_t groups = conv->groups, in = conv->in_channels / groups, out = conv->out_channels / groups;
  const int64_t taps = lz_sweep_taps(w), dx_pixel = conv->in_channels, dx_row = w->across.in * dx_pixel;
  const int64_t dx_offset = down.first * dx_row + across.first * dx_pixel;
  const lz_gemm gemm = {
      .a = dy->origin + down.first_out * dy->row_stride + across.first_out * dy->pixel_stride,
      .a_layout = {lz_nest_of(groups, out),
                   {{w->batch, down.positions, across.positions},
                    {dy->image_stride, dy->row_stride, dy->pixel_stride}},
                   {{out, down.taps, across.taps},
                    {1, -down.out_step * dy->row_stride, -across.out_step * dy->pixel_stride}}},
      .b = (const float *)pass->filters + (down.first_tap * w->across.taps + across.first_tap) * in,
      .b_layout = {lz_nest_of(groups, out * in * taps),
                   {{out, down.taps, across.taps},
                    {in * taps, down.tap_step * w->across.taps * in, across.tap_step * in}},
                   lz_nest_of(in, 1)},
      .c = pass->target + dx_offset,
      .c_layout = {lz_nest_of(groups, in),
                   {{w->batch, down.positions, across.positions},
                    {w->down.in * dx_row, w->down.stride * dx_row, w->across.stride * dx_pixel}},
                   lz_nest_of(in, 1)},
      .epilogue = lz_epilogue_at(pass->epilogue, 0, dx_offset),
      .epilogue_batch_stride = in,
  };
  return lz_gemm_run(pass->cpu, &gemm);
}

bool lz_conv_direct_backward(const lz_conv_pass *pass) {
  const lz_sweep *w = &pass->conv->sweep;
  padded_images dy = {.source = pass->source,
                      .channels = pass->conv->out_channels,
                      .down = under_phases(&w->down),
                      .across = under_phases(&w->across)};
  bool done = pad_images(pass->cpu, w->batch, &dy);
  for (int64_t y = 0; done && y < phase_count(&w->down); y++) {
    for (int64_t x = 0; done && x < phase_count(&w->across); x++) {
      done = run_phase(pass, &dy, phase_of(&w->down, y), phase_of(&w->across, x));
    }
  }
  lz_scratch_release(dy.copy);
  return done;
}
