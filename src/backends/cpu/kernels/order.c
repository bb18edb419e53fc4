// An *entry* is an element's rank in its high half and its position in the low, so that entries compare as
// whole numbers and no two are equal.
#include "backends/cpu/kernels/order.h"

#include <math.h>
#include <string.h>

enum { MOST_INSERTED = 64, SKIPPED_RUN = 64, DIGITS = 256, TASK_ELEMENTS = 8192 };

typedef struct {
  lz_ordering shape;
  int64_t task_rows;
  const float *x;
  int32_t *positions;
} plan;

static uint64_t entry_of(const lz_ordering *o, const float *row, int64_t position) {
  const float value = row[position] == 0 ? 0 : row[position];
  uint32_t rank;
  memcpy(&rank, &value, sizeof rank);
  rank ^= -(rank >> 31) | 1U << 31;
  if (o->descending) rank = ~rank;
  if (isnan(value)) rank = o->nan_first ? 0 : UINT32_MAX;
  return (uint64_t)rank << 32 | (uint64_t)position;
}

// Written so that compilers vectorize it.
static bool all_fail(const float *run, float sign, float limit) {
  int failures = 0;
  for (int i = 0; i < SKIPPED_RUN; i++) failures += sign * run[i] >= limit;
  return failures == SKIPPED_RUN;
}

// Once the list is full, most elements fail one comparison with its last.
static const uint64_t *insert_first(const lz_ordering *o, const float *row, uint64_t *entries) {
  const float sign = o->descending ? -1 : 1;
  float limit = NAN;
  for (int64_t i = 0; i < o->cols; i++) {
    while (i % SKIPPED_RUN == 0 && i + SKIPPED_RUN < o->cols && all_fail(row + i, sign, limit))
      i += SKIPPED_RUN;
    if (sign * row[i] >= limit) continue;
    const uint64_t entry = entry_of(o, row, i);
    int64_t at = lz_min64(i, o->count);
    for (; at > 0 && entries[at - 1] > entry; at--) entries[at] = entries[at - 1];
    entries[at] = entry;
    if (i + 1 >= o->count) limit = sign * row[(uint32_t)entries[o->count - 1]];
  }
  return entries;
}

// By one byte of the rank after another, from the lowest.
static const uint64_t *sort_all(const lz_ordering *o, const float *row, uint64_t *entries) {
  int32_t starts[4][DIGITS] = {0};
  uint64_t *spare = entries + o->cols;
  for (int64_t i = 0; i < o->cols; i++) {
    entries[i] = entry_of(o, row, i);
    for (int byte = 0; byte < 4; byte++) starts[byte][entries[i] >> (32 + 8 * byte) & (DIGITS - 1)]++;
  }
  for (int byte = 0; byte < 4; byte++) {
    for (int32_t digit = 0, total = 0; digit < DIGITS; digit++) {
      total += starts[byte][digit];
      starts[byte][digit] = total - starts[byte][digit];
    }
    for (int64_t i = 0; i < o->cols; i++)
      spare[starts[byte][entries[i] >> (32 + 8 * byte) & (DIGITS - 1)]++] = entries[i];
    uint64_t *sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

static void order_task(void *context, int64_t task, float *scratch) {
  const plan *p = context;
  const lz_ordering o = p->shape;
  for (int64_t row = task * p->task_rows; row < lz_min64((task + 1) * p->task_rows, o.rows); row++) {
    const uint64_t *entries =
        (o.count <= MOST_INSERTED ? insert_first : sort_all)(&o, p->x + row * o.cols, (uint64_t *)scratch);
    for (int64_t i = 0; i < o.count; i++) p->positions[row * o.count + i] = (int32_t)(uint32_t)entries[i];
  }
}

bool lz_rows_order(const lz_cpu *cpu, const lz_ordering *ordering, const float *x, int32_t *out_positions) {
  const lz_ordering *o = ordering;
  plan p = {*o, lz_ceil_div(TASK_ELEMENTS, o->cols), x, out_positions};
  const int64_t entries = o->count <= MOST_INSERTED ? o->count + 1 : 2 * o->cols;
  const double cycles = (double)o->rows * (2.0 * (double)o->cols + 30.0 * (double)o->count);
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(o->rows, p.task_rows), cycles, 2 * entries, order_task, &p});
}
