// Winograd convolution of images, forward or backward: 36 GEMMs in place of 144 for each 4x4 outputs.
//
// A task takes some patches and some target channels from pixels to pixels, so the planes never leave the
// cache. Transformed filters are four times the size of the filters. If they are small, they are made once
// and shared; otherwise each task makes the block that it needs, just before it uses it.
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/winograd.h"

enum {
  MAX_SHARED_FILTERS = 128 * 192,  // 3.4 MiB once transformed.
  // A task that transforms its own filters needs more patches to pay for them, and so a shallower block.
  SHARED_PATCHES = 30,
  SHARED_DEPTH = 128,
  OWN_PATCHES = 96,
  OWN_DEPTH = 64,
  TASK_CHANNELS = 128,
  FILTER_ROWS = 16,  // Source channels whose taps are rearranged at once.
  // Among the taps of that many by a panel of filters. More are a mask, which the transforms blur.
  MOST_CHANCE_ZEROS = 2,
  TAP_FLOATS = FILTER_ROWS * 9 * LZ_MAX_PANEL,
};

typedef struct {
  const lz_conv_pass *pass;
  const lz_simd *simd;
  lz_patch_grid source, target;
  int64_t patches, task_patches, task_channels, channel_tasks, block_depth, depth_blocks;
  lz_planes inputs, filters, outputs;          // Of one block; `filters` is one panel wide.
  float *shared_filters;                       // [depth block, panel] of `filters`, or NULL.
  _Atomic int64_t first_doubted, end_doubted;  // Images.
  int64_t tap_offsets[9 * FILTER_ROWS], filter_offsets[LZ_MAX_PANEL];
} plan;

static void doubt(plan *p, int64_t first, int64_t end) {
  int64_t old = p->first_doubted;
  while (first < old && !atomic_compare_exchange_weak(&p->first_doubted, &old, first)) continue;
  old = p->end_doubted;
  while (end > old && !atomic_compare_exchange_weak(&p->end_doubted, &old, end)) continue;
}

static int64_t image_of(const plan *p, int64_t patch) {
  return patch / (p->target.patches_down * p->target.patches_across);
}

static int64_t filter_bytes(const plan *p) { return lz_weight_bytes(p->pass->conv->filter_element, false); }

// The filters from `depth` source channels, starting at `from`, to a panel of target channels.
static lz_runs filter_runs(const plan *p, int64_t from, int64_t to) {
  const int64_t depth = lz_min64(p->block_depth, p->source.channels - from),
                cols = lz_min64(p->simd->panel, p->target.channels - to);
  const int64_t bytes = 9 * filter_bytes(p), stride = p->pass->conv->in_channels * bytes;
  const char *filters = p->pass->filters;
  return p->pass->backward ? (lz_runs){filters + from * stride + to * bytes, cols * bytes, stride, depth}
                           : (lz_runs){filters + to * stride + from * bytes, depth * bytes, stride, cols};
}

// Transforms the filters from `depth` source channels, starting at `from`, to a panel of target channels.
static void transform_filters(plan *p, int64_t from, int64_t depth, int64_t to, float *taps,
                              float *out_planes) {
  const int64_t panel = p->simd->panel, cols = lz_min64(panel, p->target.channels - to);
  const int64_t filter_floats = 9 * p->pass->conv->in_channels;
  const float *filters = p->pass->filters;
  if (cols < panel) memset(taps, 0, lz_float_bytes(TAP_FLOATS));
  for (int64_t row = 0; row < depth; row += FILTER_ROWS) {
    const int64_t rows = lz_min64(FILTER_ROWS, depth - row);
    if (p->pass->backward) {
      for (int64_t i = 0; i < rows; i++) {
        const float *first = filters + (from + row + i) * filter_floats + 9 * to;
        for (int64_t j = 0; j < 9 * cols; j += 16) __builtin_prefetch(first + 8 * filter_floats + j);
        p->simd->transpose(&(lz_transpose_args){cols, 9, first, 9, taps + i * 9 * panel, panel});
      }
    } else {
      const char *first = (const char *)filters + (to * filter_floats + 9 * (from + row)) * filter_bytes(p);
      p->simd->pack(&(lz_pack_args){9 * rows, cols, first, p->tap_offsets, p->filter_offsets, taps,
                                    p->pass->conv->filter_element});
    }
    const int64_t zeros = p->simd->winograd_filter(&(lz_winograd_filter_args){
        rows, cols, panel, taps, out_planes + row * panel, p->filters.plane_stride, p->pass->backward});
    if (zeros > MOST_CHANCE_ZEROS) doubt(p, 0, p->pass->conv->sweep.batch);
  }
}

