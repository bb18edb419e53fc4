// From a capture to an export's program. Call under the capture's lock.
#ifndef LZ_EXPORT_PRINT_H_
#define LZ_EXPORT_PRINT_H_

#include "runtime/capture.h"

// `inputs` are the capture's, in their order. The result starts as zero, and is released after a failure too.
LZ_MUST_USE lz_status lz_capture_print(const lz_capture *capture, const lz_tensor *inputs,
                                       const lz_tensor *outputs, int output_count,
                                       lz_export_program *out_program);

#endif  // LZ_EXPORT_PRINT_H_
