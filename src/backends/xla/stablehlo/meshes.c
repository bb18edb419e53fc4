#include "backends/xla/stablehlo/meshes.h"

#include <stdlib.h>
#include <string.h>

typedef struct lz_mesh_axis axis;

int lz_mesh_position(const lz_mesh *mesh, int device) {
  int position = 0;
  for (int i = 0; i < mesh->axis_count; i++)
    position = position * mesh->axes[i].size + mesh->axes[i].place_of[device];
  return position;
}

static int cell_count(const lz_mesh *mesh) {
  int count = 1;
  for (int i = 0; i < mesh->axis_count; i++) count *= mesh->axes[i].size;
  return count;
}

static bool is_prime_factor(int64_t factor, int64_t number) {
  int64_t divisor = 2;
  while (divisor < factor && factor % divisor) divisor++;
  return divisor == factor && number % factor == 0;
}

// Only if each cell of the grid then has equally many devices.
static bool add_axis(lz_mesh *mesh, const axis *added) {
  const int cells = cell_count(mesh) * added->size;
  if (mesh->device_count % cells) return false;
  int counts[LZ_MAX_DEVICES] = {0};
  for (int device = 0; device < mesh->device_count; device++) {
    const int cell = lz_mesh_position(mesh, device) * added->size + added->place_of[device];
    if (++counts[cell] > mesh->device_count / cells) return false;
  }
  mesh->axes[mesh->axis_count++] = *added;
  return true;
}

// The digit of each device's tile that counts in steps of `unit`.
static axis digit_of(const lz_sharding *sharding, int64_t unit, int size) {
  LZ_INVARIANT(unit > 0);
  axis digit = {size};
  for (int device = 0; device < sharding->device_count; device++)
    digit.place_of[device] = (uint8_t)(sharding->tile_of[device] / unit % size);
  return digit;
}

// The outermost axis of a dimension that has `parts` left, in a grid that has `tiles` left. -1 if none fits.
static int find_axis(lz_mesh *mesh, const lz_sharding *sharding, int64_t parts, int64_t tiles) {
  for (int i = 0; i < mesh->axis_count; i++) {
    const int size = mesh->axes[i].size;
    if (parts % size) continue;
    const axis digit = digit_of(sharding, tiles / size, size);
    if (memcmp(digit.place_of, mesh->axes[i].place_of, (size_t)mesh->device_count) == 0) return i;
  }
  for (int size = 2; size <= parts; size++) {
    if (!is_prime_factor(size, parts)) continue;
    const axis digit = digit_of(sharding, tiles / size, size);
    if (add_axis(mesh, &digit)) return mesh->axis_count - 1;
  }
  return -1;
}

// Adds the axes that the mesh lacks. If that is not enough, it is left as it was.
static bool describe(lz_mesh *mesh, const lz_sharding *sharding, lz_mesh_split *out_split) {
  const int axis_count = mesh->axis_count;
  int64_t tiles = lz_sharding_tile_count(sharding);
  out_split->count = 0;
  for (int dim = 0; dim < sharding->rank; dim++) {
    for (int64_t parts = sharding->parts[dim]; parts > 1; out_split->count++) {
      const int found = find_axis(mesh, sharding, parts, tiles);
      if (found < 0) {
        mesh->axis_count = axis_count;
        return false;
      }
      out_split->axes[out_split->count] = found;
      out_split->dims[out_split->count] = dim;
      parts /= mesh->axes[found].size;
      tiles /= mesh->axes[found].size;
    }
  }
  return true;
}

// Adds axes that tell apart the devices of one cell, which hold copies of everything.
static void complete(lz_mesh *mesh) {
  const int copies = mesh->device_count / cell_count(mesh);
  lz_sharding by_copy = {1, mesh->device_count, {copies}};
  int seen[LZ_MAX_DEVICES] = {0};
  for (int device = 0; device < mesh->device_count; device++)
    by_copy.tile_of[device] = seen[lz_mesh_position(mesh, device)]++;
  LZ_INVARIANT(describe(mesh, &by_copy, &(lz_mesh_split){0}));
}

static int first_to_move(const axis *along) {
  int device = 1;
  while (along->place_of[device] == along->place_of[0]) device++;
  return device;
}

// So that devices in their plain order need not be listed, which XLA's collectives handle best.
static int by_stride_descending(const void *a, const void *b) { return first_to_move(b) - first_to_move(a); }

typedef LZ_LIST(const lz_sharding *) sharding_list;

// Coarse ones first: 6 tiles alone do not say whether they are 2 by 3 or 3 by 2.
static void insert(sharding_list *list, const lz_sharding *sharding) {
  if (!sharding) return;
  for (int i = 0; i < list->count; i++) {
    if (list->items[i] == sharding) return;
  }
  int at = list->count;
  LZ_PUSH(*list, sharding);
  for (; at > 0 && lz_sharding_tile_count(list->items[at - 1]) > lz_sharding_tile_count(sharding); at--)
    list->items[at] = list->items[at - 1];
  list->items[at] = sharding;
}

lz_mesh_list lz_meshes_of(const lz_program *program) {
  sharding_list all = {0};
  for (int i = 0; i < program->graph.nodes.count; i++) insert(&all, program->graph.nodes.items[i]->sharding);
  for (int i = 0; i < program->outputs.count; i++) insert(&all, program->outputs.items[i].sharding);
  const lz_mesh bare = {program->assignment.count};
  lz_mesh_list meshes = {0};
  LZ_PUSH(meshes, bare);
  for (int i = 0; i < all.count; i++) {
    for (int at = 0; !describe(&meshes.items[at], all.items[i], &(lz_mesh_split){0}); at++) {
      if (at + 1 == meshes.count) LZ_PUSH(meshes, bare);
    }
  }
  for (lz_mesh *mesh = meshes.items; mesh < meshes.items + meshes.count; mesh++) {
    complete(mesh);
    qsort(mesh->axes, (size_t)mesh->axis_count, sizeof(axis), by_stride_descending);
  }
  free((void *)all.items);
  return meshes;
}

lz_mesh_split lz_meshes_find(const lz_mesh_list *meshes, const lz_sharding *sharding) {
  lz_mesh_split split = {0};
  // A complete mesh has no room for another axis, so none changes.
  while (!describe(&meshes->items[split.mesh], sharding, &split)) LZ_INVARIANT(++split.mesh < meshes->count);
  return split;
}
