#include "backends/cpu/kernels/copy.h"

#include <string.h>

enum { TASK_BYTES = 1 << 16 };

typedef struct {
  int64_t count;
  const char *x;
  char *out;
} plan;

static void copy_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  const int64_t first = task * TASK_BYTES;
  memcpy(p->out + first, p->x + first, (size_t)lz_min64(TASK_BYTES, p->count - first));
}

bool lz_bytes_copy(const lz_cpu *cpu, int64_t count, const char *x, char *out) {
  plan p = {count, x, out};
  return lz_cpu_run(cpu, &(lz_tasks){lz_ceil_div(count, TASK_BYTES), (double)count / 8, 0, copy_task, &p});
}
