// Cuts a GEMM into tasks. A task packs a block of `b` that fits the second cache, and runs its rows of `a`
// past it. Costs below are rough counts of cycles, which only have to rank the choices.
//
// The next block is fetched while one is multiplied, which leaves packing little time. So no packed copy of a
// weight is kept: it would double the model's memory, and have to be fetched just the same.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/fetch.h"
#include "backends/cpu/kernels/gemm_methods.h"

enum {
  MAX_DEPTH = LZ_MAX_PART_DEPTH,  // Of a block. A tile's rows of `a` then take 9 KiB.
  MAX_COLS = 512,                 // Of a block.
  MAX_ROWS = 1536,                // Of a task, so that its part of `c` is still cached for the next block.
  STRIP_ROWS = 8 * LZ_TILE_ROWS,  // Rows whose offsets are worked out at once.
  BLOCK_FLOATS_PER_LANE = 4608,   // 144 KiB with AVX2; processors with wider vectors have larger caches.
  FEW_ROWS = 48,
  PACK_AHEAD = 8,
  // In elements. Smaller activations are in a cache already.
  LEAST_FETCHED_B = 1 << 15,
  LEAST_FETCHED_AC = 1 << 18,
};

static lz_matrix_layout transposed(const lz_matrix_layout *layout) {
  return (lz_matrix_layout){layout->batch, layout->cols, layout->rows};
}

typedef struct {
  const lz_simd *simd;
  lz_gemm gemm;  // What the tasks compute: the caller's, or its transpose, perhaps into partial sums.
  int64_t batch, rows, cols, depth;
  int64_t task_rows, task_cols, task_depth, block_depth;
  int64_t row_tasks, col_tasks, depth_tasks, tasks;
  bool pack_a, pack_b, fetches_a, fetches_b, fetches_c;
} plan;

static double pack_cycles_per_float(const lz_matrix_layout *b) {
  if (lz_nest_run(&b->cols) >= 8 || lz_nest_is_contiguous(&b->rows)) return 0.25;
  return lz_nest_run(&b->rows) >= 4 ? 0.5 : 1.3;
}

static double multiply_cycles(const lz_simd *simd, int64_t rows, int64_t cols, int64_t depth) {
  const int64_t vectors = lz_ceil_div(cols, simd->lanes);
  // Two FMAs a cycle, but at least 4 cycles for each step of a tile.
  const double per_step = fmax((double)(rows * vectors) / 2, 4.0 * (double)(lz_ceil_div(rows, LZ_TILE_ROWS) *
                                                                            lz_ceil_div(cols, simd->panel)));
  return per_step * (double)(depth + 8);
}

// Read in place, a transposed `a` takes a cache line for each step, and long strides share a few sets.
static bool needs_packed_a(const lz_matrix_layout *a) {
  return lz_nest_run(&a->rows) >= LZ_TILE_ROWS && a->cols.stride[2] >= 64;
}

// A few rows of `a` do not pay for packing a `b` whose rows are whole vectors and spread over the cache.
static bool needs_packed_b(const lz_simd *simd, int64_t rows, const lz_matrix_layout *b) {
  return rows > FEW_ROWS || !lz_nest_is_contiguous(&b->cols) || b->cols.size[2] % simd->lanes ||
         !lz_nest_is_even(&b->rows) || (rows > LZ_TILE_ROWS && b->rows.stride[2] % 1024 == 0);
}

static double gemm_cycles(const lz_simd *simd, const lz_matrix_layout *a, const lz_matrix_layout *b,
                          bool gathered) {
  const int64_t rows = lz_nest_size(&a->rows), cols = lz_nest_size(&b->cols), depth = lz_nest_size(&b->rows);
  return multiply_cycles(simd, rows, cols, depth) + (needs_packed_a(a) ? 0.5 * (double)(rows * depth) : 0) +
         (needs_packed_b(simd, rows, b) ? (double)(depth * cols) * pack_cycles_per_float(b) : 0) +
         (gathered ? 1.5 * (double)(rows * cols) : 0);
}

