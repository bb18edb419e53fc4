#include "backends/xla/passes/tpu.h"

#include "backends/xla/passes/words.h"

bool lz_tpu_supports(lz_prim prim, lz_dtype dtype) {
  return lz_dtype_real(dtype) != LZ_F64 || (prim != LZ_FFT && prim != LZ_NEXTAFTER);
}

static bool is_wide(lz_value x) { return lz_dtype_bytes(lz_dtype_of(x)) >= 8; }

// ---- Integer products ----

// XLA fuses the two, so the terms are never stored.
static lz_value matmul_by_terms(lz_value a, lz_value b) {
  int64_t batch = lz_shape_count(lz_shape_pick(lz_shape_of(a), lz_axes_range(0, lz_rank(a) - 2)));
  int64_t rows = lz_dim(a, -2), inner = lz_dim(a, -1), columns = lz_dim(b, -1);
  lz_value terms = lz_mul(lz_reshape(a, LZ_SHAPE(batch, rows, inner, 1)),
                          lz_reshape(b, LZ_SHAPE(batch, 1, inner, columns)));
  return lz_sum(terms, lz_axis(2));
}

// Operators keep an integer's exponent below 64, since XLA reads no more of it.
static lz_value power_by_squaring(lz_value base, lz_value exponent) {
  lz_value power = lz_const_like(base, 1), zero = lz_const_like(base, 0);
  for (int bit = 1; bit < 64; bit *= 2) {
    power = lz_select(lz_eq(lz_and(exponent, lz_const_like(base, bit)), zero), power, lz_mul(power, base));
    base = lz_mul(base, base);
  }
  return power;
}

// ---- Sliding windows ----

static lz_value every_nth(lz_value x, int dim, lz_bounds along) {
  lz_bounds bounds[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(x); i++) bounds[i] = i == dim ? along : (lz_bounds){0, lz_dim(x, i), 1};
  return lz_slice(x, bounds, NULL);
}

// Each element of `runs` combines `length` of the input. That doubles, and each bit of the size takes a run.
static lz_value slide_along(lz_prim combiner, lz_value x, int dim, lz_slide slide) {
  int64_t count = lz_slide_count(slide, lz_dim(x, dim)), covered = 0;
  lz_padding padding[LZ_MAX_RANK] = {0};
  padding[dim] = (lz_padding){slide.pad_low, slide.pad_high};
  lz_dtype dtype = lz_dtype_of(x);
  lz_value runs = lz_pad(x, lz_constant(lz_graph_of(x), dtype, lz_identity_of(combiner, dtype)), padding);
  lz_value result = NULL;
  for (int64_t length = 1;; length *= 2) {
    if (slide.size & length) {
      lz_value run = every_nth(runs, dim, (lz_bounds){covered * slide.dilation, count, slide.stride});
      result = result ? lz_binary(combiner, result, run) : run;
      covered += length;
    }
    if (covered == slide.size) return result;
    int64_t reach = length * slide.dilation, left = lz_dim(runs, dim) - reach;
    runs = lz_binary(combiner, lz_slice_along(runs, dim, 0, left), lz_slice_along(runs, dim, reach, left));
  }
}

static lz_value reduce_window_by_doubling(const lz_node *node, lz_value x) {
  const lz_type *type = node->results->type;
  if (type->count == 0) return lz_zeros(lz_graph_of(x), type->dtype, type->shape);
  const lz_slide *slides = (const lz_slide *)(node->attrs + 1);
  for (int dim = 0; dim < type->shape.rank; dim++)
    x = slide_along((lz_prim)node->attrs[0], x, dim, slides[dim]);
  return x;
}

// ---- Sorting: by the low words of the keys, and then, stably, by the high ones ----

// Words whose unsigned order is that of the keys.
static lz_words sortable_words(lz_value keys) {
  lz_words words = lz_words_split(keys);
  if (lz_is(keys, LZ_KIND_UNSIGNED)) return words;
  lz_value sign_bit = lz_const_like(words.high, 0x1p31), flipped = lz_xor(words.high, sign_bit);
  if (lz_is(keys, LZ_KIND_SIGNED)) return (lz_words){words.low, flipped};
  lz_value is_negative = lz_ge(words.high, sign_bit);
  return (lz_words){lz_select(is_negative, lz_not(words.low), words.low),
                    lz_select(is_negative, lz_not(words.high), flipped)};
}

typedef struct sort_passes {
  int dim, count;
  lz_value keys[2];  // Each in the order that the pass before it leaves.
} sort_passes;

static lz_value carry_narrow(const sort_passes *passes, lz_value x) {
  for (int i = 0; i < passes->count; i++) x = lz_sort(passes->keys[i], x, passes->dim) + 1;
  return x;
}

static lz_value carry(const sort_passes *passes, lz_value x) {
  if (!is_wide(x)) return carry_narrow(passes, x);
  lz_words words = lz_words_split(x);
  return lz_words_join((lz_words){carry_narrow(passes, words.low), carry_narrow(passes, words.high)},
                       lz_dtype_of(x));
}

