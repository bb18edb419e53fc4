// Gathers and scatters along the middle dimension of [outer, length, inner], and the check of their indices.
#ifndef LZ_BACKENDS_CPU_KERNELS_ALONG_H_
#define LZ_BACKENDS_CPU_KERNELS_ALONG_H_

#include "backends/cpu/kernels/cpu.h"

typedef enum { LZ_ALONG_REPLACE, LZ_ALONG_ADD_INTEGERS, LZ_ALONG_ADD_FLOATS } lz_along_combiner;

// Element (i, j, k) of [outer, count, inner] has the place (i, index(i, j, k), k).
typedef struct {
  int64_t outer, length, inner, count;
  int64_t bytes, index_bytes;  // 1, 2, 4 or 8 for an element, but 4 or 8 in a sum and for an index.
  int64_t index_offset, outer_stride, count_stride, inner_stride;  // Of the indices. Any may be 0.
  int64_t combiner;
} lz_along;

// An index out of range is clamped.
bool lz_along_gather(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices, void *out);
// The updates of a place are made in order, and those out of range are dropped. `out` may be `x`.
bool lz_along_scatter(const lz_cpu *cpu, const lz_along *along, const void *x, const void *indices,
                      const void *updates, void *out);

typedef struct {
  int64_t count, bytes, size;
} lz_index_range;

// Whether any is outside [0, size), for a positive size that their type holds.
bool lz_indices_check(const lz_cpu *cpu, const lz_index_range *range, const void *indices, bool *out_any);

#endif  // LZ_BACKENDS_CPU_KERNELS_ALONG_H_
