// softmax(scale * q kᵀ + bias) v, and its gradients. Scores exist only for a few queries at a time.
#ifndef LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_
#define LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_

#include "backends/cpu/kernels/cpu.h"

// Where the rows of [batch, heads, rows, width] lie. Each row is contiguous.
typedef struct {
  int64_t offset, batch, head, row;
} lz_head_layout;

typedef struct {
  int64_t batch, heads, queries, keys, width, value_width;
  int64_t causal;  // Query i sees keys 0 to i.
  lz_head_layout q, k, v, bias, out;
  lz_head_layout dout, dq, dk, dv;
} lz_heads;

typedef struct {
  const float *q, *k, *v, *bias;  // `bias` may be NULL.
  float scale;
  // Written forward and read backward. `log_sum_exp` is [batch, heads, queries]. Both are zero for a query
  // that sees no key.
  float *out, *log_sum_exp;
  const float *dout;
  float *dq, *dk, *dv;
} lz_head_arrays;

bool lz_heads_attend(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays);
bool lz_heads_attend_gradient(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays);

#endif  // LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_
