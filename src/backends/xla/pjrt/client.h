// A PJRT plugin, its devices, buffers and executables. Only this folder includes PJRT's header.
// Everything here is thread-safe, except that nothing may be released while it is in use.
#ifndef LZ_BACKENDS_XLA_PJRT_CLIENT_H_
#define LZ_BACKENDS_XLA_PJRT_CLIENT_H_

#include "base/assignment.h"
#include "base/sharding.h"
#include "base/status.h"

typedef struct lz_client lz_client;
typedef struct PJRT_Buffer lz_pjrt_buffer;
typedef struct PJRT_Event lz_event;
typedef struct PJRT_LoadedExecutable lz_pjrt_executable;

// As lz_runtime_expect describes. An empty platform is any.
typedef struct lz_expectation {
  char platform[32], version[32];
} lz_expectation;

// A client lasts as long as the process, because a plugin cannot be unloaded.
LZ_MUST_USE lz_status lz_client_create(const lz_runtime_options *options, const lz_expectation *expected,
                                       lz_client **out_client);
int lz_client_device_count(const lz_client *client);
const char *lz_client_platform(const lz_client *client);
bool lz_client_is_cpu(const lz_client *client);
bool lz_client_is_cuda(const lz_client *client);
bool lz_client_is_tpu(const lz_client *client);
// The lowest among its GPUs, as 90 for sm90. Other devices have 0.
int lz_client_compute_capability(const lz_client *client);
int lz_client_device_id(const lz_client *client, int device);
// As lz_runtime_join describes.
LZ_MUST_USE lz_status lz_client_join(lz_client *client, const int *device_ids, int count);
// Of the processes that it joined, itself included. The count is 0 if it joined none.
int lz_client_process_count(const lz_client *client);
int lz_client_process_index(const lz_client *client);
// As lz_runtime_span describes. The cluster lasts as long as the client.
LZ_MUST_USE lz_status lz_client_span(lz_client *client, const int *device_ids, const int *processes,
                                     int count, const lz_cluster **out_cluster);
// As lz_runtime_hardware_attributes describes. The caller frees the text.
LZ_MUST_USE lz_status lz_client_attributes(const lz_client *client, int global_number, char **out_json);
LZ_MUST_USE lz_status lz_client_hardware_id(const lz_client *client, int device, int *out_id);
LZ_MUST_USE lz_status lz_client_memory_use(const lz_client *client, int device, lz_memory_use *out_use);
// What a plugin uses of a device's memory, has taken, and would take at most. 0 where it does not say.
typedef struct lz_pool {
  int64_t used, bytes, limit;
} lz_pool;
lz_pool lz_client_pool(const lz_client *client, int device);
// The text is the plugin's, and has no terminator.
LZ_MUST_USE lz_status lz_client_device_kind(const lz_client *client, int device, const char **out_text,
                                            size_t *out_size);

// Copies row-major `data` before it returns.
LZ_MUST_USE lz_status lz_buffer_upload(lz_client *client, int device, const lz_type *type, const void *data,
                                       lz_pjrt_buffer **out_buffer);
// Stands for row-major memory of the device, which it does not own. No run may overwrite it.
LZ_MUST_USE lz_status lz_buffer_view(lz_client *client, int device, const lz_type *type, const void *address,
                                     lz_pjrt_buffer **out_buffer);
// Waits until it has its contents, and says where they are on its device.
LZ_MUST_USE lz_status lz_buffer_address(lz_client *client, lz_pjrt_buffer *buffer, const void **out_address);
LZ_MUST_USE lz_status lz_buffer_copy_to(lz_client *client, lz_pjrt_buffer *buffer, int device,
                                        lz_pjrt_buffer **out_copy);
// Blocks, and writes row-major data.
LZ_MUST_USE lz_status lz_buffer_download(lz_client *client, lz_pjrt_buffer *buffer, const lz_type *type,
                                         void *out_data);
