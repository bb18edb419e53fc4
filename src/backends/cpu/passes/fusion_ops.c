// A slot has 32 bits, so a 64-bit value takes part only where that is exact: it is made by widening, or read
// to be narrowed, or compared with a small number.
#include "backends/cpu/passes/fusion_ops.h"

#include "backends/cpu/passes/fusion.h"
#include "backends/cpu/passes/strided.h"

enum { NONE = -1 };

lz_element lz_element_of(lz_dtype dtype) {
  static const lz_element elements[LZ_DTYPE_COUNT] = {
      [LZ_BOOL] = LZ_ELEMENT_BOOL, [LZ_U8] = LZ_ELEMENT_U8,    [LZ_I8] = LZ_ELEMENT_I8,
      [LZ_U16] = LZ_ELEMENT_U16,   [LZ_I16] = LZ_ELEMENT_I16,  [LZ_U32] = LZ_ELEMENT_WORD,
      [LZ_I32] = LZ_ELEMENT_WORD,  [LZ_I64] = LZ_ELEMENT_I64,  [LZ_BF16] = LZ_ELEMENT_BF16,
      [LZ_F16] = LZ_ELEMENT_F16,   [LZ_F32] = LZ_ELEMENT_WORD, [LZ_F64] = LZ_ELEMENT_F64};
  return lz_dtype_is(dtype, LZ_KIND_FLOAT8) ? LZ_ELEMENT_U8 : elements[dtype];
}

lz_element lz_fusion_operand_element(const lz_node *node, lz_value operand) {
  if (lz_dtype_of(operand) != LZ_I64) return lz_fusion_element(operand);
  if (node->prim == LZ_COMPARE) return LZ_ELEMENT_I64_CLAMPED;
  return lz_is(node->results, LZ_KIND_FLOAT) ? LZ_ELEMENT_I64_AS_FLOAT : LZ_ELEMENT_I64;
}

static int bytes_of(lz_value x) { return lz_dtype_bytes(lz_dtype_of(x)); }
static bool fits_slot(lz_value x) { return bytes_of(x) <= 4; }

// Whether an int64 lies strictly between the ends of int32, so that it compares alike with a clamped one.
static bool is_small(lz_value x) {
  const lz_node *node = lz_strided_trace(x).base->node;
  if (node->prim == LZ_IOTA) return lz_dim(node->results, (int)node->attrs[0]) < INT32_MAX;
  if (node->prim == LZ_CONSTANT) return node->attrs[0] > INT32_MIN && node->attrs[0] < INT32_MAX;
  return node->prim == LZ_CONVERT && lz_is(node->operands[0], LZ_KIND_BITS) &&
         bytes_of(node->operands[0]) < 4;
}

static int comparison_of(const lz_node *node) {
  static const lz_fusion_op for_floats[] = {LZ_FUSION_EQ, LZ_FUSION_NE, LZ_FUSION_LT, LZ_FUSION_LE};
  static const lz_fusion_op for_signed[] = {LZ_FUSION_EQ_INT, LZ_FUSION_NE_INT, LZ_FUSION_LT_INT,
                                            LZ_FUSION_LE_INT};
  static const lz_fusion_op for_others[] = {LZ_FUSION_EQ_INT, LZ_FUSION_NE_INT, LZ_FUSION_LT_UINT,
                                            LZ_FUSION_LE_UINT};
  lz_value a = node->operands[0], b = node->operands[1];
  if (!fits_slot(a) && (lz_dtype_of(a) != LZ_I64 || (!is_small(a) && !is_small(b)))) return NONE;
  const int64_t order = node->attrs[0] == LZ_GT ? LZ_LT : node->attrs[0] == LZ_GE ? LZ_LE : node->attrs[0];
  return (int)(lz_is(a, LZ_KIND_FLOAT)    ? for_floats
               : lz_is(a, LZ_KIND_SIGNED) ? for_signed
                                          : for_others)[order];
}

// An integer becomes a 16-bit float by way of float32, as in PyTorch.
static int conversion_of(lz_value from, lz_value to) {
  const lz_dtype source = lz_dtype_of(from), target = lz_dtype_of(to);
  const bool to_float = lz_is(to, LZ_KIND_FLOAT), from_float = lz_is(from, LZ_KIND_FLOAT);
  if (target == LZ_BOOL) return NONE;
  if (!fits_slot(from)) {
    const bool narrows = source == LZ_F64 ? target == LZ_F32 : source == LZ_I64 && fits_slot(to);
    if (!narrows) return NONE;
  } else if (!fits_slot(to)) {
    const bool widens = from_float ? target == LZ_F64 : target == LZ_I64 && source != LZ_U32;
    if (!widens) return NONE;
  }
  if (source == LZ_BOOL) return to_float ? LZ_FUSION_MASK_TO_FLOAT : LZ_FUSION_MASK_TO_INT;
  if (from_float == to_float) return LZ_FUSION_COPY;
  if (from_float) return target == LZ_I32 ? LZ_FUSION_FLOAT_TO_INT : NONE;
  return source == LZ_U32 ? LZ_FUSION_UINT_TO_FLOAT : LZ_FUSION_INT_TO_FLOAT;
}

