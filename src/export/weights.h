// An export's safetensors file.
#ifndef LZ_EXPORT_WEIGHTS_H_
#define LZ_EXPORT_WEIGHTS_H_

#include "export/manifest.h"

// Points each weight at its bytes in the file, after checking its type and its checksum.
LZ_MUST_USE lz_status lz_weights_locate(lz_bytes file, lz_manifest_tensors *weights);

#endif  // LZ_EXPORT_WEIGHTS_H_
