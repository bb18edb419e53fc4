// One step of an LSTM or a GRU, after its products. Gates lie side by side as [batch, gates * width]. A
// step's last result keeps what its gradient needs, in the same way.
#include "ops/formula.h"
#include "ops/layer.h"

// Each step of a sequence records these, so a node saved here is saved many times over.
static void split_gates(lz_value all, int count, lz_value *out_gates) {
  const lz_node *node = all->node;
  const int64_t width = lz_dim(all, 1) / count;
  bool is_joined = node->prim == LZ_CONCAT && node->attrs[0] == 1 && node->operand_count == count;
  for (int i = 0; is_joined && i < count; i++) is_joined = lz_dim(node->operands[i], 1) == width;
  for (int i = 0; i < count; i++)
    out_gates[i] = is_joined ? node->operands[i] : lz_slice_along(all, 1, i * width, width);
}

// False unless the state at argument `state` is a matrix, with `count` times its width at argument `gates`.
static bool has_gates(lz_call *call, int state, int gates, int count) {
  lz_shape shape = lz_arg_shape(call, state);
  if (shape.rank != 2) lz_fail(call, "the state must be [batch, width], not %s", LZ_SHOW(shape));
  return !lz_failed(call) &&
         lz_require_shape(call, gates, LZ_SHAPE(shape.dims[0], count * shape.dims[1]), "gates");
}

// Both cells take (input_gates, hidden_gates, state, input_bias, hidden_bias).
enum { kInputGates, kHiddenGates, kState, kInputBias, kHiddenBias };

static bool is_cell(lz_call *call, int gate_count) {
  lz_require_same_dtype(call, LZ_ARG(kInputGates) | LZ_ARG(kHiddenGates) | LZ_ARG(kState));
  return has_gates(call, kState, kInputGates, gate_count) &&
         has_gates(call, kState, kHiddenGates, gate_count);
}

static lz_value add_bias(lz_call *call, lz_value gates, int bias) {
  if (lz_arg_is_none(call, bias) || !lz_require_shape(call, bias, LZ_SHAPE(lz_dim(gates, 1)), "a bias"))
    return gates;
  return lz_add(gates, lz_arg_wide(call, bias));
}

static lz_value bias_grad(lz_call *call, lz_value gates_grad, int has_bias) {
  return lz_arg_bool(call, has_bias) ? lz_narrow(call, lz_sum(gates_grad, lz_axis(0))) : NULL;
}

// Both from the function's result.
static lz_value logistic_slope(lz_value y, lz_value one) { return lz_mul(y, lz_sub(one, y)); }
static lz_value tanh_slope(lz_value y, lz_value one) { return lz_sub(one, lz_square(y)); }

// ---- LSTM ----

enum { kInput, kForget, kCell, kOutput, kLstmGates };

static lz_value lstm_cell(lz_call *call) {
  if (!is_cell(call, kLstmGates)) return NULL;
  lz_value sums = lz_add(lz_arg_wide(call, kInputGates), lz_arg_wide(call, kHiddenGates)), gates[kLstmGates];
  sums = add_bias(call, add_bias(call, sums, kInputBias), kHiddenBias);
  if (lz_failed(call)) return NULL;
  split_gates(sums, kLstmGates, gates);
  for (int i = 0; i < kLstmGates; i++) gates[i] = lz_unary(i == kCell ? LZ_TANH : LZ_LOGISTIC, gates[i]);
  lz_value kept = lz_mul(gates[kForget], lz_arg_wide(call, kState)),
           cell = lz_add(kept, lz_mul(gates[kInput], gates[kCell]));
  lz_value hidden = lz_mul(gates[kOutput], lz_tanh(cell));
  lz_set_result(call, 1, lz_narrow(call, cell));
  lz_set_result(call, 2, lz_narrow(call, lz_concat(gates, kLstmGates, 1)));
  return hidden;
}

static lz_value gradient_or_zeros(lz_call *call, int index, lz_value like) {
  if (lz_arg_is_none(call, index)) return lz_zeros(call->graph, lz_dtype_of(like), lz_shape_of(like));
  lz_require_shape(call, index, lz_shape_of(like), "a gradient");
  return lz_arg_wide(call, index);
}

