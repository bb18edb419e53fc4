#ifndef LZ_BACKENDS_XLA_STABLEHLO_BOUND_SCALAR_H_
#define LZ_BACKENDS_XLA_STABLEHLO_BOUND_SCALAR_H_

#include "base/dtype.h"
#include "base/text.h"

// Adds the lines that define %v<id>, which was printed as a parameter, as a constant.
void lz_print_bound_scalar(int id, lz_dtype dtype, lz_bits bits, lz_text *text);

#endif  // LZ_BACKENDS_XLA_STABLEHLO_BOUND_SCALAR_H_
