#include <dlfcn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mock.h"

const PJRT_Api *cpu;
PJRT_Client *cpu_client;

static PJRT_Device *const *devices;
static size_t device_count;
static PJRT_Device *shared_devices[kMostDevices];  // This process's, if it is not alone.
static size_t shared_count;
static atomic_bool is_halted;

const char *variable(const char *name) {
  const char *text = getenv(name);
  return text ? text : "";
}

// ---- Errors. The CPU plugin's pass through. ----

static const uint64_t kMark = 0x4d4f434b54505521;

typedef struct own_error {
  uint64_t mark;
  char message[512];
} own_error;

PJRT_Error *refuse(const char *format, ...) {
  own_error *error = malloc(sizeof(own_error));
  error->mark = kMark;
  va_list values;
  va_start(values, format);
  vsnprintf(error->message, sizeof(error->message), format, values);
  va_end(values);
  return (PJRT_Error *)error;
}

static bool is_own(const PJRT_Error *error) { return error && ((const own_error *)error)->mark == kMark; }

static void error_message(PJRT_Error_Message_Args *args) {
  if (is_own(args->error)) {
    args->message = ((const own_error *)args->error)->message;
    args->message_size = strlen(args->message);
  } else {
    cpu->PJRT_Error_Message(args);
  }
}

static PJRT_Error *error_code(PJRT_Error_GetCode_Args *args) {
  args->code = PJRT_Error_Code_UNIMPLEMENTED;
  return is_own(args->error) ? NULL : cpu->PJRT_Error_GetCode(args);
}

static void error_destroy(PJRT_Error_Destroy_Args *args) {
  is_own(args->error) ? free(args->error) : cpu->PJRT_Error_Destroy(args);
}

// ---- Starting ----

// As lines of "name=value".
static void note_start(const PJRT_NamedValue *options, size_t count) {
  char path[kPathBytes], network[64] = {0};
  snprintf(path, sizeof(path), "%s/start-%d", variable("MOCK_TPU_FOLDER"), getpid());
  FILE *file = fopen(path, "we");
  if (!file) return;
  if (readlink("/proc/self/ns/net", network, sizeof(network) - 1) > 0) fprintf(file, "network=%s\n", network);
  for (const PJRT_NamedValue *option = options; option < options + count; option++) {
    fprintf(file, "option %.*s=", (int)option->name_size, option->name);
    if (option->type == PJRT_NamedValue_kString)
      fprintf(file, "%.*s", (int)option->value_size, option->string_value);
    if (option->type == PJRT_NamedValue_kInt64) fprintf(file, "%lld", (long long)option->int64_value);
    if (option->type == PJRT_NamedValue_kFloat) fprintf(file, "%g", (double)option->float_value);
    if (option->type == PJRT_NamedValue_kBool) fprintf(file, "%s", option->bool_value ? "true" : "false");
    for (size_t i = 0; option->type == PJRT_NamedValue_kInt64List && i < option->value_size; i++)
      fprintf(file, "%lld,", (long long)option->int64_array_value[i]);
    fprintf(file, "\n");
  }
  for (char **entry = environ; *entry; entry++) {
    if (strstr(*entry, "TPU_") || strncmp(*entry, "RANK=", strlen("RANK=")) == 0)
      fprintf(file, "%s\n", *entry);
  }
  fclose(file);
}

// Of "2,2,1" or "2x2".
static int64_t product_of(const char *text) {
  int64_t product = 1;
  for (char *next = (char *)text; *next; next += *next != 0) product *= strtol(next, &next, 10);
  return product;
}

static PJRT_Error *start_cpu(int64_t count) {
  check_flags();
  if (count < 1 || count > kMostDevices)
    return refuse("the mock TPU cannot have %lld chips", (long long)count);
  PJRT_NamedValue option = {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                            .name = "cpu_device_count",
                            .name_size = strlen("cpu_device_count"),
                            .type = PJRT_NamedValue_kInt64,
                            .int64_value = count};
  PJRT_Client_Create_Args create = ARGS(PJRT_Client_Create, .create_options = &option, .num_options = 1);
  TRY(cpu->PJRT_Client_Create(&create));
  cpu_client = create.client;
  PJRT_Client_Devices_Args all = ARGS(PJRT_Client_Devices, .client = cpu_client);
  TRY(cpu->PJRT_Client_Devices(&all));
  devices = all.devices;
  device_count = all.num_devices;
  return NULL;
}

