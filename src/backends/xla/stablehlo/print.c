#include "backends/xla/stablehlo/print.h"

#include <inttypes.h>
#include <stdlib.h>

#include "backends/xla/stablehlo/writer.h"
#include "backends/xla/varying.h"

typedef LZ_LIST(lz_ssa) ssa_list;

static const char *show_bool(int64_t value) { return value ? "true" : "false"; }

// Accelerators multiply float32 in fewer bits unless told not to. The CPU never does.
static void write_precision(lz_writer *writer, lz_precision precision) {
  static const char *const kNames[] = {
      [LZ_PRECISION_HIGHEST] = "HIGHEST", [LZ_PRECISION_HIGH] = "HIGH", [LZ_PRECISION_MEDIUM] = "DEFAULT"};

  LZ_WRITE(writer, ", precision_config = [#stablehlo<precision %s>, #stablehlo<precision %s>]",
           kNames[precision], kNames[precision]);
}

// A GPU multiplies 16-bit floats exactly in any case, and XLA keeps its fastest kernels for the default.
static lz_precision full_precision(const lz_writer *writer, const lz_node *node) {
  lz_dtype dtype = lz_dtype_of(node->results);
  // A TPU's default rounds to bfloat16.
  if (writer->target == LZ_TARGET_TPU && dtype == LZ_BF16) return LZ_PRECISION_MEDIUM;
  bool is_narrow = dtype == LZ_F16 || dtype == LZ_BF16;
  return writer->target == LZ_TARGET_CUDA && is_narrow ? LZ_PRECISION_MEDIUM : LZ_PRECISION_HIGHEST;
}

static void write_matmul_attrs(lz_writer *writer, const lz_node *node) {
  int batch_rank = lz_rank(node->results) - 2;
  lz_shape batch = lz_axes_list(lz_axes_range(0, batch_rank));
  LZ_WRITE(
      writer,
      "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = %s, rhs_batching_dimensions = %s, "
      "lhs_contracting_dimensions = [%d], rhs_contracting_dimensions = [%d]>",
      LZ_SHOW(batch), LZ_SHOW(batch), batch_rank + 1, batch_rank);
  write_precision(
      writer, lz_dtype_of(node->results) == LZ_F32 ? writer->numerics.matmuls : full_precision(writer, node));
}

static void write_conv_attrs(lz_writer *writer, const lz_node *node) {
  const lz_general_conv_attrs *attrs = lz_node_attrs(node);
  int spatial_rank = lz_rank(node->results) - 2;
  const char *spatial = spatial_rank == 1 ? "0" : spatial_rank == 2 ? "0, 1" : "0, 1, 2";
  LZ_WRITE(writer, "dimension_numbers = #stablehlo.conv<[b, f, %s]x[o, i, %s]->[b, f, %s]>, ", spatial,
           spatial, spatial);
  LZ_WRITE(writer, "feature_group_count = %" PRId64 " : i64, batch_group_count = %" PRId64 " : i64, ",
           attrs->feature_groups, attrs->batch_groups);
  lz_write_slides(writer, attrs->slides, spatial_rank, "rhs_dilation");
  lz_write_array(writer, ", lhs_dilation", attrs->input_dilation, spatial_rank);
  if (writer->target == LZ_TARGET_TPU && lz_dtype_of(node->results) == LZ_F32) {
    write_precision(writer, writer->numerics.matmuls);  // The same unit computes both.
    return;
  }
  bool may_use_tf32 = writer->target == LZ_TARGET_CUDA && lz_dtype_of(node->results) == LZ_F32;
  write_precision(writer, may_use_tf32 ? writer->numerics.convolutions : full_precision(writer, node));
}

static void write_fft_attrs(lz_writer *writer, const lz_node *node) {
  static const char *const kKinds[] = {[LZ_FFT_FORWARD] = "FFT",
                                       [LZ_FFT_INVERSE] = "IFFT",
                                       [LZ_FFT_FROM_REAL] = "RFFT",
                                       [LZ_FFT_TO_REAL] = "IRFFT"};
  const lz_fft_attrs *attrs = lz_node_attrs(node);
  lz_shape signal = lz_shape_of(attrs->kind == LZ_FFT_TO_REAL ? node->results : node->operands[0]);
  LZ_WRITE(writer, "fft_type = #stablehlo<fft_type %s>", kKinds[attrs->kind]);
  lz_write_array(writer, ", fft_length", signal.dims + signal.rank - attrs->rank, (int)attrs->rank);
}

static void write_solve_attrs(lz_writer *writer, const lz_node *node) {
  const lz_solve_attrs *attrs = lz_node_attrs(node);
  LZ_WRITE(writer,
           "left_side = %s, lower = %s, unit_diagonal = %s, transpose_a = #stablehlo<transpose NO_TRANSPOSE>",
           show_bool(attrs->left), show_bool(attrs->lower), show_bool(attrs->unit_diagonal));
}

