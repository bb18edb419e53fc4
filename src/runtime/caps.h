// Decides where a step that nothing else ends is cut. A loop is cut so that its chunks are the same program,
// which takes knowing how many operators one turn of it has. Call under the device's lock.
#ifndef LZ_RUNTIME_CAPS_H_
#define LZ_RUNTIME_CAPS_H_

#include "tensor/storage.h"

// Zero is a device that has recorded nothing.
typedef struct lz_caps {
  // The latest operators since something other than a cap ended a step.
  LZ_LIST(struct lz_traced_op {
    uint64_t signature;
    bool precedes_cut;
  })
  ops;
  int step_start;         // The place in `ops` of this step's first.
  int due;                // If not 0: how many operators this step is to have.
  int looked_at;          // How many nodes the step had when it was last searched for a loop.
  int64_t carried_bytes;  // Of the results of the step before, if a cap ended it.
} lz_caps;

// The operator and the shapes of its arguments, which is what a turn of a loop is recognized by.
uint64_t lz_request_signature(const lz_op *op, const lz_request *request);

// Whether a step can hold this much.
bool lz_recording_fits_a_step(const lz_recording *recording);

// Call before each operator.
bool lz_caps_are_reached(lz_caps *caps, const lz_recording *recording);
void lz_caps_add_op(lz_caps *caps, uint64_t signature);
void lz_caps_end_step(lz_caps *caps, bool is_capped, int64_t carried_bytes);

#endif  // LZ_RUNTIME_CAPS_H_
