#include "backends/cpu/kernels/attention_parts.h"

#include <math.h>
#include <string.h>

double lz_attention_cycles(const lz_attending *a) {
  const lz_heads *h = &a->heads;
  const double lanes = (double)a->simd->lanes, widths = (double)(h->width + h->value_width);
  const double for_scores = (double)h->queries * (double)h->keys * (widths + 32) / (2 * lanes);
  return (double)(h->batch * h->heads) * (for_scores + (double)(h->queries + h->keys) * widths / 2);
}

// ---- Rows ----

static lz_stored_rows rows_of(const lz_heads *h, const void *data, const lz_head_layout *layout,
                              int64_t batch, int64_t head, int64_t group, int64_t rows, int64_t cols) {
  const int64_t end = layout->offset + (h->batch - 1) * layout->batch +
                      (h->heads / group - 1) * layout->head + (rows - 1) * layout->row + cols;
  return (lz_stored_rows){(void *)data, (lz_element)layout->element,
                          layout->offset + batch * layout->batch + head / group * layout->head, layout->row,
                          end};
}

lz_head_rows lz_head_rows_of(const lz_attending *a, int64_t head) {
  const lz_heads *h = &a->heads;
  const int64_t batch = head / h->heads, within = head % h->heads;
  return (lz_head_rows){
      .q = rows_of(h, a->arrays.q, &h->q, batch, within, 1, h->queries, h->width),
      .k = rows_of(h, a->arrays.k, &h->k, batch, within, h->group, h->keys, h->width),
      .v = rows_of(h, a->arrays.v, &h->v, batch, within, h->group, h->keys, h->value_width),
      .bias = rows_of(h, a->arrays.bias, &h->bias, batch, within, 1, h->queries, h->keys),
      .out = rows_of(h, a->arrays.out, &h->out, batch, within, 1, h->queries, h->value_width)};
}

lz_gradient_rows lz_gradient_rows_of(const lz_attending *a, int64_t head) {
  const lz_heads *h = &a->heads;
  const int64_t batch = head / h->heads, within = head % h->heads;
  return (lz_gradient_rows){
      .q = rows_of(h, a->arrays.dq, &h->dq, batch, within, 1, h->queries, h->width),
      .k = rows_of(h, a->arrays.dk, &h->dk, batch, within, 1, h->keys, h->width),
      .v = rows_of(h, a->arrays.dv, &h->dv, batch, within, 1, h->keys, h->value_width),
      .out = rows_of(h, a->arrays.dout, &h->dout, batch, within, 1, h->queries, h->value_width)};
}

// ---- Masks ----

// Eight bytes of a bias that hides its keys.
static uint64_t hiding_word(lz_element element) {
  switch (element) {
    case LZ_ELEMENT_WORD: return 0xFF800000FF800000;
    case LZ_ELEMENT_BF16: return 0xFF80FF80FF80FF80;
    case LZ_ELEMENT_F16: return 0xFC00FC00FC00FC00;
    default: return 0;
  }
}

// It goes by words, so a few hidden keys may be left at either end.
lz_key_range lz_unmasked_keys(const lz_attending *a, lz_stored_rows bias, int64_t rows, lz_key_range keys) {
  if (!bias.data || (bias.element == LZ_ELEMENT_BOOL && a->arrays.if_false != -INFINITY) ||
      !(fabsf(a->arrays.scale) < LZ_BOUND))
    return keys;
  const uint64_t hiding = hiding_word(bias.element);
  const int64_t bytes = lz_stored_bytes(&bias), step = (int64_t)sizeof hiding / bytes;
  lz_key_range seen = {keys.end, keys.first};
  // Later queries tend to see more.
  for (int64_t i = bias.stride ? rows - 1 : 0; i >= 0; i--) {
    const char *row = (const char *)bias.data + (bias.first + i * bias.stride) * bytes;
    int64_t first = keys.first, end = keys.end;
    while (first < seen.first && first + step <= end && !memcmp(row + first * bytes, &hiding, sizeof hiding))
      first += step;
    while (end > lz_max64(seen.end, first) && end - step >= keys.first &&
           !memcmp(row + (end - step) * bytes, &hiding, sizeof hiding))
      end -= step;
    if (first < end) seen = (lz_key_range){lz_min64(seen.first, first), lz_max64(seen.end, end)};
  }
  return seen.first < seen.end ? seen : (lz_key_range){keys.first, keys.first};
}

lz_softmax_block_args lz_softmax_block_of(const lz_attending *a, lz_stored_rows bias, int64_t first_query,
                                          int64_t rows, lz_key_range keys) {
  const int64_t cols = keys.end - keys.first;
  return (lz_softmax_block_args){.rows = rows,
                                 .cols = cols,
                                 .visible = a->heads.causal ? first_query + 1 - keys.first : cols,
                                 .scale = a->arrays.scale,
                                 .bias = lz_rows_from(bias, first_query, keys.first),
                                 .if_true = a->arrays.if_true,
                                 .if_false = a->arrays.if_false};
}

