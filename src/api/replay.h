// Records an export's calls on a device, as a C program would.
#ifndef LZ_API_REPLAY_H_
#define LZ_API_REPLAY_H_

#include "export/calls.h"

// Zero is empty.
typedef struct lz_replay {
  const lz_manifest *manifest;
  lz_calls calls;
  const lz_op **ops;  // By statement.
  const lz_op *clone, *copy;
} lz_replay;

// Reads the calls and finds their operators. Release the replay after a failure too.
LZ_MUST_USE lz_status lz_replay_init(lz_replay *replay, lz_bytes text, const lz_manifest *manifest);
void lz_replay_release(lz_replay *replay);

// `arguments` are the weights and the inputs, which must be valid and fit the manifest. A failure may leave
// some written. The outputs are new and contiguous.
LZ_MUST_USE lz_status lz_replay_record(const lz_replay *replay, int device, const lz_tensor *arguments,
                                       lz_generator *generator, lz_outputs *out_outputs);
LZ_MUST_USE lz_status lz_replay_copy(const lz_replay *replay, const lz_tensor *target, lz_tensor source);

#endif  // LZ_API_REPLAY_H_
