#include "backends/xla/passes/cuda_flash.h"

enum { kBatchDim, kHeadDim, kLengthDim, kWidthDim };
enum { kAmpere = 80, kHopper = 90, kBlackwell = 100, kBlackwellUltra = 103 };
enum { kWidthStep = 8, kNarrow = 128, kWide = 256, kKeyTile = 128, kMostBlocks = 65535 };

// ---- What fits ----

static bool has_kernel(int compute_capability, int64_t width, const lz_attention_operands *in) {
  if (compute_capability < kAmpere || width % kWidthStep || width > kWide) return false;
  if (!in->grad || width <= kNarrow || compute_capability == kHopper) return true;
  // Before 9.23 cuDNN refuses this one. Its gradients with a mask have needed mending.
  return (compute_capability == kBlackwell || compute_capability == kBlackwellUltra) && width == kWide &&
         !in->bias && !in->dropout.rate;
}

// The kernels overrun an operand of 2^31 elements. This leaves room for padding.
static bool is_addressable(int64_t slices, int64_t rows, int64_t columns) {
  return (double)slices * (double)(rows + kKeyTile) * (double)(columns + kKeyTile) < INT32_MAX;
}

bool lz_flash_fits(int compute_capability, lz_dtype dtype, const lz_attention_operands *in) {
  const int64_t batch = lz_dim(in->q, kBatchDim), heads = lz_dim(in->q, kHeadDim);
  const int64_t queries = lz_dim(in->q, kLengthDim), keys = lz_dim(in->k, kLengthDim);
  const int64_t width = lz_dim(in->q, kWidthDim);
  if ((dtype != LZ_BF16 && dtype != LZ_F16) || lz_count(in->q) == 0) return false;
  if (width != lz_dim(in->v, kWidthDim) || !has_kernel(compute_capability, width, in)) return false;
  // One query gets kernels of its own, which have given wrong outputs on Blackwell and NaN gradients on
  // Hopper.
  if (queries < 2 || keys < 2 || batch > kMostBlocks || heads > kMostBlocks) return false;
  int64_t bias_slices = in->bias ? lz_dim(in->bias, kBatchDim) * lz_dim(in->bias, kHeadDim) : 0;
  if (in->dropout.rate) bias_slices = batch * heads;
  return batch * heads * (lz_max64(queries, keys) + kKeyTile) * width < INT32_MAX &&
         is_addressable(bias_slices, queries, keys);
}

double lz_flash_lowest_bias(lz_dtype dtype) { return dtype == LZ_F16 ? -0x1p15 : -0x1p22; }

// ---- Lengths ----

static int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// With a bias, the backward kernel needs even lengths. The forward call gets the same operands, so that they
// are made once.
static int64_t padded_queries(const lz_flash *call) {
  return round_up(lz_dim(call->q, kLengthDim), call->bias && call->trains ? 2 : 1);
}

// It also fails to hide the rest of a tile that is exactly half full, and gives NaN if the true scores are
// low. Blackwell has given wrong outputs for masks of uneven sizes, so it gets only whole tiles.
static int64_t padded_keys(const lz_flash *call) {
  const int64_t keys = lz_dim(call->k, kLengthDim), even = round_up(keys, 2);
  if (call->bias && call->lowering->compute_capability >= kBlackwell) return round_up(keys, kKeyTile);
  if (!call->bias || !call->trains) return keys;
  return even % kKeyTile == kKeyTile / 2 ? round_up(keys, kKeyTile) : even;
}

static lz_value lengthened(lz_value x, int64_t length) {
  const lz_padding padding[4] = {[kLengthDim] = {.high = length - lz_dim(x, kLengthDim)}};
  return lz_pad(x, lz_const_like(x, 0), padding);
}

static lz_value shortened(lz_value x, lz_value like) {
  const int64_t length = lz_dim(like, kLengthDim);
  return lz_dim(x, kLengthDim) == length ? x : lz_slice_along(x, kLengthDim, 0, length);
}

