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

static inline void copy_cell(char *to, const char *from, int64_t bytes) {
  switch (bytes) {
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    default: memcpy(to, from, (size_t)bytes);
  }
}

static inline void copy_beyond(const plan *p, const char *from, int64_t first, int64_t end, char *to) {
  const int64_t bytes = p->cell_bytes;
  if (p->edge == LZ_SHIFT_WRAP && first < end) {
    memcpy(to + first * bytes, from + source_of(p->edge, &p->line, first) * bytes,
           (size_t)((end - first) * bytes));
    return;
  }
  for (int64_t i = first; i < end; i++)
    copy_cell(to + i * bytes, from + source_of(p->edge, &p->line, i) * bytes, bytes);
}

// The cells from `first` to `end` of a line. Those from `inside` to `beyond` need no edge.
typedef struct {
  int64_t first, inside, beyond, end;
} piece;

static inline void copy_line(const plan *p, piece cells, const char *from, char *to) {
  const int64_t bytes = p->cell_bytes;
  copy_beyond(p, from, cells.first, cells.inside, to);
  if (cells.inside < cells.beyond) {
    memcpy(to + cells.inside * bytes, from + (cells.inside + p->line.start) * bytes,
           (size_t)((cells.beyond - cells.inside) * bytes));
  }
  copy_beyond(p, from, cells.beyond, cells.end, to);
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
      int64_t source = 0;
      for (int dim = 0; dim < p.rank; dim++)
        source = source * p.axes[dim].length + source_of(p.edge, &p.axes[dim], places[dim]);
      copy_line(&p, cells, p.from + source * p.line.length * p.cell_bytes, to);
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
