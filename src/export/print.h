// From a draft to an export's program. Call under the draft's lock.
#ifndef LZ_EXPORT_PRINT_H_
#define LZ_EXPORT_PRINT_H_

#include "step/recipe.h"

// `inputs` are the draft's, in their order. The result starts as zero, and is released after a failure too.
LZ_MUST_USE lz_status lz_draft_print(const lz_draft *draft, const lz_tensor *inputs, const lz_tensor *outputs,
                                     int output_count, lz_export_program *out_program);

#endif  // LZ_EXPORT_PRINT_H_
