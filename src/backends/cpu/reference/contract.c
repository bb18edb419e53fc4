// Each task sums one block of the result in scratch, from panels of the operands that it packs as 64-bit
// words. A complex product is a real one: an element of `a` is the row (re, im), and one of `b` is the matrix
// ((re, im), (-im, re)).
#include "backends/cpu/reference/contract.h"

#include "backends/cpu/reference/half.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/ranges.h"

// In words. A panel of `b` stays in the nearest cache, and a block of `a` in the next.
enum { BLOCK_ROWS = 32 * LZ_DOUBLE_ROWS, BLOCK_COLS = 256, BLOCK_DEPTH = 192, INTEGER_PANEL = 4, WORD = 8 };

typedef struct {
  const lz_contraction *c;
  // The contraction's, or those of its transpose.
  const lz_nest *rows, *cols;
  const void *a, *b;
  bool is_transposed;
  lz_dtype dtype, wide;
  void (*multiply)(const lz_multiply_doubles_args *args);
  int64_t parts;  // Words in an element.
  // In elements.
  int64_t panel, block_rows, block_cols, block_depth;
  int64_t row_blocks, col_blocks;
} plan;

void lz_contraction_init(lz_contraction *c, lz_dtype dtype, const void *a, const void *b, void *out) {
  lz_nest_init(&c->batch, dtype);
  lz_nest_init(&c->depth, dtype);
  lz_nest_init(&c->rows, dtype);
  lz_nest_init(&c->cols, dtype);
  c->out_batch_stride = 0;
  c->a = a;
  c->b = b;
  c->out = out;
  c->subtracts = c->conjugates = false;
}

static void multiply_integers(const lz_multiply_doubles_args *args) {
  const uint64_t *a = args->a, *b = args->b;
  const int64_t rows = args->rows, depth = args->depth;
  for (int64_t i = 0; i < rows; i++) {
    uint64_t sums[INTEGER_PANEL] = {0};
    for (int64_t k = 0; k < depth; k++) {
      for (int j = 0; j < INTEGER_PANEL; j++) sums[j] += a[k * rows + i] * b[k * INTEGER_PANEL + j];
    }
    uint64_t *out = (uint64_t *)args->out + i * args->out_stride;
    for (int j = 0; j < INTEGER_PANEL; j++) out[j] += sums[j];
  }
}

static void list_offsets(const lz_nest *nest, bool second, int64_t first, int64_t count, int64_t *offsets) {
  const lz_extent loop = lz_nest_loop(nest, 0);
  for (int64_t done = 0, run = 0; done < count; done += run) {
    const lz_offsets at = lz_nest_locate(nest, first + done);
    const int64_t start = second ? at.to : at.from, step = second ? loop.to : loop.from;
    run = lz_min64(count - done, loop.size - (first + done) % loop.size);
    for (int64_t i = 0; i < run; i++) offsets[done + i] = start + i * step;
  }
}

// Some rows of `a` or columns of `b`, as [depth, width] elements, of which `count` in each row are written.
typedef struct {
  const void *data;
  const int64_t *lines, *steps;
  int64_t count, width, depth;
  void *out;
} panel;

#define EACH_ELEMENT(T, parts, ...) \
  for (int64_t k = 0; k < p.depth; k++) { \
    const T *step = (const T *)p.data + (parts)*p.steps[k]; \
    for (int64_t i = 0; i < p.count; i++) { \
      const T *x = step + (parts)*p.lines[i]; \
      __VA_ARGS__; \
    } \
  }
#define PACK(T, W, value) EACH_ELEMENT(T, 1, ((W *)p.out)[k * p.width + i] = (value))

// An integer's sign does not reach the bits that are kept.
static void pack_real(lz_dtype dtype, panel p) {
  switch (lz_dtype_is(dtype, LZ_KIND_INTEGER) ? lz_dtype_unsigned(lz_dtype_bytes(dtype)) : dtype) {
    case LZ_U8: PACK(uint8_t, uint64_t, *x) break;
    case LZ_U16: PACK(uint16_t, uint64_t, *x) break;
    case LZ_U32: PACK(uint32_t, uint64_t, *x) break;
    case LZ_U64: PACK(uint64_t, uint64_t, *x) break;
    case LZ_F16: PACK(uint16_t, double, lz_widen_F16(*x)) break;
    case LZ_BF16: PACK(uint16_t, double, lz_widen_BF16(*x)) break;
    case LZ_F32: PACK(float, double, *x) break;
    default: PACK(double, double, *x)
  }
}

