#include "ops/promotion.h"

static const lz_dtype kNone = LZ_DTYPE_COUNT;

static int level(lz_dtype dtype) {
  return lz_dtype_is(dtype, LZ_KIND_BITS) ? dtype != LZ_BOOL : lz_dtype_is(dtype, LZ_KIND_COMPLEX) ? 3 : 2;
}

bool lz_can_cast(lz_dtype from, lz_dtype to) { return level(from) <= level(to); }

static bool is_wide_unsigned(lz_dtype dtype) {
  return dtype != LZ_U8 && lz_dtype_is(dtype, LZ_KIND_UNSIGNED);
}

lz_dtype lz_promote(lz_dtype a, lz_dtype b) {
  if (a == b) return a;
  if (lz_dtype_is(a, LZ_KIND_FLOAT8) || lz_dtype_is(b, LZ_KIND_FLOAT8)) return kNone;
  lz_dtype high = level(a) >= level(b) ? a : b, low = level(a) >= level(b) ? b : a;
  if (is_wide_unsigned(a) || is_wide_unsigned(b)) return lz_dtype_is(high, LZ_KIND_FLOAT) ? high : kNone;
  if (level(high) > level(low)) return high == LZ_C64 && low == LZ_F64 ? LZ_C128 : high;
  if (lz_dtype_bytes(a) != lz_dtype_bytes(b)) return lz_dtype_bytes(a) > lz_dtype_bytes(b) ? a : b;
  return lz_dtype_is(a, LZ_KIND_FLOAT) ? LZ_F32 : LZ_I16;  // float16 and bfloat16, or uint8 and int8.
}

// Tensors with dimensions outrank those without, which outrank Python's numbers.
enum { kDimensioned, kDimensionless, kNumber, kGroupCount };

typedef struct promotion {
  lz_dtype groups[kGroupCount];
  bool is_refused;
} promotion;

static void add_arg(promotion *state, const lz_call *call, const lz_arg *arg) {
  lz_dtype dtype = lz_arg_dtype(arg);
  int group = arg->kind == LZ_ARG_TENSOR && arg->tensor.rank > 0 ? kDimensioned : kDimensionless;
  if (arg->kind == LZ_ARG_SCALAR) {
    group = kNumber;
    if (lz_dtype_is(dtype, LZ_KIND_FLOAT)) dtype = call->default_float;
    if (lz_dtype_is(dtype, LZ_KIND_COMPLEX)) dtype = lz_dtype_complex(call->default_float);
  } else if (arg->kind != LZ_ARG_TENSOR && arg->kind != LZ_ARG_HOST_SCALAR) {
    return;
  }
  lz_dtype *current = &state->groups[group];
  *current = *current == kNone ? dtype : lz_promote(*current, dtype);
  state->is_refused |= *current == kNone;
}

// A lower group counts only if it is of a higher kind.
static lz_dtype combine_groups(promotion *state, lz_dtype upper, lz_dtype lower) {
  if (upper == kNone) return lower;
  if (lower == kNone || level(lower) <= level(upper)) return upper;
  if (lz_dtype_is(upper, LZ_KIND_BITS)) return lower;
  state->is_refused |= upper == LZ_F16 || lz_dtype_is(upper, LZ_KIND_FLOAT8);  // Neither has a complex twin.
  return lz_dtype_complex(upper);
}

lz_dtype lz_promote_args(lz_call *call) {
  const lz_op *op = call->op;
  promotion state = {{kNone, kNone, kNone}};
  for (int i = 0; i < call->arg_count; i++) {
    const lz_arg *arg = &call->args[i];
    bool by_default = op->flags & LZ_OP_POINTWISE ? arg->kind != LZ_ARG_SCALAR || i == 0 : i == 0;
    if (op->promotes ? !(op->promotes & LZ_ARG(i)) : !by_default) continue;
    for (int j = 0; arg->kind == LZ_ARG_LIST && j < arg->count; j++) add_arg(&state, call, &arg->list[j]);
    add_arg(&state, call, arg);
  }
  lz_dtype dtype = combine_groups(&state, state.groups[kDimensionless], state.groups[kNumber]);
  dtype = combine_groups(&state, state.groups[kDimensioned], dtype);
  if (state.is_refused) lz_decline(call, "these dtypes together");
  if (dtype == kNone) dtype = call->outs ? lz_arg_dtype(call->outs) : call->default_float;
  return (op->flags & LZ_OP_TO_FLOAT) && lz_dtype_is(dtype, LZ_KIND_BITS) ? call->default_float : dtype;
}
