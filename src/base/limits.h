// How much of the machine this process may use.
#ifndef LZ_BASE_LIMITS_H_
#define LZ_BASE_LIMITS_H_

#include <inttypes.h>

#include "base/status.h"

// The least of what the affinity mask, the cgroups' quotas and PJRT_NPROC allow. Ranks share a host by the
// last.
int lz_usable_cores(void);
// The machine's memory, or its cgroups' if that is less.
int64_t lz_memory_capacity(void);
// How much more memory the process can have at the very most: the machine's, or its cgroups', less what it
// holds.
int64_t lz_memory_headroom(void);
// The error for that many bytes of the host's.
LZ_MUST_USE static inline lz_status lz_out_of_memory(int64_t bytes) {
  return lz_status_create(LZ_OUT_OF_MEMORY, "Out of memory allocating %" PRId64 " bytes", bytes);
}

#endif  // LZ_BASE_LIMITS_H_
