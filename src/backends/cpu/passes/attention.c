// Places attention and its gradient.
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"

static lz_value floats(lz_value x) { return lz_convert(x, LZ_F32); }

static void set_results(const lz_node *node, lz_value first, lz_value *out_results) {
  for (int i = 0; i < node->result_count; i++)
    out_results[i] = lz_convert(first + i, lz_dtype_of(node->results + i));
}

// The array in which the rows of [batch, heads, rows, width] lie, each of them contiguous.
static lz_value read_heads(lz_value x, lz_head_layout *out_layout) {
  lz_strided view = lz_strided_trace(x);
  if (view.strides[3] != 1 && lz_dim(x, 3) > 1) view = lz_strided_whole(x);
  *out_layout = (lz_head_layout){view.offset, view.strides[0], view.strides[1], view.strides[2]};
  return floats(view.base);
}

// Models split their heads from [batch, rows, heads * width], and join them the same way. A result is written
// in that order if the queries came in it, so that joining costs nothing.
static bool heads_interleave(const lz_heads *heads) { return heads->q.head < heads->q.row; }

static lz_type write_heads(const lz_heads *heads, lz_value like, lz_head_layout *out_layout) {
  const int64_t count = heads->heads, rows = lz_dim(like, 2), width = lz_dim(like, 3);
  const bool interleave = heads_interleave(heads);
  *out_layout = (lz_head_layout){0, count * rows * width, interleave ? width : rows * width,
                                 interleave ? count * width : width};
  return LZ_FLOATS(interleave ? LZ_SHAPE(heads->batch, rows, count, width) : lz_shape_of(like));
}

bool lz_place_attention(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  if (node->prim != LZ_ATTENTION && node->prim != LZ_ATTENTION_GRAD) return false;
  const int first = node->prim == LZ_ATTENTION ? 0 : 3;  // Of q, k, v, scale and bias.
  lz_value q = operands[first], k = operands[first + 1], v = operands[first + 2],
           inputs[LZ_CALL_MAX_OPERANDS];
  const lz_attention_attrs *attrs = lz_node_attrs(node);
  lz_heads heads = {lz_dim(q, 0), lz_dim(q, 1), lz_dim(q, 2), lz_dim(k, 2),
                    lz_dim(q, 3), lz_dim(v, 3), attrs->causal};
  inputs[first] = read_heads(q, &heads.q);
  inputs[first + 1] = read_heads(k, &heads.k);
  inputs[first + 2] = read_heads(v, &heads.v);
  inputs[first + 3] = floats(operands[first + 3]);
  if (node->operand_count > first + 4) {
    const lz_shape scores = LZ_SHAPE(heads.batch, heads.heads, heads.queries, heads.keys);
    inputs[first + 4] = read_heads(lz_broadcast(operands[first + 4], scores), &heads.bias);
  }

  lz_type types[LZ_CALL_MAX_RESULTS];
  if (node->prim == LZ_ATTENTION) {
    types[0] = write_heads(&heads, node->results, &heads.out);
    types[1] = LZ_FLOATS(lz_shape_of(node->results + 1));
  } else {
    inputs[0] = read_heads(operands[0], &heads.dout);
    inputs[1] = read_heads(operands[1], &heads.out);
    inputs[2] = floats(operands[2]);
    types[0] = write_heads(&heads, q, &heads.dq);
    types[1] = write_heads(&heads, k, &heads.dk);
    types[2] = write_heads(&heads, v, &heads.dv);
  }
  const lz_node_spec spec = {.operands = inputs,
                             .operand_count = node->operand_count,
                             .types = types,
                             .type_count = node->result_count};
  set_results(node, lz_place_call(first ? LZ_CALL_ATTENTION_GRADIENT : LZ_CALL_ATTENTION, &heads, &spec),
              out_results);
  for (int i = 0; heads_interleave(&heads) && i < (first ? 3 : 1); i++)
    out_results[i] = lz_swap_dims(out_results[i], 1, 2);
  return true;
}
