// Facts about element types, and host numbers in them.
#ifndef LZ_BASE_DTYPE_H_
#define LZ_BASE_DTYPE_H_

#include "lazuli.h"

// Bits, so that a rule can name the kinds that it takes.
typedef enum lz_kind {
  LZ_KIND_BOOL = 1,
  LZ_KIND_UNSIGNED = 2,
  LZ_KIND_SIGNED = 4,
  LZ_KIND_FLOAT = 8,
  LZ_KIND_COMPLEX = 16,
  LZ_KIND_FLOAT8 = 32,  // Only moved and cast (base/float8.h), so it is not even in LZ_KIND_ANY.
  LZ_KIND_INTEGER = LZ_KIND_UNSIGNED | LZ_KIND_SIGNED,
  LZ_KIND_BITS = LZ_KIND_BOOL | LZ_KIND_INTEGER,
  LZ_KIND_INEXACT = LZ_KIND_FLOAT | LZ_KIND_COMPLEX,
  LZ_KIND_REAL = LZ_KIND_INTEGER | LZ_KIND_FLOAT,
  LZ_KIND_NUMBER = LZ_KIND_REAL | LZ_KIND_COMPLEX,
  LZ_KIND_ORDERED = LZ_KIND_BOOL | LZ_KIND_REAL,
  LZ_KIND_ANY = LZ_KIND_BOOL | LZ_KIND_NUMBER,
  LZ_KIND_STORED = LZ_KIND_ANY | LZ_KIND_FLOAT8,
} lz_kind;

typedef struct lz_dtype_info {
  int bytes;
  lz_kind kind;
  const char *name, *hlo_name;
} lz_dtype_info;

extern const lz_dtype_info lz_dtypes[LZ_DTYPE_COUNT];

static inline int lz_dtype_bytes(lz_dtype dtype) { return lz_dtypes[dtype].bytes; }
static inline const char *lz_dtype_name(lz_dtype dtype) { return lz_dtypes[dtype].name; }
static inline bool lz_dtype_is(lz_dtype dtype, int kinds) { return (lz_dtypes[dtype].kind & kinds) != 0; }

// What arithmetic on `dtype` is done in: float32 for the 16-bit floats.
static inline lz_dtype lz_dtype_widen(lz_dtype dtype) {
  return dtype == LZ_F16 || dtype == LZ_BF16 ? LZ_F32 : dtype;
}
// The type of a complex number's parts; any other type is its own.
static inline lz_dtype lz_dtype_real(lz_dtype dtype) {
  return dtype == LZ_C64 ? LZ_F32 : dtype == LZ_C128 ? LZ_F64 : dtype;
}
static inline lz_dtype lz_dtype_complex(lz_dtype dtype) {
  return lz_dtype_real(dtype) == LZ_F64 ? LZ_C128 : LZ_C64;
}
// For 1, 2, 4 or 8 bytes.
lz_dtype lz_dtype_unsigned(int bytes);

// One element as it lies in memory, zero-padded.
typedef struct lz_bits {
  uint64_t words[2];
} lz_bits;

static inline lz_scalar lz_scalar_int(int64_t value) { return (lz_scalar){LZ_I64, .integer = value}; }
static inline lz_scalar lz_scalar_real(double value) { return (lz_scalar){LZ_F64, .real = value}; }
double lz_scalar_to_real(lz_scalar scalar);
// Floats are truncated and saturate; NaN is 0.
int64_t lz_scalar_to_int(lz_scalar scalar);
// Floats round to nearest even and integers wrap, as in a C cast.
lz_bits lz_scalar_to_bits(lz_scalar scalar, lz_dtype dtype);
// Whether PyTorch takes the number as a `dtype`, or else reports an overflow.
bool lz_scalar_fits(lz_scalar scalar, lz_dtype dtype);
// The ends of an ordered type: the infinities for floats.
lz_scalar lz_dtype_lowest(lz_dtype dtype);
lz_scalar lz_dtype_highest(lz_dtype dtype);

#endif  // LZ_BASE_DTYPE_H_
