#include "reference_support.h"

#include <complex.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
  void *data;
  lz_operand strided;
} array;

static lz_graph graph;
static LZ_LIST(array) arrays;  // By the value's id.
static bool evaluated[LZ_PRIM_COUNT][LZ_DTYPE_COUNT];

static struct {
  void (*test)(const lz_cpu *cpu, lz_dtype dtype);
  int kinds;
  bool is_large;
} current;

static void run_dtypes(const lz_cpu *cpu) {
  for (lz_dtype dtype = 0; dtype < LZ_DTYPE_COUNT; dtype++) {
    if (!lz_dtype_is(dtype, current.kinds)) continue;
    current.is_large = cpu->threads > 1 && cpu->simd == lz_simd_supported(0) && dtype == LZ_F64;
    lz_graph_init(&graph);
    current.test(cpu, dtype);
    lz_graph_release(&graph);
  }
}

void for_each_dtype(const char *name, int kinds, int count, void (*test)(const lz_cpu *cpu, lz_dtype dtype)) {
  current.test = test;
  current.kinds = kinds;
  for_each_cpu(name, count, run_dtypes);
}

lz_shape random_dims(int low_rank, int high_rank, int64_t most) {
  lz_shape shape = {(int)random_int(current.is_large ? lz_max64(low_rank, 1) : low_rank, high_rank)};
  const int64_t first = random_int(0, LZ_MAX_RANK);
  for (int i = 0; i < shape.rank; i++) {
    const int64_t limit = lz_max64(1, i + 1 == shape.rank ? most : (int64_t)sqrt((double)most));
    int64_t size = one_in(6) ? 1 : random_int(lz_min64(2, limit), one_in(4) ? lz_min64(limit, 5) : limit);
    if (i + 1 == shape.rank && (current.is_large || one_in(2))) size = limit;
    shape.dims[(first + i) % shape.rank] = one_in(60) && !current.is_large ? 0 : size;
    most /= size;
  }
  return shape;
}

int64_t random_size(void) {
  return current.is_large ? 600000 : one_in(100) ? 150000 : one_in(4) ? 6000 : 100;
}
bool is_large(void) { return current.is_large; }

lz_dtype random_dtype(int kinds) {
  for (;;) {
    const lz_dtype dtype = (lz_dtype)random_int(0, LZ_DTYPE_COUNT - 1);
    if (lz_dtype_is(dtype, kinds)) return dtype;
  }
}

lz_shape index_of(const lz_shape *shape, int64_t offset) {
  lz_shape index;
  index.rank = shape->rank;
  for (int i = shape->rank - 1; i >= 0; i--) {
    index.dims[i] = offset % shape->dims[i];
    offset /= shape->dims[i];
  }
  return index;
}

int64_t offset_of(const lz_shape *shape, const lz_shape *index) {
  int64_t offset = 0;
  for (int i = 0; i < shape->rank; i++) offset = offset * shape->dims[i] + index->dims[i];
  return offset;
}

void *data_of(lz_value x) { return arrays.items[x->id].data; }

static double half_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31
                          ? (fraction ? NAN : INFINITY)
                          : ldexp(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
  return bits >> 15 ? -size : size;
}

// To the evaluator, a float8 is a byte.
static lz_dtype as_evaluated(lz_dtype dtype) { return lz_dtype_is(dtype, LZ_KIND_FLOAT8) ? LZ_U8 : dtype; }

number get(lz_value x, int64_t offset) {
  const void *data = data_of(x);
  switch (as_evaluated(lz_dtype_of(x))) {
    case LZ_BOOL:
    case LZ_U8: return ((const uint8_t *)data)[offset];
    case LZ_U16: return ((const uint16_t *)data)[offset];
    case LZ_U32: return ((const uint32_t *)data)[offset];
    case LZ_U64: return (double)((const uint64_t *)data)[offset];
    case LZ_I8: return ((const int8_t *)data)[offset];
    case LZ_I16: return ((const int16_t *)data)[offset];
    case LZ_I32: return ((const int32_t *)data)[offset];
    case LZ_I64: return (double)((const int64_t *)data)[offset];
    case LZ_F16: return half_value(((const uint16_t *)data)[offset]);
    case LZ_BF16:
      return (union {
               uint32_t bits;
               float value;
             }){(uint32_t)((const uint16_t *)data)[offset] << 16}
          .value;
    case LZ_F32: return ((const float *)data)[offset];
    case LZ_F64: return ((const double *)data)[offset];
    case LZ_C64: return ((const _Complex float *)data)[offset];
    default: return ((const number *)data)[offset];
  }
}

static void store(lz_dtype dtype, void *data, int64_t offset, number value) {
  lz_scalar scalar = {LZ_C128, .real = creal(value), .imaginary = cimag(value)};
  if (dtype == LZ_U64 && creal(value) >= 0x1p63) scalar = lz_scalar_int(-1);
  const lz_bits bits = lz_scalar_to_bits(scalar, as_evaluated(dtype));
  memcpy((char *)data + offset * lz_dtype_bytes(dtype), &bits, (size_t)lz_dtype_bytes(dtype));
}

void set(lz_value x, int64_t offset, number value) { store(lz_dtype_of(x), data_of(x), offset, value); }

static void *stale_memory(const lz_type *type) {
  return memset(test_alloc(type->count, (size_t)lz_dtype_bytes(type->dtype)), 0x5a,
                (size_t)lz_type_bytes(type));
}

