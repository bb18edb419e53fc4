// Meshes and shardings in the dialect of Shardy, XLA's partitioner.
#include "backends/xla/stablehlo/writer.h"

static void write_mesh(lz_writer *writer, int index, const lz_mesh *mesh) {
  LZ_WRITE(writer, "sdy.mesh @mesh%d = <[", index);
  for (int i = 0; i < mesh->axis_count; i++)
    LZ_WRITE(writer, "%s\"a%d\"=%d", i ? ", " : "", i, mesh->axes[i].size);
  LZ_WRITE(writer, "]");
  int64_t devices[LZ_MAX_DEVICES];
  bool is_in_order = true;
  for (int device = 0; device < mesh->device_count; device++) {
    devices[lz_mesh_position(mesh, device)] = device;
    is_in_order = is_in_order && lz_mesh_position(mesh, device) == device;
  }
  if (!is_in_order) {  // Shardy refuses a list that says nothing.
    LZ_WRITE(writer, ", device_ids=[");
    lz_text_add_ints(&writer->text, devices, mesh->device_count);
    LZ_WRITE(writer, "]");
  }
  LZ_WRITE(writer, ">\n");
}

void lz_write_meshes(lz_writer *writer) {
  // It stands for whichever mesh its neighbours have.
  LZ_WRITE(writer, "sdy.mesh @any = <[]>\n");
  for (int i = 0; i < writer->meshes.count; i++) write_mesh(writer, i, &writer->meshes.items[i]);
}

void lz_write_sharding(lz_writer *writer, const lz_sharding *sharding, int rank, lz_axes open) {
  lz_mesh_split split = {0};
  if (sharding) {
    split = lz_meshes_find(&writer->meshes, sharding);
    LZ_WRITE(writer, "#sdy.sharding<@mesh%d, [", split.mesh);
  } else {
    LZ_WRITE(writer, "#sdy.sharding<@any, [");
  }
  for (int dim = 0, next = 0; dim < rank; dim++) {
    LZ_WRITE(writer, "%s{%s", dim ? ", " : "", open & lz_axis(dim) ? "?" : "");
    for (int first = next; next < split.count && split.dims[next] == dim; next++)
      LZ_WRITE(writer, "%s\"a%d\"", next > first ? ", " : "", split.axes[next]);
    LZ_WRITE(writer, "}");
  }
  LZ_WRITE(writer, "]>");
}

void lz_write_constraint(lz_writer *writer, lz_ssa result, lz_ssa x, const lz_sharding *sharding,
                         lz_axes open) {
  lz_hlo_op op = {lz_prims[LZ_SHARD].hlo_name, &x, 1, &result, 1};
  lz_write_begin(writer, &op);
  LZ_WRITE(writer, " {sharding = ");
  lz_write_sharding(writer, sharding, result.type.shape.rank, open);
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
}

lz_ssa lz_ssa_at_boundary(lz_writer *writer, lz_value value, const lz_sharding *sharding) {
  if (!sharding) return lz_ssa_of(value);
  lz_shape shape = lz_sharding_tile(sharding, lz_shape_of(value), 0).padded;
  for (int i = 0; i < shape.rank; i++) shape.dims[i] *= sharding->parts[i];
  return lz_shape_equal(&shape, &value->type->shape) ? lz_ssa_of(value)
                                                     : lz_ssa_new(writer, lz_dtype_of(value), shape);
}

void lz_write_entry(lz_writer *writer, lz_value parameter, lz_ssa argument) {
  if (argument.id == parameter->id) return;
  const lz_shape shape = lz_shape_of(parameter);
  lz_ssa sliced = lz_ssa_new(writer, argument.type.dtype, shape);
  int64_t zeros[LZ_MAX_RANK] = {0}, ones[LZ_MAX_RANK];
  for (int i = 0; i < shape.rank; i++) ones[i] = 1;
  lz_hlo_op op = {"stablehlo.slice", &argument, 1, &sliced, 1};
  lz_write_begin(writer, &op);
  lz_write_array(writer, " {start_indices", zeros, shape.rank);
  lz_write_array(writer, ", limit_indices", shape.dims, shape.rank);
  lz_write_array(writer, ", strides", ones, shape.rank);
  LZ_WRITE(writer, "}");
  lz_write_end(writer, &op);
  lz_write_constraint(writer, lz_ssa_of(parameter), sliced, parameter->node->sharding, 0);
}

void lz_write_exit(lz_writer *writer, const lz_program_output *output, lz_ssa result) {
  if (result.id == output->value->id) return;
  const lz_shape shape = lz_shape_of(output->value);
  lz_ssa split = lz_ssa_new(writer, result.type.dtype, shape);
  lz_write_constraint(writer, split, lz_ssa_of(output->value), output->sharding, 0);
  lz_padding padding[LZ_MAX_RANK];
  for (int i = 0; i < shape.rank; i++)
    padding[i] = (lz_padding){.high = result.type.shape.dims[i] - shape.dims[i]};
  lz_ssa zero = lz_ssa_new(writer, result.type.dtype, LZ_SCALAR_SHAPE);
  lz_write_constant(writer, zero, (lz_bits){0});
  lz_write_pad(writer, result, split, zero, padding);
}
