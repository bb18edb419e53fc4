#include "backends/xla/pjrt/identity.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "backends/xla/pjrt/api.h"
#include "backends/xla/pjrt/nvidia.h"
#include "backends/xla/pjrt/options.h"

static void add_file(lz_hash128 *hash, const char *path) {
  struct stat file = {0};
  if (stat(path, &file) != 0) return;
  lz_hash128_add(hash, (uint64_t)file.st_size);
  lz_hash128_add_bytes(hash, &file.st_mtim, sizeof(file.st_mtim));
}

// The CPU plugin reports no version and has no build ID, and is too large to read through at each start.
static void add_plugin(lz_hash128 *hash, const lz_client *client) {
  Dl_info library = {0};
  if (dladdr((void *)client->api->PJRT_Client_Compile, &library)) add_file(hash, library.dli_fname);
}

static void add_assembler(lz_hash128 *hash, const char *cuda_folder) {
  char path[PATH_MAX];
  snprintf(path, sizeof(path), "%s/bin/ptxas", cuda_folder);
  add_file(hash, path);
}

static lz_status add_devices(lz_hash128 *hash, const lz_client *client) {
  lz_hash128_add_text(hash, client->platform);
  lz_hash128_add(hash, (uint64_t)client->device_count);
  LZ_PJRT_ARGS(PJRT_Client_PlatformVersion_Args, version);
  version->client = client->handle;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_PlatformVersion, version));
  lz_hash128_add_bytes(hash, version->platform_version, version->platform_version_size);
  for (int i = 0; i < client->device_count; i++) {
    const char *kind = NULL;
    size_t size = 0;
    LZ_TRY(lz_client_device_kind(client, i, &kind, &size));
    lz_hash128_add_bytes(hash, kind, size);
    lz_hash128_add(hash, (uint64_t)client->device_ids[i]);
  }
  return NULL;
}

// XLA uses every instruction that the processor has, and divides loops among the cores that it may use.
static void add_processor(lz_hash128 *hash) {
  static const char *const kFields[] = {"vendor_id", "cpu family", "model", "flags", "Features", "CPU "};
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) lz_hash128_add(hash, (uint64_t)CPU_COUNT(&cores));
  FILE *processors = fopen("/proc/cpuinfo", "re");
  if (!processors) return;
  char *line = NULL;
  size_t capacity = 0;
  while (getline(&line, &capacity, processors) > 1) {  // An empty line ends the first processor.
    for (int i = 0; i < LZ_COUNT_OF(kFields); i++) {
      if (strncmp(line, kFields[i], strlen(kFields[i])) == 0) lz_hash128_add_text(hash, line);
    }
  }
  free(line);
  fclose(processors);
}

lz_hash128 lz_client_identity(const lz_client *client) {
  static const char *const kVariables[] = {"XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_PROCESS_BOUNDS",
                                           "PJRT_NPROC", "NPROC"};
  lz_hash128 hash = {0};
  add_plugin(&hash, client);
  lz_status_release(add_devices(&hash, client));
  if (lz_client_is_cpu(client)) add_processor(&hash);
  if (lz_client_is_cuda(client)) lz_nvidia_add_identity(&hash, client);
  if (client->cuda_folder) add_assembler(&hash, client->cuda_folder);
  lz_message options = lz_compile_options(client, &(lz_build_options){0});
  lz_hash128_add_bytes(&hash, options.items, (size_t)options.count);
  free(options.items);
  for (int i = 0; i < LZ_COUNT_OF(kVariables); i++) {
    const char *value = getenv(kVariables[i]);
    lz_hash128_add_text(&hash, value ? value : "");
  }
  return hash;
}
