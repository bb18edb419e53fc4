// Where the elements of a matrix lie.
#include "backends/cpu/kernels/gemm_methods.h"

void lz_nest_offsets(const lz_nest *axis, int64_t first, int64_t count, int64_t *out_offsets) {
  if (count == 0) return;
  const int64_t *size = axis->size, *stride = axis->stride;
  int64_t inner = first, middle = 0, outer = 0;
  if (first >= size[2]) {  // Dividing would be much of a small GEMM's time.
    inner = first % size[2];
    middle = first / size[2] % size[1];
    outer = first / size[2] / size[1];
  }
  while (count > 0) {
    const int64_t run = lz_min64(count, size[2] - inner), step = stride[2];
    int64_t offset = outer * stride[0] + middle * stride[1] + inner * step;
    for (int64_t i = 0; i < run; i++, offset += step) *out_offsets++ = offset;
    count -= run;
    inner = 0;
    if (++middle == size[1]) {
      middle = 0;
      outer++;
    }
  }
}

int64_t lz_nest_offset(const lz_nest *axis, int64_t position) {
  if (position < axis->size[2]) return position * axis->stride[2];
  int64_t offset = 0;
  lz_nest_offsets(axis, position, 1, &offset);
  return offset;
}

// Merges dimensions that continue one another, and moves what is left inward.
static lz_nest merged(const lz_nest *axis) {
  lz_nest result = lz_nest_of(1, 1);
  for (int from = LZ_NEST_RANK - 1, to = from; from >= 0; from--) {
    if (axis->size[from] == 1) continue;
    if (result.size[to] != 1 && axis->stride[from] != result.size[to] * result.stride[to]) to--;
    if (result.size[to] == 1) result.stride[to] = axis->stride[from];
    result.size[to] *= axis->size[from];
  }
  return result;
}

lz_matrix_layout lz_layout_merged(const lz_matrix_layout *layout) {
  return (lz_matrix_layout){merged(&layout->batch), merged(&layout->rows), merged(&layout->cols)};
}

lz_runs lz_layout_runs(const void *matrix, int64_t bytes, const lz_matrix_layout *layout, lz_positions rows,
                       lz_positions cols) {
  const bool by_rows = lz_nest_is_contiguous(&layout->cols);
  const lz_nest *across = by_rows ? &layout->rows : &layout->cols;
  if (!lz_nest_is_even(across) || !(by_rows || lz_nest_is_contiguous(&layout->rows))) return (lz_runs){0};
  const int64_t offset = rows.first * layout->rows.stride[2] + cols.first * layout->cols.stride[2];
  return (lz_runs){(const char *)matrix + offset * bytes, (by_rows ? cols : rows).count * bytes,
                   across->stride[2] * bytes, (by_rows ? rows : cols).count};
}
