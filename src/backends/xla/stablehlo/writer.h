// MLIR's syntax, and the small ops from which the printing of nodes is put together. Private to this folder.
#ifndef LZ_BACKENDS_XLA_STABLEHLO_WRITER_H_
#define LZ_BACKENDS_XLA_STABLEHLO_WRITER_H_

#include "backends/xla/stablehlo/meshes.h"
#include "base/precision.h"
#include "base/text.h"
#include "ir/graph.h"

typedef struct lz_writer {
  lz_text text;
  lz_target target;
  lz_numerics numerics;
  int next_id;  // For values that are no node's result.
  int indent;
  const char *line;  // The user's, of the node being written, or NULL.
  bool *varies;      // For each of the graph's values, whether it depends on a parameter.
  lz_mesh_list meshes;
} lz_writer;

// A value in the text.
typedef struct lz_ssa {
  int id;
  lz_type type;
} lz_ssa;

static inline lz_ssa lz_ssa_of(lz_value value) { return (lz_ssa){value->id, *value->type}; }
static inline lz_ssa lz_ssa_new(lz_writer *writer, lz_dtype dtype, lz_shape shape) {
  return (lz_ssa){writer->next_id++, lz_type_make(dtype, shape)};
}

typedef struct lz_hlo_op {
  const char *name;
  const lz_ssa *operands;
  int operand_count;
  const lz_ssa *results;
  int result_count;
} lz_hlo_op;

// An array and its count, for the initializer of an lz_hlo_op.
#define LZ_SSAS(...) (lz_ssa[]){__VA_ARGS__}, (int)(sizeof((lz_ssa[]){__VA_ARGS__}) / sizeof(lz_ssa))
#define LZ_WRITE(writer, ...) lz_text_add(&(writer)->text, __VA_ARGS__)

void lz_write_type(lz_writer *writer, const lz_type *type);
// "%v3: tensor<f32>"
void lz_write_argument(lz_writer *writer, const lz_ssa *argument);
// "name = array<i64: 1, 2>"
void lz_write_array(lz_writer *writer, const char *name, const int64_t *values, int count);

// Before the function of a partitioned program.
void lz_write_meshes(lz_writer *writer);
// "#sdy.sharding<...>". XLA may split the `open` dimensions, which only a NULL sharding has.
void lz_write_sharding(lz_writer *writer, const lz_sharding *sharding, int rank, lz_axes open);
// Shardy drops a split of a parameter or result that does not divide. So such a value crosses the function's
// boundary with its tiles' padding as part of its shape, which leaves each device's buffer as it is.
lz_ssa lz_ssa_at_boundary(lz_writer *writer, lz_value value, const lz_sharding *sharding);
// These remove and add that padding, if there is any.
void lz_write_entry(lz_writer *writer, lz_value parameter, lz_ssa argument);
void lz_write_exit(lz_writer *writer, const lz_program_output *output, lz_ssa result);

// An op's region and then its attributes go between these two.
void lz_write_begin(lz_writer *writer, const lz_hlo_op *op);
void lz_write_end(lz_writer *writer, const lz_hlo_op *op);
void lz_write_op(lz_writer *writer, const lz_hlo_op *op);
void lz_write_region_begin(lz_writer *writer, const lz_ssa *arguments, int count);
void lz_write_region_end(lz_writer *writer, const lz_ssa *returned, int count);

// Each of these defines `result`.
void lz_write_constant(lz_writer *writer, lz_ssa result, lz_bits bits);
void lz_write_iota(lz_writer *writer, lz_ssa result, int dim);
void lz_write_broadcast(lz_writer *writer, lz_ssa result, lz_ssa x, const int64_t *places);
void lz_write_compare(lz_writer *writer, lz_ssa result, lz_comparison comparison, bool total_order, lz_ssa a,
                      lz_ssa b);
void lz_write_pad(lz_writer *writer, lz_ssa result, lz_ssa x, lz_ssa fill, const lz_padding *padding);
void lz_write_constraint(lz_writer *writer, lz_ssa result, lz_ssa x, const lz_sharding *sharding,
                         lz_axes open);

// Each of these returns a new value.
lz_ssa lz_write_scalar(lz_writer *writer, lz_dtype dtype, lz_scalar value);
// `x` itself, unless it has rank 0 and `shape` does not.
lz_ssa lz_write_spread(lz_writer *writer, lz_ssa x, lz_shape shape);

// The region of an op that combines elements.
void lz_write_combiner(lz_writer *writer, int64_t combiner, lz_dtype dtype);

// The nodes whose op has a region, those that take windows, collectives, and cuDNN's.
void lz_write_reduce(lz_writer *writer, const lz_node *node);
void lz_write_sum_halves(lz_writer *writer, const lz_node *node);
void lz_write_arg_reduce(lz_writer *writer, const lz_node *node);
void lz_write_reduce_window(lz_writer *writer, const lz_node *node);
void lz_write_sort(lz_writer *writer, const lz_node *node);
void lz_write_scatter(lz_writer *writer, const lz_node *node);
void lz_write_gather(lz_writer *writer, const lz_node *node);
void lz_write_slice(lz_writer *writer, const lz_node *node);
void lz_write_slice_update(lz_writer *writer, const lz_node *node);
void lz_write_collective(lz_writer *writer, const lz_node *node);
void lz_write_cudnn_attention(lz_writer *writer, const lz_node *node);
// The attributes of slides: strides, dilations and padding, under the given names.
void lz_write_slides(lz_writer *writer, const lz_slide *slides, int count, const char *dilation_name);

#endif  // LZ_BACKENDS_XLA_STABLEHLO_WRITER_H_
