#ifndef LZ_OPS_QUANTIZED_H_
#define LZ_OPS_QUANTIZED_H_

#include <stdbool.h>

// As lz_runtime_set_int4_layout describes.
void lz_set_host_int4_layout(int block_cols, bool in_halves);

#endif  // LZ_OPS_QUANTIZED_H_
