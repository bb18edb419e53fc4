// The tuned CPU path: C kernels that XLA calls through its FFI, and the pass that places them.
#ifndef LZ_BACKENDS_CPU_KERNELS_H_
#define LZ_BACKENDS_CPU_KERNELS_H_

#include "backends/xla/pjrt/client.h"
#include "ir/program.h"

// Call once for a CPU client, before it compiles a program of lz_kernels_place.
LZ_MUST_USE lz_status lz_kernels_register(lz_client *client);

// Makes a program with the same parameters and outputs that calls the kernels wherever they apply. Composite
// nodes that no kernel takes are left as they are.
LZ_MUST_USE lz_status lz_kernels_place(const lz_program *source, lz_program **out_program);

#endif  // LZ_BACKENDS_CPU_KERNELS_H_
