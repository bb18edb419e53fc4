// The arithmetic around cuDNN's attention. Each call is given its meaning in plain nodes, and the whole
// rewritten program is compared with attention in float64.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/backend.h"
#include "backends/xla/passes/cuda.h"
#include "cudnn_meaning.h"
#include "ir/composite.h"
#include "kernels_support.h"

typedef enum mask_kind {
  kNoMask,
  kBoolean,        // With queries that see no key.
  kInfinite,       // The same, as numbers whose values the pass cannot see.
  kBiased,         // Small numbers.
  kLowThroughout,  // Some rows are near -10,000.
  kLowestFloat,    // Some rows have nothing else.
  kPadding,
  kMaskKinds
} mask_kind;

typedef enum sharing {
  kOwnHeads,
  kRepeated,
  kRepeatedBeforeSwap,
  kSplitAfterSwap,
  kEachRepeatWanted,
  kSharings
} sharing;
typedef enum refusal { kNoRefusal, kForwardRefused, kBackwardRefused, kRefusals } refusal;

typedef struct example {
  lz_dtype dtype;
  int compute_capability;
  int64_t batch, heads, group, queries, keys, width;
  lz_shape mask_shape;
  mask_kind mask;
  sharing shares;
  refusal refused;
  bool causal, has_own_scale, has_dropout, repeats_mask;
  uint64_t seed;
} example;

enum { kOutput, kLogSumExp, kQueryGrad, kKeyGrad, kValueGrad, kResults };

// ---- Programs. Their inputs are drawn inside them, so each example's are the same in all. ----

static lz_value word(lz_graph *graph, uint64_t value) { return lz_const_int(graph, LZ_U64, (int64_t)value); }

// Multiples of 1/32 in [-2, 2), which both 16-bit floats hold.
static lz_value numbers(lz_graph *graph, const example *e, uint64_t stream, lz_shape shape) {
  lz_value bits = lz_random_bits(word(graph, e->seed), word(graph, stream), LZ_U32, shape);
  lz_value x = lz_convert(lz_shift_right(bits, lz_const_like(bits, 25)), LZ_F32);
  return lz_sub(lz_mul(x, lz_const_like(x, 1.0 / 32)), lz_const_like(x, 2));
}

static lz_value above(lz_value x, double bound) { return lz_gt(x, lz_const_like(x, bound)); }

static lz_shape key_shape(const example *e) { return LZ_SHAPE(e->batch, e->heads, e->keys, e->width); }

// With its heads in groups, along dimension group_dim.
static int group_dim(const example *e) { return e->shares == kRepeatedBeforeSwap ? 3 : 2; }
static lz_shape grouped_shape(const example *e) {
  const int64_t groups = e->heads / e->group;
  return e->shares == kRepeatedBeforeSwap ? LZ_SHAPE(e->batch, e->keys, groups, e->group, e->width)
                                          : LZ_SHAPE(e->batch, groups, e->group, e->keys, e->width);
}

static lz_value keys_or_values(lz_graph *graph, const example *e, uint64_t stream, lz_dtype wide) {
  const lz_shape grouped = grouped_shape(e);
  lz_value x = numbers(graph, e, stream, lz_shape_collapse(grouped, lz_axis(group_dim(e))));
  x = lz_broadcast(lz_convert(x, e->dtype), grouped);
  x = e->shares == kRepeatedBeforeSwap
          ? lz_swap_dims(lz_reshape(x, LZ_SHAPE(e->batch, e->keys, e->heads, e->width)), 1, 2)
          : lz_reshape(x, key_shape(e));
  return lz_convert(x, wide);
}

static lz_value summed_heads(const example *e, lz_value grad) {
  if (e->shares == kOwnHeads || e->shares == kEachRepeatWanted) return grad;
  if (e->shares == kSplitAfterSwap) {
    grad = lz_reshape(lz_swap_dims(grad, 1, 2),
                      LZ_SHAPE(e->batch, e->keys, e->heads / e->group, e->group, e->width));
    grad = lz_transpose(grad, LZ_SHAPE(0, 2, 3, 1, 4));
  }
  if (e->shares == kRepeatedBeforeSwap) grad = lz_swap_dims(grad, 1, 2);
  return lz_sum(lz_reshape(grad, grouped_shape(e)), lz_axis(group_dim(e)));
}

