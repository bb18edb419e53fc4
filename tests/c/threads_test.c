// Threads that record, read, free and end steps at once, on two devices. `make test-threads` runs this under
// ThreadSanitizer. On XLA each mixture of the threads' work is a program to compile, so there the rounds are
// few.
#include <stdlib.h>

#include "api/runtime.h"
#include "device.h"

// A product of this side is shared among the pool's threads, and its buffers are kept for reuse.
enum { kWorkers = 4, kSide = 256, kLength = 8 };

static lz_output shared_ones, tally, slots;  // On device 0. All workers read the first, and write the others.
static _Atomic(lz_storage *) handed_over;
static atomic_int finished_workers;
static int rounds;

static lz_output upload_filled(int device, int64_t rows, int64_t columns, float value) {
  lz_output matrix = {NULL,        LZ_F32, 2, rows * columns * (int64_t)sizeof(float), {rows, columns},
                      {columns, 1}};
  float *values = lz_alloc((size_t)matrix.bytes);
  for (int64_t i = 0; i < rows * columns; i++) values[i] = value;
  CHECK_OK(lz_storage_create(device, matrix.bytes, &matrix.storage));
  lz_tensor tensor = lz_output_tensor(&matrix);
  CHECK_OK(lz_tensor_upload(&tensor, values, tensor.strides));
  free(values);
  return matrix;
}

static lz_output square(const lz_output *matrix) {
  lz_outputs outputs = {0};
  lz_request request = {(lz_arg[]){tensor_arg(matrix), tensor_arg(matrix)}, 2};
  CHECK_OK(lz_op_call(lz_op_find("mm", "default"), &request, &outputs));
  lz_output product = outputs.items[0];
  lz_outputs_release(&outputs);
  return product;
}

// Whoever comes next frees it, whether it is pending, promised or computed by then.
static void hand_over(lz_output tensor) { lz_storage_release(atomic_exchange(&handed_over, tensor.storage)); }

static void use_own_tensors(int device, float value) {
  lz_output matrix = upload_filled(device, kSide, kSide, value), product = square(&matrix);
  hand_over(matrix);
  CHECK(read_element(&product, kSide * kSide - 1) == kSide * value * value);
  hand_over(product);
}

static void use_shared_tensors(int worker, int round) {
  call_in_place("add", tensor_arg(&tally), tensor_arg(&shared_ones));
  hand_over(call_binary("mul", tensor_arg(&shared_ones), number_arg(round)));
  CHECK(read_element(&tally, 0) >= (float)round);

  lz_tensor slot = {slots.storage, LZ_F32, .offset = worker};
  CHECK_OK(lz_tensor_upload(&slot, &(float){(float)round}, NULL));
  CHECK(read_element(&slots, worker) == (float)round && read_element(&shared_ones, worker) == 1);
}

static void *work(void *context) {
  int worker = *(const int *)context;
  for (int round = 1; round <= rounds; round++) {
    use_own_tensors(worker % 2, (float)(worker + round));
    use_shared_tensors(worker, round);
  }
  finished_workers++;
  return NULL;
}

// What a profiler, a logger or a marker does meanwhile.
static void look_on(int turn) {
  lz_trace_event events[16];
  static lz_site site;
  lz_trace_take(events, LZ_COUNT_OF(events), &(int64_t){0});
  for (int i = 0; lz_site_at(i, &site); i++) CHECK(site.count > 0);
  CHECK(metric_count("ExecuteTime") <=
        lz_runtime_step_count() + 2);  // A device counts a step as it queues it.

  lz_tensor tensor = lz_output_tensor(&tally);
  char *text = NULL;
  CHECK_OK(lz_tensors_print(&tensor, 1, LZ_TARGET_TUNED_CPU, &text));
  lz_string_release(text);
  CHECK_OK(lz_device_end_step(turn % 2));
  CHECK_OK(lz_device_wait(turn % 2));
  if (turn == 20) lz_runtime_forget_programs();
}

static void test_threads_record_read_and_free_at_once(lz_cpu_backend backend) {
  CHECK_OK(lz_runtime_set_cpu_backend(backend));
  rounds = backend == LZ_CPU_XLA ? 6 : 16;
  finished_workers = 0;
  shared_ones = upload_filled(0, 1, kLength, 1);
  tally = upload_filled(0, 1, kLength, 0);
  slots = upload_filled(0, 1, kWorkers, 0);
  lz_trace_enable(true);
  pthread_t threads[kWorkers];
  int workers[kWorkers];
  for (int i = 0; i < kWorkers; i++) {
    workers[i] = i;
    CHECK(pthread_create(&threads[i], NULL, work, &workers[i]) == 0);
  }
  for (int turn = 0; finished_workers < kWorkers; turn++) look_on(turn);
  for (int i = 0; i < kWorkers; i++) CHECK(pthread_join(threads[i], NULL) == 0);

  CHECK(read_element(&tally, kLength - 1) == (float)(kWorkers * rounds));
  hand_over((lz_output){0});
  lz_storage_release(shared_ones.storage);
  lz_storage_release(tally.storage);
  lz_storage_release(slots.storage);
}

static void *count_devices(void *out_count) {
  CHECK_OK(lz_device_count(out_count));
  return NULL;
}

static void test_threads_start_the_runtime_at_once(void) {
  pthread_t other;
  int counts[2] = {0};
  CHECK(pthread_create(&other, NULL, count_devices, &counts[0]) == 0);
  count_devices(&counts[1]);
  CHECK(pthread_join(other, NULL) == 0 && counts[0] == 2 && counts[1] == 2);
}

int main(void) {
  configure_runtime();
  test_threads_start_the_runtime_at_once();
  test_threads_record_read_and_free_at_once(LZ_CPU_EXECUTOR);
  test_threads_record_read_and_free_at_once(LZ_CPU_XLA);
  return 0;
}
