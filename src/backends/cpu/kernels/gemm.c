// Cuts a GEMM into tasks. A task packs a block of `b` that fits the second cache, and runs its rows of `a`
// past it. Costs below are rough counts of cycles, which only have to rank the choices.
#include "backends/cpu/kernels/gemm.h"

#include <math.h>
#include <string.h>

enum {
  MAX_DEPTH = LZ_MAX_PART_DEPTH,  // Of a block. A tile's rows of `a` then take 9 KiB.
  MAX_COLS = 512,                 // Of a block.
  MAX_ROWS = 1536,                // Of a task, so that its part of `c` is still cached for the next block.
  STRIP_ROWS = 8 * LZ_TILE_ROWS,  // Rows whose offsets are worked out at once.
  BLOCK_FLOATS_PER_LANE = 6144,   // 192 KiB with AVX2; processors with wider vectors have larger caches.
  STREAMED_DEPTH = 16,  // Of a block of `b` that is read once, so that its rows are fetched as streams.
  LEAST_DOT_DEPTH = 64,
  GATHER_ROWS = 32,
  GATHER_COLS = 128,
  FEW_ROWS = 48,
  PACK_AHEAD = 8,
};

void lz_nest_offsets(const lz_nest *axis, int64_t first, int64_t count, int64_t *out_offsets) {
  if (count == 0) return;
  const int64_t *size = axis->size, *stride = axis->stride;
  int64_t inner = first, middle = 0, outer = 0;
  if (first >= size[2]) {  // Dividing would be much of a small GEMM's time.
    inner = first % size[2];
    middle = first / size[2] % size[1];
    outer = first / size[2] / size[1];
  }
  while (count > 0) {
    const int64_t run = lz_min64(count, size[2] - inner), step = stride[2];
    int64_t offset = outer * stride[0] + middle * stride[1] + inner * step;
    for (int64_t i = 0; i < run; i++, offset += step) *out_offsets++ = offset;
    count -= run;
    inner = 0;
    if (++middle == size[1]) {
      middle = 0;
      outer++;
    }
  }
}

int64_t lz_nest_offset(const lz_nest *axis, int64_t position) {
  if (position < axis->size[2]) return position * axis->stride[2];
  int64_t offset = 0;
  lz_nest_offsets(axis, position, 1, &offset);
  return offset;
}

// Merges dimensions that continue one another, and moves what is left inward.
static lz_nest merged(const lz_nest *axis) {
  lz_nest result = lz_nest_of(1, 1);
  for (int from = LZ_NEST_RANK - 1, to = from; from >= 0; from--) {
    if (axis->size[from] == 1) continue;
    if (result.size[to] != 1 && axis->stride[from] != result.size[to] * result.stride[to]) to--;
    if (result.size[to] == 1) result.stride[to] = axis->stride[from];
    result.size[to] *= axis->size[from];
  }
  return result;
}

static lz_matrix_layout merged_layout(const lz_matrix_layout *layout) {
  return (lz_matrix_layout){merged(&layout->batch), merged(&layout->rows), merged(&layout->cols)};
}

// How many neighbouring positions of a merged axis are neighbours in memory.
static int64_t run_length(const lz_nest *axis) { return axis->stride[2] == 1 ? axis->size[2] : 1; }
static bool is_contiguous(const lz_nest *axis) { return run_length(axis) == lz_nest_size(axis); }

static lz_matrix_layout transposed(const lz_matrix_layout *layout) {
  return (lz_matrix_layout){layout->batch, layout->cols, layout->rows};
}

typedef struct {
  const lz_simd *simd;
  lz_gemm gemm;  // What the tasks compute: the caller's, or its transpose, perhaps into partial sums.
  int64_t batch, rows, cols, depth;
  int64_t task_rows, task_cols, task_depth, block_depth;
  int64_t row_tasks, col_tasks, depth_tasks;
  bool pack_a, pack_b;
} plan;

static double pack_cycles_per_float(const lz_matrix_layout *b) {
  return run_length(&b->cols) >= 8 ? 0.25 : run_length(&b->rows) >= 4 ? 0.5 : 1.3;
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
  return run_length(&a->rows) >= LZ_TILE_ROWS && a->cols.stride[2] >= 64;
}

