// A float64 matrix by a vector. Each element of the matrix is used once, so packing it would only cost time.
#include "backends/cpu/reference/contract.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/ranges.h"

// So many terms are summed apart before they join the total, which keeps long sums accurate.
enum { LANES = 8, DOT_TERMS = 2048, STRIP = 512, STRIP_TERMS = 256 };

typedef struct {
  const lz_contraction *c;
  const double *matrix, *vector;
  bool matrix_is_first;
  lz_extent lines, depth;  // In `depth`, `from` is the matrix's stride and `to` the vector's.
  int64_t width, strips;   // An item is a strip of `width` results.
} plan;

LZ_VECTORIZED static double dot(const double *a, const double *b, int64_t count) {
  double total = 0;
  for (int64_t first = 0; first < count; first += DOT_TERMS) {
    const int64_t end = lz_min64(first + DOT_TERMS, count), whole = end / LANES * LANES;
    double lanes[LANES] = {0}, sum = 0;
    for (int64_t i = first; i < whole; i += LANES) {
      for (int lane = 0; lane < LANES; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    }
    for (int64_t i = whole; i < end; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    total += sum;
  }
  return total;
}

LZ_VECTORIZED static void sum_scaled_rows(const double *matrix, const double *vector, lz_extent depth,
                                          int64_t width, double *out) {
  double sums[STRIP];
  memset(out, 0, (size_t)width * sizeof(double));
  for (int64_t first = 0; first < depth.size; first += STRIP_TERMS) {
    memset(sums, 0, (size_t)width * sizeof(double));
    for (int64_t k = first; k < lz_min64(first + STRIP_TERMS, depth.size); k++) {
      const double factor = vector[k * depth.to], *row = matrix + k * depth.from;
      for (int64_t i = 0; i < width; i++) sums[i] += factor * row[i];
    }
    for (int64_t i = 0; i < width; i++) out[i] += sums[i];
  }
}

static bool takes_dots(const plan *p) { return p->depth.from == 1 && p->depth.to == 1; }

static void multiply_strips(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  for (int64_t item = first; item < end; item++) {
    const int64_t batch = item / p->strips, line = item % p->strips * p->width;
    const int64_t width = lz_min64(p->width, p->lines.size - line);
    const lz_offsets at = lz_nest_locate(&p->c->batch, batch);
    const double *matrix = p->matrix + (p->matrix_is_first ? at.from : at.to) + line * p->lines.from;
    const double *vector = p->vector + (p->matrix_is_first ? at.to : at.from);
    double *out = (double *)p->c->out + batch * p->c->out_batch_stride + line;
    if (takes_dots(p)) {
      for (int64_t i = 0; i < width; i++) out[i] = dot(matrix + i * p->lines.from, vector, p->depth.size);
    } else {
      sum_scaled_rows(matrix, vector, p->depth, width, out);
    }
  }
}

bool lz_contract_vector(const lz_cpu *cpu, const lz_contraction *c) {
  if (c->rows.dtype != LZ_F64 || c->subtracts || c->rows.rank + c->cols.rank > 1 || c->depth.rank != 1)
    return false;
  const bool first = c->cols.rank == 0;
  const lz_extent depth = c->depth.loops[0];
  plan p = {.c = c,
            .matrix = first ? c->a : c->b,
            .vector = first ? c->b : c->a,
            .matrix_is_first = first,
            .lines = lz_nest_loop(first ? &c->rows : &c->cols, 0),
            .depth = first ? depth : (lz_extent){depth.size, depth.to, depth.from}};
  if ((p.lines.size > 1 && p.lines.to != 1) || (!takes_dots(&p) && p.lines.from != 1)) return false;
  const int64_t share = lz_max64(STRIP / 8, p.lines.size / cpu->threads);
  p.width = lz_even_block(p.lines.size, takes_dots(&p) ? LANES : lz_min64(STRIP, share), 1);
  p.strips = lz_ceil_div(p.lines.size, p.width);
  const double cycles = (double)(p.width * depth.size) / 2 + 50;
  return lz_run_ranges(cpu, &(lz_ranges){c->batch.count * p.strips, cycles, multiply_strips, &p});
}
