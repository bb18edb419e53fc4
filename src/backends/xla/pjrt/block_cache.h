// Keeps the CPU plugin's large blocks between runs.
//
// The plugin allocates its scratch space and outputs afresh for every run. The C library returns such blocks
// to the kernel, so every page would fault again in every step, and PJRT has no allocator option. mallopt
// could stop that, but for the whole process, and only for threads that happen to use the main arena. So the
// plugin's own imports of posix_memalign and free are pointed here. Every block is still an ordinary malloc
// block, and nothing else in the process is affected.
#ifndef LZ_BACKENDS_XLA_PJRT_BLOCK_CACHE_H_
#define LZ_BACKENDS_XLA_PJRT_BLOCK_CACHE_H_

// `library` is from dlopen. If its imports cannot be changed it works as before, only slower.
void lz_block_cache_install(void *library);

// Call once for each run. Frees the blocks that recent runs have not asked for.
void lz_block_cache_age(void);

#endif  // LZ_BACKENDS_XLA_PJRT_BLOCK_CACHE_H_
