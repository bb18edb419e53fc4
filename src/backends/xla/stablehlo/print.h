// Prints a program as StableHLO text, in MLIR's generic form, which changes least between versions.
#ifndef LZ_BACKENDS_XLA_STABLEHLO_PRINT_H_
#define LZ_BACKENDS_XLA_STABLEHLO_PRINT_H_

#include "ir/program.h"

// The program must have passed lz_program_verify. Release the text with free().
LZ_MUST_USE lz_status lz_program_print(const lz_program *program, lz_target target, char **out_text);

#endif  // LZ_BACKENDS_XLA_STABLEHLO_PRINT_H_
