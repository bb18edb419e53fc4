// The typed loops over runs of adjacent elements, of which all the evaluator's arithmetic is made.
#ifndef LZ_BACKENDS_CPU_REFERENCE_LOOPS_H_
#define LZ_BACKENDS_CPU_REFERENCE_LOOPS_H_

#include "ir/prims.h"

// out[i] = f(a[i], b[i]), as if one element after the other. So `out` may be an operand, and if it lies a
// little after one, the loop is a scan. A unary loop takes its operand twice.
typedef void lz_loop(int64_t count, const void *a, const void *b, void *out);

// A table has a loop for each unary and binary primitive, and then these. The other two comparisons swap
// their operands.
enum { LZ_LOOP_EQ = LZ_COMPARE, LZ_LOOP_NE, LZ_LOOP_LT, LZ_LOOP_LE, LZ_LOOP_COUNT };
typedef lz_loop *const lz_loop_table[LZ_LOOP_COUNT];

#define LZ_DECLARE_TABLE(NAME, ...) extern lz_loop_table lz_loops_##NAME;
LZ_DTYPES(LZ_DECLARE_TABLE)
#undef LZ_DECLARE_TABLE

// NULL if the primitive does not take that dtype, or if it is a 16-bit float and float32's loop serves. The
// combiners have loops in every dtype that they take.
lz_loop *lz_loop_of(int index, lz_dtype dtype);

// The loop for a binary or unary primitive or a COMPARE, and whether it takes the operands swapped.
int lz_loop_index(lz_prim prim, const int64_t *attrs, bool *out_swaps);
void lz_select_run(int bytes, int64_t count, const uint8_t *conditions, const void *if_true,
                   const void *if_false, void *out);

// Floats saturate as integers, where NaN is 0, and integers wrap. Both dtypes are complex or neither is. The
// runs may be the same memory if their elements are of one size.
void lz_convert_run(lz_dtype from, lz_dtype to, int64_t count, const void *x, void *out);

// Has a static function compiled a second time for AVX2, and the loader choose. The results are the same.
#if defined(NDEBUG) && defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define LZ_HAS_CLONES 1
#define LZ_VECTORIZED __attribute__((target_clones("default", "avx2")))
#else
#define LZ_VECTORIZED
#endif

// ---- For the files that define the tables ----

// X(dtype, operands' type, index, result's type, formula in `a` and `b`)
#define LZ_DEFINE_LOOP(NAME, type, index, result, formula) \
  LZ_VECTORIZED static void loop_##index##_##NAME(int64_t count, const void *first, const void *second, \
                                                  void *out) { \
    for (int64_t i = 0; i < count; i++) { \
      const type a = ((const type *)first)[i], b = ((const type *)second)[i]; \
      (void)a, (void)b; \
      ((result *)out)[i] = (result)(formula); \
    } \
  }
#define LZ_LIST_LOOP(NAME, type, index, ...) [LZ_##index] = loop_##index##_##NAME,

#endif  // LZ_BACKENDS_CPU_REFERENCE_LOOPS_H_
