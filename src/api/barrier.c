// lz_tensors_barrier of lazuli.h.
#include <stdlib.h>

#include "api/tensors.h"
#include "ir/build.h"

// A storage that is one pending value passes whole, whatever views of it are named.
static bool passes_whole(const lz_storage *storage) {
  return storage->base.kind == LZ_REGION_PENDING && !storage->patches.count;
}

static void add_barrier(lz_recording *recording, const lz_tensor *tensors, int count) {
  LZ_LIST(lz_tensor) passing = {0};
  LZ_LIST(lz_value) values = {0};
  const uint64_t mark = ++recording->last_mark;
  for (int i = 0; i < count; i++) {
    lz_tensor tensor = tensors[i];
    tensor.conjugated = tensor.negated = false;
    if (passes_whole(tensor.storage) || !lz_tensor_is_dense(&tensor) ||
        !lz_span_bytes(lz_tensor_span(&tensor)))
      continue;
    LZ_PUSH(passing, tensor);
    LZ_PUSH(values, lz_tensor_read(&tensor));
  }
  LZ_LIST(lz_storage *) storages = {0};
  for (int i = 0; i < count; i++) {
    lz_storage *storage = tensors[i].storage;
    if (storage->mark == mark || !passes_whole(storage)) continue;
    storage->mark = mark;
    LZ_PUSH(storages, storage);
    LZ_PUSH(values, storage->base.value);
  }
  lz_value results = values.count ? lz_barrier(values.items, values.count) : NULL;
  for (int i = 0; i < storages.count && !recording->graph.error; i++)
    storages.items[i]->base.value = results + passing.count + i;
  for (int i = 0; i < passing.count && !recording->graph.error; i++)
    lz_tensor_write(&passing.items[i], results + i);
  free(passing.items);
  free((void *)storages.items);
  free((void *)values.items);
}

lz_status lz_tensors_barrier(const lz_tensor *tensors, int count) {
  lz_device *device = NULL;
  if (count == 0) return NULL;
  LZ_TRY(lz_device_of(tensors->storage, &device));
  LZ_TRY(lz_device_begin_op(device, LZ_BARRIER));
  lz_recording *recording = &device->recording;
  lz_status status = lz_check_tensors(device, tensors, count);
  // A capture may be replayed on the executor.
  if (!status && !recording->is_capture && recording->backend->compile_is_slow) {
    add_barrier(recording, tensors, count);
    status = lz_graph_take_error(&recording->graph);
  }
  lz_device_end_op(device, "optimization_barrier", LZ_FORM_FUNCTIONAL);
  return status;
}
