// Asks the processor which widths it runs. Unlike its neighbours, this file is compiled once.
#include <stddef.h>

#include "backends/cpu/simd/simd.h"

extern const lz_simd lz_simd_table_baseline;
#ifdef __x86_64__
extern const lz_simd lz_simd_table_avx2, lz_simd_table_avx512;
void lz_simd_multiply_pairs(const lz_multiply_args *args);
void lz_simd_dots_pairs(const lz_dots_args *args);
void lz_simd_weigh_rows_pairs(const lz_weigh_rows_args *args);
void lz_simd_pack_pairs(const lz_pack_args *args);
void lz_simd_multiply_bytes_vnni(const lz_multiply_bytes_args *args);
void lz_simd_dot_bytes_vnni(const lz_multiply_bytes_args *args);
void lz_simd_pack_bytes_vnni(const lz_pack_bytes_args *args);
#endif

const lz_simd *lz_simd_supported(int index) {
  const lz_simd *supported[3];
  int count = 0;
#ifdef __x86_64__
  // F16C is older than either, and not every compiler can ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      supported[count++] = &lz_simd_table_avx512;
    }
    supported[count++] = &lz_simd_table_avx2;
  }
#endif
  supported[count++] = &lz_simd_table_baseline;
  return index < count ? supported[index] : NULL;
}

static lz_simd for_pairs;

__attribute__((constructor)) static void find_build_for_pairs(void) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (lz_simd_supported(0) != &lz_simd_table_avx512 || !__builtin_cpu_supports("avx512bf16")) return;
  for_pairs = lz_simd_table_avx512;
  for_pairs.takes_pairs = true;
  for_pairs.multiply = lz_simd_multiply_pairs;
  for_pairs.dots = lz_simd_dots_pairs;
  for_pairs.weigh_rows = lz_simd_weigh_rows_pairs;
  for_pairs.pack = lz_simd_pack_pairs;
#endif
}

const lz_simd *lz_simd_for_pairs(void) { return for_pairs.takes_pairs ? &for_pairs : NULL; }

static lz_simd for_bytes;

__attribute__((constructor)) static void find_build_for_bytes(void) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (lz_simd_supported(0) == &lz_simd_table_avx512) {
    // That build does not assume the instruction for 16-bit integers that AVX2 has.
    const bool has_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw");
    for_bytes = has_vnni ? lz_simd_table_avx512 : lz_simd_table_avx2;
    if (!has_vnni) return;
    for_bytes.name = "vnni";
    for_bytes.bytes_in_word = 4;
    for_bytes.multiply_bytes = lz_simd_multiply_bytes_vnni;
    for_bytes.dot_bytes = lz_simd_dot_bytes_vnni;
    for_bytes.pack_bytes = lz_simd_pack_bytes_vnni;
    return;
  }
#endif
  for_bytes = *lz_simd_supported(0);
}

const lz_simd *lz_simd_for_bytes(void) { return &for_bytes; }