// Halves the tasks, along whichever axis costs least, until the threads have enough to share evenly.
static void split_for_threads(plan *p, int64_t threads) {
  const double multiply_per_cycle = 2.0 * (double)p->simd->lanes;
  for (;;) {
    p->row_tasks = lz_ceil_div(p->rows, p->task_rows);
    p->col_tasks = lz_ceil_div(p->cols, p->task_cols);
    p->depth_tasks = lz_max64(1, lz_ceil_div(p->depth, p->task_depth));
    const int64_t tasks = p->tasks = p->batch * p->row_tasks * p->col_tasks * p->depth_tasks;
    if (threads == 1 || tasks >= 8 * threads) return;

    // What a halving adds, as a share of the arithmetic: packing `b` again, reading `a` again, or adding up.
    const double pack = pack_cycles_per_float(&p->gemm.b_layout);
    const double by_rows = p->task_rows > LZ_TILE_ROWS ? pack / (double)p->task_rows : HUGE_VAL;
    const double by_cols = p->task_cols > p->simd->panel ? 0.2 / (double)p->task_cols : HUGE_VAL;
    const double by_depth =
        p->task_depth > 64 && !p->gemm.part_depth ? 1.5 / (double)p->task_depth : HUGE_VAL;
    const double least = fmin(by_rows, fmin(by_cols, by_depth));
    // A thread that starts late leaves about half a task of imbalance, even when the tasks divide evenly.
    const double idle =
        1 - (double)tasks / (double)lz_round_up(tasks, threads) + 0.1 * (double)threads / (double)tasks;
    if (least * multiply_per_cycle > idle) return;
    if (least == by_rows) {
      p->task_rows = lz_round_up(lz_ceil_div(p->task_rows, 2), LZ_TILE_ROWS);
    } else if (least == by_cols) {
      p->task_cols = lz_round_up(lz_ceil_div(p->task_cols, 2), p->simd->panel);
    } else {
      p->task_depth = lz_ceil_div(p->task_depth, 2);
    }
  }
}

static void choose_blocks(plan *p, int64_t threads) {
  const lz_matrix_layout *a = &p->gemm.a_layout;
  const int64_t panel = p->simd->panel;
  p->batch = lz_nest_size(&a->batch);
  p->rows = lz_nest_size(&a->rows);
  p->depth = lz_nest_size(&a->cols);
  p->cols = lz_nest_size(&p->gemm.b_layout.cols);
  const int64_t fitting_cols = BLOCK_FLOATS_PER_LANE * p->simd->lanes / lz_even_block(p->depth, MAX_DEPTH, 8);
  p->task_rows = lz_even_block(p->rows, MAX_ROWS, LZ_TILE_ROWS);
  p->task_cols = lz_even_block(p->cols, lz_min64(fitting_cols / panel * panel, MAX_COLS), panel);
  p->task_depth = lz_max64(1, p->depth);
  split_for_threads(p, threads);
  p->block_depth = lz_even_block(p->task_depth, MAX_DEPTH, 8);
  p->pack_a = needs_packed_a(a);
  p->pack_b =
      p->gemm.b_element != LZ_ELEMENT_WORD || needs_packed_b(p->simd, p->task_rows, &p->gemm.b_layout);
  p->fetches_a = p->batch * p->rows * p->depth >= LEAST_FETCHED_AC;
  p->fetches_b = p->batch * p->depth * p->cols >= LEAST_FETCHED_B;
  p->fetches_c = p->batch * p->rows * p->cols >= LEAST_FETCHED_AC;
  const int64_t part = p->gemm.part_depth;
  if (part) p->block_depth = lz_max64(p->block_depth / part, 1) * part;
}

