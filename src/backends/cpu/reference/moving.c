// The primitives that are strided copies.
#include "backends/cpu/reference/primitives.h"

typedef int64_t per_dim[LZ_MAX_RANK];

static void copy_box(const lz_cpu *cpu, const lz_type *type, const int64_t *sizes, lz_operand from, void *to,
                     const int64_t *to_strides) {
  lz_nest nest;
  lz_nest_init(&nest, type->dtype);
  for (int i = 0; i < type->shape.rank; i++) lz_nest_add(&nest, sizes[i], from.strides[i], to_strides[i]);
  lz_nest_copy(cpu, &nest, from.data, to);
}

static const int64_t *operand_strides(const lz_node *node, const lz_operand *operands, int index,
                                      int64_t *storage) {
  return lz_strides_of(&node->operands[index]->type->shape, operands[index].strides, storage);
}

bool lz_evaluate_broadcast(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                           void *const *results) {
  per_dim storage, strides = {0};
  const int64_t *from = operand_strides(node, operands, 0, storage);
  for (int i = 0; i < lz_rank(node->operands[0]); i++)
    strides[node->attrs[i]] = lz_dim(node->operands[0], i) == 1 ? 0 : from[i];
  return lz_evaluate_copy(cpu, node->results->type, (lz_operand){operands[0].data, strides}, results[0]);
}

bool lz_evaluate_transpose(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                           void *const *results) {
  per_dim storage, strides;
  const int64_t *from = operand_strides(node, operands, 0, storage);
  for (int i = 0; i < node->attr_count; i++) strides[i] = from[node->attrs[i]];
  return lz_evaluate_copy(cpu, node->results->type, (lz_operand){operands[0].data, strides}, results[0]);
}

bool lz_evaluate_reverse(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                         void *const *results) {
  const lz_type *type = node->operands[0]->type;
  per_dim storage, strides;
  const int64_t *from = operand_strides(node, operands, 0, storage);
  int64_t offset = 0;
  for (int i = 0; i < type->shape.rank; i++) {
    const bool reverses = lz_axes_has((lz_axes)node->attrs[0], i);
    strides[i] = reverses ? -from[i] : from[i];
    if (reverses) offset += (type->shape.dims[i] - 1) * from[i];
  }
  const lz_operand reversed = {lz_at(operands[0].data, type->dtype, offset), strides};
  return lz_evaluate_copy(cpu, type, reversed, results[0]);
}

// Where a slice of operand 0 begins, given that operand's strides, and the slice's own strides.
static int64_t locate_slice(const lz_node *node, const lz_operand *operands, int first_start,
                            const int64_t *strides, int64_t *out_strides) {
  const lz_bounds *bounds = lz_node_attrs(node);
  const lz_shape *shape = &node->operands[0]->type->shape;
  int64_t offset = 0;
  for (int i = 0; i < shape->rank; i++) {
    int64_t start = bounds[i].start;
    if (node->operand_count > first_start) {
      const lz_dtype dtype = lz_dtype_of(node->operands[first_start + i]);
      lz_convert_run(dtype, LZ_I64, 1, operands[first_start + i].data, &start);
      start = lz_clamp_index(dtype, start, shape->dims[i] - bounds[i].size);
    }
    offset += start * strides[i];
    // The step of a single element may be any number.
    out_strides[i] = bounds[i].size > 1 ? bounds[i].step * strides[i] : 0;
  }
  return offset;
}

bool lz_evaluate_slice(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                       void *const *results) {
  const lz_type *type = node->results->type;
  per_dim storage, strides;
  const int64_t offset =
      locate_slice(node, operands, 1, operand_strides(node, operands, 0, storage), strides);
  const lz_operand slice = {lz_at(operands[0].data, type->dtype, offset), strides};
  return lz_evaluate_copy(cpu, type, slice, results[0]);
}

bool lz_evaluate_slice_update(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                              void *const *results) {
  const lz_type *type = node->operands[0]->type, *update = node->operands[1]->type;
  per_dim whole, storage, strides;
  const int64_t offset = locate_slice(node, operands, 2, lz_strides_of(&type->shape, NULL, whole), strides);
  if (update->count < type->count) lz_evaluate_copy(cpu, type, operands[0], results[0]);
  if (update->count == 0) return true;
  const lz_operand from = {operands[1].data, operand_strides(node, operands, 1, storage)};
  copy_box(cpu, update, update->shape.dims, from, lz_at(results[0], type->dtype, offset), strides);
  return true;
}

