#include "backends/cpu/kernels/along.h"

#include <stdatomic.h>
#include <string.h>

#define SPECIALIZED static inline __attribute__((always_inline))

enum { TASK_BYTES = 1 << 16, LONG_ROW = 8 };

typedef struct {
  const lz_simd *simd;
  lz_along shape;
  const char *x, *indices, *updates;
  char *out;
  int64_t task_size;  // For a gather: elements of the result. For a scatter: matrices,
  int64_t parts,
      part_size;  // each of which is cut into parts: of rows if they move whole, or else of columns.
} plan;

SPECIALIZED int64_t index_at(const char *indices, int64_t at, int64_t bytes) {
  return bytes == 4 ? ((const int32_t *)indices)[at] : ((const int64_t *)indices)[at];
}

static bool moves_rows(const lz_along *a) { return a->inner_stride == 0 && a->inner >= LONG_ROW; }

// Element n of a run has the index at n * index_step, and lies at index * inner + n * place_step of its
// matrix.
typedef struct {
  int64_t count, index_step, place_step;
  const char *indices;
} run;

// Goes along the innermost dimension that there is, from (i, j, k) on.
static run run_at(const plan *p, int64_t i, int64_t j, int64_t k, int64_t count) {
  const lz_along *a = &p->shape;
  const int64_t at = a->index_offset + i * a->outer_stride + j * a->count_stride + k * a->inner_stride;
  return (run){count, a->inner > 1 ? a->inner_stride : a->count_stride, a->inner > 1,
               p->indices + at * a->index_bytes};
}

// ---- Gather ----

SPECIALIZED int64_t clamped(int64_t index, int64_t length) {
  return __builtin_expect((uint64_t)index < (uint64_t)length, 1) ? index : index < 0 ? 0 : length - 1;
}

SPECIALIZED void gather_sized(const lz_along *a, run r, const char *x, char *out, int64_t bytes,
                              int64_t index_bytes) {
  const int64_t length = a->length, inner = a->inner;
  if (inner == 1 && r.index_step == 1) {
#pragma GCC unroll 4
    for (int64_t n = 0; n < r.count; n++)
      memcpy(out + n * bytes, x + clamped(index_at(r.indices, n, index_bytes), length) * bytes,
             (size_t)bytes);
    return;
  }
  for (int64_t n = 0; n < r.count; n++) {
    const int64_t row = clamped(index_at(r.indices, n * r.index_step, index_bytes), length);
    memcpy(out + n * bytes, x + (row * inner + n * r.place_step) * bytes, (size_t)bytes);
  }
}

static void gather_run(const lz_along *a, run r, const char *x, char *out) {
#define GATHER(bytes) \
  (a->index_bytes == 4 ? gather_sized(a, r, x, out, bytes, 4) : gather_sized(a, r, x, out, bytes, 8))
  switch (a->bytes) {
    case 1: GATHER(1); break;
    case 2: GATHER(2); break;
    case 4: GATHER(4); break;
    default: GATHER(8);
  }
#undef GATHER
}

// For a short row a call of memcpy costs more than the copy.
SPECIALIZED void copy_row(char *to, const char *from, int64_t bytes) {
  enum { STEP = 32 };
  if (bytes < STEP || bytes > 4 * STEP) {
    memcpy(to, from, (size_t)bytes);
    return;
  }
  for (int64_t at = 0; at < bytes - STEP; at += STEP) memcpy(to + at, from + at, STEP);
  memcpy(to + bytes - STEP, from + bytes - STEP, STEP);
}

static void gather_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_along a = p->shape;  // A copy cannot alias the stores.
  const int64_t first = task * p->task_size,
                end = lz_min64(first + p->task_size, a.outer * a.count * a.inner);
  int64_t i = first / a.inner / a.count, j = first / a.inner % a.count, k = first % a.inner;
  for (int64_t at = first; at < end;) {
    const run r = run_at(p, i, j, k, lz_min64(end - at, a.inner > 1 ? a.inner - k : a.count - j));
    const char *x = p->x + (i * a.length * a.inner + k) * a.bytes;
    if (moves_rows(&a)) {
      const int64_t row = clamped(index_at(r.indices, 0, a.index_bytes), a.length);
      copy_row(p->out + at * a.bytes, x + row * a.inner * a.bytes, r.count * a.bytes);
    } else {
      gather_run(&p->shape, r, x, p->out + at * a.bytes);
    }
    at += r.count;
    k = 0;
    if (a.inner > 1 && ++j < a.count) continue;
    j = 0;
    i++;
  }
}

static double element_cycles(const lz_along *a) { return moves_rows(a) ? (double)a->bytes / 8 : 2; }

bool lz_along_gather(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices,
                     void *out) {
  const int64_t count = along->outer * along->count * along->inner;
  plan p = {cpu->simd, *along, x, indices, .out = out, .task_size = TASK_BYTES / along->bytes};
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(count, p.task_size), (double)count * element_cycles(along),
                                     0, gather_task, &p});
}

// ---- Scatter ----