static lz_value whole_bias(const lz_flash *call) {
  lz_shape shape = lz_shape_of(call->bias);
  const int64_t queries = shape.dims[2] = lz_dim(call->q, kLengthDim);
  const int64_t keys = shape.dims[3] = lz_dim(call->k, kLengthDim);
  const lz_padding padding[4] = {
      [2] = {.high = padded_queries(call) - queries}, [3] = {.high = padded_keys(call) - keys}};
  lz_value hidden = lz_const_like(call->bias, lz_flash_lowest_bias(lz_dtype_of(call->bias)));
  return lz_pad(lz_broadcast(call->bias, shape), hidden, padding);
}

// ---- Layouts ----

// Models split their heads from [batch, length, heads * width], and join them the same way. But an input of
// the step, such as a cache of keys, is row-major.
static bool interleaves_heads(lz_value x) {
  for (;;) {
    const lz_node *node = x->node;
    switch (node->prim) {
      case LZ_INPUT: return false;
      case LZ_BARRIER: x = node->operands[x - node->results]; break;
      case LZ_SELECT: x = node->operands[1]; break;
      case LZ_CONVERT:
      case LZ_SLICE:
      case LZ_SLICE_UPDATE:
      case LZ_SCATTER:
      case LZ_CONCAT: x = node->operands[0]; break;
      default: return true;
    }
  }
}

// ---- Calls ----

// Fills in the first three operands, and may add two. NULL if it is refused.
static lz_value add_call(const lz_flash *call, bool is_backward, lz_value *operands, int operand_count) {
  lz_cudnn_attention_attrs attrs = {is_backward, call->bias != NULL, call->key_count != NULL, call->causal,
                                    .scale = call->scale};
  const lz_value given[] = {call->q, call->k, call->v};
  lz_type types[3];
  for (int i = 0; i < 3; i++) {
    attrs.interleaves_heads[i] = interleaves_heads(given[i]);
    operands[i] = lengthened(given[i], i == 0 ? padded_queries(call) : padded_keys(call));
    types[i] = *operands[i]->type;
  }
  if (!is_backward) types[1] = lz_type_make(LZ_F32, lz_shape_from(types[0].shape.dims, 3));
  lz_graph *graph = lz_graph_of(call->q);
  if (call->key_count) {
    const lz_shape batch = LZ_SHAPE(lz_dim(call->q, kBatchDim));
    operands[operand_count++] = lz_broadcast(lz_const_int(graph, LZ_I32, padded_queries(call)), batch);
    operands[operand_count++] = lz_broadcast(call->key_count, batch);
  }
  lz_value results = lz_graph_add(graph, &(lz_node_spec){LZ_CUDNN_ATTENTION, operands, operand_count,
                                                         LZ_ATTRS(attrs), types, is_backward ? 3 : 2});
  const lz_lowering *lowering = call->lowering;
  return graph->error || (lowering->refuses && lowering->refuses(lowering->context, results->node)) ? NULL
                                                                                                    : results;
}

bool lz_flash_forward(const lz_flash *call, lz_value *out_output, lz_value *out_log_sum_exp) {
  lz_value operands[6] = {[3] = call->bias ? whole_bias(call) : NULL};
  lz_value results = add_call(call, /*is_backward=*/false, operands, call->bias ? 4 : 3);
  if (!results) return false;
  *out_output = shortened(results, call->q);
  *out_log_sum_exp = shortened(results + 1, call->q);
  return true;
}

bool lz_flash_backward(const lz_flash *call, lz_value grad, lz_value output, lz_value log_sum_exp,
                       lz_value *out_grads) {
  const int64_t queries = padded_queries(call);
  lz_value operands[9] = {[3] = lengthened(log_sum_exp, queries), lengthened(grad, queries)};
  int count = 5;
  if (call->bias) operands[count++] = whole_bias(call);
  operands[count++] = lengthened(output, queries);
  lz_value grads = add_call(call, /*is_backward=*/true, operands, count);
  if (!grads) return false;
  for (int i = 0; i < 3; i++) out_grads[i] = shortened(grads + i, i == 0 ? call->q : call->k);
  return true;
}
