// GEMMs of a few vectors with a matrix, whose time is that of reading the matrix once.
#include "backends/cpu/simd/weights.h"

enum {
  FEW = LZ_PANEL_VECTORS == 4 ? 6 : 3,  // As many as have their sums, and one vector each, in registers.
  LINES = LZ_LINES_AT_ONCE,
  CACHE_LINE = 64,
  BYTES_AHEAD = 4096,
};

#define FOR_FEW(i) LZ_UNROLL for (int i = 0; (i) < few; (i)++)
#define FOR_LINES(j) LZ_UNROLL for (int j = 0; (j) < LINES; (j)++)

// What to fetch for each cache line that is read of LINES lines: `ahead` of the first, and so on by
// `spacing`.
typedef struct {
  int64_t ahead, spacing, step;
} fetching;

// Memory is fastest as one stream, which lines with no gaps make.
LZ_INLINE fetching plan_fetching(const lz_weight_lines *lines) {
  const int64_t bytes = lz_weight_bytes(lines->element, LZ_TAKES_PAIRS), stride = lines->stride * bytes;
  if (lines->stride == lines->length)
    return (fetching){LINES * stride + BYTES_AHEAD, CACHE_LINE, LINES * CACHE_LINE};
  return (fetching){LINES * stride * (1 + BYTES_AHEAD / (LINES * lines->length * bytes)), stride, CACHE_LINE};
}

// ---- Lines along the summed dimension ----

#define FOLD(a, b, size) (LZ_EVEN_BLOCKS(a, b, size) + LZ_ODD_BLOCKS(a, b, size))

// The sum of each, in the first lanes.
LZ_INLINE lz_vec totals_of(const lz_vec sums[LINES]) {
  const lz_vec low = FOLD(sums[0], sums[1], 1), high = FOLD(sums[2], sums[3], 1);
  lz_vec totals = FOLD(low, high, 2);
#if LZ_LANES > 4
  totals = FOLD(totals, totals, 4);
#endif
#if LZ_LANES > 8
  totals = FOLD(totals, totals, 8);
#endif
  return totals;
}

// Some of the few vectors, against some lines.
typedef struct {
  const lz_dots_args *args;
  const char *lines[LINES];
  int64_t first_vector, first_line;
  fetching fetch;
} pass;

LZ_INLINE void run_pass(const pass *p, lz_element element, int few) {
  const lz_dots_args *args = p->args;
  const int64_t depth = args->many.length,
                line_weights = CACHE_LINE / lz_weight_bytes(element, LZ_TAKES_PAIRS);
  const float *vectors[FEW];
  FOR_FEW(i) vectors[i] = args->few + args->few_lines[p->first_vector + i];
  lz_vec sums[FEW][LINES], x[FEW];
  FOR_FEW(i) FOR_LINES(j) sums[i][j] = (lz_vec){0};
  int64_t k = 0;
  for (const char *ahead = p->lines[0] + p->fetch.ahead; k + LZ_LANES <= depth; k += LZ_LANES) {
    if ((k & (line_weights - 1)) == 0) {
      FOR_LINES(j) __builtin_prefetch(ahead + j * p->fetch.spacing);
      ahead += p->fetch.step;
    }
    FOR_FEW(i) x[i] = lz_vec_load(vectors[i] + k);
    FOR_LINES(j) {
      const lz_vec w = lz_weights_load(lz_weight_at(p->lines[j], element, k), element);
      FOR_FEW(i) sums[i][j] = lz_vec_add_product(sums[i][j], x[i], w);
    }
  }
  if (k < depth) {
    lz_vec w[LINES];
    FOR_LINES(j) w[j] = lz_weights_load_first(lz_weight_at(p->lines[j], element, k), element, depth - k);
    FOR_FEW(i) x[i] = lz_vec_load_first(vectors[i] + k, depth - k);
    FOR_FEW(i) FOR_LINES(j) sums[i][j] = lz_vec_add_product(sums[i][j], x[i], w[j]);
  }
  FOR_FEW(i) {
    const lz_vec totals = totals_of(sums[i]);
    memcpy(args->out + (p->first_vector + i) * args->out_stride + p->first_line, &totals,
           sizeof(float[LINES]));
  }
}

#if LZ_PANEL_VECTORS == 4
#define FOR_COUNTS(X, NAME) X(NAME, 1) X(NAME, 2) X(NAME, 3) X(NAME, 4) X(NAME, 5) X(NAME, 6)
#else
#define FOR_COUNTS(X, NAME) X(NAME, 1) X(NAME, 2) X(NAME, 3)
#endif

#define DEFINE_PASS(NAME, few) \
  static void pass_##NAME##_##few(const pass *p) { run_pass(p, LZ_ELEMENT_##NAME, few); }
#define DEFINE_PASSES(NAME) FOR_COUNTS(DEFINE_PASS, NAME)
LZ_WEIGHT_ELEMENTS(DEFINE_PASSES)

