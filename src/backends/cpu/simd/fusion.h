// A *fusion* is a run of elementwise operations, as data: where its inputs lie, a list of instructions, and
// the types of its outputs. It is interpreted a block of elements at a time, so its temporaries stay in the
// first cache, and it needs no compiling.
//
// Each instruction reads slots and writes one. The first slots are the inputs, then come the outputs, each
// written once, and then the temporaries. A slot holds floats: a bfloat16 as its exact value, and a bool as a
// mask of all bits or none.
#ifndef LZ_BACKENDS_CPU_SIMD_FUSION_H_
#define LZ_BACKENDS_CPU_SIMD_FUSION_H_

#include <stdint.h>

enum {
  LZ_FUSION_RANK = 5,
  LZ_FUSION_MAX_INPUTS = 32,
  LZ_FUSION_MAX_OUTPUTS = 40,
  LZ_FUSION_MAX_SLOTS = 128,
  LZ_FUSION_BLOCK = 512,
  LZ_FUSION_SLOT_FLOATS =
      LZ_FUSION_BLOCK + 16,  // The spare vector takes overruns, and spreads slots over the cache.
};

// X(NAME, the result from the vectors a, b and c). Only simd/fusion.c expands the second.
#define LZ_FUSION_OPS(X) \
  X(COPY, a) \
  X(ADD, a + b) \
  X(SUB, a - b) \
  X(MUL, (a) * (b)) \
  X(DIV, a / b) \
  X(MAX, lz_vec_max(a, b)) \
  X(MIN, lz_vec_min(a, b)) \
  X(NEG, -a) \
  X(ABS, lz_vec_abs(a)) \
  X(SIGN, lz_vec_sign(a)) \
  X(SQRT, lz_vec_sqrt(a)) \
  X(RSQRT, 1 / lz_vec_sqrt(a)) \
  X(EXP, lz_vec_exp(a)) \
  X(EXPM1, lz_vec_expm1(a)) \
  X(LOG, lz_vec_log(a)) \
  X(LOG1P, lz_vec_log1p(a)) \
  X(LOGISTIC, 1 / (1 + lz_vec_exp(-a))) \
  X(TANH, lz_vec_tanh(a)) \
  X(ERF, lz_vec_erf(a)) \
  X(SIN, lz_vec_sin(a)) \
  X(COS, lz_vec_cos(a)) \
  X(EQ, a == b) \
  X(NE, a != b) \
  X(LT, a < b) \
  X(LE, a <= b) \
  X(AND, (lz_ivec)a &(lz_ivec)b) \
  X(OR, (lz_ivec)a | (lz_ivec)b) \
  X(XOR, (lz_ivec)a ^ (lz_ivec)b) \
  X(NOT, ~(lz_ivec)a) \
  X(SELECT, lz_vec_select((lz_ivec)a, b, c)) \
  X(MASK_TO_NUMBER, (lz_ivec)a &(lz_ivec)lz_vec_splat(1)) \
  X(ROUND_TO_BF16, lz_vec_round_to_bf16(a))

#define LZ_FUSION_ENUMERATOR(NAME, ...) LZ_FUSION_##NAME,
typedef enum { LZ_FUSION_OPS(LZ_FUSION_ENUMERATOR) LZ_FUSION_OP_COUNT } lz_fusion_op;
#undef LZ_FUSION_ENUMERATOR

typedef enum { LZ_ELEMENT_F32, LZ_ELEMENT_BF16, LZ_ELEMENT_BOOL } lz_element;

// The elements in row-major order of `size`. Outermost first; unused dimensions come first, with size 1.
typedef struct {
  int64_t element;
  int64_t buffer;  // Or -1 for a constant, whose bits as a slot holds them are in `offset`.
  int64_t offset, size[LZ_FUSION_RANK], stride[LZ_FUSION_RANK];
} lz_fusion_input;

// A slot that the operation does not read must still be one of the fusion's.
typedef struct {
  _Alignas(int64_t) uint8_t op;
  uint8_t target, a, b, c, unused[3];
} lz_instruction;

// Followed in memory by the inputs, an int64_t lz_element for each output, and the instructions.
typedef struct {
  int64_t count;  // Of elements, in each input and output.
  int64_t input_count, output_count, instruction_count, slot_count;
} lz_fusion;

static inline const lz_fusion_input *lz_fusion_inputs(const lz_fusion *fusion) {
  return (const lz_fusion_input *)(fusion + 1);
}
static inline const int64_t *lz_fusion_output_elements(const lz_fusion *fusion) {
  return (const int64_t *)(lz_fusion_inputs(fusion) + fusion->input_count);
}
static inline const lz_instruction *lz_fusion_instructions(const lz_fusion *fusion) {
  return (const lz_instruction *)(lz_fusion_output_elements(fusion) + fusion->output_count);
}
static inline int64_t lz_fusion_bytes(const lz_fusion *fusion) {
  return (const char *)(lz_fusion_instructions(fusion) + fusion->instruction_count) - (const char *)fusion;
}

// Computes elements [first, end). An output may be the very buffer of an input of its type that is read in
// order, if no instruction after the one that writes it reads that input.
typedef struct {
  const lz_fusion *fusion;
  void *const *buffers, *const *outputs;
  int64_t first, end;
  float *scratch;  // LZ_FUSION_SLOT_FLOATS for each slot.
} lz_fusion_args;

#endif  // LZ_BACKENDS_CPU_SIMD_FUSION_H_
