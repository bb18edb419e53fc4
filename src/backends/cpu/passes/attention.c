// Places attention and its gradient, so that they read their operands as and where they are stored.
#include "backends/cpu/passes/fusion_ops.h"
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"

enum { HEAD_DIM = 1, ROW_DIM = 2, COL_DIM = 3 };

// ---- Operands ----

static lz_value floats(lz_value x) { return lz_convert(x, LZ_F32); }

// An array, and where the rows of [batch, heads / group, rows, width] lie in it.
typedef struct {
  lz_value array;
  lz_head_layout layout;
  int64_t group;
} stored_heads;

static stored_heads heads_in(const lz_strided *view, int row_dim, int64_t group) {
  const int64_t *strides = view->strides;
  return (stored_heads){
      view->base,
      {view->offset, strides[0], strides[1], strides[row_dim], lz_element_of(lz_dtype_of(view->base))},
      group};
}

static bool has_contiguous_rows(lz_value x, const lz_strided *view) {
  return lz_dim(x, -1) == 1 || view->strides[lz_rank(x) - 1] == 1;
}

static stored_heads read_heads(lz_value x) {
  lz_strided view = lz_strided_trace_widened(x);
  if (!has_contiguous_rows(x, &view)) view = lz_strided_whole(lz_before_widening(x));
  return heads_in(&view, ROW_DIM, 1);
}

// Strides cannot say that each head is repeated, until the heads are split into groups.
static stored_heads read_repeated_heads(lz_value x) {
  lz_value joined = lz_before_widening(x);
  lz_value apart = joined->node->prim == LZ_RESHAPE ? joined->node->operands[0] : NULL;
  for (int dim = 0; apart && dim < lz_rank(apart); dim++) {
    const int64_t group = lz_dim(apart, dim), heads = lz_dim(x, HEAD_DIM);
    if (group == 1 || heads % group || lz_strided_trace_widened(apart).strides[dim]) continue;
    lz_value split = lz_reshape(
        apart, LZ_SHAPE(lz_dim(x, 0), heads / group, group, lz_dim(x, ROW_DIM), lz_dim(x, COL_DIM)));
    const lz_strided view = lz_strided_trace_widened(split);
    if (view.strides[HEAD_DIM + 1] == 0 && has_contiguous_rows(split, &view))
      return heads_in(&view, ROW_DIM + 1, group);
  }
  return read_heads(x);
}

// The value of rank 0 that `x` is everywhere, as a float32, or NULL.
static lz_value one_number(lz_value x) {
  lz_value base = lz_strided_trace_widened(x).base;
  return lz_count(base) == 1 ? floats(lz_reshape(base, (lz_shape){0})) : NULL;
}

// A bias that chooses between two numbers is read as its condition. Returns how many inputs it wrote.
static int read_bias(lz_value bias, lz_heads *heads, lz_value *out_inputs) {
  const lz_shape scores = LZ_SHAPE(heads->batch, heads->heads, heads->queries, heads->keys);
  lz_value choice = lz_before_widening(bias->node->prim == LZ_RESHAPE ? bias->node->operands[0] : bias);
  const lz_value *options = choice->node->operands;
  int count = 1;
  if (choice->node->prim == LZ_SELECT && lz_rank(options[0]) > 0 && one_number(options[1]) &&
      one_number(options[2])) {
    bias = lz_reshape(options[0], lz_shape_of(bias));
    out_inputs[count++] = one_number(options[1]);
    out_inputs[count++] = one_number(options[2]);
  }
  const stored_heads stored = read_heads(lz_broadcast(bias, scores));
  heads->bias = stored.layout;
  out_inputs[0] = stored.array;
  return count;
}

// From q, k, v, the scale and perhaps a bias. Returns how many inputs it wrote.
static int read_operands(const lz_node *node, const lz_value *operands, bool has_bias, lz_heads *out_heads,
                         lz_value *out_inputs) {
  const lz_attention_attrs *attrs = lz_node_attrs(node);
  const stored_heads q = read_heads(operands[0]);
  stored_heads k = read_repeated_heads(operands[1]), v = read_repeated_heads(operands[2]);
  if (k.group != v.group) {
    k = read_heads(operands[1]);
    v = read_heads(operands[2]);
  }
  *out_heads = (lz_heads){.batch = lz_dim(operands[0], 0),
                          .heads = lz_dim(operands[0], HEAD_DIM),
                          .queries = lz_dim(operands[0], ROW_DIM),
                          .keys = lz_dim(operands[1], ROW_DIM),
                          .width = lz_dim(operands[0], COL_DIM),
                          .value_width = lz_dim(operands[2], COL_DIM),
                          .causal = attrs->causal,
                          .group = k.group,
                          .q = q.layout,
                          .k = k.layout,
                          .v = v.layout};
  out_inputs[0] = q.array;
  out_inputs[1] = k.array;
  out_inputs[2] = v.array;
  out_inputs[3] = floats(operands[3]);
  return 4 + (has_bias ? read_bias(operands[4], out_heads, out_inputs + 4) : 0);
}

