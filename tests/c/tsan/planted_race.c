// Two threads change a storage without its device's lock, beside a live plugin. The test passes only if
// ThreadSanitizer reports that, so it fails if the suppressions  come to hide too much.
#include <sched.h>

#include "../device.h"
#include "api/runtime.h"

static atomic_int started;

static void *resize_unlocked(void *storage) {
  // Relaxed, since an order between the threads would be no race.
  int turn = atomic_fetch_add_explicit(&started, 1, memory_order_relaxed);
  while (atomic_load_explicit(&started, memory_order_relaxed) < 2) sched_yield();
  for (int i = 0; i < 1000; i++) lz_storage_set_bytes(storage, 8 + 2 * i + turn);
  return NULL;
}

int main(void) {
  configure_runtime();
  lz_output x = upload_vector((float[]){1, 2}, 2);
  call_in_place("mul", tensor_arg(&x), number_arg(2));
  CHECK(read_element(&x, 1) == 4);

  lz_storage *storage = NULL;
  CHECK_OK(lz_storage_create(0, 4, &storage));
  pthread_t other;
  CHECK(pthread_create(&other, NULL, resize_unlocked, storage) == 0);
  resize_unlocked(storage);
  CHECK(pthread_join(other, NULL) == 0);
  return 0;
}
