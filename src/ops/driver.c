#include "ops/driver.h"

#include <string.h>

#include "ops/framing.h"
#include "ops/promotion.h"
#include "ops/state.h"
#include "ops/strides.h"

typedef struct driver {
  lz_call call;
  lz_recording *recording;
  lz_outputs *outputs;
  int out_count;
} driver;

static bool is_pointwise(const lz_call *call) { return call->op->flags & LZ_OP_POINTWISE; }

// ---- Checks ----

static lz_shape broadcast_args(lz_call *call) {
  lz_shape shape = {0};
  for (int i = 0; i < call->arg_count; i++) {
    if (call->args[i].kind != LZ_ARG_TENSOR) continue;
    const lz_tensor *tensor = &call->args[i].tensor;
    lz_shape before = shape;
    if (!lz_shape_broadcast(&shape, tensor->sizes, tensor->rank)) {
      lz_fail(call, "cannot broadcast %s with %s: sizes must match or be 1", LZ_SHOW(before),
              LZ_SHOW(lz_tensor_shape(tensor)));
      break;
    }
  }
  return shape;
}

// As PyTorch judges it: only for dense tensors, since the general question is hard.
static bool overlaps(const lz_tensor *a, const lz_tensor *b) {
  return a->storage == b->storage && lz_span_overlaps(lz_tensor_span(a), lz_tensor_span(b)) &&
         lz_tensor_is_dense(a) && lz_tensor_is_dense(b);
}

static bool overlaps_in_part(const lz_tensor *a, const lz_tensor *b) {
  if (!overlaps(a, b)) return false;
  lz_span a_span = lz_tensor_span(a), b_span = lz_tensor_span(b);
  return a_span.start != b_span.start || a_span.end != b_span.end || a->rank != b->rank ||
         (a->rank && memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) != 0);
}

static void fail_for_shared_memory(lz_call *call) {
  lz_fail(call,
          "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
          "single memory location; clone() the input first");
}

static void check_disjoint(lz_call *call, lz_tensor out, const lz_shape *result) {
  int64_t strides[LZ_MAX_RANK];
  lz_shape shape = lz_tensor_shape(&out);
  if (!lz_shape_equal(&shape, result)) {
    lz_contiguous_strides(result, strides);
    out = (lz_tensor){out.storage, out.dtype, result->rank, result->dims, strides, out.offset};
  }
  for (int i = 0; i < call->arg_count; i++) {
    bool is_list = call->args[i].kind == LZ_ARG_LIST;
    const lz_arg *entries = is_list ? call->args[i].list : &call->args[i];
    for (int j = 0; j < (is_list ? call->args[i].count : 1); j++) {
      if (entries[j].kind == LZ_ARG_TENSOR && overlaps(&out, &entries[j].tensor))
        fail_for_shared_memory(call);
    }
  }
}

