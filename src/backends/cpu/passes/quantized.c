// Places the GEMMs that read quantized operands: the 4-bit composite, a matmul whose weights the graph
// dequantizes by groups, and one of bytes that were widened to 32 bits.
#include "backends/cpu/passes/passes.h"
#include "backends/cpu/passes/strided.h"
#include "ir/int4.h"

enum {
  LEAST_GROUP = 8,        // With fewer weights in a group, its scale is much of what there is to read.
  LEAST_PAIRED_ROWS = 9,  // Fewer are multiplied sooner than bfloat16 weights are written out.
};

static bool is_byte(lz_value x) { return lz_dtype_of(x) == LZ_I8 || lz_dtype_of(x) == LZ_U8; }
static bool is_kernel_float(lz_value x) { return lz_dtype_widen(lz_dtype_of(x)) == LZ_F32; }

static lz_element element_of(lz_dtype dtype) {
  switch (dtype) {
    case LZ_BF16: return LZ_ELEMENT_BF16;
    case LZ_F16: return LZ_ELEMENT_F16;
    case LZ_I8: return LZ_ELEMENT_I8;
    case LZ_U8: return LZ_ELEMENT_U8;
    default: return LZ_ELEMENT_WORD;
  }
}

// `weights` has the codes, the scales, and the zeros or NULL.
static lz_value place_call(const lz_node *node, const lz_quantized_gemm *gemm, lz_value x,
                           const lz_value weights[3]) {
  lz_value operands[] = {gemm->takes_pairs ? x : lz_convert(x, LZ_F32), weights[0], weights[1], weights[2]};
  const lz_node_spec spec = {.operands = operands,
                             .operand_count = weights[2] ? 4 : 3,
                             LZ_RESULTS(LZ_FLOATS(lz_shape_of(node->results)))};
  return lz_convert(lz_place_call(LZ_CALL_QUANTIZED_GEMM, gemm, &spec), lz_dtype_of(node->results));
}

static lz_value place_int4(const lz_node *node, const lz_value *operands) {
  static const lz_code_layout layouts[] = {[LZ_INT4_HALVES] = LZ_CODES_HALVES,
                                           [LZ_INT4_NEIGHBOURS] = LZ_CODES_NEIGHBOURS,
                                           [LZ_INT4_TILES] = LZ_CODES_TILES};
  const lz_int4_attrs *attrs = lz_node_attrs(node);
  lz_value x = operands[0], packed = operands[1], factors = operands[2];
  const lz_quantized_gemm gemm = {.rows = lz_dim(x, 0),
                                  .depth = lz_dim(x, 1),
                                  .cols = lz_dim(factors, 1),
                                  .group = lz_dim(x, 1) / lz_dim(factors, 0),
                                  .layout = layouts[attrs->layout],
                                  .width = attrs->width,
                                  .scale_element = element_of(lz_dtype_of(factors))};
  return is_kernel_float(x) ? place_call(node, &gemm, x, (lz_value[]){packed, factors, NULL}) : NULL;
}

// ---- (codes - zeros) * scales ----

// What a float is made from by reshapes and casts, and the one dtype that those round it to.
typedef struct {
  lz_value value;
  lz_dtype rounding;
} origin;

static origin origin_of(lz_value x) {
  origin o = {x, LZ_F32};
  while (!is_byte(o.value) && (o.value->node->prim == LZ_RESHAPE || o.value->node->prim == LZ_CONVERT)) {
    lz_value from = o.value->node->operands[0];
    const lz_dtype to = lz_dtype_of(o.value);
    if (is_byte(from)) return (origin){from, LZ_F32};  // Every float holds a byte.
    if (!is_kernel_float(from)) break;
    if (to != lz_dtype_of(from) && to != LZ_F32) {
      if (o.rounding != LZ_F32 && o.rounding != to) break;
      o.rounding = to;
    }
    o.value = from;
  }
  return o;
}

// Whether the view's last three dimensions have these strides, where they matter, and any others repeat them.
static bool has_strides(lz_value x, const lz_strided *view, int64_t outer, int64_t middle, int64_t inner) {
  for (int dim = 0, last = lz_rank(x) - 1; dim <= last; dim++) {
    const int64_t stride = dim == last ? inner : dim == last - 1 ? middle : dim == last - 2 ? outer : 0;
    if (lz_dim(x, dim) > 1 && view->strides[dim] != stride) return false;
  }
  return view->offset == 0;
}

// The scales or zeros that `x` repeats over each group, or NULL. The first call finds the size of a group.
static lz_value factors_of(lz_value x, lz_quantized_gemm *gemm) {
  if (lz_rank(x) == 0) return NULL;
  const int64_t count = lz_count(lz_strided_trace(x).base), cols = gemm->cols, groups = count / cols;
  if (count % cols || gemm->depth % groups) return NULL;
  const int64_t group = gemm->depth / groups;
  if (group < LEAST_GROUP || (gemm->group && gemm->group != group)) return NULL;
  const bool by_column = gemm->layout == LZ_CODES_BY_COLUMN;
  lz_value grouped = lz_reshape(x, by_column ? LZ_SHAPE(cols, groups, group) : LZ_SHAPE(groups, group, cols));
  const lz_strided view = lz_strided_trace(grouped);
  if (lz_count(view.base) != count ||
      !has_strides(grouped, &view, by_column ? groups : cols, by_column, !by_column))
    return NULL;
  gemm->group = group;
  const origin o = origin_of(view.base);
  return o.rounding == LZ_F32 ? o.value : view.base;
}

