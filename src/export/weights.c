// The file is a header's length in 8 bytes, little-endian; that header, in JSON; and the data.
#include "export/weights.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "export/crc32.h"

enum { kLengthBytes = 8 };

#define STORED_NAME(name, ...) #name,
static const char *const kStoredNames[LZ_DTYPE_COUNT] = {LZ_DTYPES(STORED_NAME)};

static lz_status locate(const lz_json *entry, lz_bytes data, lz_manifest_tensor *weight) {
  const char *name = weight->port.name, *dtype = lz_json_get(entry, "dtype")->string;
  const lz_json *offsets = lz_json_get(entry, "data_offsets");
  lz_shape shape;
  if (!dtype || !lz_shape_from_json(lz_json_get(entry, "shape"), &shape) || offsets->kind != LZ_JSON_ARRAY ||
      offsets->number != 2 || offsets->first->kind != LZ_JSON_COUNT ||
      offsets->first->next->kind != LZ_JSON_COUNT) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "its header's entry for %s is damaged", name);
  }
  const char *wanted = kStoredNames[weight->type.dtype];
  if (strcmp(dtype, wanted) != 0 || !lz_shape_equal(&shape, &weight->type.shape)) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "%s is %s%s, but the manifest says %s%s", name, dtype,
                            LZ_SHOW(shape), wanted, LZ_SHOW(weight->type.shape));
  }
  int64_t start = offsets->first->number, end = offsets->first->next->number;
  if (end - start != weight->port.bytes) {
    return lz_status_create(LZ_INVALID_ARGUMENT, "%s has %" PRId64 " bytes, but its shape needs %" PRId64,
                            name, end - start, weight->port.bytes);
  }
  if ((uint64_t)end > data.size)
    return lz_status_create(LZ_INVALID_ARGUMENT, "it is cut short, before the end of %s", name);
  weight->data = data.data + start;
  if (lz_crc32((lz_bytes){weight->data, (size_t)weight->port.bytes}) == weight->crc32) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "%s fails its checksum: it is damaged, or from another export",
                          name);
}

static int compare_keys(const void *a, const void *b) {
  return strcmp(((const lz_json *)a)->key, ((const lz_json *)b)->key);
}

// By bisection, since a large model has tens of thousands of weights.
static lz_status locate_all(const lz_json *header, lz_bytes data, lz_manifest_tensors *weights,
                            lz_arena *arena) {
  if (header->kind != LZ_JSON_OBJECT)
    return lz_status_create(LZ_INVALID_ARGUMENT, "its header is not a JSON object");
  lz_json *sorted = lz_arena_alloc(arena, (size_t)header->number * sizeof(lz_json));
  size_t count = 0;
  for (const lz_json *entry = header->first; entry; entry = entry->next) sorted[count++] = *entry;
  qsort(sorted, count, sizeof(lz_json), compare_keys);
  uint64_t total = 0;
  for (int i = 0; i < weights->count; i++) {
    const char *name = weights->items[i].port.name;
    const lz_json *entry = bsearch(&(lz_json){.key = name}, sorted, count, sizeof(lz_json), compare_keys);
    if (!entry) return lz_status_create(LZ_INVALID_ARGUMENT, "it lacks the weight %s", name);
    LZ_TRY(locate(entry, data, &weights->items[i]));
    // Each is uploaded by itself, so a small file could otherwise fill any memory.
    total += (uint64_t)weights->items[i].port.bytes;
    if (total > data.size)
      return lz_status_create(LZ_INVALID_ARGUMENT, "its weights overlap, as far as %s", name);
  }
  return NULL;
}

lz_status lz_weights_locate(lz_bytes file, lz_manifest_tensors *weights) {
  uint64_t length = 0;
  for (size_t i = 0; i < kLengthBytes && i < file.size; i++)
    length |= (uint64_t)(uint8_t)file.data[i] << 8 * i;
  if (file.size < kLengthBytes || length > file.size - kLengthBytes)
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "it is cut short within its header, or is no safetensors file");
  lz_bytes text = {file.data + kLengthBytes, length},
           data = {text.data + length, file.size - kLengthBytes - length};
  lz_arena arena = {0};
  const lz_json *header = NULL;
  lz_status status = lz_status_prefix(lz_json_parse(text, &arena, &header), "header");
  if (!status) status = locate_all(header, data, weights, &arena);
  lz_arena_release(&arena);
  return status;
}
