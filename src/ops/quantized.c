// Products with weights of 8 or 4 bits, and packing those.
#include "ops/quantized.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "ir/int4.h"
#include "ops/formula.h"

static _Atomic(int) host_block_cols = 32;
static _Atomic(bool) host_packs_halves;

void lz_set_host_int4_layout(int block_cols, bool in_halves) {
  if (block_cols != 16 && block_cols != 32 && block_cols != 64) return;
  host_block_cols = block_cols;
  host_packs_halves = in_halves && block_cols > 16;
}

static lz_int4_attrs host_layout(void) {
  return (lz_int4_attrs){host_packs_halves ? LZ_INT4_HALVES : LZ_INT4_NEIGHBOURS, host_block_cols};
}

// An argument that is checked to have this dtype and rank.
static lz_value operand(lz_call *call, int index, const char *what, lz_dtype dtype, int rank) {
  lz_value x = lz_arg_value(call, index);
  const lz_dtype given = lz_arg_dtype(lz_arg_at(call, index));
  if (given == dtype && lz_rank(x) == rank) return x;
  return lz_fail(call, "expected %s of %s with %d dimensions, but got %s %s", what, lz_dtype_name(dtype),
                 rank, lz_dtype_name(given), LZ_SHOW(lz_shape_of(x)));
}

static lz_value activations(lz_call *call) {
  if (lz_wide_dtype(call) == LZ_F32) return operand(call, 0, "activations", call->dtype, 2);
  return lz_fail(call, "expected activations of float32, bfloat16 or float16, but got %s",
                 lz_dtype_name(call->dtype));
}

static lz_value fail_sizes(lz_call *call, lz_value x, lz_value weights, const char *why) {
  return lz_fail(call, "cannot multiply %s by weights %s: %s", LZ_SHOW(lz_shape_of(x)),
                 LZ_SHOW(lz_shape_of(weights)), why);
}

// ---- 8 bits ----

static lz_value int_mm(lz_call *call) {
  lz_value a = operand(call, 0, "a matrix", call->dtype == LZ_U8 ? LZ_U8 : LZ_I8, 2);
  lz_value b = operand(call, 1, "a matrix", LZ_I8, 2);
  if (lz_dim(a, 1) != lz_dim(b, 0)) return fail_sizes(call, a, b, "the inner sizes differ");
  call->dtype = LZ_I32;
  return lz_matmul(lz_convert(a, LZ_I32), lz_convert(b, LZ_I32));
}

// The sums are scaled before they are rounded. Those of float16 could not even hold them.
static lz_value weight_int8pack_mm(lz_call *call) {
  lz_value x = activations(call), weights = operand(call, 1, "weights", LZ_I8, 2);
  lz_value scales = operand(call, 2, "scales", call->dtype, 1);
  if (lz_dim(x, 1) != lz_dim(weights, 1)) return fail_sizes(call, x, weights, "the inner sizes differ");
  if (lz_count(scales) != lz_dim(weights, 0)) return fail_sizes(call, x, weights, "each row needs one scale");
  lz_value sums = lz_matmul(lz_convert(x, LZ_F32), lz_convert(lz_swap_dims(weights, 0, 1), LZ_F32));
  return lz_mul(sums, lz_convert(scales, LZ_F32));
}

// ---- 4 bits ----

static bool is_run_count(int64_t runs) { return runs == 1 || runs == 2 || runs == 4; }

static lz_value convert_weight_to_int4pack_for_cpu(lz_call *call) {
  lz_value codes = operand(call, 0, "weights", LZ_I32, 2);
  if (lz_dim(codes, 0) % 16 || lz_dim(codes, 1) % 2)
    return lz_fail(call, "cannot pack %s: the sizes must be multiples of 16 and 2",
                   LZ_SHOW(lz_shape_of(codes)));
  call->dtype = LZ_U8;
  return lz_int4_pack(lz_convert(codes, LZ_U8), host_layout());
}

