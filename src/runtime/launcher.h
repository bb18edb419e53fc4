// Each device has a thread that runs its jobs in order, so that the next step is recorded meanwhile even
// where launching blocks, as it does on the CPU and on CUDA. Thread-safe.
#ifndef LZ_RUNTIME_LAUNCHER_H_
#define LZ_RUNTIME_LAUNCHER_H_

#include "runtime/job.h"
#include "tensor/transfer.h"

typedef struct lz_launcher lz_launcher;

// Lasts as long as the process.
LZ_MUST_USE lz_status lz_launcher_create(int device, bool is_accelerator, lz_launcher **out_launcher);

// Takes over the job; call under the device's lock. If the device is idle, and the job no more than
// `most_work_here` and for the executor, it is run at once: waking a thread would take longer.
void lz_launcher_submit(lz_launcher *launcher, lz_job *job, double most_work_here);
// Lets a job that was submitted as held go on, and takes over the veto, which may be NULL.
void lz_launcher_let_go(lz_launcher *launcher, lz_job *job, lz_status veto);
bool lz_launcher_is_idle(lz_launcher *launcher);

// A job that reads this promised array waits until it is delivered. Delivering takes over a reference, and
// poisons the array if it has a failure.
void lz_launcher_expect(lz_launcher *launcher, lz_array *array);
void lz_launcher_deliver(lz_launcher *launcher, lz_array *array);
// Waits as lz_monitor_poll does, until the array is no longer promised.
bool lz_launcher_poll(lz_launcher *launcher, const lz_array *array);

// The first error of the finished jobs that nobody has been told of; later ones are dropped. Those that
// another living thread caused are left for it, unless `of_any_thread`. A held job's error is left until
// somebody has waited for the job, so that all processes raise it at the same line, however fast each is.
LZ_MUST_USE lz_status lz_launcher_take_error(lz_launcher *launcher, bool of_any_thread);

// These wait, so hold no lock. They fail only when interrupted.
// Until another job would not put the host too far ahead of the device.
LZ_MUST_USE lz_status lz_launcher_await_room(lz_launcher *launcher, bool is_early);
// Until the jobs submitted so far have finished, and no array is expected.
LZ_MUST_USE lz_status lz_launcher_await_all(lz_launcher *launcher);
// A read that has ended a step counts as a sync even if that step is already done.
LZ_MUST_USE lz_status lz_launcher_await_snapshot(lz_launcher *launcher, const lz_snapshot *snapshot,
                                                 bool has_ended_step);

#endif  // LZ_RUNTIME_LAUNCHER_H_
