// The fused optimizers and the gradient scaler. None of them reads anything back: a step whose gradients
// overflowed is computed all the same, and then not kept.
#include <math.h>

#include "ops/formula.h"
#include "tensor/layout.h"

// Every fused optimizer takes the parameters, the gradients, its own lists, its numbers, and then
// `maximize`, `grad_scale` and `found_inf`.
enum { kParams, kGrads };

typedef struct update {
  lz_call *call;
  int count;  // Of parameters.
  bool maximize;
  lz_value grad_scale, skip, weight_decay;  // Each may be NULL.
  int entry;                                // The parameter in hand.
} update;

static lz_value read_number(lz_call *call, const lz_arg *arg) {
  lz_value x = lz_read_arg(call, arg, lz_wide_dtype(call));
  if (lz_count(x) != 1)
    return lz_fail(call, "needs a single number, not a tensor of %s", LZ_SHOW(lz_shape_of(x)));
  return lz_reshape(x, LZ_SCALAR_SHAPE);
}

static lz_value number(lz_call *call, int index) {
  return lz_arg_is_none(call, index) ? NULL : read_number(call, lz_arg_at(call, index));
}

// `lists` has an LZ_ARG bit for each list in use.
static update begin(lz_call *call, unsigned lists, int weight_decay, int maximize, int grad_scale) {
  update u = {call, lz_arg_at(call, kParams)->count, lz_arg_bool(call, maximize), number(call, grad_scale)};
  for (int i = 0; lists >> i; i++) {
    int count = lists & LZ_ARG(i) ? lz_arg_list(call, i, LZ_ARG_LIST)->count : u.count;
    if (count != u.count) {
      lz_fail(call, "there are %d parameters, but list %d has %d tensors", u.count, i, count);
    }
  }
  lz_value found_inf = number(call, grad_scale + 1);
  if (found_inf) u.skip = lz_equals(found_inf, 1);
  if (!lz_arg_equals(call, weight_decay, 0)) u.weight_decay = number(call, weight_decay);
  return u;
}

static const lz_arg *entry_of(const update *u, int list) { return &lz_arg_at(u->call, list)->list[u->entry]; }

static bool has_entry(const update *u) {
  if (u->entry >= u->count || lz_failed(u->call)) return false;
  lz_decline_if_written(u->call, entry_of(u, kParams));
  return !lz_failed(u->call);
}

static lz_value load(const update *u, int list) {
  return lz_read_arg(u->call, entry_of(u, list), lz_dtype_widen(u->call->dtype));
}

static void store(const update *u, int list, lz_value x) {
  lz_write_arg(u->call, entry_of(u, list), u->skip ? lz_select(u->skip, load(u, list), x) : x);
}

static lz_value term(lz_value a, lz_value b) { return lz_fusible(LZ_MUL, a, b); }

// The unscaled gradient of what is minimized. It includes the weight decay of `param`, unless that is NULL.
static lz_value descent_gradient(const update *u, lz_value param) {
  lz_value grad = load(u, kGrads);
  if (u->grad_scale) {
    grad = lz_div(grad, u->grad_scale);
    store(u, kGrads, grad);
  }
  if (u->maximize) grad = lz_neg(grad);
  return param && u->weight_decay ? lz_add(grad, term(param, u->weight_decay)) : grad;
}

// old * keep + fresh * take
static lz_value blend(lz_value old, lz_value keep, lz_value fresh, lz_value take) {
  lz_value kept = term(old, keep);
  return lz_add(kept, term(fresh, take));
}

// ---- Adam ----

// The host derives these in float64: in float32, 1 - 0.999 has only four good digits.
typedef struct decay {
  lz_value beta, complement, logarithm;
} decay;

static decay arg_decay(lz_call *call, int index) {
  double beta = lz_arg_real(call, index);
  decay d = {lz_derived_number(call, beta)};
  d.complement = lz_derived_number(call, 1 - beta);
  d.logarithm = lz_derived_number(call, log(beta));
  return d;
}

// 1 - beta^step
static lz_value bias_correction(decay d, lz_value step) {
  return lz_neg(lz_expm1(lz_mul(step, d.logarithm)));
}

static bool is_same_tensor(const lz_arg *a, const lz_arg *b) {
  return a->kind == LZ_ARG_TENSOR && b->kind == LZ_ARG_TENSOR &&
         lz_tensor_is_same_view(&a->tensor, &b->tensor);
}

