// How much memory each device uses. Thread-safe.
//
// A storage counts from the time that it is made, though it may get its contents much later, or never. A
// buffer counts while an array has it. Storages come and go without costing anything, so only buffers make a
// peak.
#ifndef LZ_BASE_USAGE_H_
#define LZ_BASE_USAGE_H_

#include "lazuli.h"

// Negative bytes are given up.
void lz_usage_add_storage(int device, int64_t bytes);
void lz_usage_add_buffers(int device, int64_t bytes);
// A run has had its buffers and `scratch` at once. The backend now keeps `kept` bytes for later ones.
void lz_usage_note_run(int device, int64_t scratch, int64_t kept);

// Leaves `limit` and `free` 0. `pool` is what an accelerator's plugin has taken.
lz_memory_stats lz_usage_read(int device, int64_t kept, int64_t pool);
void lz_usage_reset_peaks(int device);
void lz_usage_reset_totals(int device);

#endif  // LZ_BASE_USAGE_H_
