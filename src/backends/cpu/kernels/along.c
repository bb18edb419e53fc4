#include "backends/cpu/kernels/along.h"

#include <stdatomic.h>
#include <string.h>

#define SPECIALIZED static inline __attribute__((always_inline))

enum {
  TASK_BYTES = 1 << 16,
  LONG_ROW = 8,
  BATCH = 256,
  STRIP_BYTES = 256,       // Across a strip of columns,
  MOST_STRIP_ROWS = 2048,  // which must fit in the second cache.
};

typedef struct {
  const lz_simd *simd;
  lz_along shape;
  const char *x, *indices, *updates;  // No updates for a gather.
  char *out;
  // A task takes one part of some matrices. A part is a range of columns; or without `cuts_columns`, of the
  // rows that are written.
  int64_t task_outer, parts, part_size;
  bool cuts_columns, is_compacted;
} plan;

SPECIALIZED int64_t index_at(const char *indices, int64_t at, int64_t bytes) {
  return bytes == 4 ? ((const int32_t *)indices)[at] : ((const int64_t *)indices)[at];
}

static const char *indices_at(const plan *p, int64_t i, int64_t j, int64_t k) {
  const lz_along *a = &p->shape;
  return p->indices +
         (a->index_offset + i * a->outer_stride + j * a->count_stride + k * a->inner_stride) * a->index_bytes;
}

static bool moves_rows(const lz_along *a) { return a->inner_stride == 0 && a->inner >= LONG_ROW; }

SPECIALIZED int64_t clamped(int64_t index, int64_t length) {
  return lz_min64(lz_max64(index, 0), length - 1);
}

static void fetch(const char *start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LZ_CACHE_LINE) __builtin_prefetch(start + at);
}

// ---- Single elements ----

// Element n of `dense` has the index at n * index_step, and the place index * row_step + n * place_step.
typedef struct {
  int64_t count, length, index_step, row_step, place_step;
  const char *indices;
  char *dense, *places;
} run;

#define VISIT(T, index_bytes, index_step, row_step, place_step, inside, outside) \
  _Pragma("GCC unroll 4") for (int64_t n = 0; n < r.count; n++) { \
    const int64_t row = index_at(r.indices, n * (index_step), index_bytes); \
    T *column = (T *)r.places + n * (place_step), *element = (T *)r.dense + n; \
    if (__builtin_expect((uint64_t)row < (uint64_t)r.length, 1)) { \
      T *place = column + row * (row_step); \
      inside; \
    } else { \
      outside; \
    } \
  }
#define DEFINE_LOOP(name, T, inside, outside) \
  static void name(const run *given, int64_t index_bytes) { \
    const run r = *given; \
    if (index_bytes == 4) { \
      VISIT(T, 4, r.index_step, r.row_step, r.place_step, inside, outside) \
    } else if (r.index_step == 1 && r.place_step == 0) { \
      VISIT(T, 8, 1, 1, 0, inside, outside) \
    } else { \
      VISIT(T, 8, r.index_step, r.row_step, r.place_step, inside, outside) \
    } \
  }
