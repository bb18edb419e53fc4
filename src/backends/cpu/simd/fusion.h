// A *fusion* is a run of elementwise operations, as data: where its inputs lie, a list of instructions, and
// the types of its outputs. It is interpreted a block of elements at a time, so its temporaries stay in the
// first cache, and it needs no compiling.
//
// Each instruction reads slots and writes one. The first slots are the inputs, then come the outputs, each
// written once, and then the temporaries. A slot holds 32 bits for each element: a 16-bit float as the
// float32 of its value, a narrow integer extended as its type says, and a bool as a mask of all bits or none.
#ifndef LZ_BACKENDS_CPU_SIMD_FUSION_H_
#define LZ_BACKENDS_CPU_SIMD_FUSION_H_

#include <stdbool.h>
#include <stdint.h>

enum {
  LZ_FUSION_RANK = 5,
  LZ_FUSION_MAX_INPUTS = 32,
  LZ_FUSION_MAX_OUTPUTS = 40,
  LZ_FUSION_MAX_INSTRUCTIONS = 3 * LZ_FUSION_MAX_OUTPUTS,
  LZ_FUSION_MAX_SLOTS = 128,
  LZ_FUSION_BLOCK = 512,
  LZ_FUSION_SPARE = 16,  // Floats after each slot's block.
};

// ERF is exactly 1 beyond this.
#define LZ_LEVEL_ERF 3.9F

// X(NAME, the result from the vectors a, b and c). The first two are also i and j as signed integers, and u
// and v as unsigned ones. Only simd/fusion.c expands the result.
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
  X(FLOOR, lz_vec_floor(a)) \
  X(CEIL, -lz_vec_floor(-a)) \
  X(ROUND, lz_vec_round(a)) \
  X(SQRT, lz_vec_sqrt(a)) \
  X(RSQRT, 1 / lz_vec_sqrt(a)) \
  X(EXP, lz_vec_exp(a)) \
  X(EXPM1, lz_vec_expm1(a)) \
  X(LOG, lz_vec_log(a)) \
  X(LOG1P, lz_vec_log1p(a)) \
  X(POW, lz_vec_pow(a, b)) \
  X(LOGISTIC, 1 / (1 + lz_vec_exp(-a))) \
  X(TANH, lz_vec_tanh(a)) \
  X(ERF, lz_vec_erf(a)) \
  X(ERFC, lz_vec_erfc(a)) \
  X(ERFINV, lz_vec_erfinv(a)) \
  X(SIN, lz_vec_sin(a)) \
  X(COS, lz_vec_cos(a)) \
  X(EQ, a == b) \
  X(NE, a != b) \
  X(LT, a < b) \
  X(LE, a <= b) \
  X(AND, (u) & (v)) \
  X(OR, u | v) \
  X(XOR, u ^ v) \
  X(NOT, ~u) \
  X(SELECT, lz_vec_select(i, b, c)) \
  X(ADD_INT, u + v) \
  X(SUB_INT, u - v) \
  X(MUL_INT, (u) * (v)) \
  X(NEG_INT, -u) \
  X(ABS_INT, lz_vec_select(i < 0, (lz_vec)-u, a)) \
  X(SIGN_INT, (i < 0) - (i > 0)) \
  X(MAX_INT, lz_vec_select(i < j, b, a)) \
  X(MIN_INT, lz_vec_select(i < j, a, b)) \
  X(MAX_UINT, lz_vec_select(u < v, b, a)) \
  X(MIN_UINT, lz_vec_select(u < v, a, b)) \
  X(EQ_INT, i == j) \
  X(NE_INT, i != j) \
  X(LT_INT, i < j) \
  X(LE_INT, i <= j) \
  X(LT_UINT, u < v) \
  X(LE_UINT, u <= v) \
  X(SHIFT_LEFT, (u << (v & 31)) & (lz_uvec)(v < 32)) \
  X(SHIFT_RIGHT, (u >> (v & 31)) & (lz_uvec)(v < 32)) \
  X(SHIFT_RIGHT_SIGNED, i >> ((j | (v > 31)) & 31)) \
  X(MASK_TO_FLOAT, (i) & (lz_ivec)lz_vec_splat(1)) \
  X(MASK_TO_INT, u & 1) \
  X(INT_TO_FLOAT, __builtin_convertvector(i, lz_vec)) \
  X(UINT_TO_FLOAT, __builtin_convertvector(u, lz_vec)) \
  X(FLOAT_TO_INT, lz_vec_to_int(a)) \
  X(ROUND_TO_BF16, lz_vec_round_to_bf16(a)) \
  X(ROUND_TO_F16, lz_vec_from_f16(lz_vec_to_f16(a))) \
  X(WRAP_TO_U8, u & 0xFF) \
  X(WRAP_TO_I8, (lz_ivec)(u << 24) >> 24) \
  X(WRAP_TO_U16, u & 0xFFFF) \
  X(WRAP_TO_I16, (lz_ivec)(u << 16) >> 16)

