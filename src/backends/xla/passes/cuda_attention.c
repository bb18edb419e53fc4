// Attention on a GPU, as calls of cuDNN's kernel. A forward and a backward node each choose their form alone,
// and may be in different steps, so each takes and gives exactly what its plain form does.
#include <math.h>
#include <stdlib.h>

#include "backends/xla/passes/cuda.h"
#include "backends/xla/passes/cuda_flash.h"
#include "backends/xla/passes/cuda_heads.h"
#include "backends/xla/passes/twins.h"
#include "ir/expand.h"

enum { kBatchDim, kHeadDim, kQueryDim, kKeyDim, kWidthDim = kKeyDim };

static lz_value zero_where(lz_value condition, lz_value x) {
  return condition ? lz_select(condition, lz_const_like(x, 0), x) : x;
}

static lz_value as_column(lz_value x) { return lz_reshape(x, lz_shape_insert(lz_shape_of(x), kKeyDim, 1)); }
static lz_value from_column(lz_value x) { return lz_reshape(x, lz_shape_from(x->type->shape.dims, kKeyDim)); }

// ---- Masks ----

// A bias with no row that is far from zero throughout, which the kernel could not tell from a hidden one.
// The rest are columns with an entry for each row of the bias, or NULL if they cannot apply.
typedef struct mask {
  lz_value bias;
  lz_value shift;     // What was taken from the row. Softmax ignores it.
  lz_value is_blind;  // The query sees no key.
  // The shift is so large, as the lowest float is, that the scores vanished when they were added to it.
  lz_value absorbs;
  lz_value key_count;  // In place of all that, if it hides only the padding.
} mask;

// From the bias that padding/rules_attention.c gives attention that had none. NULL for any other.
static lz_value key_count_of(const lz_attention_operands *in) {
  lz_value is_seen = lz_boolean_mask_of(in->bias);
  if (!is_seen || is_seen->node->prim != LZ_RESHAPE || lz_count(is_seen) != lz_dim(is_seen, kKeyDim))
    return NULL;
  const lz_node *test = is_seen->node->operands[0]->node;
  if (test->prim != LZ_COMPARE || test->attrs[0] != LZ_LT) return NULL;
  lz_value places = test->operands[0], count = test->operands[1];
  const bool is_padding = places->node->prim == LZ_IOTA && lz_rank(places) == 1 &&
                          lz_dtype_of(places) == LZ_I32 && lz_rank(count) == 0;
  return is_padding ? count : NULL;
}

static lz_value along_keys(lz_prim combiner, lz_value x) {
  return as_column(lz_reduce(combiner, x, lz_axis(kKeyDim)));
}

static mask level_mask(const lz_attention_operands *in, bool causal) {
  lz_value bias = lz_distinct_heads(in->bias);
  if (lz_dim(bias, kHeadDim) != 1) bias = in->bias;
  lz_shape shape = lz_shape_of(bias);
  shape.dims[kKeyDim] = lz_dim(in->k, kQueryDim);
  if (causal) shape.dims[kQueryDim] = lz_dim(in->q, kQueryDim);
  bias = lz_broadcast(bias, shape);
  if (causal) bias = lz_hide_later_keys(bias);
  lz_value peak = along_keys(LZ_MAX, bias);
  mask found = {bias, .is_blind = lz_eq(peak, lz_const_like(peak, -INFINITY))};
  if (lz_boolean_mask_of(in->bias)) return found;
  lz_value size = lz_abs(zero_where(found.is_blind, peak));
  found.shift = zero_where(lz_lt(size, lz_const_like(size, -lz_flash_lowest_bias(LZ_F16) / 4)), peak);
  found.absorbs = lz_ge(size, lz_const_like(size, lz_dtype_of(size) == LZ_F64 ? 0x1p57 : 0x1p28));
  found.bias = lz_sub(bias, found.shift);
  return found;
}

// The log-sum-exp that goes with the level mask. Where the shift has absorbed it, the bias alone decides it.
static lz_value level_log_sum_exp(const mask *level, lz_value log_sum_exp) {
  if (!level->shift) return log_sum_exp;
  lz_value of_bias = lz_log(along_keys(LZ_ADD, lz_exp(level->bias)));
  return from_column(lz_select(level->absorbs, of_bias, lz_sub(as_column(log_sum_exp), level->shift)));
}

