#include "export/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "export/verify.h"

// A save removes the earlier files just after it has replaced the manifest that a reader may hold.
enum { kMostAttempts = 3 };

static lz_status system_error(void) { return lz_status_create(LZ_UNAVAILABLE, "%s", strerror(errno)); }

// A copy, since a mapping would fault if the file shrank.
static lz_status read_open_file(int file, int64_t most_bytes, lz_bytes *out_bytes) {
  struct stat facts;
  if (fstat(file, &facts) != 0) return system_error();
  if (!S_ISREG(facts.st_mode)) return lz_status_create(LZ_INVALID_ARGUMENT, "it is not a regular file");
  if (facts.st_size > most_bytes) return lz_status_create(LZ_INVALID_ARGUMENT, "it is too large");
  size_t size = (size_t)facts.st_size;
  char *data = malloc(size + 1);
  if (!data) return lz_status_create(LZ_OUT_OF_MEMORY, "out of host memory: %zu bytes", size);
  *out_bytes = (lz_bytes){data};
  while (out_bytes->size < size) {
    ssize_t count = read(file, data + out_bytes->size, size - out_bytes->size);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return system_error();
    if (count > 0) out_bytes->size += (size_t)count;
  }
  return NULL;
}

static lz_status read_file(int folder, const char *name, int64_t most_bytes, lz_bytes *out_bytes) {
  int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A pipe must not block.
  lz_status status = file < 0 ? system_error() : read_open_file(file, most_bytes, out_bytes);
  if (file >= 0) close(file);
  return lz_status_prefix(status, name);
}

static lz_status read_files(int folder, bool is_last_attempt, lz_export_files *files, lz_manifest *manifest) {
  LZ_TRY(read_file(folder, LZ_MANIFEST_FILE, LZ_JSON_MOST_BYTES, &files->manifest));
  LZ_TRY(lz_manifest_parse(files->manifest, manifest));
  // A release that knows nothing of the TPU's program saves a loaded export without it.
  const char *for_tpu = manifest->tpu_program.file;
  if (for_tpu && !(is_last_attempt && faccessat(folder, for_tpu, F_OK, 0) != 0))
    LZ_TRY(read_file(folder, for_tpu, INT32_MAX, &files->tpu_program));
  LZ_TRY(read_file(folder, manifest->program.file, INT32_MAX, &files->program));
  if (manifest->calls.file)
    LZ_TRY(read_file(folder, manifest->calls.file, LZ_JSON_MOST_BYTES, &files->calls));
  return manifest->weights_file ? read_file(folder, manifest->weights_file, INT64_MAX, &files->weights)
                                : NULL;
}

static void release_bytes(lz_bytes *bytes) {
  free((void *)bytes->data);
  bytes->data = NULL;
  bytes->size = 0;
}

void lz_folder_release(lz_export_files *files) {
  release_bytes(&files->manifest);
  release_bytes(&files->program);
  release_bytes(&files->weights);
  release_bytes(&files->tpu_program);
  release_bytes(&files->calls);
}

lz_status lz_folder_read(const char *path, lz_export_files *out_files, lz_manifest *out_manifest) {
  if (!path) return lz_status_create(LZ_INVALID_ARGUMENT, "the export's folder is NULL");
  int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return lz_status_prefix(system_error(), path);
  lz_status status = read_files(folder, /*is_last_attempt=*/false, out_files, out_manifest);
  for (int attempt = 1; attempt < kMostAttempts && lz_status_code(status) == LZ_UNAVAILABLE; attempt++) {
    lz_status_release(status);
    lz_folder_release(out_files);
    lz_manifest_release(out_manifest);
    status = read_files(folder, attempt + 1 == kMostAttempts, out_files, out_manifest);
  }
  close(folder);
  return lz_status_prefix(status ? status : lz_export_verify(out_files, out_manifest), path);
}
