#include "runtime/launcher.h"

#include <stdlib.h>

#include "base/debug.h"
#include "base/sites.h"
#include "base/trace.h"

// One runs and one waits. More would only hold more inputs in memory. Early launches are only parts of a
// step.
enum { kMostUnfinished = 2, kMostUnfinishedEarly = 4 };

// Beyond this, one kernel may outlast all that the host has to do, and would be a core short throughout.
static const double kMostWorkBesideHost = 1e10;

struct lz_launcher {
  int device;
  bool is_accelerator;
  pthread_mutex_t buffers;  // Held to launch a job, and to replace the buffers of one that has failed.

  lz_monitor monitor;
  lz_job *oldest, *newest;  // The unfinished jobs.
  lz_job *next_to_launch;
  int running;         // Launched, and not finished.
  atomic_int waiting;  // How many threads other than its own.
  _Atomic int64_t submitted, finished;
  atomic_int promises;      // Arrays that the host still owes.
  _Atomic int64_t awaited;  // So many jobs have been waited for.
  LZ_LIST(struct untold {
    lz_failure *failure;  // Retained.
    int64_t due;          // Once so many jobs have been waited for.
  })
  untold;
};

static bool leaves_a_core(const lz_job *job) {
  return job && job->is_early && job->compiled->work <= kMostWorkBesideHost;
}

// Under the monitor.
static bool can_launch(const lz_launcher *launcher, const lz_job *job) {
  for (int i = 0; job && launcher->promises && i < job->run.input_count; i++) {
    const lz_array *input = job->inputs[i];
    if (input && input->is_from_host && input->state == LZ_ARRAY_PROMISED) return false;
  }
  return job && !job->is_held;
}

// These two are called under the monitor, and leave it while they work.
static void launch_next(lz_launcher *launcher) {
  lz_job *job = launcher->next_to_launch;
  launcher->next_to_launch = job->next;
  lz_monitor_unlock(&launcher->monitor);
  pthread_mutex_lock(&launcher->buffers);
  lz_job_launch(job);
  pthread_mutex_unlock(&launcher->buffers);
  lz_monitor_lock(&launcher->monitor);
  launcher->running++;
}

static void finish_oldest(lz_launcher *launcher) {
  lz_job *job = launcher->oldest;
  lz_monitor_unlock(&launcher->monitor);
  lz_job_wait(job);
  bool replaces_buffers = job->failure != NULL;
  if (replaces_buffers) pthread_mutex_lock(&launcher->buffers);
  lz_job_settle(job);
  lz_monitor_lock(&launcher->monitor);
  // Together, so that whoever sees an output also sees the error.
  lz_job_publish(job);
  if (replaces_buffers) pthread_mutex_unlock(&launcher->buffers);
  const int64_t due = job->compiled->backend->cluster ? launcher->finished + 1 : 0;
  for (int i = 0; i < job->failures.count; i++)
    LZ_PUSH(launcher->untold, (struct untold){lz_failure_retain(job->failures.items[i]), due});
  launcher->oldest = job->next;
  // Before the next run starts, since whoever waits may now have to record.
  if (launcher->waiting && leaves_a_core(job->next)) lz_host_claim_core();
  lz_job_release(job);
  launcher->running--;
  launcher->finished++;
}

// On the CPU two runs would compete for the cores, so one thread takes each job from start to end. An
// accelerator's next launch overlaps its current run, which another thread waits for.
static void *launch_jobs(void *context) {
  lz_launcher *launcher = context;
  lz_monitor_lock(&launcher->monitor);
  for (;;) {
    while (!can_launch(launcher, launcher->next_to_launch)) lz_monitor_wait(&launcher->monitor);
    launch_next(launcher);
    if (!launcher->is_accelerator) finish_oldest(launcher);
    lz_monitor_notify(&launcher->monitor);
  }
  return NULL;
}

static void *finish_jobs(void *context) {
  lz_launcher *launcher = context;
  lz_monitor_lock(&launcher->monitor);
  for (;;) {
    while (!launcher->running) lz_monitor_wait(&launcher->monitor);
    finish_oldest(launcher);
    lz_monitor_notify(&launcher->monitor);
  }
  return NULL;
}

lz_status lz_launcher_create(int device, bool is_accelerator, lz_launcher **out_launcher) {
  lz_launcher *launcher = lz_alloc(sizeof(lz_launcher));
  launcher->device = device;
  launcher->is_accelerator = is_accelerator;
  pthread_mutex_init(&launcher->buffers, NULL);
  lz_monitor_init(&launcher->monitor);
  *out_launcher = launcher;  // Even on failure, since the first thread may have it.
  LZ_TRY(lz_thread_start("lazuli-launch", LZ_STACK_FOR_XLA, launch_jobs, launcher));
  return is_accelerator ? lz_thread_start("lazuli-finish", LZ_STACK_FOR_XLA, finish_jobs, launcher) : NULL;
}

void lz_launcher_submit(lz_launcher *launcher, lz_job *job, double most_work_here) {
  lz_monitor_lock(&launcher->monitor);
  bool runs_here = !launcher->oldest && !job->compiled->backend->compile_is_slow &&
                   job->compiled->work <= most_work_here && can_launch(launcher, job);
  *(launcher->oldest ? &launcher->newest->next : &launcher->oldest) = job;
  launcher->newest = job;
  if (!launcher->next_to_launch) launcher->next_to_launch = job;
  launcher->submitted++;
  if (runs_here) {
    lz_host_release_core();
    launch_next(launcher);
    finish_oldest(launcher);
  } else if (leaves_a_core(job)) {
    lz_host_claim_core();
  }
  // The launcher's own thread waits too, and is worth waking only if it has work.
  if (!runs_here || launcher->waiting) lz_monitor_notify(&launcher->monitor);
  lz_monitor_unlock(&launcher->monitor);
}

