#include "export/verify.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "export/crc32.h"
#include "export/weights.h"

static void add_arguments(const lz_manifest_tensors *tensors, lz_signature *signature) {
  for (int i = 0; i < tensors->count; i++) {
    LZ_PUSH(signature->arguments, tensors->items[i].type);
    if (tensors->items[i].port.is_updated) LZ_PUSH(signature->results, tensors->items[i].type);
  }
}

lz_signature lz_manifest_signature(const lz_manifest *manifest) {
  lz_signature signature = {0};
  for (int i = 0; i < manifest->outputs.count; i++)
    LZ_PUSH(signature.results, manifest->outputs.items[i].type);
  add_arguments(&manifest->weights, &signature);
  add_arguments(&manifest->inputs, &signature);
  for (int i = 0; manifest->draw_count && i < 2; i++) LZ_PUSH(signature.arguments, (lz_type){LZ_U64, 1});
  if (manifest->checks.count)
    LZ_PUSH(signature.results, lz_type_make(LZ_BOOL, LZ_SHAPE(manifest->checks.count)));
  return signature;
}

// A plugin compares only the sizes of arguments, and writes as many results as the program has.
static bool has_signature(lz_bytes program, const lz_manifest *manifest) {
  lz_signature signature = lz_manifest_signature(manifest);
  lz_text start = {0};
  lz_signature_write(&signature, &start);
  bool matches = signature.results.count > 0 && program.size >= (size_t)start.count &&
                 memcmp(program.data, start.items, (size_t)start.count) == 0;
  free(start.items);
  lz_signature_release(&signature);
  return matches;
}

static lz_status verify_whole(lz_bytes file, const lz_manifest_file *described) {
  if (file.size != (uint64_t)described->bytes) {
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "it has %zu bytes, but the manifest says %" PRId64
                            ": it is cut short, or was changed",
                            file.size, described->bytes);
  }
  if (lz_crc32(file) == described->crc32) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT,
                          "it fails its checksum: it is damaged, or from another export");
}

static lz_status verify_program(lz_bytes program, const lz_manifest_file *described,
                                const lz_manifest *manifest) {
  LZ_TRY(verify_whole(program, described));
  if (!has_signature(program, manifest))
    return lz_status_create(LZ_INVALID_ARGUMENT, "its arguments or results are not those of the manifest");
  // A custom call would reach the tuned kernels, which trust their callers. An escape could spell one.
  if (memchr(program.data, '\0', program.size) || memchr(program.data, '\\', program.size) ||
      memmem(program.data, program.size, "custom_call", strlen("custom_call")))
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "it has a custom call, an escape or a NUL, which no export has");
  return NULL;
}

lz_status lz_export_verify(const lz_export_files *files, lz_manifest *manifest) {
  const lz_manifest_file *plain = &manifest->program, *for_tpu = &manifest->tpu_program;
  LZ_TRY(lz_status_prefix(verify_program(files->program, plain, manifest), plain->file));
  if (for_tpu->file && files->tpu_program.data)
    LZ_TRY(lz_status_prefix(verify_program(files->tpu_program, for_tpu, manifest), for_tpu->file));
  if (manifest->calls.file && files->calls.data)
    LZ_TRY(lz_status_prefix(verify_whole(files->calls, &manifest->calls), manifest->calls.file));
  if (!manifest->weights_file) return NULL;
  return lz_status_prefix(lz_weights_locate(files->weights, &manifest->weights), manifest->weights_file);
}
