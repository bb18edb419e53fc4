// What a kernel runs on: a vector width, a thread pool, and reusable scratch memory.
//
// Kernels take float32 arrays that do not overlap their outputs, and have no empty dimension. Each returns
// false if it could not get its scratch memory. Any number may run at once. How work is split depends on the
// shapes and on the `lz_cpu`, never on timing, so a call gives the same bits every time.
#ifndef LZ_BACKENDS_CPU_KERNELS_CPU_H_
#define LZ_BACKENDS_CPU_KERNELS_CPU_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backends/cpu/simd/simd.h"
#include "base/memory.h"

enum { LZ_CACHE_LINE = 64 };

typedef struct lz_errand {
  void (*run)(struct lz_errand *self);
} lz_errand;

typedef struct {
  const lz_simd *simd;
  int64_t threads;  // How many may work on one kernel, the caller among them.
  // Has the errand run `count` times, fewer than `threads`, on any thread: now, later or after the kernel has
  // returned.
  void (*share)(void *pool, lz_errand *errand, int64_t count);
  void *pool;
} lz_cpu;

typedef struct {
  int64_t tasks;
  double cycles;           // Roughly what all the tasks cost; a cheap job stays on the calling thread.
  int64_t scratch_floats;  // For each thread.
  void (*run)(void *context, int64_t task, float *scratch);
  void *context;
} lz_tasks;

// Runs every task, in any order, and returns when all are done. The caller takes tasks too, and waits only
// for those that another thread has begun, so a busy pool cannot hold it up.
bool lz_cpu_run(const lz_cpu *cpu, const lz_tasks *job);

// How many threads a job of that cost would get.
int64_t lz_cpu_threads_for(const lz_cpu *cpu, double cycles);

// Uninitialized memory on a cache line boundary, or NULL. Released blocks are kept for the next request, so
// a repeated step neither allocates nor faults. Release accepts NULL.
float *lz_scratch_acquire(int64_t floats);
void lz_scratch_release(float *scratch);
// Frees the blocks that are kept.
void lz_scratch_trim(void);
// Cuts scratch that was acquired for `parts` times `floats`, each rounded up to whole vectors, into parts as
// far apart as its block allows. Returns their distance.
int64_t lz_scratch_spread(float *scratch, int64_t parts, int64_t floats);

// For the body of a loop that waits for another thread.
static inline void lz_spin_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static inline int64_t lz_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t lz_round_up(int64_t a, int64_t step) { return lz_ceil_div(a, step) * step; }
static inline size_t lz_float_bytes(int64_t count) { return (size_t)count * sizeof(float); }

// The multiple of `step` that cuts `total` into the fewest blocks of about `limit` or less, as evenly as it
// can.
static inline int64_t lz_even_block(int64_t total, int64_t limit, int64_t step) {
  return total ? lz_round_up(lz_ceil_div(total, lz_ceil_div(total, limit)), step) : step;
}

static inline void lz_fill_multiples(int64_t *offsets, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; i++) offsets[i] = i * step;
}

#endif  // LZ_BACKENDS_CPU_KERNELS_CPU_H_
