// What runs programs: Lazuli's own executor on the CPU, or XLA through a plugin. A backend owns buffers,
// prepares a program, and launches it. It lasts as long as the process. Everything here is thread-safe,
// except that nothing may be released while it is in use.
#ifndef LZ_IR_BACKEND_H_
#define LZ_IR_BACKEND_H_

#include "base/assignment.h"
#include "base/sharding.h"
#include "ir/prims.h"

typedef struct lz_backend lz_backend;
typedef struct lz_buffer lz_buffer;
typedef struct lz_executable lz_executable;
struct lz_program;

typedef struct lz_prepared {
  lz_executable *executable;
  const lz_sharding **shardings;  // Of a partitioned program's outputs; the caller's to free.
  uint64_t digest;  // Of a partitioned program. Unlike its plan's hash, it is the same in every process.
  bool was_on_disk;
  int64_t bytes;          // What keeping it costs, if the backend can tell.
  int64_t scratch_bytes;  // The same for a run's temporaries, on each device.
} lz_prepared;

typedef struct lz_argument {
  lz_buffer *buffer;  // Or NULL for a host number:
  lz_dtype dtype;
  lz_bits bits;
  bool is_missing;   // An earlier run failed to compute it, so this one fails too.
  bool is_last_use;  // Nothing can read it after this run, not even to undo it. A backend may consume it.
  bool is_consumed;  // Set by the launch if the input was donated. The buffer is then no longer the caller's.
} lz_argument;

typedef struct lz_outcome {
  lz_buffer *buffer;  // The caller's. A launch that fails gives those that it finished, if any.
  // After a failure: whether the output cannot be withdrawn, because it took over an input, or is part of the
  // earlier work on which the failed part was building.
  bool is_committed;
} lz_outcome;

// One run of an executable. Inputs and outputs have a row for each device, in the order of its assignment.
typedef struct lz_run {
  lz_executable *executable;
  int device;  // If it has no assignment; otherwise 0.
  int width;   // How many of this process's devices run it.
  int input_count, output_count;
  lz_argument *inputs;
  lz_outcome *outputs;
  void *pending;  // The backend's, from launching to finishing.
  bool is_part;   // The rest of its step follows.
} lz_run;

// Backends with the same table can use each other's buffers.
typedef struct lz_buffer_functions {
  // Copies row-major `data` before it returns.
  lz_status (*upload)(lz_backend *self, int device, const lz_type *type, const void *data,
                      lz_buffer **out_buffer);
  // Stands for row-major memory of the device, which it does not own. No run may overwrite it.
  lz_status (*view)(lz_backend *self, int device, const lz_type *type, const void *address,
                    lz_buffer **out_buffer);
  // Waits until it has its contents, and says where they are on its device.
  lz_status (*address)(lz_backend *self, lz_buffer *buffer, const void **out_address);
  // The row-major contents of a finished buffer if they lie in host memory, else NULL.
  const void *(*host_data)(lz_backend *self, lz_buffer *buffer);
  // Blocks, and writes row-major data.
  lz_status (*download)(lz_backend *self, lz_buffer *buffer, const lz_type *type, void *out_data);
  // Only for a backend whose buffers are plain host memory: a new one that is uninitialized, and where to
  // write a buffer that nothing reads any more. That is NULL if another library has its address.
  lz_status (*allocate)(lz_backend *self, const lz_type *type, lz_buffer **out_buffer);
  void *(*overwrite)(lz_backend *self, lz_buffer *buffer);
  // For the same: how much it keeps of released buffers, for all devices.
  int64_t (*kept_bytes)(void);
  // Only for a backend that partitions programs.
  lz_status (*copy_to)(lz_backend *self, lz_buffer *buffer, int device, lz_buffer **out_copy);
  // Accepts NULL.
  void (*release)(lz_backend *self, lz_buffer *buffer);
} lz_buffer_functions;

struct lz_backend {
  const char *name;
  int device_count;
  // Set if it can divide a program among other processes' devices too.
  const lz_cluster *_Atomic cluster;
  // Only then does it get a thread to compile on, frames, a cap on a step's depth, and explanations.
  bool compile_is_slow;
  // Whether a run leaves the host's cores free, so that the next can be launched meanwhile.
  bool is_accelerator;
  const lz_buffer_functions *buffers;

  // An operator that needs what the backend lacks declines the call.
  bool (*supports)(const lz_backend *self, lz_prim prim, lz_dtype dtype);
  // The program may be released afterwards. So must the executable be, also after a failure.
  lz_status (*prepare)(lz_backend *self, const struct lz_program *program, lz_prepared *out_prepared);
  // Accepts NULL.
  void (*release_executable)(lz_backend *self, lz_executable *executable);
  // Starts the run, or does all of it. The inputs' types must be right.
  lz_status (*launch)(lz_backend *self, lz_run *run);
  // Waits for a run that was launched without an error.
  lz_status (*finish)(lz_backend *self, lz_run *run);
};

// How many devices a partitioned program runs on.
static inline int lz_backend_global_count(const lz_backend *backend) {
  return backend->cluster ? backend->cluster->count : backend->device_count;
}

// The place among them of one of this process's.
static inline int lz_backend_global_number(const lz_backend *backend, int device) {
  return backend->cluster ? backend->cluster->number_of_local[device] : device;
}

// The reverse, or -1 for another process's.
static inline int lz_backend_local_device(const lz_backend *backend, int global_number) {
  int device = backend->device_count - 1;
  while (device >= 0 && lz_backend_global_number(backend, device) != global_number) device--;
  return device;
}

#endif  // LZ_IR_BACKEND_H_
