#include "backends/xla/pjrt/store.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

enum { kPollUs = 5000 };

typedef struct entry {
  const char *key;
  size_t key_size;
  char *value;
  int64_t size;  // Or why there is no value.
} entry;

static entry fetch(const lz_store *store, const char *key, size_t key_size) {
  entry found = {key, key_size};
  for (int64_t capacity = 0;; capacity = found.size) {
    found.value = lz_alloc((size_t)capacity + 1);
    found.size = store->get(key, key_size, found.value, (size_t)capacity);
    if (found.size >= 0 && found.size <= capacity) return found;
    free(found.value);
    found.value = NULL;
    if (found.size < 0) return found;
  }
}

static PJRT_Error *error_of(entry found, PJRT_Error_Code if_absent, PJRT_CallbackError *make_error) {
  if (found.size >= 0) return NULL;
  bool is_absent = found.size == LZ_STORE_NO_VALUE;
  lz_text message = {0};
  lz_text_add(&message,
              is_absent ? "no process has stored %.*s" : "the job's store is out of reach, for %.*s",
              (int)found.key_size, found.key);
  PJRT_Error *error = (*make_error)(is_absent ? if_absent : PJRT_Error_Code_UNAVAILABLE, message.items,
                                    strlen(message.items));
  free(message.items);
  return error;
}

static void free_value(char *value) { free(value); }

static PJRT_Error *put(PJRT_KeyValuePutCallback_Args *args) {
  const lz_store *store = args->user_arg;
  if (store->put(args->key, args->key_size, args->value, args->value_size)) return NULL;
  return error_of((entry){args->key, args->key_size, NULL, LZ_STORE_UNREACHABLE}, PJRT_Error_Code_UNAVAILABLE,
                  args->callback_error);
}

static PJRT_Error *try_get(PJRT_KeyValueTryGetCallback_Args *args) {
  entry found = fetch(args->user_arg, args->key, args->key_size);
  args->value = found.value;
  args->value_size = found.value ? (size_t)found.size : 0;
  args->value_deleter_callback = free_value;
  return error_of(found, PJRT_Error_Code_NOT_FOUND, args->callback_error);
}

static PJRT_Error *get(PJRT_KeyValueGetCallback_Args *args) {
  // An infinite wait arrives as a negative one.
  int64_t deadline = args->timeout_in_ms < 0 ? INT64_MAX : lz_now_ns() + args->timeout_in_ms * 1000000LL;
  entry found = fetch(args->user_arg, args->key, args->key_size);
  while (found.size == LZ_STORE_NO_VALUE && lz_now_ns() < deadline) {
    usleep(kPollUs);
    found = fetch(args->user_arg, args->key, args->key_size);
  }
  args->value = found.value;
  args->value_size = found.value ? (size_t)found.size : 0;
  args->value_deleter_callback = free_value;
  return error_of(found, PJRT_Error_Code_DEADLINE_EXCEEDED, args->callback_error);
}

void lz_store_offer(lz_store *store, PJRT_Client_Create_Args *out_args) {
  out_args->kv_put_callback = put;
  out_args->kv_get_callback = get;
  out_args->kv_try_get_callback = try_get;
  out_args->kv_put_user_arg = out_args->kv_get_user_arg = out_args->kv_try_get_user_arg = store;
}
