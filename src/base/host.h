// What the core asks of the process around it: the callbacks of lz_host, and threads.
#ifndef LZ_BASE_HOST_H_
#define LZ_BASE_HOST_H_

#include <pthread.h>

#include "base/status.h"

// Interned, and empty if the host cannot tell. Hold no lock, here or for a warning.
const char *lz_host_user_line(void);
void lz_host_warn(const char *message);
// As lz_host describes. Hold no lock.
bool lz_host_all_gather(const int64_t *words, int count, int64_t *out_words, int out_count);

static inline const char *lz_line_or_unknown(const char *line) { return *line ? line : "an unknown line"; }

// A mutex with its condition.
typedef struct lz_monitor {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
} lz_monitor;

void lz_monitor_init(lz_monitor *monitor);
static inline void lz_monitor_lock(lz_monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
static inline void lz_monitor_unlock(lz_monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
static inline void lz_monitor_notify(lz_monitor *monitor) { pthread_cond_broadcast(&monitor->changed); }
// Under the monitor. Cannot be interrupted.
static inline void lz_monitor_wait(lz_monitor *monitor) {
  pthread_cond_wait(&monitor->changed, &monitor->mutex);
}

// Waits until `done`, which is called under the monitor, but only for a twentieth of a second. Hold no lock.
bool lz_monitor_poll(lz_monitor *monitor, bool (*done)(const void *), const void *context);
// The same until the host interrupts.
LZ_MUST_USE lz_status lz_monitor_await(lz_monitor *monitor, bool (*done)(const void *), const void *context);

// While the user's thread records beside a run, the run leaves it a core: a worker that lost its own in the
// middle of a task would hold up the others. A claim lapses soon, since that thread may turn to other things.
void lz_host_claim_core(void);
void lz_host_release_core(void);
bool lz_host_has_core(void);

// The operating system's number for the calling thread.
int lz_thread_id(void);
bool lz_thread_is_alive(int id);

enum { LZ_SHALLOW_STACK = 4 << 20, LZ_STACK_FOR_XLA = 256 << 20 };

// Starts a detached thread that takes no signals.
LZ_MUST_USE lz_status lz_thread_start(const char *name, size_t stack_bytes, void *(*run)(void *),
                                      void *context);

#endif  // LZ_BASE_HOST_H_
