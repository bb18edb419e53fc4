// ARG_REDUCE. Elements are compared in the widest dtype of their kind, which keeps their order.
#include "backends/cpu/reference/primitives.h"

enum { MOST_COLUMNS = 32 };

// Goes through `height` rows of `width` columns, the first of which is row `start`.
typedef void search(const void *rows, int64_t start, int64_t height, int64_t width, void *best,
                    int64_t *indices);

// A NaN fails `holds` as a challenger, and as the best it is never replaced.
#define DEFINE_SEARCH(name, T, holds, is_number) \
  static void name(const void *rows, int64_t start, int64_t height, int64_t width, void *bests, \
                   int64_t *indices) { \
    for (int64_t col = 0; col < width; col++) { \
      T best = ((T *)bests)[col]; \
      for (int64_t row = 0; row < height; row++) { \
        const T x = ((const T *)rows)[row * width + col]; \
        if (__builtin_expect(best holds x, true) || !(is_number)) continue; \
        best = x; \
        indices[col] = start + row; \
      } \
      ((T *)bests)[col] = best; \
    } \
  }
DEFINE_SEARCH(largest_float, double, >=, !__builtin_isnan(best))
DEFINE_SEARCH(smallest_float, double, <=, !__builtin_isnan(best))
DEFINE_SEARCH(largest_signed, int64_t, >=, true)
DEFINE_SEARCH(smallest_signed, int64_t, <=, true)
DEFINE_SEARCH(largest_unsigned, uint64_t, >=, true)
DEFINE_SEARCH(smallest_unsigned, uint64_t, <=, true)

typedef struct {
  lz_lines lines;
  lz_dtype dtype, wide;
  search *search;
  int64_t width, strips_in_row;
  const void *x;
  void *values;
  int64_t *indices;
} plan;

static void search_strips(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t length = p->lines.length, inner = p->lines.inner,
                step = lz_block_count(p->wide, p->wide) / p->width;
  for (int64_t item = first; item < end; item++) {
    const int64_t outer = item / p->strips_in_row, col = item % p->strips_in_row * p->width;
    const int64_t width = lz_min64(p->width, inner - col), at = outer * inner + col;
    const void *x = lz_at(p->x, p->dtype, outer * length * inner + col);
    lz_nest nest;
    lz_nest_init(&nest, p->dtype);
    lz_nest_add(&nest, length, inner, 0);
    lz_nest_add(&nest, width, 1, 0);
    lz_block block, best;
    memset(p->indices + at, 0, (size_t)width * sizeof(int64_t));
    for (int64_t row = 0; row < length; row += step) {
      const int64_t height = lz_min64(step, length - row);
      const void *rows = lz_nest_load(&nest, x, row * width, height * width, p->wide, &block);
      if (row == 0) memcpy(&best, rows, (size_t)width * sizeof(int64_t));
      p->search(rows, row, height, width, &best, p->indices + at);
    }
    lz_convert_run(p->wide, p->dtype, width, &best, lz_at(p->values, p->dtype, at));
  }
}

bool lz_evaluate_arg_reduce(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                            void *const *results) {
  const lz_reduce_attrs *attrs = lz_node_attrs(node);
  const lz_type *type = node->operands[0]->type;
  const bool largest = attrs->combiner == LZ_MAX;
  plan p = {.lines = lz_lines_along(&type->shape, __builtin_ctzll((uint64_t)attrs->axes)),
            .dtype = type->dtype,
            .wide = LZ_I64,
            .search = largest ? largest_signed : smallest_signed,
            .x = operands[0].data,
            .values = results[0],
            .indices = results[1]};
  if (lz_dtype_is(p.dtype, LZ_KIND_FLOAT)) {
    p.wide = LZ_F64;
    p.search = largest ? largest_float : smallest_float;
  } else if (p.dtype == LZ_U64) {
    p.wide = LZ_U64;
    p.search = largest ? largest_unsigned : smallest_unsigned;
  }
  p.width = lz_even_block(p.lines.inner, MOST_COLUMNS, 1);
  p.strips_in_row = lz_ceil_div(p.lines.inner, p.width);
  return lz_run_ranges(cpu, &(lz_ranges){p.lines.outer * p.strips_in_row,
                                         2.0 * (double)(p.lines.length * p.width) + 100, search_strips, &p});
}
