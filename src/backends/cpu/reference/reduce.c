// REDUCE. A tile is `height` of the reduced positions for `width` neighbouring results. Tiles are combined
// with one another in pairs, and then the rows of what is left are, all by the combiner's elementwise loop.
// The order depends on the shape and the strides alone.
#include <stdlib.h>

#include "backends/cpu/reference/primitives.h"
#include "ir/build.h"

enum {
  CHAIN = 16,      // Tiles that are combined one after the other.
  SHORT_ROW = 48,  // So few elements are reduced sooner side by side with their neighbours' than alone.
  // With fewer strips than this, a long reduction is cut into parts for the threads.
  ENOUGH_TASKS = 64,
  PART_TILES = 32,
  // A row is summed in so many lanes, up to a length at which their rounding errors are still small.
  LANES = 8,
  LONGEST_ROW = 2048,
};

typedef struct {
  lz_nest reduced, kept;
  const void *x;
  lz_dtype dtype, wide;  // Of the result, and of the arithmetic.
  lz_loop *combine;
  lz_bits identity;
  int64_t height, width, tiles;
  int64_t strips_in_row, strips;  // A strip is all the tiles of the same results.
  int64_t parts, part_tiles;
  void *partial;  // [parts, results], in `wide`.
  void *result;
} plan;

typedef struct {
  lz_nest nest;  // Over the reduced positions, and then the results.
  const void *x;
  int64_t width;
} strip;

static void combine_chain(const plan *p, const strip *s, int64_t first, int64_t end, lz_block *sums) {
  const int64_t size = p->height * s->width;
  lz_block loaded, widened;
  lz_fill(p->wide, size, &p->identity, sums);
  for (int64_t tile = first; tile < end; tile++) {
    const int64_t count = lz_min64(size, s->nest.count - tile * size);
    // A conversion to 16 bits rounds, so it cannot be skipped.
    const lz_dtype dtype = s->nest.dtype == p->dtype ? p->wide : p->dtype;
    const void *x = lz_nest_load(&s->nest, s->x, tile * size, count, dtype, &loaded);
    if (dtype != p->wide) lz_convert_run(dtype, p->wide, count, x, &widened);
    p->combine(count, sums, dtype == p->wide ? x : &widened, sums);
  }
}

static void combine_tiles(const plan *p, const strip *s, int64_t first, int64_t end, lz_block *sums) {
  if (end - first <= CHAIN) {
    combine_chain(p, s, first, end, sums);
    return;
  }
  lz_block others;
  const int64_t middle = first + lz_round_up((end - first) / 2, CHAIN);
  combine_tiles(p, s, first, middle, sums);
  combine_tiles(p, s, middle, end, &others);
  p->combine(p->height * s->width, sums, &others, sums);
}

// Leaves the result in the first row.
static void fold_rows(const plan *p, int64_t height, int64_t width, void *rows) {
  for (int64_t half; (half = height / 2) > 0; height -= half)
    p->combine(half * width, rows, lz_at(rows, p->wide, (height - half) * width), rows);
}

static void reduce_strips(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_extent cols = lz_nest_loop(&p->kept, 0);
  int64_t part = first / p->strips, row = first % p->strips / p->strips_in_row,
          col = first % p->strips_in_row * p->width;
  strip s;
  s.width = 0;
  lz_nest_init(&s.nest, p->reduced.dtype);
  lz_block sums;
  for (int64_t item = first; item < end; item++) {
    const int64_t width = lz_min64(p->width, cols.size - col), index = row * cols.size + col;
    if (width != s.width) {
      lz_nest_init(&s.nest, p->reduced.dtype);
      for (int i = 0; i < p->reduced.rank; i++)
        lz_nest_add(&s.nest, p->reduced.loops[i].size, p->reduced.loops[i].from, 0);
      lz_nest_add(&s.nest, width, cols.from, 0);
      s.width = width;
    }
    s.x = lz_at(p->x, p->reduced.dtype, lz_nest_locate(&p->kept, index).from);
    combine_tiles(p, &s, part * p->part_tiles, lz_min64((part + 1) * p->part_tiles, p->tiles), &sums);
    fold_rows(p, p->height, width, &sums);
    if (p->partial) {
      lz_convert_run(p->wide, p->wide, width, &sums,
                     lz_at(p->partial, p->wide, part * p->kept.count + index));
    } else {
      lz_convert_run(p->wide, p->dtype, width, &sums, lz_at(p->result, p->dtype, index));
    }
    if ((col += width) < cols.size) continue;
    col = 0;
    if (++row * cols.size < p->kept.count) continue;
    row = 0;
    part++;
  }
}

// The sums of rows that lie in one piece, in the two dtypes that have no tuned kernel and are summed most.
#define DEFINE_ROW_SUMS(name, T) \
  LZ_VECTORIZED static void name(void *context, int64_t first, int64_t end, void *scratch) { \
    (void)scratch; \
    const plan *p = context; \
    const int64_t length = p->reduced.count, whole = length / LANES * LANES; \
    for (int64_t row = first; row < end; row++) { \
      const T *x = (const T *)p->x + row * lz_nest_loop(&p->kept, 0).from; \
      T lanes[LANES] = {0}, sum = 0; \
      for (int64_t i = 0; i < whole; i += LANES) \
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += x[i + lane]; \
      for (int64_t i = whole; i < length; i++) sum += x[i]; \
      for (int lane = 0; lane < LANES / 2; lane++) sum += lanes[lane] + lanes[lane + LANES / 2]; \
      ((T *)p->result)[row] = sum; \
    } \
  }