static void write_row_major_attrs(lz_writer *writer, const lz_node *node) {
  lz_shape minor_to_major = {lz_rank(node->results)};
  for (int i = 0; i < minor_to_major.rank; i++) minor_to_major.dims[i] = minor_to_major.rank - 1 - i;
  LZ_WRITE(writer, "call_target_name = \"LayoutConstraint\"");
  for (int i = 0; i < 2; i++) {
    LZ_WRITE(writer, ", %s_layouts = [dense<%s> : tensor<%dxindex>]", i ? "result" : "operand",
             LZ_SHOW(minor_to_major), minor_to_major.rank);
  }
}

static void write_attrs(lz_writer *writer, const lz_node *node) {
  switch (node->prim) {
    case LZ_TRANSPOSE: lz_write_array(writer, "permutation", node->attrs, node->attr_count); break;
    case LZ_REVERSE: {
      lz_shape axes = lz_axes_list((lz_axes)node->attrs[0]);
      lz_write_array(writer, "dimensions", axes.dims, axes.rank);
      break;
    }
    case LZ_CONCAT: LZ_WRITE(writer, "dimension = %" PRId64 " : i64", node->attrs[0]); break;
    case LZ_MATMUL: write_matmul_attrs(writer, node); break;
    case LZ_GENERAL_CONV: write_conv_attrs(writer, node); break;
    case LZ_RANDOM_BITS: LZ_WRITE(writer, "rng_algorithm = #stablehlo<rng_algorithm PHILOX>"); break;
    case LZ_FFT: write_fft_attrs(writer, node); break;
    case LZ_CHOLESKY: LZ_WRITE(writer, "lower = true"); break;
    case LZ_TRIANGULAR_SOLVE: write_solve_attrs(writer, node); break;
    case LZ_ROW_MAJOR: write_row_major_attrs(writer, node); break;
    default: break;
  }
}

static void write_plain_op(lz_writer *writer, const lz_node *node, const ssa_list *operands) {
  ssa_list results = {0};
  // StableHLO also returns the generator's next state, which a counter-based stream has no use for.
  if (node->prim == LZ_RANDOM_BITS)
    LZ_PUSH(results, lz_ssa_new(writer, LZ_U64, lz_shape_of(node->operands[0])));
  for (int i = 0; i < node->result_count; i++) LZ_PUSH(results, lz_ssa_of(node->results + i));
  lz_hlo_op op = {lz_prims[node->prim].hlo_name, operands->items, operands->count, results.items,
                  results.count};
  lz_write_begin(writer, &op);
  if (!lz_node_has(node, LZ_PRIM_ELEMENTWISE)) {
    LZ_WRITE(writer, " {");
    write_attrs(writer, node);
    LZ_WRITE(writer, "}");
  }
  lz_write_end(writer, &op);
  free(results.items);
}

static void write_node(lz_writer *writer, const lz_node *node, ssa_list *operands) {
  lz_ssa result = lz_ssa_of(node->results);
  LZ_RESERVE(*operands, node->operand_count + 2);
  lz_ssa *in = operands->items;
  LZ_INVARIANT(in);
  for (operands->count = 0; operands->count < node->operand_count; operands->count++) {
    lz_ssa operand = lz_ssa_of(node->operands[operands->count]);
    bool spreads = lz_node_has(node, LZ_PRIM_ELEMENTWISE);
    in[operands->count] = spreads ? lz_write_spread(writer, operand, result.type.shape) : operand;
  }
  switch (node->prim) {
    case LZ_INPUT:
    case LZ_SCALAR: break;
    case LZ_CONSTANT: lz_write_constant(writer, result, *(const lz_bits *)lz_node_attrs(node)); break;
    case LZ_IOTA: lz_write_iota(writer, result, (int)node->attrs[0]); break;
    case LZ_COMPARE:
      lz_write_compare(writer, result, (lz_comparison)node->attrs[0], false, in[0], in[1]);
      break;
    case LZ_BROADCAST: lz_write_broadcast(writer, result, in[0], node->attrs); break;
    case LZ_PAD: lz_write_pad(writer, result, in[0], in[1], lz_node_attrs(node)); break;
    case LZ_SHARD: lz_write_constraint(writer, result, in[0], node->sharding, (lz_axes)node->attrs[0]); break;
    case LZ_SLICE: lz_write_slice(writer, node); break;
    case LZ_SLICE_UPDATE: lz_write_slice_update(writer, node); break;
    case LZ_GATHER: lz_write_gather(writer, node); break;
    case LZ_SCATTER: lz_write_scatter(writer, node); break;
    case LZ_REDUCE: lz_write_reduce(writer, node); break;
    case LZ_SUM_HALVES: lz_write_sum_halves(writer, node); break;
    case LZ_ARG_REDUCE: lz_write_arg_reduce(writer, node); break;
    case LZ_REDUCE_WINDOW: lz_write_reduce_window(writer, node); break;
    case LZ_SORT: lz_write_sort(writer, node); break;
    case LZ_ALL_REDUCE:
    case LZ_REDUCE_SCATTER:
    case LZ_ALL_GATHER:
    case LZ_ALL_TO_ALL:
    case LZ_EXCHANGE_PAIRS: lz_write_collective(writer, node); break;
    case LZ_CUDNN_ATTENTION: lz_write_cudnn_attention(writer, node); break;
    default: write_plain_op(writer, node, operands);
  }
}

