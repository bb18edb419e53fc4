#include "ir/collective.h"

#include <inttypes.h>
#include <string.h>

#include "ir/build.h"

static const char *const kNames[] = {
    [LZ_COLLECTIVE_ALL_REDUCE] = "all_reduce",         [LZ_COLLECTIVE_ALL_GATHER] = "all_gather",
    [LZ_COLLECTIVE_REDUCE_SCATTER] = "reduce_scatter", [LZ_COLLECTIVE_ALL_TO_ALL] = "all_to_all",
    [LZ_COLLECTIVE_BROADCAST] = "broadcast",           [LZ_COLLECTIVE_PERMUTE] = "permute"};

static const struct reduction {
  const char *name;
  lz_prim combiner, for_bools;
} kReductions[] = {{"sum", LZ_ADD, LZ_MAX}, {"mul", LZ_MUL, LZ_MIN}, {"min", LZ_MIN, LZ_MIN},
                   {"max", LZ_MAX, LZ_MAX}, {"and", LZ_AND, LZ_MIN}, {"or", LZ_OR, LZ_MAX}};

const char *lz_collective_name(const lz_collective *collective) {
  return (unsigned)collective->kind < LZ_COUNT_OF(kNames) ? kNames[collective->kind] : "collective";
}

static const struct reduction *reduction_of(const lz_collective *collective) {
  for (int i = 0; collective->reduction && i < LZ_COUNT_OF(kReductions); i++) {
    if (strcmp(collective->reduction, kReductions[i].name) == 0) return &kReductions[i];
  }
  return NULL;
}

// ---- Checking ----

static lz_status check_reduction(const lz_collective *collective, lz_dtype dtype) {
  const struct reduction *reduction = reduction_of(collective);
  if (!reduction) {
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "the reduction is '%s'; it can be sum, mul, min, max, and or or",
                            collective->reduction ? collective->reduction : "");
  }
  if (lz_dtype_is(dtype, lz_prims[reduction->combiner].kinds)) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "'%s' is not defined for %s", reduction->name,
                          lz_dtype_name(dtype));
}

static lz_status check_rows(lz_shape shape, int count) {
  if (shape.rank > 0 && shape.dims[0] == count) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "each tensor needs %d rows, one for each device, but is %s",
                          count, LZ_SHOW(shape));
}

static lz_status check_positions(const lz_collective *collective, int count) {
  bool is_broadcast = collective->kind == LZ_COLLECTIVE_BROADCAST, is_taken[2][LZ_MAX_DEVICES] = {0};
  if (is_broadcast ? collective->position_count != 1 : collective->position_count % 2)
    return lz_status_create(LZ_INVALID_ARGUMENT, is_broadcast ? "needs one root" : "needs whole pairs");
  for (int i = 0; i < collective->position_count; i++) {
    int64_t position = collective->positions[i];
    const char *role = is_broadcast ? "root" : i % 2 ? "target" : "source";
    if (position < 0 || position >= count) {
      return lz_status_create(LZ_OUT_OF_RANGE, "the %s %" PRId64 " is not a position among %d tensors", role,
                              position, count);
    }
    if (is_taken[i % 2][position])
      return lz_status_create(LZ_INVALID_ARGUMENT, "%" PRId64 " is the %s of two pairs", position, role);
    is_taken[i % 2][position] = true;
  }
  return NULL;
}

lz_status lz_collective_check(const lz_collective *collective, int count, const lz_type *type,
                              lz_shape *out_shape) {
  *out_shape = type->shape;
  switch (collective->kind) {
    case LZ_COLLECTIVE_ALL_REDUCE: return check_reduction(collective, type->dtype);
    case LZ_COLLECTIVE_ALL_GATHER:
      *out_shape = lz_shape_insert(type->shape, 0, count);
      if (out_shape->rank >= 0) return NULL;
      return lz_status_create(LZ_INVALID_ARGUMENT, "the result would have more than %d dimensions",
                              LZ_MAX_RANK);
    case LZ_COLLECTIVE_REDUCE_SCATTER:
      LZ_TRY(check_rows(type->shape, count));
      *out_shape = lz_shape_pick(type->shape, ~lz_axis(0));
      return check_reduction(collective, type->dtype);
    case LZ_COLLECTIVE_ALL_TO_ALL: return check_rows(type->shape, count);
    case LZ_COLLECTIVE_BROADCAST:
    case LZ_COLLECTIVE_PERMUTE: return check_positions(collective, count);
  }
  return lz_status_create(LZ_INVALID_ARGUMENT, "unknown kind");
}

