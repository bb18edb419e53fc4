#include "backends/cpu/kernels/interleave.h"

#include "backends/cpu/reference/loops.h"

enum { TASK_FLOATS = 16384 };

typedef struct {
  lz_interleaving shape;
  const float *x;
  float *out;
  int64_t lines, task_lines, pieces, piece_length;
} plan;

// The strands do not overlap, which a compiler cannot know.
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define MOVE(strands) \
  if (s->unravels) { \
    INDEPENDENT for (int64_t i = 0; i < count; i++) for (int k = 0; k < (strands); k++) out[k * apart + i] = \
        x[i * (strands) + k]; \
  } else { \
    for (int64_t i = 0; i < count; i++) \
      for (int k = 0; k < (strands); k++) out[i * (strands) + k] = x[k * apart + i]; \
  }

LZ_VECTORIZED static void move_line(const lz_interleaving *s, int64_t count, const float *restrict x,
                                    float *restrict out) {
  const int64_t apart = s->strand_stride;
  switch (s->strands) {
    case 2: MOVE(2) break;
    case 3: MOVE(3) break;
    default: MOVE(LZ_MOST_STRANDS)
  }
}

static void interleave_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_interleaving *s = &p->shape;
  const int64_t first_line = task / p->pieces * p->task_lines, first = task % p->pieces * p->piece_length;
  int64_t places[LZ_WEAVE_RANK];
  for (int64_t dim = LZ_WEAVE_RANK - 1, rest = first_line; dim >= 0; rest /= s->size[dim--])
    places[dim] = rest % s->size[dim];
  for (int64_t line = first_line; line < lz_min64(first_line + p->task_lines, p->lines); line++) {
    int64_t loose = first;
    for (int dim = 0; dim < LZ_WEAVE_RANK; dim++) loose += places[dim] * s->stride[dim];
    const int64_t woven = (line * s->length + first) * s->strands;
    move_line(s, lz_min64(p->piece_length, s->length - first), p->x + (s->unravels ? woven : loose),
              p->out + (s->unravels ? loose : woven));
    for (int dim = LZ_WEAVE_RANK - 1; dim >= 0 && ++places[dim] == s->size[dim]; dim--) places[dim] = 0;
  }
}

bool lz_interleaving_run(const lz_cpu *cpu, const lz_interleaving *interleaving, const float *x, float *out) {
  const int64_t length = interleaving->length, line_floats = length * interleaving->strands;
  plan p = {*interleaving, x, out, 1, lz_ceil_div(TASK_FLOATS, line_floats)};
  for (int dim = 0; dim < LZ_WEAVE_RANK; dim++) p.lines *= interleaving->size[dim];
  p.piece_length = lz_even_block(length, TASK_FLOATS / LZ_MOST_STRANDS, LZ_MAX_LANES);
  p.pieces = lz_ceil_div(length, p.piece_length);
  const double cycles = (double)p.lines * (0.6 * (double)line_floats + 20);
  return lz_cpu_run(
      cpu, &(lz_tasks){lz_ceil_div(p.lines, p.task_lines) * p.pieces, cycles, 0, interleave_task, &p});
}
