// Hands each primitive to what evaluates it.
#include "backends/cpu/kernels/random.h"
#include "backends/cpu/reference/primitives.h"

bool lz_evaluate_copy(const lz_cpu *cpu, const lz_type *type, lz_operand x, void *result) {
  if (!x.strides && x.data == result) return true;
  lz_nest nest;
  lz_nest_of(&nest, type, x.strides);
  int64_t stride = 1;
  for (int i = nest.rank - 1; i >= 0; i--) {
    nest.loops[i].to = stride;
    stride *= nest.loops[i].size;
  }
  lz_nest_copy(cpu, &nest, x.data, result);
  return true;
}

static bool same_bytes(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                       void *const *results) {
  return lz_evaluate_copy(cpu, node->operands[0]->type, operands[0], results[0]);
}

static bool constant(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                     void *const *results) {
  (void)operands;
  return lz_evaluate_copy(cpu, node->results->type, (lz_operand){node->attrs}, results[0]);
}

static bool reduce(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands, void *const *results) {
  return lz_evaluate_converting(cpu, node, lz_dtype_of(node->results), operands[0], results[0]);
}

static bool random_bits(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                        void *const *results) {
  const int64_t words = lz_type_bytes(node->results->type) / (int64_t)sizeof(uint32_t);
  return lz_random_words(cpu, words, operands[0].data, results[0]);
}

// Sets of operands, as bits. The third stands for all later ones too.
enum { FIRST = 1, SECOND = 2, ALL = 7 };

#define ELEMENTWISE(NAME, ...) [LZ_##NAME] = {lz_evaluate_elementwise, ALL, ALL},
static const struct {
  lz_evaluator *evaluate;
  int strided, in_place;
} kPrims[LZ_PRIM_COUNT] = {[LZ_CONSTANT] = {constant},
                           [LZ_IOTA] = {lz_evaluate_iota},
                           [LZ_BITCAST] = {same_bytes, FIRST},
                           [LZ_RESHAPE] = {same_bytes, FIRST},
                           [LZ_SHARD] = {same_bytes, FIRST},
                           [LZ_BROADCAST] = {lz_evaluate_broadcast, FIRST},
                           [LZ_TRANSPOSE] = {lz_evaluate_transpose, FIRST},
                           [LZ_REVERSE] = {lz_evaluate_reverse, FIRST},
                           [LZ_CONCAT] = {lz_evaluate_concat, ALL},
                           [LZ_PAD] = {lz_evaluate_pad, FIRST},
                           [LZ_SLICE] = {lz_evaluate_slice, FIRST},
                           [LZ_SLICE_UPDATE] = {lz_evaluate_slice_update, FIRST | SECOND, FIRST},
                           [LZ_GATHER] = {lz_evaluate_gather, ALL},
                           [LZ_SCATTER] = {lz_evaluate_scatter, ALL, FIRST},
                           [LZ_REDUCE] = {reduce, FIRST},
                           [LZ_ARG_REDUCE] = {lz_evaluate_arg_reduce},
                           [LZ_REDUCE_WINDOW] = {lz_evaluate_reduce_window},
                           [LZ_SORT] = {lz_evaluate_sort},
                           [LZ_MATMUL] = {lz_evaluate_matmul, ALL},
                           [LZ_GENERAL_CONV] = {lz_evaluate_general_conv, ALL},
                           [LZ_RANDOM_BITS] = {random_bits},
                           [LZ_CHOLESKY] = {lz_evaluate_cholesky},
                           [LZ_TRIANGULAR_SOLVE] = {lz_evaluate_triangular_solve},
                           ELEMENTWISE(COMPARE) ELEMENTWISE(SELECT) ELEMENTWISE(CONVERT)
                               LZ_UNARY_PRIMS(ELEMENTWISE) LZ_BINARY_PRIMS(ELEMENTWISE)};

static bool includes(int set, int operand) { return set >> lz_min64(operand, 2) & 1; }

bool lz_evaluates_strided(const lz_node *node, int operand) {
  return includes(kPrims[node->prim].strided, operand);
}

bool lz_evaluates_in_place(const lz_node *node, int operand) {
  if (!includes(kPrims[node->prim].in_place, operand)) return false;
  const lz_type *from = node->operands[operand]->type, *to = node->results->type;
  return from->count == to->count && lz_dtype_bytes(from->dtype) == lz_dtype_bytes(to->dtype);
}

bool lz_evaluate(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands, void *const *results) {
  lz_evaluator *evaluate = kPrims[node->prim].evaluate;
  LZ_INVARIANT(evaluate);
  return lz_count(node->results) == 0 || evaluate(cpu, node, operands, results);
}
