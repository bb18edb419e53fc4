// An error that is found after the call that caused it has returned. Whatever it has touched shares it, and
// it is raised at least once. Thread-safe.
#ifndef LZ_BASE_FAILURE_H_
#define LZ_BASE_FAILURE_H_

#include <stdatomic.h>

#include "base/status.h"

typedef struct lz_failure {
  atomic_int references;
  lz_status status;
  int thread;  // The lz_thread_id that caused it, or 0 if it is for any thread to hear of.
  atomic_bool is_told;
} lz_failure;

// How many there have been.
int64_t lz_failure_count(void);

// Takes over the status.
lz_failure *lz_failure_create(lz_status status, int thread);
// Both accept NULL.
lz_failure *lz_failure_retain(lz_failure *failure);
void lz_failure_release(lz_failure *failure);
// A copy of its status, for the user.
LZ_MUST_USE lz_status lz_failure_tell(lz_failure *failure);

#endif  // LZ_BASE_FAILURE_H_
