// One run of a compiled step.
#ifndef LZ_RUNTIME_JOB_H_
#define LZ_RUNTIME_JOB_H_

#include "runtime/cache.h"

typedef struct lz_job_input {
  lz_array *array;  // Retained; or NULL for a host number:
  lz_dtype dtype;
  lz_bits bits;
} lz_job_input;

typedef struct lz_job {
  struct lz_job *next;
  lz_compiled *compiled;
  int input_count, output_count, check_count;
  lz_job_input *inputs;
  lz_array **outputs;  // Retained.
  lz_check *checks;    // Only for their messages.
  int verdict_output;  // If there are checks: the output that is 1 + the first that failed, or 0.

  lz_status error;
  int device;
  int64_t launched_ns;
  int width;         // How many devices run it.
  lz_event *done[];  // One for each.
} lz_job;

// Takes over `compiled`, and promises the outputs. `verdict` is NULL if the graph has no checks.
lz_job *lz_job_create(const lz_plan *plan, lz_value verdict, lz_compiled *compiled, lz_client *client);
void lz_job_release(lz_job *job);

// The buffers of recent host numbers. An upload costs as much as recording dozens of operators, and most
// numbers recur, within a step or from one to the next. One thread at a time.
typedef struct lz_scalar_buffers {
  struct lz_scalar_buffer {
    lz_dtype dtype;
    lz_bits bits;
    lz_buffer *buffer;
  } slots[1024];
} lz_scalar_buffers;

// Starts it on the device, after every job that it reads from was started. A failure is kept for
// lz_job_finish. `scalars` has an entry for each of the job's devices.
void lz_job_launch(lz_job *job, lz_client *client, int device, lz_scalar_buffers *scalars);
// Waits for the device. Returns why the run failed, which is also kept in `error`, or else the check that
// did.
LZ_MUST_USE lz_status lz_job_finish(lz_job *job, lz_client *client);
// Makes the outputs ready, or poisoned if the run failed.
void lz_job_publish(lz_job *job);

#endif  // LZ_RUNTIME_JOB_H_
