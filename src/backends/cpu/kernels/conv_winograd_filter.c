// The Winograd filter gradient: each plane of x, transposed, times the same plane of dy, summed over the
// patches.
//
// A task takes a block of input channels by output channels, over a share of the patches. Shares are summed
// after the last transform, when they are a quarter of the size.
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/winograd.h"

enum {
  MAX_PATCHES = 128,  // Up to this many are summed in one block, so that no sums need be kept.
  BLOCK_PATCHES = 64,
  SHARE_PATCHES = 256,  // Fewer than this are not worth another copy of the filters.
  TASK_CHANNELS = 144,
  MOST_COLS = TASK_CHANNELS + LZ_MAX_PANEL,  // Once rounded up to whole panels.
  STRIP = 48,  // Input channels transformed at once: whole tiles, and whole vectors at every width.
  FILTER_ROWS = 8,
  SUM_FLOATS = 4096,
  REDO_COST = 8,  // Of summing a vector of filters again by itself, over its share of a direct GEMM.
};

typedef struct {
  const lz_conv_filter_pass *pass;
  const lz_simd *simd;
  lz_patch_grid x, dy;
  int64_t patches, task_patches, block_patches, task_in, task_out;
  int64_t shares, in_tasks, out_tasks;
  int64_t kept_strips;                // Strips of sums that wait for a later block of patches.
  lz_planes inputs, gradients, sums;  // `inputs` and `sums` are for one strip.
  float *parts;                       // [share] of filters.
  _Atomic int64_t redone_left;        // Of vectors of filters. Below zero, the direct method takes the call.
} plan;

// The patches that a task sums, and its first output channel.
typedef struct {
  int64_t first, end, out;
} share_of_task;

static int64_t filter_floats(const plan *p) { return 9 * p->x.channels * p->dy.channels; }

// Sums the doubted vectors of an input channel's filters again, directly.
static void redo_taps(plan *p, const share_of_task *share, int64_t in, int64_t cols, const bool *doubted,
                      float *taps) {
  const int64_t lanes = p->simd->lanes, tap_stride = p->sums.row_stride;
  int64_t vectors[MOST_COLS], count = 0;
  for (int64_t col = 0; col < cols; col += lanes) {
    if (doubted[col]) vectors[count++] = col;
  }
  if (count == 0 || atomic_fetch_sub(&p->redone_left, count) < count) return;
  for (int64_t i = 0; i < 9 * count; i++)
    memset(taps + i % 9 * tap_stride + vectors[i / 9], 0, lz_float_bytes(lanes));
  const lz_patch_grid *x = &p->x, *dy = &p->dy;
  lz_patch_taps_args args = {.x_height = x->height,
                             .x_width = x->width,
                             .x_stride = x->channels,
                             .dy_height = dy->height,
                             .dy_width = dy->width,
                             .dy_stride = dy->channels,
                             .top_padding = x->top_padding,
                             .left_padding = x->left_padding,
                             .cols = cols,
                             .vector_count = count,
                             .vectors = vectors,
                             .taps = taps,
                             .tap_stride = tap_stride};
  for (int64_t patch = share->first; patch < share->end; patch++) {
    const int64_t patch_row = patch / dy->patches_across, image = patch_row / dy->patches_down;
    args.x = p->pass->x + image * lz_patch_grid_image_floats(x) + in;
    args.dy = p->pass->dy + image * lz_patch_grid_image_floats(dy) + share->out;
    args.top = patch_row % dy->patches_down * LZ_WINOGRAD_OUT;
    args.left = patch % dy->patches_across * LZ_WINOGRAD_OUT;
    p->simd->patch_taps(&args);
  }
}

