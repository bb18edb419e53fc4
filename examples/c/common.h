// What the examples need: leaving on an error, memory, and choosing the plugin.
#ifndef EXAMPLES_COMMON_H_
#define EXAMPLES_COMMON_H_

#include <lazuli.h>
#include <stdio.h>
#include <stdlib.h>

static inline _Noreturn void fail(const char *subject, const char *message) {
  fprintf(stderr, "%s: %s\n", subject, message);
  lz_runtime_prepare_exit();
  exit(EXIT_FAILURE);
}

static inline void check(lz_status status) {
  if (status) fail("lazuli", lz_status_message(status));
}

static inline void *allocate(int64_t bytes) {
  void *memory = calloc((size_t)bytes, 1);
  if (!memory) fail("calloc", "out of memory");
  return memory;
}

static inline void choose_plugin(void) {
  lz_runtime_options options = {0};
  check(lz_runtime_find_plugin(&options.plugin_path));
  check(lz_runtime_configure(&options));
}

#endif  // EXAMPLES_COMMON_H_