// Of a parameter or a result.
static void write_boundary_attrs(lz_writer *writer, int aliased_output, bool has_sharding,
                                 const lz_sharding *sharding, int rank) {
  if (aliased_output < 0 && !has_sharding) return;
  LZ_WRITE(writer, " {");
  if (aliased_output >= 0)
    LZ_WRITE(writer, "tf.aliasing_output = %d : i32%s", aliased_output, has_sharding ? ", " : "");
  if (has_sharding) {
    LZ_WRITE(writer, "sdy.sharding = ");
    lz_write_sharding(writer, sharding, rank, 0);
  }
  LZ_WRITE(writer, "}");
}

static void write_signature(lz_writer *writer, const lz_program *program, const lz_ssa *arguments,
                            const lz_ssa *results) {
  // For each parameter, 1 + the output that takes its buffer.
  int *aliased_outputs = lz_alloc((size_t)program->parameters.count * sizeof(int));
  for (int i = 0; i < program->outputs.count; i++) {
    if (program->outputs.items[i].donor >= 0) aliased_outputs[program->outputs.items[i].donor] = i + 1;
  }
  LZ_WRITE(writer, "func.func @main(");
  for (int i = 0; i < program->parameters.count; i++) {
    LZ_WRITE(writer, "%s\n    ", i ? "," : "");
    lz_write_argument(writer, &arguments[i]);
    write_boundary_attrs(writer, aliased_outputs[i] - 1, program->assignment.is_partitioned,
                         program->parameters.items[i]->node->sharding, arguments[i].type.shape.rank);
  }
  LZ_WRITE(writer, ") -> (");
  for (int i = 0; i < program->outputs.count; i++) {
    if (i) LZ_WRITE(writer, ", ");
    const lz_program_output *output = &program->outputs.items[i];
    lz_write_type(writer, &results[i].type);
    write_boundary_attrs(writer, -1, output->is_pinned, output->sharding, lz_rank(output->value));
  }
  LZ_WRITE(writer, ") {\n");
  free(aliased_outputs);
}

lz_status lz_program_print(const lz_program *program, lz_target target, char **out_text) {
  const lz_graph *graph = &program->graph;
  lz_writer writer = {
      .target = target, .numerics = program->numerics, .next_id = graph->value_count, .indent = 2};
  writer.varies = lz_find_varying(graph);
  ssa_list values = {0};
  if (program->assignment.is_partitioned) {
    writer.meshes = lz_meshes_of(program);
    lz_write_meshes(&writer);
  }
  const int parameter_count = program->parameters.count, output_count = program->outputs.count;
  lz_ssa *arguments = lz_alloc((size_t)(parameter_count + output_count) * sizeof(lz_ssa)),
         *results = arguments + parameter_count;
  for (int i = 0; i < parameter_count; i++) {
    lz_value parameter = program->parameters.items[i];
    arguments[i] = lz_ssa_at_boundary(&writer, parameter, parameter->node->sharding);
  }
  for (int i = 0; i < output_count; i++)
    results[i] =
        lz_ssa_at_boundary(&writer, program->outputs.items[i].value, program->outputs.items[i].sharding);
  write_signature(&writer, program, arguments, results);
  for (int i = 0; i < parameter_count; i++)
    lz_write_entry(&writer, program->parameters.items[i], arguments[i]);
  for (int i = 0; i < graph->nodes.count; i++) {
    // Processes compare their texts, and each may have the script at another path.
    writer.line = program->assignment.spans_processes ? NULL : graph->nodes.items[i]->line;
    write_node(&writer, graph->nodes.items[i], &values);
  }
  writer.line = NULL;
  for (int i = 0; i < output_count; i++) lz_write_exit(&writer, &program->outputs.items[i], results[i]);
  lz_write_op(&writer, &(lz_hlo_op){"func.return", results, output_count});
  LZ_WRITE(&writer, "}\n");
  free(arguments);
  free(values.items);
  free(writer.varies);
  free(writer.meshes.items);
  *out_text = writer.text.items;
  return NULL;
}
