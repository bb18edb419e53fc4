// The arguments of attention's innermost loops.
#ifndef LZ_BACKENDS_CPU_SIMD_ATTENTION_H_
#define LZ_BACKENDS_CPU_SIMD_ATTENTION_H_

#include <stdint.h>

#include "backends/cpu/simd/fusion.h"

// Rows of float32, bfloat16 or float16, each contiguous. Those of a bias may also be bools. All counts are of
// elements.
typedef struct {
  void *data;
  lz_element element;
  int64_t first, stride;
  int64_t end;  // Nothing is read from here on.
} lz_stored_rows;

// The size that a *bounded* number is under. No sum of products of three of them overflows.
#define LZ_BOUND 0x1p32F

// Copies between stored rows and float32 ones, which hold whole vectors and are filled up with zeros.
typedef struct {
  int64_t rows, cols;
  lz_stored_rows stored;
  float *wide;  // NULL only asks whether the stored rows are bounded.
  int64_t wide_stride;
} lz_stored_rows_args;

// scores[i * score_stride + j] = Σ q[i * width + c] * k[j * key_stride + c]. The width is whole vectors, and
// so is what is written of each row.
typedef struct {
  int64_t queries, keys, width;
  const float *q, *k;
  int64_t key_stride;
  float *scores;
  int64_t score_stride;
} lz_key_scores_args;

// Some queries' scores, s = scale * scores + bias. Row i sees its first `visible` + i keys, up to `cols`.
typedef struct {
  int64_t rows, cols, stride, visible;
  float *scores;  // Become the probabilities. Like `gradients`, each row has room for whole vectors.
  float scale;
  lz_stored_rows bias;      // Optional.
  float if_true, if_false;  // What a bias of bools stands for.
  // For each row. Forward, all three are written, and are 0 if every score is -inf. Backward, the last is
  // read.
  float *peaks, *sums, *log_sum_exp;
  // Backward only: the gradients of the probabilities become those of `scores`.
  float *gradients;
  const float *output_dots;  // For each row: the output times its gradient.
} lz_softmax_block_args;

#endif  // LZ_BACKENDS_CPU_SIMD_ATTENTION_H_
