#include "tensor/cluster.h"

#include "base/hash.h"

static bool has_every_tile(const lz_cluster *cluster, const lz_sharding *sharding, int process) {
  bool is_held[LZ_MAX_DEVICES] = {0};
  int64_t held = 0;
  for (int number = 0; number < cluster->count; number++) {
    if (cluster->process_of[number] != process) continue;
    held += !is_held[sharding->tile_of[number]];
    is_held[sharding->tile_of[number]] = true;
  }
  return held == lz_sharding_tile_count(sharding);
}

bool lz_array_is_spread(const lz_array *array) {
  const lz_cluster *cluster = array->sharding ? array->backend->cluster : NULL;
  for (int process = 0; cluster && process < cluster->process_count; process++) {
    if (!has_every_tile(cluster, array->sharding, process)) return true;
  }
  return false;
}

// The first holder of a tile cancels the others.
static int64_t weight_of(const lz_array *array, int device) {
  const lz_sharding *sharding = array->sharding;
  const int count = array->backend->cluster->count, own = lz_backend_global_number(array->backend, device);
  for (int number = 0; number < own; number++) {
    if (!sharding || sharding->tile_of[number] == sharding->tile_of[own]) return 1;
  }
  return 1 - count / (sharding ? lz_sharding_tile_count(sharding) : 1);
}

void lz_array_weigh_upload(lz_array *array, int device, const void *data, int64_t bytes) {
  if (!array->backend->cluster) return;
  int64_t weight = weight_of(array, device);
  for (int other = 1; !array->sharding && other < array->shard_count; other++)
    weight += weight_of(array, other);
  if (weight == 0) return;
  // With the tile, or the differences in two tiles could cancel.
  lz_hash128 hash = {0};
  if (array->sharding)
    lz_hash128_add(&hash,
                   (uint64_t)array->sharding->tile_of[lz_backend_global_number(array->backend, device)]);
  lz_hash128_add_bytes(&hash, data, (size_t)bytes);
  array->imbalance += (uint64_t)weight * hash.high;
}
