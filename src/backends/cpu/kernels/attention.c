// A task packs one head's operands, then takes a block of queries at a time through all its GEMMs. Under a
// causal mask, a block leaves out the keys that none of its queries sees.
#include "backends/cpu/kernels/attention.h"

#include <string.h>

enum { BLOCK_QUERIES = 48, BLOCK = 256 };  // BLOCK bounds each side of one GEMM.

typedef struct {
  const float *data;
  int64_t row_stride, col_stride;
} matrix;

typedef struct {
  float *data;  // Panels, each with all the rows.
  int64_t rows;
} packed;

static matrix transposed(matrix m) { return (matrix){m.data, m.col_stride, m.row_stride}; }
static matrix from_row(matrix m, int64_t row) {
  return (matrix){m.data + row * m.row_stride, m.row_stride, m.col_stride};
}

static int64_t packed_floats(const lz_simd *simd, int64_t rows, int64_t cols) {
  return rows * lz_round_up(cols, simd->panel);
}

// Takes its memory from the front of `*scratch`.
static packed pack(const lz_simd *simd, matrix m, int64_t rows, int64_t cols, float **scratch) {
  const packed result = {*scratch, rows};
  *scratch += packed_floats(simd, rows, cols);
  int64_t from_rows[BLOCK], from_cols[LZ_MAX_PANEL];
  lz_fill_multiples(from_rows, lz_min64(BLOCK, rows), m.row_stride);
  lz_fill_multiples(from_cols, simd->panel, m.col_stride);
  for (int64_t row = 0; row < rows; row += BLOCK) {
    for (int64_t col = 0; col < cols; col += simd->panel) {
      simd->pack(&(lz_pack_args){lz_min64(BLOCK, rows - row), lz_min64(simd->panel, cols - col),
                                 m.data + row * m.row_stride + col * m.col_stride, from_rows, from_cols,
                                 result.data + col * rows + row * simd->panel});
    }
  }
  return result;
}

static packed packed_from_row(const lz_simd *simd, packed b, int64_t row) {
  return (packed){b.data + row * simd->panel, b.rows};
}

typedef struct {
  int64_t rows, depth, cols;  // At most BLOCK rows.
  float *c;
  int64_t c_stride;
  bool accumulate;
} gemm;

static void multiply(const lz_simd *simd, matrix a, packed b, gemm p) {
  int64_t a_rows[BLOCK], a_cols[BLOCK], c_rows[BLOCK];
  lz_fill_multiples(a_rows, p.rows, a.row_stride);
  lz_fill_multiples(a_cols, lz_min64(BLOCK, p.depth), a.col_stride);
  lz_fill_multiples(c_rows, p.rows, p.c_stride);
  for (int64_t col = 0; col < p.cols; col += BLOCK) {
    for (int64_t k = 0; k < p.depth; k += BLOCK) {
      simd->multiply(&(lz_multiply_args){.rows = p.rows,
                                         .cols = lz_min64(BLOCK, p.cols - col),
                                         .depth = lz_min64(BLOCK, p.depth - k),
                                         .a = a.data + k * a.col_stride,
                                         .a_rows = a_rows,
                                         .a_cols = a_cols,
                                         .b = b.data + col * b.rows + k * simd->panel,
                                         .b_row_stride = simd->panel,
                                         .b_panel_stride = b.rows * simd->panel,
                                         .c = p.c + col,
                                         .c_rows = c_rows,
                                         .accumulate = p.accumulate || k > 0});
    }
  }
}

typedef struct {
  const lz_simd *simd;
  const lz_heads *heads;
  const lz_head_arrays *arrays;
  int64_t
      shares;  // Tasks for each head, which take turns at its blocks: of queries forward, of keys backward.
  int64_t score_stride;  // An odd number of cache lines.
  float *dq_parts;       // [head, share after the first, queries, width]
} plan;

static int64_t head_offset(const plan *p, const lz_head_layout *layout, int64_t head) {
  return layout->offset + head / p->heads->heads * layout->batch + head % p->heads->heads * layout->head;
}

static matrix head_of(const plan *p, const float *data, const lz_head_layout *layout, int64_t head) {
  return (matrix){data + head_offset(p, layout, head), layout->row, 1};
}

// How many keys a query sees, of `count` from `first_key` on.
static int64_t visible_keys(const lz_heads *h, int64_t query, int64_t first_key, int64_t count) {
  return h->causal ? lz_max64(0, lz_min64(count, query + 1 - first_key)) : count;
}

static lz_softmax_row_args score_row(const plan *p, int64_t head, int64_t query, int64_t first_key,
                                     int64_t count) {
  const float *bias = p->arrays->bias;
  if (bias) bias = from_row(head_of(p, bias, &p->heads->bias, head), query).data + first_key;
  return (lz_softmax_row_args){count, visible_keys(p->heads, query, first_key, count), .bias = bias,
                               .scale = p->arrays->scale};
}