static float *shared_block(const plan *p, int64_t from, int64_t to) {
  const int64_t panels = lz_ceil_div(p->target.channels, p->simd->panel);
  return p->shared_filters +
         (from / p->block_depth * panels + to / p->simd->panel) * lz_planes_floats(&p->filters);
}

static void share_filters_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  const int64_t from = task % p->depth_blocks * p->block_depth, to = task / p->depth_blocks * p->simd->panel;
  transform_filters(p, from, lz_min64(p->block_depth, p->source.channels - from), to, scratch,
                    shared_block(p, from, to));
}

static void store_patches(plan *p, int64_t first, int64_t count, int64_t channel, int64_t channels,
                          const lz_planes *outputs) {
  for (int64_t i = 0; i < count; i++) {
    lz_winograd_patch_args args;
    const int64_t offset = lz_patch_grid_locate(&p->target, first + i, channel, channels, outputs, i, &args);
    args.target = p->pass->target + offset;
    args.epilogue = lz_epilogue_at(p->pass->epilogue, channel, offset);
    if (!p->simd->winograd_output(&args)) doubt(p, image_of(p, first + i), image_of(p, first + i) + 1);
  }
}

static void convolve_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  const int64_t first = task / p->channel_tasks * p->task_patches,
                count = lz_min64(p->task_patches, p->patches - first);
  // These could not widen the range, so the result does not depend on when they are skipped.
  if (image_of(p, first) >= p->first_doubted && image_of(p, first + count - 1) < p->end_doubted) return;
  const int64_t to = task % p->channel_tasks * p->task_channels, panel = p->simd->panel;
  const int64_t channels = lz_min64(p->task_channels, p->target.channels - to);
  lz_planes inputs = p->inputs, filters = p->filters, outputs = p->outputs;
  inputs.data = scratch;
  outputs.data = inputs.data + lz_planes_floats(&inputs);
  filters.data = outputs.data + lz_planes_floats(&outputs);

  int64_t a_rows[OWN_PATCHES], a_cols[SHARED_DEPTH], c_rows[OWN_PATCHES];
  lz_fill_multiples(a_rows, count, inputs.row_stride);
  lz_fill_multiples(a_cols, p->block_depth, 1);
  lz_fill_multiples(c_rows, count, outputs.row_stride);
  lz_multiply_args gemm = {.rows = count,
                           .a_rows = a_rows,
                           .a_cols = a_cols,
                           .b_row_stride = panel,
                           .b_panel_stride = lz_planes_floats(&filters),
                           .c_rows = c_rows};
  for (int64_t from = 0; from < p->source.channels; from += p->block_depth) {
    gemm.depth = lz_min64(p->block_depth, p->source.channels - from);
    gemm.accumulate = from > 0;
    lz_patch_grid_transform(&p->source, p->simd->winograd_input, p->pass->source, first, count, from,
                            gemm.depth, &inputs);
    const int64_t step = p->shared_filters ? channels : panel;
    for (int64_t col = 0; col < channels; col += step) {
      if (p->shared_filters) {
        filters.data = shared_block(p, from, to);
      } else {
        transform_filters(p, from, gemm.depth, to + col, filters.data + lz_planes_floats(&filters),
                          filters.data);
      }
      lz_planes part = outputs;
      part.data += col;
      gemm.cols = lz_round_up(lz_min64(step, channels - col), p->simd->lanes);
      const bool ends_block = col + step >= channels,
                 ends_task = ends_block && from + gemm.depth == p->source.channels;
      lz_runs later[2] = {0};
      if (!ends_task && !p->shared_filters) {
        later[0] = ends_block ? filter_runs(p, from + gemm.depth, to) : filter_runs(p, from, to + col + step);
      } else if (ends_task && p->channel_tasks == 1) {
        later[0] = lz_patch_grid_rows(&p->target, p->pass->target, first, count, LZ_WINOGRAD_OUT);
        later[1] = lz_patch_grid_rows(&p->source, p->pass->source, first + count,
                                      lz_min64(p->task_patches, p->patches - first - count), LZ_WINOGRAD_IN);
      }
      lz_planes_multiply(p->simd, gemm, &inputs, &filters, &part, later);
    }
  }
  store_patches(p, first, count, to, channels, &outputs);
}

