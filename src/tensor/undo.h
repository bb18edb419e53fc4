// A step can fail after its operators have returned, and then what they wrote is undone. Call under the
// device's lock.
//
// On the CPU a bad index raises at once, and the thread's later lines never run. Here they were recorded. So
// after a check, a write to an older storage keeps the old value if the check fails. That choice is part of
// the program, and so holds also for a buffer that is overwritten in place. A newer storage is poisoned
// instead.
//
// For a run that cannot finish, a storage also remembers what it held before the step.
#ifndef LZ_TENSOR_UNDO_H_
#define LZ_TENSOR_UNDO_H_

#include "tensor/storage.h"

// What to write to the tensor in place of `value`.
lz_value lz_undo_guard(const lz_tensor *tensor, lz_value value);
// Call before a storage is read. What another thread wrote after a check stands or falls with that check, and
// so does all that this thread records from here on.
void lz_undo_inherit(lz_storage *storage);
// The number in the pending graph of the check with that serial number, or 0.
static inline int lz_undo_check_number(const lz_recording *recording, int64_t serial) {
  return (int)lz_max64(serial - recording->checks_before, 0);
}

// Call before `region` goes into the storage.
void lz_undo_remember(lz_storage *storage, const lz_region *region);
// The remembered regions lie lowest layer first. They retain their arrays but do not own them, so that a step
// may still overwrite those. Releasing needs no lock, and leaves an empty list.
void lz_undo_release(lz_region_list *earlier);

#endif  // LZ_TENSOR_UNDO_H_
