// Packing 4-bit weights, and the shape rule and the plain form of their matmul.
#include "ir/int4.h"

#include "ir/expand.h"
#include "ir/rules.h"

// ---- Nibbles, which are the first dimension ----

static lz_value join_nibbles(lz_value nibbles) {
  lz_value joined = lz_slice_along(nibbles, 0, 0, 1);
  for (int i = 1; i < lz_dim(nibbles, 0); i++)
    joined = lz_or(joined, lz_shift_left(lz_slice_along(nibbles, 0, i, 1), lz_const_like(nibbles, 4 * i)));
  return joined;
}

static lz_value split_nibbles(lz_value packed) {
  const lz_dtype dtype = lz_dtype_of(packed);
  const lz_shape shape = lz_shape_insert(lz_shape_of(packed), 0, 2 * (int64_t)lz_dtype_bytes(dtype));
  lz_value shifts = lz_mul(lz_iota(lz_graph_of(packed), dtype, shape, 0), lz_const_like(packed, 4));
  return lz_and(lz_shift_right(packed, shifts), lz_const_like(packed, 15));
}

// ---- Layouts ----

// Codes [cols, depth], split as `shape` and permuted by `order`, are [nibble, packed...].
typedef struct {
  lz_shape shape, order;
} arrangement;

static arrangement blocks_of(bool in_halves, int64_t count, int64_t width, int64_t depth) {
  return in_halves ? (arrangement){LZ_SHAPE(count, 2, width / 2, depth), LZ_SHAPE(1, 0, 3, 2)}
                   : (arrangement){LZ_SHAPE(count, width / 2, 2, depth), LZ_SHAPE(2, 0, 3, 1)};
}

static arrangement tiles_of(int64_t runs, int64_t cols, int64_t depth) {
  return (arrangement){LZ_SHAPE(cols / 8, 8, depth / 32 / runs, runs, 4, 4, 2),
                       LZ_SHAPE(6, 4, 0, 2, 1, 5, 3)};
}

static lz_value pack(lz_value codes, arrangement a, lz_shape packed_shape) {
  lz_value nibbles = lz_transpose(lz_reshape(codes, a.shape), a.order);
  const int64_t count = lz_shape_count(packed_shape);
  return lz_reshape(join_nibbles(lz_reshape(nibbles, LZ_SHAPE(lz_count(codes) / count, count))),
                    packed_shape);
}

static lz_value unpack(lz_value packed, arrangement a, lz_shape codes_shape) {
  lz_shape permuted = a.shape;
  for (int i = 0; i < permuted.rank; i++) permuted.dims[i] = a.shape.dims[a.order.dims[i]];
  lz_value nibbles = lz_reshape(split_nibbles(lz_flatten(packed)), permuted);
  return lz_reshape(lz_transpose(nibbles, lz_permutation_inverse(a.order)), codes_shape);
}

typedef lz_value conversion(lz_value from, arrangement a, lz_shape to_shape);

// The whole blocks, and then the narrower one. `length` is the second size of the result.
static lz_value convert_blocks(conversion *convert, lz_value from, lz_int4_attrs attrs, int64_t depth,
                               int64_t length) {
  const int64_t count = lz_dim(from, 0) / attrs.width, whole = count * attrs.width,
                rest = lz_dim(from, 0) - whole;
  lz_value parts[2];
  int part_count = 0;
  if (whole) {
    parts[part_count++] = convert(lz_slice_along(from, 0, 0, whole),
                                  blocks_of(attrs.layout == LZ_INT4_HALVES, count, attrs.width, depth),
                                  LZ_SHAPE(whole, length));
  }
  if (rest) {
    parts[part_count++] = convert(lz_slice_along(from, 0, whole, rest), blocks_of(false, 1, rest, depth),
                                  LZ_SHAPE(rest, length));
  }
  return lz_concat(parts, part_count, 0);
}

static lz_type packed_type(lz_int4_attrs attrs, int64_t cols, int64_t depth) {
  return attrs.layout == LZ_INT4_TILES
             ? lz_type_make(LZ_I32, LZ_SHAPE(cols / 8, depth / 32 / attrs.width, 32, attrs.width))
             : lz_type_make(LZ_U8, LZ_SHAPE(cols, depth / 2));
}

lz_value lz_int4_pack(lz_value codes, lz_int4_attrs attrs) {
  const int64_t cols = lz_dim(codes, 0), depth = lz_dim(codes, 1);
  const lz_type type = packed_type(attrs, cols, depth);
  if (type.count == 0) return lz_zeros(lz_graph_of(codes), type.dtype, type.shape);
  if (attrs.layout != LZ_INT4_TILES) return convert_blocks(pack, codes, attrs, depth, depth / 2);
  return pack(lz_convert(codes, LZ_I32), tiles_of(attrs.width, cols, depth), type.shape);
}

// ---- The matmul ----

lz_value lz_int4_matmul(lz_value x, lz_value packed, lz_value factors, lz_int4_attrs attrs) {
  return lz_graph_add(lz_graph_of(x),
                      &(lz_node_spec){LZ_INT4_MATMUL, LZ_OPERANDS(x, packed, factors), LZ_ATTRS(attrs)});
}

void lz_int4_matmul_rule(lz_node *node) {
  LZ_REQUIRE(node, lz_node_takes(node, 3, sizeof(lz_int4_attrs)));
  const lz_int4_attrs *attrs = lz_node_attrs(node);
  lz_value x = node->operands[0], packed = node->operands[1], factors = node->operands[2];
  const int64_t depth = lz_dim(x, 1), groups = lz_dim(factors, 0), cols = lz_dim(factors, 1);
  LZ_REQUIRE(node, lz_rank(x) == 2 && lz_dtype_of(factors) == lz_dtype_of(x));
  LZ_REQUIRE(node, lz_has_shape(factors, LZ_SHAPE(groups, cols, 2)) && lz_count(factors) > 0);
  LZ_REQUIRE(node, depth > 0 && depth % (32 * groups) == 0 && cols % 8 == 0 && attrs->width > 0);
  const lz_type type = packed_type(*attrs, cols, depth);
  LZ_REQUIRE(node, lz_dtype_of(packed) == type.dtype && lz_has_shape(packed, type.shape));
  LZ_REQUIRE(node, 2 * lz_type_bytes(&type) == cols * depth);
  lz_node_set_type(node, lz_dtype_of(x), LZ_SHAPE(lz_dim(x, 0), cols));
}

void lz_expand_int4_matmul(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const lz_int4_attrs *attrs = lz_node_attrs(node);
  lz_value x = operands[0], packed = operands[1], factors = lz_transpose(operands[2], LZ_SHAPE(1, 0, 2));
  const int64_t depth = lz_dim(x, 1), cols = lz_dim(factors, 0), groups = lz_dim(factors, 1);
  lz_value codes = attrs->layout == LZ_INT4_TILES
                       ? unpack(packed, tiles_of(attrs->width, cols, depth), LZ_SHAPE(cols, depth))
                       : convert_blocks(unpack, packed, *attrs, depth, depth);
  lz_value numbers = lz_convert(lz_reshape(codes, LZ_SHAPE(cols, groups, depth / groups)), lz_dtype_of(x));
  lz_value scaled =
      lz_fusible(LZ_MUL, lz_sub(numbers, lz_const_like(x, 8)), lz_slice_along(factors, 2, 0, 1));
  lz_value weights = lz_reshape(lz_add(scaled, lz_slice_along(factors, 2, 1, 1)), LZ_SHAPE(cols, depth));
  out_results[0] = lz_matmul(x, lz_swap_dims(weights, 0, 1));
}
