#include "ops/call.h"

#include <inttypes.h>
#include <string.h>

#include "ops/state.h"
#include "ops/strides.h"

static bool is_host_number(const lz_arg *arg) {
  return arg->kind == LZ_ARG_SCALAR || arg->kind == LZ_ARG_HOST_SCALAR;
}

const lz_arg *lz_arg_at(const lz_call *call, int index) {
  static const lz_arg kNone = {LZ_ARG_NONE};
  return (unsigned)index < (unsigned)call->arg_count ? &call->args[index] : &kNone;
}

lz_dtype lz_arg_dtype(const lz_arg *arg) {
  if (arg->kind == LZ_ARG_TENSOR) return arg->tensor.dtype;
  if (is_host_number(arg)) return arg->scalar.dtype;
  return arg->kind == LZ_ARG_DTYPE ? arg->dtype : LZ_F32;
}

lz_value lz_read_arg(lz_call *call, const lz_arg *arg, lz_dtype dtype) {
  if (lz_failed(call)) return call->graph->failed_results;
  if (arg->kind == LZ_ARG_TENSOR) return lz_convert(lz_tensor_read(&arg->tensor), dtype);
  if (is_host_number(arg)) return lz_runtime_scalar(call->graph, dtype, arg->scalar);
  return lz_fail(call, "expected a tensor or a number, but got %s",
                 arg->kind == LZ_ARG_NONE ? "None" : "something else");
}

lz_value lz_arg_as(lz_call *call, int index, lz_dtype dtype) {
  if (index >= call->arg_count || !(call->state->shared_args & LZ_ARG(index))) {
    return lz_read_arg(call, lz_arg_at(call, index), dtype);
  }
  lz_value *shared = &call->state->shared_values[index];
  if (!*shared || lz_dtype_of(*shared) != dtype) *shared = lz_read_arg(call, &call->args[index], dtype);
  return *shared;
}

lz_value lz_arg_value(lz_call *call, int index) {
  return lz_arg_as(call, index, lz_arg_dtype(lz_arg_at(call, index)));
}

lz_value lz_arg_promoted(lz_call *call, int index) { return lz_arg_as(call, index, call->dtype); }

lz_value lz_arg_wide(lz_call *call, int index) {
  lz_dtype wide = lz_wide_dtype(call);
  const lz_arg *arg = lz_arg_at(call, index);
  // As on the CPU, a tensor that decides the dtype is first cast to it, while a number keeps its precision.
  bool rounds = wide != call->dtype && arg->kind == LZ_ARG_TENSOR && (call->op->flags & LZ_OP_POINTWISE) &&
                arg->tensor.rank > 0;
  return rounds ? lz_convert(lz_arg_promoted(call, index), wide) : lz_arg_as(call, index, wide);
}

lz_value lz_derive_once(lz_call *call, lz_value (*function)(lz_value), lz_value x) {
  struct lz_call_state *state = call->state;
  for (int i = 0; i < state->derived_count; i++) {
    const struct lz_derived *known = &state->derived[i];
    if (known->function == function && known->operand == x) return known->result;
  }
  lz_value result = function(x);
  if (state->derived_count < kMostDerived)
    state->derived[state->derived_count++] = (struct lz_derived){function, x, result};
  return result;
}

lz_shape lz_arg_shape(const lz_call *call, int index) {
  const lz_arg *arg = lz_arg_at(call, index);
  return arg->kind == LZ_ARG_TENSOR ? lz_tensor_shape(&arg->tensor) : LZ_SCALAR_SHAPE;
}

int64_t lz_arg_elements(lz_call *call, int index) {
  call->state->depends_on_sizes = true;
  return lz_shape_count(lz_arg_shape(call, index));
}

bool lz_arg_equals(const lz_call *call, int index, double value) {
  const lz_arg *arg = lz_arg_at(call, index);
  return is_host_number(arg) && lz_scalar_to_real(arg->scalar) == value &&
         !(lz_dtype_is(arg->scalar.dtype, LZ_KIND_COMPLEX) && arg->scalar.imaginary != 0);
}

static lz_scalar host_number(lz_call *call, int index) {
  const lz_arg *arg = lz_arg_at(call, index);
  if (is_host_number(arg)) return arg->scalar;
  lz_fail(call, "argument %d must be a number", index);
  return lz_scalar_int(1);
}

int64_t lz_arg_int(lz_call *call, int index) { return lz_scalar_to_int(host_number(call, index)); }

double lz_arg_real(lz_call *call, int index) { return lz_scalar_to_real(host_number(call, index)); }

bool lz_arg_bool(lz_call *call, int index) {
  return !lz_arg_is_none(call, index) && lz_arg_real(call, index) != 0;
}

lz_shape lz_arg_ints(lz_call *call, int index) {
  const lz_arg *arg = lz_arg_at(call, index);
  if (arg->kind == LZ_ARG_INTS && arg->count <= LZ_MAX_RANK) return lz_shape_from(arg->ints, arg->count);
  if (arg->kind == LZ_ARG_INTS) lz_decline(call, "too long a list");
  if (arg->kind != LZ_ARG_NONE) lz_fail(call, "argument %d must be a list of integers", index);
  return LZ_SCALAR_SHAPE;
}

const lz_arg *lz_arg_list(lz_call *call, int index, lz_arg_kind kind) {
  const lz_arg *arg = lz_arg_at(call, index);
  if (arg->kind == kind) return arg;
  if (arg->kind != LZ_ARG_NONE)
    lz_fail(call, "argument %d must be a list of %s", index, kind == LZ_ARG_INTS ? "integers" : "tensors");
  return lz_arg_at(call, call->arg_count);
}

