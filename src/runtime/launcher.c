#include "runtime/launcher.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/sites.h"
#include "base/trace.h"

// One runs and one waits. More would only hold more inputs in memory.
enum { kMostUnfinished = 2 };

struct lz_launcher {
  lz_client *client;
  int device;
  LZ_LIST(lz_scalar_buffers) scalars;  // For each device of the widest job so far.

  lz_monitor monitor;
  lz_job *oldest, *newest;  // The unfinished jobs.
  lz_job *next_to_launch;
  int running;  // Launched, and not finished.
  _Atomic int64_t submitted, finished;
  lz_status error;
};

// Both are called under the monitor, and leave it while they work.
static void launch_next(lz_launcher *launcher) {
  lz_job *job = launcher->next_to_launch;
  launcher->next_to_launch = job->next;
  lz_monitor_unlock(&launcher->monitor);
  while (launcher->scalars.count < job->width) LZ_PUSH(launcher->scalars, (lz_scalar_buffers){0});
  lz_job_launch(job, launcher->client, launcher->device, launcher->scalars.items);
  lz_monitor_lock(&launcher->monitor);
  launcher->running++;
}

static void finish_oldest(lz_launcher *launcher) {
  lz_job *job = launcher->oldest;
  lz_monitor_unlock(&launcher->monitor);
  lz_status error = lz_job_finish(job, launcher->client);
  lz_monitor_lock(&launcher->monitor);
  // Together, so that whoever sees an output also sees the error.
  lz_job_publish(job);
  if (launcher->error) {
    lz_status_release(error);
  } else {
    launcher->error = error;
  }
  launcher->oldest = job->next;
  lz_job_release(job);
  launcher->running--;
  launcher->finished++;
  lz_monitor_notify(&launcher->monitor);
}

// On the CPU two runs would compete for the cores, so one thread takes each job from start to end. An
// accelerator's next launch overlaps its current run, which another thread waits for.
static void *launch_jobs(void *context) {
  lz_launcher *launcher = context;
  bool also_finishes = lz_client_is_cpu(launcher->client);
  lz_monitor_lock(&launcher->monitor);
  for (;;) {
    while (!launcher->next_to_launch) lz_monitor_wait(&launcher->monitor);
    launch_next(launcher);
    also_finishes ? finish_oldest(launcher) : lz_monitor_notify(&launcher->monitor);
  }
  return NULL;
}

static void *finish_jobs(void *context) {
  lz_launcher *launcher = context;
  lz_monitor_lock(&launcher->monitor);
  for (;;) {
    while (!launcher->running) lz_monitor_wait(&launcher->monitor);
    finish_oldest(launcher);
  }
  return NULL;
}

lz_status lz_launcher_create(lz_client *client, int device, lz_launcher **out_launcher) {
  lz_launcher *launcher = lz_alloc(sizeof(lz_launcher));
  launcher->client = client;
  launcher->device = device;
  lz_monitor_init(&launcher->monitor);
  *out_launcher = launcher;  // Even on failure, since the first thread may have it.
  LZ_TRY(lz_thread_start("lazuli-launch", launch_jobs, launcher));
  return lz_client_is_cpu(client) ? NULL : lz_thread_start("lazuli-finish", finish_jobs, launcher);
}

void lz_launcher_submit(lz_launcher *launcher, lz_job *job) {
  lz_monitor_lock(&launcher->monitor);
  *(launcher->oldest ? &launcher->newest->next : &launcher->oldest) = job;
  launcher->newest = job;
  if (!launcher->next_to_launch) launcher->next_to_launch = job;
  launcher->submitted++;
  lz_monitor_notify(&launcher->monitor);
  lz_monitor_unlock(&launcher->monitor);
}

bool lz_launcher_is_idle(lz_launcher *launcher) { return launcher->finished == launcher->submitted; }

lz_status lz_launcher_take_error(lz_launcher *launcher) {
  lz_monitor_lock(&launcher->monitor);
  lz_status error = launcher->error;
  launcher->error = NULL;
  lz_monitor_unlock(&launcher->monitor);
  return error;
}

typedef struct milestone {
  const lz_launcher *launcher;
  int64_t finished;
} milestone;

static bool is_reached(const void *context) {
  const milestone *goal = context;
  return goal->launcher->finished >= goal->finished;
}

// The user's line is asked for first, while the device is busy anyway.
static lz_status await_at_line(lz_launcher *launcher, const char *name, bool is_sync,
                               bool (*done)(const void *), const void *context) {
  int64_t start_ns = lz_now_ns();
  const char *line = is_sync || lz_trace_is_on() ? lz_host_user_line() : NULL;
  lz_status status = lz_monitor_await(&launcher->monitor, done, context);
  lz_trace_add((lz_trace_event){LZ_TRACE_WAIT, launcher->device, name, line, .start_ns = start_ns});
  if (is_sync && lz_site_add(LZ_SITE_SYNC, name, line, lz_now_ns() - start_ns, NULL) == 1 &&
      lz_host_wants_debug())
    fprintf(stderr, "lazuli: the host stops for the device at %s (a %s)\n", lz_line_or_unknown(line), name);
  return status;
}

lz_status lz_launcher_await_room(lz_launcher *launcher) {
  milestone room = {launcher, launcher->submitted - (kMostUnfinished - 1)};
  return is_reached(&room) ? NULL : await_at_line(launcher, "queue", false, is_reached, &room);
}

lz_status lz_launcher_await_all(lz_launcher *launcher) {
  milestone idle = {launcher, launcher->submitted};
  return is_reached(&idle) ? NULL : await_at_line(launcher, "wait", true, is_reached, &idle);
}

static bool is_computed(const void *snapshot) { return lz_snapshot_is_computed(snapshot); }

lz_status lz_launcher_await_snapshot(lz_launcher *launcher, const lz_snapshot *snapshot,
                                     bool has_ended_step) {
  if (!has_ended_step && is_computed(snapshot)) return NULL;
  return await_at_line(launcher, "read", true, is_computed, snapshot);
}
