// What attention needs besides GEMMs: its operands as float32, the scores of few queries, and softmax.
#include "backends/cpu/simd/elements.h"

LZ_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// ---- Stored rows ----

// A vector from `at` on, of which lanes past the end of a row mean nothing.
LZ_INLINE lz_vec load_stored(const lz_stored_rows *stored, lz_element element, int64_t at) {
  if (__builtin_expect(at + LZ_LANES <= stored->end, true)) return lz_element_load(stored->data, element, at);
  const int64_t bytes = lz_element_bytes(element);
  lz_vec last = {0};
  memcpy(&last, (const char *)stored->data + at * bytes, (size_t)((stored->end - at) * bytes));
  return lz_element_load(&last, element, 0);
}

LZ_INLINE bool widen_as(const lz_stored_rows_args *args, lz_element element) {
  const lz_stored_rows_args a = *args;  // A copy cannot alias the stores.
  const int64_t whole = a.cols & -LZ_LANES;
  const lz_ivec in_row = lz_vec_lanes_below(a.cols - whole);
  // The sign of its sum with a magnitude is set unless that is bounded.
  const uint32_t headroom = 0x80000000U - lz_bits_of_float(LZ_BOUND);
  lz_uvec excess = {0};
  for (int64_t i = 0; i < a.rows; i++) {
    const int64_t start = a.stored.first + i * a.stored.stride;
    for (int64_t col = 0; col < a.cols; col += LZ_LANES) {
      const lz_vec v = col < whole ? lz_element_load(a.stored.data, element, start + col)
                                   : (lz_vec)(in_row & (lz_ivec)load_stored(&a.stored, element, start + col));
      excess |= (lz_uvec)lz_vec_abs(v) + headroom;
      if (a.wide) lz_vec_store(a.wide + i * a.wide_stride + col, v);
    }
  }
  return lz_vec_sum(lz_vec_select((lz_ivec)excess < 0, lz_vec_splat(1), (lz_vec){0})) == 0;
}

bool LZ_SIMD(widen_stored)(const lz_stored_rows_args *args) {
  switch (args->stored.element) {
    case LZ_ELEMENT_BF16: return widen_as(args, LZ_ELEMENT_BF16);
    case LZ_ELEMENT_F16: return widen_as(args, LZ_ELEMENT_F16);
    default: return widen_as(args, LZ_ELEMENT_WORD);
  }
}

LZ_INLINE void narrow_as(const lz_stored_rows_args *args, lz_element element) {
  const lz_stored_rows_args a = *args;
  for (int64_t i = 0; i < a.rows; i++) {
    const int64_t start = a.stored.first + i * a.stored.stride;
    for (int64_t col = 0; col < a.cols; col += LZ_LANES) {
      lz_vec v = lz_vec_load(a.wide + i * a.wide_stride + col);
      if (element == LZ_ELEMENT_BF16) v = lz_vec_round_to_bf16(v);
      if (col + LZ_LANES <= a.cols) {
        lz_element_store(v, element, a.stored.data, start + col, LZ_LANES);
      } else {
        lz_element_store(v, element, a.stored.data, start + col, a.cols - col);
      }
    }
  }
}

void LZ_SIMD(narrow_to_stored)(const lz_stored_rows_args *args) {
  switch (args->stored.element) {
    case LZ_ELEMENT_BF16: narrow_as(args, LZ_ELEMENT_BF16); break;
    case LZ_ELEMENT_F16: narrow_as(args, LZ_ELEMENT_F16); break;
    default: narrow_as(args, LZ_ELEMENT_WORD);
  }
}

// ---- Scores. The lanes of a vector for each key are summed together, which takes few shuffles a key. ----

#define EVERY_OTHER(i) (i), (i) + 2, (i) + LZ_LANES, (i) + LZ_LANES + 2
#define QUAD(i) (i), (i) + 1, (i) + 2, (i) + 3
#if LZ_LANES == 16
#define ALTERNATE_LANES(i) EVERY_OTHER(i), EVERY_OTHER((i) + 4), EVERY_OTHER((i) + 8), EVERY_OTHER((i) + 12)
#define ALTERNATE_QUADS(i) QUAD(4 * (i)), QUAD(4 * (i) + 8), QUAD(4 * (i) + 16), QUAD(4 * (i) + 24)
#elif LZ_LANES == 8
#define ALTERNATE_LANES(i) EVERY_OTHER(i), EVERY_OTHER((i) + 4)
#define ALTERNATE_QUADS(i) QUAD(4 * (i)), QUAD(4 * (i) + 8)
#else
#define ALTERNATE_LANES(i) EVERY_OTHER(i)
#define ALTERNATE_QUADS(i) QUAD(4 * (i))
#endif
#define ADD_NEIGHBOURS(a, b, ALTERNATE) \
  (__builtin_shufflevector(a, b, ALTERNATE(0)) + __builtin_shufflevector(a, b, ALTERNATE(1)))

