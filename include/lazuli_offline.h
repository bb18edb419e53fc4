// TPUs: starting and joining them, and compiling for one that is not there.
#ifndef LAZULI_OFFLINE_H_
#define LAZULI_OFFLINE_H_

#include "lazuli.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Starting and joining ----

// Makes starting fail unless the plugin is for `platform`: "cpu", "cuda" or "tpu". Any other name only rules
// out the CPU's, and NULL nothing. A "tpu" plugin gets a TPU's options, with Lazuli's `version` among them.
LZ_API void lz_runtime_expect(const char *platform, const char *version);
// XLA's number for the device, which no other device of the job has.
LZ_API LZ_MUST_USE lz_status lz_device_id(int device, int *out_id);
// For a plugin that finds the other processes by itself, and numbers them in its own way. Takes the
// lz_device_id of each process's first device, in the order that lz_collective_join is to number them. Call
// it once, before any collective.
LZ_API LZ_MUST_USE lz_status lz_runtime_join(const int *device_ids, int count);

// ---- Compiling for a TPU without one ----
//
// One process runs its steps on any device, and writes them down as a TPU would get them. Another compiles
// those files, since libtpu may abort.

// From here on, operators are recorded as for a TPU, and each new program is also written to
// `folder`/<step>-<hash>.mlir, where steps count from 1. A file appears whole or not at all. NULL stops this.
LZ_API void lz_offline_write_programs(const char *folder);

// Lasts as long as the process.
typedef struct lz_offline_compiler lz_offline_compiler;

typedef struct lz_topology {
  int device_count;
  char device_kind[64];  // Such as "TPU v5 lite".
} lz_topology;

// Loads the plugin, for a topology such as "v5e:2x2". Set TPU_SKIP_MDS_QUERY=1 first, or libtpu asks a
// metadata server. An unknown topology is LZ_INVALID_ARGUMENT.
LZ_API LZ_MUST_USE lz_status lz_offline_compiler_create(const char *plugin_path, const char *topology,
                                                        lz_topology *out_topology,
                                                        lz_offline_compiler **out_compiler);

// What a program takes of each device's memory, in bytes.
typedef struct lz_program_memory {
  int64_t inputs, outputs;
  int64_t shared;  // Counted in both: the inputs that outputs overwrite.
  int64_t scratch, code;
} lz_program_memory;

// Takes the contents of one of those files.
LZ_API LZ_MUST_USE lz_status lz_offline_compile(lz_offline_compiler *compiler, const char *text,
                                                lz_program_memory *out_memory);

#ifdef __cplusplus
}
#endif

#endif  // LAZULI_OFFLINE_H_
