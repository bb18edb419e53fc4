// REDUCE_WINDOW, one dimension after the other. Floats accumulate in float64, as in PyTorch's scans.
#include "backends/cpu/reference/primitives.h"
#include "ir/build.h"

// The pass along one dimension. A strip is `width` neighbouring lines.
typedef struct {
  lz_lines lines;
  lz_slide slide;
  lz_dtype from, wide, to;
  lz_loop *combine;
  bool adds;
  lz_bits identity;
  int64_t positions, width, height, strips_in_row, tiles_in_strip;
  const void *x;
  void *result;
} pass;

typedef struct {
  int64_t width;
  const void *x;
  void *result;
} strip;

static strip strip_at(const pass *p, int64_t index) {
  const int64_t outer = index / p->strips_in_row, col = index % p->strips_in_row * p->width;
  return (strip){lz_min64(p->width, p->lines.inner - col),
                 lz_at(p->x, p->from, outer * p->lines.length * p->lines.inner + col),
                 lz_at(p->result, p->to, outer * p->positions * p->lines.inner + col)};
}

static const void *load_rows(const pass *p, const strip *s, int64_t first, int64_t count, int64_t step,
                             lz_block *block) {
  lz_nest nest;
  lz_nest_init(&nest, p->from);
  if (count > 1) lz_nest_add(&nest, count, step * p->lines.inner, 0);
  lz_nest_add(&nest, s->width, 1, 0);
  return lz_nest_load(&nest, lz_at(s->x, p->from, first * p->lines.inner), 0, nest.count, p->wide, block);
}

static void store_rows(const pass *p, const strip *s, int64_t first, int64_t count, const void *rows) {
  lz_nest nest;
  lz_nest_init(&nest, p->to);
  lz_nest_add(&nest, count, 0, p->lines.inner);
  lz_nest_add(&nest, s->width, 0, 1);
  lz_nest_write(&nest, lz_at(s->result, p->to, first * p->lines.inner), 0, nest.count, p->wide, rows);
}

static void scan_strips(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const pass *p = context;
  lz_block loaded, sums[2];  // The row before a tile, and then the tile.
  for (int64_t item = first; item < end; item++) {
    const strip s = strip_at(p, item);
    void *tile = lz_at(sums, p->wide, s.width);
    lz_fill(p->wide, s.width, &p->identity, sums);
    for (int64_t row = 0; row < p->positions; row += p->height) {
      const int64_t height = lz_min64(p->height, p->positions - row);
      p->combine(height * s.width, sums, load_rows(p, &s, row, height, 1, &loaded), tile);
      store_rows(p, &s, row, height, tile);
      lz_convert_run(p->wide, p->wide, s.width, lz_at(sums, p->wide, height * s.width), sums);
    }
  }
}

#define ADD_UP(T) \
  T sum = 0; \
  memcpy(&sum, before, sizeof sum); \
  for (int64_t i = 0; i < count; i++) ((T *)out)[i] = sum += ((const T *)x)[i]

// The commonest sums stay in a register.
static void scan_run(const pass *p, const void *before, int64_t count, const void *x, void *out) {
  if (p->adds && p->wide == LZ_F64) {
    ADD_UP(double);
  } else if (p->adds && p->wide == LZ_I64) {
    ADD_UP(uint64_t);
  } else {
    p->combine(1, before, x, out);
    p->combine(count - 1, out, lz_at(x, p->wide, 1), lz_at(out, p->wide, 1));
  }
}

// For lines that lie in one piece. A block may hold many, or a part of one.
static void scan_lines(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const pass *p = context;
  const int64_t length = p->lines.length, room = lz_block_count(p->wide, p->wide);
  lz_block block;
  lz_bits carried = p->identity;
  for (int64_t at = first * length, left = length; at < end * length; at += room) {
    const int64_t count = lz_min64(room, end * length - at);
    const void *x = lz_at(p->x, p->from, at);
    void *result = lz_at(p->result, p->to, at), *sums = p->to == p->wide ? result : &block;
    if (p->from != p->wide) lz_convert_run(p->from, p->wide, count, x, &block);
    if (p->from != p->wide) x = &block;
    for (int64_t done = 0, run = 0; done < count; done += run) {
      run = lz_min64(left, count - done);
      scan_run(p, left == length ? &p->identity : &carried, run, lz_at(x, p->wide, done),
               lz_at(sums, p->wide, done));
      left = run == left ? length : left - run;
    }
    lz_convert_run(p->wide, p->wide, 1, lz_at(sums, p->wide, count - 1), &carried);
    if (sums != result) lz_convert_run(p->wide, p->to, count, sums, result);
  }
}

