// A task packs a block of one head's keys and values at a time, and takes each block of queries that sees any
// of them through all five GEMMs.
#include <string.h>

#include "backends/cpu/kernels/attention_parts.h"

typedef struct {
  const lz_attending *a;
  int64_t shares;                // Tasks for each head, which take turns at its blocks of keys.
  int64_t stride, value_stride;  // Of float32 rows of either width.
  int64_t score_stride;          // An odd number of cache lines.
  float *dq_parts;               // By head and share, if there are several shares.
} plan;

// What a task's blocks of keys share.
typedef struct {
  int64_t head;
  lz_head_rows stored;
  lz_gradient_rows gradients;
  float *q, *dout, *dq;
  float *output_dots;  // Of each query: out · dout.
  bool is_bounded;     // All that it has read.
  lz_fetch next_operands, next_gradients;
} head_gradient;

// For one block of keys.
typedef struct {
  lz_key_range keys;
  lz_right_factor k, kt, vt;
  float *dk, *dv, *scores, *dscores;
} key_block;

static void backward_queries(const plan *p, head_gradient *g, const key_block *b, int64_t first, int64_t rows,
                             int64_t seen) {
  const lz_simd *simd = p->a->simd;
  const lz_heads *h = &p->a->heads;
  const int64_t cols = lz_round_up(seen, simd->lanes), stride = p->score_stride;
  const float *q = g->q + first * p->stride, *dout = g->dout + first * p->value_stride;
  lz_multiply_blocks(simd, (lz_left_factor){q, p->stride, 1}, b->kt,
                     (lz_block_gemm){rows, h->width, cols, b->scores, stride, .fetch = &g->next_operands});
  lz_multiply_blocks(
      simd, (lz_left_factor){dout, p->value_stride, 1}, b->vt,
      (lz_block_gemm){rows, h->value_width, cols, b->dscores, stride, .fetch = &g->next_operands});
  lz_softmax_block_args block = lz_softmax_block_of(p->a, g->stored.bias, first, rows,
                                                    (lz_key_range){b->keys.first, b->keys.first + seen});
  block.scores = b->scores;
  block.gradients = b->dscores;
  block.stride = stride;
  block.log_sum_exp = p->a->arrays.log_sum_exp + g->head * h->queries + first;
  block.output_dots = g->output_dots + first;
  simd->softmax_block_gradient(&block);
  lz_multiply_blocks(simd, (lz_left_factor){b->dscores, stride, 1}, b->k,
                     (lz_block_gemm){rows, seen, h->width, g->dq + first * p->stride, p->stride, true});
  lz_multiply_blocks(simd, (lz_left_factor){b->dscores, 1, stride},
                     (lz_right_factor){q, p->stride, simd->panel},
                     (lz_block_gemm){seen, rows, h->width, b->dk, p->stride, true, &g->next_gradients});
  lz_multiply_blocks(
      simd, (lz_left_factor){b->scores, 1, stride}, (lz_right_factor){dout, p->value_stride, simd->panel},
      (lz_block_gemm){seen, rows, h->value_width, b->dv, p->value_stride, true, &g->next_gradients});
}

static float *take_zeros(float **scratch, int64_t count) {
  return memset(lz_take_floats(scratch, count), 0, lz_float_bytes(count));
}