static void sort_by_words(int dim, const lz_value *operands, lz_value *out_results) {
  sort_passes passes = {dim, 1, {operands[0]}};
  if (is_wide(operands[0])) {
    lz_words words = sortable_words(operands[0]);
    passes = (sort_passes){dim, 2, {words.low, lz_sort(words.low, words.high, dim) + 1}};
  }
  for (int i = 0; i < 2; i++) out_results[i] = carry(&passes, operands[i]);
}

// ---- Bits ----

// Of 4-byte or smaller elements, in the order of memory.
static lz_value join_adjacent(lz_value narrow, const lz_type *type) {
  lz_value pairs = lz_reshape(lz_bitcast(narrow, LZ_U32), LZ_SHAPE(type->count, 2));
  return lz_words_join((lz_words){lz_slice_along(pairs, 1, 0, 1), lz_slice_along(pairs, 1, 1, 1)},
                       type->dtype);
}

static lz_value bitcast_by_words(lz_value x, const lz_type *type) {
  if (!is_wide(x)) return join_adjacent(x, type);
  if (lz_dtype_bytes(type->dtype) == 8) return lz_words_join(lz_words_split(x), type->dtype);
  lz_words words = lz_words_split(lz_reshape(x, LZ_SHAPE(lz_count(x), 1)));
  return lz_bitcast(lz_concat((lz_value[]){words.low, words.high}, 2, 1), type->dtype);
}

// The same stream, since Philox makes each 64 bits from two adjacent words.
static lz_value random_words(lz_value state, const lz_type *type) {
  lz_type words = lz_type_make(LZ_U32, LZ_SHAPE(2 * type->count));
  return join_adjacent(
      lz_graph_add(lz_graph_of(state), &(lz_node_spec){LZ_RANDOM_BITS, &state, 1, LZ_DECLARE(words)}), type);
}

// ---- Collectives ----

// `prim` only moves elements, and takes the node's attributes.
static lz_value move_narrow(lz_prim prim, const lz_node *node, lz_value x) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){prim, &x, 1, node->attrs, (size_t)node->attr_count * sizeof(int64_t)});
}

static lz_value move_real(lz_prim prim, const lz_node *node, lz_value x) {
  if (!is_wide(x)) return move_narrow(prim, node, x);
  lz_words words = lz_words_split(x);
  return lz_words_join((lz_words){move_narrow(prim, node, words.low), move_narrow(prim, node, words.high)},
                       lz_dtype_of(x));
}

static lz_value move(lz_prim prim, const lz_node *node, lz_value x) {
  if (!lz_is(x, LZ_KIND_COMPLEX)) return move_real(prim, node, x);
  lz_value real = move_real(prim, node, lz_real(x));
  return lz_complex(real, move_real(prim, node, lz_imag(x)));
}

static lz_value move_and_reduce(const lz_node *node, lz_value x) {
  const lz_collective_attrs *attrs = lz_node_attrs(node);
  bool scatters = node->prim == LZ_REDUCE_SCATTER;
  lz_value rows = lz_reshape(x, LZ_SHAPE(scatters ? attrs->replica_count : 1, lz_count(node->results)));
  return lz_reduce((lz_prim)attrs->combiner, move(scatters ? LZ_ALL_TO_ALL : LZ_ALL_GATHER, node, rows),
                   lz_axis(0));
}

// ---- The rule ----

// The elements of the node's one result, in any shape; or NULL if XLA has a rule for it.
static lz_value other_form(const lz_node *node, const lz_value *operands) {
  lz_value x = operands[0];
  bool is_integer = lz_is(x, LZ_KIND_INTEGER);
  switch (node->prim) {
    case LZ_MATMUL: return is_integer ? matmul_by_terms(x, operands[1]) : NULL;
    case LZ_POW: return is_integer ? power_by_squaring(x, operands[1]) : NULL;
    case LZ_REDUCE_WINDOW: return reduce_window_by_doubling(node, x);
    case LZ_BITCAST: return bitcast_by_words(x, node->results->type);
    case LZ_RANDOM_BITS: return is_wide(node->results) ? random_words(x, node->results->type) : NULL;
    case LZ_ALL_REDUCE:
    case LZ_REDUCE_SCATTER: return move_and_reduce(node, x);
    case LZ_ALL_GATHER:
    case LZ_ALL_TO_ALL:
    case LZ_EXCHANGE_PAIRS: return move(node->prim, node, x);
    case LZ_FFT:
    case LZ_NEXTAFTER:
      if (lz_dtype_real(lz_dtype_of(x)) != LZ_F64) return NULL;
      return lz_graph_fail(lz_graph_of(x), LZ_INVALID_ARGUMENT, "a TPU has no %s in float64",
                           lz_prims[node->prim].name);
    default: return NULL;
  }
}

bool lz_guard_tpu(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  (void)rewriter;
  if (node->operand_count == 0) return false;
  if (!is_wide(operands[0]) && !is_wide(node->results + node->result_count - 1)) return false;
  if (node->prim == LZ_SORT) {
    sort_by_words((int)node->attrs[0], operands, out_results);
    return true;
  }
  lz_value form = other_form(node, operands);
  if (form) *out_results = lz_reshape(form, lz_shape_of(node->results));
  return form != NULL;
}
