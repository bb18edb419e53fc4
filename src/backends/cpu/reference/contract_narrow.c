// A large matrix by a few vectors. Its elements are used so seldom that packing them would only cost time.
#include "backends/cpu/reference/contract.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/ranges.h"

enum {
  // If the matrix lies along the summed dimension.
  MOST_DOT_VECTORS = 32,
  LEAST_DOT_DEPTH = 64,
  DOT_STRIP = 32,
  // If it lies across.
  MOST_VECTORS = 12,
  STRIP_SUMS = 3072,
  STREAMS = 8,
  // So many terms are summed apart before they join the total, which keeps long sums accurate.
  DOT_TERMS = 2048,
  STRIP_TERMS = 256,
};

typedef struct {
  const lz_simd *simd;
  const lz_contraction *c;
  bool matrix_is_first, takes_dots;
  lz_extent vectors, lines, depth;  // In `depth`, `from` is the matrix's stride and `to` the vectors'.
  int64_t width, strips;            // An item is a strip of `width` lines, in whole tiles.
} plan;

static void sum_terms(const plan *p, lz_multiply_numbers_args args, int64_t first, int64_t end) {
  const lz_dtype dtype = p->c->rows.dtype;
  const void *vectors = args.a, *matrix = args.b;
  for (int64_t k = first; k < end; k += args.depth) {
    args.depth = p->takes_dots ? end - k : lz_min64(STREAMS, end - k);
    args.a = lz_at(vectors, dtype, k * p->depth.to);
    args.b = lz_at(matrix, dtype, k * p->depth.from);
    (p->takes_dots ? p->simd->dot_numbers : p->simd->multiply_numbers)(&args);
  }
}

static void multiply_strips(void *context, int64_t first, int64_t end, void *scratch) {
  const plan *p = context;
  const lz_dtype dtype = p->c->rows.dtype;
  const int64_t count = p->vectors.size * p->width, terms = p->takes_dots ? DOT_TERMS : STRIP_TERMS;
  const int64_t stride = p->takes_dots ? p->lines.from : p->depth.from;
  const size_t bytes = (size_t)(count * lz_dtype_bytes(dtype));
  void *part = lz_at(scratch, dtype, count);
  for (int64_t item = first; item < end; item++) {
    const int64_t batch = item / p->strips, line = item % p->strips * p->width;
    const lz_offsets at = lz_nest_locate(&p->c->batch, batch);
    const void *a = lz_at(p->c->a, dtype, at.from), *b = lz_at(p->c->b, dtype, at.to);
    lz_multiply_numbers_args args = {.number = lz_number_of(dtype),
                                     .rows = p->vectors.size,
                                     .cols = lz_min64(p->width, p->lines.size - line),
                                     .a = p->matrix_is_first ? b : a,
                                     .a_row = p->vectors.from,
                                     .a_step = p->depth.to,
                                     .b = lz_at(p->matrix_is_first ? a : b, dtype, line * p->lines.from),
                                     .b_stride = stride,
                                     .b_ahead = stride * (p->takes_dots ? LZ_LINES_AT_ONCE : STREAMS),
                                     .out_stride = p->width};
    for (int64_t k = 0; k < p->depth.size; k += terms) {
      args.out = memset(k ? part : scratch, 0, bytes);
      sum_terms(p, args, k, lz_min64(k + terms, p->depth.size));
      if (k) lz_loop_of(LZ_ADD, dtype)(count, scratch, part, scratch);
    }
    lz_copy_plane(lz_dtype_bytes(dtype), (lz_extent){args.rows, p->width, p->vectors.to},
                  (lz_extent){args.cols, 1, p->lines.to}, scratch,
                  lz_at(p->c->out, dtype, batch * p->c->out_batch_stride + line * p->lines.to));
  }
}

static plan plan_of(const lz_cpu *cpu, const lz_contraction *c) {
  const bool first = c->rows.count > c->cols.count;
  const lz_extent depth = c->depth.loops[0];
  plan p = {.simd = cpu->simd,
            .c = c,
            .matrix_is_first = first,
            .vectors = lz_nest_loop(first ? &c->cols : &c->rows, 0),
            .lines = lz_nest_loop(first ? &c->rows : &c->cols, 0),
            .depth = first ? depth : (lz_extent){depth.size, depth.to, depth.from}};
  p.takes_dots = p.depth.from == 1 && p.depth.to == 1;
  return p;
}

bool lz_contraction_is_narrow(const lz_cpu *cpu, const lz_contraction *c) {
  if (!lz_is_number(c->rows.dtype) || c->subtracts || c->rows.rank > 1 || c->cols.rank > 1 ||
      c->depth.rank != 1 || c->depth.count == 0) {
    return false;
  }
  const plan p = plan_of(cpu, c);
  if (!p.takes_dots) return p.lines.from == 1 && p.vectors.size <= MOST_VECTORS;
  return p.vectors.size <= (p.depth.size < LEAST_DOT_DEPTH ? 1 : MOST_DOT_VECTORS);
}

bool lz_contract_narrow(const lz_cpu *cpu, const lz_contraction *c) {
  plan p = plan_of(cpu, c);
  const int64_t share = lz_max64(2 * DOT_STRIP, p.lines.size / cpu->threads);
  const int64_t tile = lz_numbers_in_tile(cpu->simd, c->rows.dtype);
  p.width = p.takes_dots ? lz_even_block(p.lines.size, DOT_STRIP, LZ_LINES_AT_ONCE)
                         : lz_even_block(p.lines.size, lz_min64(STRIP_SUMS / p.vectors.size, share), tile);
  p.strips = lz_ceil_div(p.lines.size, p.width);
  const double cycles = (double)(p.width * p.depth.size) * (0.5 + (double)p.vectors.size / (double)tile) + 50;
  const int64_t bytes = 2 * p.vectors.size * p.width * lz_dtype_bytes(c->rows.dtype);
  return lz_run_ranges(cpu, &(lz_ranges){c->batch.count * p.strips, cycles, multiply_strips, &p, bytes});
}
