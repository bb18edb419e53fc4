// What lazuli.h offers for counting a device's memory, and for freeing what no tensor has.
#include <malloc.h>

#include "api/runtime.h"
#include "backends/cpu/buffer.h"
#include "backends/xla/backend.h"
#include "base/usage.h"

void lz_runtime_release_memory(void) {
  if (lz_runtime_is_forked()) return;
  lz_cpu_memory_trim();
  malloc_trim(0);
}

lz_status lz_device_memory_stats(int device, lz_memory_stats *out_stats) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  const lz_backend *backend = found->recording.backend;
  const int count = lz_runtime_is_spmd() ? backend->device_count : 1;
  lz_pool all = {0};
  for (int i = device; backend->is_accelerator && i < device + count; i++) {
    const lz_pool own = lz_client_pool(lz_xla_client(backend), i);
    all = (lz_pool){all.used + own.used, all.bytes + own.bytes, all.limit + own.limit};
  }
  *out_stats = lz_usage_read(device, lz_cpu_memory_kept(), all.bytes);
  out_stats->limit = backend->is_accelerator ? all.limit : lz_memory_capacity();
  out_stats->free = lz_max64(all.limit - all.used, 0);
  return NULL;
}

lz_status lz_device_reset_memory_stats(int device, bool peaks, bool totals) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  if (peaks) lz_usage_reset_peaks(device);
  if (totals) lz_usage_reset_totals(device);
  return NULL;
}
