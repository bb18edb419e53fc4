// GEMMs of quantized weights against float64, and of bytes against plain loops. An argument repeats them
// more.
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/kernels/byte_gemm.h"
#include "backends/cpu/kernels/quantized.h"
#include "backends/cpu/reference/half.h"
#include "kernels_support.h"

static uint8_t *random_bytes(int64_t count) {
  uint8_t *bytes = test_alloc(count, 1);
  for (int64_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_int(0, 255);
  return bytes;
}

static float rounded(float x, int64_t element) {
  if (element == LZ_ELEMENT_BF16) return lz_widen_BF16(lz_narrow_BF16(x));
  return element == LZ_ELEMENT_F16 ? lz_widen_F16(lz_narrow_F16(x)) : x;
}

// Changes `values` to what is stored.
static const void *stored_as(int64_t element, float *values, int64_t count) {
  if (element == LZ_ELEMENT_WORD) return values;
  if (element == LZ_ELEMENT_I8 || element == LZ_ELEMENT_U8) {
    const uint8_t *bytes = random_bytes(count);
    for (int64_t i = 0; i < count; i++)
      values[i] = element == LZ_ELEMENT_I8 ? (float)(int8_t)bytes[i] : (float)bytes[i];
    return bytes;
  }
  uint16_t *halves = test_alloc(count, sizeof(uint16_t));
  for (int64_t i = 0; i < count; i++) {
    halves[i] = element == LZ_ELEMENT_BF16 ? lz_narrow_BF16(values[i]) : lz_narrow_F16(values[i]);
    values[i] = rounded(values[i], element);
  }
  return halves;
}

static int64_t random_float_element(void) {
  return one_in(3) ? LZ_ELEMENT_WORD : one_in(2) ? LZ_ELEMENT_BF16 : LZ_ELEMENT_F16;
}

static bool has_bytes(const lz_quantized_gemm *m) { return m->layout <= LZ_CODES_BY_ROW; }

// Counted from the start of the codes.
static int64_t nibble_of(const lz_quantized_gemm *m, int64_t k, int64_t col) {
  if (m->layout == LZ_CODES_TILES) {
    const int64_t runs = m->width, tile = col / 8 * (m->depth / 32 / runs) + k / 32 / runs;
    return 8 * ((tile * 32 + col % 8 * 4 + k % 8 / 2) * runs + k / 32 % runs) + k % 2 * 4 + k % 32 / 8;
  }
  const int64_t j = col % m->width, width = lz_min64(m->width, m->cols - (col - j));
  const bool in_halves = m->layout == LZ_CODES_HALVES && width == m->width;
  return (col - j) * m->depth + k * width + (in_halves ? j % (width / 2) * 2 + j / (width / 2) : j);
}

static exact weight_at(const lz_quantized_gemm *m, const uint8_t *codes, const float *scales,
                       const float *zeros, int64_t k, int64_t col) {
  const bool by_column = m->layout == LZ_CODES_BY_COLUMN;
  const int64_t at = by_column ? (col * m->depth + k) / m->group : k / m->group * m->cols + col;
  exact weight = {0};
  if (has_bytes(m)) {
    const uint8_t byte = codes[by_column ? col * m->depth + k : k * m->cols + col];
    const float code = m->is_unsigned ? (float)byte : (float)(int8_t)byte;
    exact_add(&weight, rounded((code - (zeros ? zeros[at] : 0)) * scales[at], m->rounding));
  } else {
    const int64_t nibble = nibble_of(m, k, col);
    exact_add(&weight, ((codes[nibble / 2] >> nibble % 2 * 4 & 15) - 8.0) * scales[2 * at]);
    exact_add(&weight, scales[2 * at + 1]);
  }
  return weight;
}

static void check_quantized(const lz_cpu *cpu, const lz_quantized_gemm *m) {
  const int64_t weights = m->depth * m->cols, count = m->rows * m->cols;
  const int64_t factors = weights / m->group * (has_bytes(m) ? 1 : 2);
  float *x = random_floats(m->rows * m->depth), *scales = random_floats(factors);
  float *zeros = has_bytes(m) && !one_in(3) ? random_floats(factors) : NULL;
  if (one_in(5)) spoil(x, m->rows * m->depth);
  if (one_in(5)) spoil(scales, factors);
  lz_quantized_arrays arrays = {
      stored_as(m->takes_pairs ? LZ_ELEMENT_BF16 : LZ_ELEMENT_WORD, x, m->rows * m->depth),
      random_bytes(has_bytes(m) ? weights : weights / 2), stored_as(m->scale_element, scales, factors),
      zeros ? stored_as(m->zero_element, zeros, factors) : NULL, stale_floats(count)};
  exact *expected = exact_zeros(count);
  for (int64_t i = 0; i < weights; i++) {
    const int64_t k = i / m->cols, col = i % m->cols;
    const exact weight = weight_at(m, arrays.codes, scales, zeros, k, col);
    for (int64_t row = 0; row < m->rows; row++)
      exact_add(&expected[row * m->cols + col], weight.value * x[row * m->depth + k]);
  }
  CHECK(lz_quantized_gemm_run(cpu, m, &arrays));
  check_near("out", arrays.out, expected, count, 8);

  const float *first = arrays.out;
  arrays.out = stale_floats(count);
  CHECK(lz_quantized_gemm_run(cpu, m, &arrays));
  CHECK(memcmp(first, arrays.out, lz_float_bytes(count)) == 0);
}

// One of the three is long enough for several blocks.
typedef struct {
  int64_t rows, depth, cols;
} sizes;

static sizes random_sizes(void) {
  switch (random_int(0, 5)) {
    case 0: return (sizes){random_int(250, 400), random_int(1, 40), random_int(1, 9)};
    case 1: return (sizes){random_int(1, 20), random_int(250, 700), random_int(1, 20)};
    case 2: return (sizes){random_int(1, 2), random_int(4000, 4500), random_int(1, 6)};
    case 3: return (sizes){1, random_int(1, 100), random_int(60, 300)};
    default: return (sizes){random_int(2, 20), random_int(1, 70), random_int(30, 140)};
  }
}

static lz_quantized_gemm random_bytes_gemm(lz_code_layout layout) {
  const sizes s = random_sizes();
  const int64_t group = one_in(4) ? s.depth : one_in(3) ? random_int(1, 50) : 16 * random_int(1, 3);
  return (lz_quantized_gemm){.rows = s.rows,
                             .depth = lz_round_up(s.depth, group),
                             .cols = s.cols,
                             .group = group,
                             .layout = layout,
                             .is_unsigned = one_in(3),
                             .rounding = random_float_element(),
                             .scale_element = random_float_element(),
                             .zero_element = one_in(3)   ? random_float_element()
                                             : one_in(2) ? LZ_ELEMENT_I8
                                                         : LZ_ELEMENT_U8};
}

static void test_bytes_in_groups(const lz_cpu *cpu) {
  for (lz_code_layout layout = LZ_CODES_BY_COLUMN; layout <= LZ_CODES_BY_ROW; layout++) {
    const lz_quantized_gemm m = random_bytes_gemm(layout);
    check_quantized(cpu, &m);
  }
  lz_cpu paired = *cpu;
  paired.simd = lz_simd_for_pairs();
  if (!paired.simd || cpu->simd != lz_simd_supported(0)) return;
  lz_quantized_gemm m = random_bytes_gemm(LZ_CODES_BY_COLUMN);
  m.depth += m.depth % 2 * m.group;
  m.rounding = LZ_ELEMENT_BF16;
  m.takes_pairs = true;
  check_quantized(&paired, &m);
}

static void test_nibbles(const lz_cpu *cpu) {
  for (lz_code_layout layout = LZ_CODES_HALVES; layout <= LZ_CODES_TILES; layout++) {
    const sizes s = random_sizes();
    const bool in_tiles = layout == LZ_CODES_TILES;
    const int64_t group = 32 << random_int(0, s.depth > 100 ? 3 : 1);
    const int64_t width =
        in_tiles ? 1 << random_int(0, 2) : 64 >> random_int(0, layout == LZ_CODES_HALVES ? 1 : 2);
    const lz_quantized_gemm m = {.rows = s.rows,
                                 .depth = lz_round_up(s.depth, lz_max64(group, 32 * (in_tiles ? width : 1))),
                                 .cols = lz_round_up(s.cols, in_tiles ? 8 : 16),
                                 .group = group,
                                 .layout = layout,
                                 .width = width,
                                 .scale_element = random_float_element()};
    check_quantized(cpu, &m);
  }
}

static void check_bytes_by_bytes(const lz_cpu *cpu) {
  const sizes s = random_sizes();
  const bool by_column = one_in(2);
  const int64_t line = (by_column ? s.depth : s.cols) + random_int(0, 1), offset = random_int(0, 3);
  const lz_byte_gemm m = {
      s.rows, s.depth, s.cols, one_in(2), offset, by_column ? 1 : line, by_column ? line : 1};
  const uint8_t *a = random_bytes(m.rows * m.depth);
  const int8_t *b =
      (int8_t *)random_bytes(offset + (m.depth - 1) * m.b_row_stride + (m.cols - 1) * m.b_col_stride + 1);
  int32_t *out = (int32_t *)stale_floats(m.rows * m.cols);
  CHECK(lz_byte_gemm_run(cpu, &m, a, b, (uint32_t *)out));
  for (int64_t i = 0; i < m.rows * m.cols; i++) {
    const uint8_t *row = a + i / m.cols * m.depth;
    const int8_t *col = b + offset + i % m.cols * m.b_col_stride;
    int32_t sum = 0;
    for (int64_t k = 0; k < m.depth; k++)
      sum += (m.a_is_signed ? (int8_t)row[k] : row[k]) * col[k * m.b_row_stride];
    CHECK(out[i] == sum);
  }
}

static void test_bytes_by_bytes(const lz_cpu *cpu) {
  check_bytes_by_bytes(cpu);
  lz_cpu fastest = *cpu;
  fastest.simd = lz_simd_for_bytes();
  check_bytes_by_bytes(&fastest);
}

int main(int argc, char **argv) {
  const int count = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 32;
  for_each_cpu("bytes in groups", count, test_bytes_in_groups);
  for_each_cpu("nibbles", count, test_nibbles);
  for_each_cpu("bytes by bytes", count, test_bytes_by_bytes);
  return 0;
}