// ---- Results ----

static bool is_attention(const lz_node *node) {
  return node->prim == LZ_ATTENTION || node->prim == LZ_ATTENTION_GRAD;
}

// The 16-bit float to which alone a result of the source is cast, or else float32. An operator casts its
// results at once, so the search is short.
static lz_dtype stored_dtype(const lz_rewriter *rewriter, lz_value result) {
  enum { NODES_SEARCHED = 12 };
  const lz_graph *graph = &rewriter->source->graph;
  int at = 0;
  for (int end = graph->nodes.count; at < end;) {
    const int middle = (at + end) / 2;
    if (graph->nodes.items[middle]->results->id <= result->id) {
      at = middle + 1;
    } else {
      end = middle;
    }
  }
  for (int i = at; rewriter->uses[result->id] == 1 && i < graph->nodes.count && i < at + NODES_SEARCHED;
       i++) {
    lz_value cast = graph->nodes.items[i]->results;
    if (cast->node->prim == LZ_CONVERT && cast->node->operands[0] == result && rewriter->uses[cast->id] &&
        lz_dtype_widen(lz_dtype_of(cast)) == LZ_F32)
      return lz_dtype_of(cast);
  }
  return LZ_F32;
}

// Models split their heads from [batch, rows, heads * width], and join them the same way. A result is written
// in that order if the queries came in it, so that joining costs nothing.
static bool heads_interleave(const lz_heads *heads) { return heads->q.head < heads->q.row; }

static lz_type write_heads(const lz_rewriter *rewriter, const lz_heads *heads, lz_value result,
                           lz_head_layout *out_layout) {
  const int64_t count = heads->heads, rows = lz_dim(result, ROW_DIM), width = lz_dim(result, COL_DIM);
  const bool interleave = heads_interleave(heads);
  const lz_type type =
      lz_type_make(stored_dtype(rewriter, result),
                   interleave ? LZ_SHAPE(heads->batch, rows, count, width) : lz_shape_of(result));
  *out_layout = (lz_head_layout){0, count * rows * width, interleave ? width : rows * width,
                                 interleave ? count * width : width, lz_element_of(type.dtype)};
  return type;
}

bool lz_place_attention(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                        lz_value *out_results) {
  if (node->prim == LZ_CONVERT && is_attention(node->operands[0]->node)) {
    *out_results = lz_convert(operands[0], lz_dtype_of(node->results));  // Undoes the widening below.
    return true;
  }
  if (!is_attention(node) || lz_attention_operands_of(node, operands).dropout.rate) return false;
  const bool is_forward = node->prim == LZ_ATTENTION;
  const int first = is_forward ? 0 : 3;  // Of q, k, v, scale and bias.
  lz_value inputs[LZ_CALL_MAX_OPERANDS];
  lz_heads heads;
  const int count =
      first + read_operands(node, operands + first, node->operand_count > first + 4, &heads, inputs + first);
  lz_type types[3];
  if (is_forward) {
    types[0] = write_heads(rewriter, &heads, node->results, &heads.out);
    types[1] = LZ_FLOATS(lz_shape_of(node->results + 1));
  } else {
    const stored_heads dout = read_heads(operands[0]), out = read_heads(operands[1]);
    heads.dout = dout.layout;
    heads.out = out.layout;
    inputs[0] = dout.array;
    inputs[1] = out.array;
    inputs[2] = floats(operands[2]);
    types[0] = write_heads(rewriter, &heads, node->results, &heads.dq);
    types[1] = write_heads(rewriter, &heads, node->results + 1, &heads.dk);
    types[2] = write_heads(rewriter, &heads, node->results + 2, &heads.dv);
  }
  lz_value results = lz_place_call(
      is_forward ? LZ_CALL_ATTENTION : LZ_CALL_ATTENTION_GRADIENT, &heads,
      &(lz_node_spec){
          .operands = inputs, .operand_count = count, .types = types, .type_count = node->result_count});
  for (int i = 0; i < node->result_count; i++) {
    lz_value x = results + i;
    if (lz_rank(x) == 4 && heads_interleave(&heads)) x = lz_swap_dims(x, HEAD_DIM, ROW_DIM);
    out_results[i] = lz_convert(x, lz_dtype_of(node->results + i));
  }
  return true;
}
