// Quantized weights whose rows are contiguous. A lane is a column, and a strip is two vectors of them.
#include "backends/cpu/simd/codes.h"

enum { TILE_RUN = 32, GROUPS_AHEAD = 3 };

// Rows of one strip that share their scales.
typedef struct {
  int64_t first, end, col[2];
  const uint8_t *codes;
  lz_vec scale[2], zero[2];
} run;

// The factors of a vector's columns, each of which has `each` of them. Those of a later group are fetched.
LZ_INLINE const void *find_factors(const lz_dequantize_rows_args *args, const void *all, lz_element element,
                                   int64_t group, int64_t col, int each, lz_vec padded[2]) {
  const int64_t at = each * (group * args->all_cols + args->first_col + col),
                bytes = lz_element_bytes(element);
  if (col + LZ_LANES > args->work.cols)
    return lz_pad_factors(all, element, at, each * (args->work.cols - col), padded);
  const char *from = (const char *)all + at * bytes;
  for (int i = 0; i < each; i++)
    __builtin_prefetch(from + (GROUPS_AHEAD * each * args->all_cols + i * LZ_LANES) * bytes);
  return from;
}

static void load_factors(const lz_dequantize_rows_args *args, int64_t group, run *r) {
  const lz_element element = args->scale_element;
  lz_vec padded[2];
  for (int v = 0; v < 2; v++) {
    if (args->layout == LZ_CODES_BY_ROW) {
      const void *from = find_factors(args, args->scales, element, group, r->col[v], 1, padded);
      r->scale[v] = lz_vec_load_factors(from, element, 0);
      r->zero[v] = (lz_vec){0};
      if (!args->zeros) continue;
      from = find_factors(args, args->zeros, args->zero_element, group, r->col[v], 1, padded);
      r->zero[v] = lz_vec_load_factors(from, args->zero_element, 0);
    } else {
      const void *from = find_factors(args, args->scales, element, group, r->col[v], 2, padded);
      const lz_vec low = lz_vec_load_factors(from, element, 0),
                   high = lz_vec_load_factors(from, element, LZ_LANES);
      r->scale[v] = lz_vec_pick(low, high, 2 * lz_vec_lane_numbers());
      r->zero[v] = lz_vec_pick(low, high, 2 * lz_vec_lane_numbers() + 1);
    }
  }
}

// Each byte's two codes in neighbouring lanes: the first half of the bytes, or the second.
LZ_INLINE lz_uvec spread_nibbles(lz_uvec bytes, int half) {
  const lz_ivec lanes = lz_vec_lane_numbers();
  const lz_uvec twice = (lz_uvec)lz_vec_pick((lz_vec)bytes, (lz_vec)bytes, (lanes + half * LZ_LANES) >> 1);
  return (lz_uvec)lz_vec_select((lanes & 1) == 0, (lz_vec)twice, (lz_vec)(twice >> 4));
}

// A run is read in turns, each of which is unrolled.
LZ_INLINE int rows_in_turn(lz_code_layout layout) {
  return layout == LZ_CODES_TILES ? 8 : layout == LZ_CODES_BY_ROW ? 1 : 2;
}

// Loads one of a turn's rows, and returns which of the run's that is.
LZ_INLINE int64_t load_weights(const lz_dequantize_rows_args *args, const run *r, lz_code_layout layout,
                               int64_t turn, int step, lz_vec out_weights[2]) {
  const bool in_tiles = layout == LZ_CODES_TILES;
  const int64_t k = in_tiles ? step % 4 * 8 + 2 * turn + step / 4 : turn * rows_in_turn(layout) + step;
  const uint8_t *codes = r->codes + (in_tiles ? turn * args->tile_runs : k) * args->row_bytes;
  if (!in_tiles && step == 0) __builtin_prefetch(codes + args->bytes_ahead, 0, 2);
  LZ_UNROLL for (int v = 0; v < 2; v++) {
    if (layout == LZ_CODES_BY_ROW) {
      out_weights[v] = lz_vec_from_bytes(codes + v * LZ_LANES, args->work.is_unsigned ? 255 : -1, r->scale[v],
                                         r->zero[v], args->work.rounding);
      continue;
    }
    const lz_uvec nibbles = in_tiles ? (lz_uvec)lz_vec_load((const float *)codes + v * LZ_LANES) >> 4 * step
                            : layout == LZ_CODES_HALVES
                                ? (lz_uvec)lz_vec_load_bytes(codes) >> 4 * v
                                : spread_nibbles((lz_uvec)lz_vec_load_bytes(codes), v);
    out_weights[v] = lz_vec_from_nibbles(nibbles, r->scale[v], r->zero[v]);
  }
  return k;
}