static void check_overlap(lz_call *call, const lz_tensor *target) {
  if (call->op->flags & LZ_OP_ALLOWS_OVERLAP) return;
  if (lz_tensor_is_expanded(target)) {
    lz_fail(call,
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location; clone() it first");
  }
  for (int i = 0; i < call->arg_count; i++) {
    if (call->args[i].kind == LZ_ARG_TENSOR && overlaps_in_part(target, &call->args[i].tensor)) {
      fail_for_shared_memory(call);
    }
  }
}

// An `out=` tensor is resized to fit its result, unless it is also an operand.
static void check_resize(lz_call *call, const lz_tensor *target, lz_value value) {
  lz_shape shape = lz_tensor_shape(target);
  if (!is_pointwise(call) || lz_shape_equal(&shape, &value->type->shape)) return;
  for (int i = 0; i < call->arg_count; i++) {
    if (call->args[i].kind != LZ_ARG_TENSOR || call->args[i].tensor.storage != target->storage) continue;
    lz_shape operand = lz_arg_shape(call, i);
    if (call->args[i].tensor.offset == target->offset && lz_shape_equal(&operand, &shape)) {
      lz_fail(call, "cannot write a result of shape %s into an operand of %s", LZ_SHOW(lz_shape_of(value)),
              LZ_SHOW(shape));
    }
  }
}

static lz_value cast_for_target(lz_call *call, lz_value value, const lz_arg *target) {
  if (target->kind != LZ_ARG_TENSOR)
    return lz_fail(call, "the tensor to be written must be on the xla device");
  check_overlap(call, &target->tensor);
  if (call->op->flags & LZ_OP_DISJOINT_OUT) check_disjoint(call, target->tensor, &value->type->shape);
  if (call->form == LZ_FORM_OUT) check_resize(call, &target->tensor, value);
  lz_dtype from = lz_dtype_of(value), to = target->tensor.dtype;
  if (from != to && !((call->op->flags & (LZ_OP_POINTWISE | LZ_OP_CASTS_OUT)) && lz_can_cast(from, to))) {
    // Operators differ in what else they take for `out=`, and the host knows each one's rule.
    if (call->form == LZ_FORM_OUT) return lz_decline(call, "an out= tensor of another dtype");
    return lz_fail(call, "result type %s can't be cast to the desired output type %s", lz_dtype_name(from),
                   lz_dtype_name(to));
  }
  return lz_convert(value, to);
}

// ---- Results ----

// PyTorch's shortcut is for contiguous operands of one shape, where a number counts as one of no dimensions.
// Without it, contiguous operands can still give a dimension of size 1 another stride, which `expand`
// reveals.
static bool gives_contiguous(const lz_call *call, const lz_shape *shape) {
  bool has_one_shape = true;
  for (int i = 0; i < call->arg_count; i++) {
    const lz_arg *arg = &call->args[i];
    if (arg->kind == LZ_ARG_TENSOR) {
      if (!lz_tensor_is_contiguous(&arg->tensor)) return false;
      has_one_shape &= arg->tensor.rank == shape->rank &&
                       (shape->rank == 0 ||
                        memcmp(arg->tensor.sizes, shape->dims, (size_t)shape->rank * sizeof(int64_t)) == 0);
    }
    bool is_operand = (call->op->promotes & LZ_ARG(i)) && !(call->op->flags & LZ_OP_BINDS_NUMBERS);
    if (arg->kind == LZ_ARG_HOST_SCALAR || (arg->kind == LZ_ARG_SCALAR && is_operand)) has_one_shape = false;
  }
  for (int i = 0; !has_one_shape && i < shape->rank; i++) {
    if (shape->dims[i] == 1) return false;
  }
  return true;
}

static void choose_strides(const lz_call *call, int index, const lz_shape *shape, int64_t *out_strides) {
  const lz_shape *chosen = call->state->orders[index];
  const lz_arg *first = lz_arg_at(call, 0);
  lz_shape order;
  if (chosen && chosen->rank == shape->rank) {
    order = *chosen;
  } else if (is_pointwise(call) && !gives_contiguous(call, shape)) {
    order = lz_pointwise_order(call->args, call->arg_count, shape);
  } else if ((call->op->flags & LZ_OP_KEEPS_FORMAT) && index == 0 && first->kind == LZ_ARG_TENSOR &&
             first->tensor.rank == shape->rank && lz_suggests_channels_last(&first->tensor)) {
    order = lz_channels_last_order(shape->rank);
  } else {
    lz_contiguous_strides(shape, out_strides);
    return;
  }
  lz_dense_strides(shape, &order, out_strides);
}

// `framing` is NULL unless the value is a frame.
static void add_output(driver *self, int index, lz_value value, const lz_framing *framing) {
  LZ_RESERVE(*self->outputs, self->outputs->count + 1);
  lz_output *output = &self->outputs->items[self->outputs->count++];
  output->storage = NULL;
  if (!value || lz_failed(&self->call)) return;
  lz_type slice;
  if (framing) slice = lz_type_make(lz_dtype_of(value), lz_framing_result_shape(framing, value));
  const lz_type *type = framing ? &slice : value->type;
  output->dtype = type->dtype;
  output->rank = type->shape.rank;
  output->bytes = lz_type_bytes(type);
  memcpy(output->sizes, type->shape.dims, sizeof(output->sizes));
  choose_strides(&self->call, index, &type->shape, output->strides);
  output->storage = lz_storage_new(self->recording, output->bytes);
  lz_tensor tensor = {output->storage, output->dtype, output->rank, output->sizes, output->strides};
  if (framing) {
    lz_framing_write(framing, &tensor, value);
  } else {
    lz_tensor_write(&tensor, value);
  }
}

static void write_in_place(lz_call *call, lz_value value) {
  const lz_arg *target = lz_arg_at(call, 0);
  value = cast_for_target(call, value, target);
  lz_shape shape = lz_arg_shape(call, 0);
  if (!lz_shape_equal(&shape, &value->type->shape)) {
    lz_fail(call, "cannot write a result of shape %s in place into %s", LZ_SHOW(lz_shape_of(value)),
            LZ_SHOW(shape));
  }
  lz_write_arg(call, target, value);
}

// ---- One call ----

static void lower(lz_call *call) {
  struct lz_call_state *state = call->state;
  state->result_count = 0;
  state->depends_on_sizes = false;
  for (int i = 0; i < kMostResults; i++) {
    state->results[i] = NULL;
    state->orders[i] = NULL;
  }
  call->dtype = lz_promote_args(call);
  if (!lz_dtype_is(call->dtype, call->op->kinds)) lz_decline(call, lz_dtype_name(call->dtype));
  lz_shape shape = is_pointwise(call) ? broadcast_args(call) : LZ_SCALAR_SHAPE;
  if (lz_failed(call)) return;

  lz_value result = call->op->lower(call);
  if (!result) return;
  if (lz_dtype_of(result) == lz_wide_dtype(call)) result = lz_narrow(call, result);
  lz_set_result(call, 0, is_pointwise(call) ? lz_broadcast(result, shape) : result);
}

static void run_call(driver *self) {
  lz_call *call = &self->call;
  lower(call);
  for (int i = 0; i < call->state->result_count && !lz_failed(call); i++) {
    lz_value value = call->state->results[i];
    if (call->form == LZ_FORM_IN_PLACE) {
      if (i == 0 && value) write_in_place(call, value);
      continue;
    }
    if (value && i < self->out_count) value = cast_for_target(call, value, &call->outs[i]);
    add_output(self, i, value, NULL);
  }
}

// False if the call has yet to be recorded.
static bool run_in_frame(driver *self) {
  lz_call *call = &self->call;
  lz_framing framing;
  if (!lz_framing_begin(&framing, call, self->recording)) return false;
  const lz_arg *args = call->args;
  int check_count = call->graph->checks.count;
  call->args = framing.args;
  if (!lz_failed(call)) lower(call);
  call->args = args;
  lz_framing_end(&framing, call);

  // A check of the values would also judge those outside the slice, and an error would name the frame.
  struct lz_call_state *state = call->state;
  bool checks_values = is_pointwise(call) && call->graph->checks.count > check_count;
  if (lz_failed(call) || checks_values || state->depends_on_sizes || state->writes ||
      state->result_count > 1) {
    lz_status_release(lz_graph_take_error(call->graph));
    call->graph->checks.count = check_count;
    state->writes = NULL;
    state->last_write = &state->writes;
    return false;
  }
  lz_value result = state->results[0];
  if (result && call->form == LZ_FORM_IN_PLACE) {
    result = cast_for_target(call, result, args);
    if (!lz_failed(call)) lz_framing_write(&framing, &args->tensor, result);
  } else if (result) {
    add_output(self, 0, result, &framing);
  }
  return true;
}

// ---- `_foreach_` ----

static bool is_same_number(const lz_arg *a, const lz_arg *b) {
  if (a->kind != b->kind || (a->kind != LZ_ARG_SCALAR && a->kind != LZ_ARG_HOST_SCALAR)) return false;
  lz_bits a_bits = lz_scalar_to_bits(a->scalar, a->scalar.dtype),
          b_bits = lz_scalar_to_bits(b->scalar, b->scalar.dtype);
  return a->scalar.dtype == b->scalar.dtype && memcmp(&a_bits, &b_bits, sizeof(lz_bits)) == 0;
}

static bool is_one_number(const lz_arg *arg) {
  if (arg->kind != LZ_ARG_LIST) return is_same_number(arg, arg);
  for (int i = 0; i < arg->count; i++) {
    if (!is_same_number(&arg->list[i], &arg->list[0])) return false;
  }
  return true;
}

static void run_foreach(driver *self, const lz_request *request) {
  lz_call *call = &self->call;
  int length = -1;
  for (int i = 0; i < request->arg_count; i++) {
    const lz_arg *arg = &request->args[i];
    if (is_one_number(arg)) call->state->shared_args |= LZ_ARG(i);
    call->state->shared_values[i] = NULL;
    if (arg->kind != LZ_ARG_LIST) continue;
    if (length >= 0 && arg->count != length)
      lz_fail(call, "the lists must have the same length, but have %d and %d entries", length, arg->count);
    length = arg->count;
  }
  if (length <= 0) lz_fail(call, "Tensor list must have at least one tensor");

  lz_arg entry[kMostArgs];
  call->args = entry;
  call->form = request->form == LZ_FORM_FOREACH ? LZ_FORM_FUNCTIONAL : LZ_FORM_IN_PLACE;
  for (int at = 0; at < length && !lz_failed(call); at++) {
    for (int i = 0; i < request->arg_count; i++) {
      entry[i] = request->args[i].kind == LZ_ARG_LIST ? request->args[i].list[at] : request->args[i];
      lz_decline_if_written(call, &entry[i]);
    }
    run_call(self);
  }
  call->args = request->args;
}

static lz_generator *find_generator(const lz_call *call) {
  for (int i = 0; i < call->arg_count; i++) {
    if (call->args[i].kind == LZ_ARG_GENERATOR) return call->args[i].generator;
  }
  return NULL;
}

lz_status lz_op_record(const lz_op *op, const lz_request *request, lz_recording *recording,
                       lz_outputs *out_outputs) {
  lz_graph *graph = &recording->graph;
  int out_count = request->form == LZ_FORM_OUT ? request->out_count : 0,
      arg_count = request->arg_count - out_count;
  if (arg_count < 0 || arg_count > kMostArgs || out_count < 0) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "%s: wrong number of arguments", op->name);
  }
  struct lz_call_state state;  // Not zeroed: most calls touch little of it.
  state.mark = ++recording->last_mark;
  state.backend = recording->backend;
  state.motion = &recording->motion;
  state.motion->caller = op;
  state.writes = NULL;
  state.last_write = &state.writes;
  state.shared_args = 0;
  state.derived_count = 0;
  driver self = {{op, graph, .default_float = request->float64_by_default ? LZ_F64 : LZ_F32, request->form,
                  request->args, arg_count, out_count ? request->args + arg_count : NULL, &state},
                 recording,
                 out_outputs,
                 out_count};
  int check_count = graph->checks.count;
  lz_generator *generator = self.call.generator = find_generator(&self.call);
  uint64_t generator_offset = generator ? generator->offset : 0;

  if (request->form == LZ_FORM_FOREACH || request->form == LZ_FORM_FOREACH_IN_PLACE) {
    run_foreach(&self, request);
  } else if (request->form == LZ_FORM_OUT || !recording->backend->compile_is_slow || !run_in_frame(&self)) {
    run_call(&self);
  }
  for (const lz_deferred_write *write = state.writes; write && !graph->error; write = write->next) {
    lz_tensor_write(&write->tensor, write->value);
  }
  if (!graph->error) return NULL;

  graph->checks.count = check_count;
  if (generator) generator->offset = generator_offset;
  while (out_outputs->count) {
    lz_storage *storage = out_outputs->items[--out_outputs->count].storage;
    if (storage) lz_storage_destroy(storage);
  }
  return lz_status_prefix(lz_graph_take_error(graph), op->name);
}
