// A loop that reads each step would record and run in turns. So where recording takes about as long as
// running, as in decoding, the step is launched in parts while the host records the rest. This decides where,
// from the operators alone and never from timing. Call under the device's lock.
#ifndef LZ_RUNTIME_OVERLAP_H_
#define LZ_RUNTIME_OVERLAP_H_

#include "tensor/storage.h"

// Zero is a device that has recorded nothing.
typedef struct lz_overlap {
  struct lz_part {
    int op_count;
    int last_op, scanned;  // Nodes: the first of the latest operator, and how many have been counted.
    int64_t weights;       // Elements of the large matrices that it multiplies by.
    double work;
    int refusals;
  } part;
  LZ_LIST(lz_value) derived;  // Those of the part's matrices that it also computes, as by widening.
  uint64_t recent;            // Of the latest few operators.

  // How many operators this step's first part has, or 0 before that is known; and what `recent` was there.
  int opening;
  uint64_t anchor;
  int expected_opening;  // That of the last step to have one, if a read ended it.
  bool has_given_up;
} lz_overlap;

// Call before each operator.
bool lz_overlap_is_due(lz_overlap *overlap, const lz_recording *recording);
void lz_overlap_add_op(lz_overlap *overlap, const lz_recording *recording, uint64_t signature);
void lz_overlap_end_part(lz_overlap *overlap);
void lz_overlap_end_step(lz_overlap *overlap, bool is_read);

#endif  // LZ_RUNTIME_OVERLAP_H_