#define NAME_PASS(NAME, few) pass_##NAME##_##few,
#define NAME_PASSES(NAME) [LZ_ELEMENT_##NAME] = {FOR_COUNTS(NAME_PASS, NAME)},
static void (*const routines[][FEW])(const pass *) = {LZ_WEIGHT_ELEMENTS(NAME_PASSES)};

// The later passes find the lines in the cache. Each fetches its share of the next ones, so that memory is
// never idle.
void LZ_SIMD(dots)(const lz_dots_args *args) {
  const lz_weight_lines *many = &args->many;
  const int64_t passes = (args->few_count + FEW - 1) / FEW, each = (args->few_count + passes - 1) / passes;
  const fetching whole = plan_fetching(many);
  pass p = {args, .fetch = {0, whole.spacing, (whole.step + passes - 1) / passes}};
  const int64_t share =
      many->length * lz_weight_bytes(many->element, LZ_TAKES_PAIRS) * whole.step / CACHE_LINE / passes;
  for (; p.first_line < many->count; p.first_line += LINES) {
    FOR_LINES(j) {
      const int64_t line = p.first_line + j < many->count ? p.first_line + j : p.first_line;
      p.lines[j] = lz_weight_at(many->data, many->element, line * many->stride);
    }
    p.fetch.ahead = whole.ahead;
    for (p.first_vector = 0; p.first_vector < args->few_count;
         p.first_vector += each, p.fetch.ahead += share) {
      const int64_t left = args->few_count - p.first_vector;
      routines[many->element][(left < each ? left : each) - 1](&p);
    }
  }
}

// ---- Lines across it ----

#define FOR_PANEL(v) LZ_UNROLL for (int v = 0; (v) < LZ_PANEL_VECTORS; (v)++)

// Adds line `k` to the sums, from column `col` on.
static void weigh_rest(const lz_weigh_rows_args *args, int64_t k, int64_t col) {
  const lz_weight_lines *many = &args->many;
  for (; col < many->length; col += LZ_LANES) {
    const int64_t count = many->length - col < LZ_LANES ? many->length - col : LZ_LANES;
    const lz_vec w = lz_weights_load_first(lz_weight_at(many->data, many->element, k * many->stride + col),
                                           many->element, count);
    for (int64_t i = 0; i < args->few_count; i++) {
      float *out = args->out + i * args->out_stride + col;
      lz_vec_store_first(out,
                         lz_vec_add_product(lz_vec_load_first(out, count),
                                            lz_vec_repeat(args->few + i * many->count + k), w),
                         count);
    }
  }
}

// Returns the first column that it has left.
LZ_INLINE int64_t weigh_panels(const lz_weigh_rows_args *given, lz_element element, int64_t k,
                               fetching fetch) {
  const lz_weigh_rows_args args = *given;  // A copy cannot alias the stores.
  const int64_t bytes = lz_weight_bytes(element, LZ_TAKES_PAIRS), stride = args.many.stride;
  const char *first = lz_weight_at(args.many.data, element, k * stride), *ahead = first + fetch.ahead;
  int64_t col = 0;
  for (; col + LZ_PANEL <= args.many.length; col += LZ_PANEL) {
    lz_vec w[LINES][LZ_PANEL_VECTORS];
    FOR_PANEL(v) {
      const int64_t at = col + v * LZ_LANES;
      FOR_LINES(j) w[j][v] = lz_weights_load(lz_weight_at(first, element, j * stride + at), element);
      if (at * bytes & (CACHE_LINE - 1)) continue;
      FOR_LINES(j) __builtin_prefetch(ahead + j * fetch.spacing);
      ahead += fetch.step;
    }
    for (int64_t i = 0; i < args.few_count; i++) {
      float *out = args.out + i * args.out_stride + col;
      lz_vec sums[LZ_PANEL_VECTORS];
      FOR_PANEL(v) sums[v] = lz_vec_load(out + v * LZ_LANES);
      FOR_LINES(j) {
        const lz_vec x = lz_vec_repeat(args.few + i * args.many.count + k + j);
        FOR_PANEL(v) sums[v] = lz_vec_add_product(sums[v], x, w[j][v]);
      }
      FOR_PANEL(v) lz_vec_store(out + v * LZ_LANES, sums[v]);
    }
  }
  return col;
}

void LZ_SIMD(weigh_rows)(const lz_weigh_rows_args *args) {
  const lz_weight_lines *many = &args->many;
  const fetching fetch = plan_fetching(many);
  for (int64_t i = 0; i < args->few_count; i++)
    memset(args->out + i * args->out_stride, 0, (size_t)many->length * sizeof(float));
  for (int64_t k = 0; k < many->count; k += LINES) {
    int64_t col = 0;
#define WEIGH(NAME) \
  if (many->element == LZ_ELEMENT_##NAME && k + LINES <= many->count) \
    col = weigh_panels(args, LZ_ELEMENT_##NAME, k, fetch);
    LZ_WEIGHT_ELEMENTS(WEIGH)
    for (int64_t j = k; col < many->length && j < k + LINES && j < many->count; j++) weigh_rest(args, j, col);
  }
}
