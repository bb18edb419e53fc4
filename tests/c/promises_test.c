// Results that another thread makes, while recording goes on.
#include <pthread.h>

#include "device.h"

enum { kCount = 40000 };  // Enough for a block of its own.

static lz_promise *promise_of(const lz_output *source, lz_output *out_result) {
  static float zeros[kCount];
  *out_result = upload_vector(zeros, kCount);
  const lz_tensor from = lz_output_tensor(source), to = lz_output_tensor(out_result);
  lz_promise *promise = NULL;
  CHECK_OK(lz_promises_create(&from, &to, 1, &promise));
  return promise;
}

static lz_output pending_twos(void) {
  static float zeros[kCount];
  lz_output x = upload_vector(zeros, kCount);
  call_in_place("add", tensor_arg(&x), number_arg(2));
  return x;
}

static void *triple(void *promise) {
  for (bool is_computed = false; !is_computed;) CHECK_OK(lz_promise_poll(promise, &is_computed));
  const void *source = NULL;
  void *result = NULL;
  CHECK_OK(lz_promise_open(promise, /*may_overwrite=*/true, &source, &result));
  for (int i = 0; i < kCount; i++) ((float *)result)[i] = 3 * ((const float *)source)[i];
  CHECK_OK(lz_promise_keep(promise));
  return NULL;
}

static void test_steps_wait_for_a_result_and_the_source_is_left_alone(void) {
  lz_output x = pending_twos(), first, second;
  lz_promise *promises[2] = {promise_of(&x, &first)};
  call_in_place("add", tensor_arg(&first), number_arg(1));
  promises[1] = promise_of(&first, &second);
  lz_storage_release(first.storage);  // So its memory may be taken over.
  lz_output sum = call_binary("add", tensor_arg(&second), tensor_arg(&x));
  CHECK_OK(lz_device_end_step(0));
  pthread_t threads[2];
  for (int i = 1; i >= 0; i--) CHECK(pthread_create(&threads[i], NULL, triple, promises[i]) == 0);
  CHECK(read_element(&sum, kCount - 1) == 23 && read_element(&x, 0) == 2);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  lz_storage_release(x.storage);
  lz_storage_release(second.storage);
  lz_storage_release(sum.storage);
}

static void test_a_broken_promise_undoes_the_step_that_needs_it(void) {
  lz_output x = pending_twos(), result;
  lz_promise *promise = promise_of(&x, &result);
  call_in_place("add", tensor_arg(&x), tensor_arg(&result));
  CHECK_OK(lz_device_end_step(0));
  lz_promise_break(promise, "nobody came");
  CHECK_FAILS(lz_device_wait(0), LZ_BROKEN, "nobody came");
  CHECK(read_element(&x, 0) == 2 && lz_storage_is_poisoned(result.storage));

  lz_tensor from = lz_output_tensor(&x), other = from;
  other.dtype = LZ_I32;
  CHECK_FAILS(lz_promises_create(&from, &other, 1, &promise), LZ_INVALID_ARGUMENT, "of its dtype");
  lz_storage_release(x.storage);
  lz_storage_release(result.storage);
}

int main(void) {
  configure_runtime();
  for (int i = 0; i < 2; i++) {
    CHECK_OK(lz_runtime_set_cpu_backend(i ? LZ_CPU_XLA : LZ_CPU_EXECUTOR));
    test_steps_wait_for_a_result_and_the_source_is_left_alone();
    test_a_broken_promise_undoes_the_step_that_needs_it();
  }
  return 0;
}
