// Ending steps, through the public API: the cache, the caps, the callbacks, failures, threads and forks.
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/runtime.h"
#include "device.h"

static atomic_int line_requests;
static atomic_bool interrupts, gate_is_open;

static void user_line(char *out_text, size_t capacity) {
  // This would deadlock if the core held the device's lock.
  lz_storage *storage = NULL;
  CHECK_OK(lz_storage_create(0, 4, &storage));
  lz_storage_release(storage);
  snprintf(out_text, capacity, "script.py:%d", ++line_requests);
}

static bool interrupted(void) { return interrupts; }

static lz_device *first_device(void) {
  lz_device *device = NULL;
  CHECK_OK(lz_runtime_device(0, &device));
  return device;
}

// A pending vector that calls a kernel, which XLA has no form for.
static lz_output uncompilable(void) {
  lz_output vector = upload_vector((float[]){0, 0}, 2);
  lz_tensor tensor = lz_output_tensor(&vector);
  lz_device_lock(first_device());
  lz_value x = lz_tensor_read(&tensor);
  lz_tensor_write(
      &tensor, lz_graph_add(lz_graph_of(x),
                            &(lz_node_spec){LZ_KERNEL, &x, 1, LZ_ATTRS((int64_t){0}), LZ_DECLARE(*x->type)}));
  lz_device_unlock(first_device());
  return vector;
}

static lz_status (*real_launch)(lz_backend *self, lz_run *run);

// Stands in for one launch.
static lz_status fail_after_gate(lz_backend *self, lz_run *run) {
  (void)run;
  while (!gate_is_open) usleep(1000);
  self->launch = real_launch;
  return lz_status_create(LZ_INTERNAL, "planned");
}

static const void *address_of(const lz_output *vector) {
  const lz_array *array = vector->storage->base.array;
  return array->backend->buffers->host_data(array->backend, array->shards[0]);
}

static lz_status try_read(const lz_output *vector) {
  return lz_tensor_download(&(lz_tensor){vector->storage, LZ_F32}, &(float){0}, NULL);
}

static void test_starting_needs_a_plugin(void) {
  int count = 0;
  CHECK_OK(lz_runtime_configure(&(lz_runtime_options){.missing_plugin_advice = "install one"}));
  CHECK_FAILS(lz_device_count(&count), LZ_UNAVAILABLE, "install one");
  CHECK_OK(lz_runtime_configure(&(lz_runtime_options){.plugin_path = "libm.so.6"}));
  CHECK_FAILS(lz_device_count(&count), LZ_UNAVAILABLE, "not a PJRT plugin");
  configure_runtime();
  CHECK_OK(lz_device_count(&count));
  CHECK(count == 2);
  CHECK_FAILS(lz_device_end_step(2), LZ_UNAVAILABLE, "no device xla:2");
  CHECK_FAILS(lz_runtime_configure(&(lz_runtime_options){0}), LZ_INVALID_ARGUMENT, "already started");
}

static void test_a_steady_step_compiles_once_and_asks_for_no_line(void) {
  lz_output x = upload_vector((float[]){1, 2, 3}, 3);
  for (int step = 1; step <= 5; step++) {
    call_in_place("mul", tensor_arg(&x), number_arg(step));
    call_in_place("div", tensor_arg(&x), number_arg(2));
    CHECK_OK(lz_device_end_step(0));
    CHECK(line_requests == 3);  // One for each operator of the first step, and one for its end.
  }
  CHECK(read_element(&x, 2) == 3 * 120 / 32.0F);
  CHECK(metric_count("CompileTime") == 1 && metric_count("CachedCompile") == 4 &&
        metric_count("ExecuteTime") == 5);

  line_requests = 0;
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK(line_requests == 0);
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  const char *line =
      lz_hash_set_value(&first_device()->history.known, first_device()->recording.graph.rolling_hash);
  CHECK(line_requests == 1 && strcmp(line, "script.py:1") == 0);
  lz_storage_release(x.storage);
  CHECK_OK(lz_device_end_step(0));
  CHECK(metric_count("ExecuteTime") == 5);  // Nobody wanted that result.
}

static void test_new_shapes_ask_for_no_line(void) {
  int64_t compiles = metric_count("CompileTime");
  line_requests = 0;
  for (int count = 1; count <= 4; count++) {
    lz_output x = upload_vector((float[]){1, 2, 3, 4}, count);
    call_in_place("mul", tensor_arg(&x), number_arg(2));
    CHECK_OK(lz_device_end_step(0));
    lz_storage_release(x.storage);
  }
  CHECK(line_requests == 0 && metric_count("CompileTime") == compiles + 4);
}

