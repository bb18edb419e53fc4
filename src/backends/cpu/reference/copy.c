// The threaded strided copy. It cuts the plane of the two innermost loops into tiles.
#include <stdlib.h>

#include "backends/cpu/reference/nest.h"
#include "backends/cpu/reference/ranges.h"

// A transposed tile reads from SIDE lines of the cache at once, which must stay there whatever their stride.
enum { TILE_BYTES = 1 << 14, SIDE = 32 };

typedef struct {
  const lz_simd *simd;  // NULL unless its transpose can do the work.
  const lz_nest *planes;
  lz_extent rows, cols;
  int64_t tile_rows, tile_cols, row_tiles, col_tiles;
  const void *from;
  void *to;
} plan;

static void copy_tiles(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_dtype dtype = p->planes->dtype;
  int64_t plane = first / p->col_tiles / p->row_tiles;
  int64_t row = first / p->col_tiles % p->row_tiles * p->tile_rows, col = first % p->col_tiles * p->tile_cols;
  for (int64_t tile = first; tile < end; tile++) {
    const lz_offsets at = lz_nest_locate(p->planes, plane);
    lz_extent rows = p->rows, cols = p->cols;
    rows.size = lz_min64(p->tile_rows, rows.size - row);
    cols.size = lz_min64(p->tile_cols, cols.size - col);
    const void *from = lz_at(p->from, dtype, at.from + row * rows.from + col * cols.from);
    void *to = lz_at(p->to, dtype, at.to + row * rows.to + col * cols.to);
    if (p->simd) {
      p->simd->transpose(&(lz_transpose_args){cols.size, rows.size, from, cols.from, to, rows.to});
    } else {
      lz_copy_plane(lz_dtype_bytes(dtype), rows, cols, from, to);
    }
    if ((col += cols.size) < p->cols.size) continue;
    col = 0;
    if ((row += rows.size) < p->rows.size) continue;
    row = 0;
    plane++;
  }
}

// If another loop than the innermost reads the nearest neighbours, makes it the next to innermost.
static bool arrange_transpose(lz_nest *nest) {
  int nearest = nest->rank - 1;
  for (int i = 0; i < nest->rank - 1; i++) {
    if (nest->loops[i].from && llabs(nest->loops[i].from) < llabs(nest->loops[nearest].from)) nearest = i;
  }
  if (nearest == nest->rank - 1) return false;
  const lz_extent moved = nest->loops[nearest];
  for (int i = nearest; i < nest->rank - 2; i++) nest->loops[i] = nest->loops[i + 1];
  nest->loops[nest->rank - 2] = moved;
  return true;
}

void lz_nest_copy(const lz_cpu *cpu, lz_nest *nest, const void *from, void *to) {
  const int bytes = lz_dtype_bytes(nest->dtype);
  if (nest->count == 0) return;
  if (nest->rank <= 2 && nest->count * bytes <= LZ_BLOCK_BYTES) {
    lz_copy_plane(bytes, lz_nest_loop(nest, 1), lz_nest_loop(nest, 0), from, to);
    return;
  }
  const bool transposes = arrange_transpose(nest);
  lz_nest planes;
  lz_nest_init(&planes, nest->dtype);
  for (int i = 0; i < nest->rank - 2; i++)
    lz_nest_add(&planes, nest->loops[i].size, nest->loops[i].from, nest->loops[i].to);

  const lz_extent rows = lz_nest_loop(nest, 1), cols = lz_nest_loop(nest, 0);
  const int64_t tile = TILE_BYTES / bytes;
  plan p = {.planes = &planes, .rows = rows, .cols = cols, .from = from, .to = to};
  p.tile_cols = lz_min64(cols.size, transposes ? lz_max64(SIDE, tile / rows.size / SIDE * SIDE) : 4 * tile);
  p.tile_rows = lz_min64(rows.size, lz_ceil_div(tile, p.tile_cols));
  p.row_tiles = lz_ceil_div(rows.size, p.tile_rows);
  p.col_tiles = lz_ceil_div(cols.size, p.tile_cols);
  if (transposes && bytes == sizeof(float) && rows.from == 1 && cols.to == 1) p.simd = cpu->simd;
  const double cycles = cols.to == 1 && (cols.from == 0 || cols.from == 1) ? bytes / 8.0 : 1.5;
  lz_run_ranges(cpu, &(lz_ranges){planes.count * p.row_tiles * p.col_tiles,
                                  cycles * (double)(p.tile_rows * p.tile_cols) + 30, copy_tiles, &p});
}