#define FOR_ROWS(r, turn, step) \
  for (int64_t turn = 0; (turn) < ((r)->end - (r)->first) / rows_in_turn(layout); (turn)++) \
  LZ_UNROLL for (int step = 0; (step) < rows_in_turn(layout); (step)++)
#define FOR_SUMS(i, v) LZ_UNROLL for (int i = 0; (i) < few; (i)++) LZ_UNROLL for (int v = 0; (v) < 2; (v)++)

// With one row, two sets of sums take turns, so that none waits for its last addition.
LZ_INLINE void multiply_run(const lz_dequantize_rows_args *args, const run *r, lz_code_layout layout,
                            int few) {
  const lz_dequantizing *work = &args->work;
  const float *x[LZ_QUANTIZED_FEW];
  lz_vec sums[LZ_QUANTIZED_FEW][2], resting[2] = {0};
  FOR_SUMS(i, v) {
    x[i] = work->few + (i < work->few_count ? i : 0) * work->few_stride + r->first;
    sums[i][v] = (lz_vec){0};
  }
  FOR_ROWS(r, turn, step) {
    lz_vec weights[2];
    const int64_t k = load_weights(args, r, layout, turn, step, weights);
    FOR_SUMS(i, v) {
      const lz_vec sum = sums[i][v] + weights[v] * x[i][k];
      sums[i][v] = few == 1 ? resting[v] : sum;
      if (few == 1) resting[v] = sum;
    }
  }
  FOR_SUMS(i, v) {
    float *out = work->out + i * work->out_stride + r->col[v];
    if (i < work->few_count) lz_vec_store(out, lz_vec_load(out) + (sums[i][v] + resting[v]));
  }
}

LZ_INLINE void finish_run(const lz_dequantize_rows_args *args, const run *r, lz_code_layout layout) {
  const lz_dequantizing *work = &args->work;
  if (work->few_count == 1) multiply_run(args, r, layout, 1);
  if (work->few_count > 1) multiply_run(args, r, layout, LZ_QUANTIZED_FEW);
  if (work->few_count > 0) return;
  // Copies, which the stores cannot change.
  const lz_dequantize_rows_args own_args = *args;
  const run own = *r;
  const int64_t stride = work->out_stride;
  float *out = work->out + (r->first - work->first) * stride;
  FOR_ROWS(&own, turn, step) {
    lz_vec weights[2];
    const int64_t k = load_weights(&own_args, &own, layout, turn, step, weights);
    LZ_UNROLL for (int v = 0; v < 2; v++) lz_vec_store(out + k * stride + own.col[v], weights[v]);
  }
}

// Where the codes of row `k` start, counted from the first that the call has.
static int64_t row_of_codes(const lz_dequantize_rows_args *args, int64_t k) {
  if (args->layout != LZ_CODES_TILES) return k;
  const int64_t in_tile = k / TILE_RUN & (args->tile_runs - 1);
  return 4 * (k / TILE_RUN - in_tile) + in_tile;
}

void LZ_SIMD(dequantize_rows)(const lz_dequantize_rows_args *args) {
  const lz_dequantizing *work = &args->work;
  const lz_code_layout layout = args->layout;
  const int64_t strip_bytes = LZ_LANES * (layout == LZ_CODES_TILES ? 8 : layout == LZ_CODES_BY_ROW ? 2 : 1);
  run r;
  r.end = work->first;
  for (int64_t group = work->first / work->group; r.end < work->end;
       group += r.end == (group + 1) * work->group) {
    r.first = r.end;
    r.end = layout == LZ_CODES_TILES ? r.first + TILE_RUN : (group + 1) * work->group;
    if (r.end > work->end) r.end = work->end;
    r.codes = args->codes + row_of_codes(args, r.first - work->first) * args->row_bytes;
    for (int64_t col = 0; col < work->cols; col += 2 * LZ_LANES, r.codes += strip_bytes) {
      r.col[0] = layout == LZ_CODES_HALVES ? col / 2 : col;
      r.col[1] = r.col[0] + (layout == LZ_CODES_HALVES ? work->cols / 2 : LZ_LANES);
      load_factors(args, group, &r);
      switch (layout) {
        case LZ_CODES_HALVES: finish_run(args, &r, LZ_CODES_HALVES); break;
        case LZ_CODES_NEIGHBOURS: finish_run(args, &r, LZ_CODES_NEIGHBOURS); break;
        case LZ_CODES_TILES: finish_run(args, &r, LZ_CODES_TILES); break;
        default: finish_run(args, &r, LZ_CODES_BY_ROW);
      }
    }
  }
}