// A few rows of `a` do not pay for packing a `b` whose rows are whole vectors and spread over the cache.
static bool needs_packed_b(const lz_simd *simd, int64_t rows, const lz_matrix_layout *b) {
  return rows > FEW_ROWS || !is_contiguous(&b->cols) || b->cols.size[2] % simd->lanes ||
         b->rows.size[2] != lz_nest_size(&b->rows) || (rows > LZ_TILE_ROWS && b->rows.stride[2] % 1024 == 0);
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
    const int64_t tasks = p->batch * p->row_tasks * p->col_tasks * p->depth_tasks;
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
  p->pack_b = needs_packed_b(p->simd, p->task_rows, &p->gemm.b_layout);
  if (!p->pack_b && p->rows <= LZ_TILE_ROWS && p->cols > panel)
    p->block_depth = lz_min64(p->block_depth, STREAMED_DEPTH);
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

static void multiply_rows(const plan *p, const lz_multiply_args *block, int64_t first, int64_t end,
                          float *packed_a) {
  int64_t a_rows[STRIP_ROWS], c_rows[STRIP_ROWS], packed_cols[MAX_DEPTH];
  for (int64_t k = 0; p->pack_a && k < block->depth; k++) packed_cols[k] = k * LZ_TILE_ROWS;
  for (int64_t row = first; row < end; row += STRIP_ROWS) {
    lz_multiply_args strip = *block;
    strip.rows = lz_min64(STRIP_ROWS, end - row);
    strip.a_rows = a_rows;
    strip.c_rows = c_rows;
    lz_nest_offsets(&p->gemm.a_layout.rows, row, strip.rows, a_rows);
    lz_nest_offsets(&p->gemm.c_layout.rows, row, strip.rows, c_rows);
    if (p->pack_a) pack_strip(&strip, packed_a, a_rows, packed_cols);
    if (p->gemm.part_depth) {
      multiply_by_parts(p->simd, &strip, p->gemm.part_depth);
    } else {
      p->simd->multiply(&strip);
    }
  }
}

static void multiply_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_gemm *m = &p->gemm;
  const int64_t col = task % p->col_tasks * p->task_cols, cols = lz_min64(p->task_cols, p->cols - col);
  const int64_t row = task / p->col_tasks % p->row_tasks * p->task_rows;
  const int64_t output = task / p->col_tasks / p->row_tasks, batch = output / p->depth_tasks;
  const int64_t first = output % p->depth_tasks * p->task_depth,
                end = lz_min64(first + p->task_depth, p->depth);
  const int64_t c_offset = lz_nest_offset(&m->c_layout.batch, output) + col;

  int64_t a_cols[MAX_DEPTH], b_rows[MAX_DEPTH], b_cols[MAX_COLS];
  lz_nest_offsets(&m->b_layout.cols, col, cols, b_cols);
  int64_t k = first;
  do {
    const int64_t depth = lz_min64(p->block_depth, end - k);
    lz_nest_offsets(&m->a_layout.cols, k, depth, a_cols);
    lz_multiply_args block = {.cols = cols,
                              .depth = depth,
                              .a = m->a + lz_nest_offset(&m->a_layout.batch, batch),
                              .a_cols = a_cols,
                              .b = scratch,
                              .b_row_stride = p->simd->panel,
                              .b_panel_stride = depth * p->simd->panel,
                              .c = m->c + c_offset,
                              .accumulate = k > first};
    const float *b = m->b + lz_nest_offset(&m->b_layout.batch, batch);
    if (p->pack_b) {
      lz_nest_offsets(&m->b_layout.rows, k, depth, b_rows);
      p->simd->pack(&(lz_pack_args){depth, cols, b, b_rows, b_cols, scratch});
    } else {
      block.b_row_stride = m->b_layout.rows.stride[2];
      block.b_panel_stride = p->simd->panel;
      block.b = b + k * block.b_row_stride + col;
    }
    k += depth;
    if (k == end)
      block.epilogue = lz_epilogue_at(&m->epilogue, batch * m->epilogue_batch_stride + col, c_offset);
    multiply_rows(p, &block, row, lz_min64(row + p->task_rows, p->rows),
                  scratch + p->block_depth * p->task_cols);
  } while (k < end);
}

