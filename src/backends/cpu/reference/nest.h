// Nested loops over two strided arrays at once, and the copies that they drive. Strides are in elements.
#ifndef LZ_BACKENDS_CPU_REFERENCE_NEST_H_
#define LZ_BACKENDS_CPU_REFERENCE_NEST_H_

#include "backends/cpu/reference/evaluate.h"

// What is worked on at a time: it fits on the stack, and a few of them in the nearest cache.
enum { LZ_BLOCK_BYTES = 4096 };
typedef struct {
  _Alignas(16) char bytes[LZ_BLOCK_BYTES];
} lz_block;

// How many elements a block holds in the wider of two dtypes.
static inline int64_t lz_block_count(lz_dtype a, lz_dtype b) {
  return LZ_BLOCK_BYTES >> __builtin_ctzll((uint64_t)lz_max64(lz_dtype_bytes(a), lz_dtype_bytes(b)));
}

static inline char *lz_at(const void *data, lz_dtype dtype, int64_t offset) {
  return (char *)data + offset * lz_dtype_bytes(dtype);
}

// One loop: its length, and its strides in the array that is read and in the one that is written.
typedef struct {
  int64_t size, from, to;
} lz_extent;

typedef struct {
  int64_t from, to;
} lz_offsets;

// Its iterations are numbered in row-major order. It has no loop of length 1, and no two that could be one.
typedef struct {
  lz_dtype dtype;
  int rank;
  int64_t count;
  lz_extent loops[LZ_MAX_RANK];
} lz_nest;

// An initializer would clear all the loops, which takes longer than a small operation.
static inline void lz_nest_init(lz_nest *nest, lz_dtype dtype) {
  nest->dtype = dtype;
  nest->rank = 0;
  nest->count = 1;
}

// Adds an innermost loop.
void lz_nest_add(lz_nest *nest, int64_t size, int64_t from, int64_t to);

// The innermost loop has depth 0. One that the nest lacks has length 1.
static inline lz_extent lz_nest_loop(const lz_nest *nest, int depth) {
  return depth < nest->rank ? nest->loops[nest->rank - 1 - depth] : (lz_extent){1, 0, 0};
}

lz_offsets lz_nest_locate(const lz_nest *nest, int64_t index);

// `strides` itself, or if it is NULL the row-major ones, which are put in `storage`.
const int64_t *lz_strides_of(const lz_shape *shape, const int64_t *strides, int64_t *storage);

// A nest that reads a whole operand.
void lz_nest_of(lz_nest *nest, const lz_type *type, const int64_t *strides);

// Iterations [first, first + count) as a run of `dtype`. It lies in `buffer`, or in `data` if it was there.
const void *lz_nest_load(const lz_nest *nest, const void *data, int64_t first, int64_t count, lz_dtype dtype,
                         void *buffer);
// The same, always in `run`.
void lz_nest_read(const lz_nest *nest, const void *data, int64_t first, int64_t count, lz_dtype dtype,
                  void *run);
// The reverse, by the strides of the array that is written.
void lz_nest_write(const lz_nest *nest, void *data, int64_t first, int64_t count, lz_dtype dtype,
                   const void *run);

// Copies in any order, so the arrays must not overlap. May reorder the loops.
void lz_nest_copy(const lz_cpu *cpu, lz_nest *nest, const void *from, void *to);
void lz_copy_plane(int bytes, lz_extent rows, lz_extent cols, const void *from, void *to);

static inline void lz_fill(lz_dtype dtype, int64_t count, const void *element, void *run) {
  lz_copy_plane(lz_dtype_bytes(dtype), (lz_extent){1, 0, 0}, (lz_extent){count, 0, 1}, element, run);
}

// Calls X with the element's size as a constant, so that a memcpy of it is one move.
#define LZ_WITH_SIZE(bytes, X) \
  switch (bytes) { \
    case 1: X(1); break; \
    case 2: X(2); break; \
    case 4: X(4); break; \
    case 8: X(8); break; \
    default: X(16); \
  }
#define LZ_SPECIALIZED static inline __attribute__((always_inline))

#endif  // LZ_BACKENDS_CPU_REFERENCE_NEST_H_
