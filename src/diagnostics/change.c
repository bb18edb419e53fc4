#include "diagnostics/change.h"

#include <inttypes.h>
#include <string.h>

#include "base/names.h"
#include "base/precision.h"

#define INFO(NAME, ...) {__VA_ARGS__},
const lz_change_info lz_changes[LZ_CHANGE_COUNT] = {LZ_CHANGES(INFO)};

// ---- What two programs share ----

static int node_count(const lz_outline *outline) { return outline->program->graph.nodes.count; }
static const lz_node *node_at(const lz_outline *outline, int index) {
  return outline->program->graph.nodes.items[index];
}

static bool is_same_prim(const lz_node *a, const lz_node *b) {
  return a->prim == b->prim || (lz_node_has(a, LZ_PRIM_PARAMETER) && lz_node_has(b, LZ_PRIM_PARAMETER));
}

static bool has_same_attrs(const lz_node *a, const lz_node *b) {
  return a->attr_count == b->attr_count &&
         memcmp(a->attrs, b->attrs, (size_t)a->attr_count * sizeof(int64_t)) == 0;
}

static bool has_same_operands(const lz_node *a, const lz_node *b) {
  bool same = a->operand_count == b->operand_count;
  for (int i = 0; same && i < a->operand_count; i++) same = a->operands[i]->id == b->operands[i]->id;
  return same;
}

static int shared_nodes(const lz_outline *now, const lz_outline *before) {
  int count = 0;
  for (; count < node_count(now) && count < node_count(before); count++) {
    const lz_node *a = node_at(now, count), *b = node_at(before, count);
    if (!is_same_prim(a, b) || !has_same_operands(a, b) || !has_same_attrs(a, b) ||
        a->sharding != b->sharding || !lz_type_equal(a->results->type, b->results->type)) {
      break;
    }
  }
  return count;
}

// How many operators two programs share at their start, and then at their end.
typedef struct shared_ops {
  int first, last;
} shared_ops;

static shared_ops find_shared_ops(const lz_outline *now, const lz_outline *before) {
  const lz_outline_call *a = now->calls.items, *b = before->calls.items;
  int a_count = now->calls.count, b_count = before->calls.count, most = (int)lz_min64(a_count, b_count);
  shared_ops shared = {0};
  while (shared.first < most && a[shared.first].op == b[shared.first].op) shared.first++;
  while (shared.first + shared.last < most &&
         a[a_count - 1 - shared.last].op == b[b_count - 1 - shared.last].op) {
    shared.last++;
  }
  return shared;
}

int64_t lz_outline_nearness(const lz_outline *now, const lz_outline *before) {
  int64_t in_common = 0, longer = lz_max64(now->calls.count, before->calls.count);
  for (int i = 0; i < LZ_OUTLINE_BINS; i++) in_common += lz_min64(now->op_counts[i], before->op_counts[i]);
  if (in_common == 0) return 0;
  shared_ops ops = find_shared_ops(now, before);
  int64_t nodes = shared_nodes(now, before), shorter = lz_min64(now->calls.count, before->calls.count);
  // A read can split a step anywhere, so a part may be much shorter than its whole.
  bool is_part =
      nodes == lz_min64(node_count(now), node_count(before)) || (shorter > 2 && ops.last == shorter);
  if (2 * in_common < longer && !is_part) return 0;
  int64_t likeness =
      1 + 1000 * in_common / longer + (ops.first == longer) + (now->skeleton_hash == before->skeleton_hash);
  return likeness << 32 | nodes;
}

// ---- Words ----

static void add_type(lz_text *text, const lz_type *type) {
  lz_text_add(text, "%s%s", lz_dtype_name(type->dtype), LZ_SHOW(type->shape));
}

static void add_ops(lz_text *text, const lz_outline *outline, int first, int end) {
  enum { kMostNamed = 3 };
  for (int i = first; i < end && i < first + kMostNamed; i++)
    lz_text_add(text, "%saten::%s", i > first ? ", " : "", outline->calls.items[i].op);
  if (end - first > kMostNamed) lz_text_add(text, " and %d more", end - first - kMostNamed);
}