// Finds the codes and the zeros of `codes - zeros`, or of codes alone.
static bool find_codes(lz_value x, lz_quantized_gemm *gemm, lz_value weights[3]) {
  const origin difference = origin_of(x);
  const lz_node *node = difference.value->node;
  weights[0] = difference.value;
  weights[2] = NULL;
  if (!is_byte(weights[0])) {
    if (node->prim != LZ_SUB || lz_dtype_of(weights[0]) != LZ_F32) return false;
    weights[0] = origin_of(node->operands[0]).value;
    weights[2] = factors_of(node->operands[1], gemm);
    // Every float also holds the difference of two bytes of one kind.
    if (!weights[2] || (difference.rounding != LZ_F32 && lz_dtype_of(weights[2]) != lz_dtype_of(weights[0])))
      return false;
    gemm->zero_element = element_of(lz_dtype_of(weights[2]));
  }
  gemm->is_unsigned = lz_dtype_of(weights[0]) == LZ_U8;
  return is_byte(weights[0]) && lz_count(weights[0]) == gemm->depth * gemm->cols;
}

// A batch may share the weights.
static lz_value place_dequantized(const lz_node *node, lz_value x, lz_value b) {
  const lz_strided view = lz_strided_trace(b);
  const origin product = origin_of(view.base);
  const int64_t depth = lz_dim(b, -2), cols = lz_dim(b, -1);
  if (product.value->node->prim != LZ_MUL || lz_dtype_of(product.value) != LZ_F32) return NULL;
  const bool by_column = has_strides(b, &view, 0, 1, depth);
  if (lz_count(view.base) != depth * cols || !(by_column || has_strides(b, &view, 0, cols, 1))) {
    return NULL;
  }
  const lz_value *factors = product.value->node->operands;
  for (int i = 0; i < 2; i++) {
    lz_quantized_gemm gemm = {.rows = lz_count(x) / depth,
                              .depth = depth,
                              .cols = cols,
                              .layout = by_column ? LZ_CODES_BY_COLUMN : LZ_CODES_BY_ROW,
                              .rounding = element_of(product.rounding)};
    lz_value weights[3] = {NULL, factors_of(factors[1 - i], &gemm)};
    if (!weights[1] || !find_codes(factors[i], &gemm, weights)) continue;
    gemm.scale_element = element_of(lz_dtype_of(weights[1]));
    gemm.takes_pairs = by_column && product.rounding == LZ_BF16 && lz_dtype_of(x) == LZ_BF16 &&
                       depth % 2 == 0 && gemm.rows >= LEAST_PAIRED_ROWS && lz_simd_for_pairs();
    return place_call(node, &gemm, x, weights);
  }
  return NULL;
}

// ---- Bytes by bytes ----

// The bytes that `x` was widened from, perhaps before a transpose; or NULL.
static lz_value bytes_of(lz_value x) {
  const bool is_transposed = x->node->prim == LZ_TRANSPOSE && x->node->attrs[0] == 1;
  const lz_node *cast = (is_transposed ? x->node->operands[0] : x)->node;
  if (cast->prim != LZ_CONVERT || !is_byte(cast->operands[0])) return NULL;
  return is_transposed ? lz_swap_dims(cast->operands[0], 0, 1) : cast->operands[0];
}

static lz_value place_bytes(const lz_node *node, lz_value wide_a, lz_value wide_b) {
  if (lz_rank(wide_a) != 2) return NULL;
  lz_value a = bytes_of(wide_a), b = bytes_of(wide_b);
  if (!a || !b || lz_dtype_of(b) != LZ_I8) return NULL;
  lz_strided view = lz_strided_trace(b);
  if (view.strides[0] != 1 && view.strides[1] != 1) view = lz_strided_whole(b);
  const lz_byte_gemm gemm = {.rows = lz_dim(a, 0),
                             .depth = lz_dim(a, 1),
                             .cols = lz_dim(b, 1),
                             .a_is_signed = lz_dtype_of(a) == LZ_I8,
                             .b_offset = view.offset,
                             .b_row_stride = view.strides[0],
                             .b_col_stride = view.strides[1]};
  return lz_place_call(LZ_CALL_BYTE_GEMM, &gemm,
                       &(lz_node_spec){LZ_OPERANDS(a, view.base), LZ_DECLARE(*node->results->type)});
}

bool lz_place_quantized_kernel(const lz_node *node, const lz_value *operands, lz_value *out_results) {
  const bool is_matmul = node->prim == LZ_MATMUL && node->attr_count == 0;
  if ((!is_matmul && node->prim != LZ_INT4_MATMUL) || lz_count(operands[0]) == 0 ||
      lz_count(operands[1]) == 0)
    return false;
  if (!is_matmul) {
    *out_results = place_int4(node, operands);
  } else if (lz_dtype_of(operands[0]) == LZ_I32) {
    *out_results = place_bytes(node, operands[0], operands[1]);
  } else if (is_kernel_float(operands[0])) {
    *out_results = place_dequantized(node, operands[0], operands[1]);
  }
  return *out_results != NULL;
}
