// One step of an LSTM, after its products. Gates lie side by side as [batch, 4 * width]: input, forget, cell
// and output. The third result keeps the activated gates for the gradient.
#include "ops/formula.h"
#include "ops/layer.h"

enum { kInput, kForget, kCell, kOutput, kGateCount };

static lz_value gate_of(lz_value gates, int gate) {
  int64_t width = lz_dim(gates, -1) / kGateCount;
  return lz_slice_along(gates, lz_rank(gates) - 1, gate * width, width);
}

// False unless the state at argument `state` is a matrix, with four times its width at argument `gates`.
static bool has_gates(lz_call *call, int state, int gates) {
  lz_shape shape = lz_arg_shape(call, state);
  if (shape.rank != 2) lz_fail(call, "the state must be [batch, width], not %s", LZ_SHOW(shape));
  return !lz_failed(call) &&
         lz_require_shape(call, gates, LZ_SHAPE(shape.dims[0], kGateCount * shape.dims[1]), "gates");
}

// (input_gates, hidden_gates, cell, input_bias, hidden_bias)
static lz_value lstm_cell(lz_call *call) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1) | LZ_ARG(2));
  if (!has_gates(call, 2, 0) || !has_gates(call, 2, 1)) return NULL;
  lz_value sums = lz_add(lz_arg_wide(call, 0), lz_arg_wide(call, 1)), gates[kGateCount];
  for (int bias = 3; bias < 5; bias++) {
    if (!lz_arg_is_none(call, bias) && lz_require_shape(call, bias, LZ_SHAPE(lz_dim(sums, 1)), "a bias"))
      sums = lz_add(sums, lz_arg_wide(call, bias));
  }
  if (lz_failed(call)) return NULL;
  for (int i = 0; i < kGateCount; i++) gates[i] = gate_of(sums, i);
  for (int i = 0; i < kGateCount; i++) gates[i] = lz_unary(i == kCell ? LZ_TANH : LZ_LOGISTIC, gates[i]);
  lz_value kept = lz_mul(gates[kForget], lz_arg_wide(call, 2)),
           cell = lz_add(kept, lz_mul(gates[kInput], gates[kCell]));
  lz_value hidden = lz_mul(gates[kOutput], lz_tanh(cell));
  lz_set_result(call, 1, lz_narrow(call, cell));
  lz_set_result(call, 2, lz_narrow(call, lz_concat(gates, kGateCount, 1)));
  return hidden;
}

static lz_value gradient_or_zeros(lz_call *call, int index, lz_value like) {
  if (lz_arg_is_none(call, index)) return lz_zeros(call->graph, lz_dtype_of(like), lz_shape_of(like));
  lz_require_shape(call, index, lz_shape_of(like), "a gradient");
  return lz_arg_wide(call, index);
}

// (hidden_grad, cell_grad, old_cell, cell, gates, has_bias)
static lz_value lstm_cell_backward(lz_call *call) {
  if (!has_gates(call, 2, 4) || !has_gates(call, 3, 4)) return NULL;
  lz_value all = lz_arg_wide(call, 4), gates[kGateCount], grads[kGateCount];
  for (int i = 0; i < kGateCount; i++) gates[i] = gate_of(all, i);
  lz_value squashed = lz_tanh(lz_arg_wide(call, 3)), hidden_grad = gradient_or_zeros(call, 0, squashed);
  lz_value through_hidden = lz_mul(lz_mul(hidden_grad, gates[kOutput]), lz_one_minus(lz_square(squashed)));
  lz_value cell_grad = lz_add(through_hidden, gradient_or_zeros(call, 1, squashed));
  lz_value factors[kGateCount] = {gates[kCell], lz_arg_wide(call, 2), gates[kInput], squashed};
  for (int i = 0; i < kGateCount; i++) {
    lz_value slope =
        i == kCell ? lz_one_minus(lz_square(gates[i])) : lz_mul(gates[i], lz_one_minus(gates[i]));
    grads[i] = lz_mul(lz_mul(i == kOutput ? hidden_grad : cell_grad, factors[i]), slope);
  }
  lz_set_result(call, 1, lz_narrow(call, lz_mul(cell_grad, gates[kForget])));
  lz_value gates_grad = lz_concat(grads, kGateCount, 1);
  lz_set_result(call, 2, lz_arg_bool(call, 5) ? lz_narrow(call, lz_sum(gates_grad, lz_axis(0))) : NULL);
  return gates_grad;
}

LZ_OP_FAMILY(recurrent,  //
             {"_thnn_fused_lstm_cell", "default", lstm_cell, LZ_KIND_FLOAT},
             {"_thnn_fused_lstm_cell_backward_impl", "default", lstm_cell_backward, LZ_KIND_FLOAT, 0,
              LZ_ARG(2)})
