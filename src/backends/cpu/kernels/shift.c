// The work is cut into *lines*, along the last dimension that shifts. Each of a line's places is a *cell*:
// all the elements of the dimensions after it.
#include "backends/cpu/kernels/shift.h"

#include <string.h>

enum { TASK_BYTES = 1 << 16, LARGE_CELL = 1 << 12 };

typedef struct {
  lz_shift_edge edge;
  int rank;  // Of the dimensions before the line's.
  const lz_shift_axis *axes;
  lz_shift_axis line;
  int64_t cell_bytes;
  bool is_gradient;  // Then the lines that are written are the operand's.
  int64_t lines, task_lines, pieces, piece_cells;
  const char *from;
  char *to;
} plan;

static int64_t written_length(const plan *p, const lz_shift_axis *axis) {
  return p->is_gradient ? axis->length : axis->result_length;
}

static inline int64_t source_of(lz_shift_edge edge, const lz_shift_axis *axis, int64_t place) {
  const int64_t at = place + axis->start, last = axis->length - 1;
  if (at >= 0 && at <= last) return at;
  if (edge == LZ_SHIFT_WRAP) return at < 0 ? at + axis->length : at - axis->length;
  if (edge == LZ_SHIFT_REFLECT) return at < 0 ? -at : 2 * last - at;
  return at < 0 ? 0 : last;
}

// ---- Forward ----

// The cells from `first` to `end` of a line. Those from `inside` to `beyond` need no edge.
typedef struct {
  int64_t first, inside, beyond, end;
} piece;

#define SPECIALIZED static inline __attribute__((always_inline))

SPECIALIZED void copy_beyond(const plan *p, int64_t bytes, const char *from, int64_t first, int64_t end,
                             char *to) {
  if (first == end) return;
  from += source_of(p->edge, &p->line, first) * bytes;
  if (p->edge == LZ_SHIFT_WRAP) {
    memcpy(to + first * bytes, from, (size_t)((end - first) * bytes));
    return;
  }
  const int64_t step = p->edge == LZ_SHIFT_REFLECT ? -bytes : 0;
#pragma GCC unroll 1
  for (int64_t i = 0; i < end - first; i++) memcpy(to + (first + i) * bytes, from + i * step, (size_t)bytes);
}

// `count` lines that follow each other on both sides.
SPECIALIZED void copy_sized(const plan *p, int64_t bytes, piece cells, int64_t count, const char *from,
                            char *to) {
  const size_t inside_bytes = (size_t)((cells.beyond - cells.inside) * bytes);
  for (; count > 0; count--, from += p->line.length * bytes, to += p->line.result_length * bytes) {
    copy_beyond(p, bytes, from, cells.first, cells.inside, to);
    if (inside_bytes)
      memcpy(to + cells.inside * bytes, from + (cells.inside + p->line.start) * bytes, inside_bytes);
    copy_beyond(p, bytes, from, cells.beyond, cells.end, to);
  }
}

// Copies the line at `places`, and up to `most` in all while they follow it. Returns how many.
static int64_t copy_lines(const plan *given, const int64_t *places, piece cells, int64_t most, char *to) {
  const plan p = *given;  // A copy cannot alias the stores.
  int64_t source = 0, count = 1;
  for (int dim = 0; dim < p.rank; dim++) {
    const lz_shift_axis *axis = &p.axes[dim];
    const int64_t at = source_of(p.edge, axis, places[dim]);
    source = source * axis->length + at;
    const bool goes_on = p.edge == LZ_SHIFT_WRAP || at == places[dim] + axis->start;
    count = goes_on ? lz_min64(most, lz_min64(axis->length - at, axis->result_length - places[dim])) : 1;
  }
  const char *from = p.from + source * p.line.length * p.cell_bytes;
  switch (p.cell_bytes) {
    case 2: copy_sized(&p, 2, cells, count, from, to); break;
    case 4: copy_sized(&p, 4, cells, count, from, to); break;
    default: copy_sized(&p, p.cell_bytes, cells, count, from, to);
  }
  return count;
}

// ---- Backward ----

static inline void add_floats(float *restrict to, const float *restrict from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] += from[i];
}

// Adds one line of the gradient to those of `cells` that it came from.
static void fold_line(const plan *p, piece cells, const float *from, float *to) {
  const lz_shift_axis *line = &p->line;
  const int64_t floats = p->cell_bytes / (int64_t)sizeof(float);
  if (cells.inside < cells.beyond)
    add_floats(to + cells.inside * floats, from + (cells.inside - line->start) * floats,
               (cells.beyond - cells.inside) * floats);
  const int64_t edges[2][2] = {{0, lz_min64(-line->start, line->result_length)},
                               {lz_max64(line->length - line->start, 0), line->result_length}};
  for (int side = 0; side < 2; side++) {
    for (int64_t i = edges[side][0]; i < edges[side][1]; i++) {
      const int64_t cell = source_of(p->edge, line, i);
      if (cell < cells.first || cell >= cells.end) continue;
      if (floats == 1) {
        to[cell] += from[i];
      } else {
        add_floats(to + cell * floats, from + i * floats, floats);
      }
    }
  }
}

