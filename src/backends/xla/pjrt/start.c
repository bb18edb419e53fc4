// Loading a plugin and making its client.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/xla/pjrt/api.h"
#include "backends/xla/pjrt/exact_flags.h"
#include "backends/xla/pjrt/nvidia.h"
#include "backends/xla/pjrt/store.h"
#include "base/host.h"
#include "base/memory.h"

enum { kOldestMinorVersion = 81 };

// The rest is for CUDA's own needs, such as loaded kernels.
static const float kDefaultMemoryFraction = 0.95F;

lz_status lz_client_load_plugin(const char *path, lz_client *client) {
  // Read as XLA loads. It logs errors in healthy runs too, and nvidia.c finds those that it only logs.
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", /*overwrite=*/0);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return lz_status_create(LZ_UNAVAILABLE, "cannot load the PJRT plugin: %s", dlerror());
  const PJRT_Api *(*get_api)(void) = (const PJRT_Api *(*)(void))dlsym(library, "GetPjrtApi");
  client->api = get_api ? get_api() : NULL;
  if (!client->api)
    return lz_status_create(LZ_UNAVAILABLE, "%s is not a PJRT plugin: it has no GetPjrtApi", path);
  PJRT_Api_Version version = client->api->pjrt_api_version;
  if (version.major_version != 0 || version.minor_version < kOldestMinorVersion) {
    return lz_status_create(LZ_UNAVAILABLE, "%s has PJRT API %d.%d; install one with 0.%d or a later 0.x",
                            path, version.major_version, version.minor_version, kOldestMinorVersion);
  }
  LZ_PJRT_ARGS(PJRT_Plugin_Initialize_Args, initialize);
  return LZ_PJRT_CALL(client, PJRT_Plugin_Initialize, initialize);
}

#define OPTION(text, kind, field, value) \
  ((PJRT_NamedValue){.struct_size = PJRT_NamedValue_STRUCT_SIZE, \
                     .name = (text), \
                     .name_size = strlen(text), \
                     .type = PJRT_NamedValue_##kind, \
                     .field = (value), \
                     .value_size = 1})

// Also adds it to the client's identity, since an option may change what the plugin compiles.
static PJRT_NamedValue take_option(lz_client *client, const lz_client_option *option) {
  const char *name = option->name;
  PJRT_NamedValue named = OPTION(name, kString, string_value, option->values);
  size_t width = sizeof(char);
  switch (option->kind) {
    case LZ_OPTION_TEXT: break;
    case LZ_OPTION_INTEGER:
      named = OPTION(name, kInt64, int64_value, *(const int64_t *)option->values);
      width = sizeof(int64_t);
      break;
    case LZ_OPTION_INTEGERS:
      named = OPTION(name, kInt64List, int64_array_value, option->values);
      width = sizeof(int64_t);
      break;
    case LZ_OPTION_FLOAT:
      named = OPTION(name, kFloat, float_value, *(const float *)option->values);
      width = sizeof(float);
      break;
    case LZ_OPTION_BOOL: named = OPTION(name, kBool, bool_value, *(const bool *)option->values); break;
  }
  named.value_size = option->count;
  lz_hash128_add_text(&client->options_hash, name);
  lz_hash128_add_bytes(&client->options_hash, option->values, option->count * width);
  return named;
}

static bool has_option(const lz_runtime_options *asked, const char *name) {
  for (int i = 0; i < asked->client_option_count; i++) {
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): it does not see OPTION set the name.
    if (strcmp(asked->client_options[i].name, name) == 0) return true;
  }
  return false;
}

static lz_status create_with(lz_client *client, const lz_runtime_options *asked,
                             const PJRT_NamedValue *defaults, int default_count) {
  LZ_PJRT_ARGS(PJRT_Client_Create_Args, create);
  PJRT_NamedValue *options =
      lz_alloc((size_t)(asked->client_option_count + default_count) * sizeof(*options));
  for (int i = 0; i < asked->client_option_count; i++)
    options[create->num_options++] = take_option(client, &asked->client_options[i]);
  for (int i = 0; i < default_count; i++) {
    if (!has_option(asked, defaults[i].name)) options[create->num_options++] = defaults[i];
  }
  create->create_options = options;
  if (client->process_count) lz_store_offer(&client->store, create);
  lz_status status = LZ_PJRT_CALL(client, PJRT_Client_Create, create);
  free(options);
  if (!status) client->handle = create->client;
  return status;
}