static void slide_over_tiles(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const pass *p = context;
  const lz_slide slide = p->slide;
  lz_block loaded, sums;
  for (int64_t item = first; item < end; item++) {
    const strip s = strip_at(p, item / p->tiles_in_strip);
    const int64_t row = item % p->tiles_in_strip * p->height,
                  height = lz_min64(p->height, p->positions - row);
    lz_fill(p->wide, height * s.width, &p->identity, &sums);
    for (int64_t tap = 0; tap < slide.size; tap++) {
      const int64_t start = row * slide.stride + tap * slide.dilation - slide.pad_low;
      const int64_t low = lz_steps_to_reach(-start, slide.stride),
                    high = lz_min64(height, lz_steps_to_reach(p->lines.length - start, slide.stride));
      if (low >= high) continue;
      void *inside = lz_at(&sums, p->wide, low * s.width);
      p->combine((high - low) * s.width, inside,
                 load_rows(p, &s, start + low * slide.stride, high - low, slide.stride, &loaded), inside);
    }
    store_rows(p, &s, row, height, &sums);
  }
}

static void run_pass(const lz_cpu *cpu, pass *p) {
  const lz_slide slide = p->slide;
  const int64_t room = lz_block_count(p->wide, p->wide), length = p->lines.length;
  p->positions = lz_slide_count(slide, length);
  LZ_INVARIANT(p->positions > 0 && p->lines.inner > 0);
  p->width = lz_even_block(p->lines.inner, room, 1);
  p->height = lz_min64(p->positions, room / p->width);
  p->strips_in_row = lz_ceil_div(p->lines.inner, p->width);
  p->tiles_in_strip = lz_ceil_div(p->positions, p->height);
  const int64_t strips = p->lines.outer * p->strips_in_row;
  if (slide.size == length && slide.pad_low == length - 1 && slide.pad_high == 0 && slide.stride == 1 &&
      slide.dilation == 1) {
    lz_run_ranges(cpu, &(lz_ranges){strips, 4.0 * (double)(length * p->width) + 20,
                                    p->lines.inner == 1 ? scan_lines : scan_strips, p});
  } else {
    const double cycles = (double)(slide.size + 1) * (double)(p->height * p->width + 50);
    lz_run_ranges(cpu, &(lz_ranges){strips * p->tiles_in_strip, cycles, slide_over_tiles, p});
  }
}

static bool changes_nothing(lz_slide slide) {
  return slide.size == 1 && slide.stride == 1 && slide.pad_low == 0 && slide.pad_high == 0;
}

bool lz_evaluate_reduce_window(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                               void *const *results) {
  const lz_prim combiner = (lz_prim)node->attrs[0];
  const lz_slide *slides = (const lz_slide *)(node->attrs + 1);
  const lz_type *type = node->results->type;
  const lz_dtype dtype = type->dtype;
  if (lz_count(node->operands[0]) == 0) {
    const lz_bits identity = lz_scalar_to_bits(lz_identity_of(combiner, dtype), dtype);
    lz_fill(dtype, type->count, &identity, results[0]);
    return true;
  }
  lz_shape shape = lz_shape_of(node->operands[0]);
  int last = shape.rank - 1;
  while (last >= 0 && changes_nothing(slides[last])) last--;
  if (last < 0) return lz_evaluate_copy(cpu, type, operands[0], results[0]);

  pass p = {.from = dtype, .adds = combiner == LZ_ADD, .wide = lz_dtype_widen(dtype), .x = operands[0].data};
  if (lz_dtype_is(dtype, LZ_KIND_INEXACT) && (combiner == LZ_ADD || combiner == LZ_MUL))
    p.wide = lz_dtype_is(dtype, LZ_KIND_COMPLEX) ? LZ_C128 : LZ_F64;
  p.combine = lz_loop_of(combiner, p.wide);
  p.identity = lz_scalar_to_bits(lz_identity_of(combiner, p.wide), p.wide);
  void *previous = NULL;
  for (int dim = 0; dim <= last; dim++) {
    if (changes_nothing(slides[dim])) continue;
    p.lines = lz_lines_along(&shape, dim);
    p.slide = slides[dim];
    p.to = dim == last ? dtype : lz_dtype_widen(dtype);
    shape.dims[dim] = type->shape.dims[dim];
    p.result = dim == last ? results[0] : lz_scratch_bytes(lz_shape_count(shape) * lz_dtype_bytes(p.to));
    if (p.result) run_pass(cpu, &p);
    lz_scratch_release(previous);
    if (!p.result) return false;
    p.x = previous = p.result;
    p.from = p.to;
  }
  return true;
}