static PJRT_Error *create_client(PJRT_Client_Create_Args *args) {
  note_start(args->create_options, args->num_options);
  bool is_rank = *variable("TPU_PROCESS_PORT");
  const char *grid = variable(is_rank ? "TPU_PROCESS_BOUNDS" : "TPU_CHIPS_PER_PROCESS_BOUNDS");
  const size_t hosts = is_rank || *grid ? 1 : (size_t)product_of(variable("TPU_HOST_BOUNDS"));
  TRY(start_cpu((int64_t)hosts * product_of(*grid ? grid : variable("MOCK_TPU_CHIPS"))));
  // As on a TPU, a device's id is not its task's.
  if (is_rank)
    shared_devices[shared_count++] =
        devices[(strtoul(variable("CLOUD_TPU_TASK_ID"), NULL, 10) + 1) % device_count];
  // Nor do a host's ids follow each other, and nothing promises that they are listed in order.
  for (size_t id = device_count; hosts > 1 && id-- > 0;) {
    if (id % hosts == (strtoul(variable("TPU_WORKER_ID"), NULL, 10) + 1) % hosts)
      shared_devices[shared_count++] = devices[id];
  }
  args->client = cpu_client;
  return NULL;
}

static PJRT_Error *platform_name(PJRT_Client_PlatformName_Args *args) {
  args->platform_name = "tpu";
  args->platform_name_size = strlen(args->platform_name);
  return NULL;
}

static PJRT_Error *own_devices(PJRT_Client_AddressableDevices_Args *args) {
  args->addressable_devices = shared_count ? shared_devices : devices;
  args->num_addressable_devices = shared_count ? shared_count : device_count;
  return NULL;
}

static PJRT_Error *device_kind(PJRT_DeviceDescription_Kind_Args *args) {
  args->device_kind = "TPU v5 lite";
  args->device_kind_size = strlen(args->device_kind);
  return NULL;
}

static PJRT_DeviceDescription *description_of(PJRT_Device *device) {
  PJRT_Device_GetDescription_Args args = ARGS(PJRT_Device_GetDescription, .device = device);
  return cpu->PJRT_Device_GetDescription(&args) ? NULL : args.device_description;
}

int id_of(PJRT_Device *device) {
  PJRT_DeviceDescription_Id_Args args =
      ARGS(PJRT_DeviceDescription_Id, .device_description = description_of(device));
  return cpu->PJRT_DeviceDescription_Id(&args) ? -1 : args.id;
}

// The chips lie in rows of two.
static PJRT_Error *device_attributes(PJRT_DeviceDescription_Attributes_Args *args) {
  static int64_t coords[kMostDevices][3];
  static PJRT_NamedValue attributes[kMostDevices];
  PJRT_DeviceDescription_Id_Args own =
      ARGS(PJRT_DeviceDescription_Id, .device_description = args->device_description);
  TRY(cpu->PJRT_DeviceDescription_Id(&own));
  coords[own.id][0] = own.id % 2;
  coords[own.id][1] = own.id / 2;
  attributes[own.id] = (PJRT_NamedValue){.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                         .name = "coords",
                                         .name_size = strlen("coords"),
                                         .type = PJRT_NamedValue_kInt64List,
                                         .int64_array_value = coords[own.id],
                                         .value_size = 3};
  args->attributes = &attributes[own.id];
  args->num_attributes = 1;
  return NULL;
}

// ---- Compiling and running ----

// OpInfo's known failures could hide a refusal, so it is kept in a file too.
static void note_refusal(const PJRT_Error *error) {
  char path[kPathBytes];
  snprintf(path, sizeof(path), "%s/refusals", variable("MOCK_TPU_FOLDER"));
  FILE *file = fopen(path, "ae");
  if (!file) return;
  PJRT_Error_Message_Args text = ARGS(PJRT_Error_Message, .error = error);
  error_message(&text);
  fprintf(file, "%.*s\n", (int)text.message_size, text.message);
  fclose(file);
}

static PJRT_Error *compile(PJRT_Client_Compile_Args *args) {
  // An override without which the CPU's maximum would drop NaN. The closing NUL is its value.
  static const char kKeepNan[] = "\x3a\x21\x0a\x1bxla_cpu_enable_fast_min_max\x12\x02\x10";
  size_t size = args->compile_options_size + sizeof(kKeepNan);
  char *options = malloc(size);
  memcpy(mempcpy(options, args->compile_options, args->compile_options_size), kKeepNan, sizeof(kKeepNan));
  PJRT_Client_Compile_Args changed = ARGS(PJRT_Client_Compile, .client = cpu_client, .program = args->program,
                                          .compile_options = options, .compile_options_size = size);
  PJRT_Error *error = check_program(args->program);
  if (!error) error = cpu->PJRT_Client_Compile(&changed);
  if (error) note_refusal(error);
  free(options);
  args->executable = changed.executable;
  return error;
}

