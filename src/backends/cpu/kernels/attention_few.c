// Attention for a few queries, as in decoding, whose speed is that of reading the keys and values. They are
// not packed. Each task takes a *part* of one head's keys through a softmax of its own, and the parts'
// results are then averaged.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/attention_parts.h"

// Keys that are read at a time, and the least and the most in a part.
enum { STEP = 32, SHORTEST_PART = 48, LONGEST_PART = 512 };

// Followed in memory by its output rows.
typedef struct {
  float peaks[LZ_MAX_LANES], sums[LZ_MAX_LANES], log_sum_exp[LZ_MAX_LANES];
} part_result;
_Static_assert((int)LZ_FEW_QUERIES <= (int)LZ_MAX_LANES, "a part has an entry for each query");

typedef struct {
  const lz_attending *a;
  lz_key_range keys;  // That the parts share.
  int64_t parts, part_keys, result_floats;
  float *results;  // By head and part, if there are several parts.
} plan;

static float *rows_after(part_result *result) { return (float *)(result + 1); }

// In place if they are float32 in whole vectors, and else in `room`.
static lz_right_factor as_floats(const lz_simd *simd, lz_stored_rows stored, int64_t rows, int64_t cols,
                                 float *room) {
  if (stored.element == LZ_ELEMENT_WORD && cols % simd->lanes == 0)
    return (lz_right_factor){(const float *)stored.data + stored.first, stored.stride, simd->panel};
  simd->widen_stored(&(lz_stored_rows_args){rows, cols, stored, room, lz_round_up(cols, simd->lanes)});
  return (lz_right_factor){room, lz_round_up(cols, simd->lanes), simd->panel};
}

static bool are_bounded(const lz_attending *a, const lz_head_rows *stored, int64_t first, int64_t end) {
  return first == end || a->heads.is_bounded ||
         (lz_widen_stored(a->simd, lz_rows_from(stored->k, first, 0), end - first, a->heads.width, NULL) &&
          lz_widen_stored(a->simd, lz_rows_from(stored->v, first, 0), end - first, a->heads.value_width,
                          NULL));
}

static lz_key_range keys_that_matter(const lz_attending *a, const lz_head_rows *stored, lz_key_range keys) {
  const lz_key_range seen = lz_unmasked_keys(a, stored->bias, a->heads.queries, keys);
  return are_bounded(a, stored, keys.first, seen.first) && are_bounded(a, stored, seen.end, keys.end) ? seen
                                                                                                      : keys;
}

static void attend_to_part(const plan *p, const lz_head_rows *stored, lz_key_range keys, float *scratch,
                           part_result *out_result) {
  const lz_attending *a = p->a;
  const lz_simd *simd = a->simd;
  const lz_heads *h = &a->heads;
  const int64_t width = lz_round_up(h->width, simd->lanes), out_stride = lz_wide_stride(h->value_width);
  float *q = lz_take_floats(&scratch, h->queries * width),
        *scores = lz_take_floats(&scratch, h->queries * p->part_keys), *room = scratch;
  if (simd->widen_stored(&(lz_stored_rows_args){h->queries, h->width, stored->q, q, width}))
    keys = keys_that_matter(a, stored, keys);

  for (int64_t key = keys.first; key < keys.end; key += STEP) {
    const int64_t count = lz_min64(STEP, keys.end - key);
    const lz_right_factor k = as_floats(simd, lz_rows_from(stored->k, key, 0), count, h->width, room);
    simd->key_scores(&(lz_key_scores_args){h->queries, count, width, q, k.data, k.row_stride,
                                           scores + key - keys.first, p->part_keys});
  }
  lz_softmax_block_args block = lz_softmax_block_of(a, stored->bias, 0, h->queries, keys);
  block.scores = scores;
  block.stride = p->part_keys;
  block.peaks = out_result->peaks;
  block.sums = out_result->sums;
  block.log_sum_exp = out_result->log_sum_exp;
  simd->softmax_block(&block);

  memset(rows_after(out_result), 0, lz_float_bytes(h->queries * out_stride));
  for (int64_t key = keys.first; key < keys.end; key += STEP) {
    const int64_t count = lz_min64(STEP, keys.end - key);
    lz_multiply_blocks(simd, (lz_left_factor){scores + key - keys.first, p->part_keys, 1},
                       as_floats(simd, lz_rows_from(stored->v, key, 0), count, h->value_width, room),
                       (lz_block_gemm){h->queries, count, lz_round_up(h->value_width, simd->lanes),
                                       rows_after(out_result), out_stride, .accumulate = true});
  }
}

static void store_result(const lz_attending *a, int64_t head, lz_stored_rows out, part_result *result) {
  const lz_heads *h = &a->heads;
  lz_narrow_to_stored(a->simd, rows_after(result), h->queries, h->value_width, out);
  memcpy(a->arrays.log_sum_exp + head * h->queries, result->log_sum_exp, lz_float_bytes(h->queries));
}

static part_result *result_of(const plan *p, int64_t head, int64_t part) {
  return (part_result *)(p->results + (head * p->parts + part) * p->result_floats);
}

