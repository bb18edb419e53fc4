// Programs as files, for another process to compile for a TPU. Thread-safe.
#ifndef LZ_BACKENDS_XLA_OFFLINE_H_
#define LZ_BACKENDS_XLA_OFFLINE_H_

#include "ir/program.h"

// As lz_offline_write_programs describes. `step_count` says how many steps have ended.
void lz_offline_choose(const char *folder, int64_t (*step_count)(void));
bool lz_offline_is_on(void);
// Does nothing unless it is on.
LZ_MUST_USE lz_status lz_offline_write(const lz_program *program);
// As lz_offline_compiler_create and lz_offline_compile describe.
LZ_MUST_USE lz_status lz_offline_open(const char *plugin_path, const char *topology,
                                      lz_topology *out_topology, lz_offline_compiler **out_compiler);
LZ_MUST_USE lz_status lz_offline_compile_file(lz_offline_compiler *compiler, const char *text,
                                              lz_program_memory *out_memory);

#endif  // LZ_BACKENDS_XLA_OFFLINE_H_
