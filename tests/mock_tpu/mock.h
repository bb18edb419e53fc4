// A stand-in for libtpu: the CPU plugin under the name "tpu". It shows that Lazuli calls a plugin as it means
// to, and that its programs for a TPU compute the right values. It cannot show that libtpu accepts them.
//
//   MOCK_TPU_CPU_PLUGIN  What it forwards to.
//   MOCK_TPU_FOLDER      Where it notes how it was started and what it refused, and where ranks meet.
//   MOCK_TPU_CHIPS       How many devices a host has, unless the process gives a grid.
//   MOCK_TPU_ABORT_AT    It aborts when it compiles a program that holds this text.
#ifndef MOCK_TPU_MOCK_H_
#define MOCK_TPU_MOCK_H_

#include <pjrt_c_api.h>
#include <stdbool.h>

enum { kMostDevices = 16, kPathBytes = 4096 };

#define ARGS(function, ...) ((function##_Args){.struct_size = sizeof(function##_Args), __VA_ARGS__})
#define TRY(call) \
  do { \
    PJRT_Error *error_ = (call); \
    if (error_) return error_; \
  } while (0)

extern const PJRT_Api *cpu;
extern PJRT_Client *cpu_client;

__attribute__((format(printf, 1, 2))) PJRT_Error *refuse(const char *format, ...);
const char *variable(const char *name);
int id_of(PJRT_Device *device);

// Exits as libtpu does, if LIBTPU_INIT_ARGS has a flag that it neither knows nor may ignore.
void check_flags(void);
// An error if the text has an op that a TPU is said to lack.
PJRT_Error *check_program(const PJRT_Program *program);
// Runs a program of whose devices this process has only some.
PJRT_Error *run_with_other_processes(PJRT_LoadedExecutable_Execute_Args *args, PJRT_Device *const *own,
                                     size_t own_count);

#endif  // MOCK_TPU_MOCK_H_
