// Fuzzes all that the loader checks before it uses a device. README.md says how.
#include <stdlib.h>
#include <string.h>

#include "export/crc32.h"
#include "export/verify.h"

// In memory of just its size, so that the sanitizer sees any read past it.
static lz_bytes take_file(lz_bytes *rest, bool is_last) {
  const char *end = is_last ? NULL : memchr(rest->data, '\0', rest->size);
  size_t size = end ? (size_t)(end - rest->data) : rest->size, taken = size + (end != NULL);
  lz_bytes file = {memcpy(lz_alloc(size), rest->data, size), size};
  *rest = (lz_bytes){rest->data + taken, rest->size - taken};
  return file;
}

// No mutation would get past these two, to the checks behind them.
static void vouch_for(lz_bytes program, lz_manifest_file *described) {
  described->bytes = (int64_t)program.size;
  described->crc32 = lz_crc32(program);
}

// The plugin will read this many bytes from each weight's address.
static void check_weights(const lz_manifest *manifest, lz_bytes file) {
  for (int i = 0; manifest->weights_file && i < manifest->weights.count; i++) {
    const lz_manifest_tensor *weight = &manifest->weights.items[i];
    LZ_INVARIANT(weight->data >= file.data &&
                 weight->data + lz_type_bytes(&weight->type) <= file.data + file.size);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  lz_bytes rest = {(const char *)data, size};
  lz_export_files files;
  files.manifest = take_file(&rest, false);
  files.program = take_file(&rest, false);
  files.tpu_program = take_file(&rest, false);
  files.weights = take_file(&rest, true);

  lz_manifest manifest = {0};
  lz_status status = lz_manifest_parse(files.manifest, &manifest);
  vouch_for(files.program, &manifest.program);
  vouch_for(files.tpu_program, &manifest.tpu_program);
  if (!status) status = lz_export_verify(&files, &manifest);
  if (!status) check_weights(&manifest, files.weights);

  lz_status_release(status);
  lz_manifest_release(&manifest);
  free((void *)files.manifest.data);
  free((void *)files.program.data);
  free((void *)files.tpu_program.data);
  free((void *)files.weights.data);
  return 0;
}