bool lz_evaluate_pad(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                     void *const *results) {
  static const per_dim kEverywhere = {0};
  const lz_type *type = node->results->type, *x = node->operands[0]->type;
  const lz_padding *padding = lz_node_attrs(node);
  const lz_operand fill = {operands[1].data, kEverywhere};
  bool fills_all = x->count == 0 || lz_type_bytes(type) <= LZ_BLOCK_BYTES;
  for (int i = 0; i < type->shape.rank; i++) fills_all |= padding[i].interior > 0;
  if (fills_all) lz_evaluate_copy(cpu, type, fill, results[0]);
  if (x->count == 0) return true;

  // The box shrinks to the operand's one dimension at a time, and what it gives up is filled.
  per_dim whole, storage, strides, sizes;
  lz_strides_of(&type->shape, NULL, whole);
  memcpy(sizes, type->shape.dims, sizeof sizes);
  char *corner = results[0];
  for (int i = 0; i < type->shape.rank; i++) {
    sizes[i] = padding[i].low;
    if (!fills_all) copy_box(cpu, type, sizes, fill, corner, whole);
    corner = lz_at(corner, type->dtype, padding[i].low * whole[i]);
    sizes[i] = padding[i].high;
    if (!fills_all)
      copy_box(cpu, type, sizes, fill, lz_at(corner, type->dtype, x->shape.dims[i] * whole[i]), whole);
    sizes[i] = x->shape.dims[i];
    strides[i] = sizes[i] > 1 ? (padding[i].interior + 1) * whole[i] : 0;
  }
  copy_box(cpu, type, sizes, (lz_operand){operands[0].data, operand_strides(node, operands, 0, storage)},
           corner, strides);
  return true;
}

// ---- Concatenation ----

enum { MOST_GROUPS = 64 };

// Neighbouring operands are a group, which one thread copies.
typedef struct {
  lz_cpu cpu;
  const lz_node *node;
  const lz_operand *operands;
  void *result;
  int64_t group_size, starts[MOST_GROUPS];
  per_dim strides;
} concatenation;

static void copy_groups(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const concatenation *c = context;
  const int64_t dim = c->node->attrs[0], last = lz_min64(end * c->group_size, c->node->operand_count);
  int64_t start = c->starts[first];
  for (int64_t i = first * c->group_size; i < last; i++) {
    const lz_type *type = c->node->operands[i]->type;
    per_dim storage;
    const lz_operand from = {c->operands[i].data, operand_strides(c->node, c->operands, (int)i, storage)};
    copy_box(&c->cpu, type, type->shape.dims, from, lz_at(c->result, type->dtype, start * c->strides[dim]),
             c->strides);
    start += type->shape.dims[dim];
  }
}

bool lz_evaluate_concat(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                        void *const *results) {
  const lz_type *type = node->results->type;
  const int64_t dim = node->attrs[0], count = node->operand_count;
  concatenation c;
  c.node = node;
  c.operands = operands;
  c.result = results[0];
  c.group_size = lz_ceil_div(count, MOST_GROUPS);
  lz_strides_of(&type->shape, NULL, c.strides);
  int64_t groups = 0, length = 0, longest = 0;
  for (int64_t i = 0; i < count; i++) {
    if (i == groups * c.group_size) c.starts[groups++] = length;
    length += node->operands[i]->type->shape.dims[dim];
    longest = lz_max64(longest, node->operands[i]->type->shape.dims[dim]);
  }
  // The threads share each operand if one is much of the whole, or if groups would share lines of the cache.
  const int64_t group_run = length * c.strides[dim] * lz_dtype_bytes(type->dtype) / lz_max64(groups, 1);
  const bool shares_each = longest * cpu->threads > length || group_run < 4 * LZ_CACHE_LINE;
  const lz_cpu alone = lz_cpu_alone(cpu);
  c.cpu = shares_each ? *cpu : alone;
  const double cycles = ((double)lz_type_bytes(type) / 8 + 50.0 * (double)count) / (double)groups;
  return lz_run_ranges(shares_each ? &alone : cpu, &(lz_ranges){groups, cycles, copy_groups, &c});
}
