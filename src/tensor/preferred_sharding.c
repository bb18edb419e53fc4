#include "tensor/preferred_sharding.h"

#include "tensor/cluster.h"
#include "tensor/transfer.h"

lz_preferred_sharding lz_sharding_in_memory(lz_shape shape, lz_shape order, const lz_sharding *sharding) {
  lz_preferred_sharding preferred = {shape, lz_sharding_transpose(sharding, order)};
  for (int i = 0; i < shape.rank; i++) preferred.shape.dims[i] = shape.dims[order.dims[i]];
  return preferred;
}

// The reverse, if the shapes agree.
static bool from_memory(const lz_preferred_sharding *preferred, lz_shape shape, lz_shape order,
                        const lz_sharding **out_sharding) {
  lz_preferred_sharding wanted = lz_sharding_in_memory(shape, order, NULL);
  if (!preferred || !lz_shape_equal(&preferred->shape, &wanted.shape)) return false;
  *out_sharding = lz_sharding_transpose(preferred->sharding, lz_permutation_inverse(order));
  return true;
}

static bool has_array(const lz_storage *storage) {
  return storage->base.kind == LZ_REGION_ARRAY && !storage->base.crop;
}

static lz_preferred_sharding preferred_of_array(const lz_region *base) {
  return lz_sharding_in_memory(base->array->type.shape, lz_region_order(base), base->array->sharding);
}

static void set_preferred(lz_storage *storage, lz_preferred_sharding preferred) {
  if (!storage->preferred) storage->preferred = lz_alloc(sizeof(lz_preferred_sharding));
  *storage->preferred = preferred;
}

void lz_storage_keep_sharding(lz_storage *storage) {
  if (has_array(storage) && !(storage->preferred && storage->preferred->is_asked_for))
    set_preferred(storage, preferred_of_array(&storage->base));
}

bool lz_storage_preferred_sharding(const lz_storage *storage, const lz_sharding **out_sharding) {
  const lz_region *base = &storage->base;
  return !base->crop &&
         from_memory(storage->preferred, lz_region_shape(base), lz_region_order(base), out_sharding);
}

static bool is_whole(const lz_tensor *tensor) {
  return lz_tensor_is_dense(tensor) && lz_span_contains(lz_tensor_span(tensor), tensor->storage->base.span);
}

// An upload is split on the host, so that the first step is the same program as the later ones.
static bool split_at_once(lz_storage *storage) {
  lz_region *base = &storage->base;
  if (storage->patches.count) return false;
  if (base->kind == LZ_REGION_UNWRITTEN) return true;
  const lz_sharding *sharding = NULL;
  if (!has_array(storage) || !lz_storage_preferred_sharding(storage, &sharding)) return false;
  if (base->array->sharding == sharding) return true;
  if (!base->array->is_uploaded || lz_array_is_spread(base->array)) return false;
  lz_array *array = NULL;
  lz_status status = lz_upload_again(storage->recording, base->array, sharding, &array);
  if (status) {
    lz_graph_fail_with(&storage->recording->graph, status);
  } else {
    lz_region_clear(base);
    lz_region_settle(base, array);
    lz_array_release(array);
  }
  return true;
}

bool lz_tensor_prefer_sharding(const lz_tensor *tensor, const lz_sharding *sharding) {
  if (!is_whole(tensor)) return false;
  set_preferred(tensor->storage,
                lz_sharding_in_memory(lz_tensor_shape(tensor), lz_tensor_order(tensor), sharding));
  tensor->storage->preferred->is_asked_for = true;
  return true;
}

void lz_tensor_split(const lz_tensor *tensor, const lz_sharding *sharding) {
  if (lz_tensor_prefer_sharding(tensor, sharding) && split_at_once(tensor->storage)) return;
  lz_tensor raw = *tensor;
  raw.conjugated = raw.negated = false;
  lz_tensor_write(&raw, lz_shard(lz_tensor_read(&raw), sharding));
}

lz_tensor lz_tensor_stage_split(const lz_tensor *tensor, const lz_sharding *sharding, int64_t *out_strides) {
  const lz_shape shape = lz_tensor_shape(tensor);
  lz_contiguous_strides(&shape, out_strides);
  lz_tensor raw = *tensor;
  raw.conjugated = raw.negated = false;
  const lz_tensor copy = {lz_tensor_stage(&raw), raw.dtype, raw.rank, raw.sizes, out_strides};
  lz_tensor_split(&copy, sharding);
  return copy;
}

bool lz_tensor_find_sharding(const lz_tensor *tensor, const lz_sharding **out_sharding) {
  const lz_storage *storage = tensor->storage;
  lz_shape shape = lz_tensor_shape(tensor), order = lz_tensor_order(tensor);
  *out_sharding = NULL;
  if (!storage->recording->is_partitioned || lz_shape_count(shape) == 0) return true;
  if (!is_whole(tensor) || storage->patches.count) return false;
  if (storage->base.kind < LZ_REGION_PENDING) {
    from_memory(storage->preferred, shape, order, out_sharding);
    return true;
  }
  if (!has_array(storage)) return false;
  lz_preferred_sharding held = preferred_of_array(&storage->base);
  return from_memory(&held, shape, order, out_sharding);
}

lz_value lz_tensor_copy_sharding(const lz_tensor *tensor, lz_value value) {
  lz_storage *storage = tensor->storage;
  if (!storage->recording->is_partitioned || !is_whole(tensor) || lz_count(value) <= 1) return value;
  lz_storage_keep_sharding(storage);
  lz_shape shape = lz_tensor_shape(tensor);
  const lz_sharding *sharding = NULL;
  if (!lz_shape_equal(&shape, &value->type->shape) ||
      !from_memory(storage->preferred, shape, lz_tensor_order(tensor), &sharding)) {
    return value;
  }
  return value->node->prim == LZ_INPUT && value->node->sharding == sharding ? value
                                                                            : lz_shard(value, sharding);
}

const lz_sharding *lz_tensor_upload_sharding(const lz_tensor *tensor) {
  lz_storage *storage = tensor->storage;
  if (!storage->recording->is_partitioned || !is_whole(tensor)) return NULL;
  lz_storage_keep_sharding(storage);
  lz_preferred_sharding uploaded =
      lz_sharding_in_memory(lz_tensor_shape(tensor), lz_tensor_order(tensor), NULL);
  return storage->preferred && lz_shape_equal(&storage->preferred->shape, &uploaded.shape)
             ? storage->preferred->sharding
             : NULL;
}