#define DEFINE_MOVES(bits) \
  DEFINE_LOOP(take_##bits, uint##bits##_t, *element = *place, \
              *element = column[clamped(row, r.length) * r.row_step]) \
  DEFINE_LOOP(replace_##bits, uint##bits##_t, *place = *element, )
DEFINE_MOVES(8)
DEFINE_MOVES(16)
DEFINE_MOVES(32)
DEFINE_MOVES(64)
DEFINE_LOOP(add_32, uint32_t, *place += *element, )
DEFINE_LOOP(add_64, uint64_t, *place += *element, )
DEFINE_LOOP(add_floats, float, *place += *element, )
DEFINE_LOOP(add_doubles, double, *place += *element, )

static void visit_run(const plan *p, const run *r) {
  enum { TAKE = LZ_ALONG_ADD_FLOATS + 1 };
  static void (*const loops[][4])(const run *, int64_t) = {
      [LZ_ALONG_REPLACE] = {replace_8, replace_16, replace_32, replace_64},
      [LZ_ALONG_ADD_INTEGERS] = {[2] = add_32, add_64},
      [LZ_ALONG_ADD_FLOATS] = {[2] = add_floats, add_doubles},
      [TAKE] = {take_8, take_16, take_32, take_64}};
  loops[p->updates ? p->shape.combiner : TAKE][__builtin_ctzll((uint64_t)p->shape.bytes)](
      r, p->shape.index_bytes);
}

// One matrix: that of the operand, of the places that are read or updated, and of the elements in order.
typedef struct {
  int64_t number;
  const char *x;
  char *places, *dense;
} matrix;

// There is only one column, so a run goes down it.
static void visit_column(const plan *p, const matrix *m, int64_t first, int64_t end) {
  const lz_along *a = &p->shape;
  const int64_t bytes = a->length * a->bytes;
  // The processor cannot foresee that it will all be read.
  if (bytes <= TASK_BYTES && (end - first) * LZ_CACHE_LINE >= 2 * bytes) fetch(m->x + bytes, bytes);
  visit_run(p, &(run){end - first, a->length, a->count_stride, 1, 0, indices_at(p, m->number, first, 0),
                      m->dense + first * a->bytes, m->places});
}

static void copy_columns(const plan *p, int64_t bytes, const char *from, int64_t from_stride, char *to,
                         int64_t to_stride) {
  for (int64_t row = 0; from != to && row < p->shape.length; row++)
    memcpy(to + row * to_stride, from + row * from_stride, (size_t)bytes);
}

// Rows that lie far apart would crowd a few sets of the cache, so a large matrix is worked on in `scratch`.
static void visit_columns(const plan *p, const matrix *m, int64_t first, int64_t end, char *scratch) {
  enum { ROWS_AHEAD = 4 };
  const lz_along *a = &p->shape;
  const int64_t cols = end - first, bytes = cols * a->bytes, at = first * a->bytes,
                row_bytes = a->inner * a->bytes;
  run r = {cols,
           a->length,
           a->inner_stride,
           p->is_compacted ? cols : a->inner,
           1,
           .places = p->is_compacted ? scratch : m->places + at};
  copy_columns(p, bytes, m->x + at, row_bytes, r.places, r.row_step * a->bytes);
  for (int64_t j = 0; j < a->count; j++) {
    r.indices = indices_at(p, m->number, j, first);
    r.dense = m->dense + j * row_bytes + at;
    if (p->is_compacted && j + ROWS_AHEAD < a->count) {
      fetch(indices_at(p, m->number, j + ROWS_AHEAD, first),
            lz_min64(a->inner_stride, 1) * cols * a->index_bytes);
      fetch(r.dense + ROWS_AHEAD * row_bytes, bytes);
    }
    visit_run(p, &r);
  }
  if (p->updates) copy_columns(p, bytes, r.places, r.row_step * a->bytes, m->places + at, row_bytes);
}

// ---- Whole rows ----

static void take_rows(const plan *p, const matrix *m, int64_t first, int64_t end) {
  const lz_along *a = &p->shape;
  const char *indices = indices_at(p, m->number, 0, 0);
  const int64_t row_bytes = a->inner * a->bytes;
  for (; first < end; first += BATCH) {
    int64_t sources[BATCH], count = lz_min64(BATCH, end - first);
    char *to = m->dense + first * row_bytes;
    for (int64_t n = 0; n < count; n++)
      sources[n] = clamped(index_at(indices, (first + n) * a->count_stride, a->index_bytes), a->length);
    if (a->bytes >= 4 && row_bytes <= 1024) {
      p->simd->take_rows(
          &(lz_rows_args){count, row_bytes / 4, sources, NULL, (const float *)m->x, (float *)to});
      continue;
    }
    for (int64_t n = 0; n < count; n++)
      memcpy(to + n * row_bytes, m->x + sources[n] * row_bytes, (size_t)row_bytes);
  }
}

// Goes through all the indices, and updates the rows from `first` to `end`.
static void update_rows(const plan *p, const matrix *m, int64_t first, int64_t end) {
  const lz_along *a = &p->shape;
  const char *indices = indices_at(p, m->number, 0, 0);
  for (int64_t start = 0; start < a->count; start += BATCH) {
    int64_t sources[BATCH], targets[BATCH], count = 0;
    // Without a branch, which would be a coin toss.
    for (int64_t j = start; j < lz_min64(start + BATCH, a->count); j++) {
      sources[count] = j;
      targets[count] = index_at(indices, j * a->count_stride, a->index_bytes);
      count += (uint64_t)targets[count] - (uint64_t)first < (uint64_t)(end - first);
    }
    if (a->combiner == LZ_ALONG_ADD_FLOATS && a->bytes == sizeof(float)) {
      p->simd->add_rows(
          &(lz_rows_args){count, a->inner, sources, targets, (const float *)m->dense, (float *)m->places});
      continue;
    }
    for (int64_t n = 0; n < count; n++) {
      visit_run(p, &(run){a->inner, a->length, 0, a->inner, 1, indices_at(p, m->number, sources[n], 0),
                          m->dense + sources[n] * a->inner * a->bytes, m->places});
    }
  }
}

// ---- Tasks ----

static int64_t length_to_cut(const plan *p) {
  return p->cuts_columns ? p->shape.inner : p->updates ? p->shape.length : p->shape.count;
}

static void along_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_along *a = &p->shape;
  const int64_t row_bytes = a->inner * a->bytes, first_matrix = task / p->parts * p->task_outer;
  const int64_t first = task % p->parts * p->part_size,
                end = lz_min64(first + p->part_size, length_to_cut(p));
  for (int64_t i = first_matrix; i < lz_min64(first_matrix + p->task_outer, a->outer); i++) {
    const int64_t at = i * a->length * row_bytes;
    const matrix m = {i, p->x + at, (p->updates ? p->out : (char *)p->x) + at,
                      (p->updates ? (char *)p->updates : p->out) + i * a->count * row_bytes};
    if (!p->cuts_columns && m.places != m.x)
      memcpy(m.places + first * row_bytes, m.x + first * row_bytes, (size_t)((end - first) * row_bytes));
    if (p->cuts_columns) {
      visit_columns(p, &m, first, end, (char *)scratch);
    } else if (moves_rows(a)) {
      (p->updates ? update_rows : take_rows)(p, &m, first, end);
    } else if (a->inner == 1) {
      visit_column(p, &m, first, p->updates ? a->count : end);
    } else {
      for (int64_t j = first; j < end; j++)
        visit_run(p, &(run){a->inner, a->length, a->inner_stride, a->inner, 1, indices_at(p, i, j, 0),
                            m.dense + j * row_bytes, m.places});
    }
  }
}

