// GATHER and SCATTER. A point is one list of coordinates, and its row is all the elements that it addresses.
#include "backends/cpu/reference/primitives.h"

enum { MOST_POINTS = 256, PIECE = 1 << 14 };
static const int64_t kDropped = INT64_MIN;

typedef struct {
  lz_nest coordinates, row, updates;
  const lz_operand *operands;
  void *result;
  int axis_count;
  lz_extent axes[LZ_MAX_RANK];
  int64_t points;
  int64_t pieces;    // For a gather: how many a row is cut into.
  int64_t share;     // For a scatter: how many offsets each thread owns,
  bool shares_rows;  // or how many elements of every row.
  lz_loop *combine;  // NULL to replace.
  bool adds;
} plan;

static void make_plan(plan *p, const lz_node *node, const lz_operand *operands, const int64_t *strides,
                      void *result) {
  const lz_type *type = node->operands[0]->type;
  const lz_index_attrs *attrs = lz_node_attrs(node);
  int64_t storage[LZ_MAX_RANK];
  strides = lz_strides_of(&type->shape, strides, storage);
  p->operands = operands;
  p->result = result;
  p->axis_count = 0;
  lz_nest_init(&p->row, type->dtype);
  for (int i = 0; i < type->shape.rank; i++) {
    if (lz_axes_has((lz_axes)attrs->axes, i)) {
      p->axes[p->axis_count++] = (lz_extent){type->shape.dims[i], strides[i], strides[i]};
    } else {
      lz_nest_add(&p->row, type->shape.dims[i], strides[i], strides[i]);
    }
  }
  LZ_INVARIANT(p->axis_count > 0);
  lz_nest_of(&p->coordinates, node->operands[1]->type, operands[1].strides);
  p->points = p->coordinates.count / p->axis_count;
}

static int64_t points_at_once(const plan *p) {
  return lz_min64(MOST_POINTS, lz_block_count(LZ_I64, LZ_I64) / p->axis_count);
}

// False if a point is out of range, and then its offset is meaningless.
LZ_SPECIALIZED bool locate_inside(const lz_extent *axes, int rank, const int64_t *indices, int64_t count,
                                  int64_t *restrict out_offsets) {
  uint64_t outside = 0;
  for (int64_t i = 0; i < count; i++) {
    uint64_t offset = 0;
    for (int j = 0; j < rank; j++) {
      const uint64_t index = (uint64_t)indices[i * rank + j];
      outside |= index | ((uint64_t)axes[j].size - 1 - index);
      offset += index * (uint64_t)axes[j].from;
    }
    out_offsets[i] = (int64_t)offset;
  }
  return outside >> 63 == 0;
}

// Where the rows of some points begin. One that is out of range is clamped, or else dropped.
LZ_VECTORIZED static void locate_points(const plan *p, int64_t first, int64_t count, bool clamps,
                                        int64_t *out_offsets) {
  lz_block block;
  const int rank = p->axis_count;
  const int64_t *indices =
      lz_nest_load(&p->coordinates, p->operands[1].data, first * rank, count * rank, LZ_I64, &block);
#define LOCATE(rank) locate_inside(p->axes, rank, indices, count, out_offsets)
  if (rank == 1 ? LOCATE(1) : rank == 2 ? LOCATE(2) : rank == 3 ? LOCATE(3) : LOCATE(rank)) return;
#undef LOCATE
  for (int64_t i = 0; i < count; i++, indices += rank) {
    int64_t offset = 0;
    bool is_inside = true;
    for (int j = 0; j < rank; j++) {
      const int64_t index = lz_clamp_index(p->coordinates.dtype, indices[j], p->axes[j].size - 1);
      is_inside &= index == indices[j];
      offset += index * p->axes[j].from;
    }
    out_offsets[i] = is_inside || clamps ? offset : kDropped;
  }
}

static bool is_dense(const lz_nest *row) {
  return row->rank == 0 || (row->rank == 1 && row->loops->from == 1);
}

// Whether so many bytes can move as one element.
static bool is_word(int64_t bytes) { return bytes <= 16 && (bytes & (bytes - 1)) == 0; }

// ---- Gather ----

static void gather_points(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_dtype dtype = p->row.dtype;
  const int64_t bytes = lz_dtype_bytes(dtype), row_bytes = p->row.count * bytes, step = points_at_once(p);
  const char *x = p->operands[0].data;
  int64_t offsets[MOST_POINTS];
  for (; first < end; first += step) {
    const int64_t count = lz_min64(step, end - first);
    char *out = (char *)p->result + first * row_bytes;
    locate_points(p, first, count, true, offsets);
#define GATHER(size) \
  for (int64_t i = 0; i < count; i++) memcpy(out + i * (size), x + offsets[i] * bytes, (size_t)(size))
    if (!is_dense(&p->row)) {
      for (int64_t i = 0; i < count; i++)
        lz_nest_read(&p->row, x + offsets[i] * bytes, 0, p->row.count, dtype, out + i * row_bytes);
    } else if (is_word(row_bytes)) {
      LZ_WITH_SIZE(row_bytes, GATHER)
    } else {
      GATHER(row_bytes);
    }
#undef GATHER
  }
}

static void gather_pieces(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_dtype dtype = p->row.dtype;
  for (int64_t i = first; i < end; i++) {
    const int64_t point = i / p->pieces, start = i % p->pieces * PIECE;
    int64_t offset = 0;
    locate_points(p, point, 1, true, &offset);
    lz_nest_read(&p->row, lz_at(p->operands[0].data, dtype, offset), start,
                 lz_min64(PIECE, p->row.count - start), dtype,
                 lz_at(p->result, dtype, point * p->row.count + start));
  }
}