// As reported of libtpu: a program for some chips, but not for the first, loads well and then halts them.
static PJRT_Error *load(PJRT_Executable_DeserializeAndLoad_Args *args) {
  TRY(cpu->PJRT_Executable_DeserializeAndLoad(args));
  PJRT_LoadedExecutable_AddressableDevices_Args assignment =
      ARGS(PJRT_LoadedExecutable_AddressableDevices, .executable = args->loaded_executable);
  TRY(cpu->PJRT_LoadedExecutable_AddressableDevices(&assignment));
  bool is_misplaced = assignment.num_addressable_devices > 0;
  for (size_t i = 0; i < assignment.num_addressable_devices; i++)
    is_misplaced &= id_of(assignment.addressable_devices[i]) != 0;
  if (is_misplaced) is_halted = true;
  return NULL;
}

static PJRT_Error *execute(PJRT_LoadedExecutable_Execute_Args *args) {
  if (is_halted) return refuse("the mock TPU's core has halted");
  if (shared_count && !args->execute_device)
    return run_with_other_processes(args, shared_devices, shared_count);
  return cpu->PJRT_LoadedExecutable_Execute(args);
}

// ---- Compiling with no device ----

static PJRT_Error *create_topology(PJRT_TopologyDescription_Create_Args *args) {
  note_start(args->create_options, args->num_options);
  char name[64];
  snprintf(name, sizeof(name), "%.*s", (int)args->topology_name_size, args->topology_name);
  if (strncmp(name, "v5e:", strlen("v5e:")) != 0) return refuse("the mock TPU is a v5e");
  TRY(start_cpu(product_of(name + strlen("v5e:"))));
  args->topology = (PJRT_TopologyDescription *)cpu_client;
  return NULL;
}

static PJRT_Error *topology_platform(PJRT_TopologyDescription_PlatformName_Args *args) {
  args->platform_name = "tpu";
  args->platform_name_size = strlen("tpu");
  return NULL;
}

static PJRT_Error *topology_devices(PJRT_TopologyDescription_GetDeviceDescriptions_Args *args) {
  static PJRT_DeviceDescription *descriptions[kMostDevices];
  for (size_t i = 0; i < device_count; i++) descriptions[i] = description_of(devices[i]);
  args->descriptions = descriptions;
  args->num_descriptions = device_count;
  return NULL;
}

// The result lasts until the next call, since the CPU plugin's executable only points into a loaded one.
static PJRT_Error *compile_for_topology(PJRT_Compile_Args *args) {
  static PJRT_LoadedExecutable *latest;
  PJRT_Client_Compile_Args loading =
      ARGS(PJRT_Client_Compile, .client = cpu_client, .program = args->program,
           .compile_options = args->compile_options, .compile_options_size = args->compile_options_size);
  TRY(compile(&loading));
  PJRT_LoadedExecutable_GetExecutable_Args get =
      ARGS(PJRT_LoadedExecutable_GetExecutable, .loaded_executable = loading.executable);
  TRY(cpu->PJRT_LoadedExecutable_GetExecutable(&get));
  args->executable = get.executable;
  PJRT_LoadedExecutable_Destroy_Args destroy = ARGS(PJRT_LoadedExecutable_Destroy, .executable = latest);
  latest = loading.executable;
  return cpu->PJRT_LoadedExecutable_Destroy(&destroy);
}

// NOLINTNEXTLINE(readability-identifier-naming): PJRT's name.
__attribute__((visibility("default"))) const PJRT_Api *GetPjrtApi(void) {
  static PJRT_Api api;
  void *library = dlopen(variable("MOCK_TPU_CPU_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
  if (!library) return NULL;
  cpu = ((const PJRT_Api *(*)(void))dlsym(library, "GetPjrtApi"))();
  api = *cpu;
  api.extension_start = NULL;
  api.PJRT_Error_Message = error_message;
  api.PJRT_Error_GetCode = error_code;
  api.PJRT_Error_Destroy = error_destroy;
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Client_AddressableDevices = own_devices;
  api.PJRT_DeviceDescription_Kind = device_kind;
  api.PJRT_DeviceDescription_Attributes = device_attributes;
  api.PJRT_Client_Compile = compile;
  api.PJRT_Executable_DeserializeAndLoad = load;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_TopologyDescription_Create = create_topology;
  api.PJRT_TopologyDescription_PlatformName = topology_platform;
  api.PJRT_TopologyDescription_GetDeviceDescriptions = topology_devices;
  api.PJRT_Compile = compile_for_topology;
  return &api;
}
