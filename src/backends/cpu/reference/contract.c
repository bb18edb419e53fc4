// Each task sums one block of the result in scratch, from panels of the operands that it packs as words of
// an lz_number. A complex product is a real one: an element of `a` is the row (re, im), and one of `b` is the
// matrix
// ((re, im), (-im, re)).
#include "backends/cpu/reference/contract.h"

#include "backends/cpu/reference/half.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/ranges.h"

// In words. A panel of `b` stays in the nearest cache, and a block of `a` in the next.
enum { BLOCK_ROWS = 32 * LZ_TILE_ROWS, BLOCK_COLS = 256, BLOCK_DEPTH = 192 };

typedef struct {
  const lz_simd *simd;
  const lz_contraction *c;
  // The contraction's, or those of its transpose.
  const lz_nest *rows, *cols;
  const void *a, *b;
  bool is_transposed;
  lz_dtype dtype, wide;
  int64_t word, parts;  // Bytes in a word, and words in an element.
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

static void list_offsets(const lz_nest *nest, bool second, int64_t first, int64_t count, int64_t *offsets) {
  const lz_extent loop = lz_nest_loop(nest, 0);
  for (int64_t done = 0, run = 0; done < count; done += run) {
    const lz_offsets at = lz_nest_locate(nest, first + done);
    const int64_t start = second ? at.to : at.from, step = second ? loop.to : loop.from;
    run = lz_min64(count - done, loop.size - (first + done) % loop.size);
    for (int64_t i = 0; i < run; i++) offsets[done + i] = start + i * step;
  }
}

// Element (i, j) is at data[outer[i] + inner[j]], and goes to out[i * stride + j].
typedef struct {
  const void *data;
  const int64_t *outer, *inner;
  int64_t height, width, stride;
  void *out;
} piece;

#define EACH_ELEMENT(T, parts, ...) \
  for (int64_t i = 0; i < p.height; i++) { \
    const T *line = (const T *)p.data + (parts)*p.outer[i]; \
    for (int64_t j = 0; j < p.width; j++) { \
      const T *x = line + (parts)*p.inner[j]; \
      __VA_ARGS__; \
    } \
  }
#define PACK(T, W, value) EACH_ELEMENT(T, 1, ((W *)p.out)[i * p.stride + j] = (value))

static bool is_run(const int64_t *offsets, int64_t count) {
  bool agree = true;
  for (int64_t i = 0; i < count; i++) agree &= offsets[i] == offsets[0] + i;
  return agree;
}

// An integer's sign does not reach the bits that are kept.
static void pack_real(lz_dtype dtype, piece p) {
  if (lz_is_number(dtype) && is_run(p.inner, p.width)) {
    for (int64_t i = 0; i < p.height; i++) {
      const char *from = lz_at(p.data, dtype, p.outer[i] + p.inner[0]);
      const int64_t bytes = p.width * lz_dtype_bytes(dtype);
      __builtin_prefetch(from + bytes, 0, 2);
      __builtin_prefetch(from + bytes + LZ_CACHE_LINE, 0, 2);
      memcpy(lz_at(p.out, dtype, i * p.stride), from, (size_t)bytes);
    }
    return;
  }
  // Along the source's lines, since those that are a power of two apart would push one another out of the
  // cache.
#define TRANSPOSE(bytes) \
  for (int64_t j = 0; j < p.width; j++) { \
    const char *from = (const char *)p.data + (p.outer[0] + p.inner[j]) * (bytes); \
    for (int64_t i = 0; i < p.height; i++) \
      memcpy((char *)p.out + (i * p.stride + j) * (bytes), from + i * (bytes), bytes); \
  }
  if (lz_is_number(dtype) && is_run(p.outer, p.height)) {
    LZ_WITH_SIZE(lz_dtype_bytes(dtype), TRANSPOSE)
    return;
  }
  switch (lz_dtype_is(dtype, LZ_KIND_INTEGER) ? lz_dtype_unsigned(lz_dtype_bytes(dtype)) : dtype) {
    case LZ_U8: PACK(uint8_t, uint32_t, *x) break;
    case LZ_U16: PACK(uint16_t, uint32_t, *x) break;
    case LZ_U32: PACK(uint32_t, uint32_t, *x) break;
    case LZ_U64: PACK(uint64_t, uint64_t, *x) break;
    case LZ_F16: PACK(uint16_t, double, lz_widen_F16(*x)) break;
    case LZ_BF16: PACK(uint16_t, double, lz_widen_BF16(*x)) break;
    case LZ_F32: PACK(float, double, *x) break;
    default: PACK(double, double, *x)
  }
}

static void pack_a(lz_dtype dtype, piece p) {
  double *out = p.out;
#define PACK_ROW(T) \
  EACH_ELEMENT(T, 2, out[2 * (i * p.stride + j)] = x[0]; out[2 * (i * p.stride + j) + 1] = x[1])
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

static void pack_b(lz_dtype dtype, double sign, piece p) {
  double *out = p.out;
#define PACK_MATRIX(T) \
  EACH_ELEMENT(T, 2, put_matrix(out + 4 * i * p.stride + 2 * j, 2 * p.stride, x[0], sign * x[1]))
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
  const int64_t parts = p->parts, stride = p->block_cols * parts, length = p->c->depth.count, word = p->word;
  int64_t rows[BLOCK_ROWS], cols[BLOCK_COLS], a_steps[BLOCK_DEPTH], b_steps[BLOCK_DEPTH];
  list_offsets(p->rows, false, k->row, k->height, rows);
  list_offsets(p->cols, false, k->col, k->width, cols);
  // A transposed `a` is packed as it lies.
  const bool lies_across = parts == 1 && k->height > 1 && is_run(rows, k->height);
  memset(k->sums, 0, (size_t)(k->height * stride * word));
  for (int64_t first = 0; first < length; first += p->block_depth) {
    const int64_t depth = lz_min64(p->block_depth, length - first), words = depth * parts;
    list_offsets(&p->c->depth, p->is_transposed, first, depth, a_steps);
    list_offsets(&p->c->depth, !p->is_transposed, first, depth, b_steps);
    lz_multiply_numbers_args args = {.number = lz_number_of(p->dtype),
                                     .rows = k->height,
                                     .cols = p->panel * parts,
                                     .depth = words,
                                     .a = k->packed_a,
                                     .a_row = words,
                                     .a_step = 1,
                                     .b = k->packed_b,
                                     .b_stride = p->panel * parts,
                                     .out_stride = stride};
    if (lies_across) {
      args.a_row = 1;
      args.a_step = k->height;
      pack_a(p->dtype, (piece){k->a, a_steps, rows, depth, k->height, k->height, k->packed_a});
    } else {
      pack_a(p->dtype, (piece){k->a, rows, a_steps, k->height, depth, depth, k->packed_a});
    }
    for (int64_t j = 0; j < k->width; j += p->panel) {
      const int64_t count = lz_min64(p->panel, k->width - j);
      if (count < p->panel) memset(k->packed_b, 0, (size_t)(words * p->panel * parts * word));
      pack_b(p->dtype, p->c->conjugates ? -1 : 1,
             (piece){k->b, b_steps, cols + j, depth, count, p->panel, k->packed_b});
      args.out = k->sums + j * parts * word;
      p->simd->multiply_numbers(&args);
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

static int64_t panel_bytes(const plan *p) {
  return p->block_depth * p->panel * p->parts * p->parts * p->word;
}
static int64_t sums_bytes(const plan *p) { return p->block_rows * p->block_cols * p->parts * p->word; }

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
    p->block_rows = lz_even_block(p->rows->count, most_rows, LZ_TILE_ROWS);
    p->block_cols = lz_even_block(p->cols->count, most_cols, p->panel);
    p->row_blocks = lz_ceil_div(p->rows->count, p->block_rows);
    p->col_blocks = lz_ceil_div(p->cols->count, p->block_cols);
    const int64_t blocks = p->c->batch.count * p->row_blocks * p->col_blocks;
    if (blocks % threads == 0 || blocks >= 4 * threads) return;
    if (p->block_cols > lz_max64(p->block_rows, p->panel)) {
      most_cols = lz_round_up(p->block_cols / 2, p->panel);
    } else if (p->block_rows > LZ_TILE_ROWS) {
      most_rows = lz_round_up(p->block_rows / 2, LZ_TILE_ROWS);
    } else {
      return;
    }
  }
}

bool lz_contract(const lz_cpu *cpu, const lz_contraction *c) {
  const int64_t outputs = c->batch.count * c->rows.count * c->cols.count;
  if (outputs == 0 || (c->subtracts && c->depth.count == 0)) return true;
  const lz_dtype dtype = c->rows.dtype;
  if (lz_contraction_is_narrow(cpu, c)) return lz_contract_narrow(cpu, c);
  const bool is_integer = lz_dtype_is(dtype, LZ_KIND_INTEGER),
             is_complex = lz_dtype_is(dtype, LZ_KIND_COMPLEX);
  const int word = lz_number_of(dtype) == LZ_NUMBER_32_BITS ? 4 : 8;
  plan p = {.simd = cpu->simd,
            .c = c,
            .dtype = dtype,
            .wide = is_integer   ? lz_dtype_unsigned(word)
                    : is_complex ? LZ_C128
                                 : LZ_F64,
            .word = word,
            .parts = is_complex ? 2 : 1};
  p.panel = lz_numbers_in_tile(cpu->simd, dtype) / p.parts;
  // Columns come in whole panels, and rows in any number.
  p.is_transposed = c->cols.count < lz_min64(p.panel, c->rows.count) && !c->subtracts && !c->conjugates;
  p.rows = p.is_transposed ? &c->cols : &c->rows;
  p.cols = p.is_transposed ? &c->rows : &c->cols;
  p.a = p.is_transposed ? c->b : c->a;
  p.b = p.is_transposed ? c->a : c->b;
  p.block_depth = lz_even_block(c->depth.count, BLOCK_DEPTH / p.parts, 1);

  const double per_product = (double)p.parts / (double)p.panel;
  const double packing = 1 / (double)p.rows->count + 1 / (double)p.cols->count;
  const double cycles = (double)outputs * ((double)c->depth.count * (per_product + packing) + 1);
  choose_blocks(&p, lz_cpu_threads_for(cpu, cycles));
  const int64_t blocks = c->batch.count * p.row_blocks * p.col_blocks;
  const int64_t bytes = panel_bytes(&p) + sums_bytes(&p) + p.block_rows * p.block_depth * p.parts * p.word;
  return lz_run_ranges(cpu, &(lz_ranges){blocks, cycles / (double)blocks + 200, multiply_blocks, &p, bytes});
}