// A byte of the argument has two codes, the first in its high bits.
static lz_value convert_weight_to_int4pack(lz_call *call) {
  lz_value bytes = operand(call, 0, "weights", LZ_U8, 2);
  const int64_t cols = lz_dim(bytes, 0), depth = 2 * lz_dim(bytes, 1), tiles = lz_arg_int(call, 1);
  if (tiles % 2 || !is_run_count(tiles / 2))
    return lz_fail(call, "innerKTiles must be 2, 4 or 8, but is %" PRId64, tiles);
  if (cols % 8 || depth % (16 * tiles)) {
    return lz_fail(call, "cannot pack %s: the sizes must be multiples of 8 and %" PRId64,
                   LZ_SHOW(lz_shape_of(bytes)), 8 * tiles);
  }
  bytes = lz_reshape(bytes, LZ_SHAPE(cols, depth / 2, 1));
  lz_value pair[] = {lz_shift_right(bytes, lz_const_like(bytes, 4)), lz_and(bytes, lz_const_like(bytes, 15))};
  call->dtype = LZ_I32;
  return lz_int4_pack(lz_reshape(lz_concat(pair, 2, 2), LZ_SHAPE(cols, depth)),
                      (lz_int4_attrs){LZ_INT4_TILES, tiles / 2});
}

// For arguments (x, packed, group, factors), where `packed` holds weights of shape [cols, depth].
static lz_value int4_product(lz_call *call, lz_value packed, int64_t cols, int64_t depth,
                             lz_int4_attrs attrs) {
  lz_value x = activations(call), factors = operand(call, 3, "scales and zeros", call->dtype, 3);
  const int64_t group = lz_arg_int(call, 2);
  if (group != 32 && group != 64 && group != 128 && group != 256)
    return lz_fail(call, "the group size must be 32, 64, 128 or 256, but is %" PRId64, group);
  if (lz_dim(x, 1) != depth) return fail_sizes(call, x, packed, "the inner sizes differ");
  if (depth % group) return fail_sizes(call, x, packed, "the group size does not divide the inner size");
  const lz_shape expected = LZ_SHAPE(depth / group, cols, 2);
  if (!lz_shape_equal(&factors->type->shape, &expected)) {
    return lz_fail(call, "expected scales and zeros of shape %s, but got %s", LZ_SHOW(expected),
                   LZ_SHOW(lz_shape_of(factors)));
  }
  if (lz_count(packed) == 0) return lz_zeros(call->graph, lz_dtype_of(x), LZ_SHAPE(lz_dim(x, 0), cols));
  return lz_int4_matmul(x, packed, factors, attrs);
}

static lz_value weight_int4pack_mm_for_cpu(lz_call *call) {
  lz_value packed = operand(call, 1, "packed weights", LZ_U8, 2);
  if (lz_dim(packed, 0) % 16)
    return lz_fail(call, "%s is no shape of packed weights", LZ_SHOW(lz_shape_of(packed)));
  return int4_product(call, packed, lz_dim(packed, 0), 2 * lz_dim(packed, 1), host_layout());
}

static lz_value weight_int4pack_mm(lz_call *call) {
  lz_value packed = operand(call, 1, "packed weights", LZ_I32, 4);
  const int64_t runs = lz_dim(packed, 3);
  if (lz_dim(packed, 2) != 32 || !is_run_count(runs))
    return lz_fail(call, "%s is no shape of packed weights", LZ_SHOW(lz_shape_of(packed)));
  return int4_product(call, packed, 8 * lz_dim(packed, 0), 32 * runs * lz_dim(packed, 1),
                      (lz_int4_attrs){LZ_INT4_TILES, runs});
}

LZ_OP_FAMILY(quantized,                                                                            //
             {"_int_mm", "default", int_mm, LZ_KIND_ANY},                                          //
             {"_weight_int8pack_mm", "default", weight_int8pack_mm, LZ_KIND_ANY},                  //
             {"_convert_weight_to_int4pack", "default", convert_weight_to_int4pack, LZ_KIND_ANY},  //
             {"_convert_weight_to_int4pack_for_cpu", "default", convert_weight_to_int4pack_for_cpu,
              LZ_KIND_ANY},
             {"_weight_int4pack_mm", "default", weight_int4pack_mm, LZ_KIND_ANY},  //
             {"_weight_int4pack_mm_for_cpu", "default", weight_int4pack_mm_for_cpu, LZ_KIND_ANY})
