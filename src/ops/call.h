// What an operator's C function sees. It checks its arguments, composes primitives and returns its result:
//
//   static lz_value softplus(lz_call *call) { ... lz_arg_wide(call, 0) ... }
//   LZ_OP_FAMILY(activation, {"softplus", "default", softplus, LZ_KIND_FLOAT, LZ_OP_POINTWISE}, ...)
//
// The driver has already promoted the dtypes. It gives results PyTorch's strides, and derives the in-place,
// `out=` and `_foreach_` forms. After an error the accessors and builders return stand-ins, so a function
// needs to return early only where its own C code would go wrong.
#ifndef LZ_OPS_CALL_H_
#define LZ_OPS_CALL_H_

#include "ir/build.h"

typedef struct lz_call lz_call;

enum {
  // The tensor arguments broadcast together. The driver checks that, broadcasts the result, and lays it out
  // as PyTorch's TensorIterator would.
  LZ_OP_POINTWISE = 1,
  // Bools and integers are promoted to the default float type.
  LZ_OP_TO_FLOAT = 2,
  // Also serves `_foreach_<name>`, whose arguments must come in the same order.
  LZ_OP_FOREACH = 4,
  // `out=` and in-place results may be cast down within their kind, as those of pointwise operators are.
  LZ_OP_CASTS_OUT = 8,
  // The first result is channels-last if the first argument is.
  LZ_OP_KEEPS_FORMAT = 16,
  // The written tensor may overlap itself or the other arguments, which is otherwise an error.
  LZ_OP_ALLOWS_OVERLAP = 32,
  // An `out=` tensor may not even be one of the arguments, nor overlap one once it has been resized.
  LZ_OP_DISJOINT_OUT = 64,
  // PyTorch's kernel takes a promoted number as a parameter, not as a tensor, which matters to the result's
  // strides.
  LZ_OP_BINDS_NUMBERS = 128,
};

#define LZ_ARG(index) (1U << (index))

struct lz_op {
  // The ATen name and overloads, whose arguments must come in the same order. Name the functional operator;
  // name an in-place or `out=` one only if it has no functional twin.
  const char *name, *overloads;
  lz_value (*lower)(lz_call *call);
  // The call is declined unless its dtype is of these kinds; the host then computes it or raises its error.
  int kinds;
  int flags;
  // The arguments that decide the call's dtype, as LZ_ARG(i) bits. 0 means every tensor of a pointwise
  // operator, and the first argument of any other.
  unsigned promotes;
};

// Ends a family's file with its rows. The family's name also goes in ops/families.h.
#define LZ_OP_FAMILY(family, ...) const lz_op lz_##family##_ops[] = {__VA_ARGS__, {0}};

struct lz_call {
  const lz_op *op;
  lz_graph *graph;
  // The promoted dtype. A returned value of its wide type (lz_wide_dtype) is rounded to it, so a function
  // whose result has another float type must set it.
  lz_dtype dtype;
  lz_dtype default_float;
  lz_form form;
  const lz_arg *args;  // Without the `out=` tensors.
  int arg_count;
  const lz_arg *outs;           // The `out=` tensors, or NULL.
  struct lz_call_state *state;  // The driver's.
  lz_generator *generator;      // The generator argument, or NULL. A call that fails leaves it as it was.
};

// What the call computes in: float32 for the narrower floats.
static inline lz_dtype lz_wide_dtype(const lz_call *call) {
  return lz_dtype_is(call->dtype, LZ_KIND_FLOAT8) ? LZ_F32 : lz_dtype_widen(call->dtype);
}

// ---- Arguments as values. A number or a 0-dim CPU tensor is a run-time input of rank 0. ----

// In its own dtype.
lz_value lz_arg_value(lz_call *call, int index);
lz_value lz_arg_as(lz_call *call, int index, lz_dtype dtype);
// In the call's dtype: for comparing and for moving elements.
lz_value lz_arg_promoted(lz_call *call, int index);
// In the call's wide dtype: for arithmetic.
lz_value lz_arg_wide(lz_call *call, int index);
// Any argument or list entry.
lz_value lz_read_arg(lz_call *call, const lz_arg *arg, lz_dtype dtype);
// `function(x)`, recorded once for all entries of a `_foreach_` call that share the number `x`.
lz_value lz_derive_once(lz_call *call, lz_value (*function)(lz_value), lz_value x);

// ---- Arguments as plain data, which become part of the program. Not for the user's numbers. ----