// The second pass of a GEMM that could not be stored in place: sums the parts, and lays them out as `c`.
typedef struct {
  const lz_simd *simd;
  const lz_gemm *gemm;
  float *parts;  // [batch, part, rows, cols], or [batch, part, cols, rows] if `swapped`.
  int64_t part_count, rows, cols;
  bool swapped;
} gathering;

// Sums the parts of a block of `c` into rows of `cols` floats. `spare` has as much room as `out_sums`.
static void gather_block(const gathering *g, const float *parts, int64_t rows, int64_t cols, float *spare,
                         float *restrict out_sums) {
  for (int64_t part = 0; part < g->part_count; part++, parts += g->rows * g->cols) {
    float *to = part ? spare : out_sums;
    if (g->swapped) g->simd->transpose(&(lz_transpose_args){cols, rows, parts, g->rows, to, cols});
    for (int64_t i = 0; !g->swapped && i < rows; i++)
      memcpy(to + i * cols, parts + i * g->cols, lz_float_bytes(cols));
    for (int64_t j = 0; part && j < rows * cols; j++) out_sums[j] += spare[j];
  }
}

// `offsets` is NULL for a row whose floats are neighbours.
static void store_row(const lz_epilogue *epilogue, const int64_t *offsets, int64_t count,
                      float *restrict sums, float *to) {
  for (int64_t j = 0; epilogue->bias && j < count; j++) sums[j] += epilogue->bias[j];
  for (int64_t j = 0; epilogue->scale && j < count; j++) sums[j] *= epilogue->scale[j];
  for (int64_t j = 0; epilogue->shift && j < count; j++) sums[j] += epilogue->shift[j];
  for (int64_t j = 0; epilogue->residual && j < count; j++)
    sums[j] += epilogue->residual[offsets ? offsets[j] : j];
  for (int64_t j = 0; epilogue->relu && j < count; j++) sums[j] = sums[j] < 0 ? 0 : sums[j];
  if (!offsets) memcpy(to, sums, lz_float_bytes(count));
  for (int64_t j = 0; offsets && j < count; j++) to[offsets[j]] = sums[j];
}

// Whether each row of `c` is the transpose of a small matrix, as a filter is of its taps by its channels.
static bool rows_are_transposes(const lz_gemm *m) {
  const lz_nest *cols = &m->c_layout.cols;
  const lz_epilogue *e = &m->epilogue;
  return cols->size[0] == 1 && cols->stride[1] == 1 && cols->stride[2] == cols->size[1] && !e->bias &&
         !e->scale && !e->shift && !e->residual && !e->relu;
}

static void transpose_task(void *context, int64_t task, float *scratch) {
  const gathering *g = context;
  const lz_matrix_layout *c = &g->gemm->c_layout;
  const int64_t batch = task / g->rows, row = task % g->rows, *size = c->cols.size;
  const float *sums = g->parts + (batch * g->part_count * g->rows + row) * g->cols;
  if (g->part_count > 1) {
    gather_block(g, sums, 1, g->cols, scratch + g->cols, scratch);
    sums = scratch;
  }
  float *to = g->gemm->c + lz_nest_offset(&c->batch, batch) + lz_nest_offset(&c->rows, row);
  g->simd->transpose(&(lz_transpose_args){size[1], size[2], sums, size[2], to, size[1]});
}

static void gather_task(void *context, int64_t task, float *scratch) {
  const gathering *g = context;
  const lz_gemm *m = g->gemm;
  const int64_t row_tasks = lz_ceil_div(g->rows, GATHER_ROWS), batch = task / row_tasks;
  const int64_t first = task % row_tasks * GATHER_ROWS, rows = lz_min64(GATHER_ROWS, g->rows - first);
  const int64_t c_offset = lz_nest_offset(&m->c_layout.batch, batch);
  const float *parts = g->parts + batch * g->part_count * g->rows * g->cols;
  const bool is_in_order = is_contiguous(&m->c_layout.cols);
  int64_t c_rows[GATHER_ROWS] = {0}, c_cols[GATHER_COLS] = {0};
  lz_nest_offsets(&m->c_layout.rows, first, rows, c_rows);
  for (int64_t col = 0; col < g->cols; col += GATHER_COLS) {
    const int64_t cols = lz_min64(GATHER_COLS, g->cols - col);
    if (!is_in_order) lz_nest_offsets(&m->c_layout.cols, col, cols, c_cols);
    gather_block(g, parts + (g->swapped ? col * g->rows + first : first * g->cols + col), rows, cols,
                 scratch + GATHER_ROWS * GATHER_COLS, scratch);
    for (int64_t i = 0; i < rows; i++) {
      const int64_t at = c_offset + c_rows[i] + (is_in_order ? col : 0);
      const lz_epilogue epilogue = lz_epilogue_at(&m->epilogue, batch * m->epilogue_batch_stride + col, at);
      store_row(&epilogue, is_in_order ? NULL : c_cols, cols, scratch + i * cols, m->c + at);
    }
  }
}