lz_value try_node(const lz_node_spec *spec) {
  lz_value result = lz_graph_add(&graph, spec);
  if (graph.error) {
    lz_status_release(lz_graph_take_error(&graph));
    return NULL;
  }
  LZ_RESERVE(arrays, graph.value_count);
  for (int i = 0; i < result->node->result_count; i++)
    arrays.items[result[i].id] = (array){stale_memory(result[i].type)};
  return result;
}

lz_value zero_array(lz_dtype dtype, lz_shape shape) {
  const lz_type type = lz_type_make(dtype, shape);
  lz_value x = try_node(&(lz_node_spec){LZ_INPUT, LZ_DECLARE(type)});
  CHECK(x);
  memset(data_of(x), 0, (size_t)lz_type_bytes(&type));
  return x;
}

lz_value random_array(lz_dtype dtype, lz_shape shape, int64_t low, int64_t high) {
  lz_value x = zero_array(dtype, shape);
  if (lz_count(x) == 0) return x;
  // The dimensions are rotated, and some are spread out, reversed or broadcast.
  int64_t *strides = test_alloc(shape.rank, sizeof *strides), span = 1, start = 0;
  const int64_t first = one_in(2) ? 0 : random_int(0, LZ_MAX_RANK), bytes = lz_dtype_bytes(dtype);
  for (int i = shape.rank - 1; i >= 0; i--) {
    const int64_t dim = (first + i) % shape.rank, stride = one_in(8) ? 0 : span + one_in(5);
    strides[dim] = one_in(8) ? -stride : stride;
    span += (shape.dims[dim] - 1) * stride;
    if (strides[dim] < 0) start += (shape.dims[dim] - 1) * stride;
  }
  low = lz_dtype_is(dtype, LZ_KIND_BOOL | LZ_KIND_UNSIGNED) ? lz_max64(low, 0) : low;
  high = dtype == LZ_BOOL ? 1 : high;
  char *memory = test_alloc(span, (size_t)bytes);
  for (int64_t i = 0; i < span; i++) {
    const int64_t imaginary = lz_dtype_is(dtype, LZ_KIND_COMPLEX) ? random_int(low, high) : 0;
    store(dtype, memory, i, (double)random_int(low, high) + (double)imaginary * I);
  }
  for (int64_t i = 0; i < lz_count(x); i++) {
    const lz_shape index = index_of(&shape, i);
    int64_t offset = start;
    for (int dim = 0; dim < shape.rank; dim++) offset += index.dims[dim] * strides[dim];
    memcpy((char *)data_of(x) + i * bytes, memory + offset * bytes, (size_t)bytes);
  }
  arrays.items[x->id].strided = (lz_operand){memory + start * bytes, strides};
  return x;
}

static bool is_same(double a, double b) { return a == b || (isnan(a) && isnan(b)); }

void check_same(lz_value actual, lz_value expected) {
  CHECK(lz_type_equal(actual->type, expected->type));
  if (memcmp(data_of(actual), data_of(expected), (size_t)lz_type_bytes(actual->type)) == 0) return;
  for (int64_t i = 0; i < lz_count(actual); i++) {
    const number a = get(actual, i), b = get(expected, i);
    CHECK_THAT(is_same(creal(a), creal(b)) && is_same(cimag(a), cimag(b)),
               "%s to %s %s: element %lld is %.17g%+.17gi, not %.17g%+.17gi",
               lz_prims[actual->node->prim].name, lz_dtype_name(lz_dtype_of(actual)),
               LZ_SHOW(lz_shape_of(actual)), (long long)i, creal(a), cimag(a), creal(b), cimag(b));
  }
  CHECK(lz_is(actual, LZ_KIND_INEXACT));
}

lz_value evaluate(const lz_cpu *cpu, lz_value result) {
  CHECK(result);
  const lz_node *node = result->node;
  lz_operand *operands = test_alloc(node->operand_count, sizeof *operands);
  for (int i = 0; i < node->operand_count; i++) operands[i] = (lz_operand){data_of(node->operands[i])};
  lz_value last = result + node->result_count - 1;
  CHECK(lz_evaluate(&(lz_cpu){cpu->simd, 1}, node, operands, (void *[]){data_of(result), data_of(last)}));
  evaluated[node->prim][lz_dtype_of(node->operand_count ? node->operands[0] : result)] = true;

  lz_value again[2] = {zero_array(lz_dtype_of(result), lz_shape_of(result)),
                       zero_array(lz_dtype_of(last), lz_shape_of(last))};
  void *memory[2] = {data_of(again[0]), data_of(again[1])};
  memset(memory[0], 0x3c, (size_t)lz_type_bytes(result->type));
  const int64_t overwritten = random_int(0, node->operand_count);
  for (int i = 0; i < node->operand_count; i++) {
    const lz_operand strided = arrays.items[node->operands[i]->id].strided;
    if (i == overwritten && lz_evaluates_in_place(node, i)) {
      operands[i].data = memcpy(memory[0], operands[i].data, (size_t)lz_type_bytes(result->type));
    } else if (strided.data && lz_evaluates_strided(node, i) && !one_in(4)) {
      operands[i] = strided;
    }
  }
  CHECK(lz_evaluate(cpu, node, operands, memory));
  for (int i = 0; i < node->result_count && i < 2; i++) check_same(result + i, again[i]);
  return result;
}

bool was_evaluated(lz_prim prim, lz_dtype dtype) { return evaluated[prim][dtype]; }
