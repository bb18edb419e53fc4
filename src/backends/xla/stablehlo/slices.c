// A slice is one node, but StableHLO has a different op for each kind of it.
#include "backends/xla/stablehlo/writer.h"

static int add_operands(const lz_node *node, lz_ssa *out_operands) {
  for (int i = 0; i < node->operand_count; i++) out_operands[i] = lz_ssa_of(node->operands[i]);
  return node->operand_count;
}

void lz_write_slice(lz_writer *writer, const lz_node *node) {
  const lz_bounds *bounds = lz_node_attrs(node);
  lz_ssa operands[1 + LZ_MAX_RANK], result = lz_ssa_of(node->results);
  int count = add_operands(node, operands), rank = lz_rank(node->results);
  lz_hlo_op op = {count > 1 ? "stablehlo.dynamic_slice" : "stablehlo.slice", operands, count, &result, 1};
  lz_write_begin(writer, &op);
  if (count > 1) {
    lz_write_array(writer, " {slice_sizes", result.type.shape.dims, rank);
  } else {
    int64_t starts[LZ_MAX_RANK], limits[LZ_MAX_RANK], steps[LZ_MAX_RANK];
    for (int i = 0; i < rank; i++) {
      starts[i] = bounds[i].start;
      limits[i] = lz_bounds_end(bounds[i]);
      steps[i] = bounds[i].step;
    }
    lz_write_array(writer, " {start_indices", starts, rank);
    lz_write_array(writer, ", limit_indices", limits, rank);
    lz_write_array(writer, ", strides", steps, rank);
  }
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}

static void write_update_slice(lz_writer *writer, const lz_node *node, lz_ssa result, lz_ssa x,
                               lz_ssa update) {
  const lz_bounds *bounds = lz_node_attrs(node);
  int rank = lz_rank(node->results);
  lz_ssa operands[2 + LZ_MAX_RANK];
  for (int i = add_operands(node, operands); i < 2 + rank; i++) {
    operands[i] = lz_write_scalar(writer, LZ_I64, lz_scalar_int(bounds[i - 2].start));
  }
  operands[0] = x;
  operands[1] = update;
  lz_write_op(writer, &(lz_hlo_op){"stablehlo.dynamic_update_slice", operands, 2 + rank, LZ_SSAS(result)});
}

// `inside` in the node's slice, and zeros around it.
static lz_ssa write_surrounded(lz_writer *writer, const lz_node *node, lz_ssa inside) {
  const lz_bounds *bounds = lz_node_attrs(node);
  lz_shape shape = lz_shape_of(node->results);
  lz_ssa result = lz_ssa_new(writer, inside.type.dtype, shape),
         zero = lz_write_scalar(writer, inside.type.dtype, lz_scalar_int(0));
  lz_padding padding[LZ_MAX_RANK];
  for (int i = 0; i < shape.rank; i++)
    padding[i] = (lz_padding){bounds[i].start, shape.dims[i] - lz_bounds_end(bounds[i]), bounds[i].step - 1};
  lz_write_pad(writer, result, inside, zero, padding);
  return result;
}

void lz_write_slice_update(lz_writer *writer, const lz_node *node) {
  const lz_bounds *bounds = lz_node_attrs(node);
  lz_ssa x = lz_ssa_of(node->operands[0]), update = lz_ssa_of(node->operands[1]),
         result = lz_ssa_of(node->results);
  bool has_step = false;
  for (int i = 0; i < x.type.shape.rank; i++) has_step |= bounds[i].step > 1;
  if (!has_step) {
    write_update_slice(writer, node, result, x, update);
    return;
  }
  // StableHLO's update has no steps, so this one is spread out to the full shape and chosen by a mask.
  lz_ssa spread = write_surrounded(writer, node, update),
         yes = lz_write_spread(writer, lz_write_scalar(writer, LZ_BOOL, lz_scalar_int(1)), update.type.shape),
         mask = write_surrounded(writer, node, yes);
  lz_write_op(writer, &(lz_hlo_op){"stablehlo.select", LZ_SSAS(mask, spread, x), LZ_SSAS(result)});
}
