// Fourier transforms are the one primitive that the executor hands to XLA, whose CPU plugin has the DUCC
// library. Thread-safe.
#ifndef LZ_BACKENDS_CPU_FFT_H_
#define LZ_BACKENDS_CPU_FFT_H_

#include "backends/cpu/backend.h"
#include "ir/graph.h"

// Compiles once for each length, and for each power of two in the number of signals.
LZ_MUST_USE lz_status lz_cpu_fft(lz_xla_starter start_xla, const lz_node *node, const char *x,
                                 char *out_result);

#endif  // LZ_BACKENDS_CPU_FFT_H_
