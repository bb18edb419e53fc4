// The process's backends and devices, started on first use.
#ifndef LZ_API_RUNTIME_H_
#define LZ_API_RUNTIME_H_

#include "runtime/device.h"

// Starts the runtime if need be.
LZ_MUST_USE lz_status lz_runtime_device(int index, lz_device **out_device);

// Starts XLA too, if steps have had no need of it.
LZ_MUST_USE lz_status lz_runtime_xla(lz_backend **out_backend);

// The runtime's threads do not exist in a forked child, and its locks may be held forever, so there nothing
// is touched.
bool lz_runtime_is_forked(void);

// Settles whether eager mode starts on, unless lz_runtime_set_eager has.
LZ_MUST_USE lz_status lz_eager_read_environment(void);

// Of the GPU in use, or else the one that programs are written for, or else an H100.
int lz_runtime_compute_capability(void);

#endif  // LZ_API_RUNTIME_H_