// "[:, 2:5] of float32[8, 16]"
static void add_slice(lz_text *text, const lz_node *node) {
  const lz_bounds *bounds = lz_node_attrs(node);
  lz_value whole = node->operands[0];
  int rank = (int)lz_min64(lz_rank(whole), (int64_t)(node->attr_count * sizeof(int64_t) / sizeof(lz_bounds)));
  lz_text_add(text, "[");
  for (int i = 0; i < rank; i++) {
    lz_text_add(text, "%s", i ? ", " : "");
    if (bounds[i].size == lz_dim(whole, i)) {
      lz_text_add(text, ":");
    } else {
      lz_text_add(text, "%" PRId64 ":%" PRId64, bounds[i].start, lz_bounds_end(bounds[i]));
      if (bounds[i].step != 1) lz_text_add(text, ":%" PRId64, bounds[i].step);
    }
  }
  lz_text_add(text, "] of ");
  add_type(text, whole->type);
}

static void add_constant(lz_text *text, const lz_node *node) {
  lz_dtype dtype = lz_dtype_of(node->results);
  if (dtype == LZ_F16) {
    lz_text_add(text, "0x%04x", (unsigned)node->attrs[0]);
  } else if (lz_dtype_is(dtype, LZ_KIND_INEXACT)) {
    double parts[2] = {0};
    bool is_complex = lz_dtype_is(dtype, LZ_KIND_COMPLEX);
    lz_convert_floats(lz_dtype_real(dtype), node->attrs, 1 + is_complex, LZ_F64, parts);
    lz_text_add(text, "%.7g", parts[0]);
    if (is_complex) lz_text_add(text, "%+.7gj", parts[1]);
  } else {
    uint64_t sign = lz_dtype_is(dtype, LZ_KIND_SIGNED) ? (uint64_t)1 << (8 * lz_dtype_bytes(dtype) - 1) : 0;
    lz_text_add(text, "%" PRId64, (int64_t)(((uint64_t)node->attrs[0] ^ sign) - sign));
  }
}

// ---- Changes ----

static lz_change change_at(lz_change_kind kind, const lz_outline *outline, int call) {
  lz_change change = {kind, outline->calls.items[call].line};
  lz_text_add(&change.what, "aten::%s ", outline->calls.items[call].op);
  return change;
}

static lz_change type_change(const lz_outline *now, int call, const char *verb, const lz_type *type,
                             const lz_type *earlier) {
  lz_change_kind kind = lz_shape_equal(&type->shape, &earlier->shape) ? LZ_CHANGE_DTYPE
                        : type->count == earlier->count && type->shape.rank != earlier->shape.rank
                            ? LZ_CHANGE_LAYOUT
                            : LZ_CHANGE_SHAPE;
  lz_change change = change_at(kind, now, call);
  lz_text_add(&change.what, "%s ", verb);
  add_type(&change.what, type);
  lz_text_add(&change.what, ", which was ");
  add_type(&change.what, earlier);
  return change;
}

static lz_change attrs_change(lz_change change, const char *verb, void (*add)(lz_text *, const lz_node *),
                              const lz_node *node, const lz_node *earlier) {
  lz_text_add(&change.what, "%s ", verb);
  add(&change.what, node);
  lz_text_add(&change.what, ", which was ");
  add(&change.what, earlier);
  return change;
}

static lz_change sharding_change(lz_change change, const char *verb, lz_value value) {
  lz_text_add(&change.what, "%s a ", verb);
  add_type(&change.what, value->type);
  lz_text_add(&change.what, " that is split over the devices in another way");
  return change;
}

static const lz_type *result_of(const lz_outline *outline, int call) {
  return node_at(outline, outline->calls.items[call].node_end - 1)->results->type;
}

// What one call's nodes take from outside.
typedef struct sources {
  int arrays, numbers, fixed_slices, sliding_slices;
  const lz_node *last_fixed_slice;
} sources;

static bool is_slice(const lz_node *node) { return node->prim == LZ_SLICE || node->prim == LZ_SLICE_UPDATE; }

static sources sources_of(const lz_outline *outline, int call) {
  sources found = {0};
  for (int i = call ? outline->calls.items[call - 1].node_end : 0; i < outline->calls.items[call].node_end;
       i++) {
    const lz_node *node = node_at(outline, i);
    found.arrays += node->prim == LZ_INPUT;
    found.numbers += node->prim == LZ_SCALAR || node->prim == LZ_CONSTANT;
    if (!is_slice(node)) continue;
    // Any further operands are its offsets.
    if (node->operand_count > (node->prim == LZ_SLICE ? 1 : 2)) {
      found.sliding_slices++;
    } else {
      found.fixed_slices++;
      found.last_fixed_slice = node;
    }
  }
  return found;
}

