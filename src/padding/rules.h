// How each primitive is computed on padded operands. Private to this folder.
//
// A rule is given its operands in their symbols' extents, and may change them. It gives each result a value,
// and an extent for any dimension that is not in its symbol's.
#ifndef LZ_PADDING_RULES_H_
#define LZ_PADDING_RULES_H_

#include "padding/symbols.h"

typedef struct lz_padding_call {
  lz_symbols *symbols;
  lz_graph *graph;
  const lz_node *node;  // Of the source.
  lz_padded *in, *out;
  bool is_refused;
  bool keeps_window;  // Although it changes.
} lz_padding_call;

// X(NAME, rule). Any other primitive works alike on padding and on the rest, or has no rule.
#define LZ_PADDING_RULES(X) \
  X(CONSTANT, constant) \
  X(IOTA, iota) \
  X(RANDOM_BITS, random_bits) \
  X(BITCAST, bitcast) \
  X(RESHAPE, reshape) \
  X(BARRIER, barrier) \
  X(BROADCAST, broadcast) \
  X(REVERSE, reverse) \
  X(CONCAT, concat) \
  X(PAD, pad) \
  X(SLICE, slice) \
  X(SLICE_UPDATE, slice_update) \
  X(GATHER, gather) \
  X(SCATTER, scatter) \
  X(REDUCE, reduce) \
  X(ARG_REDUCE, arg_reduce) \
  X(REDUCE_WINDOW, scan) \
  X(SORT, sort) \
  X(ORDER, order) \
  X(MATMUL, matmul) \
  X(INT4_MATMUL, int4_matmul) \
  X(FFT, fft) \
  X(CHOLESKY, solve) \
  X(TRIANGULAR_SOLVE, solve) \
  X(SOFTMAX, softmax) \
  X(SOFTMAX_GRAD, softmax_grad) \
  X(LAYER_NORM, layer_norm) \
  X(LAYER_NORM_GRAD, layer_norm_grad) \
  X(CONV, conv) \
  X(CONV_GRAD_INPUT, conv_grad_input) \
  X(CONV_GRAD_WEIGHT, conv_grad_weight) \
  X(MAX_POOL, pool) \
  X(SUM_POOL, pool) \
  X(MAX_POOL_GRAD, pool_grad) \
  X(SUM_POOL_GRAD, pool_grad) \
  X(ATTENTION, attention) \
  X(ATTENTION_GRAD, attention)

#define LZ_DECLARE_PADDING_RULE(NAME, rule) void lz_##rule##_padded(lz_padding_call *call);
LZ_PADDING_RULES(LZ_DECLARE_PADDING_RULE)
#undef LZ_DECLARE_PADDING_RULE

#define LZ_ALL_AXES (~(lz_axes)0)
#define LZ_ZERO lz_scalar_int(0)

// Adds a node like the source's, on the operands as they now are. Unless NULL, `attrs` replace its own, and
// `shape` its declared one.
void lz_emit(lz_padding_call *call, const void *attrs, const lz_shape *shape);

// The extent of a dimension of the first result.
static inline lz_extent *lz_result_extent(lz_padding_call *call, int dim) {
  return lz_symbol_extent(call->symbols, lz_symbol_of_dim(call->symbols->family, call->node->results, dim),
                          NULL);
}
// Says that the rule gives that dimension of every result with no gaps, and in this capacity.
lz_extent *lz_give_extent(lz_padding_call *call, int dim, int64_t capacity);
// The same, in the capacity that it is to have in the end.
lz_extent *lz_give_packed_extent(lz_padding_call *call, int dim);
// The first result's shape, with the extents given so far.
lz_shape lz_result_shape(lz_padding_call *call);

// For what has no padded form: gives those dimensions of an operand their true sizes, or says that those of
// a result have them. If any changes, the node is refused.
void lz_need_exact(lz_padding_call *call, lz_padded *x, lz_axes axes);
void lz_give_exact(lz_padding_call *call, int result, lz_axes axes);

// The symbol of one of the node's attribute words, which `word` points to.
static inline int lz_symbol_of_word(const lz_padding_call *call, const int64_t *word) {
  return lz_symbol_of_attr(call->symbols->family, call->node, (int)(word - call->node->attrs));
}

static inline bool lz_word_varies(const lz_padding_call *call, const int64_t *word) {
  return call->symbols->uses[lz_symbol_of_word(call, word)].varies;
}

#endif  // LZ_PADDING_RULES_H_
