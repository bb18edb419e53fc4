// The geometry of a window that slides over channels-last images: [batch, height, width, channels].
#ifndef LZ_BACKENDS_CPU_KERNELS_SWEEP_H_
#define LZ_BACKENDS_CPU_KERNELS_SWEEP_H_

#include "backends/cpu/kernels/cpu.h"

// Tap t of output position o lies on input position o * stride - padding + t * dilation. Positions outside
// the input are padding, so `out` alone says how much of that follows it.
typedef struct {
  int64_t in, out, taps, stride, padding, dilation;
} lz_sweep_axis;

typedef struct {
  int64_t batch;
  lz_sweep_axis down, across;
} lz_sweep;

static inline int64_t lz_sweep_taps(const lz_sweep *w) { return w->down.taps * w->across.taps; }
static inline int64_t lz_sweep_in_pixels(const lz_sweep *w) { return w->down.in * w->across.in; }
static inline int64_t lz_sweep_out_pixels(const lz_sweep *w) { return w->down.out * w->across.out; }

// Lists, in the order of the taps, the input positions under each output position; or, if `backward`, the
// output positions over each input position. Returns the memory behind the lists, for lz_scratch_release, or
// NULL.
float *lz_sweep_reach(const lz_sweep *sweep, bool backward, lz_reach *out_down, lz_reach *out_across);

#endif  // LZ_BACKENDS_CPU_KERNELS_SWEEP_H_
