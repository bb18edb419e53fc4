// The plugin is not instrumented, so ThreadSanitizer cannot see how it orders its threads. The linker wraps
// the functions on our side of it with these, which state what PJRT and XLA's FFI promise. No report with
// Lazuli's code at either end is suppressed.
#include <sanitizer/tsan_interface.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/kernels/calls.h"
#include "backends/xla/pjrt/client.h"
#include "backends/xla/pjrt/imports.h"

// The linker and the sanitizer choose the names.
// NOLINTBEGIN(bugprone-reserved-identifier)

// These leave out the plugin's own calls of memcpy, free and the like. Only it calls into the other two.
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void) {
  return "called_from_lib:xla_cpu_pjrt.so\n"
         "called_from_lib:libstdc++.so\n"
         "called_from_lib:libgcc_s.so\n"
         // glibc frees the plugin's thread-local variables of an ended thread, under a lock that is not seen.
         "race:_dl_deallocate_tls\n";
}

__attribute__((visibility("default"))) const char *__tsan_default_options(void) { return "halt_on_error=1"; }

#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name
WRAP(lz_executable_launch);
WRAP(lz_executable_launch_all);
WRAP(lz_kernel_call_run);
WRAP(lz_events_consume);
WRAP(lz_buffer_release);
WRAP(lz_redirect_import);

// A kernel starts after its launch and after the kernels that it reads from. A run ends after its kernels.
static char runs;

lz_status __wrap_lz_executable_launch(lz_client *client, lz_executable *executable, int device,
                                      lz_buffer *const *inputs, int input_count, lz_buffer **out_outputs,
                                      lz_event **out_done) {
  __tsan_release(&runs);
  return __real_lz_executable_launch(client, executable, device, inputs, input_count, out_outputs, out_done);
}

lz_status __wrap_lz_executable_launch_all(lz_client *client, lz_executable *executable, int count,
                                          lz_buffer *const *inputs, int input_count, lz_buffer **out_outputs,
                                          int output_count, lz_event **out_done) {
  __tsan_release(&runs);
  return __real_lz_executable_launch_all(client, executable, count, inputs, input_count, out_outputs,
                                         output_count, out_done);
}

lz_status __wrap_lz_events_consume(lz_client *client, lz_event *const *events, int count) {
  lz_status status = __real_lz_events_consume(client, events, count);
  __tsan_acquire(&runs);
  return status;
}

// The plugin allocates through the block cache. It uses a block only after that, and frees it only when its
// kernels have ended and its buffer is released.
static int (*_Atomic cached_memalign)(void **, size_t, size_t);
static void (*_Atomic cached_free)(void *);
static char releases;

void __wrap_lz_buffer_release(lz_client *client, lz_buffer *buffer) {
  __tsan_release(&releases);
  __real_lz_buffer_release(client, buffer);
}

static int allocate_before_use(void **out_memory, size_t alignment, size_t bytes) {
  int error = cached_memalign(out_memory, alignment, bytes);
  __tsan_release(&runs);
  return error;
}

static void free_after_use(void *memory) {
  __tsan_acquire(&runs);
  __tsan_acquire(&releases);
  cached_free(memory);
}

bool __wrap_lz_redirect_import(void *library, const char *name, void *replacement) {
  if (strcmp(name, "free") == 0) {
    cached_free = (void (*)(void *))replacement;
    return __real_lz_redirect_import(library, name, (void *)free_after_use);
  }
  LZ_INVARIANT(strcmp(name, "posix_memalign") == 0);
  cached_memalign = (int (*)(void **, size_t, size_t))replacement;
  return __real_lz_redirect_import(library, name, (void *)allocate_before_use);
}

// A helper starts after it was scheduled. That it has finished is for the kernel to find out.
typedef struct helper {
  void (*run)(void *);
  void *argument;
} helper;

static void run_helper(void *context) {
  __tsan_acquire(context);
  helper task = *(helper *)context;
  free(context);
  task.run(task.argument);
}

static bool schedule_helper(void *real_cpu, void (*run)(void *), void *argument) {
  const lz_cpu *cpu = real_cpu;
  helper *task = lz_alloc(sizeof(helper));
  *task = (helper){run, argument};
  __tsan_release(task);
  bool is_scheduled = cpu->schedule(cpu->pool, run_helper, task);
  if (!is_scheduled) free(task);
  return is_scheduled;
}

bool __wrap_lz_kernel_call_run(lz_kernel_call call, const lz_cpu *cpu, const void *params,
                               const lz_call_buffers *buffers) {
  __tsan_acquire(&runs);
  lz_cpu watched = {cpu->simd, cpu->threads, schedule_helper, (void *)cpu};
  bool succeeded = __real_lz_kernel_call_run(call, &watched, params, buffers);
  __tsan_release(&runs);
  return succeeded;
}

// NOLINTEND(bugprone-reserved-identifier)