// Turns the sums of `rows` input channels from `in`, by `cols` output channels, into taps at `filters`.
static void store_filters(plan *p, const share_of_task *share, const lz_planes *sums, int64_t in,
                          int64_t rows, int64_t cols, float *taps, float *filters) {
  const int64_t stride = sums->row_stride;
  bool doubted[FILTER_ROWS * MOST_COLS];
  for (int64_t row = 0; row < rows; row += FILTER_ROWS) {
    const int64_t count = lz_min64(FILTER_ROWS, rows - row);
    if (!p->simd->winograd_filter_gradient(&(lz_winograd_filter_args){
            count, cols, stride, taps, sums->data + row * stride, sums->plane_stride, .doubted = doubted})) {
      p->redone_left = -1;
    }
    for (int64_t i = 0; i < count; i++)
      redo_taps(p, share, in + row + i, cols, doubted + i * stride, taps + 9 * i * stride);
    // A few filters at a time, so that their cache lines are filled before they are left.
    for (int64_t col = 0; col < cols; col += 8) {
      p->simd->transpose(&(lz_transpose_args){9 * count, lz_min64(8, cols - col), taps + col,
                                              sums->row_stride, filters + 9 * (col * p->x.channels + row),
                                              9 * p->x.channels});
    }
  }
}

static void gradient_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  if (p->redone_left < 0) return;
  const int64_t out = task % p->out_tasks * p->task_out, cols = lz_min64(p->task_out, p->dy.channels - out);
  const int64_t first_in = task / p->out_tasks % p->in_tasks * p->task_in;
  const int64_t end_in = lz_min64(first_in + p->task_in, p->x.channels);
  const int64_t share = task / p->out_tasks / p->in_tasks, first = share * p->task_patches;
  const int64_t end = lz_min64(first + p->task_patches, p->patches);
  float *filters = p->parts + share * filter_floats(p) + 9 * out * p->x.channels;
  lz_planes inputs = p->inputs, gradients = p->gradients, sums = p->sums;
  inputs.data = scratch;
  gradients.data = inputs.data + lz_planes_floats(&inputs);
  float *all_sums = gradients.data + lz_planes_floats(&gradients);
  float *taps = all_sums + p->kept_strips * lz_planes_floats(&sums);

  int64_t a_rows[STRIP], a_cols[MAX_PATCHES], c_rows[STRIP];
  lz_fill_multiples(a_rows, STRIP, 1);
  lz_fill_multiples(a_cols, p->block_patches, inputs.row_stride);
  lz_fill_multiples(c_rows, STRIP, sums.row_stride);
  lz_multiply_args gemm = {.cols = lz_round_up(cols, p->simd->lanes),
                           .a_rows = a_rows,
                           .a_cols = a_cols,
                           .b_row_stride = gradients.row_stride,
                           .b_panel_stride = p->simd->panel,
                           .c_rows = c_rows};
  for (int64_t patch = first; patch < end; patch += p->block_patches) {
    gemm.depth = lz_min64(p->block_patches, end - patch);
    gemm.accumulate = patch > first;
    lz_patch_grid_transform(&p->dy, p->simd->winograd_output_gradient, p->pass->dy, patch, gemm.depth, out,
                            cols, &gradients);
    for (int64_t in = first_in; in < end_in; in += STRIP) {
      gemm.rows = lz_min64(STRIP, end_in - in);
      sums.data = all_sums + (in - first_in) / STRIP % p->kept_strips * lz_planes_floats(&sums);
      lz_patch_grid_transform(&p->x, p->simd->winograd_input, p->pass->x, patch, gemm.depth, in, gemm.rows,
                              &inputs);
      const int64_t strips = lz_ceil_div(end_in - first_in, STRIP), next = patch + gemm.depth,
                    next_count = lz_min64(p->block_patches, end - next);
      lz_runs later[2] = {0};
      if (p->in_tasks * p->out_tasks == 1) {
        later[0] = lz_runs_share(lz_patch_grid_rows(&p->dy, p->pass->dy, next, next_count, LZ_WINOGRAD_OUT),
                                 in / STRIP, strips);
        later[1] = lz_runs_share(lz_patch_grid_rows(&p->x, p->pass->x, next, next_count, LZ_WINOGRAD_IN),
                                 in / STRIP, strips);
      }
      lz_planes_multiply(p->simd, gemm, &inputs, &gradients, &sums, later);
      if (patch + gemm.depth == end) {
        store_filters(p, &(share_of_task){first, end, out}, &sums, in, gemm.rows, cols, taps,
                      filters + 9 * in);
      }
    }
  }
}

static void sum_shares_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t first = task * SUM_FLOATS, count = lz_min64(SUM_FLOATS, filter_floats(p) - first);
  float *restrict total = p->pass->dfilters + first;
  for (int64_t share = 0; share < p->shares; share++) {
    const float *restrict part = p->parts + share * filter_floats(p) + first;
    for (int64_t i = 0; i < count; i++) total[i] = share ? total[i] + part[i] : part[i];
  }
}

