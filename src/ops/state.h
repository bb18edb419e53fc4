// What the driver keeps for a call, beside what lowerings see. Private to call.c and driver.c.
#ifndef LZ_OPS_STATE_H_
#define LZ_OPS_STATE_H_

#include "ops/call.h"
#include "tensor/storage.h"

enum { kMostArgs = 24, kMostResults = 8, kMostDerived = 4 };

// A write that waits until the whole request has succeeded. These live in the graph's arena.
typedef struct lz_deferred_write {
  struct lz_deferred_write *next;
  lz_tensor tensor;
  lz_span span;
  lz_value value;
} lz_deferred_write;

struct lz_call_state {
  const lz_backend *backend;
  lz_motion *motion;
  uint64_t mark;  // Is set on each storage that has a deferred write.
  lz_deferred_write *writes, **last_write;

  // A host number that is the same for all entries of a `_foreach_` call is one input of the program.
  unsigned shared_args;
  lz_value shared_values[kMostArgs];
  int derived_count;
  struct lz_derived {
    lz_value (*function)(lz_value);
    lz_value operand, result;
  } derived[kMostDerived];

  bool depends_on_sizes;  // Then a result computed in a frame is of no use.
  int result_count;
  lz_value results[kMostResults];
  const lz_shape *orders[kMostResults];  // Of dimensions in memory; NULL leaves it to the driver.
};

#endif  // LZ_OPS_STATE_H_
