#include "base/debug.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/settings.h"

lz_status lz_debug_level(int *out_level) {
  const char *text = lz_setting_text("PT_XLA_DEBUG_LEVEL");
  if (text && !text[strspn(text, "0123456789")]) {
    *out_level = (int)lz_min64(strtoll(text, NULL, 10), LZ_DEBUG_STEPS);
    return NULL;
  }
  bool is_on = false;
  lz_status status = lz_setting_flag(text ? "PT_XLA_DEBUG_LEVEL" : "PT_XLA_DEBUG", false, &is_on);
  *out_level = is_on;
  if (!status || !text) return status;
  lz_status_release(status);
  return lz_status_create(LZ_INVALID_ARGUMENT, "PT_XLA_DEBUG_LEVEL is '%s'; it must be 0, 1 or 2", text);
}

bool lz_debug_is_on(void) {
  int level = 0;
  lz_status_release(lz_debug_level(&level));
  return level >= LZ_DEBUG_COMPILES;
}

lz_status lz_file_append(const char *path, const char *text) {
  const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0) return lz_status_create(LZ_UNAVAILABLE, "cannot write %s: %s", path, strerror(errno));
  const ssize_t size = (ssize_t)strlen(text), written = write(file, text, (size_t)size);
  int error = written == size ? 0 : written < 0 ? errno : ENOSPC;
  if (error && written > 0 && ftruncate(file, lseek(file, 0, SEEK_CUR) - written) != 0) error = errno;
  close(file);
  return error ? lz_status_create(LZ_UNAVAILABLE, "cannot write %s: %s", path, strerror(error)) : NULL;
}

void lz_debug_print(const char *format, ...) {
  char *text = NULL;
  va_list args;
  va_start(args, format);
  const int size = vasprintf(&text, format, args);
  va_end(args);
  if (size < 0) return;
  const char *path = lz_setting_text("PT_XLA_DEBUG_FILE");
  lz_status status = path ? lz_file_append(path, text) : NULL;
  if (status) fprintf(stderr, "lazuli: PT_XLA_DEBUG_FILE: %s\n", lz_status_message(status));
  if (status || !path) fputs(text, stderr);
  lz_status_release(status);
  free(text);
}
