// One run of an executable: a step, a collective or an export's model.
#ifndef LZ_RUNTIME_JOB_H_
#define LZ_RUNTIME_JOB_H_

#include "runtime/cache.h"
#include "tensor/region.h"

typedef struct lz_job_output {
  lz_array *array;  // Retained.
  // The checks that it falls with, and whose failure leaves it as it was (tensor/undo.h). 0 is none.
  int born_after, written_after;
  // If it updates a storage: what that held, and where it goes. The region owns nothing.
  const lz_region_list *earlier;
  lz_region place;
  bool is_poisoned;
} lz_job_output;

typedef struct lz_job {
  struct lz_job *next;
  lz_compiled *compiled;
  int device;      // The first, if there are several.
  int thread;      // Who recorded it, or 0 if several did.
  bool is_early;   // The host goes on recording, and will wait for it only later.
  bool is_held;    // Until other processes have agreed to it (runtime/lockstep.h).
  lz_status veto;  // Why they have not. It then fails without running.
  lz_run run;

  // A replicated job has a row of these for each device. Otherwise there is one row, of arrays with a shard
  // on each.
  bool is_replicated;
  lz_array **inputs;  // Retained; NULL for a host number.
  lz_job_output *outputs;
  lz_array_padding *
      *paddings;  // What the executable expects of each input. NULL, or an entry that is, is exact.

  lz_check *checks;  // Their values are gone.
  int check_count, flags_output;
  lz_region_list *earlier;  // What its outputs point to.
  int earlier_count;

  int64_t launched_ns;
  bool reads_known_failure;  // An input was poisoned, and the user told of it, before the job was made.
  lz_failure *failure;       // Why the run itself failed.
  bool is_launched;
  LZ_LIST(lz_failure *) failures;  // All that there are to tell, once it has finished.
} lz_job;

static inline int lz_job_row_count(const lz_job *job) { return job->is_replicated ? job->run.width : 1; }

// Takes over `compiled`. The caller then sets each input and promises each output.
lz_job *lz_job_create(lz_compiled *compiled, int device, const lz_device_assignment *assignment,
                      int input_count, int output_count);
void lz_job_set_array(lz_job *job, int input, lz_array *array);
// Copies the padding.
void lz_job_set_padding(lz_job *job, int input, const lz_array_padding *padding);
void lz_job_set_number(lz_job *job, int input, lz_dtype dtype, lz_bits bits);
void lz_job_promise(lz_job *job, int output, const lz_type *type);
void lz_job_release(lz_job *job);

// Starts it, after every job that it reads from was started. A failure is kept for later.
void lz_job_launch(lz_job *job);
void lz_job_wait(lz_job *job);
// Finds which checks failed, and undoes what a failure has touched. Call for the jobs of a device in their
// order, and not during a later one's launch.
void lz_job_settle(lz_job *job);
// Makes each output ready or poisoned.
void lz_job_publish(lz_job *job);

// Does all four on this thread, for a job that is no step and whose inputs are computed. Hold no lock.
LZ_MUST_USE lz_status lz_job_run(lz_job *job);

#endif  // LZ_RUNTIME_JOB_H_
