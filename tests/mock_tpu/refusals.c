// What a TPU is known or reported to refuse, and what Lazuli avoids because that is unknown.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

static const struct {
  const char *op, *types[3];
} kRefused[] = {
    {"stablehlo.dot_general", {"i64>"}},
    {"stablehlo.convolution", {"i64>"}},
    {"stablehlo.power", {"i64>"}},
    {"stablehlo.sort", {"i64>", "f64>"}},
    {"stablehlo.bitcast_convert", {"i64>", "f64>"}},
    {"stablehlo.rng_bit_generator", {"ui64>)\n"}},
    {"stablehlo.reduce_window", {"i64>", "f64>", "complex"}},
    {"stablehlo.all_reduce", {"i64>", "f64>", "complex"}},
    {"stablehlo.reduce_scatter", {"i64>", "f64>", "complex"}},
    {"stablehlo.all_gather", {"i64>", "f64>", "complex"}},
    {"stablehlo.all_to_all", {"i64>", "f64>", "complex"}},
    {"stablehlo.collective_permute", {"i64>", "f64>", "complex"}},
    {"stablehlo.fft", {"f64>"}},
    {"chlo.next_after", {"f64>"}},
};

// The types of an op end its line, unless a region starts there: then its arguments have them.
static char *types_of(const char *op) {
  const char *end = strchr(op, '\n'), *start = strstr(op, " : (");
  if (end[-1] == '{') {
    start = end + 1;
    end = strchr(start, '\n');
  }
  return strndup(start, (size_t)(end + 1 - start));
}

static PJRT_Error *check_text(const char *text) {
  const char *fatal = variable("MOCK_TPU_ABORT_AT");
  if (*fatal && strstr(text, fatal)) {
    fprintf(stderr, "Check failed: no %s\n", fatal);
    abort();
  }
  const char *call = strstr(text, "call_target_name = ");
  if (call) return refuse("the mock has no such custom call: %.*s", (int)strcspn(call, ",}\n"), call);
  if (strstr(text, "<?") || strstr(text, "x?")) return refuse("the mock TPU has no dynamic shapes");
  for (size_t i = 0; i < sizeof(kRefused) / sizeof(kRefused[0]); i++) {
    for (const char *at = text; (at = strstr(at, kRefused[i].op)); at++) {
      char *types = types_of(at);
      bool is_refused = false;
      for (int j = 0; j < 3 && kRefused[i].types[j]; j++)
        is_refused |= strstr(types, kRefused[i].types[j]) != NULL;
      PJRT_Error *error =
          is_refused ? refuse("the mock TPU has no 64-bit %s%s", kRefused[i].op, types) : NULL;
      free(types);
      if (error) return error;
    }
  }
  return NULL;
}

PJRT_Error *check_program(const PJRT_Program *program) {
  char *text = strndup(program->code, program->code_size);
  PJRT_Error *error = check_text(text);
  free(text);
  return error;
}

// `list` has commas, and ends at a space.
static bool is_listed(const char *name, size_t length, const char *list) {
  for (size_t size = 0;; list += size + 1) {
    size = strcspn(list, ", ");
    if (size == length && strncmp(list, name, length) == 0) return true;
    if (list[size] != ',') return false;
  }
}

void check_flags(void) {
  const char *flags = variable("LIBTPU_INIT_ARGS"), *excused = "";
  for (const char *at = flags; (at = strstr(at, "--undefok=")); at++) excused = at + strlen("--undefok=");
  for (const char *name = flags; (name = strstr(name, "--"));) {
    name += strlen("--");
    size_t length = strcspn(name, "= ");
    if (is_listed(name, length, "undefok") || is_listed(name, length, excused)) continue;
    fprintf(stderr, "the mock TPU has no flag %.*s\n", (int)length, name);
    exit(EXIT_FAILURE);
  }
}
