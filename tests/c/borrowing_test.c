// Sharing a device's memory with another library. On the CPU plugin that is the host's.
#include <stdatomic.h>

#include "device.h"

static atomic_int returns;

static void count_return(void *context) {
  CHECK(context == &returns);
  returns++;
}

static void test_lent_memory_outlives_an_update(void) {
  lz_output x = upload_vector((float[]){1, 2, 3, 4}, 4);
  call_in_place("mul", tensor_arg(&x), number_arg(10));
  lz_tensor whole = lz_output_tensor(&x), odd = {x.storage, LZ_F32, 1, (int64_t[]){2}, (int64_t[]){2}, 1};
  const void *all = NULL, *some = NULL;
  lz_storage *owners[2] = {0};
  CHECK_OK(lz_tensor_lend(&whole, &all, &owners[0]));
  CHECK_OK(lz_tensor_lend(&odd, &some, &owners[1]));
  call_in_place("mul", tensor_arg(&x), number_arg(10));
  CHECK(read_element(&x, 3) == 400);
  CHECK(((const float *)all)[2] == 30 && ((const float *)some)[0] == 20 && ((const float *)some)[1] == 40);
  for (int i = 0; i < 2; i++) lz_storage_release(owners[i]);
  lz_storage_release(x.storage);
}

static void test_borrowed_memory_is_left_alone_and_returned_once(void) {
  static _Alignas(256) float memory[] = {5, 6, 7};
  lz_output x = upload_vector((float[]){0, 0, 0}, 3);
  lz_tensor tensor = lz_output_tensor(&x);
  CHECK_OK(lz_tensor_borrow(&tensor, memory, count_return, &returns));
  CHECK(read_element(&x, 1) == 6);
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK(returns == 0);
  CHECK(read_element(&x, 2) == 14 && memory[2] == 7);
  CHECK_OK(lz_device_wait(0));
  CHECK(returns == 1);

  lz_tensor gapped = {x.storage, LZ_F32, 1, (int64_t[]){2}, (int64_t[]){2}};
  CHECK_FAILS(lz_tensor_borrow(&gapped, memory, count_return, &returns), LZ_INVALID_ARGUMENT, "contiguous");
  CHECK(returns == 2);
  lz_storage_release(x.storage);
}

static void test_host_memory_is_shared_both_ways_with_no_copy(void) {
  static _Alignas(64) float memory[] = {5, 6, 7, 8};
  lz_output x = upload_vector((float[]){0, 0, 0, 0}, 4);
  lz_tensor whole = lz_output_tensor(&x), odd = {x.storage, LZ_F32, 1, (int64_t[]){2}, (int64_t[]){2}, 1};
  returns = 0;
  CHECK_FAILS(lz_tensor_borrow_from_host(&whole, memory + 1, count_return, &returns), LZ_UNIMPLEMENTED,
              "share");
  CHECK(returns == 1);
  CHECK_OK(lz_tensor_borrow_from_host(&whole, memory, count_return, &returns));
  const void *before = NULL, *after = NULL;
  lz_storage *owners[2] = {0};
  CHECK_OK(lz_tensor_lend_to_host(&odd, &before, &owners[0]));
  CHECK(before == memory + 1);
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK_OK(lz_tensor_lend_to_host(&odd, &after, &owners[1]));
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK(read_element(&x, 3) == 32 && ((const float *)after)[2] == 16 && returns == 1);
  for (int i = 0; i < 2; i++) lz_storage_release(owners[i]);
  lz_storage_release(x.storage);
  CHECK(returns == 2);
}

int main(void) {
  configure_runtime();
  test_lent_memory_outlives_an_update();
  test_borrowed_memory_is_left_alone_and_returned_once();
  test_host_memory_is_shared_both_ways_with_no_copy();
  return 0;
}
