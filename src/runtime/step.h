// From a recording's pending values to the job that computes them. Call under the device's lock.
#ifndef LZ_RUNTIME_STEP_H_
#define LZ_RUNTIME_STEP_H_

#include "runtime/job.h"
#include "tensor/storage.h"

// Plans the checks, and the values of one storage or, if `only` is NULL, of all. Returns the error flags, or
// NULL if there are no checks.
lz_value lz_step_plan(lz_plan *plan, lz_recording *recording, lz_storage *only, lz_numerics numerics);
// Plans every pending value only to look at it, and so changes nothing in the recording.
void lz_step_preview(lz_plan *plan, const lz_recording *recording, lz_numerics numerics);
// Takes over `compiled`, which is the plan's, and gives each of those storages the job's promised arrays. The
// plan may be the padded form of that one.
lz_job *lz_step_commit(const lz_plan *plan, lz_recording *recording, lz_storage *only, lz_value flags,
                       lz_compiled *compiled);
// For a plan of the error flags alone, whose inputs are ready. Takes over `compiled`, and runs it on this
// thread with no effect on the recording.
bool lz_step_checks_pass(const lz_plan *plan, int device, lz_compiled *compiled);

#endif  // LZ_RUNTIME_STEP_H_