static lz_change motion_change(const lz_outline *now, int call) {
  lz_change change = change_at(LZ_CHANGE_MOTION, now, call);
  lz_text_add(&change.what, "has a slice that has moved or changed size");
  return change;
}

// Both programs have the same operator as `call`, and first differ at its node `index`.
static lz_change call_change(const lz_outline *now, const lz_outline *before, int call, int index) {
  sources is = sources_of(now, call), was = sources_of(before, call);
  // A tensor that is one number throughout, as an optimizer's state is at first, is read as that number.
  if ((is.arrays - was.arrays) * (int64_t)(is.numbers - was.numbers) < 0) {
    lz_change change = change_at(LZ_CHANGE_STATE, now, call);
    lz_text_add(&change.what, "reads a tensor that %s one number throughout",
                is.arrays > was.arrays ? "no longer holds" : "now holds");
    return change;
  }
  bool has_lost_slice = is.fixed_slices < was.fixed_slices && is.numbers > was.numbers;
  if (has_lost_slice || is.sliding_slices > was.sliding_slices) {
    lz_change change = motion_change(now, call);
    if (has_lost_slice) {
      lz_text_add(&change.what, "; it was ");
      add_slice(&change.what, was.last_fixed_slice);
    }
    return change;
  }
  if (index < now->calls.items[call].node_end && index < before->calls.items[call].node_end) {
    const lz_node *a = node_at(now, index), *b = node_at(before, index);
    if (is_slice(a) && a->prim == b->prim && !has_same_attrs(a, b)) {
      return attrs_change(change_at(LZ_CHANGE_SLICE, now, call), a->prim == LZ_SLICE ? "reads" : "writes",
                          add_slice, a, b);
    }
    if (a->prim == b->prim && a->operand_count == 0 && !lz_type_equal(a->results->type, b->results->type))
      return type_change(now, call, a->prim == LZ_INPUT ? "reads" : "works on", a->results->type,
                         b->results->type);
    if (a->prim == b->prim && a->sharding != b->sharding)
      return sharding_change(change_at(LZ_CHANGE_SHARDING, now, call), "reads", a->results);
    if (a->prim == LZ_CONSTANT && b->prim == LZ_CONSTANT)
      return attrs_change(change_at(LZ_CHANGE_CONSTANT, now, call), "uses the constant", add_constant, a, b);
    if (a->prim == b->prim && (a->prim == LZ_BROADCAST || a->prim == LZ_RESHAPE) &&
        !lz_type_equal(a->results->type, b->results->type)) {
      return type_change(now, call, "works on", a->results->type, b->results->type);
    }
  }
  if (!lz_type_equal(result_of(now, call), result_of(before, call)))
    return type_change(now, call, "gives", result_of(now, call), result_of(before, call));
  lz_change change = change_at(LZ_CHANGE_ARGUMENT, now, call);
  lz_text_add(&change.what, "has other tensors, strides or options, and still gives ");
  add_type(&change.what, result_of(now, call));
  return change;
}

static lz_change operator_change(const lz_outline *now, const lz_outline *before, shared_ops shared) {
  int end = now->calls.count - shared.last, earlier_end = before->calls.count - shared.last;
  bool adds = shared.first < end, drops = shared.first < earlier_end;
  // A copy into a contiguous slice is no part of the program until the slice moves.
  if (adds && strcmp(now->calls.items[shared.first].op, "copy_") == 0 &&
      sources_of(now, shared.first).sliding_slices) {
    return motion_change(now, shared.first);
  }
  bool is_at_edge = adds != drops && (shared.first == 0 || shared.last == 0);
  lz_change change = {
      is_at_edge ? LZ_CHANGE_LENGTH : LZ_CHANGE_OPERATOR,
      shared.first < now->calls.count ? now->calls.items[shared.first].line : lz_name_intern("")};
  if (adds) {
    lz_text_add(&change.what, drops ? "it runs " : "it also runs ");
    add_ops(&change.what, now, shared.first, end);
  }
  if (drops) {
    lz_text_add(&change.what, "%s",
                adds          ? " in place of "
                : !is_at_edge ? "it skips "
                : shared.last ? "it starts after "
                              : "it ends before ");
    add_ops(&change.what, before, shared.first, earlier_end);
    const char *line = before->calls.items[shared.first].line;
    if (*line && line != change.line) lz_text_add(&change.what, " (from %s)", line);
  }
  return change;
}

