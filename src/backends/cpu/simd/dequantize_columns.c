// Quantized weights whose columns are contiguous. A vector holds neighbours of one column.
#include "backends/cpu/simd/codes.h"

enum { BYTES_AHEAD = 1024 };

void LZ_SIMD(widen_factors)(const lz_widen_factors_args *args) {
  const lz_element element = args->element;
  const int64_t bytes = lz_element_bytes(element), count = args->count;
  const char *from = (const char *)args->from + args->first * bytes;
  float *to = args->to;
  int64_t i = 0;
  for (; i + LZ_LANES <= count; i += LZ_LANES) {
    __builtin_prefetch(from + (count + i) * bytes, 0, 2);
    lz_vec_store(to + i, lz_vec_load_factors(from, element, i));
  }
  lz_vec padded[2];
  if (i < count)
    lz_vec_store(to + i,
                 lz_vec_load_factors(lz_pad_factors(from, element, i, count - i, padded), element, 0));
}

#define FOR_SUMS(i, j) \
  LZ_UNROLL for (int i = 0; (i) < few; (i)++) LZ_UNROLL for (int j = 0; (j) < lines; (j)++)

// Rows and columns past the last repeat it.
LZ_INLINE void multiply_columns(const lz_dequantize_columns_args *args, int64_t col, int few, int lines,
                                lz_element rounding) {
  const lz_dequantizing *work = &args->work;
  const int64_t group = work->group, groups = args->depth / group;
  const int32_t mask = work->is_unsigned ? 255 : -1;
  const float *x[LZ_QUANTIZED_FEW];
  const uint8_t *codes[LZ_QUANTIZED_LINES], *ahead = args->codes + (col + lines) * args->depth + BYTES_AHEAD;
  int64_t factors[LZ_QUANTIZED_LINES];
  LZ_UNROLL for (int i = 0; i < few; i++) x[i] = work->few + (i < work->few_count ? i : 0) * work->few_stride;
  LZ_UNROLL for (int j = 0; j < lines; j++) {
    const int64_t line = col + j < work->cols ? col + j : work->cols - 1;
    codes[j] = args->codes + line * args->depth;
    factors[j] = line * groups;
  }

  lz_vec sums[LZ_QUANTIZED_FEW][LZ_QUANTIZED_LINES];
  FOR_SUMS(i, j) sums[i][j] = (lz_vec){0};
  for (int64_t k = work->first, g = k / group; k < work->end; g++) {
    lz_vec scale[LZ_QUANTIZED_LINES], zero[LZ_QUANTIZED_LINES];
    LZ_UNROLL for (int j = 0; j < lines; j++) {
      scale[j] = lz_vec_splat(args->scales[factors[j] + g]);
      zero[j] = lz_vec_splat(args->zeros[factors[j] + g]);
    }
    for (const int64_t end = (g + 1) * group < work->end ? (g + 1) * group : work->end; k < end;
         k += LZ_LANES) {
      __builtin_prefetch(ahead + k * lines, 0, 2);
      LZ_UNROLL for (int j = 0; j < lines; j++) {
        const lz_vec weight = lz_vec_from_bytes(codes[j] + k, mask, scale[j], zero[j], rounding);
        LZ_UNROLL for (int i = 0; i < few; i++) sums[i][j] += weight * lz_vec_load(x[i] + k);
      }
    }
  }
  FOR_SUMS(i, j) {
    if (i < work->few_count && col + j < work->cols)
      work->out[i * work->out_stride + col + j] += lz_vec_sum(sums[i][j]);
  }
}

LZ_INLINE void write_column(const lz_dequantize_columns_args *args, int64_t col, lz_element rounding) {
  const lz_dequantizing work = args->work;
  const int64_t groups = args->depth / work.group;
  const int32_t mask = work.is_unsigned ? 255 : -1;
  const uint8_t *codes = args->codes + col * args->depth;
  const bool writes_pairs = rounding == LZ_ELEMENT_BF16 && args->writes_pairs;
  float *out = work.out + col * work.out_stride;
  for (int64_t k = work.first; k < work.end; k += 64)
    __builtin_prefetch(codes + k + work.end - work.first, 0, 2);
  for (int64_t start = work.first, g = start / work.group; start < work.end; start = ++g * work.group) {
    const lz_vec scale = lz_vec_splat(args->scales[col * groups + g]);
    const lz_vec zero = lz_vec_splat(args->zeros[col * groups + g]);
    const int64_t end = (g + 1) * work.group < work.end ? (g + 1) * work.group : work.end;
    // What overshoots a group is overwritten by the next.
    for (int64_t k = start; k < end; k += LZ_LANES) {
      uint8_t padded[LZ_LANES];
      const uint8_t *from = codes + k;
      if (k + LZ_LANES > args->depth) from = memcpy(memset(padded, 0, LZ_LANES), from, (size_t)(end - k));
      lz_element_store(lz_vec_from_bytes(from, mask, scale, zero, rounding),
                       writes_pairs ? LZ_ELEMENT_BF16 : LZ_ELEMENT_WORD, out, k - work.first, LZ_LANES);
    }
  }
}

LZ_INLINE void dequantize(const lz_dequantize_columns_args *args, lz_element rounding) {
  const int64_t cols = args->work.cols, few = args->work.few_count;
  if (few == 0) {
    for (int64_t col = 0; col < cols; col++) write_column(args, col, rounding);
  } else if (few == 1) {
    for (int64_t col = 0; col < cols; col += LZ_QUANTIZED_LINES)
      multiply_columns(args, col, 1, LZ_QUANTIZED_LINES, rounding);
  } else {
    for (int64_t col = 0; col < cols; col += LZ_PANEL_VECTORS)
      multiply_columns(args, col, LZ_QUANTIZED_FEW, LZ_PANEL_VECTORS, rounding);
  }
}

void LZ_SIMD(dequantize_columns)(const lz_dequantize_columns_args *args) {
  switch (args->work.rounding) {
    case LZ_ELEMENT_BF16: dequantize(args, LZ_ELEMENT_BF16); break;
    case LZ_ELEMENT_F16: dequantize(args, LZ_ELEMENT_F16); break;
    default: dequantize(args, LZ_ELEMENT_WORD);
  }
}
