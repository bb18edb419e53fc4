// The elementwise primitives and IOTA, a block at a time. Operands that are strided or must be widened are
// loaded into blocks first, so that each primitive needs only one loop for a dtype.
#include "backends/cpu/reference/primitives.h"

lz_loop *lz_loop_of(int index, lz_dtype dtype) {
#define TABLE(NAME, ...) [LZ_##NAME] = lz_loops_##NAME,
  static lz_loop *const *const kTables[] = {LZ_DTYPES(TABLE)};
#undef TABLE
  return kTables[dtype][index];
}

int lz_loop_index(lz_prim prim, const int64_t *attrs, bool *out_swaps) {
  static const int kComparisons[] = {[LZ_EQ] = LZ_LOOP_EQ, [LZ_NE] = LZ_LOOP_NE, [LZ_LT] = LZ_LOOP_LT,
                                     [LZ_LE] = LZ_LOOP_LE, [LZ_GT] = LZ_LOOP_LT, [LZ_GE] = LZ_LOOP_LE};
  *out_swaps = prim == LZ_COMPARE && attrs[0] >= LZ_GT;
  return prim == LZ_COMPARE ? kComparisons[attrs[0]] : (int)prim;
}

typedef struct {
  lz_nest nest;
  const void *data;
  lz_dtype loaded;  // The dtype that the loop takes.
} source;

typedef struct {
  lz_prim prim;
  lz_loop *loop;
  int source_count;
  source sources[3];
  lz_dtype computed, dtype;  // What the loop gives, and what the result has.
  int64_t count, block;
  void *result;
} plan;

#define SELECT(bits, words) \
  for (int64_t i = 0; i < count; i++) { \
    typedef uint##bits##_t word __attribute__((aligned(1), may_alias)); \
    const word mask = (word)0 - conditions[i]; \
    for (int64_t j = i * (words); j < (i + 1) * (words); j++) \
      ((word *)out)[j] = (((const word *)if_true)[j] & mask) | (((const word *)if_false)[j] & ~mask); \
  }

LZ_VECTORIZED static void select_run(int bytes, int64_t count, const uint8_t *conditions, const void *if_true,
                                     const void *if_false, void *out) {
  switch (bytes) {
    case 1: SELECT(8, 1) break;
    case 2: SELECT(16, 1) break;
    case 4: SELECT(32, 1) break;
    case 8: SELECT(64, 1) break;
    default: SELECT(64, 2)
  }
}

void lz_select_run(int bytes, int64_t count, const uint8_t *conditions, const void *if_true,
                   const void *if_false, void *out) {
  select_run(bytes, count, conditions, if_true, if_false, out);
}

static bool is_uniform(const lz_nest *nest) { return nest->rank <= 1 && lz_nest_loop(nest, 0).from == 0; }

static void compute_blocks(void *context, int64_t first_block, int64_t end_block, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t start = first_block * p->block, end = lz_min64(end_block * p->block, p->count);
  lz_block blocks[3], computed;
  const void *in[3] = {&blocks[0], &blocks[1], &blocks[2]};
  for (int64_t first = start; first < end; first += p->block) {
    const int64_t count = lz_min64(p->block, end - first);
    void *out = lz_at(p->result, p->dtype, first);
    for (int i = 0; i < p->source_count; i++) {
      const source *s = &p->sources[i];
      if (first == start || !is_uniform(&s->nest))
        in[i] = lz_nest_load(&s->nest, s->data, first, count, s->loaded, &blocks[i]);
    }
    if (p->prim == LZ_CONVERT) {
      lz_convert_run(p->sources[0].loaded, p->dtype, count, in[0], out);
    } else if (p->prim == LZ_SELECT) {
      LZ_INVARIANT(p->source_count == 3);
      select_run(lz_dtype_bytes(p->dtype), count, in[0], in[1], in[2], out);
    } else {
      p->loop(count, in[0], in[p->source_count - 1], p->computed == p->dtype ? out : &computed);
      if (p->computed != p->dtype) lz_convert_run(p->computed, p->dtype, count, &computed, out);
    }
  }
}