// The row-major contents of a finished buffer if they lie in host memory, else NULL.
const void *lz_buffer_host_data(lz_client *client, lz_pjrt_buffer *buffer);
// Grows a GPU's pool of memory until it has room for buffers of all those sizes, the largest first. Growing
// waits for the GPU. Fails only for lack of memory.
LZ_MUST_USE lz_status lz_client_make_room(lz_client *client, int device, const int64_t *sizes, int count);
// Whether a launch has taken it as a donation.
bool lz_buffer_is_emptied(lz_client *client, lz_pjrt_buffer *buffer);
void lz_buffer_release(lz_client *client, lz_pjrt_buffer *buffer);

// XLA's id for one of a device assignment's devices.
int lz_client_member_id(const lz_client *client, const lz_device_assignment *assignment, int member);

typedef struct lz_build_options {
  lz_device_assignment assignment;
  // For a partitioned program: which outputs have a sharding in the text. XLA chooses the others'.
  const bool *is_pinned;
  int output_count;
  bool is_deterministic;
  bool is_cautious;  // Leaves out the flags that are only for speed, which a plugin may not know.
  int parameter_count;
} lz_build_options;

// Blocks while XLA compiles StableHLO text.
LZ_MUST_USE lz_status lz_executable_compile(lz_client *client, const char *text,
                                            const lz_build_options *build,
                                            lz_pjrt_executable **out_executable);
// The interned sharding of each output of a partitioned executable.
LZ_MUST_USE lz_status lz_executable_shardings(lz_client *client, lz_pjrt_executable *executable,
                                              int device_count, int output_count,
                                              const lz_sharding **out_shardings);
LZ_MUST_USE lz_status lz_executable_memory(lz_client *client, lz_pjrt_executable *executable,
                                           lz_program_memory *out_memory);
// Starts a run. PJRT checks only the inputs' sizes, so their types must be right. Donated inputs are
// emptied, but still the caller's to release.
LZ_MUST_USE lz_status lz_executable_launch(lz_client *client, lz_pjrt_executable *executable, int device,
                                           lz_pjrt_buffer *const *inputs, int input_count,
                                           lz_pjrt_buffer **out_outputs, lz_event **out_done);
// The same on all `count` of its device assignment's devices in this process at once. Inputs and outputs have
// a row for each, in the device assignment's order, and each has an event.
LZ_MUST_USE lz_status lz_executable_launch_all(lz_client *client, lz_pjrt_executable *executable, int count,
                                               lz_pjrt_buffer *const *inputs, int input_count,
                                               lz_pjrt_buffer **out_outputs, int output_count,
                                               lz_event **out_done);
void lz_executable_release(lz_client *client, lz_pjrt_executable *executable);

// To be called before the text is compiled. The CUDA plugin starts cuDNN late, by when other processes may
// have filled the GPU, and crashes if that fails.
LZ_MUST_USE lz_status lz_client_check_cudnn_for(lz_client *client, const char *text);

// Whether an executable for these devices still runs once it has been serialized and loaded.
bool lz_client_can_reload(const lz_client *client, const lz_device_assignment *assignment);

// An executable as bytes, which only a client of the same lz_client_identity can load.
typedef struct lz_serialized {
  const char *bytes;
  size_t size;
  struct PJRT_SerializedExecutable *owner;
  void (*release)(struct PJRT_SerializedExecutable *);
} lz_serialized;

LZ_MUST_USE lz_status lz_executable_serialize(lz_client *client, lz_pjrt_executable *executable,
                                              lz_serialized *out_serialized);
// Accepts one that is zero.
void lz_serialized_release(lz_serialized *serialized);
// The bytes are run as machine code, unchecked.
LZ_MUST_USE lz_status lz_executable_load(lz_client *client, const char *bytes, size_t size,
                                         lz_pjrt_executable **out_executable);

// Blocks until the event, releases it, and returns how it ended.
LZ_MUST_USE lz_status lz_event_consume(lz_client *client, lz_event *event);
// The same for several. Returns the first error.
LZ_MUST_USE lz_status lz_events_consume(lz_client *client, lz_event *const *events, int count);

#endif  // LZ_BACKENDS_XLA_PJRT_CLIENT_H_