// An argument that the call lacks is none.
const lz_arg *lz_arg_at(const lz_call *call, int index);
static inline bool lz_arg_is_none(const lz_call *call, int index) {
  return lz_arg_at(call, index)->kind == LZ_ARG_NONE;
}
// A tensor's or a scalar's shape and dtype, without reading it.
lz_shape lz_arg_shape(const lz_call *call, int index);
lz_dtype lz_arg_dtype(const lz_arg *arg);
// How many elements it has, for a pointwise operator whose values depend on that. Its arguments may stand for
// larger ones (ops/framing.h); asking has the call recorded again at their true sizes.
int64_t lz_arg_elements(lz_call *call, int index);
// Whether it is a host number, and that one: for a number that chooses a formula.
bool lz_arg_equals(const lz_call *call, int index, double value);
int64_t lz_arg_int(lz_call *call, int index);
double lz_arg_real(lz_call *call, int index);
// False if none.
bool lz_arg_bool(lz_call *call, int index);
// An int[]; empty if none.
lz_shape lz_arg_ints(lz_call *call, int index);
// A list of any length, of the kind LZ_ARG_INTS or LZ_ARG_LIST. Anything else but none fails, and is empty.
const lz_arg *lz_arg_list(lz_call *call, int index, lz_arg_kind kind);
// Whether it is that string.
bool lz_arg_is(const lz_call *call, int index, const char *text);
// A ScalarType argument.
lz_dtype lz_arg_dtype_or(const lz_call *call, int index, lz_dtype if_none);
// Wraps a negative dimension; one out of range fails the call and gives 0. Rank 0 accepts 0 and -1.
int lz_wrap_dim(lz_call *call, int64_t dim, int rank);
static inline int lz_arg_dim(lz_call *call, int index, int rank) {
  return lz_wrap_dim(call, lz_arg_int(call, index), rank);
}
// A dimension or a list of them. None, or an empty list, means all. For rank 0 the set is empty.
lz_axes lz_arg_axes(lz_call *call, int index, int rank);

// Whether a number that places a slice in `x` has been another at this point of an earlier step. If so, use
// lz_dynamic_slice.
bool lz_place_slides(lz_call *call, lz_value x, int64_t place);

// ---- Results ----

// The returned value is result 0. Set the others here, in the dtype that they should have; a NULL value is
// an undefined tensor. A function that only writes its arguments returns NULL.
void lz_set_result(lz_call *call, int index, lz_value value);
// Rounds a wide value to the call's dtype.
static inline lz_value lz_narrow(const lz_call *call, lz_value wide) { return lz_convert(wide, call->dtype); }
// Lays a result out with the same order of dimensions in memory as `like`, a tensor of the same rank.
void lz_set_result_layout(lz_call *call, int index, const lz_arg *like);
// The same, for any permutation of its dimensions, outermost first.
void lz_set_result_order(lz_call *call, int index, lz_shape order);
// Writes a tensor argument or list entry, cast to its dtype, once the whole call has succeeded.
void lz_write_arg(lz_call *call, const lz_arg *arg, lz_value value);
// Writes wait for the end of the call, so a list's entry would miss one that an earlier entry made.
void lz_decline_if_written(lz_call *call, const lz_arg *entry);

// ---- Failing. Each returns a stand-in, so that `return lz_fail(...)` works. ----

// Raises "<op>: <message>" at the user's line: a RuntimeError, or from lz_fail_index an IndexError.
#define lz_fail(call, ...) lz_graph_fail((call)->graph, LZ_INVALID_ARGUMENT, __VA_ARGS__)
#define lz_fail_index(call, ...) lz_graph_fail((call)->graph, LZ_OUT_OF_RANGE, __VA_ARGS__)
// Leaves the call to PyTorch's composite or to the host. `why` is a short phrase: "complex weights".
#define lz_decline(call, why) lz_graph_fail((call)->graph, LZ_UNIMPLEMENTED, "%s", why)
static inline bool lz_failed(const lz_call *call) { return call->graph->error != NULL; }
// Declines the call if the device cannot run the primitive in that dtype.
void lz_require_support(lz_call *call, lz_prim prim, lz_dtype dtype);
// Fails unless the tensors among `args`, as LZ_ARG(i) bits, share one dtype. Returns whether they do.
bool lz_require_same_dtype(lz_call *call, unsigned args);
// For what only the run can know: if any element of `bad` is true, the next read raises an IndexError with
// `message`, a string literal. The result must still be computed safely.
void lz_check_at_run_time(lz_call *call, lz_value bad, const char *message);
// The same with a RuntimeError, for a value that is no index.
void lz_check_values_at_run_time(lz_call *call, lz_value bad, const char *message);

#endif  // LZ_OPS_CALL_H_