// The gradient is a convolution too: of dy, padded to match, by the flipped filters with their channels
// swapped.
static void lay_grids(plan *p) {
  const lz_convolution *conv = p->pass->conv;
  const lz_sweep_axis *down = &conv->sweep.down, *across = &conv->sweep.across;
  const bool backward = p->pass->backward;
  const lz_patch_grid x = {.height = down->in, .width = across->in, .channels = conv->in_channels};
  const lz_patch_grid y = {.height = down->out, .width = across->out, .channels = conv->out_channels};
  p->source = backward ? y : x;
  p->target = backward ? x : y;
  p->source.top_padding = backward ? 2 - down->padding : down->padding;
  p->source.left_padding = backward ? 2 - across->padding : across->padding;
  p->source.patches_down = p->target.patches_down = lz_ceil_div(p->target.height, LZ_WINOGRAD_OUT);
  p->source.patches_across = p->target.patches_across = lz_ceil_div(p->target.width, LZ_WINOGRAD_OUT);
  p->patches = conv->sweep.batch * p->target.patches_down * p->target.patches_across;
}

static void choose_blocks(plan *p, bool share, int64_t threads) {
  const int64_t panel = p->simd->panel, channels = p->target.channels;
  p->block_depth = lz_even_block(p->source.channels, share ? SHARED_DEPTH : OWN_DEPTH, LZ_MAX_LANES);
  p->depth_blocks = lz_ceil_div(p->source.channels, p->block_depth);
  p->task_patches = lz_even_block(p->patches, share ? SHARED_PATCHES : OWN_PATCHES, LZ_TILE_ROWS);
  p->task_channels = lz_even_block(channels, TASK_CHANNELS, panel);
  for (;;) {
    p->channel_tasks = lz_ceil_div(channels, p->task_channels);
    const int64_t tasks = p->channel_tasks * lz_ceil_div(p->patches, p->task_patches);
    if (tasks % threads == 0 || tasks >= 4 * threads) break;
    if (p->task_channels > panel && p->task_channels >= 2 * p->task_patches) {
      p->task_channels = lz_round_up(p->task_channels / 2, panel);
    } else if (p->task_patches > 2 * LZ_TILE_ROWS) {
      p->task_patches = lz_round_up(p->task_patches / 2, LZ_TILE_ROWS);
    } else {
      break;
    }
  }
  p->inputs = lz_planes_layout(p->task_patches, p->block_depth);
  p->filters = lz_planes_layout(p->block_depth, panel);
  p->outputs = lz_planes_layout(p->task_patches, p->task_channels);
}

bool lz_conv_winograd(const lz_conv_pass *pass, lz_image_range *out_left) {
  const lz_cpu *cpu = pass->cpu;
  const lz_convolution *conv = pass->conv;
  plan p = {.pass = pass, .simd = cpu->simd, .first_doubted = conv->sweep.batch};
  lay_grids(&p);
  lz_fill_multiples(p.tap_offsets, 9 * FILTER_ROWS, 1);
  lz_fill_multiples(p.filter_offsets, LZ_MAX_PANEL, 9 * conv->in_channels);
  *out_left = (lz_image_range){0, conv->sweep.batch};
  if (lz_has_coarse_weights(pass->filters, conv->filter_element, conv->out_channels, 9 * conv->in_channels) ||
      lz_has_coarse_part(pass->source, conv->sweep.batch, lz_patch_grid_image_floats(&p.source))) {
    return true;
  }
  const int64_t filter_count = p.source.channels * p.target.channels;
  const double filter_vectors = (double)filter_count / (double)p.simd->lanes;
  const double cycles = filter_vectors * (100 + 25 * (double)p.patches);
  const bool share = filter_count <= MAX_SHARED_FILTERS && p.patches > OWN_PATCHES;
  choose_blocks(&p, share, lz_cpu_threads_for(cpu, cycles));

  bool done = true;
  int64_t scratch_floats = lz_planes_floats(&p.inputs) + lz_planes_floats(&p.outputs);
  if (share) {
    const int64_t blocks = p.depth_blocks * lz_ceil_div(p.target.channels, p.simd->panel);
    p.shared_filters = lz_scratch_acquire(blocks * lz_planes_floats(&p.filters));
    done = p.shared_filters &&
           lz_cpu_run(cpu, &(lz_tasks){blocks, 200 * filter_vectors, TAP_FLOATS, share_filters_task, &p});
  } else {
    scratch_floats += lz_planes_floats(&p.filters) + TAP_FLOATS;
  }
  const int64_t tasks = p.channel_tasks * lz_ceil_div(p.patches, p.task_patches);
  done = done && lz_cpu_run(cpu, &(lz_tasks){tasks, cycles, scratch_floats, convolve_task, &p});
  lz_scratch_release(p.shared_filters);
  *out_left = (lz_image_range){p.first_doubted, p.end_doubted};
  return done;
}
