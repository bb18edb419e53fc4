// Matrices of 4-bit weights, packed as PyTorch's kernels have them. A code q stands for (q - 8) * scale +
// zero, and each column of the [depth, cols] matrix has a scale and a zero for each group of rows.
#ifndef LZ_IR_INT4_H_
#define LZ_IR_INT4_H_

#include "ir/build.h"

typedef enum lz_int4_layout {
  // uint8 [cols, depth / 2] in name only. Blocks of columns follow each other, each as [depth, width / 2]. A
  // byte has a column of the block's first half in its low bits, and one of the second half above. A last,
  // narrower block is as below.
  LZ_INT4_HALVES,
  // The same, but a byte has neighbouring columns.
  LZ_INT4_NEIGHBOURS,
  // CUDA's: int32 [cols / 8, depth / (32 * runs), 8 * 4, runs]. Four words hold a run of 32 rows of one
  // column: row 8 i + 2 word + j is in nibble 4 j + i.
  LZ_INT4_TILES,
} lz_int4_layout;

typedef struct lz_int4_attrs {
  int64_t layout;
  int64_t width;  // Columns in a block, or runs in a tile.
} lz_int4_attrs;

// From uint8 codes [cols, depth], whose sizes fit the layout.
lz_value lz_int4_pack(lz_value codes, lz_int4_attrs attrs);

// A composite primitive: x [rows, depth] by the weights. `factors` is [groups, cols, 2], scales and zeros, of
// the dtype of x. 32 divides a group. The weights are not rounded to that dtype.
lz_value lz_int4_matmul(lz_value x, lz_value packed, lz_value factors, lz_int4_attrs attrs);

#endif  // LZ_IR_INT4_H_
