// An 8-byte element as two 4-byte words, computed with no bit cast of a 64-bit type.
#ifndef LZ_BACKENDS_XLA_PASSES_WORDS_H_
#define LZ_BACKENDS_XLA_PASSES_WORDS_H_

#include "ir/build.h"

typedef struct lz_words {
  lz_value low, high;  // LZ_U32
} lz_words;

// Both are for LZ_I64, LZ_U64 and LZ_F64. A float64 has the words of IEEE's format, however the device keeps
// it, except that a denormal is zero and a NaN has no payload.
lz_words lz_words_split(lz_value x);
lz_value lz_words_join(lz_words words, lz_dtype dtype);

#endif  // LZ_BACKENDS_XLA_PASSES_WORDS_H_
