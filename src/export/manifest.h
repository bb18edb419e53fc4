// What an export's manifest.json says. docs/export.md defines the format.
#ifndef LZ_EXPORT_MANIFEST_H_
#define LZ_EXPORT_MANIFEST_H_

#include "base/shape.h"
#include "export/json.h"

#define LZ_MANIFEST_FILE "manifest.json"

typedef struct lz_manifest_tensor {
  lz_port port;
  lz_type type;
  uint32_t crc32;    // Of a saved weight.
  const char *data;  // The same, once lz_weights_locate has found it.
} lz_manifest_tensor;

typedef struct lz_manifest_check {
  lz_code code;
  const char *message;
} lz_manifest_check;

typedef struct lz_manifest_file {
  const char *file;
  int64_t bytes;
  uint32_t crc32;
} lz_manifest_file;

typedef LZ_LIST(lz_manifest_tensor) lz_manifest_tensors;

// Zero is empty.
typedef struct lz_manifest {
  lz_arena arena;                         // Has its strings.
  lz_manifest_file program, tpu_program;  // The second has no file in an older export, or with a refusal.
  lz_manifest_file calls;    // Has no file in version 1, or if the model could not be written as calls.
  bool is_dynamic;           // An input may have other sizes than those of the programs.
  const char *tpu_refusal;   // Why a TPU cannot run it, or NULL.
  const char *weights_file;  // NULL if the weights were left out.
  lz_manifest_tensors weights, inputs, outputs;
  uint64_t draw_count;
  LZ_LIST(lz_manifest_check) checks;
} lz_manifest;

// Release the manifest after a failure too.
LZ_MUST_USE lz_status lz_manifest_parse(lz_bytes text, lz_manifest *out_manifest);
void lz_manifest_release(lz_manifest *manifest);

// Counts the weights and then the inputs.
static inline const lz_port *lz_manifest_argument(const lz_manifest *manifest, int index) {
  int count = manifest->weights.count;
  return index < count ? &manifest->weights.items[index].port : &manifest->inputs.items[index - count].port;
}

// False unless it is a list of sizes that a tensor may have.
bool lz_shape_from_json(const lz_json *sizes, lz_shape *out_shape);
// False unless it is PyTorch's name for one.
bool lz_dtype_from_json(const lz_json *name, lz_dtype *out_dtype);

// Whether a tensor has the port's dtype, and sizes within its bounds. `role` is such as "input".
LZ_MUST_USE lz_status lz_port_check(const lz_port *port, const char *role, int index,
                                    const lz_tensor *tensor);

#endif  // LZ_EXPORT_MANIFEST_H_