// A copy, which is 0, stands for a primitive that has no operation.
#define SAME(NAME) [LZ_##NAME] = LZ_FUSION_##NAME
#define AS(NAME, OP) [LZ_##NAME] = LZ_FUSION_##OP
#define ON_BITS SAME(AND), SAME(OR), SAME(XOR), SAME(NOT)
#define ON_INTEGERS \
  ON_BITS, AS(ADD, ADD_INT), AS(SUB, SUB_INT), AS(MUL, MUL_INT), AS(NEG, NEG_INT), SAME(SHIFT_LEFT), \
      SAME(SHIFT_RIGHT), SAME(SHIFT_RIGHT_SIGNED)
static const uint8_t on_masks[LZ_PRIM_COUNT] = {ON_BITS, AS(ADD, OR), AS(MAX, OR), AS(MUL, AND),
                                                AS(MIN, AND)};
static const uint8_t on_unsigned[LZ_PRIM_COUNT] = {ON_INTEGERS, AS(MAX, MAX_UINT), AS(MIN, MIN_UINT)};
static const uint8_t on_signed[LZ_PRIM_COUNT] = {ON_INTEGERS, AS(MAX, MAX_INT), AS(MIN, MIN_INT),
                                                 AS(ABS, ABS_INT), AS(SIGN, SIGN_INT)};
static const uint8_t on_floats[LZ_PRIM_COUNT] = {
    SAME(ADD), SAME(SUB),   SAME(MUL),    SAME(DIV),   SAME(MAX),   SAME(MIN),      SAME(NEG),
    SAME(ABS), SAME(SIGN),  SAME(FLOOR),  SAME(CEIL),  SAME(ROUND), SAME(SQRT),     SAME(RSQRT),
    SAME(EXP), SAME(EXPM1), SAME(LOG),    SAME(LOG1P), SAME(POW),   SAME(LOGISTIC), SAME(TANH),
    SAME(ERF), SAME(ERFC),  SAME(ERFINV), SAME(SIN),   SAME(COS)};

static int operation_of(const lz_node *node) {
  lz_value x = node->results;
  if (node->prim == LZ_COMPARE) return comparison_of(node);
  if (node->prim == LZ_CONVERT) return conversion_of(node->operands[0], x);
  if (!fits_slot(x) || !fits_slot(node->operands[0])) return NONE;
  if (node->prim == LZ_SELECT) return LZ_FUSION_SELECT;
  const bool is_signed = lz_is(x, LZ_KIND_SIGNED);
  // That shift would bring in the bits by which a narrow integer was extended.
  if (bytes_of(x) < 4 && node->prim == (is_signed ? LZ_SHIFT_RIGHT : LZ_SHIFT_RIGHT_SIGNED)) return NONE;
  const uint8_t *ops = lz_is(x, LZ_KIND_FLOAT)  ? on_floats
                       : lz_is(x, LZ_KIND_BOOL) ? on_masks
                       : is_signed              ? on_signed
                                                : on_unsigned;
  return ops[node->prim] == LZ_FUSION_COPY ? NONE : ops[node->prim];
}

bool lz_fusion_computes(const lz_node *node) {
  return lz_node_has(node, LZ_PRIM_ELEMENTWISE) && lz_count(node->results) > 0 && operation_of(node) != NONE;
}

static lz_fusion_op narrowing_of(const lz_node *node) {
  static const lz_fusion_op narrowings[LZ_DTYPE_COUNT] = {
      [LZ_BF16] = LZ_FUSION_ROUND_TO_BF16, [LZ_F16] = LZ_FUSION_ROUND_TO_F16,
      [LZ_U8] = LZ_FUSION_WRAP_TO_U8,      [LZ_I8] = LZ_FUSION_WRAP_TO_I8,
      [LZ_U16] = LZ_FUSION_WRAP_TO_U16,    [LZ_I16] = LZ_FUSION_WRAP_TO_I16};
  static const bool stays_in_type[LZ_PRIM_COUNT] = {
      [LZ_SELECT] = true, [LZ_MAX] = true,  [LZ_MIN] = true,         [LZ_SIGN] = true,
      [LZ_FLOOR] = true,  [LZ_CEIL] = true, [LZ_ROUND] = true,       [LZ_AND] = true,
      [LZ_OR] = true,     [LZ_XOR] = true,  [LZ_SHIFT_RIGHT] = true, [LZ_SHIFT_RIGHT_SIGNED] = true};
  lz_value x = node->results;
  const bool sets_sign = lz_is(x, LZ_KIND_FLOAT) && (node->prim == LZ_NEG || node->prim == LZ_ABS);
  const bool is_exact = stays_in_type[node->prim] || sets_sign || lz_is(node->operands[0], LZ_KIND_BOOL);
  return is_exact ? LZ_FUSION_COPY : narrowings[lz_dtype_of(x)];
}

lz_fused_node lz_fusion_translate(const lz_node *node, bool reads_member) {
  const bool is_read_as_float =
      !reads_member && lz_fusion_operand_element(node, node->operands[0]) == LZ_ELEMENT_I64_AS_FLOAT;
  return (lz_fused_node){
      .op = is_read_as_float ? LZ_FUSION_COPY : (lz_fusion_op)operation_of(node),
      .narrowing = narrowing_of(node),
      .swaps_operands = node->prim == LZ_COMPARE && (node->attrs[0] == LZ_GT || node->attrs[0] == LZ_GE)};
}