static int call_making(const lz_outline *outline, lz_value value) {
  int index = 0;
  while (node_at(outline, index) != value->node) index++;
  return lz_outline_call_of(outline, index);
}

// The programs have the same nodes. Outputs are in the order of their values.
static lz_change boundary_change(const lz_outline *now, const lz_outline *before) {
  const lz_program *a = now->program, *b = before->program;
  for (int i = 0; i < a->outputs.count || i < b->outputs.count; i++) {
    int id = i < a->outputs.count ? a->outputs.items[i].value->id : INT32_MAX;
    int earlier_id = i < b->outputs.count ? b->outputs.items[i].value->id : INT32_MAX;
    if (id == earlier_id) continue;
    const lz_outline *keeper = id < earlier_id ? now : before;
    lz_value kept = keeper->program->outputs.items[i].value;
    lz_change change = change_at(LZ_CHANGE_OUTPUTS, now, call_making(keeper, kept));
    lz_text_add(&change.what, "gives a ");
    add_type(&change.what, kept->type);
    lz_text_add(&change.what, " that %s outlives the step", keeper == now ? "now" : "no longer");
    return change;
  }
  for (int i = 0; i < a->outputs.count; i++) {
    const lz_program_output *output = &a->outputs.items[i];
    if (output->sharding != b->outputs.items[i].sharding) {
      return sharding_change(change_at(LZ_CHANGE_SHARDING, now, call_making(now, output->value)), "gives",
                             output->value);
    }
    if (output->donor == b->outputs.items[i].donor) continue;
    lz_change change = change_at(LZ_CHANGE_DONATION, now, call_making(now, output->value));
    lz_text_add(&change.what, "%s overwrite its input, a ", output->donor < 0 ? "can no longer" : "can now");
    add_type(&change.what, output->value->type);
    return change;
  }
  if (memcmp(a->assignment.devices, b->assignment.devices, sizeof(a->assignment.devices)) != 0) {
    lz_change change = {LZ_CHANGE_NEW, lz_name_intern("")};
    lz_text_add(&change.what, "it runs on other devices");
    return change;
  }
  bool is_precision = lz_numerics_code(a->numerics) != lz_numerics_code(b->numerics);
  if (!is_precision && (now->is_padded || before->is_padded)) {
    lz_change change = {LZ_CHANGE_PADDING, lz_name_intern("")};
    lz_text_add(&change.what, "it is padded in another way");
    return change;
  }
  lz_change change = {is_precision ? LZ_CHANGE_PRECISION : LZ_CHANGE_NEW, lz_name_intern("")};
  lz_text_add(&change.what, is_precision
                                ? "the precision of float32 products, or determinism, is set otherwise"
                                : "the same program has left the cache");
  return change;
}

lz_change lz_outline_compare(const lz_outline *now, const lz_outline *before) {
  if (!before) {
    lz_change change = {LZ_CHANGE_NEW, now->calls.items[0].line};
    lz_text_add(&change.what, "it runs ");
    add_ops(&change.what, now, 0, now->calls.count);
    return change;
  }
  shared_ops ops = find_shared_ops(now, before);
  int nodes = shared_nodes(now, before);
  bool has_same_ops = ops.first == now->calls.count && ops.first == before->calls.count;
  if (has_same_ops && nodes == node_count(now) && nodes == node_count(before))
    return boundary_change(now, before);
  // Past its last node a program has no call, and the other may have one more.
  int call = nodes < node_count(now) ? lz_outline_call_of(now, nodes) : now->calls.count;
  call = (int)lz_min64(call,
                       nodes < node_count(before) ? lz_outline_call_of(before, nodes) : before->calls.count);
  if (!has_same_ops && call >= ops.first) return operator_change(now, before, ops);
  lz_change change = call_change(now, before, call, nodes);
  if (!has_same_ops) lz_text_add(&change.what, "; later operators differ too");
  return change;
}
