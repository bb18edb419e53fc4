// What attention's methods share. A `head` here counts those of the whole batch.
#ifndef LZ_BACKENDS_CPU_KERNELS_ATTENTION_PARTS_H_
#define LZ_BACKENDS_CPU_KERNELS_ATTENTION_PARTS_H_

#include "backends/cpu/kernels/attention.h"

enum { LZ_BLOCK_QUERIES = 48, LZ_BLOCK_KEYS = 256, LZ_FEW_QUERIES = 12 };

typedef struct {
  const lz_simd *simd;
  lz_heads heads;
  lz_head_arrays arrays;
} lz_attending;

// The method for up to LZ_FEW_QUERIES queries and no causal mask.
bool lz_attend_with_few(const lz_cpu *cpu, const lz_attending *a);
// Roughly, for the forward pass by blocks.
double lz_attention_cycles(const lz_attending *a);

// ---- Rows ----

// The rows of one head in each array. `bias.data` may be NULL.
typedef struct {
  lz_stored_rows q, k, v, bias, out;
} lz_head_rows;

lz_head_rows lz_head_rows_of(const lz_attending *a, int64_t head);

// The same for their gradients.
typedef struct {
  lz_stored_rows q, k, v, out;
} lz_gradient_rows;

lz_gradient_rows lz_gradient_rows_of(const lz_attending *a, int64_t head);

static inline lz_stored_rows lz_rows_from(lz_stored_rows rows, int64_t row, int64_t col) {
  rows.first += row * rows.stride + col;
  return rows;
}

static inline int64_t lz_stored_bytes(const lz_stored_rows *rows) {
  return rows->element == LZ_ELEMENT_WORD ? 4 : rows->element == LZ_ELEMENT_BOOL ? 1 : 2;
}

// The stride of float32 rows in scratch memory.
static inline int64_t lz_wide_stride(int64_t cols) { return (cols + LZ_MAX_LANES - 1) & -LZ_MAX_LANES; }

// Takes from the front of `*scratch`.
static inline float *lz_take_floats(float **scratch, int64_t count) {
  float *taken = *scratch;
  *scratch += lz_wide_stride(count);
  return taken;
}

// Both with that stride. The first says whether the rows are bounded (LZ_BOUND), and takes NULL to only ask.
static inline bool lz_widen_stored(const lz_simd *simd, lz_stored_rows from, int64_t rows, int64_t cols,
                                   float *to) {
  return simd->widen_stored(&(lz_stored_rows_args){rows, cols, from, to, lz_wide_stride(cols)});
}
static inline void lz_narrow_to_stored(const lz_simd *simd, float *from, int64_t rows, int64_t cols,
                                       lz_stored_rows to) {
  simd->narrow_to_stored(&(lz_stored_rows_args){rows, cols, to, from, lz_wide_stride(cols)});
}

// ---- Masks ----

typedef struct {
  int64_t first, end;
} lz_key_range;

// Narrows `keys` to the least range outside which the bias is -inf in each of its first rows. Leaving the
// others out changes no result, if they and all that they are multiplied by is bounded.
lz_key_range lz_unmasked_keys(const lz_attending *a, lz_stored_rows bias, int64_t rows, lz_key_range keys);

// For these queries and keys of a head. The arrays of scores and of results are left to fill in.
lz_softmax_block_args lz_softmax_block_of(const lz_attending *a, lz_stored_rows bias, int64_t first_query,
                                          int64_t rows, lz_key_range keys);

// ---- GEMMs ----

typedef struct {
  const float *data;
  int64_t row_stride, col_stride;
} lz_left_factor;

// As `b` in lz_multiply_args.
typedef struct {
  const float *data;
  int64_t row_stride, panel_stride;
} lz_right_factor;

typedef struct {
  int64_t rows, depth, cols;  // At most LZ_BLOCK_KEYS rows.
  float *c;
  int64_t c_stride;
  bool accumulate;
  lz_fetch *fetch;  // Optional.
} lz_block_gemm;

void lz_multiply_blocks(const lz_simd *simd, lz_left_factor a, lz_right_factor b, lz_block_gemm gemm);

typedef struct {
  lz_stored_rows stored;
  int64_t rows, cols;
} lz_fetched_rows;

// A short head's rows lie far apart, and waiting for them would take as long as its arithmetic. This fetches
// those of the next during any two of this one's GEMMs; or nothing, if they would crowd the cache.
lz_fetch lz_fetch_of_rows(const lz_attending *a, const lz_fetched_rows parts[LZ_FETCH_PARTS]);

// What either of the next two takes from the front of `*scratch`, at most.
int64_t lz_panels_floats(const lz_simd *simd, int64_t rows, int64_t cols);
// Both clear `*is_bounded` unless the rows are.
lz_right_factor lz_panels_of(const lz_simd *simd, lz_stored_rows from, int64_t rows, int64_t cols,
                             float **scratch, bool *is_bounded);
lz_right_factor lz_panels_of_transpose(const lz_simd *simd, lz_stored_rows from, int64_t rows, int64_t cols,
                                       float **scratch, bool *is_bounded);

#endif  // LZ_BACKENDS_CPU_KERNELS_ATTENTION_PARTS_H_
