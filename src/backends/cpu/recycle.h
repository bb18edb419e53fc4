// Lets an output take the buffer of an input that nobody will read again, and that is of about its size. A
// cache that is joined or reordered in each step then takes its memory once, not twice, and is written to
// lines that the processor has just read.
#ifndef LZ_BACKENDS_CPU_RECYCLE_H_
#define LZ_BACKENDS_CPU_RECYCLE_H_

#include "backends/cpu/executable.h"

// By output: the input whose buffer it can take, now large enough, or NULL. The table may be NULL too; free
// it. The inputs keep their buffers and their contents, so the run may still decide against it.
lz_argument **lz_find_recyclable(const lz_run *run);
// Call after the run, however far it got.
void lz_recycle(lz_run *run, lz_argument *const *recyclable);

#endif  // LZ_BACKENDS_CPU_RECYCLE_H_
