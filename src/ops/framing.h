// Runs an operator in the frame of a slice that changes size (tensor/frame.h), as in CutMix, so that every
// size shares one program. That is right for an operator that treats each position along the widened
// dimensions alike and by itself: a pointwise one, or one that indexes other dimensions. Private to driver.c.
#ifndef LZ_OPS_FRAMING_H_
#define LZ_OPS_FRAMING_H_

#include "ops/state.h"

enum { kMostFramedArgs = 6 };

typedef struct lz_framing {
  lz_recording *recording;
  // For the lowering, in place of the call's own: each operand's frame, in a storage of its own.
  lz_arg args[kMostFramedArgs];
  lz_shape sizes[kMostFramedArgs];
  int64_t strides[kMostFramedArgs][LZ_MAX_RANK];
  unsigned owned_args;

  // These count dimensions from the last, as broadcasting does.
  lz_axes axes;
  int64_t lengths[LZ_MAX_RANK];
  lz_bounds slice[LZ_MAX_RANK];

  uint64_t site;
  // Set if the call writes in place through a view: the frame of that view.
  bool writes_view;
  lz_frame target_frame;
  int64_t target_offset;
} lz_framing;

// False if the call is to be recorded as it stands, which is nearly always and is decided quickly.
bool lz_framing_begin(lz_framing *framing, const lz_call *call, lz_recording *recording);
// Frees the stand-in arguments. The rest stays usable.
void lz_framing_end(lz_framing *framing, const lz_call *call);

// The shape of the call's own result, given the lowering's.
lz_shape lz_framing_result_shape(const lz_framing *framing, lz_value result);
// Writes the slice's part of the lowering's result, to a new tensor or to the call's first argument.
void lz_framing_write(const lz_framing *framing, const lz_tensor *target, lz_value result);

#endif  // LZ_OPS_FRAMING_H_
