#ifndef LZ_BACKENDS_CPU_SIMD_EPILOGUE_H_
#define LZ_BACKENDS_CPU_SIMD_EPILOGUE_H_

#include "backends/cpu/simd/elements.h"

LZ_INLINE lz_vec lz_vec_finish_rounding(lz_vec v, const lz_epilogue *epilogue, int rounds, int64_t channel,
                                        int64_t offset, int64_t count) {
  if (rounds & LZ_ROUND_SUM) v = lz_vec_round_to_bf16(v);
  if (epilogue->bias) v += lz_vec_load_first(epilogue->bias + channel, count);
  if (rounds & LZ_ROUND_BIASED) v = lz_vec_round_to_bf16(v);
  if (epilogue->scale) v = lz_vec_rounded(v * lz_vec_load_first(epilogue->scale + channel, count));
  if (epilogue->shift) v += lz_vec_load_first(epilogue->shift + channel, count);
  if (rounds & LZ_ROUND_SHIFTED) v = lz_vec_round_to_bf16(v);
  if (epilogue->residual) v += lz_vec_load_first(epilogue->residual + offset, count);
  if (rounds & LZ_ROUND_WITH_RESIDUAL) v = lz_vec_round_to_bf16(v);
  return epilogue->relu ? lz_vec_relu(v) : v;
}

// Applies an epilogue to `count` lanes that start at `channel` and will be stored at `offset`.
LZ_INLINE lz_vec lz_vec_finish(lz_vec v, const lz_epilogue *epilogue, int64_t channel, int64_t offset,
                               int64_t count) {
  if (__builtin_expect(epilogue->rounds, 0))
    return lz_vec_finish_rounding(v, epilogue, epilogue->rounds, channel, offset, count);
  return lz_vec_finish_rounding(v, epilogue, 0, channel, offset, count);
}

#endif  // LZ_BACKENDS_CPU_SIMD_EPILOGUE_H_
