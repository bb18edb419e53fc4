// Shardy splits a dimension along named axes of a mesh, and propagates shardings only within one mesh. An
// lz_sharding has no mesh, so this finds as few as can describe all those of a program. Axes have prime
// sizes.
#ifndef LZ_BACKENDS_XLA_STABLEHLO_MESHES_H_
#define LZ_BACKENDS_XLA_STABLEHLO_MESHES_H_

#include "base/memory.h"
#include "ir/program.h"

enum { LZ_MAX_MESH_AXES = 8 };
_Static_assert(LZ_MAX_DEVICES < 2 << LZ_MAX_MESH_AXES, "a count of devices may have more prime factors");

typedef struct lz_mesh {
  int device_count, axis_count;
  struct lz_mesh_axis {
    int size;
    uint8_t place_of[LZ_MAX_DEVICES];
  } axes[LZ_MAX_MESH_AXES];  // The outermost first.
} lz_mesh;

typedef LZ_LIST(lz_mesh) lz_mesh_list;

// The axes along which a sharding splits, by dimension and then the outermost first.
typedef struct lz_mesh_split {
  int mesh, count;
  int axes[LZ_MAX_MESH_AXES], dims[LZ_MAX_MESH_AXES];
} lz_mesh_split;

// At least one, for a partitioned program. The caller frees the items.
lz_mesh_list lz_meshes_of(const lz_program *program);
// For one of the program's shardings other than NULL.
lz_mesh_split lz_meshes_find(const lz_mesh_list *meshes, const lz_sharding *sharding);
// Where a device comes in the mesh's row-major order.
int lz_mesh_position(const lz_mesh *mesh, int device);

#endif  // LZ_BACKENDS_XLA_STABLEHLO_MESHES_H_
