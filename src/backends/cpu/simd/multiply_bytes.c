// Products of 8-bit integers (simd/bytes.h). With LZ_VNNI, a word has four of them.
#include "backends/cpu/simd/codes.h"

#ifdef LZ_VNNI
enum { IN_WORD = 4 };
#else
enum { IN_WORD = 2 };
#endif
enum {
  IN_VECTOR = IN_WORD * LZ_LANES,
  BITS = 32 / IN_WORD,
  BYTES_AHEAD = 1024,
  ROWS_AHEAD = 32,
  CACHE_LINE = 64
};

LZ_INLINE lz_uvec add_products(lz_uvec sum, lz_uvec a, lz_uvec b) {
#if defined(LZ_VNNI)
  // Through the intrinsic, GCC copies each sum to another register and back.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(LZ_VEC_AVX2)
  return sum + (lz_uvec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return sum + (a & 0xFFFF) * (lz_uvec)((lz_ivec)(b << 16) >> 16) + (a >> 16) * (lz_uvec)((lz_ivec)b >> 16);
#endif
}

LZ_INLINE lz_uvec load(const void *words) { return (lz_uvec)lz_vec_load(words); }

// The words of IN_VECTOR bytes, of which only `count` are read.
LZ_INLINE lz_uvec load_words(const int8_t *from, int64_t count) {
#ifdef LZ_VNNI
  return (lz_uvec)_mm512_maskz_loadu_epi8(count < IN_VECTOR ? (1ULL << count) - 1 : ~0ULL, from);
#else
  typedef int8_t narrow __attribute__((vector_size(IN_VECTOR)));
  typedef int16_t wide __attribute__((vector_size(sizeof(lz_vec))));
  narrow bytes = {0};
  if (count >= IN_VECTOR) {
    memcpy(&bytes, from, IN_VECTOR);
  } else {
    for (int i = 0; i < count; i++) bytes[i] = from[i];
  }
#ifdef LZ_VEC_AVX2
  return (lz_uvec)(wide)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
  return (lz_uvec) __builtin_convertvector(bytes, wide);
#endif
#endif
}

LZ_INLINE uint32_t sum_of_lanes(lz_uvec v) {
  LZ_UNROLL for (int half = LZ_LANES / 2; half > 0; half /= 2) v +=
      (lz_uvec)lz_vec_pick((lz_vec)v, (lz_vec)v, lz_vec_lane_numbers() ^ half);
  return v[0];
}

// ---- Packing ----

// Their first halves, or their second, lane by lane in turn.
LZ_INLINE lz_uvec interleave(lz_uvec a, lz_uvec b, int half) {
  const lz_ivec lanes = lz_vec_lane_numbers();
  return (lz_uvec)lz_vec_pick((lz_vec)a, (lz_vec)b,
                              (lanes >> 1) + half * LZ_LANES / 2 + (lanes & 1) * LZ_LANES);
}

// One vector of words from rows of bytes.
LZ_INLINE void pack_words(const uint8_t *from, int64_t stride, int32_t *to) {
  lz_uvec words = {0};
  LZ_UNROLL for (int i = 0; i < IN_WORD; i++) words |=
      ((lz_uvec)lz_vec_load_bytes(from + i * stride) & ((1U << BITS) - 1)) << BITS * i;
  lz_vec_store((float *)to, (lz_vec)words);
}

static void pack_rows(const lz_pack_bytes_args *args) {
  const lz_pack_bytes_args p = *args;
  int32_t *to = p.to;
  for (int64_t k = 0; k < p.depth; k += IN_WORD, to += LZ_PANEL) {
    const uint8_t *from = (const uint8_t *)p.from + k * p.row_stride;
    int64_t stride = p.row_stride;
    uint8_t padded[IN_WORD * LZ_PANEL];
    LZ_UNROLL for (int i = 0; i < IN_WORD; i++) __builtin_prefetch(from + (ROWS_AHEAD + i) * stride, 0, 2);
    if (p.cols < LZ_PANEL || k + IN_WORD > p.depth) {
      memset(padded, 0, sizeof padded);
      for (int i = 0; i < IN_WORD && k + i < p.depth; i++)
        memcpy(padded + i * LZ_PANEL, from + i * stride, (size_t)p.cols);
      from = padded;
      stride = LZ_PANEL;
    }
    LZ_UNROLL for (int col = 0; col < LZ_PANEL; col += LZ_LANES) pack_words(from + col, stride, to + col);
  }
}

// A square of words at a time.
static void pack_columns(const lz_pack_bytes_args *args) {
  const lz_pack_bytes_args p = *args;
  for (int64_t col = 0; col < LZ_PANEL; col += LZ_LANES) {
    for (int64_t k = 0; k < p.depth; k += IN_VECTOR) {
      lz_uvec lines[LZ_LANES];
      for (int j = 0; j < LZ_LANES; j++) {
        const int8_t *from = p.from + (col + j < p.cols ? col + j : 0) * p.col_stride + k;
        __builtin_prefetch(from + p.depth, 0, 2);
        lines[j] = col + j < p.cols ? load_words(from, p.depth - k) : (lz_uvec){0};
      }
      // Interleaving the two halves of a list so many times transposes it.
      LZ_UNROLL for (int turn = 1; turn < LZ_LANES; turn *= 2) {
        lz_uvec mixed[LZ_LANES];
        LZ_UNROLL for (int j = 0; j < LZ_LANES; j++) mixed[j] =
            interleave(lines[j / 2], lines[j / 2 + LZ_LANES / 2], j % 2);
        LZ_UNROLL for (int j = 0; j < LZ_LANES; j++) lines[j] = mixed[j];
      }
      LZ_UNROLL for (int i = 0; i < LZ_LANES; i++) {
        if (k + i * IN_WORD < p.depth)
          lz_vec_store((float *)p.to + (k / IN_WORD + i) * LZ_PANEL + col, (lz_vec)lines[i]);
      }
    }
  }
}

void LZ_SIMD(pack_bytes)(const lz_pack_bytes_args *args) {
  (args->row_stride == 1 ? pack_columns : pack_rows)(args);
}

// ---- Multiplying ----

#define FOR_SUMS(i, j, count) \
  LZ_UNROLL for (int i = 0; (i) < rows; (i)++) LZ_UNROLL for (int j = 0; (j) < (count); (j)++)

LZ_INLINE void multiply_tile(const lz_multiply_bytes_args *args, int64_t row, int rows) {
  const uint32_t *a = (const uint32_t *)args->a + row * args->a_stride, *b = args->b;
  const int64_t a_stride = args->a_stride, out_stride = args->out_stride;
  uint32_t *out = args->out + row * out_stride;
  lz_uvec sums[LZ_TILE_ROWS][LZ_PANEL_VECTORS];
  FOR_SUMS(i, v, LZ_PANEL_VECTORS) sums[i][v] = load(out + i * out_stride + v * LZ_LANES);
  for (int64_t left = args->depth; left > 0; left -= IN_WORD, a++, b += LZ_PANEL) {
    FOR_SUMS(i, v, LZ_PANEL_VECTORS)
    sums[i][v] = add_products(sums[i][v], (lz_uvec){0} + a[i * a_stride], load(b + v * LZ_LANES));
  }
  FOR_SUMS(i, v, LZ_PANEL_VECTORS)
  lz_vec_store((float *)out + i * out_stride + v * LZ_LANES, (lz_vec)sums[i][v]);
}

void LZ_SIMD(multiply_bytes)(const lz_multiply_bytes_args *args) {
  int64_t row = 0;
  for (; row + LZ_TILE_ROWS <= args->rows; row += LZ_TILE_ROWS) multiply_tile(args, row, LZ_TILE_ROWS);
  for (; row + 2 <= args->rows; row += 2) multiply_tile(args, row, 2);
  if (row < args->rows) multiply_tile(args, row, 1);
}

// Rows and columns past the last repeat the first.
void LZ_SIMD(dot_bytes)(const lz_multiply_bytes_args *args) {
  enum { rows = 2 };
  const int64_t depth = args->depth;
  const int8_t *b[LZ_BYTE_LINES],
      *ahead = (const int8_t *)args->b + LZ_BYTE_LINES * args->b_stride + BYTES_AHEAD;
  LZ_UNROLL for (int j = 0; j < LZ_BYTE_LINES; j++) b[j] =
      (const int8_t *)args->b + (j < args->cols ? j : 0) * args->b_stride;
  for (int64_t row = 0; row < args->rows; row += rows) {
    const int32_t *a[rows] = {args->a + row * args->a_stride,
                              args->a + (row + 1 < args->rows ? row + 1 : 0) * args->a_stride};
    lz_uvec sums[rows][LZ_BYTE_LINES];
    FOR_SUMS(i, j, LZ_BYTE_LINES) sums[i][j] = (lz_uvec){0};
    for (int64_t k = 0; k < depth; k += IN_VECTOR) {
      LZ_UNROLL for (int j = 0; j < LZ_BYTE_LINES; j++) {
        if (j * IN_VECTOR % CACHE_LINE == 0)
          __builtin_prefetch(ahead + k * LZ_BYTE_LINES + j * IN_VECTOR, 0, 2);
        const lz_uvec words = load_words(b[j] + k, depth - k);
        LZ_UNROLL for (int i = 0; i < rows; i++) sums[i][j] =
            add_products(sums[i][j], load(a[i] + (uint64_t)k / IN_WORD), words);
      }
    }
    FOR_SUMS(i, j, LZ_BYTE_LINES) {
      if (row + i < args->rows) args->out[(row + i) * args->out_stride + j] += sum_of_lanes(sums[i][j]);
    }
  }
}