// ---- Building ----

static lz_value exchange(lz_prim prim, int count, lz_prim combiner, lz_value x) {
  lz_collective_attrs attrs = {count, combiner};
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){prim, &x, 1, LZ_ATTRS(attrs)});
}

static lz_value gather_rows(int count, lz_value x) {
  return exchange(LZ_ALL_GATHER, count, 0, lz_reshape(x, LZ_SHAPE(1, lz_count(x))));
}

static lz_value reduce_across(const lz_collective *collective, int count, lz_value x) {
  bool scatters = collective->kind == LZ_COLLECTIVE_REDUCE_SCATTER, is_bool = lz_is(x, LZ_KIND_BOOL);
  const struct reduction *reduction = reduction_of(collective);
  lz_prim combiner = is_bool ? reduction->for_bools : reduction->combiner;
  // XLA's own have no bitwise reductions, and their minimum and maximum can drop NaN.
  if (combiner == LZ_AND || combiner == LZ_OR ||
      ((combiner == LZ_MIN || combiner == LZ_MAX) && lz_is(x, LZ_KIND_FLOAT))) {
    lz_value rows = scatters ? exchange(LZ_ALL_TO_ALL, count, 0, x) : gather_rows(count, x);
    return lz_reduce(combiner, rows, lz_axis(0));
  }
  lz_value numbers = is_bool ? lz_convert(x, LZ_U8) : x;
  return lz_convert(exchange(scatters ? LZ_REDUCE_SCATTER : LZ_ALL_REDUCE, count, combiner, numbers),
                    lz_dtype_of(x));
}

// The CPU plugin has no broadcast. A sum of bits, to which the others add zeros, keeps every value exactly.
static lz_value broadcast_from(int64_t root, int count, lz_value x) {
  lz_graph *graph = lz_graph_of(x);
  lz_value bits = lz_bitcast(x, lz_dtype_unsigned(lz_dtype_bytes(lz_dtype_real(lz_dtype_of(x)))));
  lz_value is_root =
      lz_eq(lz_graph_add(graph, &(lz_node_spec){LZ_REPLICA_ID}), lz_const_int(graph, LZ_U32, root));
  lz_value sent = lz_select(is_root, bits, lz_const_like(bits, 0));
  return lz_bitcast(exchange(LZ_ALL_REDUCE, count, LZ_ADD, sent), lz_dtype_of(x));
}

static lz_value permute(const lz_collective *collective, int count, lz_value x) {
  int64_t targets[LZ_MAX_DEVICES];
  for (int i = 0; i < count; i++) targets[i] = -1;
  for (int i = 0; i < collective->position_count; i += 2)
    targets[collective->positions[i]] = collective->positions[i + 1];
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_EXCHANGE_PAIRS, &x, 1, targets, (size_t)count * sizeof(int64_t)});
}

static lz_value build_elements(const lz_collective *collective, int count, lz_value x) {
  switch (collective->kind) {
    case LZ_COLLECTIVE_ALL_GATHER: return gather_rows(count, x);
    case LZ_COLLECTIVE_ALL_TO_ALL: return exchange(LZ_ALL_TO_ALL, count, 0, x);
    case LZ_COLLECTIVE_BROADCAST: return broadcast_from(collective->positions[0], count, x);
    case LZ_COLLECTIVE_PERMUTE: return permute(collective, count, x);
    default: return reduce_across(collective, count, x);
  }
}

lz_value lz_collective_build(const lz_collective *collective, int count, lz_value x) {
  lz_shape shape;
  lz_status status = lz_collective_check(collective, count, x->type, &shape);
  if (status) return lz_graph_fail_with(lz_graph_of(x), status);
  return lz_reshape(count > 1 ? build_elements(collective, count, x) : x, shape);
}