static lz_value padding_mask(lz_graph *graph, const example *e, lz_dtype wide) {
  lz_value count = lz_const_int(graph, LZ_I32, 1 + (int64_t)(e->seed % (uint64_t)e->keys));
  lz_value is_true = lz_lt(lz_iota(graph, LZ_I32, LZ_SHAPE(e->keys), 0), count);
  lz_value zero = lz_constant(graph, wide, lz_scalar_real(0));
  return lz_select(lz_reshape(is_true, LZ_SHAPE(1, 1, 1, e->keys)), zero, lz_const_like(zero, -INFINITY));
}

static lz_value mask_of(lz_graph *graph, const example *e, lz_dtype wide) {
  if (e->mask == kPadding) return padding_mask(graph, e, wide);
  lz_value x = numbers(graph, e, 10, e->mask_shape), zero = lz_const_like(x, 0);
  lz_value is_usual_row = above(numbers(graph, e, 11, lz_shape_collapse(e->mask_shape, lz_axis(3))), -1);
  lz_value sees = lz_and(above(x, -0.5), is_usual_row);
  const double lowest = e->dtype == LZ_F16 ? -65504 : -0x1.fep127;
  lz_value mask = x;
  if (e->mask == kBoolean || e->mask == kInfinite) mask = lz_select(sees, zero, lz_const_like(x, -INFINITY));
  if (e->mask == kLowestFloat) mask = lz_select(sees, zero, lz_const_like(x, lowest));
  if (e->mask == kLowThroughout)
    mask = lz_select(is_usual_row, x, lz_add(lz_mul(x, lz_const_like(x, 8)), lz_const_like(x, -1e4)));
  if (e->mask != kBoolean) mask = lz_convert(mask, e->dtype);
  lz_shape shape = e->mask_shape;
  if (e->repeats_mask) shape.dims[1] = e->heads;
  return lz_convert(lz_broadcast(mask, shape), wide);
}

static lz_attention_operands operands_of(lz_graph *graph, const example *e, lz_dtype wide) {
  lz_value q = lz_convert(numbers(graph, e, 0, LZ_SHAPE(e->batch, e->heads, e->queries, e->width)), wide);
  lz_attention_operands in = {
      .q = q,
      .k = keys_or_values(graph, e, 1, wide),
      .v = keys_or_values(graph, e, 2, wide),
      .scale = lz_const_like(q, e->has_own_scale ? 0.21875 : 1 / sqrt((double)e->width)),
      .bias = e->mask ? mask_of(graph, e, wide) : NULL};
  if (e->has_dropout)
    in.dropout = lz_draw_dropout(word(graph, e->seed), word(graph, 20), lz_const_like(q, 0.25),
                                 LZ_SHAPE(e->batch, e->heads, e->queries, lz_dim(in.k, 2)));
  return in;
}

static lz_program *finish(lz_program *program, const lz_value *results) {
  for (int i = 0; i < kResults; i++)
    LZ_PUSH(program->outputs, (lz_program_output){lz_convert(results[i], LZ_F64), .donor = -1});
  CHECK_OK(lz_graph_take_error(&program->graph));
  return program;
}

static lz_value grad_of(const example *e, lz_value output) {
  return lz_convert(numbers(lz_graph_of(output), e, 3, lz_shape_of(output)), lz_dtype_of(output));
}

// As the operators record it.
static lz_program *recorded(const example *e) {
  lz_program *program = lz_program_create();
  const lz_attention_attrs attrs = {e->causal, e->dtype};
  lz_attention_operands in = operands_of(&program->graph, e, LZ_F32);
  lz_value forward = lz_attention_node(&in, attrs);
  in = operands_of(&program->graph, e, LZ_F32);
  in.output = lz_convert(lz_convert(forward, e->dtype), LZ_F32);
  in.log_sum_exp = forward + 1;
  in.grad = grad_of(e, forward);
  lz_value grads = lz_attention_node(&in, attrs);
  return finish(program, (lz_value[]){in.output, forward + 1, grads, summed_heads(e, grads + 1),
                                      summed_heads(e, grads + 2)});
}

static lz_value transposed(lz_value x) { return lz_swap_dims(x, 2, 3); }
static lz_value per_row(lz_prim combiner, lz_value x) {
  return lz_keep_dims(lz_reduce(combiner, x, lz_axis(3)), lz_shape_of(x), lz_axis(3));
}