// ---- GEMMs ----

void lz_multiply_blocks(const lz_simd *simd, lz_left_factor a, lz_right_factor b, lz_block_gemm gemm) {
  enum { SIDE = LZ_BLOCK_KEYS };
  int64_t a_rows[SIDE], a_cols[SIDE], c_rows[SIDE];
  lz_fill_multiples(a_rows, gemm.rows, a.row_stride);
  lz_fill_multiples(a_cols, lz_min64(SIDE, gemm.depth), a.col_stride);
  lz_fill_multiples(c_rows, gemm.rows, gemm.c_stride);
  for (int64_t col = 0; col < gemm.cols; col += SIDE) {
    // With no terms, one call still writes the zeros.
    for (int64_t k = 0; k == 0 || k < gemm.depth; k += SIDE) {
      simd->multiply(&(lz_multiply_args){.rows = gemm.rows,
                                         .cols = lz_min64(SIDE, gemm.cols - col),
                                         .depth = lz_min64(SIDE, gemm.depth - k),
                                         .a = a.data + k * a.col_stride,
                                         .a_rows = a_rows,
                                         .a_cols = a_cols,
                                         .b = b.data + col / simd->panel * b.panel_stride + k * b.row_stride,
                                         .b_row_stride = b.row_stride,
                                         .b_panel_stride = b.panel_stride,
                                         .c = gemm.c + col,
                                         .c_rows = c_rows,
                                         .accumulate = gemm.accumulate || k > 0,
                                         .fetch = gemm.fetch});
    }
  }
}

lz_fetch lz_fetch_of_rows(const lz_attending *a, const lz_fetched_rows parts[LZ_FETCH_PARTS]) {
  enum { MOST_LINES = 4096 };
  const lz_heads *h = &a->heads;
  lz_fetch fetch = {.part_count = LZ_FETCH_PARTS};
  int64_t lines = 0;
  for (int i = 0; i < LZ_FETCH_PARTS; i++) {
    const lz_stored_rows *stored = &parts[i].stored;
    const int64_t bytes = lz_stored_bytes(stored);
    fetch.parts[i] = (lz_runs){(const char *)stored->data + stored->first * bytes, parts[i].cols * bytes,
                               stored->stride * bytes, parts[i].rows};
    lines += parts[i].rows * lz_ceil_div(parts[i].cols * bytes, LZ_CACHE_LINE);
  }
  if (lines > MOST_LINES) return (lz_fetch){0};
  // Those of one GEMM, since a mask often hides half of each.
  const int64_t turns = lz_ceil_div(h->queries, LZ_TILE_ROWS) * lz_ceil_div(h->keys, a->simd->panel) *
                        lz_ceil_div(h->width, LZ_FETCH_DEPTH);
  fetch.lines_each_turn = lz_ceil_div(lines, turns);
  return fetch;
}

// A transpose also takes a panel's worth of rows to widen into.
int64_t lz_panels_floats(const lz_simd *simd, int64_t rows, int64_t cols) {
  return (lz_round_up(rows, LZ_MAX_PANEL) + simd->panel) * lz_round_up(lz_wide_stride(cols), simd->panel);
}

lz_right_factor lz_panels_of(const lz_simd *simd, lz_stored_rows from, int64_t rows, int64_t cols,
                             float **scratch, bool *is_bounded) {
  const int64_t stride = lz_min64(simd->panel, lz_wide_stride(cols));
  float *panels = lz_take_floats(scratch, rows * lz_round_up(cols, stride));
  for (int64_t col = 0; col < cols; col += stride) {
    *is_bounded &= simd->widen_stored(&(lz_stored_rows_args){
        rows, lz_min64(stride, cols - col), lz_rows_from(from, 0, col), panels + col * rows, stride});
  }
  return (lz_right_factor){panels, stride, rows * stride};
}

lz_right_factor lz_panels_of_transpose(const lz_simd *simd, lz_stored_rows from, int64_t rows, int64_t cols,
                                       float **scratch, bool *is_bounded) {
  const int64_t panel = simd->panel, stride = lz_wide_stride(cols);
  float *panels = lz_take_floats(scratch, lz_round_up(rows, panel) * cols), *wide = *scratch;
  for (int64_t row = 0; row < rows; row += panel) {
    const int64_t count = lz_min64(panel, rows - row), padded = lz_round_up(count, simd->lanes);
    *is_bounded &= lz_widen_stored(simd, lz_rows_from(from, row, 0), count, cols, wide);
    memset(wide + count * stride, 0, lz_float_bytes((padded - count) * stride));
    simd->transpose(&(lz_transpose_args){padded, cols, wide, stride, panels + row * cols, panel});
  }
  return (lz_right_factor){panels, panel, cols * panel};
}