static void test_a_donated_buffer_is_reused(void) {
  lz_output x = upload_vector((float[]){1, 2, 3}, 3);
  const void *before = address_of(&x);
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK(read_element(&x, 1) == 4);
  CHECK(address_of(&x) == before);
  lz_storage_release(x.storage);
}

static void test_a_long_chain_is_cut_into_chunks_that_repeat(void) {
  lz_output x = upload_vector((float[]){5, 7}, 2);
  lz_arg negated = tensor_arg(&x);
  negated.tensor.negated = true;
  lz_outputs outputs = {0};
  int64_t compiles = metric_count("CompileTime");
  for (int i = 0; i < 12001; i++) {
    lz_request request = {(lz_arg[]){tensor_arg(&x), negated}, 2, LZ_FORM_IN_PLACE};
    CHECK_OK(lz_op_call(lz_op_find("copy_", "default"), &request, &outputs));
  }
  CHECK(metric_count("CappedStep") == 4 && metric_count("CompileTime") == compiles + 1);
  CHECK(read_element(&x, 1) == -7);
  lz_storage_release(x.storage);
}

static void test_a_failed_compile_loses_nothing(void) {
  lz_output weight = upload_vector((float[]){1, 2}, 2), other = upload_vector((float[]){5, 6}, 2);
  lz_output broken = uncompilable();
  call_in_place("mul", tensor_arg(&weight), number_arg(3));
  call_in_place("mul", tensor_arg(&other), number_arg(2));
  CHECK_FAILS(lz_device_end_step(0), LZ_INTERNAL, "did not compile");
  CHECK_FAILS(try_read(&broken), LZ_INTERNAL, "the CPU's kernels");
  CHECK(read_element(&weight, 1) == 6);
  lz_storage_release(broken.storage);
  CHECK_OK(lz_device_end_step(0));
  CHECK(read_element(&other, 0) == 10 && read_element(&weight, 0) == 3);
  lz_storage_release(weight.storage);
  lz_storage_release(other.storage);
}

static void test_a_run_is_asynchronous_and_its_failure_is_undone(void) {
  lz_backend *backend = first_device()->recording.backend;
  real_launch = backend->launch;
  backend->launch = fail_after_gate;
  lz_output bystander = upload_vector((float[]){1, 2}, 2), weight = upload_vector((float[]){3, 4}, 2);
  lz_output poisoned = call_binary("add", tensor_arg(&bystander), tensor_arg(&weight));
  call_in_place("mul", tensor_arg(&weight), number_arg(2));
  CHECK_OK(lz_device_end_step(0));
  CHECK(read_element(&bystander, 1) == 2);
  lz_output derived = call_binary("mul", tensor_arg(&poisoned), number_arg(2));
  CHECK_OK(lz_device_end_step(0));

  interrupts = true;
  CHECK_FAILS(lz_device_wait(0), LZ_INTERRUPTED, "interrupted");
  CHECK_FAILS(try_read(&poisoned), LZ_INTERRUPTED, "interrupted");
  interrupts = false;
  gate_is_open = true;
  CHECK_FAILS(lz_device_wait(0), LZ_INTERNAL, "planned");
  CHECK_FAILS(try_read(&poisoned), LZ_INTERNAL, "planned");
  CHECK_FAILS(try_read(&derived), LZ_INTERNAL, "planned");
  CHECK(read_element(&weight, 1) == 4);

  lz_outputs outputs = {0};
  lz_request request = {(lz_arg[]){tensor_arg(&bystander), tensor_arg(&poisoned)}, 2, LZ_FORM_IN_PLACE};
  CHECK_FAILS(lz_op_call(lz_op_find("add", "Tensor"), &request, &outputs), LZ_INTERNAL, "planned");
  call_in_place("mul", tensor_arg(&bystander), number_arg(4));
  CHECK(read_element(&bystander, 1) == 8);
  lz_storage_release(bystander.storage);
  lz_storage_release(poisoned.storage);
  lz_storage_release(derived.storage);
  lz_storage_release(weight.storage);
}