static double cycles_for_an_element(lz_prim prim, lz_dtype dtype) {
  const bool is_complex = lz_dtype_is(dtype, LZ_KIND_COMPLEX);
  const bool is_function = (prim >= LZ_EXP && prim <= LZ_DIGAMMA) || prim == LZ_POW || prim == LZ_ATAN2 ||
                           prim == LZ_ZETA || (is_complex && (prim == LZ_ABS || prim == LZ_SIGN));
  const bool is_slow = prim == LZ_DIV || prim == LZ_REM || (prim >= LZ_FLOOR && prim <= LZ_RSQRT);
  return (is_function ? 25 : is_slow ? 4 : lz_dtype_bytes(dtype) / 8.0) * (is_complex ? 2 : 1);
}

bool lz_evaluate_elementwise(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                             void *const *results) {
  const lz_dtype given = lz_dtype_of(node->operands[node->operand_count - 1]);
  lz_dtype loaded = given;
  bool swaps = false;
  plan p;
  p.prim = node->prim;
  p.source_count = node->operand_count;
  p.computed = p.dtype = lz_dtype_of(node->results);
  p.count = lz_count(node->results);
  p.result = results[0];
  if (p.prim != LZ_CONVERT && p.prim != LZ_SELECT) {
    const int index = lz_loop_index(p.prim, node->attrs, &swaps);
    if (!lz_loop_of(index, given)) {
      loaded = lz_dtype_widen(given);
      p.computed = lz_dtype_widen(p.dtype);
    }
    p.loop = lz_loop_of(index, loaded);
    LZ_INVARIANT(p.loop);
  }
  for (int i = 0; i < p.source_count; i++) {
    const lz_type *type = node->operands[i]->type;
    source *s = &p.sources[swaps ? 1 - i : i];
    s->data = operands[i].data;
    s->loaded = type->dtype == given ? loaded : type->dtype;
    lz_nest_of(&s->nest, type, operands[i].strides);
    if (type->shape.rank == 0) lz_nest_add(&s->nest, p.count, 0, 0);
  }
  p.block = lz_block_count(loaded, p.computed);
  const double cycles = cycles_for_an_element(p.prim, loaded) + lz_dtype_bytes(p.computed) / 16.0;
  return lz_run_ranges(
      cpu, &(lz_ranges){lz_ceil_div(p.count, p.block), cycles * (double)p.block, compute_blocks, &p});
}

// ---- Iota ----

typedef struct {
  lz_cpu cpu;  // For one block.
  lz_lines lines;
  lz_dtype dtype;
  void *result;
} iota;

enum { IOTA_BLOCK = LZ_BLOCK_BYTES / sizeof(int64_t) };

// Makes a block of one line, and broadcasts it to all the others.
static void count_up(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const iota *p = context;
  const lz_lines lines = p->lines;
  int64_t indices[IOTA_BLOCK];
  lz_block block;
  for (int64_t start = first * IOTA_BLOCK; start < end * IOTA_BLOCK; start += IOTA_BLOCK) {
    const int64_t count = lz_min64(IOTA_BLOCK, lines.length - start);
    for (int64_t i = 0; i < count; i++) indices[i] = start + i;
    lz_convert_run(LZ_I64, p->dtype, count, indices, &block);
    lz_nest nest;
    lz_nest_init(&nest, p->dtype);
    lz_nest_add(&nest, lines.outer, 0, lines.length * lines.inner);
    lz_nest_add(&nest, count, 1, lines.inner);
    lz_nest_add(&nest, lines.inner, 0, 1);
    lz_nest_copy(&p->cpu, &nest, &block, lz_at(p->result, p->dtype, start * lines.inner));
  }
}

bool lz_evaluate_iota(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                      void *const *results) {
  (void)operands;
  const lz_type *type = node->results->type;
  const lz_lines lines = lz_lines_along(&type->shape, (int)node->attrs[0]);
  const int64_t blocks = lz_ceil_div(lines.length, IOTA_BLOCK);
  const bool shares_each = blocks < 4 * cpu->threads;
  const lz_cpu alone = lz_cpu_alone(cpu);
  iota p = {shares_each ? *cpu : alone, lines, type->dtype, results[0]};
  return lz_run_ranges(shares_each ? &alone : cpu,
                       &(lz_ranges){blocks, (double)type->count / (double)blocks, count_up, &p});
}
