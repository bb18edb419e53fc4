// The key-value callbacks, called as a plugin calls them.
#include "backends/xla/pjrt/store.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

// A store of one entry.
static struct {
  pthread_mutex_t mutex;
  char key[16], value[4096];
  size_t key_size, value_size;
  bool is_gone;
} table = {PTHREAD_MUTEX_INITIALIZER};

static bool put_entry(const char *key, size_t key_size, const char *value, size_t value_size) {
  pthread_mutex_lock(&table.mutex);
  memcpy(table.key, key, table.key_size = key_size);
  memcpy(table.value, value, table.value_size = value_size);
  pthread_mutex_unlock(&table.mutex);
  return !table.is_gone;
}

static int64_t get_entry(const char *key, size_t key_size, char *out_value, size_t capacity) {
  pthread_mutex_lock(&table.mutex);
  bool is_found = key_size == table.key_size && memcmp(key, table.key, key_size) == 0;
  int64_t size = is_found ? (int64_t)table.value_size : LZ_STORE_NO_VALUE;
  if (is_found && table.value_size <= capacity) memcpy(out_value, table.value, table.value_size);
  pthread_mutex_unlock(&table.mutex);
  return table.is_gone ? LZ_STORE_UNREACHABLE : size;
}

static lz_store store = {put_entry, get_entry};
static PJRT_Client_Create_Args offered;
static PJRT_Error_Code last_code;

static PJRT_Error *note_error(PJRT_Error_Code code, const char *message, size_t size) {
  CHECK(memmem(message, size, "key", strlen("key")) != NULL);
  last_code = code;
  return (PJRT_Error *)&last_code;
}

static PJRT_CallbackError make_error = note_error;

static PJRT_Error *put(const char *key, const char *value, size_t size) {
  return offered.kv_put_callback(&(PJRT_KeyValuePutCallback_Args){.key = key,
                                                                  .key_size = strlen(key),
                                                                  .value = value,
                                                                  .value_size = size,
                                                                  .callback_error = &make_error,
                                                                  .user_arg = offered.kv_put_user_arg});
}

static PJRT_KeyValueGetCallback_Args wait_for(const char *key, int timeout_ms) {
  return (PJRT_KeyValueGetCallback_Args){.key = key,
                                         .key_size = strlen(key),
                                         .timeout_in_ms = timeout_ms,
                                         .callback_error = &make_error,
                                         .user_arg = offered.kv_get_user_arg};
}

static PJRT_KeyValueTryGetCallback_Args look_for(const char *key) {
  return (PJRT_KeyValueTryGetCallback_Args){.key = key,
                                            .key_size = strlen(key),
                                            .callback_error = &make_error,
                                            .user_arg = offered.kv_try_get_user_arg};
}

static void test_values_are_bytes_of_any_length(void) {
  char bytes[sizeof(table.value)];
  for (size_t i = 0; i < sizeof(bytes); i++) bytes[i] = (char)i;
  const size_t sizes[] = {0, 1, sizeof(bytes)};
  for (int i = 0; i < LZ_COUNT_OF(sizes); i++) {
    CHECK(put("key", bytes, sizes[i]) == NULL);
    PJRT_KeyValueTryGetCallback_Args args = look_for("key");
    CHECK(offered.kv_try_get_callback(&args) == NULL);
    CHECK(args.value_size == sizes[i] && memcmp(args.value, bytes, sizes[i]) == 0);
    args.value_deleter_callback(args.value);
  }
}

static void test_an_absent_key_is_not_found_or_times_out(void) {
  PJRT_KeyValueTryGetCallback_Args look = look_for("other key");
  CHECK(offered.kv_try_get_callback(&look) && last_code == PJRT_Error_Code_NOT_FOUND);
  PJRT_KeyValueGetCallback_Args wait = wait_for("other key", 20);
  CHECK(offered.kv_get_callback(&wait) && last_code == PJRT_Error_Code_DEADLINE_EXCEEDED);
}

static void *put_late(void *unused) {
  usleep(30000);
  CHECK(put("late key", "here", 4) == NULL);
  return unused;
}

static void test_a_get_waits_for_another_thread(void) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, put_late, NULL) == 0);
  PJRT_KeyValueGetCallback_Args args = wait_for("late key", -1);
  CHECK(offered.kv_get_callback(&args) == NULL && args.value_size == 4 && memcmp(args.value, "here", 4) == 0);
  args.value_deleter_callback(args.value);
  pthread_join(thread, NULL);
}

static void test_a_lost_store_ends_a_wait(void) {
  table.is_gone = true;
  PJRT_KeyValueGetCallback_Args args = wait_for("key", -1);
  CHECK(offered.kv_get_callback(&args) && last_code == PJRT_Error_Code_UNAVAILABLE);
  CHECK(put("key", "", 0) != NULL);
}

int main(void) {
  lz_store_offer(&store, &offered);
  test_values_are_bytes_of_any_length();
  test_an_absent_key_is_not_found_or_times_out();
  test_a_get_waits_for_another_thread();
  test_a_lost_store_ends_a_wait();
  return 0;
}
