// Programs as files, for another process to compile for a TPU. Thread-safe.
#ifndef LZ_BACKENDS_XLA_OFFLINE_H_
#define LZ_BACKENDS_XLA_OFFLINE_H_

#include "ir/program.h"

// Does nothing unless lz_offline_write_programs has named a folder.
LZ_MUST_USE lz_status lz_offline_write(const lz_program *program);

#endif  // LZ_BACKENDS_XLA_OFFLINE_H_