// Copies a strip of `a` so that each tile's rows lie side by side, and points `block` at the copy.
static void pack_strip(lz_multiply_args *block, float *to, int64_t *rows, const int64_t *packed_cols) {
  const int64_t depth = block->depth, tile_floats = depth * LZ_TILE_ROWS;
  bool contiguous = true;
  for (int64_t i = 1; i < block->rows; i++) contiguous &= rows[i] == rows[0] + i;
  const int64_t whole_tiles = contiguous ? block->rows / LZ_TILE_ROWS : 0;
  for (int64_t k = 0; k < depth; k++) {
    const float *from = block->a + block->a_cols[k];
    float *step = to + k * LZ_TILE_ROWS;
    const float *ahead = block->a + block->a_cols[lz_min64(k + PACK_AHEAD, depth - 1)] + rows[0];
    for (int64_t i = 0; i < block->rows; i += 16) __builtin_prefetch(ahead + i);
    __builtin_prefetch(ahead + block->rows - 1);  // A strip seldom starts on a cache line.
    for (int64_t tile = 0; tile < whole_tiles; tile++) {
      memcpy(step + tile * tile_floats, from + rows[0] + tile * LZ_TILE_ROWS, sizeof(float[LZ_TILE_ROWS]));
    }
    for (int64_t i = whole_tiles * LZ_TILE_ROWS; i < block->rows; i++) {
      step[i / LZ_TILE_ROWS * tile_floats + i % LZ_TILE_ROWS] = from[rows[i]];
    }
  }
  for (int64_t i = 0; i < block->rows; i++) rows[i] = i / LZ_TILE_ROWS * tile_floats + i % LZ_TILE_ROWS;
  block->a = to;
  block->a_cols = packed_cols;
}

static void multiply_by_parts(const lz_simd *simd, const lz_multiply_args *strip, int64_t part_depth) {
  lz_multiply_args part = *strip;
  part.depth = part_depth;
  for (int64_t k = 0; k < strip->depth; k += part_depth, part.accumulate = true) {
    part.a_cols = strip->a_cols + k;
    part.b = strip->b + k * strip->b_row_stride;
    part.epilogue = k + part_depth == strip->depth ? strip->epilogue : (lz_epilogue){0};
    simd->multiply(&part);
  }
}

// One block of `b`, and the task's rows that run past it.
typedef struct {
  int64_t batch, output, row, col, cols;
  int64_t first, k, end;  // The task's part of the summed dimension, and where in it the block starts.
} place;

static place place_of(const plan *p, int64_t task) {
  const int64_t col = task % p->col_tasks * p->task_cols, output = task / p->col_tasks / p->row_tasks;
  const int64_t first = output % p->depth_tasks * p->task_depth;
  return (place){.batch = output / p->depth_tasks,
                 .output = output,
                 .row = task / p->col_tasks % p->row_tasks * p->task_rows,
                 .col = col,
                 .cols = lz_min64(p->task_cols, p->cols - col),
                 .first = first,
                 .k = first,
                 .end = lz_min64(first + p->task_depth, p->depth)};
}

static lz_positions depth_of(const plan *p, const place *at) {
  return (lz_positions){at->k, lz_min64(p->block_depth, at->end - at->k)};
}
static lz_positions strip_of(const plan *p, const place *at, int64_t row) {
  return (lz_positions){row, lz_min64(STRIP_ROWS, lz_min64(at->row + p->task_rows, p->rows) - row)};
}