static void forward_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_heads *h = p->heads;
  const lz_head_arrays *a = p->arrays;
  const int64_t head = task / p->shares;
  const matrix q = head_of(p, a->q, &h->q, head);
  const packed kt = pack(p->simd, transposed(head_of(p, a->k, &h->k, head)), h->width, h->keys, &scratch);
  const packed v = pack(p->simd, head_of(p, a->v, &h->v, head), h->keys, h->value_width, &scratch);
  float *out = a->out + head_offset(p, &h->out, head), *scores = scratch;
  for (int64_t first = task % p->shares * BLOCK_QUERIES; first < h->queries;
       first += p->shares * BLOCK_QUERIES) {
    const int64_t rows = lz_min64(BLOCK_QUERIES, h->queries - first),
                  keys = visible_keys(h, first + rows - 1, 0, h->keys);
    multiply(p->simd, from_row(q, first), kt,
             (gemm){rows, h->width, lz_round_up(keys, p->simd->lanes), scores, p->score_stride});
    for (int64_t i = 0; i < rows; i++) {
      lz_softmax_row_args row = score_row(p, head, first + i, 0, keys);
      row.scores = scores + i * p->score_stride;
      a->log_sum_exp[head * h->queries + first + i] = p->simd->softmax_row(&row);
    }
    multiply(p->simd, (matrix){scores, p->score_stride, 1}, v,
             (gemm){rows, keys, h->value_width, out + first * h->out.row, h->out.row});
  }
}

static double forward_cycles(const lz_cpu *cpu, const lz_heads *h) {
  return (double)(h->batch * h->heads * h->queries) * (double)(h->keys * (h->width + h->value_width + 32)) /
         (2.0 * (double)cpu->simd->lanes);
}

// Heads are split only when there are too few to keep the threads busy.
static int64_t shares_for(const lz_cpu *cpu, const lz_heads *h, int64_t blocks) {
  return lz_min64(blocks, lz_ceil_div(2 * cpu->threads, h->batch * h->heads));
}

bool lz_heads_attend(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays) {
  const lz_heads *h = heads;
  const int64_t count = h->batch * h->heads;
  const int64_t shares = shares_for(cpu, h, lz_ceil_div(h->queries, BLOCK_QUERIES));
  plan p = {cpu->simd, h, arrays, shares, lz_round_up(h->keys, 16) | 16};
  const int64_t floats = packed_floats(p.simd, h->width, h->keys) +
                         packed_floats(p.simd, h->keys, h->value_width) + BLOCK_QUERIES * p.score_stride;
  return lz_cpu_run(cpu, &(lz_tasks){count * shares, forward_cycles(cpu, h), floats, forward_task, &p});
}

// What a task's blocks of keys share.
typedef struct {
  int64_t head;
  matrix q, dout;
  packed packed_q, packed_dout;
  const float *output_dots;  // Of each query: out · dout.
  float *dq;
  int64_t dq_stride;
} head_gradient;

static void clear_rows(float *rows, int64_t count, int64_t width, int64_t stride) {
  for (int64_t i = 0; i < count; i++) memset(rows + i * stride, 0, lz_float_bytes(width));
}

// Makes dk and dv for one block of keys, and adds its part of dq. The first block, which every query sees,
// starts dq.
static void backward_keys(const plan *p, const head_gradient *g, int64_t first_key, float *scratch) {
  const lz_simd *simd = p->simd;
  const lz_heads *h = p->heads;
  const lz_head_arrays *a = p->arrays;
  const int64_t count = lz_min64(BLOCK, h->keys - first_key), stride = p->score_stride;
  const matrix keys = from_row(head_of(p, a->k, &h->k, g->head), first_key);
  const packed k = pack(simd, keys, count, h->width, &scratch),
               kt = pack(simd, transposed(keys), h->width, count, &scratch);
  const packed vt = pack(simd, transposed(from_row(head_of(p, a->v, &h->v, g->head), first_key)),
                         h->value_width, count, &scratch);
  float *scores = scratch, *dscores = scores + BLOCK_QUERIES * stride;
  float *dk = a->dk + head_offset(p, &h->dk, g->head) + first_key * h->dk.row;
  float *dv = a->dv + head_offset(p, &h->dv, g->head) + first_key * h->dv.row;
  clear_rows(dk, count, h->width, h->dk.row);
  clear_rows(dv, count, h->value_width, h->dv.row);

  for (int64_t first = h->causal ? first_key : 0; first < h->queries; first += BLOCK_QUERIES) {
    const int64_t rows = lz_min64(BLOCK_QUERIES, h->queries - first),
                  seen = visible_keys(h, first + rows - 1, first_key, count);
    const int64_t cols = lz_round_up(seen, simd->lanes);
    multiply(simd, from_row(g->q, first), kt, (gemm){rows, h->width, cols, scores, stride});
    multiply(simd, from_row(g->dout, first), vt, (gemm){rows, h->value_width, cols, dscores, stride});
    for (int64_t i = 0; i < rows; i++) {
      lz_softmax_row_args row = score_row(p, g->head, first + i, first_key, seen);
      row.scores = scores + i * stride;
      row.gradients = dscores + i * stride;
      row.log_sum_exp = a->log_sum_exp[g->head * h->queries + first + i];
      row.output_dot_gradient = g->output_dots[first + i];
      simd->softmax_row_gradient(&row);
    }
    multiply(simd, (matrix){dscores, stride, 1}, k,
             (gemm){rows, seen, h->width, g->dq + first * g->dq_stride, g->dq_stride, first_key > 0});
    multiply(simd, (matrix){dscores, 1, stride}, packed_from_row(simd, g->packed_q, first),
             (gemm){seen, rows, h->width, dk, h->dk.row, true});
    multiply(simd, (matrix){scores, 1, stride}, packed_from_row(simd, g->packed_dout, first),
             (gemm){seen, rows, h->value_width, dv, h->dv.row, true});
  }
}

