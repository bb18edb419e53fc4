#include "base/host.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/metrics.h"
#include "base/names.h"

enum { kPollNs = 50000000, kClaimNs = 20000000, kSecondNs = 1000000000 };

static void (*_Atomic user_line)(char *, size_t);
static bool (*_Atomic interrupted)(void);
static void (*_Atomic warn)(const char *);
static bool (*_Atomic all_gather)(const int64_t *, int, int64_t *, int);
static _Atomic int64_t claim_end_ns;

void lz_runtime_set_host(const lz_host *host) {
  user_line = host ? host->user_line : NULL;
  interrupted = host ? host->interrupted : NULL;
  warn = host ? host->warn : NULL;
  all_gather = host ? host->all_gather : NULL;
}

const char *lz_host_user_line(void) {
  char line[1024] = "";
  void (*ask)(char *, size_t) = user_line;
  if (ask) ask(line, sizeof(line));
  return lz_name_intern(line);
}

void lz_host_warn(const char *message) {
  void (*tell)(const char *) = warn;
  if (tell) {
    tell(message);
  } else {
    fprintf(stderr, "lazuli: %s\n", message);
  }
}

bool lz_host_all_gather(const int64_t *words, int count, int64_t *out_words, int out_count) {
  bool (*gather)(const int64_t *, int, int64_t *, int) = all_gather;
  return gather && gather(words, count, out_words, out_count);
}

void lz_monitor_init(lz_monitor *monitor) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&monitor->changed, &attributes);
  pthread_condattr_destroy(&attributes);
  pthread_mutex_init(&monitor->mutex, NULL);
}

bool lz_monitor_poll(lz_monitor *monitor, bool (*done)(const void *), const void *context) {
  int64_t until = lz_now_ns() + kPollNs;
  struct timespec deadline = {until / kSecondNs, until % kSecondNs};
  lz_monitor_lock(monitor);
  bool finished = done(context);
  while (!finished && pthread_cond_timedwait(&monitor->changed, &monitor->mutex, &deadline) == 0) {
    finished = done(context);
  }
  lz_monitor_unlock(monitor);
  return finished;
}

lz_status lz_monitor_await(lz_monitor *monitor, bool (*done)(const void *), const void *context) {
  while (!lz_monitor_poll(monitor, done, context)) {
    bool (*ask)(void) = interrupted;
    if (ask && ask()) return lz_status_create(LZ_INTERRUPTED, "interrupted while waiting for the device");
  }
  return NULL;
}

void lz_host_claim_core(void) { claim_end_ns = lz_now_ns() + kClaimNs; }

void lz_host_release_core(void) {
  if (claim_end_ns) claim_end_ns = 0;
}

bool lz_host_has_core(void) {
  int64_t end_ns = claim_end_ns;
  return end_ns && lz_now_ns() < end_ns;
}

int lz_thread_id(void) {
  static _Thread_local int id;
  if (!id) id = gettid();
  return id;
}

bool lz_thread_is_alive(int id) { return tgkill(getpid(), id, 0) == 0; }

lz_status lz_thread_start(const char *name, size_t stack_bytes, void *(*run)(void *), void *context) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread = 0;
  int error = pthread_create(&thread, &attributes, run, context);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (error) return lz_status_create(LZ_UNAVAILABLE, "cannot start the thread %s: %s", name, strerror(error));
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return NULL;
}