// From the formulas, with no use of the log-sum-exp.
static lz_program *exact_program(const example *e) {
  lz_program *program = lz_program_create();
  const lz_attention_operands in = operands_of(&program->graph, e, LZ_F64);
  lz_value zero = lz_const_like(in.q, 0), one = lz_const_like(in.q, 1);
  lz_value scores = lz_mul(lz_matmul(in.q, transposed(in.k)), in.scale);
  if (in.bias) scores = lz_add(scores, in.bias);
  if (e->causal) scores = lz_hide_later_keys(scores);
  lz_value peak = per_row(LZ_MAX, scores), sees = above(peak, -INFINITY);
  peak = lz_select(sees, peak, zero);
  lz_value weights = lz_exp(lz_sub(scores, peak)), total = lz_select(sees, per_row(LZ_ADD, weights), one);
  weights = lz_div(weights, total);
  lz_value factors =
      e->has_dropout ? lz_select(lz_dropout_mask(in.dropout), lz_const_like(one, 4.0 / 3), zero) : one;
  lz_value dropped = lz_mul(weights, factors), output = lz_matmul(dropped, in.v), grad = grad_of(e, output);
  lz_value weights_grad = lz_mul(lz_matmul(grad, transposed(in.v)), factors);
  lz_value scores_grad =
      lz_mul(weights, lz_sub(weights_grad, per_row(LZ_ADD, lz_mul(weights, weights_grad))));
  // Where the mask has absorbed the scores, the output does not depend on them.
  scores_grad = lz_select(above(peak, -1e30), lz_mul(scores_grad, in.scale), zero);
  return finish(program, (lz_value[]){output, lz_add(peak, lz_log(total)), lz_matmul(scores_grad, in.k),
                                      summed_heads(e, lz_matmul(transposed(scores_grad), in.q)),
                                      summed_heads(e, lz_matmul(transposed(dropped), grad))});
}

// ---- Running ----

static lz_backend *executor;

static void run(const lz_program *program, double **out_results) {
  lz_prepared prepared;
  lz_outcome outputs[kResults] = {0};
  CHECK_OK(executor->prepare(executor, program, &prepared));
  CHECK_OK(executor->launch(executor, &(lz_run){prepared.executable, 0, 1, 0, kResults, NULL, outputs}));
  for (int i = 0; i < kResults; i++) {
    const lz_type *type = program->outputs.items[i].value->type;
    out_results[i] = lz_alloc((size_t)lz_type_bytes(type));
    CHECK_OK(executor->buffers->download(executor, outputs[i].buffer, type, out_results[i]));
    executor->buffers->release(executor, outputs[i].buffer);
  }
  executor->release_executable(executor, prepared.executable);
}

static bool refuses(void *context, const lz_node *call) {
  const example *e = context;
  const lz_cudnn_attention_attrs *attrs = lz_node_attrs(call);
  return e->refused == (attrs->is_backward ? kBackwardRefused : kForwardRefused);
}

static void check_calls(const example *e, const lz_program *program) {
  int counts[2] = {0}, *uses = lz_program_count_uses(program);
  for (int i = 0; i < program->graph.nodes.count; i++) {
    const lz_node *node = program->graph.nodes.items[i];
    if (!lz_node_is_used(node, uses)) continue;
    CHECK(node->prim != LZ_PAD || ((const lz_padding *)lz_node_attrs(node))[1].interior == 0);
    if (node->prim != LZ_CUDNN_ATTENTION) continue;
    const lz_cudnn_attention_attrs *attrs = lz_node_attrs(node);
    counts[attrs->is_backward]++;
    const bool repeats = attrs->is_backward && e->shares == kEachRepeatWanted;
    CHECK(lz_dim(node->operands[1], 1) == (repeats ? e->heads : e->heads / e->group));
    CHECK(attrs->has_lengths == (e->mask == kPadding && !e->has_dropout));
    if (attrs->has_lengths) CHECK(!attrs->has_bias);
    if (e->mask && !e->has_dropout && !attrs->has_lengths)
      CHECK(lz_dim(node->operands[attrs->is_backward ? 5 : 3], 1) == e->mask_shape.dims[1]);
  }
  const int each = e->queries == 1 ? 0 : 1 + e->has_dropout;
  CHECK(counts[0] == (e->refused == kForwardRefused ? 0 : each));
  CHECK(counts[1] == (e->refused == kBackwardRefused ? 0 : each));
  free(uses);
}

static double worst[2][kResults];  // Without dropout and with it, in roundings.