static void pack_a(lz_dtype dtype, panel p) {
  double *out = p.out;
#define PACK_ROW(T) EACH_ELEMENT(T, 2, out[2 * k * p.width + i] = x[0]; out[(2 * k + 1) * p.width + i] = x[1])
  switch (dtype) {
    case LZ_C64: PACK_ROW(float) break;
    case LZ_C128: PACK_ROW(double) break;
    default: pack_real(dtype, p);
  }
}

static void put_matrix(double *out, int64_t stride, double real, double imaginary) {
  out[0] = out[stride + 1] = real;
  out[1] = imaginary;
  out[stride] = -imaginary;
}

static void pack_b(lz_dtype dtype, double sign, panel p) {
  double *out = p.out;
#define PACK_MATRIX(T) \
  EACH_ELEMENT(T, 2, put_matrix(out + 4 * k * p.width + 2 * i, 2 * p.width, x[0], sign * x[1]))
  switch (dtype) {
    case LZ_C64: PACK_MATRIX(float) break;
    case LZ_C128: PACK_MATRIX(double) break;
    default: pack_real(dtype, p);
  }
}

typedef struct {
  int64_t row, col, height, width;
  const void *a, *b;
  void *out;
  char *sums, *packed_a, *packed_b;
} block;

static void sum_block(const plan *p, const block *k) {
  const int64_t parts = p->parts, stride = p->block_cols * parts, length = p->c->depth.count;
  int64_t rows[BLOCK_ROWS], cols[BLOCK_COLS], a_steps[BLOCK_DEPTH], b_steps[BLOCK_DEPTH];
  list_offsets(p->rows, false, k->row, k->height, rows);
  list_offsets(p->cols, false, k->col, k->width, cols);
  memset(k->sums, 0, (size_t)(k->height * stride * WORD));
  for (int64_t first = 0; first < length; first += p->block_depth) {
    const int64_t depth = lz_min64(p->block_depth, length - first), words = depth * parts;
    list_offsets(&p->c->depth, p->is_transposed, first, depth, a_steps);
    list_offsets(&p->c->depth, !p->is_transposed, first, depth, b_steps);
    for (int64_t i = 0; i < k->height; i += LZ_DOUBLE_ROWS) {
      const int64_t count = lz_min64(LZ_DOUBLE_ROWS, k->height - i);
      pack_a(p->dtype, (panel){k->a, rows + i, a_steps, count, count, depth, k->packed_a + i * words * WORD});
    }
    for (int64_t j = 0; j < k->width; j += p->panel) {
      const int64_t count = lz_min64(p->panel, k->width - j);
      if (count < p->panel) memset(k->packed_b, 0, (size_t)(words * p->panel * parts * WORD));
      pack_b(p->dtype, p->c->conjugates ? -1 : 1,
             (panel){k->b, cols + j, b_steps, count, p->panel, depth, k->packed_b});
      for (int64_t i = 0; i < k->height; i += LZ_DOUBLE_ROWS) {
        p->multiply(&(lz_multiply_doubles_args){.rows = lz_min64(LZ_DOUBLE_ROWS, k->height - i),
                                                .depth = words,
                                                .a = k->packed_a + i * words * WORD,
                                                .b = k->packed_b,
                                                .out = k->sums + (i * stride + j * parts) * WORD,
                                                .out_stride = stride});
      }
    }
  }
}

static void store_block(const plan *p, const block *k) {
  for (int64_t i = 0; i < k->height; i++) {
    void *out = lz_at(k->out, p->dtype, lz_nest_locate(p->rows, k->row + i).to);
    void *sums = lz_at(k->sums, p->wide, i * p->block_cols);
    if (p->c->subtracts) {
      void *run = lz_at(out, p->dtype, k->col);
      lz_loop_of(LZ_SUB, p->dtype)(k->width, run, sums, run);
    } else {
      lz_nest_write(p->cols, out, k->col, k->width, p->wide, sums);
    }
  }
}

static int64_t panel_bytes(const plan *p) { return p->block_depth * p->panel * p->parts * p->parts * WORD; }
static int64_t sums_bytes(const plan *p) { return p->block_rows * p->block_cols * p->parts * WORD; }