// Each group of four lanes has a part of the scores of four keys. The last key stands in for any after it.
LZ_INLINE lz_vec score_four(const lz_key_scores_args *a, const float *q, int64_t first_key) {
  const float *k[4];
  lz_vec sums[4];
  LZ_UNROLL for (int j = 0; j < 4; j++) {
    k[j] = a->k + least(first_key + j, a->keys - 1) * a->key_stride;
    sums[j] = lz_vec_load(q) * lz_vec_load(k[j]);
  }
  for (int64_t at = LZ_LANES; at < a->width; at += LZ_LANES)
    LZ_UNROLL for (int j = 0; j < 4; j++) sums[j] += lz_vec_load(q + at) * lz_vec_load(k[j] + at);
  const lz_vec low = ADD_NEIGHBOURS(sums[0], sums[1], ALTERNATE_LANES),
               high = ADD_NEIGHBOURS(sums[2], sums[3], ALTERNATE_LANES);
  return ADD_NEIGHBOURS(low, high, ALTERNATE_LANES);
}

void LZ_SIMD(key_scores)(const lz_key_scores_args *args) {
  enum { QUADS = LZ_LANES / 4 };
  const lz_key_scores_args a = *args;
  for (int64_t key = 0; key < a.keys; key += LZ_LANES) {
    for (int64_t i = 0; i < a.queries; i++) {
      lz_vec parts[QUADS];
      LZ_UNROLL for (int j = 0; j < QUADS; j++) parts[j] = score_four(&a, a.q + i * a.width, key + 4 * j);
      LZ_UNROLL for (int count = QUADS / 2; count > 0; count /= 2) {
        LZ_UNROLL for (int j = 0; j < count; j++) parts[j] =
            ADD_NEIGHBOURS(parts[2 * j], parts[2 * j + 1], ALTERNATE_QUADS);
      }
      lz_vec_store(a.scores + i * a.score_stride + key, parts[0]);
    }
  }
}

// ---- Softmax ----

// Stands for no bias.
static const lz_element NOTHING = LZ_ELEMENT_POSITION;

LZ_INLINE int64_t visible_in(const lz_softmax_block_args *a, int64_t row) {
  return least(a->visible + row, a->cols);
}

LZ_INLINE lz_vec masked_scores(const lz_softmax_block_args *a, lz_element element, int64_t row, int64_t at) {
  lz_vec s = lz_vec_rounded(lz_vec_load(a->scores + row * a->stride + at) * a->scale);
  if (element != NOTHING) {
    const lz_vec bias = load_stored(&a->bias, element, a->bias.first + row * a->bias.stride + at);
    s += element == LZ_ELEMENT_BOOL
             ? lz_vec_select((lz_ivec)bias, lz_vec_splat(a->if_true), lz_vec_splat(a->if_false))
             : bias;
  }
  const int64_t left = visible_in(a, row) - at;
  return left >= LZ_LANES ? s : lz_vec_select(lz_vec_lanes_below(left), s, lz_vec_splat(-INFINITY));
}

#define FOR_THE_BIAS(a, run, ...) \
  switch ((a)->bias.data ? (a)->bias.element : NOTHING) { \
    case LZ_ELEMENT_WORD: run(a, LZ_ELEMENT_WORD, __VA_ARGS__); break; \
    case LZ_ELEMENT_BF16: run(a, LZ_ELEMENT_BF16, __VA_ARGS__); break; \
    case LZ_ELEMENT_F16: run(a, LZ_ELEMENT_F16, __VA_ARGS__); break; \
    case LZ_ELEMENT_BOOL: run(a, LZ_ELEMENT_BOOL, __VA_ARGS__); break; \
    default: run(a, NOTHING, __VA_ARGS__); \
  }

