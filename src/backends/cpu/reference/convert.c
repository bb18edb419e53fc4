// Conversions between runs. The 16-bit floats go through float32, as in PyTorch.
#include "backends/cpu/reference/half.h"
#include "backends/cpu/reference/loops.h"
#include "base/memory.h"
#include "base/status.h"

// The highest integer may round up as a float, but then nothing lies between the two.
#define SATURATED(F, T, lowest, highest) \
  (a >= (F)(highest) ? (highest) : a > (F)(lowest) ? (T)a : a == a ? (lowest) : 0)

// X(dtype, its type, the result's dtype, its type, formula)
#define TO_OTHERS(X, N, T) \
  X(N, T, BOOL, uint8_t, a != 0) \
  X(N, T, F32, float, a) \
  X(N, T, F64, double, a)

#define FROM_INTEGER(X, N, T) \
  TO_OTHERS(X, N, T) \
  X(N, T, U8, uint8_t, a) \
  X(N, T, U16, uint16_t, a) \
  X(N, T, U32, uint32_t, a) \
  X(N, T, U64, uint64_t, a)

#define FROM_FLOAT(X, N, T) \
  TO_OTHERS(X, N, T) \
  X(N, T, U8, uint8_t, SATURATED(T, uint8_t, 0, UINT8_MAX)) \
  X(N, T, U16, uint16_t, SATURATED(T, uint16_t, 0, UINT16_MAX)) \
  X(N, T, U32, uint32_t, SATURATED(T, uint32_t, 0, UINT32_MAX)) \
  X(N, T, U64, uint64_t, SATURATED(T, uint64_t, 0, UINT64_MAX)) \
  X(N, T, I8, int8_t, SATURATED(T, int8_t, INT8_MIN, INT8_MAX)) \
  X(N, T, I16, int16_t, SATURATED(T, int16_t, INT16_MIN, INT16_MAX)) \
  X(N, T, I32, int32_t, SATURATED(T, int32_t, INT32_MIN, INT32_MAX)) \
  X(N, T, I64, int64_t, SATURATED(T, int64_t, INT64_MIN, INT64_MAX))

#define CONVERSIONS(X) \
  FROM_INTEGER(X, U8, uint8_t) \
  FROM_INTEGER(X, U16, uint16_t) \
  FROM_INTEGER(X, U32, uint32_t) \
  FROM_INTEGER(X, U64, uint64_t) \
  FROM_INTEGER(X, I8, int8_t) \
  FROM_INTEGER(X, I16, int16_t) \
  FROM_INTEGER(X, I32, int32_t) \
  FROM_INTEGER(X, I64, int64_t) \
  FROM_FLOAT(X, F32, float) \
  FROM_FLOAT(X, F64, double) \
  X(F16, uint16_t, F32, float, lz_widen_F16(a)) \
  X(BF16, uint16_t, F32, float, lz_widen_BF16(a)) \
  X(F32, float, F16, uint16_t, lz_narrow_F16(a)) \
  X(F32, float, BF16, uint16_t, lz_narrow_BF16(a))

CONVERSIONS(LZ_DEFINE_LOOP)

#define LIST(FROM, type, TO, ...) [LZ_##FROM][LZ_##TO] = loop_##TO##_##FROM,
static lz_loop *const kConversions[LZ_DTYPE_COUNT][LZ_DTYPE_COUNT] = {CONVERSIONS(LIST)};

static void convert_through_floats(lz_dtype from, lz_dtype to, int64_t count, const char *x, char *out) {
  enum { STEP = 512 };
  float floats[STEP];
  lz_loop *widen = kConversions[from][LZ_F32], *narrow = kConversions[LZ_F32][to];
  LZ_INVARIANT(widen && narrow);
  for (int64_t done = 0; done < count; done += STEP) {
    const int64_t part = lz_min64(STEP, count - done);
    const char *run = x + done * lz_dtype_bytes(from);
    widen(part, run, run, floats);
    narrow(part, floats, floats, out + done * lz_dtype_bytes(to));
  }
}

void lz_convert_run(lz_dtype from, lz_dtype to, int64_t count, const void *x, void *out) {
  if (from == to) {
    memmove(out, x, (size_t)(count * lz_dtype_bytes(to)));
    return;
  }
  if (lz_dtype_is(from, LZ_KIND_COMPLEX)) count *= 2;
  from = from == LZ_BOOL ? LZ_U8 : lz_dtype_real(from);
  to = lz_dtype_real(to);
  if (lz_dtype_is(from, LZ_KIND_INTEGER) && lz_dtype_is(to, LZ_KIND_SIGNED))
    to = lz_dtype_unsigned(lz_dtype_bytes(to));
  if (kConversions[from][to]) {
    kConversions[from][to](count, x, x, out);
  } else {
    convert_through_floats(from, to, count, x, out);
  }
}
