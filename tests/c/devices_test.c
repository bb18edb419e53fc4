// Two devices, through the public API: a collective, and then SPMD.
#include "api/runtime.h"
#include "device.h"

static const float kValues[] = {1, 2, 3, 4, 5};

static void test_a_collective_leaves_a_result_on_each_device(void) {
  lz_output first = upload_vector(kValues, 2), second = first;
  CHECK_OK(lz_storage_create(1, second.bytes, &second.storage));
  lz_tensor tensors[] = {lz_output_tensor(&second), lz_output_tensor(&first)};
  CHECK_OK(lz_tensor_upload(&tensors[0], kValues + 2, second.strides));
  call_in_place("mul", tensor_arg(&first), number_arg(10));

  lz_outputs outputs = {0};
  lz_collective sum = {LZ_COLLECTIVE_ALL_REDUCE, "sum"};
  CHECK_OK(lz_collective_run(&sum, tensors, 2, &outputs));
  CHECK(outputs.count == 2);
  for (int i = 0; i < 2; i++) {
    CHECK(outputs.items[i].storage->recording->device == 1 - i);
    CHECK(read_element(&outputs.items[i], 0) == 13 && read_element(&outputs.items[i], 1) == 24);
    lz_storage_release(outputs.items[i].storage);
  }
  CHECK_FAILS(lz_collective_run(&(lz_collective){LZ_COLLECTIVE_BROADCAST}, tensors, 2, &outputs),
              LZ_INVALID_ARGUMENT, "broadcast: needs one root");
  CHECK(outputs.count == 0);
  lz_outputs_release(&outputs);
  lz_storage_release(first.storage);
  lz_storage_release(second.storage);
}

static const float *shard_of(const lz_output *vector, int device) {
  const lz_array *array = vector->storage->base.array;
  return array->backend->buffers->host_data(array->backend, array->shards[device]);
}

static void test_each_device_updates_its_own_shard_in_place(void) {
  lz_output x = upload_vector(kValues, 5), whole = upload_vector(kValues, 5);
  lz_tensor tensor = lz_output_tensor(&x);
  lz_sharding reversed = {1, 2, {2}, {1, 0}}, found;
  CHECK_FAILS(lz_tensor_shard(&tensor, &reversed), LZ_INVALID_ARGUMENT, "SPMD");
  CHECK_OK(lz_runtime_use_spmd());
  CHECK_OK(lz_tensor_shard(&tensor, &reversed));

  const float *tail = shard_of(&x, 0), *head = shard_of(&x, 1);
  int64_t compiles = metric_count("UncachedCompile");
  for (int step = 0; step < 3; step++) {
    call_in_place("add", tensor_arg(&x), tensor_arg(&whole));
    CHECK_OK(lz_device_end_step(0));
  }
  CHECK(read_element(&x, 4) == 20 && metric_count("UncachedCompile") == compiles + 1);
  CHECK(shard_of(&x, 0) == tail && shard_of(&x, 1) == head);
  CHECK(head[0] == 4 && head[2] == 12 && tail[0] == 16 && tail[1] == 20);
  CHECK_OK(lz_tensor_sharding(&tensor, &found));
  CHECK(found.parts[0] == 2 && found.tile_of[0] == 1 && found.tile_of[1] == 0);
  lz_storage_release(x.storage);
  lz_storage_release(whole.storage);
}

int main(void) {
  configure_runtime();
  for (lz_cpu_backend backend = LZ_CPU_XLA + 1; backend-- > 0;) {
    CHECK_OK(lz_runtime_set_cpu_backend(backend));
    test_a_collective_leaves_a_result_on_each_device();
  }
  test_each_device_updates_its_own_shard_in_place();
  return 0;
}
