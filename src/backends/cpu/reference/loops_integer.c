// The loops over integers and bools. Arithmetic is unsigned, so that it wraps.
#include "backends/cpu/reference/loops.h"

static inline uint64_t power(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

// A negative exponent gives a fraction, which is truncated.
static inline uint64_t signed_power(int64_t base, int64_t exponent) {
  if (exponent >= 0) return power((uint64_t)base, (uint64_t)exponent);
  return base == 1 || base == -1 ? power((uint64_t)base, (uint64_t)exponent & 1) : 0;
}

#define BITS(type) (8 * sizeof(type))
// Keeps a narrow unsigned operand from being promoted to int, which could overflow.
#define WRAPPING(a) (1U * (a))

// Those that are the same with a sign as without. `U` is unsigned, and `S` is its signed twin.
#define SHARED_LOOPS(X, N, U, S) \
  X(N, U, NEG, U, 0U - a) \
  X(N, U, NOT, U, ~a) \
  X(N, U, ADD, U, a + b) \
  X(N, U, SUB, U, a - b) \
  X(N, U, MUL, U, WRAPPING(a) * b) \
  X(N, U, AND, U, (a & b)) \
  X(N, U, OR, U, a | b) \
  X(N, U, XOR, U, a ^ b) \
  X(N, U, SHIFT_LEFT, U, b < BITS(U) ? WRAPPING(a) << b : 0) \
  X(N, U, SHIFT_RIGHT, U, b < BITS(U) ? a >> b : 0) \
  X(N, U, SHIFT_RIGHT_SIGNED, U, (S)a >> (b < BITS(U) ? b : BITS(U) - 1)) \
  X(N, U, LOOP_EQ, uint8_t, a == b) \
  X(N, U, LOOP_NE, uint8_t, a != b)

#define ORDER_LOOPS(X, N, T) \
  X(N, T, MAX, T, a > b ? a : b) \
  X(N, T, MIN, T, a < b ? a : b) \
  X(N, T, LOOP_LT, uint8_t, a < b) \
  X(N, T, LOOP_LE, uint8_t, a <= b)

// A divisor of 0 gives what it does in XLA, although the builder lets none through.
#define UNSIGNED_LOOPS(X, N, U) \
  ORDER_LOOPS(X, N, U) \
  X(N, U, SIGN, U, a != 0) \
  X(N, U, DIV, U, b ? a / b : (U)-1) \
  X(N, U, REM, U, b ? a % b : a) \
  X(N, U, POW, U, power(a, b))

#define SIGNED_LOOPS(X, N, U, S) \
  ORDER_LOOPS(X, N, S) \
  X(N, S, SIGN, S, (a > 0) - (a < 0)) \
  X(N, S, ABS, U, a < 0 ? 0U - (U)a : (U)a) \
  X(N, S, DIV, U, b == 0 ? (U)-1 : b == -1 ? 0U - (U)a : (U)(a / b)) \
  X(N, S, REM, S, b == 0 ? a : b == -1 ? 0 : a % b) \
  X(N, S, POW, U, signed_power(a, b))

#define DEFINE_TABLES(bits) \
  SHARED_LOOPS(LZ_DEFINE_LOOP, U##bits, uint##bits##_t, int##bits##_t) \
  UNSIGNED_LOOPS(LZ_DEFINE_LOOP, U##bits, uint##bits##_t) \
  SIGNED_LOOPS(LZ_DEFINE_LOOP, I##bits, uint##bits##_t, int##bits##_t) \
  lz_loop_table lz_loops_U##bits = {SHARED_LOOPS(LZ_LIST_LOOP, U##bits, , ) \
                                        UNSIGNED_LOOPS(LZ_LIST_LOOP, U##bits, )}; \
  lz_loop_table lz_loops_I##bits = {SHARED_LOOPS(LZ_LIST_LOOP, U##bits, , ) \
                                        SIGNED_LOOPS(LZ_LIST_LOOP, I##bits, , )};

DEFINE_TABLES(8)
DEFINE_TABLES(16)
DEFINE_TABLES(32)
DEFINE_TABLES(64)

LZ_DEFINE_LOOP(BOOL, uint8_t, NOT, uint8_t, a ^ 1)

#define NO_LOOPS(NAME, ...) lz_loop_table lz_loops_##NAME = {0};
LZ_FLOAT8_DTYPES(NO_LOOPS)

lz_loop_table lz_loops_BOOL = {
    [LZ_NOT] = loop_NOT_BOOL,       [LZ_ADD] = loop_OR_U8,          [LZ_MUL] = loop_AND_U8,
    [LZ_MAX] = loop_OR_U8,          [LZ_MIN] = loop_AND_U8,         [LZ_AND] = loop_AND_U8,
    [LZ_OR] = loop_OR_U8,           [LZ_XOR] = loop_XOR_U8,         [LZ_LOOP_EQ] = loop_LOOP_EQ_U8,
    [LZ_LOOP_NE] = loop_LOOP_NE_U8, [LZ_LOOP_LT] = loop_LOOP_LT_U8, [LZ_LOOP_LE] = loop_LOOP_LE_U8};