// The parts of `a` and `c` for a later strip.
static void fetch_strip(const plan *p, const place *at, int64_t row, lz_fetch *fetch) {
  const lz_gemm *m = &p->gemm;
  const lz_positions rows = strip_of(p, at, row), depth = depth_of(p, at), cols = {at->col, at->cols};
  const int64_t c_batch = lz_nest_offset(&m->c_layout.batch, at->output);
  if (p->fetches_a)
    lz_fetch_add(fetch, lz_layout_runs(m->a + lz_nest_offset(&m->a_layout.batch, at->batch), sizeof(float),
                                       &m->a_layout, rows, depth));
  if (p->fetches_c)
    lz_fetch_add(fetch, lz_layout_runs(m->c + c_batch, sizeof(float), &m->c_layout, rows, cols));
  if (p->fetches_c && m->epilogue.residual && at->k + depth.count == at->end)
    lz_fetch_add(fetch,
                 lz_layout_runs(m->epilogue.residual + c_batch, sizeof(float), &m->c_layout, rows, cols));
}

// `next` is the block that follows, or NULL.
static void multiply_rows(const plan *p, const lz_multiply_args *block, const place *at, const place *next,
                          float *packed_a) {
  const lz_gemm *m = &p->gemm;
  int64_t a_rows[STRIP_ROWS], c_rows[STRIP_ROWS], packed_cols[MAX_DEPTH];
  for (int64_t k = 0; p->pack_a && k < block->depth; k++) packed_cols[k] = k * LZ_TILE_ROWS;
  lz_runs next_b = {0};
  if (next && p->fetches_b) {
    next_b = lz_layout_runs(lz_gemm_b_at(p->simd, m, lz_nest_offset(&m->b_layout.batch, next->batch)),
                            lz_gemm_b_bytes(p->simd, m), &m->b_layout, depth_of(p, next),
                            (lz_positions){next->col, next->cols});
  }
  const int64_t rows = lz_min64(p->task_rows, p->rows - at->row), strips = lz_ceil_div(rows, STRIP_ROWS);
  const int64_t whole_strips = lz_max64(1, rows / STRIP_ROWS);
  for (int64_t i = 0; i < strips; i++) {
    const int64_t row = at->row + i * STRIP_ROWS;
    lz_multiply_args strip = *block;
    strip.rows = strip_of(p, at, row).count;
    strip.a_rows = a_rows;
    strip.c_rows = c_rows;
    lz_nest_offsets(&m->a_layout.rows, row, strip.rows, a_rows);
    lz_nest_offsets(&m->c_layout.rows, row, strip.rows, c_rows);
    if (p->pack_a) pack_strip(&strip, packed_a, a_rows, packed_cols);
    if (m->part_depth) {
      multiply_by_parts(p->simd, &strip, m->part_depth);
      continue;
    }
    lz_fetch fetch = {0};
    if (i + 1 < strips) {
      fetch_strip(p, at, row + STRIP_ROWS, &fetch);
    } else if (next) {
      fetch_strip(p, next, next->row, &fetch);
    }
    lz_fetch_add(&fetch, lz_runs_share(next_b, i, whole_strips));
    lz_fetch_during(&fetch, p->simd, &strip);
    p->simd->multiply(&strip);
  }
}

static void multiply_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_gemm *m = &p->gemm;
  place at = place_of(p, task);
  const int64_t panel = p->simd->panel;
  const int64_t c_offset = lz_nest_offset(&m->c_layout.batch, at.output) + at.col;
  const void *b = lz_gemm_b_at(p->simd, m, lz_nest_offset(&m->b_layout.batch, at.batch));

  int64_t a_cols[MAX_DEPTH], b_rows[MAX_DEPTH], b_cols[MAX_COLS];
  lz_nest_offsets(&m->b_layout.cols, at.col, at.cols, b_cols);
  do {
    const int64_t depth = depth_of(p, &at).count;
    lz_nest_offsets(&m->a_layout.cols, at.k, depth, a_cols);
    lz_multiply_args block = {.cols = at.cols,
                              .depth = depth,
                              .a = m->a + lz_nest_offset(&m->a_layout.batch, at.batch),
                              .a_cols = a_cols,
                              .b = scratch,
                              .b_row_stride = panel,
                              .b_panel_stride = depth * panel,
                              .c = m->c + c_offset,
                              .accumulate = at.k > at.first};
    if (p->pack_b) {
      lz_nest_offsets(&m->b_layout.rows, at.k, depth, b_rows);
      p->simd->pack(&(lz_pack_args){depth, at.cols, b, b_rows, b_cols, scratch, m->b_element});
    } else {
      block.b_row_stride = m->b_layout.rows.stride[2];
      block.b_panel_stride = panel;
      block.b = (const float *)b + at.k * block.b_row_stride + at.col;
    }
    place next = at;
    next.k += depth;
    const bool is_last = next.k == at.end, has_next = !is_last || task + 1 < p->tasks;
    if (is_last)
      block.epilogue = lz_epilogue_at(&m->epilogue, at.batch * m->epilogue_batch_stride + at.col, c_offset);
    if (is_last && has_next) next = place_of(p, task + 1);
    multiply_rows(p, &block, &at, has_next ? &next : NULL, scratch + p->block_depth * p->task_cols);
    at.k += depth;
  } while (at.k < at.end);
}

