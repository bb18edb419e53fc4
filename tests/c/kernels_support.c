#include "kernels_support.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/reference/half.h"

extern const lz_simd lz_simd_table_like_avx512, lz_simd_table_like_other;

static uint64_t state;
static char run_name[128];
static LZ_LIST(void *) allocations;

// A pool that runs its errands in every way that one may.
typedef enum { ON_A_THREAD, AT_ONCE, AFTERWARDS, TREATMENTS } treatment;

typedef struct {
  lz_errand *errand;
  treatment treatment;
  pthread_t thread;
} pool_task;

static LZ_LIST(pool_task *) pool_tasks;

static void *run_task(void *task) {
  ((pool_task *)task)->errand->run(((pool_task *)task)->errand);
  return NULL;
}

static void share(void *pool, lz_errand *errand, int64_t count) {
  (void)pool;
  for (int64_t i = 0; i < count; i++) {
    pool_task *task = test_alloc(1, sizeof *task);
    *task = (pool_task){errand, one_in(2) ? ON_A_THREAD : (treatment)random_int(0, TREATMENTS - 1)};
    LZ_PUSH(pool_tasks, task);
    if (task->treatment == ON_A_THREAD) CHECK(pthread_create(&task->thread, NULL, run_task, task) == 0);
    if (task->treatment == AT_ONCE) run_task(task);
  }
}

static void end_run(void) {
  for (int i = 0; i < pool_tasks.count; i++) {
    pool_task *task = pool_tasks.items[i];
    if (task->treatment == ON_A_THREAD) pthread_join(task->thread, NULL);
    if (task->treatment == AFTERWARDS) run_task(task);
  }
  for (int i = 0; i < allocations.count; i++) free(allocations.items[i]);
  pool_tasks.count = allocations.count = 0;
}

void for_each_cpu(const char *name, int count, void (*test)(const lz_cpu *cpu)) {
  const lz_simd *widths[8] = {&lz_simd_table_like_avx512, &lz_simd_table_like_other};
  for (int i = 0; lz_simd_supported(i); i++) widths[2 + i] = lz_simd_supported(i);
#ifdef __SANITIZE_THREAD__
  // It is slow, and the code that shares work among threads is the same for every width.
  widths[0] = lz_simd_supported(0);
  widths[1] = NULL;
#endif
  for (int width = 0; widths[width]; width++) {
    for (int seed = 0; seed < count; seed++) {
      const lz_cpu cpu = {widths[width], 1 + seed % 4, share, NULL};
      (void)snprintf(run_name, sizeof run_name, "%s, %s, seed %d", name, cpu.simd->name, seed);
      state = (uint64_t)width * count + seed;
      test(&cpu);
      end_run();
    }
  }
}

static uint32_t random_bits(void) {
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (uint32_t)(((state ^ (state >> 29)) * 0x9e3779b97f4a7c15U) >> 32);
}

int64_t random_int(int64_t low, int64_t high) { return low + random_bits() % (high - low + 1); }
bool one_in(int64_t count) { return random_int(1, count) == 1; }

void *test_alloc(int64_t count, size_t item_bytes) {
  void *memory = lz_alloc((size_t)count * item_bytes);
  LZ_PUSH(allocations, memory);
  return memory;
}

float *random_floats(int64_t count) {
  float *values = test_alloc(count, sizeof(float));
  for (int64_t i = 0; i < count; i++) values[i] = (float)(random_bits() >> 8) * 0x1p-23F - 1;
  return values;
}

float *stale_floats(int64_t count) {
  float *values = test_alloc(count, sizeof(float));
  for (int64_t i = 0; i < count; i++) values[i] = 1e30F;
  return values;
}

