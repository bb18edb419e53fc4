// The process's ways to trade precision for speed. Thread-safe.
#ifndef LZ_BASE_PRECISION_H_
#define LZ_BASE_PRECISION_H_

#include "base/dtype.h"

// Reads XLA_USE_BF16 and XLA_DOWNCAST_BF16. Call before any tensor exists.
LZ_MUST_USE lz_status lz_precision_read_environment(void);
// Whether one of them is on.
bool lz_narrows_floats(void);

// What a tensor of `dtype` is kept as on the device: itself, unless one of those variables narrows it. A
// tensor with no dimensions is never narrowed: that would save nothing, and stop an optimizer's count of its
// steps at 256.
lz_dtype lz_stored_dtype(lz_dtype dtype, int rank);

// What an accelerator may do for speed.
typedef struct lz_numerics {
  lz_precision matmuls, convolutions;  // In float32.
  bool is_deterministic;
  bool flushes_denormals;  // As the thread did that recorded the step. XLA decides for itself.
} lz_numerics;

#define LZ_LOOSEST_NUMERICS ((lz_numerics){LZ_PRECISION_MEDIUM, LZ_PRECISION_MEDIUM})
#define LZ_FULL_PRECISION ((lz_numerics){LZ_PRECISION_HIGHEST, LZ_PRECISION_HIGHEST})

// Makes `numerics` at least as strict as the process's settings.
void lz_numerics_tighten(lz_numerics *numerics);

static inline uint64_t lz_numerics_code(lz_numerics numerics) {
  return numerics.matmuls | numerics.convolutions << 2 | (unsigned)numerics.is_deterministic << 4 |
         (unsigned)numerics.flushes_denormals << 5;
}

// The calling thread's floating-point mode, which torch.set_flush_denormal changes. Setting returns the one
// that it replaces.
bool lz_thread_flushes_denormals(void);
bool lz_thread_flush_denormals(bool flushes);

// Converts between bfloat16, float32 and float64 on the host.
void lz_convert_floats(lz_dtype from, const void *source, int64_t count, lz_dtype to, void *out_target);

#endif  // LZ_BASE_PRECISION_H_
