// The threads that help with kernels. There is one pool, which all devices share. Thread-safe.
#ifndef LZ_BACKENDS_CPU_THREAD_POOL_H_
#define LZ_BACKENDS_CPU_THREAD_POOL_H_

#include "backends/cpu/kernels/cpu.h"

// What kernels run on. The first call starts the threads. A forked child has none, and works alone.
lz_cpu lz_thread_pool_cpu(void);

// Bracket a run. Between its kernels the threads spin, since waking one costs as much as a small kernel.
// Otherwise they sleep, and leave the cores to Python and to PyTorch's own threads.
void lz_thread_pool_enter(void);
void lz_thread_pool_leave(void);

#endif  // LZ_BACKENDS_CPU_THREAD_POOL_H_