// (hidden_grad, cell_grad, old_cell, cell, gates, has_bias)
static lz_value lstm_cell_backward(lz_call *call) {
  if (!has_gates(call, 2, 4, kLstmGates) || !has_gates(call, 3, 4, kLstmGates)) return NULL;
  lz_value gates[kLstmGates], grads[kLstmGates];
  split_gates(lz_arg_wide(call, 4), kLstmGates, gates);
  lz_value squashed = lz_tanh(lz_arg_wide(call, 3)), hidden_grad = gradient_or_zeros(call, 0, squashed);
  lz_value one = lz_const_like(squashed, 1), through_output = lz_mul(hidden_grad, gates[kOutput]);
  lz_value through_hidden = lz_mul(through_output, tanh_slope(squashed, one));
  lz_value cell_grad = lz_add(through_hidden, gradient_or_zeros(call, 1, squashed));
  lz_value factors[kLstmGates] = {gates[kCell], lz_arg_wide(call, 2), gates[kInput], squashed};
  for (int i = 0; i < kLstmGates; i++) {
    lz_value slope = (i == kCell ? tanh_slope : logistic_slope)(gates[i], one);
    grads[i] = lz_mul(lz_mul(i == kOutput ? hidden_grad : cell_grad, factors[i]), slope);
  }
  lz_set_result(call, 1, lz_narrow(call, lz_mul(cell_grad, gates[kForget])));
  lz_value gates_grad = lz_concat(grads, kLstmGates, 1);
  lz_set_result(call, 2, bias_grad(call, gates_grad, 5));
  return gates_grad;
}

// ---- GRU ----

// After its gates it keeps the old state, and the hidden part of the new gate.
enum { kReset, kUpdate, kNew, kGruGates, kOldState = kGruGates, kHiddenPart, kGruKept };

static lz_value gru_cell(lz_call *call) {
  if (!is_cell(call, kGruGates)) return NULL;
  lz_value of_input[kGruGates], of_hidden[kGruGates], kept[kGruKept];
  split_gates(add_bias(call, lz_arg_wide(call, kInputGates), kInputBias), kGruGates, of_input);
  split_gates(add_bias(call, lz_arg_wide(call, kHiddenGates), kHiddenBias), kGruGates, of_hidden);
  for (int i = kReset; i <= kUpdate; i++) kept[i] = lz_logistic(lz_add(of_input[i], of_hidden[i]));
  kept[kHiddenPart] = of_hidden[kNew];
  kept[kNew] = lz_tanh(lz_add(of_input[kNew], lz_mul(kept[kReset], kept[kHiddenPart])));
  kept[kOldState] = lz_arg_wide(call, kState);
  lz_set_result(call, 1, lz_narrow(call, lz_concat(kept, kGruKept, 1)));
  return lz_add(lz_mul(lz_sub(kept[kOldState], kept[kNew]), kept[kUpdate]), kept[kNew]);
}

// (grad, kept, has_bias), to the gradients of all five arguments.
static lz_value gru_cell_backward(lz_call *call) {
  if (!has_gates(call, 0, 1, kGruKept)) return NULL;
  lz_value grad = lz_arg_wide(call, 0), one = lz_const_like(grad, 1), kept[kGruKept], grads[kGruGates];
  split_gates(lz_arg_wide(call, 1), kGruKept, kept);
  lz_value update_grad = lz_mul(grad, lz_sub(kept[kOldState], kept[kNew]));
  lz_value new_grad = lz_mul(grad, lz_sub(one, kept[kUpdate]));
  grads[kUpdate] = lz_mul(update_grad, logistic_slope(kept[kUpdate], one));
  grads[kNew] = lz_mul(new_grad, tanh_slope(kept[kNew], one));
  lz_value reset_grad = lz_mul(grads[kNew], kept[kHiddenPart]);
  grads[kReset] = lz_mul(reset_grad, logistic_slope(kept[kReset], one));
  lz_value input_grad = lz_concat(grads, kGruGates, 1);
  grads[kNew] = lz_mul(grads[kNew], kept[kReset]);
  lz_value hidden_grad = lz_concat(grads, kGruGates, 1);
  lz_set_result(call, kHiddenGates, lz_narrow(call, hidden_grad));
  lz_set_result(call, kState, lz_narrow(call, lz_mul(grad, kept[kUpdate])));
  lz_set_result(call, kInputBias, bias_grad(call, input_grad, 2));
  lz_set_result(call, kHiddenBias, bias_grad(call, hidden_grad, 2));
  return input_grad;
}

// clang-format off
LZ_OP_FAMILY(recurrent,
  {"_thnn_fused_lstm_cell", "default", lstm_cell, LZ_KIND_FLOAT},
  {"_thnn_fused_lstm_cell_backward_impl", "default", lstm_cell_backward, LZ_KIND_FLOAT, 0, LZ_ARG(2)},
  {"_thnn_fused_gru_cell", "default", gru_cell, LZ_KIND_FLOAT},
  {"_thnn_fused_gru_cell_backward", "default", gru_cell_backward, LZ_KIND_FLOAT})
// clang-format on