// The log-sum-exp is judged by each element, and the rest by their norms.
static void check_result(const example *e, int which, const double *actual, const double *expected,
                         int64_t count) {
  double error = 0, norm = 0;
  for (int64_t i = 0; i < count; i++) {
    CHECK(isfinite(actual[i]));
    const double difference = actual[i] - expected[i];
    if (which == kLogSumExp) {
      CHECK_THAT(fabs(difference) <= (e->has_own_scale ? 0.02 : 1e-5) + 0x1p-22 * fabs(expected[i]),
                 "example %d: a log-sum-exp is %g, not %g", (int)e->seed, actual[i], expected[i]);
    }
    error += difference * difference;
    norm += expected[i] * expected[i];
  }
  if (which == kLogSumExp) return;
  // Beside a float16 mask of -65504, float32 holds the log-sum-exp only to 2^-9.
  const bool is_coarse = e->dtype == LZ_F16 && e->mask == kLowestFloat;
  const double rounding = e->dtype == LZ_BF16 || is_coarse ? 0x1p-8 : 0x1p-11;
  // The terms of a gradient are about 1, also where they cancel, as for a query that sees one key.
  const double roundings = sqrt(error / fmax(norm, (double)count)) / rounding;
  worst[e->has_dropout][which] = fmax(worst[e->has_dropout][which], roundings);
  // With dropout, two gradients are rounded before their difference is taken.
  CHECK_THAT(roundings < (e->has_dropout && which != kOutput ? 5 : 2.5),
             "example %d: result %d is off by %g roundings", (int)e->seed, which, roundings);
}

static void check_example(example *e) {
  lz_program *source = recorded(e), *exact_form = exact_program(e), *placed = NULL, *runnable = NULL;
  CHECK_OK(lz_cuda_place_attention(source, (lz_lowering){LZ_TARGET_CUDA, e->compute_capability, refuses, e},
                                   &placed));
  check_calls(e, placed);
  CHECK_OK(lz_program_rewrite(placed, give_cudnn_its_meaning, NULL, &runnable));
  double *actual[kResults], *expected[kResults];
  run(runnable, actual);
  run(exact_form, expected);
  for (int i = 0; i < kResults; i++) {
    check_result(e, i, actual[i], expected[i], lz_count(source->outputs.items[i].value));
    free(actual[i]);
    free(expected[i]);
  }
  lz_program *programs[] = {source, exact_form, placed, runnable};
  for (int i = 0; i < LZ_COUNT_OF(programs); i++) lz_program_release(programs[i]);
}

// Every mask with every refusal, with and without dropout. The rest is random.
static example example_of(int number) {
  example e = {.dtype = one_in(2) ? LZ_BF16 : LZ_F16,
               .compute_capability = one_in(6) ? 100 : 90,
               .batch = random_int(1, 2),
               .queries = one_in(12) ? 1 : random_int(4, 11),
               .keys = one_in(8) ? random_int(63, 64) : random_int(4, 11),
               .width = 8 * random_int(1, 2),
               .mask = (mask_kind)(number % kMaskKinds),
               .shares = (sharing)random_int(0, kSharings - 1),
               .refused = (refusal)(number / kMaskKinds % kRefusals),
               .causal = one_in(3),
               .has_own_scale = one_in(3),
               .has_dropout = number / kMaskKinds / kRefusals % 2,
               .repeats_mask = one_in(4),
               .seed = (uint64_t)number};
  e.group = e.shares == kOwnHeads ? 1 : random_int(2, 3);
  e.heads = e.group * random_int(1, 2);
  e.mask_shape =
      LZ_SHAPE(one_in(2) ? e.batch : 1, one_in(3) ? e.heads : 1, one_in(3) ? 1 : e.queries, e.keys);
  return e;
}

int main(void) {
  executor = lz_cpu_backend_create(1, /*is_tuned=*/false, NULL);
  for (int number = 0; number < 6 * kMaskKinds * kRefusals * 2; number++) {
    example e = example_of(number);
    check_example(&e);
  }
  for (int i = 0; i < 2; i++) {
    printf(
        "%s dropout, the output is off by up to %.2f roundings, and the gradients by %.2f, %.2f and %.2f\n",
        i ? "With" : "Without", worst[i][kOutput], worst[i][kQueryGrad], worst[i][kKeyGrad],
        worst[i][kValueGrad]);
  }
  return 0;
}
