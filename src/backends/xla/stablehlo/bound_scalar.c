#include "backends/xla/stablehlo/bound_scalar.h"

#include "backends/xla/stablehlo/writer.h"

// Without the barrier XLA would rewrite x / c as x * (1 / c), and (x + a) + b as x + (a + b). Both round
// differently, and floor(49 / 49) would be 0.
void lz_print_bound_scalar(int id, lz_dtype dtype, lz_bits bits, lz_text *text) {
  lz_writer writer = {*text, .indent = 2};
  lz_ssa result = {id, {dtype, 1}}, bare = {-1 - id, result.type};
  bool is_hidden = lz_dtype_is(dtype, LZ_KIND_INEXACT);
  lz_write_constant(&writer, is_hidden ? bare : result, bits);
  if (is_hidden) lz_write_op(&writer, &(lz_hlo_op){"stablehlo.optimization_barrier", &bare, 1, &result, 1});
  *text = writer.text;
}
