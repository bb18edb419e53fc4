// lz_runtime_shard_uploads of lazuli.h. A batch is split by rows and a weight as FSDP splits it, and from
// those XLA derives the rest.
#include "api/tensors.h"
#include "tensor/preferred_sharding.h"

// Splitting less would save less than its collectives cost.
enum { kFewestElements = 1024 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static lz_shape chosen_mesh;
static atomic_bool is_on;

lz_status lz_runtime_shard_uploads(const int64_t *mesh, int rank) {
  bool is_valid = rank >= 0 && rank <= LZ_MAX_RANK;
  for (int64_t i = 0, count = 1; is_valid && i < rank; i++)
    is_valid = mesh[i] >= 1 && mesh[i] <= LZ_MAX_DEVICES && (count *= mesh[i]) <= LZ_MAX_DEVICES;
  if (!is_valid) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "a mesh has up to %d axes, and from 1 to %d devices",
                            LZ_MAX_RANK, LZ_MAX_DEVICES);
  }
  pthread_mutex_lock(&mutex);
  chosen_mesh = lz_shape_from(mesh, rank);
  pthread_mutex_unlock(&mutex);
  is_on = true;
  return NULL;
}

// Each axis takes the next dimension that it divides. One that finds none holds copies.
static lz_sharding choose_sharding(const lz_tensor *tensor, lz_shape mesh) {
  lz_sharding sharding = {.rank = tensor->rank, .device_count = (int)lz_shape_count(mesh)};
  for (int dim = 0; dim < tensor->rank; dim++) sharding.parts[dim] = 1;
  int64_t stride = sharding.device_count;
  for (int axis = 0, next = 0; axis < mesh.rank; axis++) {
    const int64_t size = mesh.dims[axis];
    stride /= size;
    int dim = next;
    while (dim < tensor->rank && tensor->sizes[dim] % size) dim++;
    if (size == 1 || dim == tensor->rank) continue;
    sharding.parts[dim] = size;
    next = dim + 1;
    for (int device = 0; device < sharding.device_count; device++)
      sharding.tile_of[device] = sharding.tile_of[device] * size + device / stride % size;
  }
  return sharding;
}

lz_status lz_auto_shard(const lz_tensor *tensor) {
  const lz_storage *storage = tensor->storage;
  if (!is_on || !storage->recording->is_partitioned || storage->preferred || storage->patches.count ||
      storage->base.kind != LZ_REGION_UNWRITTEN ||
      lz_shape_count(lz_tensor_shape(tensor)) < kFewestElements) {
    return NULL;
  }
  const int count = lz_backend_global_count(storage->recording->backend);
  pthread_mutex_lock(&mutex);
  const lz_shape mesh = chosen_mesh.rank ? chosen_mesh : lz_shape_from(&(int64_t){count}, 1);
  pthread_mutex_unlock(&mutex);
  if (lz_shape_count(mesh) != count) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "XLA_AUTO_SPMD_MESH is %s, but there are %d devices",
                            LZ_SHOW(mesh), count);
  }
  const lz_sharding sharding = choose_sharding(tensor, mesh);
  lz_tensor_prefer_sharding(tensor, lz_sharding_intern(&sharding));
  return NULL;
}
