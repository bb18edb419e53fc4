#include "export/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/layout.h"

static const double kMostElements = 0x1p48;

static lz_status expected(const char *key, const char *what) {
  return lz_status_create(LZ_INVALID_ARGUMENT, "\"%s\" must be %s", key, what);
}

static lz_status get_string(const lz_json *object, const char *key, const char **out_string) {
  *out_string = lz_json_get(object, key)->string;
  return *out_string ? NULL : expected(key, "a string");
}

static lz_status get_count(const lz_json *object, const char *key, int64_t *out_count) {
  const lz_json *value = lz_json_get(object, key);
  *out_count = value->number;
  return value->kind == LZ_JSON_COUNT ? NULL : expected(key, "a whole number");
}

static lz_status get_crc32(const lz_json *object, const char *key, uint32_t *out_crc32) {
  int64_t count = 0;
  LZ_TRY(get_count(object, key, &count));
  *out_crc32 = (uint32_t)count;
  return count <= UINT32_MAX ? NULL : expected(key, "less than 2^32");
}

static lz_status get_file(const lz_json *object, const char *key, const char **out_name) {
  const char *name = *out_name = lz_json_get(object, key)->string;
  return name && *name && !strchr(name, '/') ? NULL : expected(key, "the name of a file in the same folder");
}

static lz_status get_entries(const lz_json *object, const char *key, const lz_json **out_first) {
  const lz_json *list = lz_json_get(object, key);
  *out_first = list->first;
  return list->kind == LZ_JSON_ARRAY ? NULL : expected(key, "a list");
}

bool lz_shape_from_json(const lz_json *sizes, lz_shape *out_shape) {
  if (sizes->kind != LZ_JSON_ARRAY || sizes->number > LZ_MAX_RANK) return false;
  *out_shape = (lz_shape){0};
  double count = 1;
  for (const lz_json *size = sizes->first; size; size = size->next) {
    if (size->kind != LZ_JSON_COUNT) return false;
    out_shape->dims[out_shape->rank++] = size->number;
    count *= (double)lz_max64(size->number, 1);
  }
  return count <= kMostElements;
}

bool lz_dtype_from_json(const lz_json *name, lz_dtype *out_dtype) {
  for (lz_dtype dtype = 0; name->string && dtype < LZ_DTYPE_COUNT; dtype++) {
    *out_dtype = dtype;
    if (strcmp(lz_dtype_name(dtype), name->string) == 0) return true;
  }
  return false;
}

// A null is no upper bound.
static lz_status parse_bounds(const lz_json *bounds, lz_port *port) {
  memcpy(port->min_sizes, port->sizes, sizeof(port->sizes));
  memcpy(port->max_sizes, port->sizes, sizeof(port->sizes));
  if (bounds->kind == LZ_JSON_ABSENT) return NULL;
  bool fits = bounds->kind == LZ_JSON_ARRAY && bounds->number == port->rank;
  int dim = 0;
  for (const lz_json *pair = bounds->first; fits && pair; pair = pair->next, dim++) {
    fits = pair->kind == LZ_JSON_ARRAY && pair->number == 2;
    if (!fits) break;
    const lz_json *least = pair->first, *most = least->next;
    port->min_sizes[dim] = least->number;
    port->max_sizes[dim] = most->kind == LZ_JSON_NULL ? INT64_MAX : most->number;
    fits = least->kind == LZ_JSON_COUNT && (most->kind == LZ_JSON_COUNT || most->kind == LZ_JSON_NULL) &&
           port->min_sizes[dim] <= port->sizes[dim] && port->sizes[dim] <= port->max_sizes[dim];
  }
  return fits ? NULL : expected("bounds", "a least and a greatest size around each of \"shape\"");
}

static bool is_dynamic(const lz_port *port) {
  return memcmp(port->min_sizes, port->max_sizes, sizeof(port->sizes)) != 0;
}

lz_status lz_port_check(const lz_port *port, const char *role, int index, const lz_tensor *tensor) {
  bool fits = tensor->dtype == port->dtype && tensor->rank == port->rank;
  for (int dim = 0; fits && dim < port->rank; dim++) {
    int64_t size = tensor->sizes[dim], least = port->min_sizes[dim], most = port->max_sizes[dim];
    fits = size >= least && size <= most;
    if (fits || !is_dynamic(port)) continue;
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "dimension %d of %s %d (%s) must be %s%" PRId64 ", but is %" PRId64, dim, role,
                            index, port->name,
                            least == most  ? ""
                            : size < least ? "at least "
                                           : "at most ",
                            size < least ? least : most, size);
  }
  if (fits) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "%s %d (%s) was exported as %s%s, but is %s%s", role, index,
                          port->name, lz_dtype_name(port->dtype),
                          LZ_SHOW(lz_shape_from(port->sizes, port->rank)), lz_dtype_name(tensor->dtype),
                          LZ_SHOW(lz_tensor_shape(tensor)));
}

static lz_status parse_tensor(const lz_json *entry, bool has_crc32, lz_manifest_tensor *out_tensor) {
  const char *name = NULL;
  LZ_TRY(get_string(entry, "name", &name));
  lz_dtype dtype = 0;
  if (!lz_dtype_from_json(lz_json_get(entry, "dtype"), &dtype))
    return expected("dtype", "one of PyTorch's, such as \"float32\"");
  lz_shape shape;
  if (!lz_shape_from_json(lz_json_get(entry, "shape"), &shape))
    return expected("shape", "a list of up to 16 sizes, whose product is at most 2^48");
  const lz_json *is_updated = lz_json_get(entry, "is_updated");
  if (is_updated->kind != LZ_JSON_BOOL && is_updated->kind != LZ_JSON_ABSENT)
    return expected("is_updated", "true or false");

  lz_type type = lz_type_make(dtype, shape);
  *out_tensor =
      (lz_manifest_tensor){{name, is_updated->number != 0, dtype, shape.rank, lz_type_bytes(&type)}, type};
  memcpy(out_tensor->port.sizes, shape.dims, sizeof(shape.dims));
  lz_contiguous_strides(&shape, out_tensor->port.strides);
  LZ_TRY(parse_bounds(lz_json_get(entry, "bounds"), &out_tensor->port));
  return has_crc32 ? get_crc32(entry, "crc32", &out_tensor->crc32) : NULL;
}