// The first place of the result, from `place` on, that reads `source`; or one past the end or further.
static int64_t next_reader(lz_shift_edge edge, const lz_shift_axis *axis, int64_t source, int64_t place) {
  const int64_t at = place + axis->start, last = axis->length - 1;
  int64_t found = axis->result_length + axis->start;
  if (edge == LZ_SHIFT_REFLECT) {
    found = at <= -source             ? -source
            : at <= source            ? source
            : at <= 2 * last - source ? 2 * last - source
                                      : found;
  } else if (at <= source || source == last) {
    found = source == 0 ? at : lz_max64(at, source);
  }
  return found - axis->start;
}

// Folds every line that reads the one at `places`. `line` counts along the dimensions before `dim`.
static void fold_lines(const plan *p, const int64_t *places, int dim, int64_t line, piece cells, float *to) {
  if (dim == p->rank) {
    fold_line(p, cells, (const float *)(p->from + line * p->line.result_length * p->cell_bytes), to);
    return;
  }
  const lz_shift_axis *axis = &p->axes[dim];
  for (int64_t i = 0; (i = next_reader(p->edge, axis, places[dim], i)) < axis->result_length; i++)
    fold_lines(p, places, dim + 1, line * axis->result_length + i, cells, to);
}

// ---- Both ----

static piece piece_at(const plan *p, int64_t number) {
  const int64_t first = number * p->piece_cells,
                end = lz_min64(first + p->piece_cells, written_length(p, &p->line));
  const int64_t low = p->is_gradient ? p->line.start : -p->line.start;
  const int64_t high = low + (p->is_gradient ? p->line.result_length : p->line.length);
  return (piece){first, lz_min64(lz_max64(low, first), end), lz_min64(lz_max64(high, first), end), end};
}

static void shift_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan p = *(const plan *)context;  // A copy cannot alias the stores.
  const int64_t first = task / p.pieces * p.task_lines, end = lz_min64(first + p.task_lines, p.lines);
  const piece cells = piece_at(&p, task % p.pieces);
  int64_t places[LZ_SHIFT_RANK] = {0}, rest = first;
  for (int dim = p.rank - 1; dim >= 0; dim--) {
    places[dim] = rest % written_length(&p, &p.axes[dim]);
    rest /= written_length(&p, &p.axes[dim]);
  }
  for (int64_t line = first; line < end; line++) {
    char *to = p.to + line * written_length(&p, &p.line) * p.cell_bytes;
    if (p.is_gradient) {
      memset(to + cells.first * p.cell_bytes, 0, (size_t)((cells.end - cells.first) * p.cell_bytes));
      fold_lines(context, places, 0, 0, cells, (float *)to);
    } else {
      const int64_t more = copy_lines(context, places, cells, end - line, to) - 1;
      line += more;
      if (more) places[p.rank - 1] += more;
    }
    for (int dim = p.rank - 1; dim >= 0 && ++places[dim] == written_length(&p, &p.axes[dim]); dim--)
      places[dim] = 0;
  }
}

static bool run(const lz_cpu *cpu, const lz_shifting *s, plan p) {
  p.edge = (lz_shift_edge)s->edge;
  p.axes = s->axes;
  p.rank = (int)s->rank - 1;
  p.cell_bytes = s->bytes;
  const lz_shift_axis *last = &s->axes[p.rank];
  if (p.rank > 0 && last->start == 0 && last->length == last->result_length &&
      last->length * s->bytes < LARGE_CELL) {
    p.cell_bytes *= last->length;
    p.rank--;
  }
  p.line = s->axes[p.rank];
  p.lines = 1;
  for (int dim = 0; dim < p.rank; dim++) p.lines *= written_length(&p, &s->axes[dim]);
  const int64_t cells = written_length(&p, &p.line), line_bytes = cells * p.cell_bytes;
  p.task_lines = lz_ceil_div(TASK_BYTES, line_bytes);
  p.piece_cells = lz_even_block(cells, TASK_BYTES / p.cell_bytes, 1);
  p.pieces = lz_ceil_div(cells, p.piece_cells);
  const double cycles = (double)p.lines * ((double)line_bytes / 8 + 30);
  return lz_cpu_run(cpu,
                    &(lz_tasks){lz_ceil_div(p.lines, p.task_lines) * p.pieces, cycles, 0, shift_task, &p});
}

bool lz_shifting_run(const lz_cpu *cpu, const lz_shifting *shifting, const void *x, void *out) {
  return run(cpu, shifting, (plan){.from = x, .to = out});
}

bool lz_shifting_gradient(const lz_cpu *cpu, const lz_shifting *shifting, const float *dy, float *out_dx) {
  return run(cpu, shifting, (plan){.is_gradient = true, .from = (const char *)dy, .to = (char *)out_dx});
}
