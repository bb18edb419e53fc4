#include "backends/cpu/kernels/sweep.h"

#include <string.h>

static int64_t reach_size(const lz_sweep_axis *axis, bool backward) {
  return (backward ? axis->in : axis->out) * (1 + 2 * axis->taps);
}

static lz_reach fill_reach(const lz_sweep_axis *axis, bool backward, int32_t *memory) {
  const int64_t results = backward ? axis->in : axis->out;
  const lz_reach reach = {axis->taps, memory, memory + results, memory + results * (1 + axis->taps)};
  memset(memory, 0, (size_t)results * sizeof *memory);
  for (int64_t tap = 0; tap < axis->taps; tap++) {
    for (int64_t out = 0; out < axis->out; out++) {
      const int64_t in = out * axis->stride - axis->padding + tap * axis->dilation;
      if (in < 0 || in >= axis->in) continue;
      const int64_t result = backward ? in : out, slot = result * reach.stride + reach.count[result]++;
      reach.position[slot] = (int32_t)(backward ? out : in);
      reach.tap[slot] = (int32_t)tap;
    }
  }
  return reach;
}

float *lz_sweep_reach(const lz_sweep *sweep, bool backward, lz_reach *out_down, lz_reach *out_across) {
  const int64_t down_size = reach_size(&sweep->down, backward);
  float *memory = lz_scratch_acquire(down_size + reach_size(&sweep->across, backward));
  if (!memory) return NULL;
  *out_down = fill_reach(&sweep->down, backward, (int32_t *)memory);
  *out_across = fill_reach(&sweep->across, backward, (int32_t *)memory + down_size);
  return memory;
}