static bool run_plan(const lz_cpu *cpu, plan *p) {
  const lz_along *a = &p->shape;
  const int64_t row_bytes = a->inner * a->bytes, copied_rows = p->updates && p->out != p->x ? a->length : 0;
  const double row_cycles = moves_rows(a) ? 10 + (double)row_bytes / 4 : 3 * (double)a->inner;
  const double cycles =
      (double)a->outer * ((double)a->count * row_cycles + (double)(copied_rows * row_bytes) / 8 + 20);
  const int64_t wanted = lz_ceil_div(lz_cpu_threads_for(cpu, cycles), a->outer);
  const bool has_columns = a->inner > 1 && !moves_rows(a);
  p->is_compacted = has_columns && row_bytes >= 2 * STRIP_BYTES && a->length <= MOST_STRIP_ROWS &&
                    a->length >= 64 && 2 * a->count >= a->length;
  p->cuts_columns = p->is_compacted || (has_columns && p->updates);
  p->task_outer = lz_ceil_div(TASK_BYTES, (copied_rows + a->count) * row_bytes);
  if (p->is_compacted) {
    p->part_size = STRIP_BYTES / a->bytes;
  } else if (p->cuts_columns) {
    p->part_size = lz_round_up(lz_ceil_div(a->inner, wanted), LZ_CACHE_LINE / a->bytes);
  } else {
    p->part_size =
        !p->updates ? lz_ceil_div(TASK_BYTES, row_bytes) : lz_ceil_div(a->length, moves_rows(a) ? wanted : 1);
  }
  p->parts = lz_ceil_div(length_to_cut(p), p->part_size);
  const int64_t scratch_floats = p->is_compacted ? a->length * STRIP_BYTES / (int64_t)sizeof(float) : 0;
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(a->outer, p->task_outer) * p->parts, cycles, scratch_floats,
                                     along_task, p});
}

bool lz_along_gather(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices,
                     void *out) {
  return run_plan(cpu, &(plan){cpu->simd, *along, x, indices, NULL, out});
}

bool lz_along_scatter(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices,
                      const void *updates, void *out) {
  return run_plan(cpu, &(plan){cpu->simd, *along, x, indices, updates, out});
}

// ---- The check ----

enum { TASK_INDICES = 1 << 14 };

typedef struct {
  const lz_simd *simd;
  lz_range_args all;
  atomic_bool any;
} check;

static void check_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  check *c = context;
  lz_range_args part = c->all;
  part.count = lz_min64(TASK_INDICES, part.count - task * TASK_INDICES);
  part.indices = (const char *)part.indices + task * TASK_INDICES * part.bytes;
  if (c->simd->any_outside(&part)) atomic_store(&c->any, true);
}

bool lz_indices_check(const lz_cpu *cpu, const lz_index_range *range, const void *indices, bool *out_any) {
  check c = {cpu->simd, {range->count, range->bytes, range->size, indices}};
  const double cycles = (double)(range->count * range->bytes) / 16;
  const bool done =
      lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(range->count, TASK_INDICES), cycles, 0, check_task, &c});
  *out_any = atomic_load(&c.any);
  return done;
}