static void multiply_blocks(void *context, int64_t first, int64_t end, void *scratch) {
  const plan *p = context;
  block k = {.packed_b = scratch};
  k.sums = k.packed_b + panel_bytes(p);
  k.packed_a = k.sums + sums_bytes(p);
  for (int64_t item = first; item < end; item++) {
    const int64_t batch = item / p->col_blocks / p->row_blocks;
    const lz_offsets at = lz_nest_locate(&p->c->batch, batch);
    k.row = item / p->col_blocks % p->row_blocks * p->block_rows;
    k.col = item % p->col_blocks * p->block_cols;
    k.height = lz_min64(p->block_rows, p->rows->count - k.row);
    k.width = lz_min64(p->block_cols, p->cols->count - k.col);
    k.a = lz_at(p->a, p->dtype, p->is_transposed ? at.to : at.from);
    k.b = lz_at(p->b, p->dtype, p->is_transposed ? at.from : at.to);
    k.out = lz_at(p->c->out, p->dtype, batch * p->c->out_batch_stride);
    sum_block(p, &k);
    store_block(p, &k);
  }
}

// Blocks shrink until each thread has some. Their size does not change any sum.
static void choose_blocks(plan *p, int64_t threads) {
  int64_t most_rows = BLOCK_ROWS, most_cols = BLOCK_COLS / p->parts;
  for (;;) {
    p->block_rows = lz_even_block(p->rows->count, most_rows, LZ_DOUBLE_ROWS);
    p->block_cols = lz_even_block(p->cols->count, most_cols, p->panel);
    p->row_blocks = lz_ceil_div(p->rows->count, p->block_rows);
    p->col_blocks = lz_ceil_div(p->cols->count, p->block_cols);
    const int64_t blocks = p->c->batch.count * p->row_blocks * p->col_blocks;
    if (blocks % threads == 0 || blocks >= 4 * threads) return;
    if (p->block_cols > lz_max64(p->block_rows, p->panel)) {
      most_cols = lz_round_up(p->block_cols / 2, p->panel);
    } else if (p->block_rows > LZ_DOUBLE_ROWS) {
      most_rows = lz_round_up(p->block_rows / 2, LZ_DOUBLE_ROWS);
    } else {
      return;
    }
  }
}

bool lz_contract(const lz_cpu *cpu, const lz_contraction *c) {
  const int64_t outputs = c->batch.count * c->rows.count * c->cols.count;
  if (outputs == 0 || (c->subtracts && c->depth.count == 0)) return true;
  const lz_dtype dtype = c->rows.dtype;
  if (lz_contract_vector(cpu, c)) return true;
  const bool is_integer = lz_dtype_is(dtype, LZ_KIND_INTEGER),
             is_complex = lz_dtype_is(dtype, LZ_KIND_COMPLEX);
  plan p = {.c = c,
            .dtype = dtype,
            .wide = is_integer   ? LZ_U64
                    : is_complex ? LZ_C128
                                 : LZ_F64,
            .multiply = is_integer ? multiply_integers : cpu->simd->multiply_doubles,
            .parts = is_complex ? 2 : 1};
  p.panel = is_integer ? INTEGER_PANEL : cpu->simd->lanes / p.parts;
  // Columns come in whole panels, and rows in any number.
  p.is_transposed = c->cols.count < lz_min64(p.panel, c->rows.count) && !c->subtracts && !c->conjugates;
  p.rows = p.is_transposed ? &c->cols : &c->rows;
  p.cols = p.is_transposed ? &c->rows : &c->cols;
  p.a = p.is_transposed ? c->b : c->a;
  p.b = p.is_transposed ? c->a : c->b;
  p.block_depth = lz_even_block(c->depth.count, BLOCK_DEPTH / p.parts, 1);

  const double per_product = is_integer ? 1 : (double)p.parts / (double)p.panel;
  const double packing = 1 / (double)p.rows->count + 1 / (double)p.cols->count;
  const double cycles = (double)outputs * ((double)c->depth.count * (per_product + packing) + 1);
  choose_blocks(&p, lz_cpu_threads_for(cpu, cycles));
  const int64_t blocks = c->batch.count * p.row_blocks * p.col_blocks;
  const int64_t bytes = panel_bytes(&p) + sums_bytes(&p) + p.block_rows * p.block_depth * p.parts * WORD;
  return lz_run_ranges(cpu, &(lz_ranges){blocks, cycles / (double)blocks + 200, multiply_blocks, &p, bytes});
}