static lz_status parse_tensors(const lz_json *root, const char *key, bool has_crc32,
                               lz_manifest_tensors *out_tensors) {
  const lz_json *entry = NULL;
  LZ_TRY(get_entries(root, key, &entry));
  for (; entry; entry = entry->next) {
    lz_manifest_tensor tensor = {0};
    LZ_TRY(lz_json_in_entry(parse_tensor(entry, has_crc32, &tensor), key, out_tensors->count));
    LZ_PUSH(*out_tensors, tensor);
  }
  return NULL;
}

static lz_status parse_check(const lz_json *entry, lz_manifest_check *out_check) {
  const char *kind = NULL;
  LZ_TRY(get_string(entry, "kind", &kind));
  out_check->code = strcmp(kind, "index") == 0 ? LZ_OUT_OF_RANGE : LZ_INVALID_ARGUMENT;
  return get_string(entry, "message", &out_check->message);
}

static lz_status parse_checks(const lz_json *root, lz_manifest *manifest) {
  const lz_json *entry = NULL;
  LZ_TRY(get_entries(root, "checks", &entry));
  for (; entry; entry = entry->next) {
    lz_manifest_check check = {0};
    LZ_TRY(lz_json_in_entry(parse_check(entry, &check), "checks", manifest->checks.count));
    LZ_PUSH(manifest->checks, check);
  }
  return NULL;
}

static lz_status parse_program(const lz_json *object, lz_manifest_file *out_program) {
  LZ_TRY(get_file(object, "program_file", &out_program->file));
  LZ_TRY(get_count(object, "program_bytes", &out_program->bytes));
  return get_crc32(object, "program_crc32", &out_program->crc32);
}

static lz_status parse_tpu(const lz_json *object, lz_manifest *manifest) {
  if (object->kind == LZ_JSON_ABSENT) return NULL;
  return lz_json_get(object, "refusal")->kind == LZ_JSON_ABSENT
             ? parse_program(object, &manifest->tpu_program)
             : get_string(object, "refusal", &manifest->tpu_refusal);
}

static lz_status parse_calls(const lz_json *root, lz_manifest *manifest) {
  for (int i = 0; i < manifest->inputs.count; i++)
    manifest->is_dynamic |= is_dynamic(&manifest->inputs.items[i].port);
  if (!manifest->is_dynamic && lz_json_get(root, "calls_file")->kind == LZ_JSON_ABSENT) return NULL;
  LZ_TRY(get_file(root, "calls_file", &manifest->calls.file));
  LZ_TRY(get_count(root, "calls_bytes", &manifest->calls.bytes));
  return get_crc32(root, "calls_crc32", &manifest->calls.crc32);
}

// First of all, since another version may have changed anything else.
static lz_status check_version(const lz_json *root) {
  const char *format = lz_json_get(root, "format")->string;
  if (!format || strcmp(format, "lazuli-export") != 0)
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "it is not an export's: \"format\" is not \"lazuli-export\"");
  int64_t version = 0;
  LZ_TRY(get_count(root, "version", &version));
  if (version <= LZ_EXPORT_VERSION) return version ? NULL : expected("version", "at least 1");
  return lz_status_create(LZ_UNIMPLEMENTED,
                          "it has format version %" PRId64 ", and this Lazuli reads up to %d; upgrade Lazuli",
                          version, LZ_EXPORT_VERSION);
}

static lz_status parse(lz_bytes text, lz_manifest *manifest) {
  const lz_json *root = NULL;
  LZ_TRY(lz_json_parse(text, &manifest->arena, &root));
  LZ_TRY(check_version(root));
  LZ_TRY(parse_program(root, &manifest->program));
  LZ_TRY(lz_status_prefix(parse_tpu(lz_json_get(root, "tpu"), manifest), "tpu"));
  if (lz_json_get(root, "weights_file")->kind != LZ_JSON_NULL)
    LZ_TRY(get_file(root, "weights_file", &manifest->weights_file));
  LZ_TRY(parse_tensors(root, "weights", manifest->weights_file != NULL, &manifest->weights));
  LZ_TRY(parse_tensors(root, "inputs", false, &manifest->inputs));
  LZ_TRY(parse_tensors(root, "outputs", false, &manifest->outputs));
  LZ_TRY(parse_calls(root, manifest));
  int64_t draw_count = 0;
  LZ_TRY(get_count(root, "random_draws", &draw_count));
  manifest->draw_count = (uint64_t)draw_count;
  return parse_checks(root, manifest);
}

lz_status lz_manifest_parse(lz_bytes text, lz_manifest *out_manifest) {
  return lz_status_prefix(parse(text, out_manifest), LZ_MANIFEST_FILE);
}

void lz_manifest_release(lz_manifest *manifest) {
  lz_arena_release(&manifest->arena);
  free(manifest->weights.items);
  free(manifest->inputs.items);
  free(manifest->outputs.items);
  free(manifest->checks.items);
  *manifest = (lz_manifest){0};
}
