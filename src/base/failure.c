#include "base/failure.h"

#include <stdlib.h>

#include "base/memory.h"

static _Atomic int64_t count;

int64_t lz_failure_count(void) { return count; }

lz_failure *lz_failure_create(lz_status status, int thread) {
  count++;
  lz_failure *failure = lz_alloc(sizeof(lz_failure));
  *failure = (lz_failure){.references = 1, .status = status, .thread = thread};
  return failure;
}

lz_failure *lz_failure_retain(lz_failure *failure) {
  if (failure) failure->references++;
  return failure;
}

void lz_failure_release(lz_failure *failure) {
  if (!failure || atomic_fetch_sub(&failure->references, 1) > 1) return;
  lz_status_release(failure->status);
  free(failure);
}

lz_status lz_failure_tell(lz_failure *failure) {
  failure->is_told = true;
  return lz_status_copy(failure->status);
}