static lz_status create_for_gpus(lz_client *client, const lz_runtime_options *asked) {
  float fraction = asked->memory_fraction > 0 ? asked->memory_fraction : kDefaultMemoryFraction;
  PJRT_NamedValue options[5] = {OPTION("preallocate", kBool, bool_value, false),
                                OPTION("memory_fraction", kFloat, float_value, fraction)};
  int count = 2;
  int64_t gpu = asked->gpu;
  if (asked->has_one_gpu) options[count++] = OPTION("visible_devices", kInt64List, int64_array_value, &gpu);
  if (asked->store.put && asked->store.get) {
    if (asked->process_index < 0 || asked->process_index >= asked->process_count ||
        asked->process_count > LZ_MAX_DEVICES || !asked->has_one_gpu) {
      return lz_status_create(LZ_INVALID_ARGUMENT,
                              "process %d of %d: a job has at most %d, with one GPU each",
                              asked->process_index, asked->process_count, LZ_MAX_DEVICES);
    }
    client->store = asked->store;
    client->process_index = asked->process_index;
    client->process_count = asked->process_count;
    options[count++] = OPTION("node_id", kInt64, int64_value, asked->process_index);
    options[count++] = OPTION("num_nodes", kInt64, int64_value, asked->process_count);
  }
  char *users_flags = lz_exact_flags_add();
  lz_status status = create_with(client, asked, options, count);
  lz_exact_flags_remove(users_flags);
  return status ? lz_nvidia_explain(status, asked) : NULL;
}

static lz_status create_for_tpus(lz_client *client, const lz_runtime_options *asked, const char *version) {
  enum { kMostRunsInFlight = 32 };
  PJRT_NamedValue options[] = {OPTION("ml_framework_name", kString, string_value, "Lazuli"),
                               OPTION("ml_framework_version", kString, string_value, version),
                               OPTION("max_inflight_computations", kInt64, int64_value, kMostRunsInFlight)};
  for (int i = 0; i < 2; i++) options[i].value_size = strlen(options[i].string_value);
  return create_with(client, asked, options, LZ_COUNT_OF(options));
}

// A plugin names its platform only once it has a client, and each refuses the others' options.
static lz_status create(lz_client *client, const lz_runtime_options *asked, const lz_expectation *expected) {
  if (lz_client_extension(client, PJRT_Extension_Type_Gpu_Custom_Call)) return create_for_gpus(client, asked);
  if (strcmp(expected->platform, "tpu") == 0) return create_for_tpus(client, asked, expected->version);
  int64_t count = asked->cpu_device_count > 0 ? asked->cpu_device_count : 1;
  PJRT_NamedValue for_cpus = OPTION("cpu_device_count", kInt64, int64_value, count);
  lz_status refused = create_with(client, asked, &for_cpus, 1);
  if (!refused) return NULL;
  lz_status_release(refused);
  return create_with(client, asked, NULL, 0);
}

static lz_status identify(const lz_client *client, PJRT_Device *device, int *out_id, int *out_process) {
  LZ_PJRT_ARGS(PJRT_Device_GetDescription_Args, description);
  LZ_PJRT_ARGS(PJRT_DeviceDescription_Id_Args, id);
  LZ_PJRT_ARGS(PJRT_DeviceDescription_ProcessIndex_Args, process);
  description->device = device;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Device_GetDescription, description));
  id->device_description = process->device_description = description->device_description;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_DeviceDescription_Id, id));
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_DeviceDescription_ProcessIndex, process));
  *out_id = id->id;
  *out_process = process->process_index;
  return NULL;
}

static lz_status find_devices(lz_client *client) {
  LZ_PJRT_ARGS(PJRT_Client_PlatformName_Args, name);
  LZ_PJRT_ARGS(PJRT_Client_AddressableDevices_Args, own);
  LZ_PJRT_ARGS(PJRT_Client_Devices_Args, all);
  name->client = own->client = all->client = client->handle;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_PlatformName, name));
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_AddressableDevices, own));
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_Devices, all));
  snprintf(client->platform, sizeof(client->platform), "%.*s", (int)name->platform_name_size,
           name->platform_name);
  client->device_count = (int)lz_min64((int64_t)own->num_addressable_devices, LZ_MAX_DEVICES);
  int id = 0, process = 0;
  for (int i = 0; i < client->device_count; i++) {
    LZ_TRY(identify(client, own->addressable_devices[i], &id, &process));
    int at = i;
    for (; at > 0 && client->device_ids[at - 1] > id; at--) {
      client->devices[at] = client->devices[at - 1];
      client->device_ids[at] = client->device_ids[at - 1];
    }
    client->devices[at] = own->addressable_devices[i];
    client->device_ids[at] = id;
  }
  for (size_t i = 0; client->process_count && i < all->num_devices; i++) {
    LZ_TRY(identify(client, all->devices[i], &id, &process));
    if (process >= 0 && process < client->process_count) client->process_device_ids[process] = id;
  }
  return NULL;
}

lz_status lz_client_create(const lz_runtime_options *options, const lz_expectation *expected,
                           lz_client **out_client) {
  lz_client *client = lz_alloc(sizeof(lz_client));  // The plugin keeps the address of its store.
  lz_status status = lz_client_load_plugin(options->plugin_path, client);
  if (!status) status = lz_status_prefix(create(client, options, expected), "the PJRT plugin did not start");
  if (!status) status = find_devices(client);
  if (!status)
    status = lz_status_prefix(lz_client_check_platform(client, expected->platform), options->plugin_path);
  if (!status && lz_client_is_cuda(client))
    status = lz_status_prefix(lz_nvidia_check(client, options), "the CUDA plugin cannot work");
  if (status) {
    free(client);
    return status;
  }
  client->cuda_folder = options->cuda_folder ? strdup(options->cuda_folder) : NULL;
  *out_client = client;
  return NULL;
}
