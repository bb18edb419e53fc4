// The CPU's own backend, the executor. It calls kernels that were compiled with Lazuli, so preparing a
// program takes a few linear passes and no compiler.
#ifndef LZ_BACKENDS_CPU_BACKEND_H_
#define LZ_BACKENDS_CPU_BACKEND_H_

#include "ir/backend.h"
#include "ir/program.h"

typedef lz_status (*lz_xla_starter)(lz_backend **out_backend);

// Unless it `is_tuned`, the plain evaluator computes everything.
lz_backend *lz_cpu_backend_create(int device_count, bool is_tuned, lz_xla_starter start_xla);

// The instructions that the tuned executor would run. Release the text with free().
LZ_MUST_USE lz_status lz_cpu_print(const lz_program *program, char **out_text);

#endif  // LZ_BACKENDS_CPU_BACKEND_H_
