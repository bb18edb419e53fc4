// What lazuli.h offers for memory that no tensor has.
#include <malloc.h>

#include "api/runtime.h"
#include "backends/cpu/buffer.h"

void lz_runtime_release_memory(void) {
  if (lz_runtime_is_forked()) return;
  lz_cpu_memory_trim();
  malloc_trim(0);
}
