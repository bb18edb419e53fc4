// How the runtime reports its programs to whoever explains them. Thread-safe.
#ifndef LZ_RUNTIME_OBSERVER_H_
#define LZ_RUNTIME_OBSERVER_H_

#include "runtime/history.h"
#include "runtime/plan.h"

typedef struct lz_explanation lz_explanation;

typedef enum lz_cut_cause {
  LZ_CUT_MARKER,
  LZ_CUT_READ,
  LZ_CUT_CAP,
  LZ_CUT_COLLECTIVE,
  LZ_CUT_WAIT,   // A marker that waits.
  LZ_CUT_EARLY,  // So that the device can start while the host goes on.
  LZ_CUT_EAGER,
  LZ_CUT_TURN,  // Between two turns of a loop, so that they are one program.
} lz_cut_cause;

typedef struct lz_observer {
  // A step has missed the cache. Locks are held.
  lz_explanation *(*explain)(const lz_plan *plan, lz_history *history, bool compile_is_slow);
  void (*prepared)(lz_explanation *explanation, bool was_on_disk);
  void (*ran)(lz_explanation *explanation, int device, int64_t start_ns);
  // Accepts NULL.
  void (*release)(lz_explanation *explanation);
  // This thread has ended a step, and holds no lock.
  void (*cut)(lz_cut_cause cause);
  // May be NULL. This thread is queueing a step, and `cut` follows. Locks are held.
  void (*queued)(const lz_plan *plan, int device);
  // May be NULL. Takes over the error of a program's compile or run, and gives the one to raise.
  lz_status (*failed)(const lz_program *program, lz_status error);
  bool wants_lines;  // Whether each recorded node keeps the user's line.
} lz_observer;

#endif  // LZ_RUNTIME_OBSERVER_H_