// ---- Dropout ----
//
// The call's own dropout will not do: its seed is part of the program, and its offset counts the runs of that
// one call, so a backward call could not find the mask of its forward call. Instead a second call gets a bias
// that also hides the dropped keys. Its weights are those wanted, but for one factor in each row. That
// doubles the kernel's work and moves 8 bytes for each weight, where the plain form makes many passes in
// float32.

static lz_flash without_dropped_keys(lz_flash call, lz_dropout dropout) {
  lz_value hidden = lz_const_like(call.q, lz_flash_lowest_bias(lz_dtype_of(call.q)));
  call.bias = lz_select(lz_dropout_mask(dropout), call.bias ? call.bias : lz_const_like(call.q, 0), hidden);
  return call;
}

static lz_value log_of_kept_share(lz_dropout dropout) { return lz_log1p(lz_neg(dropout.rate)); }

// A mask has an entry for each weight, so each pass makes its own, and only when its turn has come. Otherwise
// XLA would hold those of all layers at once.
static lz_dropout delayed_until(lz_value *awaited, lz_dropout dropout) {
  const lz_value values[] = {*awaited, dropout.query_words};
  *awaited = lz_barrier(values, LZ_COUNT_OF(values));
  dropout.query_words = *awaited + 1;
  return dropout;
}

static bool forward_with_dropout(const lz_flash *call, const lz_attention_operands *in, lz_value log_sum_exp,
                                 lz_value *out_output) {
  const lz_flash kept = without_dropped_keys(*call, delayed_until(&log_sum_exp, in->dropout));
  lz_value output, kept_log_sum_exp;
  if (!lz_flash_forward(&kept, &output, &kept_log_sum_exp)) return false;
  lz_value factor = lz_exp(lz_sub(lz_sub(kept_log_sum_exp, log_sum_exp), log_of_kept_share(in->dropout)));
  *out_output = lz_convert(lz_mul(lz_convert(output, LZ_F32), as_column(factor)), lz_dtype_of(output));
  return true;
}

static lz_value zeros_like(lz_value x) { return lz_zeros(lz_graph_of(x), lz_dtype_of(x), lz_shape_of(x)); }

// The scores' gradient is dropped_weights * (grad v^T) - weights * sum(grad * output). A call with no output
// gives the first term, and one with no values the second.
static bool backward_with_dropout(const lz_flash *call, const lz_attention_operands *in, lz_value grad,
                                  lz_value output, lz_value log_sum_exp, lz_value *out_grads) {
  const lz_dropout dropout = delayed_until(&grad, in->dropout);
  const lz_flash kept = without_dropped_keys(*call, dropout);
  lz_flash all = *call;
  all.v = zeros_like(call->v);
  lz_value second[3];
  if (!lz_flash_backward(&kept, grad, zeros_like(output), lz_add(log_sum_exp, log_of_kept_share(dropout)),
                         out_grads) ||
      !lz_flash_backward(&all, grad, output, log_sum_exp, second))
    return false;
  for (int i = 0; i < 2; i++) out_grads[i] = lz_add(out_grads[i], second[i]);
  return true;
}

// ---- Nodes ----

typedef struct pass {
  lz_lowering lowering;
  uint64_t *hashes;   // By the id of a source value. Twins have the same.
  lz_hash_set masks;  // Those made so far, which lie in the new graph's arena.
} pass;

typedef struct attention {
  const lz_rewriter *rewriter;
  pass *shared;
  const lz_node *node;
  lz_attention_attrs attrs;
  lz_attention_operands in;
  mask level;
} attention;

static uint64_t *hash_values(const lz_graph *graph) {
  uint64_t *hashes = lz_alloc((size_t)graph->value_count * sizeof(uint64_t));
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    for (lz_value value = node->results; value < node->results + node->result_count; value++) {
      hashes[value->id] = lz_hash_without_operands(value);
      for (int j = 0; j < node->operand_count; j++)
        hashes[value->id] = lz_hash64_add(hashes[value->id], hashes[node->operands[j]->id]);
    }
  }
  return hashes;
}