#define SCATTER_INDEXED(T, assign, index_bytes) \
  for (int64_t n = 0; n < r.count; n++) { \
    const int64_t row = index_at(r.indices, n * r.index_step, index_bytes); \
    if ((uint64_t)row < length) ((T *)out)[row * inner + n * r.place_step] assign((const T *)updates)[n]; \
  }
#define DEFINE_SCATTER(name, T, assign) \
  static void name(const lz_along *a, run r, const char *updates, char *out) { \
    const uint64_t length = (uint64_t)a->length; \
    const int64_t inner = a->inner; \
    if (a->index_bytes == 4) { \
      SCATTER_INDEXED(T, assign, 4) \
    } else { \
      SCATTER_INDEXED(T, assign, 8) \
    } \
  }
DEFINE_SCATTER(replace_1, uint8_t, =)
DEFINE_SCATTER(replace_2, uint16_t, =)
DEFINE_SCATTER(replace_4, uint32_t, =)
DEFINE_SCATTER(replace_8, uint64_t, =)
DEFINE_SCATTER(add_integers_4, uint32_t, +=)
DEFINE_SCATTER(add_integers_8, uint64_t, +=)
DEFINE_SCATTER(add_floats_4, float, +=)
DEFINE_SCATTER(add_floats_8, double, +=)

static void scatter_run(const lz_along *a, run r, const char *updates, char *out) {
  static void (*const loops[][4])(const lz_along *, run, const char *, char *) = {
      [LZ_ALONG_REPLACE] = {replace_1, replace_2, replace_4, replace_8},
      [LZ_ALONG_ADD_INTEGERS] = {[2] = add_integers_4, add_integers_8},
      [LZ_ALONG_ADD_FLOATS] = {[2] = add_floats_4, add_floats_8}};
  loops[a->combiner][__builtin_ctzll((uint64_t)a->bytes)](a, r, updates, out);
}

// Goes through all the indices of matrix `i`, and updates its rows from `first` to `end`.
static void scatter_rows(const plan *p, int64_t i, int64_t first, int64_t end, const char *updates,
                         char *out) {
  enum { BATCH = 256 };
  const lz_along *a = &p->shape;
  const char *indices = run_at(p, i, 0, 0, 0).indices;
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
          &(lz_add_rows_args){count, a->inner, sources, targets, (const float *)updates, (float *)out});
      continue;
    }
    for (int64_t n = 0; n < count; n++)
      scatter_run(a, run_at(p, i, sources[n], 0, a->inner), updates + sources[n] * a->inner * a->bytes, out);
  }
}

static void copy_operand(const plan *p, int64_t first, int64_t count) {
  const int64_t bytes = p->shape.bytes;
  if (p->out != p->x) memcpy(p->out + first * bytes, p->x + first * bytes, (size_t)(count * bytes));
}

static void scatter_part(const plan *p, int64_t i, int64_t first) {
  const lz_along *a = &p->shape;
  const int64_t matrix = i * a->length * a->inner, row_bytes = a->inner * a->bytes;
  const char *updates = p->updates + i * a->count * row_bytes;
  char *out = p->out + matrix * a->bytes;
  if (moves_rows(a)) {
    const int64_t end = lz_min64(first + p->part_size, a->length);
    copy_operand(p, matrix + first * a->inner, (end - first) * a->inner);
    scatter_rows(p, i, first, end, updates, out);
    return;
  }
  const int64_t cols = lz_min64(p->part_size, a->inner - first), at = first * a->bytes;
  if (cols == a->inner) copy_operand(p, matrix, a->length * cols);
  for (int64_t row = 0; cols < a->inner && p->out != p->x && row < a->length; row++)
    copy_operand(p, matrix + row * a->inner + first, cols);
  if (a->inner == 1) scatter_run(a, run_at(p, i, 0, 0, a->count), updates, out);
  for (int64_t j = 0; a->inner > 1 && j < a->count; j++)
    scatter_run(a, run_at(p, i, j, first, cols), updates + j * row_bytes + at, out + at);
}

static void scatter_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t first = task / p->parts * p->task_size;
  for (int64_t i = first; i < lz_min64(first + p->task_size, p->shape.outer); i++)
    scatter_part(p, i, task % p->parts * p->part_size);
}

bool lz_along_scatter(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices,
                      const void *updates, void *out) {
  const lz_along *a = along;
  const double copying = out == x ? 0 : (double)(a->length * a->bytes) / 8;
  const double cycles = (double)(a->outer * a->inner) * (copying + 2 * (double)a->count * element_cycles(a));
  const int64_t wanted = lz_ceil_div(lz_cpu_threads_for(cpu, cycles), a->outer);
  const int64_t whole = moves_rows(a) ? a->length : a->inner,
                step = moves_rows(a) ? 1 : LZ_CACHE_LINE / a->bytes;
  plan p = {cpu->simd, *a, x, indices, updates, out};
  p.task_size = lz_ceil_div(TASK_BYTES, (a->length + a->count) * a->inner * a->bytes);
  p.part_size = lz_round_up(lz_ceil_div(whole, wanted), step);
  p.parts = lz_ceil_div(whole, p.part_size);
  return lz_cpu_run(cpu,
                    &(lz_tasks){lz_ceil_div(a->outer, p.task_size) * p.parts, cycles, 0, scatter_task, &p});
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
