// Estimates what nodes cost.
#include "ir/program.h"

// About what a processor can compute in the time that it takes to move one element.
static const double kFlopsPerElement = 16;

static double convolution_flops(lz_value output, lz_value weight) {
  return 2.0 * (double)lz_count(output) * (double)lz_count(weight) / (double)lz_max64(lz_dim(weight, 0), 1);
}

static double contraction_flops(const lz_node *node) {
  const lz_value *in = node->operands;
  switch (node->prim) {
    case LZ_INT4_MATMUL:
    case LZ_MATMUL: return 2.0 * (double)lz_count(node->results) * (double)lz_dim(in[0], -1);
    case LZ_CHOLESKY:
    case LZ_TRIANGULAR_SOLVE: return (double)lz_count(node->results) * (double)lz_dim(in[0], -1);
    case LZ_GENERAL_CONV:
    case LZ_CONV: return convolution_flops(node->results, in[1]);
    case LZ_CONV_GRAD_INPUT: return convolution_flops(in[0], in[1]);
    case LZ_CONV_GRAD_WEIGHT: return convolution_flops(in[1], node->results);
    case LZ_ATTENTION: return 4.0 * (double)lz_count(in[0]) * (double)lz_dim(in[1], 2);
    case LZ_ATTENTION_GRAD: return 10.0 * (double)lz_count(in[3]) * (double)lz_dim(in[4], 2);
    default: return 0;
  }
}

double lz_node_work(const lz_node *node) {
  // These are read where they lie.
  if (node->operand_count == 0 || node->prim == LZ_RESHAPE || node->prim == LZ_BROADCAST ||
      node->prim == LZ_TRANSPOSE || node->prim == LZ_SLICE) {
    return 0;
  }
  int64_t elements = lz_count(node->results);
  if (node->prim != LZ_GATHER) elements = lz_max64(elements, lz_count(node->operands[0]));
  return contraction_flops(node) + kFlopsPerElement * (double)elements;
}