// Made once for all layers and both passes. XLA would simplify the copies in different ways, and keep each.
static mask mask_of(const attention *self) {
  if (!self->in.bias) return (mask){0};
  // Dropout needs a bias in any case.
  lz_value key_count = self->in.dropout.rate ? NULL : key_count_of(&self->in);
  if (key_count) return (mask){.key_count = key_count};
  pass *shared = self->shared;
  if (!shared->hashes) shared->hashes = hash_values(&self->rewriter->source->graph);
  uint64_t key = shared->hashes[lz_attention_operands_of(self->node, self->node->operands).bias->id];
  key = lz_hash64_add(key, (uint64_t)lz_dim(self->in.k, kQueryDim));
  key = lz_hash64_add(key, self->attrs.causal ? (uint64_t)lz_dim(self->in.q, kQueryDim) : 0);
  const mask *known = lz_hash_set_value(&shared->masks, key);
  if (known) return *known;
  mask *made = lz_arena_alloc(&self->rewriter->graph->arena, sizeof(mask));
  *made = level_mask(&self->in, self->attrs.causal);
  lz_hash_set_put(&shared->masks, key, made);
  return *made;
}

// The kernel's scale is part of the program, so one that is an input goes into q. NULL if it is a constant.
static lz_value gain_of(const attention *self, double *out_scale) {
  lz_value scale = self->in.scale;
  *out_scale = lz_is_constant(scale, 1) ? 1 : 1 / sqrt((double)lz_dim(self->in.q, kWidthDim));
  return lz_is_constant(scale, *out_scale) ? NULL : lz_div(scale, lz_const_like(scale, *out_scale));
}

static lz_value times(lz_value x, lz_value gain) { return gain ? lz_mul(x, gain) : x; }

// Keys and values without their repeats, if a backward node's users want no gradient for each repeat.
static void share_heads(const attention *self, lz_flash *call) {
  lz_value k = lz_distinct_heads(self->in.k), v = lz_distinct_heads(self->in.v);
  const int64_t group = lz_dim(self->in.q, kHeadDim) / lz_dim(k, kHeadDim);
  bool shares = group > 1 && lz_dim(k, kHeadDim) == lz_dim(v, kHeadDim);
  for (int i = 1; shares && self->in.grad && i < 3; i++)
    shares = lz_only_head_sums_are_used(self->rewriter, self->node->results + i, group);
  call->k = lz_convert(shares ? k : self->in.k, (lz_dtype)self->attrs.given_dtype);
  call->v = lz_convert(shares ? v : self->in.v, (lz_dtype)self->attrs.given_dtype);
}

static lz_flash call_for(const attention *self, lz_value *out_gain) {
  const lz_dtype dtype = (lz_dtype)self->attrs.given_dtype;
  lz_flash call = {&self->shared->lowering, .key_count = self->level.key_count, .causal = self->attrs.causal,
                   .trains = self->in.grad || self->rewriter->uses[self->node->results[1].id]};
  *out_gain = gain_of(self, &call.scale);
  call.q = zero_where(self->level.absorbs, lz_convert(times(self->in.q, *out_gain), dtype));
  share_heads(self, &call);
  lz_value bias = self->level.bias;
  if (bias) call.bias = lz_convert(lz_max(bias, lz_const_like(bias, lz_flash_lowest_bias(dtype))), dtype);
  return call;
}

static bool forward(const attention *self, lz_value *out_results) {
  lz_value gain, output, log_sum_exp;
  const lz_flash call = call_for(self, &gain);
  if (!lz_flash_forward(&call, &output, &log_sum_exp)) return false;
  if (self->in.dropout.rate && !forward_with_dropout(&call, &self->in, log_sum_exp, &output)) return false;
  const mask *level = &self->level;
  if (level->shift) log_sum_exp = lz_add(log_sum_exp, from_column(level->shift));
  out_results[0] = lz_convert(zero_where(level->is_blind, output), LZ_F32);
  out_results[1] = zero_where(level->is_blind ? from_column(level->is_blind) : NULL, log_sum_exp);
  return true;
}

