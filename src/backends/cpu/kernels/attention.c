// A task packs one head's keys and values, then takes a block of queries at a time through both GEMMs. A
// block leaves out the keys at either end that none of its queries sees.
#include "backends/cpu/kernels/attention_parts.h"
#include "base/status.h"

typedef struct {
  const lz_attending *a;
  int64_t shares;        // Tasks for each head, which take turns at its blocks.
  int64_t score_stride;  // An odd number of cache lines.
} plan;

static lz_fetch fetch_of_head(const plan *p, int64_t head) {
  const lz_heads *h = &p->a->heads;
  if (p->shares > 1 || head == h->batch * h->heads) return (lz_fetch){0};
  const lz_head_rows next = lz_head_rows_of(p->a, head);
  return lz_fetch_of_rows(p->a, (lz_fetched_rows[]){{next.k, h->keys, h->width},
                                                    {next.v, h->keys, h->value_width},
                                                    {next.q, h->queries, h->width},
                                                    {next.out, h->queries, h->value_width}});
}

static void forward_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_attending *a = p->a;
  const lz_simd *simd = a->simd;
  const lz_heads *h = &a->heads;
  const int64_t head = task / p->shares, q_stride = lz_wide_stride(h->width),
                out_stride = lz_wide_stride(h->value_width);
  const lz_head_rows stored = lz_head_rows_of(a, head);
  lz_fetch fetch = fetch_of_head(p, head + 1);
  bool is_bounded = true;
  const lz_right_factor kt = lz_panels_of_transpose(simd, stored.k, h->keys, h->width, &scratch, &is_bounded),
                        v = lz_panels_of(simd, stored.v, h->keys, h->value_width, &scratch, &is_bounded);
  // A block's output takes the place of its queries.
  float *wide = lz_take_floats(&scratch, LZ_BLOCK_QUERIES * lz_max64(q_stride, out_stride)),
        *scores = scratch;
  float peaks[LZ_BLOCK_QUERIES], sums[LZ_BLOCK_QUERIES];
  for (int64_t first = task % p->shares * LZ_BLOCK_QUERIES; first < h->queries;
       first += p->shares * LZ_BLOCK_QUERIES) {
    const int64_t rows = lz_min64(LZ_BLOCK_QUERIES, h->queries - first);
    lz_key_range keys = {0, h->causal ? lz_min64(h->keys, first + rows) : h->keys};
    if (lz_widen_stored(simd, lz_rows_from(stored.q, first, 0), rows, h->width, wide) && is_bounded)
      keys = lz_unmasked_keys(a, lz_rows_from(stored.bias, first, 0), rows, keys);
    const int64_t first_panel = keys.first / simd->panel;
    keys.first = first_panel * simd->panel;
    const int64_t count = keys.end - keys.first;
    lz_multiply_blocks(
        simd, (lz_left_factor){wide, q_stride, 1},
        (lz_right_factor){kt.data + first_panel * kt.panel_stride, kt.row_stride, kt.panel_stride},
        (lz_block_gemm){rows, h->width, lz_round_up(count, simd->lanes), scores, p->score_stride,
                        .fetch = &fetch});
    lz_softmax_block_args block = lz_softmax_block_of(a, stored.bias, first, rows, keys);
    block.scores = scores;
    block.stride = p->score_stride;
    block.peaks = peaks;
    block.sums = sums;
    block.log_sum_exp = a->arrays.log_sum_exp + head * h->queries + first;
    simd->softmax_block(&block);
    lz_multiply_blocks(simd, (lz_left_factor){scores, p->score_stride, 1},
                       (lz_right_factor){v.data + keys.first * v.row_stride, v.row_stride, v.panel_stride},
                       (lz_block_gemm){rows, count, lz_round_up(h->value_width, simd->lanes), wide,
                                       out_stride, .fetch = &fetch});
    lz_narrow_to_stored(simd, wide, rows, h->value_width, lz_rows_from(stored.out, first, 0));
  }
}

// With one query each, the heads of a group are as many queries of one head, so its keys are read once.
static void fold_groups(lz_heads *h) {
  lz_head_layout *layouts[] = {&h->q, &h->bias, &h->out};
  for (int i = 0; i < LZ_COUNT_OF(layouts); i++) {
    layouts[i]->row = layouts[i]->head;
    layouts[i]->head *= h->group;
  }
  h->queries = h->group;
  h->heads /= h->group;
  h->group = 1;
}

bool lz_heads_attend(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays) {
  lz_attending a = {cpu->simd, *heads, *arrays};
  const lz_heads *h = &a.heads;
  if (h->queries == 1 && !h->causal) fold_groups(&a.heads);
  if (h->queries <= LZ_FEW_QUERIES && !h->causal) return lz_attend_with_few(cpu, &a);

  // Heads are split only when there are too few to keep the threads busy.
  const int64_t count = h->batch * h->heads;
  plan p = {&a, lz_min64(lz_ceil_div(h->queries, LZ_BLOCK_QUERIES), lz_ceil_div(2 * cpu->threads, count)),
            lz_wide_stride(h->keys) | 16};
  const int64_t floats =
      lz_panels_floats(a.simd, h->keys, h->width) + lz_panels_floats(a.simd, h->keys, h->value_width) +
      LZ_BLOCK_QUERIES * (p.score_stride + lz_wide_stride(lz_max64(h->width, h->value_width)));
  return lz_cpu_run(cpu, &(lz_tasks){count * p.shares, lz_attention_cycles(&a), floats, forward_task, &p});
}