void lz_launcher_let_go(lz_launcher *launcher, lz_job *job, lz_status veto) {
  lz_monitor_lock(&launcher->monitor);
  job->veto = veto;
  job->is_held = false;
  lz_monitor_notify(&launcher->monitor);
  lz_monitor_unlock(&launcher->monitor);
}

bool lz_launcher_is_idle(lz_launcher *launcher) { return launcher->finished == launcher->submitted; }

void lz_launcher_expect(lz_launcher *launcher, lz_array *array) {
  array->is_from_host = true;
  launcher->promises++;
}

void lz_launcher_deliver(lz_launcher *launcher, lz_array *array) {
  array->device = launcher->device;
  lz_array_recount(array);
  lz_monitor_lock(&launcher->monitor);
  array->state = array->failure ? LZ_ARRAY_POISONED : LZ_ARRAY_READY;
  lz_array_release(array);
  launcher->promises--;
  lz_monitor_notify(&launcher->monitor);
  lz_monitor_unlock(&launcher->monitor);
}

static bool has_arrived(const void *array) { return ((const lz_array *)array)->state != LZ_ARRAY_PROMISED; }

bool lz_launcher_poll(lz_launcher *launcher, const lz_array *array) {
  launcher->waiting++;
  const bool is_computed = lz_monitor_poll(&launcher->monitor, has_arrived, array);
  launcher->waiting--;
  return is_computed;
}

lz_status lz_launcher_take_error(lz_launcher *launcher, bool of_any_thread) {
  lz_status error = NULL;
  lz_monitor_lock(&launcher->monitor);
  int kept = 0;
  for (int i = 0; i < launcher->untold.count; i++) {
    lz_failure *failure = launcher->untold.items[i].failure;
    int thread = failure->thread;
    if (!failure->is_told && !of_any_thread &&
        (launcher->untold.items[i].due > launcher->awaited ||
         (thread && thread != lz_thread_id() && lz_thread_is_alive(thread)))) {
      launcher->untold.items[kept++] = launcher->untold.items[i];
      continue;
    }
    if (!error && !failure->is_told) error = lz_failure_tell(failure);
    failure->is_told = true;
    lz_failure_release(failure);
  }
  launcher->untold.count = kept;
  lz_monitor_unlock(&launcher->monitor);
  return error;
}

typedef struct milestone {
  const lz_launcher *launcher;
  int64_t finished;
  bool includes_promises;
} milestone;

static bool is_reached(const void *context) {
  const milestone *goal = context;
  return goal->launcher->finished >= goal->finished && !(goal->includes_promises && goal->launcher->promises);
}

typedef struct condition {
  bool (*done)(const void *);
  const void *context;
} condition;

static bool is_met_or_gives_way(const void *context) {
  const condition *awaited = context;
  if (awaited->done(awaited->context)) return true;
  lz_host_release_core();
  return false;
}

// The user's line is asked for first, while the device is busy anyway.
static lz_status await_at_line(lz_launcher *launcher, const char *name, bool is_sync,
                               bool (*done)(const void *), const void *context) {
  int64_t start_ns = lz_now_ns();
  const char *line = is_sync || lz_trace_is_on() ? lz_host_user_line() : NULL;
  launcher->waiting++;
  lz_status status = lz_monitor_await(&launcher->monitor, is_met_or_gives_way, &(condition){done, context});
  launcher->waiting--;
  lz_trace_add((lz_trace_event){LZ_TRACE_WAIT, launcher->device, name, line, .start_ns = start_ns});
  if (is_sync && lz_site_add(LZ_SITE_SYNC, name, line, lz_now_ns() - start_ns, NULL) == 1 && lz_debug_is_on())
    lz_debug_print("lazuli: the host stops for the device at %s (a %s)\n", lz_line_or_unknown(line), name);
  return status;
}

lz_status lz_launcher_await_room(lz_launcher *launcher, bool is_early) {
  milestone room = {launcher,
                    launcher->submitted - ((is_early ? kMostUnfinishedEarly : kMostUnfinished) - 1)};
  if (!is_reached(&room)) LZ_TRY(await_at_line(launcher, "queue", false, is_reached, &room));
  launcher->awaited = lz_max64(launcher->awaited, room.finished);
  return NULL;
}

lz_status lz_launcher_await_all(lz_launcher *launcher) {
  milestone idle = {launcher, launcher->submitted, .includes_promises = true};
  if (!is_reached(&idle)) LZ_TRY(await_at_line(launcher, "wait", true, is_reached, &idle));
  launcher->awaited = idle.finished;
  return NULL;
}

static bool is_computed(const void *snapshot) { return lz_snapshot_is_computed(snapshot); }

lz_status lz_launcher_await_snapshot(lz_launcher *launcher, const lz_snapshot *snapshot,
                                     bool has_ended_step) {
  if (!has_ended_step && is_computed(snapshot)) return NULL;
  LZ_TRY(await_at_line(launcher, "read", true, is_computed, snapshot));
  if (has_ended_step) launcher->awaited = launcher->submitted;
  return NULL;
}
