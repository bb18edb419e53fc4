#include "base/precision.h"

#include <stdatomic.h>
#include <string.h>

#include "base/status.h"

static lz_dtype stored_float32 = LZ_F32, stored_float64 = LZ_F64;
static _Atomic lz_precision matmul_precision = LZ_PRECISION_HIGHEST,
                            convolution_precision = LZ_PRECISION_HIGHEST;
static atomic_bool is_deterministic;

lz_status lz_precision_read_environment(void) {
  bool all_bfloat16 = false, halved = false;
  LZ_TRY(lz_setting_flag("XLA_USE_BF16", false, &all_bfloat16));
  LZ_TRY(lz_setting_flag("XLA_DOWNCAST_BF16", false, &halved));
  stored_float32 = all_bfloat16 || halved ? LZ_BF16 : LZ_F32;
  stored_float64 = all_bfloat16 ? LZ_BF16 : halved ? LZ_F32 : LZ_F64;
  return NULL;
}

bool lz_narrows_floats(void) { return stored_float32 != LZ_F32; }

lz_dtype lz_stored_dtype(lz_dtype dtype, int rank) {
  if (rank == 0) return dtype;
  return dtype == LZ_F32 ? stored_float32 : dtype == LZ_F64 ? stored_float64 : dtype;
}

// A host may pass its settings on before every operator, so this is a plain store.
static void set_precision(_Atomic lz_precision *setting, lz_precision precision) {
  atomic_store_explicit(setting, precision <= LZ_PRECISION_MEDIUM ? precision : LZ_PRECISION_HIGHEST,
                        memory_order_relaxed);
}

void lz_runtime_set_matmul_precision(lz_precision precision) { set_precision(&matmul_precision, precision); }

void lz_runtime_set_convolution_precision(lz_precision precision) {
  set_precision(&convolution_precision, precision);
}

void lz_runtime_set_deterministic(bool is_on) {
  atomic_store_explicit(&is_deterministic, is_on, memory_order_relaxed);
}

void lz_numerics_tighten(lz_numerics *numerics) {
  numerics->is_deterministic |= is_deterministic;
  if (stored_float32 == LZ_BF16) return;  // Such factors have no further bits to multiply.
  lz_precision matmuls = matmul_precision, convolutions = convolution_precision;
  if (matmuls < numerics->matmuls) numerics->matmuls = matmuls;
  if (convolutions < numerics->convolutions) numerics->convolutions = convolutions;
}

static double load_float(lz_dtype dtype, const char *bytes) {
  union {
    double wide;
    float single;
    uint16_t halves[2];
  } value = {0};
  // A bfloat16 is the upper half of a float32.
  memcpy(dtype == LZ_BF16 ? (void *)&value.halves[1] : (void *)&value, bytes, (size_t)lz_dtype_bytes(dtype));
  return dtype == LZ_F64 ? value.wide : value.single;
}

void lz_convert_floats(lz_dtype from, const void *source, int64_t count, lz_dtype to, void *out_target) {
  int64_t from_bytes = lz_dtype_bytes(from), to_bytes = lz_dtype_bytes(to);
  for (int64_t i = 0; i < count; i++) {
    lz_bits bits =
        lz_scalar_to_bits(lz_scalar_real(load_float(from, (const char *)source + i * from_bytes)), to);
    memcpy((char *)out_target + i * to_bytes, &bits, (size_t)to_bytes);
  }
}

#if defined(__x86_64__)
enum { kFlushBits = 0x8040 };  // MXCSR's flush-to-zero and denormals-are-zero.
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { kFlushBits = 1 << 24 };  // FPCR's flush-to-zero.
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
enum { kFlushBits = 0 };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

bool lz_thread_flushes_denormals(void) { return (float_mode() & kFlushBits) != 0; }

bool lz_thread_flush_denormals(bool flushes) {
  const uint64_t mode = float_mode();
  const bool flushed = (mode & kFlushBits) != 0;
  if (flushed != flushes) set_float_mode(flushes ? mode | kFlushBits : mode & ~(uint64_t)kFlushBits);
  return flushed;
}
