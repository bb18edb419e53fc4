// Each worker has a mailbox on a cache line of its own, so handing out work takes no lock.
#include "backends/cpu/thread_pool.h"

#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/limits.h"

// How long a worker waits for the next kernel of a run before it sleeps.
enum { SPIN_NS = 1000000, SPINS_BETWEEN_YIELDS = 64 };

typedef struct {
  _Alignas(LZ_CACHE_LINE) lz_errand *_Atomic mail;
  atomic_bool is_asleep;
  sem_t wake;
} worker;

static struct {
  pthread_once_t once;
  worker *workers;
  int worker_count;
  _Alignas(LZ_CACHE_LINE) atomic_int runs;
} pool = {PTHREAD_ONCE_INIT};

static bool spin_for_mail(worker *self) {
  for (const int64_t deadline = lz_now_ns() + SPIN_NS; pool.runs && lz_now_ns() < deadline; sched_yield()) {
    for (int i = 0; i < SPINS_BETWEEN_YIELDS; i++) {
      if (atomic_load_explicit(&self->mail, memory_order_relaxed)) return true;
      lz_spin_pause();
    }
  }
  return false;
}

// Whoever clears the flag owes the wake-up, so none is lost.
static void sleep_until_mail(worker *self) {
  self->is_asleep = true;
  if (self->mail && atomic_exchange(&self->is_asleep, false)) return;
  while (sem_wait(&self->wake) != 0) continue;
}

static void *work(void *context) {
  worker *self = context;
  for (;;) {
    if (!spin_for_mail(self)) sleep_until_mail(self);
    lz_errand *errand = atomic_exchange(&self->mail, NULL);
    if (errand) errand->run(errand);
  }
  return NULL;
}

static void share(void *unused, lz_errand *errand, int64_t count) {
  (void)unused;
  const bool spares_one = count == pool.worker_count && lz_host_has_core();
  for (worker *to = pool.workers; to < pool.workers + count - spares_one; to++) {
    lz_errand *unread = atomic_exchange(&to->mail, errand);
    if (to->is_asleep && atomic_exchange(&to->is_asleep, false)) sem_post(&to->wake);
    if (unread) unread->run(unread);  // The worker has had no core. Usually nothing is left to do.
  }
  if (spares_one) errand->run(errand);
}

static void forget_workers(void) { pool.worker_count = 0; }

// With fewer threads than it asked for, it is only slower.
static void start(void) {
  const int wanted = lz_usable_cores() - 1;
  pool.workers = aligned_alloc(LZ_CACHE_LINE, (size_t)(wanted + 1) * sizeof(worker));
  for (; pool.workers && pool.worker_count < wanted; pool.worker_count++) {
    worker *next = &pool.workers[pool.worker_count];
    *next = (worker){NULL};
    sem_init(&next->wake, /*pshared=*/0, 0);
    lz_status refusal = lz_thread_start("lazuli-worker", LZ_SHALLOW_STACK, work, next);
    lz_status_release(refusal);
    if (refusal) break;
  }
  pthread_atfork(NULL, NULL, forget_workers);
}

lz_cpu lz_thread_pool_cpu(void) {
  pthread_once(&pool.once, start);
  return (lz_cpu){.simd = lz_simd_supported(0), .threads = 1 + pool.worker_count, .share = share};
}

void lz_thread_pool_enter(void) { pool.runs++; }

void lz_thread_pool_leave(void) { pool.runs--; }