// Makes dk and dv for one block of keys, and adds its part of dq.
static void backward_keys(const plan *p, head_gradient *g, int64_t first_key, float *scratch) {
  const lz_attending *a = p->a;
  const lz_heads *h = &a->heads;
  const int64_t count = lz_min64(LZ_BLOCK_KEYS, h->keys - first_key);
  const lz_stored_rows k = lz_rows_from(g->stored.k, first_key, 0),
                       v = lz_rows_from(g->stored.v, first_key, 0);
  key_block b = {{first_key, first_key + count}};
  b.k = lz_panels_of(a->simd, k, count, h->width, &scratch, &g->is_bounded);
  b.kt = lz_panels_of_transpose(a->simd, k, count, h->width, &scratch, &g->is_bounded);
  b.vt = lz_panels_of_transpose(a->simd, v, count, h->value_width, &scratch, &g->is_bounded);
  b.dk = take_zeros(&scratch, count * p->stride);
  b.dv = take_zeros(&scratch, count * p->value_stride);
  b.scores = lz_take_floats(&scratch, LZ_BLOCK_QUERIES * p->score_stride);
  b.dscores = scratch;
  for (int64_t first = h->causal ? first_key : 0; first < h->queries; first += LZ_BLOCK_QUERIES) {
    const int64_t rows = lz_min64(LZ_BLOCK_QUERIES, h->queries - first);
    lz_key_range keys = {first_key, h->causal ? lz_min64(b.keys.end, first + rows) : b.keys.end};
    if (g->is_bounded) keys = lz_unmasked_keys(a, lz_rows_from(g->stored.bias, first, 0), rows, keys);
    if (keys.end > first_key) backward_queries(p, g, &b, first, rows, keys.end - first_key);
  }
  lz_narrow_to_stored(a->simd, b.dk, count, h->width, lz_rows_from(g->gradients.k, first_key, 0));
  lz_narrow_to_stored(a->simd, b.dv, count, h->value_width, lz_rows_from(g->gradients.v, first_key, 0));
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

static void fetch_head(const plan *p, int64_t head, head_gradient *g) {
  const lz_attending *a = p->a;
  const lz_heads *h = &a->heads;
  if (p->shares > 1 || head == h->batch * h->heads) return;
  const lz_head_rows next = lz_head_rows_of(a, head);
  g->next_operands = lz_fetch_of_rows(a, (lz_fetched_rows[]){{next.out, h->queries, h->value_width},
                                                             {next.q, h->queries, h->width},
                                                             {next.k, h->keys, h->width},
                                                             {next.v, h->keys, h->value_width}});
  const lz_gradient_rows d = lz_gradient_rows_of(a, head);
  g->next_gradients = lz_fetch_of_rows(a, (lz_fetched_rows[]){{d.out, h->queries, h->value_width},
                                                              {d.k, h->keys, h->width},
                                                              {d.v, h->keys, h->value_width},
                                                              {d.q, h->queries, h->width}});
}

static void backward_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_attending *a = p->a;
  const lz_heads *h = &a->heads;
  const int64_t head = task / p->shares, dq_floats = h->queries * p->stride;
  head_gradient g = {head, lz_head_rows_of(a, head), lz_gradient_rows_of(a, head)};
  fetch_head(p, head + 1, &g);
  float *dq_part = p->dq_parts ? p->dq_parts + task * dq_floats : NULL;
  g.dq = take_zeros(dq_part ? &dq_part : &scratch, dq_floats);
  g.output_dots = lz_take_floats(&scratch, h->queries);
  g.dout = lz_take_floats(&scratch, h->queries * p->value_stride);
  // The output is there first.
  g.q = lz_take_floats(&scratch, h->queries * lz_max64(p->stride, p->value_stride));
  g.is_bounded = lz_widen_stored(a->simd, g.gradients.out, h->queries, h->value_width, g.dout);
  g.is_bounded &= lz_widen_stored(a->simd, g.stored.out, h->queries, h->value_width, g.q);
  for (int64_t i = 0; i < h->queries; i++)
    g.output_dots[i] = dot(g.q + i * p->value_stride, g.dout + i * p->value_stride, h->value_width);
  g.is_bounded &= lz_widen_stored(a->simd, g.stored.q, h->queries, h->width, g.q);
  for (int64_t key = task % p->shares * LZ_BLOCK_KEYS; key < h->keys; key += p->shares * LZ_BLOCK_KEYS)
    backward_keys(p, &g, key, scratch);
  if (!p->dq_parts) lz_narrow_to_stored(a->simd, g.dq, h->queries, h->width, g.gradients.q);
}

static void add_dq_task(void *context, int64_t head, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t floats = p->a->heads.queries * p->stride;
  float *dq = p->dq_parts + head * p->shares * floats;
  for (int64_t share = 1; share < p->shares; share++) {
    for (int64_t i = 0; i < floats; i++) dq[i] += dq[share * floats + i];
  }
  lz_narrow_to_stored(p->a->simd, dq, p->a->heads.queries, p->a->heads.width,
                      lz_gradient_rows_of(p->a, head).q);
}

bool lz_heads_attend_gradient(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays) {
  const lz_attending a = {cpu->simd, *heads, *arrays};
  const lz_heads *h = heads;
  const int64_t count = h->batch * h->heads, keys = lz_min64(LZ_BLOCK_KEYS, h->keys);
  // Heads are split only when there are too few to keep the threads busy.
  plan p = {.a = &a,
            .shares = lz_min64(lz_ceil_div(h->keys, LZ_BLOCK_KEYS), lz_ceil_div(2 * cpu->threads, count)),
            .stride = lz_wide_stride(h->width),
            .value_stride = lz_wide_stride(h->value_width),
            .score_stride = lz_wide_stride(keys) | 16};
  const int64_t widths = p.stride + p.value_stride;
  const int64_t for_head =
      lz_wide_stride(h->queries) + h->queries * (widths + lz_max64(p.stride, p.value_stride));
  const int64_t for_keys = 2 * lz_panels_floats(a.simd, keys, h->width) +
                           lz_panels_floats(a.simd, keys, h->value_width) + keys * widths +
                           p.score_stride * 2 * LZ_BLOCK_QUERIES;
  const lz_tasks backward = {count * p.shares, 2.5 * lz_attention_cycles(&a), for_head + for_keys,
                             backward_task, &p};
  if (p.shares == 1) return lz_cpu_run(cpu, &backward);

  const int64_t part_floats = count * p.shares * h->queries * p.stride;
  p.dq_parts = lz_scratch_acquire(part_floats);
  const bool done = p.dq_parts && lz_cpu_run(cpu, &backward) &&
                    lz_cpu_run(cpu, &(lz_tasks){count, 0.5 * (double)part_floats, 0, add_dq_task, &p});
  lz_scratch_release(p.dq_parts);
  return done;
}