// A query that sees no key needs no care: its bias is the lowest and its log-sum-exp 0, so its weights are 0.
static bool backward(const attention *self, lz_value *out_results) {
  lz_value gain, grads[3];
  const lz_flash call = call_for(self, &gain);
  const lz_attention_operands *in = &self->in;
  lz_value grad = lz_convert(in->grad, lz_dtype_of(call.q)),
           output = lz_convert(in->output, lz_dtype_of(call.q));
  lz_value log_sum_exp = level_log_sum_exp(&self->level, in->log_sum_exp);
  if (!(in->dropout.rate ? backward_with_dropout(&call, in, grad, output, log_sum_exp, grads)
                         : lz_flash_backward(&call, grad, output, log_sum_exp, grads)))
    return false;
  out_results[0] = times(lz_convert(zero_where(self->level.absorbs, grads[0]), LZ_F32), gain);
  const int64_t group = lz_dim(in->k, kHeadDim) / lz_dim(call.k, kHeadDim);
  for (int i = 1; i < 3; i++) out_results[i] = lz_heads_with_sums(lz_convert(grads[i], LZ_F32), group);
  return true;
}

// With the mask as it was given, each weight of an absorbing row would come out as 1.
static void plain_backward(const attention *self, lz_value *out_results) {
  lz_attention_operands in = self->in;
  in.q = zero_where(self->level.absorbs, in.q);
  in.bias = self->level.bias;
  in.log_sum_exp = level_log_sum_exp(&self->level, in.log_sum_exp);
  lz_value grads = lz_attention_node(&in, self->attrs);
  for (int i = 0; i < 3; i++) out_results[i] = zero_where(i == 0 ? self->level.absorbs : NULL, grads + i);
}

// For a matmul with one row, or any long sum down columns, XLA first writes the values out transposed and in
// float32. Short sums read them where they lie, and the barrier keeps XLA from joining the two stages.
static lz_value mix_for_one_query(lz_value weights, lz_value v) {
  enum { kShortSum = 16 };
  lz_shape shape = lz_shape_of(v);
  const int64_t keys = shape.dims[kQueryDim], parts = (keys + kShortSum - 1) / kShortSum;
  lz_value terms = lz_mul(lz_reshape(weights, lz_shape_collapse(shape, lz_axis(kWidthDim))), v);
  const lz_padding padding[4] = {[kQueryDim] = {.high = parts * kShortSum - keys}};
  shape.dims[kQueryDim] = kShortSum;
  terms = lz_reshape(lz_pad(terms, lz_const_like(v, 0), padding), lz_shape_insert(shape, kQueryDim, parts));
  lz_value sums = lz_sum(terms, lz_axis(kQueryDim + 1));
  sums = lz_barrier(&sums, 1);
  return lz_keep_dims(lz_sum(sums, lz_axis(kQueryDim)), shape, lz_axis(kQueryDim));
}

static bool place(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                  lz_value *out_results) {
  if (node->prim != LZ_ATTENTION && node->prim != LZ_ATTENTION_GRAD)
    return (*out_results = lz_known_head_sums(node, operands)) != NULL;
  attention self = {rewriter, rewriter->context, node, *(const lz_attention_attrs *)lz_node_attrs(node),
                    lz_attention_operands_of(node, operands)};
  if (lz_count(self.in.q) == 0 || lz_count(self.in.k) == 0) return false;
  self.level = mask_of(&self);
  // XLA cannot see into the call to divide it.
  if (!rewriter->source->assignment.is_partitioned &&
      lz_flash_fits(self.shared->lowering.compute_capability, (lz_dtype)self.attrs.given_dtype, &self.in) &&
      (self.in.grad ? backward(&self, out_results) : forward(&self, out_results)))
    return true;
  if (self.in.grad && self.level.shift) {
    plain_backward(&self, out_results);
  } else if (!self.in.grad && lz_dim(self.in.q, kQueryDim) == 1 && lz_dtype_of(self.in.q) == LZ_F32) {
    lz_expand_attention_with(mix_for_one_query, node, operands, out_results);
  } else {
    return false;
  }
  return true;
}

lz_status lz_cuda_place_attention(const lz_program *source, lz_lowering lowering, lz_program **out_program) {
  pass shared = {lowering};
  lz_status status = lz_program_rewrite(source, place, &shared, out_program);
  free(shared.hashes);
  lz_hash_set_release(&shared.masks);
  return status;
}
