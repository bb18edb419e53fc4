// Builders of the leaves and the elementwise primitives.
#include <string.h>

#include "ir/build.h"
#include "ir/float8.h"

lz_value lz_constant(lz_graph *graph, lz_dtype dtype, lz_scalar value) {
  lz_type type = {dtype, 1};
  lz_bits bits = lz_scalar_to_bits(value, dtype);
  return lz_graph_add(graph, &(lz_node_spec){LZ_CONSTANT, LZ_ATTRS(bits), LZ_DECLARE(type)});
}

lz_value lz_const_like(lz_value like, double value) {
  return lz_constant(lz_graph_of(like), lz_dtype_of(like), lz_scalar_real(value));
}

lz_value lz_const_int(lz_graph *graph, lz_dtype dtype, int64_t value) {
  return lz_constant(graph, dtype, lz_scalar_int(value));
}

bool lz_is_constant(lz_value x, double value) {
  if (x->node->prim == LZ_BROADCAST) x = x->node->operands[0];
  lz_bits bits = lz_scalar_to_bits(lz_scalar_real(value), lz_dtype_of(x));
  return x->node->prim == LZ_CONSTANT && memcmp(x->node->attrs, &bits, sizeof(bits)) == 0;
}

lz_value lz_runtime_bits(lz_graph *graph, lz_dtype dtype, lz_bits bits) {
  lz_type type = {dtype, 1};
  lz_value scalar = lz_graph_add(graph, &(lz_node_spec){LZ_SCALAR, LZ_DECLARE(type)});
  scalar->node->bound.bits = bits;
  return scalar;
}

lz_value lz_runtime_scalar(lz_graph *graph, lz_dtype dtype, lz_scalar value) {
  return lz_runtime_bits(graph, dtype, lz_scalar_to_bits(value, dtype));
}

lz_value lz_zeros(lz_graph *graph, lz_dtype dtype, lz_shape shape) {
  return lz_broadcast(lz_const_int(graph, dtype, 0), shape);
}

lz_value lz_iota(lz_graph *graph, lz_dtype dtype, lz_shape shape, int dim) {
  lz_type type = lz_type_make(dtype, shape);
  int64_t attr = dim;
  return lz_graph_add(graph, &(lz_node_spec){LZ_IOTA, LZ_ATTRS(attr), LZ_DECLARE(type)});
}

// Adds an elementwise node, broadcasting the operands that need it.
static lz_value add_broadcasting(lz_prim prim, lz_value *operands, int count, const int64_t *attr) {
  lz_graph *graph = lz_graph_of(operands[0]);
  const lz_shape *first = NULL;
  bool agree = true;
  for (int i = 0; i < count; i++) {
    const lz_shape *shape = &operands[i]->type->shape;
    if (shape->rank == 0) continue;
    if (!first) first = shape;
    agree = agree && (shape == first || lz_shape_equal(shape, first));
  }
  if (!agree) {
    lz_shape shape = *first;
    for (int i = 0; i < count; i++) {
      const lz_shape *other = &operands[i]->type->shape;
      if (!lz_shape_broadcast(&shape, other->dims, other->rank)) {
        return lz_graph_fail(graph, LZ_INVALID_ARGUMENT, "cannot broadcast %s with %s", LZ_SHOW(*first),
                             LZ_SHOW(*other));
      }
    }
    for (int i = 0; i < count; i++) {
      if (lz_rank(operands[i]) > 0) operands[i] = lz_broadcast(operands[i], shape);
    }
  }
  return lz_graph_add(graph, &(lz_node_spec){prim, operands, count, attr, attr ? sizeof(*attr) : 0});
}

lz_value lz_unary(lz_prim prim, lz_value x) {
  // StableHLO has these two for signed types only.
  if (lz_is(x, LZ_KIND_UNSIGNED) && prim == LZ_ABS) return x;
  if (lz_is(x, LZ_KIND_UNSIGNED) && prim == LZ_SIGN)
    return lz_convert(lz_convert(x, LZ_BOOL), lz_dtype_of(x));
  return lz_graph_add(lz_graph_of(x), &(lz_node_spec){prim, &x, 1});
}

lz_value lz_binary(lz_prim prim, lz_value a, lz_value b) {
  if ((prim == LZ_DIV || prim == LZ_REM) && lz_is(b, LZ_KIND_INTEGER)) {
    b = lz_select(lz_eq(b, lz_const_like(b, 0)), lz_const_like(b, 1), b);
  }
  return add_broadcasting(prim, (lz_value[]){a, b}, 2, NULL);
}

lz_value lz_fusible(lz_prim prim, lz_value a, lz_value b) {
  return add_broadcasting(prim, (lz_value[]){a, b}, 2, &(int64_t){true});
}

lz_value lz_compare(lz_comparison comparison, lz_value a, lz_value b) {
  if (lz_is(a, LZ_KIND_FLOAT8) && lz_dtype_of(a) == lz_dtype_of(b)) {
    a = lz_float8_decode(a, LZ_F32);
    b = lz_float8_decode(b, LZ_F32);
  }
  return add_broadcasting(LZ_COMPARE, (lz_value[]){a, b}, 2, &(int64_t){comparison});
}

lz_value lz_select(lz_value condition, lz_value if_true, lz_value if_false) {
  return add_broadcasting(LZ_SELECT, (lz_value[]){condition, if_true, if_false}, 3, NULL);
}

// Whether `x` is a float of `dtype` that was widened, which loses nothing.
static bool is_widened_from(lz_value x, lz_dtype dtype) {
  return x->node->prim == LZ_CONVERT && lz_dtype_of(x->node->operands[0]) == dtype &&
         lz_is(x, LZ_KIND_FLOAT) && lz_dtype_is(dtype, LZ_KIND_FLOAT) &&
         lz_dtype_bytes(dtype) < lz_dtype_bytes(lz_dtype_of(x));
}

static lz_value add_convert(lz_value x, lz_dtype dtype) {
  if (is_widened_from(x, dtype)) return x->node->operands[0];
  return lz_dtype_of(x) == dtype ? x : add_broadcasting(LZ_CONVERT, &x, 1, &(int64_t){dtype});
}

static lz_value convert_real(lz_value x, lz_dtype dtype) {
  // The primitive saturates, where PyTorch goes through a wider integer and wraps.
  bool wraps = lz_dtype_is(dtype, LZ_KIND_INTEGER) && (lz_dtype_bytes(dtype) < 4 || dtype == LZ_U32);
  return add_convert(wraps && lz_is(x, LZ_KIND_FLOAT) ? add_convert(x, LZ_I64) : x, dtype);
}

lz_value lz_convert(lz_value x, lz_dtype dtype) {
  if (lz_dtype_of(x) == dtype) return x;
  if (lz_is(x, LZ_KIND_FLOAT8)) return lz_float8_decode(x, dtype);
  if (lz_dtype_is(dtype, LZ_KIND_FLOAT8)) return lz_float8_encode(x, dtype);
  if (dtype == LZ_BOOL) return lz_ne(x, lz_const_like(x, 0));
  bool from_complex = lz_is(x, LZ_KIND_COMPLEX);
  if (!lz_dtype_is(dtype, LZ_KIND_COMPLEX)) return convert_real(from_complex ? lz_real(x) : x, dtype);
  if (from_complex) return add_convert(x, dtype);
  lz_value real = add_convert(x, lz_dtype_real(dtype));
  return lz_complex(real, lz_const_like(real, 0));
}

lz_value lz_conj(lz_value x) {
  return lz_is(x, LZ_KIND_COMPLEX) ? lz_complex(lz_real(x), lz_neg(lz_imag(x))) : x;
}
