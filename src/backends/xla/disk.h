// A folder of saved executables, which any number of processes may share. Thread-safe.
//
// Nothing here fails: an entry that cannot be trusted is not found, and one that cannot be written is lost.
#ifndef LZ_BACKENDS_XLA_DISK_H_
#define LZ_BACKENDS_XLA_DISK_H_

#include "base/hash.h"
#include "lazuli.h"

// As lz_runtime_set_disk_cache describes.
void lz_disk_choose(const char *path, int64_t most_bytes, bool is_read_only);
bool lz_disk_is_on(void);
// The entry's bytes, for the caller to free, or NULL.
void *lz_disk_read(lz_hash128 key, size_t *out_size);
bool lz_disk_is_writable(void);
// Makes room by removing the entries that were used longest ago. Returns whether the entry was written.
bool lz_disk_write(lz_hash128 key, const void *bytes, size_t size);

#endif  // LZ_BACKENDS_XLA_DISK_H_
