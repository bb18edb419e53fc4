// From a program to its executable: loaded from the disk cache, or else compiled and saved there.
#ifndef LZ_BACKENDS_XLA_COMPILE_H_
#define LZ_BACKENDS_XLA_COMPILE_H_

#include "backends/xla/lower.h"
#include "backends/xla/pjrt/client.h"
#include "base/hash.h"
#include "ir/program.h"

typedef struct lz_compiler {
  lz_client *client;
  lz_lowering lowering;
  lz_hash128 identity;  // The client's.
} lz_compiler;

// Blocks. From any thread. Only a partitioned program gets a digest, as lz_prepared describes it.
LZ_MUST_USE lz_status lz_compile(const lz_compiler *compiler, const lz_program *program,
                                 lz_pjrt_executable **out_executable, bool *out_was_on_disk,
                                 uint64_t *out_digest);

#endif  // LZ_BACKENDS_XLA_COMPILE_H_