bool lz_arg_is(const lz_call *call, int index, const char *text) {
  const lz_arg *arg = lz_arg_at(call, index);
  return arg->kind == LZ_ARG_STRING && strcmp(arg->string, text) == 0;
}

lz_dtype lz_arg_dtype_or(const lz_call *call, int index, lz_dtype if_none) {
  const lz_arg *arg = lz_arg_at(call, index);
  return arg->kind == LZ_ARG_DTYPE ? arg->dtype : if_none;
}

int lz_wrap_dim(lz_call *call, int64_t dim, int rank) {
  int64_t count = lz_max64(rank, 1);
  if (dim >= -count && dim < count) return (int)(dim < 0 ? dim + count : dim);
  lz_fail_index(call,
                "Dimension out of range (expected to be in range of [%" PRId64 ", %" PRId64
                "], but got %" PRId64 ")",
                -count, count - 1, dim);
  return 0;
}

lz_axes lz_arg_axes(lz_call *call, int index, int rank) {
  lz_axes all = lz_axes_range(0, rank), axes = 0;
  if (is_host_number(lz_arg_at(call, index))) return lz_axis(lz_arg_dim(call, index, rank)) & all;
  lz_shape dims = lz_arg_ints(call, index);
  for (int i = 0; i < dims.rank; i++) {
    int dim = lz_wrap_dim(call, dims.dims[i], rank);
    if (lz_axes_has(axes, dim)) lz_fail(call, "dim %d appears multiple times in the list of dims", dim);
    axes |= lz_axis(dim);
  }
  return dims.rank ? axes & all : all;
}

bool lz_place_slides(lz_call *call, lz_value x, int64_t place) {
  return lz_slice_site_slides(lz_motion_visit(call->state->motion, (uint64_t)lz_count(x)), place);
}

void lz_set_result(lz_call *call, int index, lz_value value) {
  LZ_INVARIANT(index < kMostResults);
  call->state->results[index] = value;
  if (index >= call->state->result_count) call->state->result_count = index + 1;
}

void lz_set_result_order(lz_call *call, int index, lz_shape order) {
  LZ_INVARIANT(index < kMostResults);
  lz_shape *kept = lz_arena_alloc(&call->graph->arena, sizeof(order));
  *kept = order;
  call->state->orders[index] = kept;
}

void lz_set_result_layout(lz_call *call, int index, const lz_arg *like) {
  if (like->kind != LZ_ARG_TENSOR) return;
  lz_shape shape = lz_tensor_shape(&like->tensor);
  lz_set_result_order(call, index, lz_pointwise_order(like, 1, &shape));
}

void lz_write_arg(lz_call *call, const lz_arg *arg, lz_value value) {
  if (arg->kind != LZ_ARG_TENSOR) {
    lz_fail(call, "the tensor to be written must be on the xla device");
    return;
  }
  lz_deferred_write *write = lz_arena_alloc(&call->graph->arena, sizeof(lz_deferred_write));
  value = lz_broadcast(lz_convert(value, arg->tensor.dtype), lz_tensor_shape(&arg->tensor));
  *write = (lz_deferred_write){NULL, arg->tensor, lz_tensor_span(&arg->tensor), value};
  *call->state->last_write = write;
  call->state->last_write = &write->next;
  arg->tensor.storage->mark = call->state->mark;
}

void lz_decline_if_written(lz_call *call, const lz_arg *entry) {
  if (entry->kind != LZ_ARG_TENSOR || entry->tensor.storage->mark != call->state->mark) return;
  lz_span span = lz_tensor_span(&entry->tensor);
  for (const lz_deferred_write *write = call->state->writes; write; write = write->next) {
    if (write->tensor.storage == entry->tensor.storage && lz_span_overlaps(write->span, span))
      lz_decline(call, "entries that overlap");
  }
}

bool lz_require_same_dtype(lz_call *call, unsigned args) {
  const lz_arg *first = NULL;
  for (int i = 0; i < call->arg_count; i++) {
    const lz_arg *arg = &call->args[i];
    if (!(args & LZ_ARG(i)) || (arg->kind != LZ_ARG_TENSOR && arg->kind != LZ_ARG_HOST_SCALAR)) continue;
    if (!first) first = arg;
    if (lz_arg_dtype(arg) != lz_arg_dtype(first)) {
      lz_fail(call, "expected tensors of the same dtype, but got %s and %s",
              lz_dtype_name(lz_arg_dtype(first)), lz_dtype_name(lz_arg_dtype(arg)));
      return false;
    }
  }
  return true;
}

void lz_require_support(lz_call *call, lz_prim prim, lz_dtype dtype) {
  const lz_backend *backend = call->state->backend;
  if (!backend->supports(backend, prim, dtype)) lz_decline(call, "a dtype that the device lacks");
}

static void add_check(lz_call *call, lz_value bad, lz_code code, const char *message) {
  lz_value failed = lz_reduce(LZ_OR, lz_convert(bad, LZ_BOOL), lz_axes_range(0, lz_rank(bad)));
  lz_graph_add_check(call->graph, (lz_check){failed, call->op->name, message, code});
}

void lz_check_at_run_time(lz_call *call, lz_value bad, const char *message) {
  add_check(call, bad, LZ_OUT_OF_RANGE, message);
}

void lz_check_values_at_run_time(lz_call *call, lz_value bad, const char *message) {
  add_check(call, bad, LZ_INVALID_ARGUMENT, message);
}