LZ_INLINE void find_peaks(const lz_softmax_block_args *a, lz_element element, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; i++) {
    lz_vec largest = lz_vec_splat(-INFINITY);
    for (int64_t at = 0; at < visible_in(a, i); at += LZ_LANES) {
      const lz_vec s = masked_scores(a, element, i, at);
      largest = lz_vec_larger(s, largest);
      lz_vec_store(a->scores + i * a->stride + at, s);
    }
    LZ_UNROLL for (int half = LZ_LANES / 2; half > 0; half /= 2) {
      lz_vec other;
      LZ_UNROLL for (int lane = 0; lane < LZ_LANES; lane++) other[lane] = largest[lane ^ half];
      largest = lz_vec_larger(other, largest);
    }
    a->peaks[i] = largest[0] == -INFINITY ? 0 : largest[0];
  }
}

LZ_INLINE void exponentiate(const lz_softmax_block_args *a, int64_t i) {
  float *row = a->scores + i * a->stride;
  const float peak = a->peaks[i];
  lz_vec sums = {0};
  for (int64_t at = 0; at < visible_in(a, i); at += LZ_LANES) {
    const lz_vec e = lz_vec_bounded_exp(lz_vec_load(row + at) - peak);
    sums += e;
    lz_vec_store(row + at, e);
  }
  a->sums[i] = lz_vec_sum(sums);
}

// As in the gradient, a probability too small to be normal is zero: it would slow each product that read it.
LZ_INLINE void normalize(const lz_softmax_block_args *a, int64_t i) {
  float *row = a->scores + i * a->stride;
  const float sum = a->sums[i], share = sum == 0 ? 0 : 1 / sum, smallest = sum * 0x1p-126F;
  int64_t at = 0;
  for (; at < visible_in(a, i); at += LZ_LANES) {
    const lz_vec e = lz_vec_load(row + at);
    lz_vec_store(row + at, lz_vec_select(e < smallest, (lz_vec){0}, e) * share);
  }
  for (; at < a->cols; at += LZ_LANES) lz_vec_store(row + at, (lz_vec){0});
}

// Each pass ends in a long chain of dependent operations. So it goes over as many rows as the first cache
// holds, whose chains then overlap.
void LZ_SIMD(softmax_block)(const lz_softmax_block_args *args) {
  enum { CACHED_FLOATS = 4096 };
  const lz_softmax_block_args a = *args;
  const int64_t step = 1 + CACHED_FLOATS / (a.cols + 1);
  for (int64_t first = 0; first < a.rows; first += step) {
    const int64_t end = least(first + step, a.rows);
    FOR_THE_BIAS(&a, find_peaks, first, end)
    for (int64_t i = first; i < end; i++) exponentiate(&a, i);
    for (int64_t i = first; i < end; i++) normalize(&a, i);
  }
  for (int64_t i = 0; i < a.rows; i += LZ_LANES) {
    const int64_t count = a.rows - i;
    const lz_vec sums = lz_vec_load_first(a.sums + i, count);
    const lz_vec logs = lz_vec_load_first(a.peaks + i, count) + lz_vec_log(sums);
    lz_vec_store_first(a.log_sum_exp + i, lz_vec_select(sums == 0, sums, logs), count);
  }
}

LZ_INLINE void differentiate(const lz_softmax_block_args *a, lz_element element, int64_t i) {
  float *scores = a->scores + i * a->stride, *gradients = a->gradients + i * a->stride;
  const float log_sum_exp = a->log_sum_exp[i], output_dot = a->output_dots[i];
  int64_t at = 0;
  for (; at < visible_in(a, i); at += LZ_LANES) {
    // The scores may round otherwise than they did forward, which must not overflow when they are huge.
    const lz_vec log_p = masked_scores(a, element, i, at) - log_sum_exp;
    const lz_vec p = lz_vec_bounded_exp(lz_vec_smaller((lz_vec){0}, log_p));
    lz_vec_store(scores + at, p);
    lz_vec_store(gradients + at, p * (lz_vec_load(gradients + at) - output_dot) * a->scale);
  }
  for (; at < a->cols; at += LZ_LANES) {
    lz_vec_store(scores + at, (lz_vec){0});
    lz_vec_store(gradients + at, (lz_vec){0});
  }
}

void LZ_SIMD(softmax_block_gradient)(const lz_softmax_block_args *args) {
  const lz_softmax_block_args a = *args;
  for (int64_t i = 0; i < a.rows; i++) FOR_THE_BIAS(&a, differentiate, i)
}
