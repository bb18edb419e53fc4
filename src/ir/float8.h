// Casts from and to the float8 formats (base/float8.h), for lz_convert.
#ifndef LZ_IR_FLOAT8_H_
#define LZ_IR_FLOAT8_H_

#include "ir/build.h"

// To any dtype, by way of float32, which holds every value. A NaN keeps its sign.
lz_value lz_float8_decode(lz_value x, lz_dtype dtype);
// From any other dtype, as lz_float8_bits.
lz_value lz_float8_encode(lz_value x, lz_dtype dtype);

#endif  // LZ_IR_FLOAT8_H_
