// Calling the plugin. Private to this folder.
#ifndef LZ_BACKENDS_XLA_PJRT_API_H_
#define LZ_BACKENDS_XLA_PJRT_API_H_

#include <pjrt_c_api.h>
#include <stdatomic.h>

#include "backends/xla/pjrt/client.h"
#include "base/hash.h"

struct lz_client {
  const PJRT_Api *api;
  PJRT_Client *handle;
  PJRT_Device *devices[LZ_MAX_DEVICES];  // In the order of their ids.
  int device_count;
  int device_ids[LZ_MAX_DEVICES];  // XLA's own, which need not count from 0.
  char platform[32];
  char *cuda_folder;
  lz_hash128 options_hash;  // Of the client options that the host gave.
  atomic_bool has_used_cudnn;
  lz_store store;
  int process_index, process_count;  // The count is 0 unless it joined other processes.
  int process_device_ids[LZ_MAX_DEVICES];
  lz_cluster cluster;  // Its count is 0 unless partitioned programs span processes.
  int cluster_ids[LZ_MAX_DEVICES];
};

// Declares `name`, a pointer to a zeroed argument struct. A newer plugin refuses a struct shorter than the
// one that it knows, so this one has room to spare and says so.
#define LZ_PJRT_ARGS(type, name) \
  union { \
    char room[512]; \
    type args; \
  } name##_memory = {{0}}; \
  __typeof__(type) *const name = &name##_memory.args; \
  (name)->struct_size = sizeof(name##_memory)

// Gives the client its `api`.
LZ_MUST_USE lz_status lz_client_load_plugin(const char *path, lz_client *client);
// As lz_runtime_expect describes.
LZ_MUST_USE lz_status lz_client_check_platform(const lz_client *client, const char *expected);
// Of StableHLO text, which it does not copy.
void lz_describe_program(const char *text, PJRT_Program *out_program);

// Consumes the executable.
LZ_MUST_USE lz_status lz_client_measure(const lz_client *client, PJRT_Executable *executable,
                                        lz_program_memory *out_memory);

// The extension of that type, or NULL.
const PJRT_Extension_Base *lz_client_extension(const lz_client *client, PJRT_Extension_Type type);

// Of any process.
LZ_MUST_USE lz_status lz_client_find_device(const lz_client *client, int id, PJRT_Device **out_device);

// Consumes a plugin's error, which may be NULL.
LZ_MUST_USE lz_status lz_client_status(const lz_client *client, PJRT_Error *error);

#define LZ_PJRT_CALL(client, function, args) lz_client_status((client), (client)->api->function(args))

#endif  // LZ_BACKENDS_XLA_PJRT_API_H_
