// What models.c and model_programs.c share.
#ifndef LZ_API_MODELS_H_
#define LZ_API_MODELS_H_

#include "api/replay.h"
#include "api/runtime.h"
#include "export/signature.h"

struct lz_model {
  lz_manifest manifest;
  lz_device *device;
  pthread_mutex_t mutex;  // Held for a run, which may update weights.

  // If it runs as its program:
  lz_signature signature;
  lz_compiled *compiled;
  lz_array **weights;

  // If it runs as its calls:
  lz_replay replay;
  lz_tensor *arguments;  // The weights, which it owns, and then room for a run's inputs.
};

// For verified files.
LZ_MUST_USE lz_status lz_model_load_program(lz_model *model, const lz_export_files *files);
// For inputs that fit the manifest. The outputs are the caller's to release, also after a failure.
LZ_MUST_USE lz_status lz_model_run_program(lz_model *model, const lz_tensor *inputs, lz_generator *generator,
                                           lz_outputs *out_outputs);

#endif  // LZ_API_MODELS_H_
