// What the kernels' tests share: every vector width, a real thread pool, random arrays and float64
// references.
#ifndef LZ_TESTS_KERNELS_SUPPORT_H_
#define LZ_TESTS_KERNELS_SUPPORT_H_

#include "backends/cpu/kernels/sweep.h"
#include "check.h"

// Runs `test` for seeds [0, count) on every width that this machine can run or imitate, with 1 to 4 threads.
// Arrays made by the functions below are freed after each run.
void for_each_cpu(const char *name, int count, void (*test)(const lz_cpu *cpu));

int64_t random_int(int64_t low, int64_t high);  // Both ends included.
bool one_in(int64_t count);
// Exactly sized, so that ASan sees any overrun.
void *test_alloc(int64_t count, size_t item_bytes);
float *random_floats(int64_t count);  // In [-1, 1).
float *stale_floats(int64_t count);   // A value that no result is near.
// Of every magnitude, with most where the functions change their method.
float *awkward_floats(int64_t count);
// For numbers below 16.
void make_subnormal(float *values, int64_t count);
// Plants a NaN or an infinity or two.
void spoil(float *values, int64_t count);
// A copy as BF16, F16 or I8. `values` is left with the numbers that it holds.
void *narrow_weights(lz_element element, float *values, int64_t count);
lz_epilogue random_epilogue(int64_t channels, int64_t count);
lz_sweep_axis random_sweep_axis(int64_t max_size);

// An exact result, and the sum of the magnitudes of its terms, to which its rounding error is proportional.
typedef struct {
  double value, magnitude;
} exact;

static inline void exact_add(exact *sum, double term) {
  sum->value += term;
  sum->magnitude += term < 0 ? -term : term;
}

exact *exact_zeros(int64_t count);
void exact_finish(exact *result, const lz_epilogue *epilogue, int64_t channel, int64_t offset);

// Each must be within `roundings` times 2^-24 of its magnitude, or be the same NaN or infinity.
void check_near(const char *what, const float *actual, const exact *expected, int64_t count,
                double roundings);

#endif  // LZ_TESTS_KERNELS_SUPPORT_H_
