// MATMUL and GENERAL_CONV, as contractions.
#include "backends/cpu/reference/contract.h"
#include "backends/cpu/reference/primitives.h"

bool lz_evaluate_matmul(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                        void *const *results) {
  const lz_type *type = node->results->type;
  const int rows = type->shape.rank - 2, cols = rows + 1;
  const int64_t *dims = type->shape.dims;
  int64_t storage[2][LZ_MAX_RANK];
  const int64_t *a = lz_strides_of(&node->operands[0]->type->shape, operands[0].strides, storage[0]);
  const int64_t *b = lz_strides_of(&node->operands[1]->type->shape, operands[1].strides, storage[1]);
  lz_contraction c;
  lz_contraction_init(&c, type->dtype, operands[0].data, operands[1].data, results[0]);
  for (int i = 0; i < rows; i++) lz_nest_add(&c.batch, dims[i], a[i], b[i]);
  c.out_batch_stride = dims[rows] * dims[cols];
  lz_nest_add(&c.rows, dims[rows], a[rows], dims[cols]);
  lz_nest_add(&c.cols, dims[cols], b[cols], 1);
  lz_nest_add(&c.depth, lz_dim(node->operands[0], -1), a[cols], b[rows]);
  return lz_contract(cpu, &c);
}

// ---- Convolution ----
//
// Along each dimension, the positions fall into runs whose windows meet the input with the same taps. One run
// from each dimension makes a contraction in which no padding and no hole of a dilated input takes part.

typedef struct {
  const lz_cpu *cpu;
  const lz_general_conv_attrs *attrs;
  const lz_shape *x_shape, *shape;
  const int64_t *x, *weight, *out;  // Strides.
} convolution;

typedef struct {
  int64_t first, count;
} taps;

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
  while (b) {
    const int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Those that meet an element, which are `step` apart. The input has one in every `spread` places.
static taps taps_at(lz_slide slide, int64_t position, int64_t length, int64_t spread, int64_t step) {
  const int64_t start = position * slide.stride - slide.pad_low,
                reach = length ? (length - 1) * spread + 1 : 0;
  const int64_t low = lz_steps_to_reach(-start, slide.dilation),
                high = lz_min64(slide.size, lz_steps_to_reach(reach - start, slide.dilation));
  for (int64_t tap = low; tap < lz_min64(high, low + step); tap++) {
    if ((start + tap * slide.dilation) % spread == 0) return (taps){tap, lz_ceil_div(high - tap, step)};
  }
  return (taps){0, 0};
}

// `outer` has the weight as `a` and the input as `b`, and the loops of the dimensions before `dim`.
__attribute__((noinline)) static bool convolve(const convolution *conv, const lz_contraction *outer,
                                               int dim) {
  if (dim >= lz_min64(conv->shape->rank, 2 + LZ_MAX_SPATIAL)) return lz_contract(conv->cpu, outer);
  const lz_slide slide = conv->attrs->slides[dim - 2];
  const lz_dtype dtype = outer->rows.dtype;
  const int64_t spread = conv->attrs->input_dilation[dim - 2], length = conv->x_shape->dims[dim],
                positions = conv->shape->dims[dim];
  const int64_t period = spread / greatest_common_divisor(spread, slide.stride),
                step = spread / greatest_common_divisor(spread, slide.dilation);
  for (int64_t phase = 0; phase < lz_min64(period, positions); phase++) {
    for (int64_t first = phase, count = 0; first < positions; first += count * period) {
      const taps met = taps_at(slide, first, length, spread, step);
      for (count = 1; first + count * period < positions; count++) {
        const taps next = taps_at(slide, first + count * period, length, spread, step);
        if (next.first != met.first || next.count != met.count) break;
      }
      const int64_t start = first * slide.stride + met.first * slide.dilation - slide.pad_low;
      lz_contraction c = *outer;
      c.a = lz_at(c.a, dtype, met.first * conv->weight[dim]);
      c.b = lz_at(c.b, dtype, met.count ? start / spread * conv->x[dim] : 0);
      c.out = lz_at(c.out, dtype, first * conv->out[dim]);
      if (count > 1)
        lz_nest_add(&c.cols, count, period * slide.stride / spread * conv->x[dim], period * conv->out[dim]);
      const int64_t distance = met.count > 1 ? step * slide.dilation / spread : 0;
      lz_nest_add(&c.depth, met.count, step * conv->weight[dim], distance * conv->x[dim]);
      if (!convolve(conv, &c, dim + 1)) return false;
    }
  }
  return true;
}

bool lz_evaluate_general_conv(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                              void *const *results) {
  const lz_type *type = node->results->type;
  const lz_shape *x_shape = &node->operands[0]->type->shape, *weight_shape = &node->operands[1]->type->shape;
  int64_t storage[3][LZ_MAX_RANK] = {0};
  const convolution conv = {.cpu = cpu,
                            .attrs = lz_node_attrs(node),
                            .x_shape = x_shape,
                            .shape = &type->shape,
                            .x = lz_strides_of(x_shape, operands[0].strides, storage[0]),
                            .weight = lz_strides_of(weight_shape, operands[1].strides, storage[1]),
                            .out = lz_strides_of(&type->shape, NULL, storage[2])};
  const int64_t groups = conv.attrs->feature_groups * conv.attrs->batch_groups;
  const int64_t batch = type->shape.dims[0], outputs = type->shape.dims[1] / groups,
                inputs = weight_shape->dims[1];
  lz_contraction c;
  lz_contraction_init(&c, type->dtype, operands[1].data, operands[0].data, results[0]);
  lz_nest_add(&c.batch, groups, outputs * conv.weight[0],
              conv.attrs->batch_groups > 1 ? batch * conv.x[0] : inputs * conv.x[1]);
  c.out_batch_stride = outputs * conv.out[1];
  lz_nest_add(&c.rows, outputs, conv.weight[0], conv.out[1]);
  lz_nest_add(&c.cols, batch, conv.x[0], conv.out[0]);
  lz_nest_add(&c.depth, inputs, conv.weight[1], conv.x[1]);
  return convolve(&conv, &c, 2);
}
