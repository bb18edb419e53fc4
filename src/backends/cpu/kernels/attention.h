// softmax(scale * q kᵀ + bias) v, and its gradients. Scores exist only for a few queries at a time. Operands
// and results may be 16-bit floats; all arithmetic is in float32.
#ifndef LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_
#define LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_

#include "backends/cpu/kernels/cpu.h"

// Where the rows of [batch, heads, rows, width] lie, in elements. Each row is contiguous.
typedef struct {
  int64_t offset, batch, head, row;
  int64_t element;  // An lz_element, as in lz_stored_rows.
} lz_head_layout;

typedef struct {
  int64_t batch, heads, queries, keys, width, value_width;
  int64_t causal;  // Query i sees keys 0 to i.
  int64_t group;   // So many neighbouring heads share one of k and v. Each still has its own dk and dv.
  lz_head_layout q, k, v, bias, out;
  lz_head_layout dout, dq, dk, dv;
  int64_t
      is_bounded;  // Set if all of k and v is known to be (LZ_BOUND). Then what is masked need not be read.
} lz_heads;

typedef struct {
  const void *q, *k, *v, *bias;  // `bias` may be NULL.
  float scale;
  float if_true, if_false;  // What a bias of bools stands for.
  // Written forward and read backward. `log_sum_exp` is [batch, heads, queries]. Both are zero for a query
  // that sees no key.
  void *out;
  float *log_sum_exp;
  const void *dout;
  void *dq, *dk, *dv;
} lz_head_arrays;

bool lz_heads_attend(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays);
bool lz_heads_attend_gradient(const lz_cpu *cpu, const lz_heads *heads, const lz_head_arrays *arrays);

#endif  // LZ_BACKENDS_CPU_KERNELS_ATTENTION_H_
