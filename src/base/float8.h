// The float8 formats. No backend computes in them: an element is a byte that is only moved, and a cast is a
// formula on its bits (ir/float8.h). So every device has them all, and rounds as PyTorch's CPU does.
#ifndef LZ_BASE_FLOAT8_H_
#define LZ_BASE_FLOAT8_H_

#include "lazuli.h"

// A code is the byte without its sign. Codes are in the order of their values.
typedef struct lz_float8_format {
  int mantissa_bits, bias;  // A format with no mantissa has no zero and no subnormals.
  int largest;              // The code of the largest finite number.
  int overflow;             // What anything larger becomes: that code, or the next.
  int nan;                  // A signed format with 0x80 here has no negative zero.
  bool is_signed;
} lz_float8_format;

lz_float8_format lz_float8_format_of(lz_dtype dtype);
double lz_float8_largest(lz_dtype dtype);
static inline bool lz_float8_has_infinity(lz_dtype dtype) { return dtype == LZ_F8_E5M2; }
// The bits of the least float32 that float8_e8m0fnu rounds up to its second code.
int32_t lz_float8_first_rounded_up(void);
bool lz_float8_rounds_doubles_once(void);
// Rounds to nearest even.
uint8_t lz_float8_bits(double value, lz_dtype dtype);

#endif  // LZ_BASE_FLOAT8_H_