bool lz_gemm_run(const lz_cpu *cpu, const lz_gemm *gemm) {
  lz_gemm m = *gemm;
  m.a_layout = lz_layout_merged(&m.a_layout);
  m.b_layout = lz_layout_merged(&m.b_layout);
  m.c_layout = lz_layout_merged(&m.c_layout);
  const int64_t rows = lz_nest_size(&m.c_layout.rows), cols = lz_nest_size(&m.c_layout.cols);
  if (lz_gemm_suits_dots(cpu->simd, &m)) return lz_gemm_run_as_dots(cpu, &m);
  if (lz_gemm_suits_rows(&m)) return lz_gemm_run_as_rows(cpu, &m);
  if (lz_gemm_is_small(cpu->simd, &m)) return lz_gemm_run_small(cpu, &m);
  const lz_matrix_layout a_transposed = transposed(&m.a_layout), b_transposed = transposed(&m.b_layout);

  // bᵀaᵀ is cheaper when `b` is too narrow to fill a vector, or dear to pack for the few rows that use it.
  const double straight_cycles =
      gemm_cycles(cpu->simd, &m.a_layout, &m.b_layout, !lz_nest_is_contiguous(&m.c_layout.cols));
  const double swapped_cycles = gemm_cycles(cpu->simd, &b_transposed, &a_transposed, true);
  const bool swapped = m.b_element == LZ_ELEMENT_WORD && swapped_cycles < 0.9 * straight_cycles;
  const double cycles =
      (swapped ? swapped_cycles : straight_cycles) * (double)lz_nest_size(&m.c_layout.batch);
  plan p = {.simd = cpu->simd, .gemm = m};
  if (swapped)
    p.gemm = (lz_gemm){
        .a = m.b, .b = m.a, .a_layout = b_transposed, .b_layout = a_transposed, .part_depth = m.part_depth};
  choose_blocks(&p, lz_cpu_threads_for(cpu, cycles));

  const int64_t outputs = p.batch * p.depth_tasks;
  const lz_tasks multiply = {p.tasks, cycles, p.block_depth * (p.task_cols + STRIP_ROWS), multiply_task, &p};
  if (!swapped && p.depth_tasks == 1 && lz_nest_is_contiguous(&m.c_layout.cols))
    return lz_cpu_run(cpu, &multiply);

  float *parts = p.gemm.c = lz_scratch_acquire(outputs * rows * cols);
  p.gemm.c_layout =
      (lz_matrix_layout){lz_nest_of(outputs, rows * cols), lz_nest_of(p.rows, p.cols), lz_nest_of(p.cols, 1)};
  p.gemm.epilogue = (lz_epilogue){0};
  const bool done =
      parts && lz_cpu_run(cpu, &multiply) && lz_gemm_gather(cpu, &m, parts, p.depth_tasks, swapped);
  lz_scratch_release(parts);
  return done;
}