#define LZ_FUSION_ENUMERATOR(NAME, ...) LZ_FUSION_##NAME,
typedef enum { LZ_FUSION_OPS(LZ_FUSION_ENUMERATOR) LZ_FUSION_OP_COUNT } lz_fusion_op;
#undef LZ_FUSION_ENUMERATOR

// How an element passes between memory and a slot. X(NAME, its bytes in memory)
#define LZ_STORED_ELEMENTS(X) \
  X(WORD, 4) /* float32, int32 or uint32 */ \
  X(BF16, 2) \
  X(BOOL, 1) \
  X(F16, 2) \
  X(U8, 1) \
  X(I8, 1) \
  X(U16, 2) \
  X(I16, 2) \
  X(I64, 8) /* read as its low half, and written from an int32 */ \
  X(F64, 8) /* as a float32 */
// Those that are only read. A position has no memory: its value is where it would lie.
#define LZ_ELEMENTS(X) \
  LZ_STORED_ELEMENTS(X) \
  X(I64_CLAMPED, 8) /* to an int32 */ \
  X(I64_AS_FLOAT, 8) \
  X(POSITION, 0) \
  X(POSITION_AS_FLOAT, 0)

#define LZ_ELEMENT_ENUMERATOR(NAME, ...) LZ_ELEMENT_##NAME,
typedef enum {
  LZ_ELEMENTS(LZ_ELEMENT_ENUMERATOR)
  // Only written: for each LZ_FUSION_BLOCK elements, their sum as one float32.
  LZ_ELEMENT_BLOCK_SUM
} lz_element;
#undef LZ_ELEMENT_ENUMERATOR

// The elements in row-major order of `size`. Outermost first; unused dimensions come first, with size 1.
typedef struct {
  int64_t element;
  int64_t buffer;  // Or -1: for positions, and for a constant, whose bytes are those of `offset`.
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

// Room for the largest.
typedef struct {
  lz_fusion header;
  int64_t rest[LZ_FUSION_MAX_INPUTS * sizeof(lz_fusion_input) / sizeof(int64_t) + LZ_FUSION_MAX_OUTPUTS +
               LZ_FUSION_MAX_INSTRUCTIONS];
} lz_fusion_storage;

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
// A constant, which has no sizes, or the same element everywhere.
static inline bool lz_fusion_reads_one_number(const lz_fusion *fusion, const lz_fusion_input *input) {
  const int64_t size = input->size[LZ_FUSION_RANK - 1];
  return input->stride[LZ_FUSION_RANK - 1] == 0 && (size == 0 || size == fusion->count);
}

// The spare vector takes an input's overruns or a temporary's one number, and spreads slots over the cache.
static inline int64_t lz_fusion_slot_floats(const lz_fusion *fusion) {
  const int64_t whole_vectors = (fusion->count + LZ_FUSION_SPARE - 1) & -LZ_FUSION_SPARE;
  return (whole_vectors < LZ_FUSION_BLOCK ? whole_vectors : LZ_FUSION_BLOCK) + LZ_FUSION_SPARE;
}

// Computes elements [first, end), from the start of a block if it sums them. An output may be the very buffer
// of an input with elements of its size that is read in order, if no instruction after the one that writes it
// reads that input.
typedef struct {
  const lz_fusion *fusion;
  void *const *buffers, *const *outputs;
  int64_t first, end;
  float *scratch;  // lz_fusion_slot_floats for each slot.
} lz_fusion_args;

#endif  // LZ_BACKENDS_CPU_SIMD_FUSION_H_