float *awkward_floats(int64_t count) {
  static const float specials[] = {0,      -0.0F, 1,      -1,     INFINITY, -INFINITY, NAN, 88.7F, 88.8F,
                                   -87.3F, -104,  1e-40F, 1e-38F, 1e-45F,   -1e-45F,   -88, -95,   -103};
  float *x = random_floats(count);
  for (int64_t i = 0; i < count; i++) {
    x[i] = ldexpf(x[i], (int)(one_in(4) ? random_int(-149, 127) : random_int(-3, 7)));
    if (one_in(20)) x[i] = specials[random_int(0, LZ_COUNT_OF(specials) - 1)];
  }
  return x;
}

void make_subnormal(float *values, int64_t count) {
  for (int64_t i = 0; i < count; i++) values[i] = ldexpf(values[i], -130);
}

void spoil(float *values, int64_t count) {
  const float specials[] = {NAN, INFINITY, -INFINITY};
  for (int64_t i = random_int(1, 2); i > 0; i--) {
    const int64_t at = random_int(0, count - 1);
    values[at] = specials[random_int(0, 2)];
  }
}

void *narrow_weights(lz_element element, float *values, int64_t count) {
  void *narrow = test_alloc(count, (size_t)lz_weight_bytes(element, false));
  for (int64_t i = 0; i < count; i++) {
    if (element == LZ_ELEMENT_I8) {
      values[i] = ((int8_t *)narrow)[i] = (int8_t)random_int(-128, 127);
    } else if (element == LZ_ELEMENT_BF16) {
      values[i] = lz_widen_BF16(((uint16_t *)narrow)[i] = lz_narrow_BF16(values[i]));
    } else {
      values[i] = lz_widen_F16(((uint16_t *)narrow)[i] = lz_narrow_F16(values[i]));
    }
  }
  return narrow;
}

lz_epilogue random_epilogue(int64_t channels, int64_t count) {
  lz_epilogue epilogue = {.relu = one_in(3)};
  if (one_in(3)) epilogue.bias = random_floats(channels);
  if (one_in(3)) epilogue.scale = random_floats(channels);
  if (one_in(3)) epilogue.shift = random_floats(channels);
  if (one_in(3)) epilogue.residual = random_floats(count);
  return epilogue;
}

lz_sweep_axis random_sweep_axis(int64_t max_size) {
  for (;;) {
    lz_sweep_axis axis = {.in = random_int(1, max_size), .dilation = 1};
    axis.taps = random_int(1, 4);
    axis.stride = random_int(1, 3);
    axis.padding = random_int(0, 3);
    if (one_in(3)) axis.dilation = random_int(2, 3);
    const int64_t room = axis.in + 2 * axis.padding - (axis.taps - 1) * axis.dilation - 1;
    axis.out = room / axis.stride + 1;
    if (room >= 0) return axis;
  }
}

exact *exact_zeros(int64_t count) { return test_alloc(count, sizeof(exact)); }

void exact_finish(exact *result, const lz_epilogue *epilogue, int64_t channel, int64_t offset) {
  if (epilogue->bias) exact_add(result, epilogue->bias[channel]);
  if (epilogue->scale) {
    result->value *= epilogue->scale[channel];
    result->magnitude *= fabsf(epilogue->scale[channel]);
  }
  if (epilogue->shift) exact_add(result, epilogue->shift[channel]);
  if (epilogue->residual) exact_add(result, epilogue->residual[offset]);
  if (epilogue->relu && result->value < 0) result->value = 0;
}

void check_near(const char *what, const float *actual, const exact *expected, int64_t count,
                double roundings) {
  for (int64_t i = 0; i < count; i++) {
    const exact want = expected[i];
    const double allowed = isfinite(want.magnitude) ? roundings * 0x1p-24 * want.magnitude : 0;
    const bool near = actual[i] == want.value || (isnan(actual[i]) && isnan(want.value)) ||
                      fabs(actual[i] - want.value) <= allowed;
    CHECK_THAT(near, "%s: %s[%lld] is %.9g, not %.9g within %.3g", run_name, what, (long long)i, actual[i],
               want.value, allowed);
  }
}