DEFINE_ROW_SUMS(sum_float_rows, double)
DEFINE_ROW_SUMS(sum_integer_rows, uint64_t)

static bool are_short_rows(const plan *p) {
  return p->reduced.dtype == p->dtype && (p->dtype == LZ_F64 || p->dtype == LZ_I64) && p->kept.rank <= 1 &&
         p->reduced.rank == 1 && p->reduced.loops->from == 1 && p->reduced.count <= LONGEST_ROW;
}

// The reduced dimensions may be taken in any order, so they go from the longest stride to the shortest.
static void split_dims(plan *p, const lz_shape *shape, const int64_t *strides, lz_axes axes) {
  lz_extent order[LZ_MAX_RANK];
  int count = 0;
  for (int i = 0; i < shape->rank; i++) {
    if (!lz_axes_has(axes, i)) {
      lz_nest_add(&p->kept, shape->dims[i], strides[i], 0);
      continue;
    }
    int at = count++;
    // A stride of 0 wraps to the longest.
    for (; at > 0 && (uint64_t)llabs(order[at - 1].from) - 1 < (uint64_t)llabs(strides[i]) - 1; at--)
      order[at] = order[at - 1];
    order[at] = (lz_extent){shape->dims[i], strides[i], 0};
  }
  for (int i = 0; i < count; i++) lz_nest_add(&p->reduced, order[i].size, order[i].from, 0);
}

static void choose_tiles(plan *p) {
  const lz_extent cols = lz_nest_loop(&p->kept, 0), run = lz_nest_loop(&p->reduced, 0);
  const int64_t room = lz_block_count(p->reduced.dtype, p->wide), length = lz_max64(p->reduced.count, 1);
  const bool by_columns = cols.from != 0 && (run.from == 0 || llabs(cols.from) < llabs(run.from));
  p->width = lz_even_block(cols.size, by_columns ? room : length <= SHORT_ROW ? room / length : 1, 1);
  // A lower tile has less to fill and to fold.
  p->height = lz_min64(length, lz_min64(room / p->width, lz_max64(SHORT_ROW, length / 8 / 16 * 16)));
  // A tile that is one whole run is read where it lies.
  if (p->width == 1 && p->reduced.rank > 1 && run.size >= SHORT_ROW && run.size <= room) p->height = run.size;
  p->tiles = lz_ceil_div(p->reduced.count, p->height);
  p->strips_in_row = lz_ceil_div(cols.size, p->width);
  p->strips = p->kept.count / cols.size * p->strips_in_row;
  const int64_t parts = lz_min64(ENOUGH_TASKS / p->strips, p->tiles / PART_TILES);
  p->part_tiles = parts > 1 ? lz_ceil_div(p->tiles, parts) : p->tiles;
  p->parts = parts > 1 ? lz_ceil_div(p->tiles, p->part_tiles) : 1;
}

bool lz_evaluate_converting(const lz_cpu *cpu, const lz_node *reduce, lz_dtype from, lz_operand x,
                            void *result) {
  if (lz_count(reduce->results) == 0) return true;
  const lz_reduce_attrs *attrs = lz_node_attrs(reduce);
  const lz_shape *shape = &reduce->operands[0]->type->shape;
  const lz_prim combiner = (lz_prim)attrs->combiner;
  int64_t storage[LZ_MAX_RANK];
  plan p;
  p.x = x.data;
  p.result = result;
  p.dtype = lz_dtype_of(reduce->results);
  p.wide = lz_dtype_widen(p.dtype);
  lz_nest_init(&p.reduced, from);
  lz_nest_init(&p.kept, from);
  split_dims(&p, shape, lz_strides_of(shape, x.strides, storage), (lz_axes)attrs->axes);
  if (combiner == LZ_ADD && are_short_rows(&p)) {
    return lz_run_ranges(cpu, &(lz_ranges){p.kept.count, (double)p.reduced.count / 2 + 10,
                                           p.dtype == LZ_F64 ? sum_float_rows : sum_integer_rows, &p});
  }
  p.combine = lz_loop_of(combiner, p.wide);
  p.identity = lz_scalar_to_bits(lz_identity_of(combiner, p.wide), p.wide);
  choose_tiles(&p);
  p.partial = p.parts > 1 ? lz_scratch_bytes(p.parts * p.kept.count * lz_dtype_bytes(p.wide)) : NULL;
  if (p.parts > 1 && !p.partial) return false;
  const double cycles = (double)(p.part_tiles * p.height * p.width) * lz_dtype_bytes(p.wide) / 8 + 100;
  lz_run_ranges(cpu, &(lz_ranges){p.parts * p.strips, cycles, reduce_strips, &p});
  if (p.partial) {
    fold_rows(&p, p.parts, p.kept.count, p.partial);
    lz_convert_run(p.wide, p.dtype, p.kept.count, p.partial, result);
    lz_scratch_release(p.partial);
  }
  return true;
}