static void choose_blocks(plan *p, int64_t threads) {
  const int64_t in = p->x.channels, out = p->dy.channels, panel = p->simd->panel;
  const bool one_block = p->patches <= MAX_PATCHES;
  p->task_out = lz_even_block(out, TASK_CHANNELS, panel);
  p->task_in = one_block ? in : lz_even_block(in, TASK_CHANNELS, LZ_MAX_LANES);
  p->task_patches = p->patches;
  p->out_tasks = lz_ceil_div(out, p->task_out);
  for (;;) {
    p->in_tasks = lz_ceil_div(in, p->task_in);
    p->shares = lz_ceil_div(p->patches, p->task_patches);
    if (threads == 1 || p->shares * p->in_tasks * p->out_tasks >= 2 * threads) break;
    if (p->task_patches > SHARE_PATCHES) {
      p->task_patches = lz_ceil_div(p->task_patches, 2);
    } else if (p->task_in > STRIP) {
      p->task_in = lz_round_up(p->task_in / 2, LZ_MAX_LANES);
    } else {
      break;
    }
  }
  p->block_patches = one_block ? p->patches : lz_even_block(p->task_patches, BLOCK_PATCHES, 1);
  p->kept_strips = one_block ? 1 : lz_ceil_div(p->task_in, STRIP);
  p->inputs = lz_planes_layout(p->block_patches, STRIP);
  // Panels are read down these rows, so their stride too is an odd number of cache lines.
  p->gradients = lz_planes_layout(p->block_patches, lz_round_up(p->task_out, 16) | 16);
  p->sums = lz_planes_layout(STRIP, p->task_out);
}

bool lz_conv_winograd_filter_gradient(const lz_conv_filter_pass *pass, bool *out_is_left) {
  const lz_cpu *cpu = pass->cpu;
  const lz_convolution *conv = pass->conv;
  const lz_sweep_axis *down = &conv->sweep.down, *across = &conv->sweep.across;
  const int64_t rows = lz_ceil_div(down->out, LZ_WINOGRAD_OUT),
                cols = lz_ceil_div(across->out, LZ_WINOGRAD_OUT);
  plan p = {.pass = pass,
            .simd = cpu->simd,
            .x = {down->in, across->in, conv->in_channels, down->padding, across->padding, rows, cols},
            .dy = {down->out, across->out, conv->out_channels, 0, 0, rows, cols},
            .patches = conv->sweep.batch * rows * cols};
  *out_is_left = lz_has_coarse_part(pass->x, conv->sweep.batch, lz_patch_grid_image_floats(&p.x)) ||
                 lz_has_coarse_part(pass->dy, conv->sweep.batch, lz_patch_grid_image_floats(&p.dy));
  if (*out_is_left) return true;
  const double cycles = (double)(conv->in_channels * conv->out_channels) / (double)p.simd->lanes *
                        (100 + 25 * (double)p.patches);
  choose_blocks(&p, lz_cpu_threads_for(cpu, cycles));
  p.redone_left = p.shares * conv->in_channels * lz_ceil_div(conv->out_channels, p.simd->lanes) / REDO_COST;

  const int64_t scratch_floats = lz_planes_floats(&p.inputs) + lz_planes_floats(&p.gradients) +
                                 p.kept_strips * lz_planes_floats(&p.sums) + p.task_out * 9 * FILTER_ROWS;
  p.parts = p.shares > 1 ? lz_scratch_acquire(p.shares * filter_floats(&p)) : pass->dfilters;
  bool done = p.parts && lz_cpu_run(cpu, &(lz_tasks){p.shares * p.in_tasks * p.out_tasks, cycles,
                                                     scratch_floats, gradient_task, &p});
  *out_is_left = p.redone_left < 0;
  if (p.shares > 1) {
    const lz_tasks sum = {lz_ceil_div(filter_floats(&p), SUM_FLOATS),
                          0.5 * (double)(p.shares * filter_floats(&p)), 0, sum_shares_task, &p};
    done = done && (*out_is_left || lz_cpu_run(cpu, &sum));
    lz_scratch_release(p.parts);
  }
  return done;
}