static double row_cycles(const plan *p) {
  return (double)p->row.count * (is_dense(&p->row) ? lz_dtype_bytes(p->row.dtype) / 8.0 : 2);
}

bool lz_evaluate_gather(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                        void *const *results) {
  plan p;
  make_plan(&p, node, operands, operands[0].strides, results[0]);
  p.pieces = lz_ceil_div(p.row.count, PIECE);
  const double cycles = row_cycles(&p) / (double)p.pieces + 2 * p.axis_count + 3;
  return lz_run_ranges(
      cpu, &(lz_ranges){p.points * p.pieces, cycles, p.pieces > 1 ? gather_pieces : gather_points, &p});
}

// ---- Scatter ----

// The commonest sums of single elements, without a call for each. False for any other dtype.
static bool add_elements(lz_dtype dtype, const int64_t *offsets, int64_t count, const void *updates,
                         void *out) {
#define ADD(T) \
  for (int64_t i = 0; i < count; i++) \
    if (offsets[i] != kDropped) ((T *)out)[offsets[i]] += ((const T *)updates)[i]
  switch (dtype) {
    case LZ_I32: ADD(uint32_t); return true;
    case LZ_I64: ADD(uint64_t); return true;
    case LZ_F32: ADD(float); return true;
    case LZ_F64: ADD(double); return true;
    default: return false;
  }
#undef ADD
}

// Updates elements [start, start + width) of each row that was not dropped. `updates` has `width` for each.
static void update_rows(const plan *p, const int64_t *offsets, int64_t count, int64_t start, int64_t width,
                        const char *updates) {
  const lz_dtype dtype = p->row.dtype;
  const int64_t bytes = lz_dtype_bytes(dtype), run_bytes = width * bytes;
  const bool dense = is_dense(&p->row);
  char *out = p->result;
  if (p->adds && p->row.count == 1 && add_elements(dtype, offsets, count, updates, out)) return;
  if (dense && !p->combine && is_word(run_bytes)) {
#define SCATTER(size) \
  for (int64_t i = 0; i < count; i++) \
    if (offsets[i] != kDropped) memcpy(out + (offsets[i] + start) * bytes, updates + i * (size), size)
    LZ_WITH_SIZE(run_bytes, SCATTER)
#undef SCATTER
    return;
  }
  for (int64_t i = 0; i < count; i++) {
    if (offsets[i] == kDropped) continue;
    char *row = out + offsets[i] * bytes;
    const void *update = updates + i * run_bytes;
    if (!p->combine) {
      lz_nest_write(&p->row, row, start, width, dtype, update);
    } else if (dense) {
      p->combine(width, row + start * bytes, update, row + start * bytes);
    } else {
      lz_block block;
      p->combine(width, lz_nest_load(&p->row, row, start, width, dtype, &block), update, &block);
      lz_nest_write(&p->row, row, start, width, dtype, &block);
    }
  }
}

// Each thread goes through all the points in order, and updates only the elements that it owns.
static void scatter_shares(void *context, int64_t first_share, int64_t end_share, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_dtype dtype = p->row.dtype;
  const int64_t low = first_share * p->share, high = end_share * p->share, length = p->row.count;
  const int64_t row_start = p->shares_rows ? low : 0,
                row_end = p->shares_rows ? lz_min64(high, length) : length;
  const int64_t room = lz_block_count(dtype, dtype);
  const int64_t step =
      row_end - row_start < length ? 1 : lz_min64(points_at_once(p), lz_max64(1, room / length));
  int64_t offsets[MOST_POINTS];
  lz_block block;
  for (int64_t first = 0; first < p->points; first += step) {
    const int64_t count = lz_min64(step, p->points - first);
    locate_points(p, first, count, false, offsets);
    bool owns_any = p->shares_rows;
    for (int64_t i = 0; i < count && !p->shares_rows; i++) {
      const bool owns = offsets[i] >= low && offsets[i] < high;
      offsets[i] = owns ? offsets[i] : kDropped;
      owns_any |= owns;
    }
    for (int64_t start = row_start; owns_any && start < row_end; start += room) {
      const int64_t width = lz_min64(room, row_end - start);
      update_rows(p, offsets, count, start, width,
                  lz_nest_load(&p->updates, p->operands[2].data, first * length + start, count * width, dtype,
                               &block));
    }
  }
}

bool lz_evaluate_scatter(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                         void *const *results) {
  const lz_type *type = node->operands[0]->type;
  const lz_index_attrs *attrs = lz_node_attrs(node);
  lz_evaluate_copy(cpu, type, operands[0], results[0]);
  if (lz_count(node->operands[2]) == 0) return true;
  plan p;
  make_plan(&p, node, operands, NULL, results[0]);
  lz_nest_of(&p.updates, node->operands[2]->type, operands[2].strides);
  p.adds = attrs->combiner == LZ_ADD;
  p.combine = attrs->combiner == LZ_REPLACE ? NULL : lz_loop_of((lz_prim)attrs->combiner, type->dtype);

  // Every thread locates every point, so only the rest of the work counts.
  const double cycles = (double)p.points * (2 * row_cycles(&p) + (p.combine ? 4 : 0));
  const int64_t threads = lz_cpu_threads_for(cpu, cycles);
  p.shares_rows = threads == 1 || p.row.count >= threads * (is_dense(&p.row) ? 1024 : 16);
  const int64_t total = p.shares_rows ? p.row.count : type->count;
  p.share = lz_ceil_div(total, threads);
  const int64_t shares = lz_ceil_div(total, p.share);
  return lz_run_ranges(cpu, &(lz_ranges){shares, cycles / (double)shares, scatter_shares, &p});
}