static lz_value adam_step(lz_call *call, bool decoupled) {
  enum {
    kMeans = 2,
    kSquares,
    kPeaks,
    kSteps,
    kLr,
    kBeta1,
    kBeta2,
    kWeightDecay,
    kEps,
    kAmsgrad,
    kMaximize,
    kGradScale
  };
  bool amsgrad = lz_arg_bool(call, kAmsgrad);
  unsigned lists =
      LZ_ARG(kGrads) | LZ_ARG(kMeans) | LZ_ARG(kSquares) | LZ_ARG(kSteps) | (amsgrad ? LZ_ARG(kPeaks) : 0);
  update u = begin(call, lists, kWeightDecay, kMaximize, kGradScale);
  lz_value lr = number(call, kLr), eps = number(call, kEps);
  decay first = arg_decay(call, kBeta1), second = arg_decay(call, kBeta2);
  lz_value shrink = decoupled && u.weight_decay ? lz_one_minus(lz_mul(lr, u.weight_decay)) : NULL;
  lz_value rate = NULL, correction = NULL;  // Shared by the parameters that share a step count.
  for (; has_entry(&u); u.entry++) {
    lz_value param = load(&u, kParams), grad = descent_gradient(&u, decoupled ? NULL : param);
    lz_value mean = blend(load(&u, kMeans), first.beta, grad, first.complement),
             old_square = load(&u, kSquares);
    lz_value square = blend(old_square, second.beta, lz_mul(grad, second.complement), grad);
    store(&u, kMeans, mean);
    store(&u, kSquares, square);
    if (amsgrad) {
      square = lz_max(load(&u, kPeaks), square);
      store(&u, kPeaks, square);
    }
    const lz_arg *count = entry_of(&u, kSteps);
    if (u.entry == 0 || !is_same_tensor(count, count - 1)) {
      lz_value step = read_number(call, count);
      rate = lz_div(lr, bias_correction(first, step));
      correction = bias_correction(second, step);
    }
    lz_value spread = lz_add(lz_sqrt(lz_div(square, correction)), eps);
    lz_value change = lz_fusible(LZ_DIV, lz_mul(rate, mean), spread);
    store(&u, kParams, lz_sub(shrink ? term(param, shrink) : param, change));
  }
  return NULL;
}

static lz_value adam(lz_call *call) { return adam_step(call, false); }
static lz_value adamw(lz_call *call) { return adam_step(call, true); }

// ---- SGD and Adagrad ----

static lz_value sgd(lz_call *call) {
  enum {
    kBuffers = 2,
    kWeightDecay,
    kMomentum,
    kLr,
    kDampening,
    kNesterov,
    kMaximize,
    kIsFirstStep,
    kGradScale
  };
  bool has_momentum = !lz_arg_equals(call, kMomentum, 0);
  update u = begin(call, LZ_ARG(kGrads) | (has_momentum ? LZ_ARG(kBuffers) : 0), kWeightDecay, kMaximize,
                   kGradScale);
  lz_value lr = number(call, kLr), momentum = number(call, kMomentum);
  lz_value undamped = lz_derived_number(call, 1 - lz_arg_real(call, kDampening));
  for (; has_entry(&u); u.entry++) {
    lz_value param = load(&u, kParams), grad = descent_gradient(&u, param);
    if (has_momentum) {
      lz_value buffer =
          lz_arg_bool(call, kIsFirstStep) ? grad : blend(load(&u, kBuffers), momentum, grad, undamped);
      store(&u, kBuffers, buffer);
      grad = lz_arg_bool(call, kNesterov) ? lz_add(grad, term(buffer, momentum)) : buffer;
    }
    store(&u, kParams, lz_sub(param, term(grad, lr)));
  }
  return NULL;
}