static void part_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const int64_t head = task / p->parts, part = task % p->parts, first = p->keys.first + part * p->part_keys;
  const lz_head_rows stored = lz_head_rows_of(p->a, head);
  part_result *result =
      p->results ? result_of(p, head, part) : (part_result *)lz_take_floats(&scratch, p->result_floats);
  attend_to_part(p, &stored, (lz_key_range){first, lz_min64(first + p->part_keys, p->keys.end)}, scratch,
                 result);
  if (!p->results) store_result(p->a, head, stored.out, result);
}

// Leaves the result in the first part's. A part of no weight is still multiplied, since its NaN must show.
static void join_parts(const plan *p, int64_t head, int64_t query) {
  const int64_t width = p->a->heads.value_width, at = query * lz_wide_stride(width);
  float peak = -INFINITY;
  for (int64_t i = 0; i < p->parts; i++) {
    const part_result *part = result_of(p, head, i);
    if (part->sums[query] != 0 && part->peaks[query] > peak) peak = part->peaks[query];
  }
  double total = 0;
  for (int64_t i = 0; i < p->parts; i++) {
    part_result *part = result_of(p, head, i);
    if (part->sums[query] != 0) total += part->sums[query] *= expf(part->peaks[query] - peak);
  }
  part_result *joined = result_of(p, head, 0);
  float *out = rows_after(joined) + at;
  for (int64_t i = 0; i < p->parts; i++) {
    part_result *part = result_of(p, head, i);
    const float weight = total == 0 ? 0 : (float)(part->sums[query] / total), *row = rows_after(part) + at;
    for (int64_t j = 0; j < width; j++) out[j] = i ? out[j] + weight * row[j] : weight * row[j];
  }
  joined->log_sum_exp[query] = total == 0 ? 0 : peak + logf((float)total);
}

static void join_task(void *context, int64_t head, float *scratch) {
  (void)scratch;
  const plan *p = context;
  for (int64_t query = 0; query < p->a->heads.queries; query++) join_parts(p, head, query);
  store_result(p->a, head, lz_head_rows_of(p->a, head).out, result_of(p, head, 0));
}

// The fewest that are short enough, and that the threads can share about evenly.
static int64_t part_count(int64_t heads, int64_t keys, int64_t threads) {
  int64_t parts = lz_ceil_div(keys, LONGEST_PART);
  while (heads * parts % threads && heads * parts < 8 * threads && (parts + 1) * SHORTEST_PART <= keys)
    parts++;
  return parts;
}

// Where that takes no reading of keys, those that no head sees are not even shared out.
static lz_key_range keys_of_all_heads(const lz_attending *a) {
  const lz_heads *h = &a->heads;
  const lz_key_range all = {0, h->keys};
  if (!h->is_bounded) return all;
  lz_key_range joint = {h->keys, 0};
  for (int64_t head = 0; head < h->batch * h->heads; head++) {
    const lz_head_rows stored = lz_head_rows_of(a, head);
    if (!lz_widen_stored(a->simd, stored.q, h->queries, h->width, NULL)) return all;
    if (head % h->heads && !h->bias.head) continue;
    const lz_key_range seen = lz_unmasked_keys(a, stored.bias, h->queries, all);
    if (seen.first < seen.end)
      joint = (lz_key_range){lz_min64(joint.first, seen.first), lz_max64(joint.end, seen.end)};
  }
  return joint.first < joint.end ? joint : all;
}

bool lz_attend_with_few(const lz_cpu *cpu, const lz_attending *a) {
  const lz_heads *h = &a->heads;
  const int64_t count = h->batch * h->heads,
                widths = lz_wide_stride(h->width) + lz_wide_stride(h->value_width);
  const lz_key_range keys = keys_of_all_heads(a);
  const int64_t length = keys.end - keys.first;
  // A cache of keys is seldom in the processor's, since all the weights have been read since it last was.
  const double cycles = (double)count * ((double)(length * widths) * (1 + (double)h->queries / 8) + 1000);
  plan p = {a, keys,
            .result_floats =
                (int64_t)(sizeof(part_result) / sizeof(float)) + h->queries * lz_wide_stride(h->value_width)};
  p.part_keys =
      lz_wide_stride(lz_ceil_div(length, part_count(count, length, lz_cpu_threads_for(cpu, cycles))));
  p.parts = lz_ceil_div(length, p.part_keys);
  const int64_t floats = p.result_floats + h->queries * (widths + p.part_keys) + STEP * widths;
  const lz_tasks attend = {count * p.parts, cycles, floats, part_task, &p};
  if (p.parts == 1) return lz_cpu_run(cpu, &attend);

  const int64_t all_floats = count * p.parts * p.result_floats;
  p.results = lz_scratch_acquire(all_floats);
  const bool done = p.results && lz_cpu_run(cpu, &attend) &&
                    lz_cpu_run(cpu, &(lz_tasks){count, (double)all_floats, 0, join_task, &p});
  lz_scratch_release(p.results);
  return done;
}
