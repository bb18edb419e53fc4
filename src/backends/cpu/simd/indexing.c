// Sums and copies of rows that indices choose, and the check of indices.
#include "backends/cpu/simd/row_sums.h"

void LZ_SIMD(add_rows)(const lz_rows_args *args) {
  const lz_rows_args a = *args;  // A copy cannot alias the stores.
  for (int64_t i = 0; i < a.count; i++) {
    const float *from = a.from + a.sources[i] * a.width;
    float *to = a.to + a.targets[i] * a.width;
    LZ_FOR_EACH_VECTOR(a.width, {
      lz_vec_store_first(to + at, lz_vec_load_first(to + at, count) + lz_vec_load_first(from + at, count),
                         count);
    });
  }
}

void LZ_SIMD(take_rows)(const lz_rows_args *args) {
  const lz_rows_args a = *args;
  for (int64_t i = 0; i < a.count; i++) {
    const float *from = a.from + a.sources[i] * a.width;
    float *to = a.to + i * a.width;
    LZ_FOR_EACH_VECTOR(a.width, lz_vec_store_first(to + at, lz_vec_load_first(from + at, count), count));
  }
}

// The highest bit of an index, or of its distance from the last place, says that it is outside.
#define DEFINE_ANY_OUTSIDE(name, T) \
  static bool name(const T *indices, int64_t count, T last) { \
    typedef T vector __attribute__((vector_size(sizeof(lz_vec)), aligned(sizeof(T)), may_alias)); \
    enum { LANES = sizeof(vector) / sizeof(T) }; \
    vector marks = {0}; \
    T mark = 0; \
    for (; count >= LANES; count -= LANES, indices += LANES) \
      marks |= *(const vector *)indices | (last - *(const vector *)indices); \
    for (int i = 0; i < count; i++) mark |= indices[i] | (last - indices[i]); \
    for (int i = 0; i < LANES; i++) mark |= marks[i]; \
    return mark >> (8 * sizeof(T) - 1); \
  }
DEFINE_ANY_OUTSIDE(any_outside_32, uint32_t)
DEFINE_ANY_OUTSIDE(any_outside_64, uint64_t)

bool LZ_SIMD(any_outside)(const lz_range_args *args) {
  return args->bytes == 4 ? any_outside_32(args->indices, args->count, (uint32_t)(args->size - 1))
                          : any_outside_64(args->indices, args->count, (uint64_t)(args->size - 1));
}