static lz_value adagrad(lz_call *call) {
  enum { kSums = 2, kSteps, kLr, kLrDecay, kWeightDecay, kEps, kMaximize, kGradScale };
  update u =
      begin(call, LZ_ARG(kGrads) | LZ_ARG(kSums) | LZ_ARG(kSteps), kWeightDecay, kMaximize, kGradScale);
  lz_value lr = number(call, kLr), lr_decay = number(call, kLrDecay), eps = number(call, kEps);
  for (; has_entry(&u); u.entry++) {
    lz_value param = load(&u, kParams), grad = descent_gradient(&u, param), old_sum = load(&u, kSums);
    lz_value sum = lz_add(old_sum, lz_square(grad)), spread = lz_add(lz_sqrt(sum), eps);
    lz_value earlier_steps = lz_plus(read_number(call, entry_of(&u, kSteps)), -1);
    lz_value rate = lz_div(lr, lz_plus(lz_mul(earlier_steps, lr_decay), 1));
    store(&u, kSums, sum);
    store(&u, kParams, lz_sub(param, lz_div(lz_mul(rate, grad), spread)));
  }
  return NULL;
}

// ---- GradScaler ----

static lz_value scaler_state(lz_call *call, int index, lz_dtype dtype, const char *name) {
  lz_value x = lz_arg_value(call, index);
  if (lz_count(x) == 1 && lz_dtype_of(x) == dtype) return lz_reshape(x, LZ_SCALAR_SHAPE);
  return lz_fail(call, "%s must be one %s, not %s of %s", name, lz_dtype_name(dtype), LZ_SHOW(lz_shape_of(x)),
                 lz_dtype_name(lz_dtype_of(x)));
}

static lz_value is_finite(lz_value x) { return lz_below(lz_abs(x), INFINITY); }

static lz_value check_and_unscale(lz_call *call) {
  const lz_arg *grads = lz_arg_list(call, 0, LZ_ARG_LIST);
  lz_value found_inf = scaler_state(call, 1, LZ_F32, "found_inf"),
           factor = scaler_state(call, 2, LZ_F32, "inv_scale");
  lz_value all_finite = lz_const_int(call->graph, LZ_BOOL, true);
  for (int i = 0; i < grads->count; i++) {
    lz_dtype wide = lz_dtype_widen(lz_arg_dtype(&grads->list[i]));
    if (!lz_dtype_is(wide, LZ_KIND_FLOAT)) return lz_decline(call, "gradients that are not floats");
    lz_value grad = lz_read_arg(call, &grads->list[i], wide);
    all_finite = lz_and(all_finite, lz_reduce(LZ_AND, is_finite(grad), lz_axes_range(0, lz_rank(grad))));
    lz_write_arg(call, &grads->list[i], lz_mul(grad, lz_convert(factor, wide)));
  }
  found_inf = lz_replace_where(lz_not(all_finite), 1, found_inf);
  lz_write_arg(call, lz_arg_at(call, 1), lz_reshape(found_inf, lz_arg_shape(call, 1)));
  return NULL;
}

static lz_value update_scale(lz_call *call) {
  enum { kScale, kStreak, kFoundInf, kGrowth, kBackoff, kInterval };
  lz_value scale = scaler_state(call, kScale, LZ_F32, "the scale");
  lz_value streak = lz_plus(scaler_state(call, kStreak, LZ_I32, "growth_tracker"), 1);
  lz_value overflowed = lz_convert(scaler_state(call, kFoundInf, LZ_F32, "found_inf"), LZ_BOOL);
  lz_value is_due = lz_eq(streak, lz_arg_as(call, kInterval, LZ_I32));
  streak = lz_replace_where(lz_or(overflowed, is_due), 0, streak);
  lz_write_arg(call, lz_arg_at(call, kStreak), lz_reshape(streak, lz_arg_shape(call, kStreak)));
  lz_value grown = lz_mul(scale, lz_arg_as(call, kGrowth, LZ_F32));
  lz_value reduced = lz_mul(scale, lz_arg_as(call, kBackoff, LZ_F32));
  scale = lz_select(overflowed, reduced, lz_select(lz_and(is_due, is_finite(grown)), grown, scale));
  return lz_reshape(scale, lz_arg_shape(call, kScale));
}

// clang-format off
LZ_OP_FAMILY(optimizer,
  {"_fused_adam_", "default tensor_lr", adam, LZ_KIND_FLOAT},
  {"_fused_adamw_", "default tensor_lr", adamw, LZ_KIND_FLOAT},
  {"_fused_sgd_", "default tensor_lr", sgd, LZ_KIND_FLOAT},
  {"_fused_adagrad_", "default tensor_lr", adagrad, LZ_KIND_FLOAT},
  {"_amp_foreach_non_finite_check_and_unscale_", "default", check_and_unscale, LZ_KIND_ANY},
  {"_amp_update_scale_", "default", update_scale, LZ_KIND_ANY})