static void test_bad_tensors_are_refused(void) {
  lz_output x = upload_vector((float[]){1, 2}, 2), elsewhere = x;
  CHECK_OK(lz_storage_create(1, x.bytes, &elsewhere.storage));
  lz_outputs outputs = {0};
  lz_request request = {(lz_arg[]){tensor_arg(&x), tensor_arg(&elsewhere)}, 2};
  CHECK_FAILS(lz_op_call(lz_op_find("add", "Tensor"), &request, &outputs), LZ_INVALID_ARGUMENT,
              "xla:0 and xla:1");
  CHECK_FAILS(lz_tensor_download(&(lz_tensor){x.storage, LZ_F32, .offset = 2}, NULL, NULL),
              LZ_INVALID_ARGUMENT, "needs 12 bytes, but its storage has 8");
  lz_storage_release(x.storage);
  lz_storage_release(elsewhere.storage);
}

static void test_sizes_past_the_limits_are_refused(void) {
  lz_storage *storage = NULL;
  CHECK_FAILS(lz_storage_create(0, LZ_MAX_BYTES + 1, &storage), LZ_OUT_OF_MEMORY, "up to 2^52");
  CHECK_OK(lz_storage_create(0, LZ_MAX_BYTES, &storage));
  CHECK_FAILS(lz_storage_resize(storage, INT64_MAX), LZ_OUT_OF_MEMORY, "up to 2^52");

  // The product of these sizes wraps to 4, and that of the bytes to 16.
  int64_t sizes[LZ_MAX_RANK + 1] = {(INT64_C(1) << 62) + 1, 4}, strides[LZ_MAX_RANK + 1] = {0};
  lz_tensor expanded = {storage, LZ_F32, 2, sizes, strides};
  CHECK_FAILS(lz_tensor_upload(&expanded, &(float){1}, strides), LZ_OUT_OF_MEMORY, "up to 2^48");
  CHECK_FAILS(lz_tensor_download(&expanded, &(float){0}, strides), LZ_OUT_OF_MEMORY, "up to 2^48");
  lz_outputs outputs = {0};
  lz_request request = {(lz_arg[]){{LZ_ARG_TENSOR, .tensor = expanded}, number_arg(2)}, 2};
  CHECK_FAILS(lz_op_call(lz_op_find("mul", "Tensor"), &request, &outputs), LZ_OUT_OF_MEMORY, "up to 2^48");
  expanded.rank = LZ_MAX_RANK + 1;
  CHECK_FAILS(lz_tensor_upload(&expanded, &(float){1}, strides), LZ_INVALID_ARGUMENT,
              "at most 16 dimensions");
  lz_outputs_release(&outputs);
  lz_storage_release(storage);
}

static void *count_to_twenty(void *unused) {
  lz_output x = upload_vector((float[]){0, 0}, 2);
  for (int i = 1; i <= 20; i++) {
    lz_output next = call_binary("add", tensor_arg(&x), number_arg(1));
    lz_storage_release(x.storage);
    x = next;
    CHECK(read_element(&x, 1) == (float)i);
  }
  lz_storage_release(x.storage);
  return unused;
}

static void test_threads_share_a_device(void) {
  pthread_t threads[4];
  for (int i = 0; i < LZ_COUNT_OF(threads); i++)
    CHECK(pthread_create(&threads[i], NULL, count_to_twenty, NULL) == 0);
  for (int i = 0; i < LZ_COUNT_OF(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void test_a_forked_child_is_refused(void) {
  lz_output x = upload_vector((float[]){1}, 1);
  pid_t child = fork();
  if (child == 0) {
    CHECK_FAILS(try_read(&x), LZ_UNAVAILABLE, "forked");
    lz_storage_release(x.storage);
    _exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  lz_storage_release(x.storage);
}

int main(void) {
  lz_runtime_set_host(&(lz_host){user_line, interrupted});
  test_starting_needs_a_plugin();
  CHECK_OK(lz_runtime_set_cpu_backend(LZ_CPU_XLA));
  test_a_steady_step_compiles_once_and_asks_for_no_line();
  test_a_donated_buffer_is_reused();
  test_a_long_chain_is_cut_into_chunks_that_repeat();
  test_a_failed_compile_loses_nothing();
  test_a_run_is_asynchronous_and_its_failure_is_undone();
  test_bad_tensors_are_refused();
  test_sizes_past_the_limits_are_refused();
  test_a_forked_child_is_refused();
  test_threads_share_a_device();

  CHECK_OK(lz_runtime_set_cpu_backend(LZ_CPU_EXECUTOR));
  test_new_shapes_ask_for_no_line();
  test_a_donated_buffer_is_reused();
  test_threads_share_a_device();
  return 0;
}