bool lz_gemm_run(const lz_cpu *cpu, const lz_gemm *gemm) {
  lz_gemm m = *gemm;
  m.a_layout = merged_layout(&m.a_layout);
  m.b_layout = merged_layout(&m.b_layout);
  m.c_layout = merged_layout(&m.c_layout);
  const int64_t rows = lz_nest_size(&m.c_layout.rows), cols = lz_nest_size(&m.c_layout.cols);
  if (lz_min64(rows, cols) <= LZ_DOTS_FEW && !cpu->simd->takes_pairs && !m.part_depth &&
      is_contiguous(&m.a_layout.cols) && is_contiguous(&m.b_layout.rows) &&
      lz_nest_size(&m.a_layout.cols) >= LEAST_DOT_DEPTH) {
    return lz_gemm_run_as_dots(cpu, &m);
  }
  if (lz_gemm_is_small(cpu->simd, &m)) return lz_gemm_run_small(cpu, &m);
  const lz_matrix_layout a_transposed = transposed(&m.a_layout), b_transposed = transposed(&m.b_layout);

  // bᵀaᵀ is cheaper when `b` is too narrow to fill a vector, or dear to pack for the few rows that use it.
  const double straight_cycles =
      gemm_cycles(cpu->simd, &m.a_layout, &m.b_layout, !is_contiguous(&m.c_layout.cols));
  const double swapped_cycles = gemm_cycles(cpu->simd, &b_transposed, &a_transposed, true);
  const bool swapped = swapped_cycles < 0.9 * straight_cycles;
  const double cycles =
      (swapped ? swapped_cycles : straight_cycles) * (double)lz_nest_size(&m.c_layout.batch);
  plan p = {.simd = cpu->simd, .gemm = m};
  if (swapped)
    p.gemm = (lz_gemm){
        .a = m.b, .b = m.a, .a_layout = b_transposed, .b_layout = a_transposed, .part_depth = m.part_depth};
  choose_blocks(&p, lz_cpu_threads_for(cpu, cycles));

  const int64_t outputs = p.batch * p.depth_tasks;
  const lz_tasks multiply = {outputs * p.row_tasks * p.col_tasks, cycles,
                             p.block_depth * (p.task_cols + STRIP_ROWS), multiply_task, &p};
  if (!swapped && p.depth_tasks == 1 && is_contiguous(&m.c_layout.cols)) return lz_cpu_run(cpu, &multiply);

  gathering g = {cpu->simd, &m,     lz_scratch_acquire(outputs * rows * cols), p.depth_tasks, rows,
                 cols,      swapped};
  p.gemm.c = g.parts;
  p.gemm.c_layout =
      (lz_matrix_layout){lz_nest_of(outputs, rows * cols), lz_nest_of(p.rows, p.cols), lz_nest_of(p.cols, 1)};
  p.gemm.epilogue = (lz_epilogue){0};
  lz_tasks gather = {p.batch * lz_ceil_div(rows, GATHER_ROWS), (double)(outputs * rows * cols),
                     2 * GATHER_ROWS * GATHER_COLS, gather_task, &g};
  if (!swapped && rows_are_transposes(&m))
    gather = (lz_tasks){p.batch * rows, gather.cycles, 2 * cols, transpose_task, &g};
  const bool done = g.parts && lz_cpu_run(cpu, &multiply) && lz_cpu_run(cpu, &gather);
  lz_scratch_release(g.parts);
  return done;
}