static float dot(const float *a, const float *b, int64_t count) {
  float sums[8] = {0};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; lane++) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; i++) sums[0] += a[i] * b[i];
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

static float *dq_part(const plan *p, int64_t head, int64_t share) {
  return p->dq_parts + (head * (p->shares - 1) + share - 1) * p->heads->queries * p->heads->width;
}

static void backward_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_heads *h = p->heads;
  const int64_t head = task / p->shares, share = task % p->shares;
  head_gradient g = {head, head_of(p, p->arrays->q, &h->q, head), head_of(p, p->arrays->dout, &h->dout, head),
                     .output_dots = scratch};
  g.dq = share ? dq_part(p, head, share) : p->arrays->dq + head_offset(p, &h->dq, head);
  g.dq_stride = share ? h->width : h->dq.row;
  if (share) clear_rows(g.dq, h->queries, h->width, g.dq_stride);
  const matrix out = head_of(p, p->arrays->out, &h->out, head);
  for (int64_t i = 0; i < h->queries; i++)
    scratch[i] = dot(from_row(out, i).data, from_row(g.dout, i).data, h->value_width);
  scratch += lz_round_up(h->queries, LZ_MAX_LANES);
  g.packed_q = pack(p->simd, g.q, h->queries, h->width, &scratch);
  g.packed_dout = pack(p->simd, g.dout, h->queries, h->value_width, &scratch);
  for (int64_t key = share * BLOCK; key < h->keys; key += p->shares * BLOCK)
    backward_keys(p, &g, key, scratch);
}

static void add_dq_task(void *context, int64_t head, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_heads *h = p->heads;
  for (int64_t share = 1; share < p->shares; share++) {
    const float *restrict part = dq_part(p, head, share);
    float *restrict dq = p->arrays->dq + head_offset(p, &h->dq, head);
    for (int64_t i = 0; i < h->queries; i++) {
      for (int64_t j = 0; j < h->width; j++) dq[i * h->dq.row + j] += part[i * h->width + j];
    }
  }
}

bool lz_heads_attend_gradient(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays) {
  const lz_heads *h = heads;
  const lz_simd *simd = cpu->simd;
  const int64_t count = h->batch * h->heads, keys = lz_min64(BLOCK, h->keys);
  plan p = {simd, h, arrays, shares_for(cpu, h, lz_ceil_div(h->keys, BLOCK)), lz_round_up(keys, 16) | 16};
  const int64_t for_head = lz_round_up(h->queries, LZ_MAX_LANES) + packed_floats(simd, h->queries, h->width) +
                           packed_floats(simd, h->queries, h->value_width);
  const int64_t for_keys = packed_floats(simd, keys, h->width) +
                           packed_floats(simd, h->width + h->value_width, keys) +
                           p.score_stride * 2 * BLOCK_QUERIES;
  const lz_tasks backward = {count * p.shares, 2.5 * forward_cycles(cpu, h), for_head + for_keys,
                             backward_task, &p};
  if (p.shares == 1) return lz_cpu_run(cpu, &backward);

  const int64_t part_floats = count * (p.shares - 1) * h->queries * h->width;
  p.dq_parts = lz_scratch_acquire(part_floats);
  const bool done = p.dq_parts && lz_cpu_run(cpu, &backward) &&
                    lz_cpu_run(cpu, &(lz_tasks){count, 0.5 * (double)part_floats, 0, add_dq_task, &p});
  lz_scratch_release(p.dq_parts);
  return done;
}
