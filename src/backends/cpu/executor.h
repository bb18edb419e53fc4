// Runs an executable.
#ifndef LZ_BACKENDS_CPU_EXECUTOR_H_
#define LZ_BACKENDS_CPU_EXECUTOR_H_

#include "backends/cpu/backend.h"

// As a backend's `launch`. It is done when this returns.
LZ_MUST_USE lz_status lz_execute(lz_run *run, lz_xla_starter start_xla);

#endif  // LZ_BACKENDS_CPU_EXECUTOR_H_
